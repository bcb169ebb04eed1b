"""Which objects `Postprocessor` reports: duplicates, the NMS options, and classes that only the mask has."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms, nms

from depthfuse import DepthfuseError, Prediction
from depthfuse.config.model_store import find_model
from depthfuse.datasets.builtin import nyuv2
from depthfuse.inference.postprocessing import Postprocessor
from depthfuse.options.groups import ObjectOptions
from depthfuse.structures import Bitmap, Detections, Frame


def create_config(box_classes):
    """Return the config of a model with NYUv2's mask classes, with `box_classes`, and without an instance head."""
    config = find_model("indoor").config
    architecture = config.architecture.model_copy(update={"box_classes": box_classes, "instances": False})
    return config.model_copy(update={"architecture": architecture})


CONFIG = create_config(nyuv2.BOX_CLASSES)
MASK_ONLY_CONFIG = create_config(())
BOX_CLASSES = [category.name for category in CONFIG.architecture.box_classes]
MASK_CLASSES = [category.name for category in CONFIG.architecture.mask_classes]
SHAPE = (120, 160)
PERSON_WINDOW = np.s_[20:100, 110:150]


def create_detections(*records):
    """Return the detections of (label, width, score) records. A box's IoU with a wider one is their width ratio."""
    return Detections(
        np.float32([(0, 0, width, 100) for _, width, _ in records]),
        np.int64([BOX_CLASSES.index(label) for label, _, _ in records]),
        np.float32([score for _, _, score in records]),
    )


def select_labels(detections, **options):
    selected = Postprocessor.from_options(CONFIG, ObjectOptions(**options)).select_detections(detections)
    return [BOX_CLASSES[index] for index in selected.class_indices]


def predict_scene(detections=None, config=CONFIG, confidence=0.9, **options):
    """Return the prediction for a person at 2 m with `confidence`, in front of a wall at 4 m."""
    mask = np.full(SHAPE, MASK_CLASSES.index("wall"))
    mask[PERSON_WINDOW] = MASK_CLASSES.index("person")
    depth_m = np.full(SHAPE, 4, np.float32)
    depth_m[PERSON_WINDOW] = 2
    frame = Frame(np.zeros((*SHAPE, 3), np.uint8), depth_m)
    box_classes = [category.name for category in config.architecture.box_classes] or None
    prediction = Prediction(mask, MASK_CLASSES, None, box_classes, depth_m, "measured")
    postprocessor = Postprocessor.from_options(config, ObjectOptions(**options))
    return postprocessor.process_prediction(prediction, detections, frame, np.full((6, 8), confidence, np.float32))


COMPETING = create_detections(("sofa", 100, 0.9), ("chair", 75, 0.8))
NESTED = create_detections(("bed", 100, 0.9), ("pillow", 60, 0.8))
DISJOINT_MASKS = (Bitmap(np.ones((100, 10), bool), left=90), Bitmap(np.ones((100, 10), bool)))


def test_competing_classes_give_one_detection():
    assert select_labels(COMPETING) == ["sofa"]


@pytest.mark.parametrize(("width", "expected_count"), [(45, 2), (55, 1)])
def test_boxes_of_one_class_are_duplicates_above_half_overlap(width, expected_count):
    assert len(select_labels(create_detections(("chair", 100, 0.9), ("chair", width, 0.8)))) == expected_count


def test_object_on_another_stays_separate():
    assert select_labels(NESTED) == ["bed", "pillow"]


def test_class_filter_does_not_report_a_second_best_class():
    assert select_labels(COMPETING, classes="chair") == []


def test_class_agnostic_suppression_uses_the_threshold_of_the_model():
    assert select_labels(NESTED, class_agnostic=True) == ["bed"]


def test_conf_0_reports_the_complete_list():
    assert [item.label for item in predict_scene(COMPETING, conf=0).objects] == ["sofa", "chair"]


def test_class_agnostic_applies_at_conf_0():
    assert [item.label for item in predict_scene(COMPETING, conf=0, class_agnostic=True).objects] == ["sofa"]


@pytest.mark.parametrize("nms_iou", [0.4, 0.42])  # the model's default is 0.4
@pytest.mark.parametrize(("width", "has_masks"), [(45, False), (90, True)])
def test_nms_iou_from_the_default_upward_removes_no_further_object(nms_iou, width, has_masks):
    detections = create_detections(("chair", 100, 0.9), ("chair", width, 0.8))
    if has_masks:
        detections = replace(detections, masks=DISJOINT_MASKS)
    assert select_labels(detections, nms_iou=nms_iou) == ["chair", "chair"]


def test_high_nms_iou_keeps_competing_classes():
    assert select_labels(COMPETING, nms_iou=0.8) == ["sofa", "chair"]


@pytest.mark.parametrize(("class_agnostic", "expected_labels"), [(False, ["sofa", "chair"]), (True, ["sofa"])])
def test_instance_masks_are_suppressed_only_on_request(class_agnostic, expected_labels):
    assert select_labels(replace(COMPETING, masks=DISJOINT_MASKS), class_agnostic=class_agnostic) == expected_labels


