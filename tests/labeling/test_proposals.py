import numpy as np

from depthfuse.labeling.coco_records import LabeledObject
from depthfuse.labeling.mask_logits import MaskLogits
from depthfuse.labeling.proposals import refine_objects
from depthfuse.structures import Bitmap, Frame

FRAME = Frame(np.zeros((100, 200, 3), np.uint8))
TRUE_BOX = (20, 30, 120, 70)


class PointSegmenter:
    """Returns TRUE_BOX for points inside it, and fills the box, with a lower score, for any other prompt."""

    def predict_logits(self, _frame, prompts):
        for prompt in prompts:
            points = prompt.points_xy
            is_inside = points is not None and ((points > TRUE_BOX[:2]) & (points < TRUE_BOX[2:])).all()
            x1, y1, x2, y2 = TRUE_BOX if is_inside else prompt.box
            yield MaskLogits(np.ones((y2 - y1, x2 - x1), np.float32), x1, y1, 0.9 if is_inside else 0.7)


def create_object(x1, x2, class_name="box"):
    return LabeledObject(class_name, (x1, 30, x2, 70), Bitmap(np.ones((40, x2 - x1), bool), x1, 30))


def refine_boxes(*objects):
    return [item.box for item in refine_objects(PointSegmenter(), FRAME, list(objects))[0]]


def test_partial_proposal_is_extended():
    assert refine_boxes(create_object(20, 80)) == [TRUE_BOX]


def test_halves_of_one_object_are_merged():
    assert refine_boxes(create_object(20, 70), create_object(70, 120)) == [TRUE_BOX]


def test_different_classes_are_not_merged():
    assert refine_boxes(create_object(20, 70), create_object(70, 120, "crate")) == [TRUE_BOX, TRUE_BOX]


def test_small_part_does_not_become_the_whole():
    assert refine_boxes(create_object(20, 40, "handle")) == [(20, 30, 40, 70)]


def test_lowest_score_is_returned():
    assert refine_objects(PointSegmenter(), FRAME, [create_object(20, 120), create_object(150, 190)])[1] == 0.7


def test_frame_without_proposals_is_certain():
    assert refine_objects(PointSegmenter(), FRAME, []) == ([], 1)
