"""Measures how far the outputs of an exported file are from the expected ones."""

import numpy as np
from numpy.typing import NDArray

from depthfuse.inference.backends import GraphValues
from depthfuse.inference.geometry.box_segmentation import Segment
from depthfuse.inference.graph_detections import split_instance_map
from depthfuse.inference.object_geometry import measure_segments
from depthfuse.onnx_graph.standalone import INTERNAL_ESTIMATE
from depthfuse.options.choices import DEFAULT_CONF, GraphPrecision
from depthfuse.structures import Camera

# The largest accepted result of `compute_differences`, by output name.
TOLERANCES: dict[str, dict[GraphPrecision, float]] = {
    "mask": {"fp32": 0.002, "fp16": 0.02, "int8": 0.15},
    "instances": {"fp32": 0.002, "fp16": 0.02, "int8": 0.15},
    "scores": {"fp32": 0.005, "fp16": 0.02, "int8": 0.15},
    "corners": {"fp32": 0.01, "fp16": 0.02, "int8": 0.1},
    "estimated_m": {"fp32": 0.005, "fp16": 0.02, "int8": 0.2},
    "domain_distance": {"fp32": 0.01, "fp16": 0.02, "int8": 0.15},
    "restored": {"fp32": 0, "fp16": 0, "int8": 0},
    "distance_m": {"fp32": 0.001, "fp16": 0.001, "int8": 0.001},
}

_COMPARED_DETECTION_COUNT = 5


def compute_differences(
    actual: GraphValues, expected: GraphValues, inputs: GraphValues, precision: GraphPrecision
) -> dict[str, float]:
    """Return the difference of each output in `actual` from `expected`.

    It is the fraction of differing values for `mask`, `instances` and `restored`, and the largest relative error for
    `estimated_m`. For the top-scoring detections, it is the error of `scores`, and of `corners` as a fraction of the
    image's longer side.
    """
    differences: dict[str, float] = {}
    for name in ("mask", "restored"):
        if name in actual:
            differences[name] = float(np.mean(actual[name] != expected[name]))
    if "estimated_m" in actual:
        differences["estimated_m"] = _compute_estimate_difference(actual, expected)
    if "domain_distance" in actual:
        differences["domain_distance"] = float(np.abs(actual["domain_distance"] - expected["domain_distance"]).max())
    if "scores" in actual:
        differences |= _compute_object_differences(actual, expected, max(inputs["colour"].shape), precision)
    if "instances" in actual:
        # In a lower precision, an object with the minimum score may be missing.
        max_error = TOLERANCES["scores"]["fp32" if precision == "fp32" else "int8"]
        score_errors = np.abs(_get_pixel_scores(actual) - _get_pixel_scores(expected))
        differences["instances"] = float(np.mean(score_errors > max_error))
    if "distance_m" in actual:
        differences["distance_m"] = _compute_measurement_difference(actual, inputs)
    return differences


def _compute_object_differences(
    actual: GraphValues, expected: GraphValues, image_side: int, precision: GraphPrecision
) -> dict[str, float]:
    """Return the errors of the top `scores` and `corners`.

    In fp32, these are maxima. Otherwise they are medians over the confident objects, of any class, because rounding
    can change which of two similar detections suppresses the other.
    """
    score_errors = np.abs(_get_top_scores(actual) - _get_top_scores(expected))
    # Boxes are not compared by index, because detections with nearly equal scores may change their order.
    expected_boxes = expected["corners"][:_COMPARED_DETECTION_COUNT, None]
    distances = np.abs(expected_boxes - actual["corners"]).max(2, initial=0) / image_side  # (expected, actual)
    if precision == "fp32":
        distances[expected["classes"][:_COMPARED_DETECTION_COUNT, None] != actual["classes"]] = 1
        return {"scores": float(score_errors.max()), "corners": float(distances.min(1, initial=1).max(initial=0))}
    count = np.count_nonzero(_get_top_scores(expected) >= DEFAULT_CONF)
    box_errors = distances.min(1, initial=1)[:count] if count else 0
    return {"scores": float(np.median(score_errors[: max(count, 1)])), "corners": float(np.median(box_errors))}


def _compute_measurement_difference(actual: GraphValues, inputs: GraphValues) -> float:
    """Return the largest error of the values in meters and of `valid_share`, against `predict`'s for the same masks."""
    masks = split_instance_map(actual["instances"], len(actual["scores"]))
    fx, fy, cx, cy = inputs["intrinsics"].tolist()
    height, width = inputs["depth_m"].shape
    camera = Camera(fx, fy, cx, cy, width, height)
    errors = [0.0]
    for index, geometry in enumerate(measure_segments(list(map(Segment, masks)), inputs["depth_m"], camera)):
        for name in actual.keys() & vars(geometry):
            expected = np.array(getattr(geometry, name), float)  # None becomes NaN
            is_absent = np.isnan(expected) & np.isnan(actual[name][index])
            errors.append(np.where(is_absent, 0, np.abs(actual[name][index] - expected)).max())
    return float(np.max(errors))


def _compute_estimate_difference(actual: GraphValues, expected: GraphValues) -> float:
    """Return the largest relative error of the estimate, and of `estimated_m`, which must be 0 outside the domain."""
    is_in_domain = actual.get("domain_distance", 0) <= 1
    output_error = actual["estimated_m"] / expected["estimated_m"] - is_in_domain
    estimate_error = actual.get(INTERNAL_ESTIMATE, actual["estimated_m"]) / expected["estimated_m"] - 1
    return float(np.abs([output_error, estimate_error]).max())


def _get_pixel_scores(outputs: GraphValues) -> NDArray:
    """Return the (H, W) score of each pixel's object, or 0. Unlike an index, it is independent of their order."""
    return np.append(outputs["scores"], 0)[outputs["instances"]]


def _get_top_scores(outputs: GraphValues) -> NDArray:
    """Return the scores of the first detections, padded with zeros to a fixed length."""
    return np.pad(outputs["scores"], (0, _COMPARED_DETECTION_COUNT))[:_COMPARED_DETECTION_COUNT]