@pytest.mark.parametrize("class_agnostic", [False, True])
@pytest.mark.parametrize("nms_iou", [0, 0.3, 0.8, 1])
def test_nms_iou_matches_torchvision(nms_iou, class_agnostic):
    generator = torch.Generator().manual_seed(0)
    boxes = torch.rand(100, 4, generator=generator) * 40 + torch.tensor([0, 0, 40, 40])
    class_indices = torch.randint(3, (100,), generator=generator)
    scores = torch.linspace(1, 0, 100)
    expected = batched_nms(boxes, scores, class_indices, nms_iou)
    expected = expected[nms(boxes[expected], scores[expected], nms_iou if class_agnostic else max(nms_iou, 0.7))]
    options = ObjectOptions(conf=0, nms_iou=nms_iou, class_agnostic=class_agnostic)
    detections = Detections(boxes.numpy(), class_indices.numpy(), scores.numpy())
    selected = Postprocessor.from_options(CONFIG, options).select_detections(detections)
    assert selected.scores.tolist() == scores[expected].tolist()


@pytest.mark.parametrize("nms_iou", [-0.1, 50, np.nan])
def test_invalid_nms_iou_is_rejected(nms_iou):
    with pytest.raises(DepthfuseError, match=f"--nms-iou {nms_iou} is out of range"):
        Postprocessor.from_options(CONFIG, ObjectOptions(nms_iou=nms_iou))


@pytest.mark.parametrize("options", [{"nms_iou": 0.5}, {"class_agnostic": True}])
def test_nms_options_require_a_detector(options):
    with pytest.raises(DepthfuseError, match="has no detector"):
        Postprocessor.from_options(MASK_ONLY_CONFIG, ObjectOptions(**options))


@pytest.mark.parametrize("options", [{"classes": "bed"}, {"conf": 0.85}])
def test_unreported_object_keeps_its_pixels(options):
    detections = replace(NESTED, boxes_xyxy=np.float32([(10, 10, 100, 110), (30, 30, 60, 60)]))
    expected_bed, _ = predict_scene(detections).objects
    (bed,) = predict_scene(detections, **options).objects
    np.testing.assert_array_equal(bed.mask.pixels, expected_bed.mask.pixels)


def test_region_object_has_its_class_box_and_distance():
    (person,) = predict_scene(NESTED, classes="person").objects
    assert (person.label, person.class_id, person.box, person.distance_m) == ("person", 30, (110, 20, 150, 100), 2)


def test_region_objects_are_sorted_among_the_detections():
    objects = predict_scene(NESTED, classes="pillow,person,bed").objects
    assert [item.label for item in objects] == ["bed", "person", "pillow"]


def test_region_classes_follow_the_box_classes():
    assert predict_scene(NESTED, classes="person,bed,cabinet").box_classes == [*BOX_CLASSES, "cabinet", "person"]


@pytest.mark.parametrize(("config", "detections"), [(CONFIG, NESTED), (MASK_ONLY_CONFIG, None)])
def test_class_index_of_a_region_object_indexes_box_classes(config, detections):
    prediction = predict_scene(detections, config, classes="person")
    assert prediction.box_classes[prediction.objects[0].class_index] == "person"


def test_conf_applies_to_region_objects():
    assert predict_scene(NESTED, classes="person", conf=0.85).objects == []


def test_regions_are_not_objects_by_default():
    assert [item.label for item in predict_scene(NESTED).objects] == ["bed", "pillow"]


def test_mask_only_model_has_no_objects_by_default():
    assert predict_scene(config=MASK_ONLY_CONFIG).objects is None


def test_absent_region_class_gives_an_empty_list():
    assert predict_scene(config=MASK_ONLY_CONFIG, classes="cabinet").objects == []


def test_region_object_excludes_the_pixels_of_instance_masks():
    bed_mask = Bitmap(np.ones((100, 120), bool))
    detections = replace(create_detections(("bed", 120, 0.9)), masks=(bed_mask,))
    assert predict_scene(detections, classes="bed,person").objects[1].box == (120, 20, 150, 100)


@pytest.mark.parametrize("confidence", [0.9, 0.6])
def test_region_wins_the_pixels_of_an_instance_with_a_low_score(confidence):
    detections = replace(create_detections(("bed", 120, 0.2)), masks=(Bitmap(np.ones((100, 120), bool)),))
    person, bed = predict_scene(detections, confidence=confidence, classes="bed,person", conf=0.1).objects
    assert person.box == (110, 20, 150, 100)
    assert np.count_nonzero(bed.mask.pixels) == 100 * 120 - 80 * 10


def test_region_with_a_low_score_does_not_change_a_box():
    detections = replace(create_detections(("bed", 1, 0.9)), boxes_xyxy=np.float32([(110, 20, 150, 100)]))
    bed, _ = predict_scene(detections, confidence=0.5, classes="bed,person", conf=0.1).objects
    assert bed.distance_m == 2
