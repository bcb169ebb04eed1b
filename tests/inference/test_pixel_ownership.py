"""The pixels of objects that touch or occlude each other."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from depthfuse import Prediction
from depthfuse.inference.object_measurement import create_objects
from depthfuse.structures import Bitmap, Category, Detections, Frame

SHAPE = (240, 320)
ROWS, COLUMNS = np.mgrid[:240, :320]
LEFT = np.hypot(ROWS - 99.5, COLUMNS - 119.5) < 30
RIGHT = np.hypot(ROWS - 141.5, COLUMNS - 161.5) < 30  # it touches LEFT diagonally
LEFT_BOX = (90, 70, 150, 130)
RIGHT_BOX = (132, 112, 192, 172)


def render_depth(*surfaces):
    """Return a wall at 2 m. Each surface is (pixels, meters), and covers those before it."""
    depth_m = np.full(SHAPE, 2, np.float32)
    for pixels, distance_m in surfaces:
        depth_m[pixels] = distance_m
    return depth_m


def detect_objects(boxes, depth_m, scores=None, masks=None, class_pixels=None):
    semantic_mask = None if class_pixels is None else class_pixels.astype(np.int32)
    depth_source = None if depth_m is None else "measured"
    prediction = Prediction(semantic_mask, ["wall", "fruit"], None, ["fruit"], depth_m, depth_source)
    scores = np.float32(scores or [0.9] * len(boxes))
    detections = Detections(np.float32(boxes), np.zeros(len(boxes), np.int64), scores, masks)
    frame = Frame(np.empty((*SHAPE, 3), np.uint8), depth_m)
    return create_objects(detections, [Category(1, "fruit")], prediction, frame, None)


def count_wrong_pixels(item, expected_pixels):
    return np.count_nonzero(item.mask.expand_to(SHAPE) != expected_pixels)


@pytest.mark.parametrize("depth_m", [render_depth((LEFT | RIGHT, 0.6)), None], ids=["same depth", "no depth"])
def test_touching_objects_have_separate_masks(depth_m):
    left, right = detect_objects([LEFT_BOX, RIGHT_BOX], depth_m, class_pixels=LEFT | RIGHT)
    assert count_wrong_pixels(left, LEFT) < 10
    assert count_wrong_pixels(right, RIGHT) < 10


@pytest.mark.parametrize("class_pixels", [None, np.ones(SHAPE, bool)], ids=["no mask", "leaf has the class"])
def test_leaf_at_nearly_the_same_depth_does_not_give_the_distance(class_pixels):
    leaf = (abs(ROWS - COLUMNS + 20) < 21) & (abs(COLUMNS - 120) < 60)  # it covers 60% of the fruit
    (fruit,) = detect_objects([LEFT_BOX], render_depth((LEFT, 0.6), (leaf, 0.575)), class_pixels=class_pixels)
    assert fruit.distance_m == pytest.approx(0.6)


def test_leaf_that_hides_most_of_a_fruit_does_not_give_the_distance():
    leaf = np.hypot((ROWS - 99.5) / 20, (COLUMNS - 131) / 39) < 1  # it extends beyond one side of the box
    (fruit,) = detect_objects([LEFT_BOX], render_depth((LEFT, 0.6), (leaf, 0.45)))
    assert fruit.distance_m == pytest.approx(0.6)


def test_given_mask_is_excluded_from_a_box():
    leaf = np.hypot(ROWS - 99.5, COLUMNS - 119.5) < 25
    masks = (None, Bitmap(leaf).trim_margins())
    fruit, _ = detect_objects([LEFT_BOX, (95, 75, 145, 125)], render_depth((LEFT, 0.6), (leaf, 0.59)), masks=masks)
    assert fruit.distance_m == pytest.approx(0.6)
    assert count_wrong_pixels(fruit, LEFT & ~leaf) == 0


def test_small_box_keeps_its_pixels_inside_a_large_one():
    _, small = detect_objects([LEFT_BOX, (110, 90, 122, 102)], render_depth((LEFT, 0.6)))
    assert small.mask.pixels.sum() > 0.9 * 12 * 12


def test_low_score_takes_no_pixel_from_a_confident_object():
    confident, _ = detect_objects([LEFT_BOX, (110, 90, 122, 102)], render_depth((LEFT, 0.6)), scores=[0.9, 0.2])
    assert count_wrong_pixels(confident, LEFT) == 0


def test_duplicate_has_a_distance_and_no_pixels():
    _, duplicate = detect_objects([LEFT_BOX, LEFT_BOX], render_depth((LEFT, 0.6)))
    assert duplicate.mask is None
    assert duplicate.distance_m == pytest.approx(0.6)


def test_box_without_depth_and_semantic_mask_has_no_pixels():
    assert detect_objects([LEFT_BOX], None)[0].mask is None


@settings(max_examples=25)
@given(st.integers(0, 999), st.booleans())
def test_no_pixel_belongs_to_two_objects(seed, has_class_pixels):
    rng = np.random.default_rng(seed)
    depth_m = rng.choice(np.float32([0, 1, 1.02, 3]), (12, 16)).repeat(20, 0).repeat(20, 1)
    boxes = np.sort(rng.uniform(0, (320, 240), (6, 2, 2)), axis=1).reshape(6, 4)
    masks = (Bitmap(LEFT).trim_margins(), *[None] * 5)
    class_pixels = COLUMNS > 100 if has_class_pixels else None
    objects = detect_objects(boxes, depth_m, rng.random(6).tolist(), masks, class_pixels)
    assert sum(item.mask.expand_to(SHAPE).astype(int) for item in objects if item.mask).max() == 1


@pytest.mark.parametrize(("confidences", "expected_m"), [([0.9, 0.3], 1.0), ([0.3, 0.9], 1.04)])
def test_distance_follows_the_confident_part_of_the_semantic_mask(confidences, expected_m):
    is_object = (abs(ROWS - 119.5) < 40) & (abs(COLUMNS - 159.5) < 40)
    depth_m = render_depth((is_object, 1.0), (is_object & (COLUMNS >= 160), 1.04))
    prediction = Prediction(is_object.astype(np.int32), ["wall", "fruit"], None, ["fruit"], depth_m, "measured")
    detections = Detections(np.float32([(120, 80, 200, 160)]), np.zeros(1, np.int64), np.float32([0.9]))
    frame = Frame(np.empty((*SHAPE, 3), np.uint8), depth_m)
    (item,) = create_objects(detections, [Category(1, "fruit")], prediction, frame, None, np.float32([confidences]))
    assert item.distance_m == pytest.approx(expected_m)
