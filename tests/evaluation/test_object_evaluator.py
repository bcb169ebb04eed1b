"""The confusion matrix of boxes and the errors of objects' meters, compared with hand calculations."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from depthfuse.evaluation.object_evaluator import ObjectEvaluator
from depthfuse.evaluation.task_evaluators import DetectionEvaluator
from depthfuse.metrics.distance_bins import DistanceBinnedMetrics
from depthfuse.metrics.object_meters import compute_true_meters
from depthfuse.structures import Bitmap, BoxAnnotations, Camera, DetectedObject, Detections, Frame

BOX_CLASSES = ("apple", "pear")
MASK_CLASSES = ("leaf", "apple")
CAMERA = Camera(fx=100, fy=100, cx=49.5, cy=29.5, width=100, height=60)
BOX = (60, 20, 80, 30)
OTHER_BOX = (0, 0, 20, 10)
FULL_MASK = Bitmap(np.ones((10, 20), bool), left=60, top=20)


def build_targets(boxes, class_indices, is_crowd=False, masks=None):
    boxes_xyxy = np.float32(boxes).reshape(-1, 4)
    return BoxAnnotations(boxes_xyxy, np.array(class_indices, int), np.full(len(boxes), is_crowd), masks)


def build_frame(**fields):
    """Return a frame with an apple in BOX at 2 m, in front of a wall at 5 m."""
    depth_m = np.full((60, 100), 5, np.float32)
    depth_m[FULL_MASK.window] = 2
    frame = Frame(np.zeros((60, 100, 3), np.uint8), depth_m, boxes=build_targets([BOX], [0], masks=(FULL_MASK,)))
    return replace(frame, **fields)


def build_object(box=BOX, class_index=0, **meters):
    return DetectedObject(BOX_CLASSES[class_index], class_index, 0.9, box, class_index=class_index, **meters)


def evaluate_frames(*frame_objects):
    """Return the metrics of (frame, objects) pairs, each of which is evaluated separately and then merged."""
    total = ObjectEvaluator(BOX_CLASSES, MASK_CLASSES)
    for frame, objects in frame_objects:
        boxes_xyxy = np.float32([item.box for item in objects]).reshape(-1, 4)
        class_indices = np.array([item.class_index for item in objects], int)
        evaluator = ObjectEvaluator(BOX_CLASSES, MASK_CLASSES)
        evaluator.update(frame, Detections(boxes_xyxy, class_indices, np.linspace(0.9, 0.6, len(objects))), objects)
        total.merge(evaluator)
    return total.compute_metrics()


@pytest.mark.parametrize(
    ("targets", "objects", "expected_counts"),
    [
        pytest.param(build_targets([BOX], [0]), [build_object()], {("apple", "apple"): 1}, id="correct"),
        pytest.param(build_targets([BOX], [0]), [build_object(BOX, 1)], {("apple", "pear"): 1}, id="confused"),
        pytest.param(build_targets([BOX], [0]), [], {("apple", None): 1}, id="missed"),
        pytest.param(build_targets([], []), [build_object()] * 2, {(None, "apple"): 2}, id="false positives"),
        pytest.param(build_targets([BOX], [0], is_crowd=True), [build_object()], {}, id="crowd"),
        pytest.param(
            build_targets([BOX], [0]),
            [build_object((60, 20, 69, 30))],
            {("apple", None): 1, (None, "apple"): 1},
            id="IoU 0.45",
        ),
        pytest.param(
            build_targets([BOX], [0]),
            [build_object(BOX, 1), build_object()],
            {("apple", "apple"): 1, (None, "pear"): 1},
            id="same class first",
        ),
    ],
)
def test_box_confusion(targets, objects, expected_counts):
    cells = evaluate_frames((build_frame(boxes=targets), objects))["box_confusion"]
    assert {(cell["annotated"], cell["predicted"]): cell["count"] for cell in cells} == expected_counts


def test_class_agnostic_ap_counts_a_wrong_class_and_not_a_missed_object():
    frame = build_frame(boxes=build_targets([BOX, OTHER_BOX], [0, 0]))
    # The precision is 1 at the 51 recall levels up to 0.5.
    assert evaluate_frames((frame, [build_object(BOX, 1)]))["class_agnostic_ap"] == pytest.approx(51 / 101)


def test_distance_statistics_count_a_null_distance_as_outside():
    frame_objects = [(build_frame(), [build_object(distance_m=value)]) for value in (2.02, 1.92, 2.4, None)]
    assert evaluate_frames(*frame_objects)["object_meters"]["distance"] == pytest.approx(
        {
            "objects": 4,
            "with_value": 0.75,
            "median_error_m": 0.08,
            "median_relative_error": 0.04,
            "within_2_percent": 0.25,
            "within_5_percent": 0.5,
        }
    )


def test_median_error_is_null_without_any_distance():
    assert evaluate_frames((build_frame(), [build_object()]))["object_meters"]["distance"]["median_error_m"] is None


@pytest.mark.parametrize(
    ("quantity", "error_m", "relative_error"), [("position", 0.05, 0.05 / 4.17**0.5), ("size", 0.02, 0.1)]
)
def test_position_and_size_errors(quantity, error_m, relative_error):
    # The true position is (0.4, -0.1, 2), and the true size (0.4, 0.2).
    item = build_object(distance_m=2.04, position_m=(0.43, -0.1, 2.04), size_m=(0.43, 0.22))
    errors = evaluate_frames((build_frame(camera=CAMERA), [item]))["object_meters"][quantity]
    assert errors["median_error_m"] == pytest.approx(error_m)
    assert errors["median_relative_error"] == pytest.approx(relative_error)


def test_position_and_size_require_a_camera():
    assert list(evaluate_frames((build_frame(), [build_object()]))["object_meters"]) == ["distance"]


def test_true_distance_without_an_outline_is_that_of_the_class_pixels_in_the_box():
    frame = build_frame(mask=np.ones((60, 100), int), boxes=build_targets([BOX], [0]))
    frame.mask[:, 60:75] = 0  # a leaf that covers most of the box
    frame.depth_m[:, 60:75] = 1
    assert evaluate_frames((frame, [build_object(distance_m=2)]))["object_meters"]["distance"]["median_error_m"] == 0


def test_instance_mask_takes_precedence_over_the_semantic_mask():
    frame = build_frame(mask=np.zeros((60, 100), int))
    frame.mask[:, 60] = 1
    frame.depth_m[:, 60] = 1
    assert evaluate_frames((frame, [build_object(distance_m=2)]))["object_meters"]["distance"]["median_error_m"] == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"depth_m": None},
        {"depth_m": np.zeros((60, 100), np.float32)},
        {"depth_origin": "estimated"},
        {"depth_limits_m": (0, 1.5)},
        {"boxes": build_targets([BOX], [0])},
        {"boxes": build_targets([BOX], [0]), "mask": np.zeros((60, 100), int)},
        {"boxes": build_targets([BOX], [1], masks=(FULL_MASK,))},
    ],
)
def test_meters_are_not_scored_without_a_true_value_or_a_correct_match(fields):
    assert evaluate_frames((build_frame(**fields), [build_object(distance_m=2)]))["object_meters"] == {}


def test_true_distance_is_the_lower_median_of_valid_depth():
    depth_m = np.float32([[0, 0, 0, 4, 1, 3, 2, 9]])
    assert compute_true_meters(Bitmap(np.ones((1, 7), bool)), depth_m, None).distance_m == 2


def test_true_size_is_corrected_for_lens_distortion():
    camera = replace(CAMERA, distortion=(-0.3, 0, 0, 0))
    rows, columns = np.mgrid[19.5:30, 59.5:80]  # the corners of the pixels of FULL_MASK
    camera_matrix = np.array([[100, 0, 49.5], [0, 100, 29.5], [0, 0, 1]])
    pixels = np.column_stack([columns.ravel(), rows.ravel()])
    expected_size_m = 2 * np.ptp(cv2.undistortPoints(pixels, camera_matrix, np.array([-0.3, 0, 0, 0]))[:, 0], axis=0)
    size_m = compute_true_meters(FULL_MASK, build_frame().depth_m, camera).size_m
    assert size_m == pytest.approx(tuple(expected_size_m), rel=1e-3)


def test_occluded_object_is_in_the_distance_bin_of_its_mask():
    outline = Bitmap(np.pad(np.zeros((8, 18), bool), 1, constant_values=True), left=60, top=20)
    frame = build_frame(boxes=build_targets([BOX], [0], masks=(outline,)))
    frame.depth_m[21:29, 61:79] = 1  # a leaf covers all of the apple but its outline
    by_distance = DistanceBinnedMetrics(class_count=0)
    detections = Detections(np.float32([BOX]), np.array([0]), np.float32([0.9]))
    DetectionEvaluator(BOX_CLASSES).update(frame, detections, by_distance)
    assert [row["from_m"] for row in by_distance.compute(conf=0.5)] == [2]
