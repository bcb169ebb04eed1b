"""Objects under depth limits and with relative depth."""

import numpy as np
import pytest

from depthfuse import Camera, Prediction
from depthfuse.inference.postprocessing import Postprocessor
from depthfuse.structures import Category, Detections, Frame

CAMERA = Camera(100, 100, 59.5, 44.5, 120, 90)
IMAGE = np.zeros((90, 120, 3), np.uint8)
DETECTIONS = Detections(np.float32([[40, 25, 80, 65]]), np.int64([0]), np.float32([0.9]))
POSTPROCESSOR = Postprocessor((Category(1, "cup"),), min_score=0, selected_classes=None, to_robot=None, model_nms_iou=1)


def create_frame(min_m=0, max_m=np.inf):
    """Return an object that slants from 0.8 to 1 m, behind a bar at 0.5 m and in front of a wall at 2 m."""
    depth_m = np.full((90, 120), 2, np.float32)
    depth_m[25:65, 40:80] = np.linspace(0.8, 1, 40)
    depth_m[40:48] = 0.5
    limited_m = depth_m * ((min_m <= depth_m) & (depth_m <= max_m))
    return Frame(IMAGE, limited_m, CAMERA, depth_limits_m=(min_m, max_m), unlimited_depth_m=depth_m)


def create_prediction(depth_m, depth_source="measured"):
    return Prediction(None, None, None, ["cup"], depth_m, depth_source)


def detect_object(frame, prediction):
    return POSTPROCESSOR.process_prediction(prediction, DETECTIONS, frame).objects[0]


@pytest.mark.parametrize("limits", [{"max_m": 0.92}, {"min_m": 0.88}])
def test_depth_limit_does_not_move_an_object(limits):
    frame = create_frame(**limits)
    assert detect_object(frame, create_prediction(frame.depth_m)).distance_m == pytest.approx(0.9, abs=0.005)


@pytest.mark.parametrize("limits", [{"max_m": 0.6}, {"max_m": 0.85}, {"min_m": 0.95}])
def test_object_outside_the_depth_limits_has_no_meters(limits):
    frame = create_frame(**limits)
    detection = detect_object(frame, create_prediction(frame.depth_m))
    assert {detection.distance_m, detection.position_m, detection.size_m, detection.depth_range_m} == {None}


def test_estimate_is_not_replaced_by_the_sensor_depth():
    prediction = create_prediction(np.full((90, 120), 3, np.float32), "estimated")
    assert detect_object(create_frame(max_m=5), prediction).distance_m == 3


def test_relative_depth_gives_no_meters():
    frame = create_frame()
    detection = detect_object(frame, create_prediction(frame.depth_m, "relative"))
    assert {detection.distance_m, detection.position_m, detection.size_m, detection.depth_range_m} == {None}
