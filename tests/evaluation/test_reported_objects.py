"""The scores of `evaluate` that depend on the objects that `predict` reports."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from scenes import NEAR_MM, RED_MM, edit_json, generate_scene

import depthfuse
from depthfuse.evaluation.evaluator import Evaluator
from depthfuse.inference.inference_result import InferenceResult
from depthfuse.options.choices import split_metrics
from depthfuse.structures import Bitmap, BoxAnnotations, Detections, Frame

TRUE_DISTANCES_M = {"red thing": RED_MM / 1000, "near thing": NEAR_MM / 1000}


@pytest.fixture
def dataset_with_outlines(scene_dataset):
    """Return the scenes, in which each validation box has an outline. A plain rectangle would not count as one."""

    def add_outlines(coco):
        for annotation in coco["annotations"]:
            x, y, width, height = annotation["bbox"]
            annotation["segmentation"] = [[x + 1, y, x + width, y, x + width, y + height, x, y + height, x, y + 1]]

    root = shutil.copytree(scene_dataset, Path("outlined"))
    edit_json(root / "annotations/val.json", add_outlines)
    return root


def test_estimated_distances_are_scored_against_measured_depth(model, scene_dataset):
    errors_m = []
    for index in range(12):
        scene = generate_scene(1000 + index)
        bbox_by_class_id = {box["category_id"]: box["bbox"] for box in scene.boxes}
        for item in model.predict(scene.rgb).objects:
            if compute_iou(item.box, bbox_by_class_id[item.class_id]) >= 0.5 and item.distance_m is not None:
                errors_m.append(abs(item.distance_m - TRUE_DISTANCES_M[item.label]))
    scores = depthfuse.evaluate(model, scene_dataset, depth_source="estimated")
    assert scores["object_meters"]["distance"]["median_error_m"] == pytest.approx(np.median(errors_m))


def compute_iou(box_xyxy, other_xywh):
    x1, y1, x2, y2 = box_xyxy
    return coco_mask.iou([[x1, y1, x2 - x1, y2 - y1]], [other_xywh], [0]).item()


def test_conf_is_the_threshold_of_the_reported_objects(model, scene_dataset):
    assert depthfuse.evaluate(model, scene_dataset, conf=1)["box_confusion"] == [
        {"annotated": "red thing", "predicted": None, "count": 12},
        {"annotated": "near thing", "predicted": None, "count": 12},
    ]


def test_class_that_the_dataset_does_not_list_has_no_false_positives(model, scene_dataset):
    def remove_last_class(coco):
        class_id = coco["categories"].pop()["id"]
        coco["annotations"] = [entry for entry in coco["annotations"] if entry["category_id"] != class_id]

    root = shutil.copytree(scene_dataset, Path("one-class"))
    for path in root.glob("annotations/*.json"):
        edit_json(path, remove_last_class)
    scores = depthfuse.evaluate(model, root, task="detect")
    assert scores["precision_at_conf"] == 1
    assert scores["class_agnostic_ap50"] == pytest.approx(scores["ap50"])


def test_outlines_give_the_true_meters_of_a_detector(model, dataset_with_outlines):
    scores = depthfuse.evaluate(model, dataset_with_outlines, task="detect")
    assert scores["object_meters"]["distance"]["median_error_m"] == 0


def test_model_without_an_instance_head_has_no_mask_ap_by_default(model, dataset_with_outlines):
    assert depthfuse.evaluate(model, dataset_with_outlines)["mask_ap"] is None


def test_task_instance_scores_the_pixels_of_a_model_without_an_instance_head(model, dataset_with_outlines):
    assert depthfuse.evaluate(model, dataset_with_outlines, task="instance")["mask_ap50"] > 0.8


def test_mask_ap_of_an_instance_head_includes_masks_below_conf(model):
    boxes_xyxy = np.float32([[0, 0, 10, 10]])
    true_mask = Bitmap(np.ones((10, 10), bool))
    predicted_mask = Bitmap(np.ones((8, 9), bool))  # the IoU of 0.72 reaches 5 of the 10 thresholds
    detections = Detections(boxes_xyxy, np.array([0]), np.float32([0.1]), (predicted_mask,))
    targets = BoxAnnotations(boxes_xyxy, np.array([0]), np.array([False]), (true_mask,))
    frame = Frame(np.zeros((40, 40, 3), np.uint8), boxes=targets)
    evaluator = Evaluator(model, ["detect", "instance"])
    evaluator.update(model, frame, InferenceResult({"detect": detections, "instance": detections}))
    assert evaluator.compute_metrics()["mask_ap"] == pytest.approx(0.5)


def test_class_agnostic_ap_omits_a_suppressed_duplicate_of_another_class(model):
    boxes_xyxy = np.float32([[0, 0, 10, 10], [0, 0, 10, 10], [20, 0, 30, 10]])
    detections = Detections(boxes_xyxy, np.array([0, 1, 0]), np.float32([0.9, 0.8, 0.2]))
    targets = BoxAnnotations(boxes_xyxy[1:], np.array([1, 1]), np.zeros(2, bool))
    frame = Frame(np.zeros((40, 40, 3), np.uint8), boxes=targets)
    evaluator = Evaluator(model, ["detect"])
    evaluator.update(model, frame, InferenceResult({"detect": detections}))
    assert evaluator.compute_metrics()["class_agnostic_ap"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({"rel": 0.1, "miou": 0.5, "ap": None}, ({"mIoU": 0.5}, {"rel": 0.1})),
        ({"rel": 0.1, "miou": None}, ({"rel": 0.1}, {})),
    ],
)
def test_depth_is_auxiliary_unless_it_is_the_only_task(scores, expected):
    assert split_metrics(scores) == expected
