"""The part of an exported file that measures each instance mask in meters, with the functions of `predict`."""

import math
from functools import cache

import ndonnx as xp
import onnx
from spox.opset.ai.onnx import v21 as operators

from depthfuse.inference.geometry.depth_clusters import MIN_VALID_FRACTION
from depthfuse.inference.geometry.sample_statistics import Array, compute_depth_ranges, compute_medians
from depthfuse.inference.geometry.surface_samples import convert_bounds_to_meters, sample_surfaces
from depthfuse.lens_distortion import normalize_coordinates
from depthfuse.onnx_export.label_storage import LabelStorage


@cache
def build_distance_graph() -> onnx.GraphProto:
    """Return the shared graph of `_measure_instances`. Its inputs have the names of the exported file's values."""
    inputs = {
        "instances": xp.argument(shape=("height", "width"), dtype=xp.int32),
        "scores": xp.argument(shape=("objects",), dtype=xp.float32),
        "depth_m": xp.argument(shape=("depth_height", "depth_width"), dtype=xp.float32),
        "intrinsics": xp.argument(shape=(4,), dtype=xp.float32),
    }
    return xp.build(inputs, _measure_instances(**inputs)).graph


def _measure_instances(instances: Array, scores: Array, depth_m: Array, intrinsics: Array) -> dict[str, Array]:
    """Return fields of `DetectedObject` by name, each with one row for each of `scores`, and with NaN for None.

    `intrinsics` is fx, fy, cx and cy of a pinhole camera. `depth_m` may have any size, and is 0 where invalid.
    """
    size = instances.dynamic_shape
    resized = operators.resize(depth_m.unwrap_spox(), sizes=size.unwrap_spox(), nearest_mode="round_prefer_ceil")
    # Label 0 is the background. It is measured like an object, so that no tensor is empty without any object.
    masks = LabelStorage(instances + 1, scores.dynamic_shape[0] + 1, xp.asarray(resized))
    samples = sample_surfaces(masks)

    valid_shares = masks.valid_counts / xp.maximum(masks.areas, 1)
    is_measured = valid_shares >= MIN_VALID_FRACTION
    medians_m = compute_medians(samples.depth_m, xp.astype(samples.is_inlier, xp.float32))
    distances_m = xp.where(is_measured, medians_m[:, None], math.nan)
    corners_xy = masks.bounds_xyxy - 0.5  # the center of the top-left pixel is at (0, 0)
    start_rays = normalize_coordinates(corners_xy[:, :2], intrinsics[:2], intrinsics[2:])
    stop_rays = normalize_coordinates(corners_xy[:, 2:], intrinsics[:2], intrinsics[2:])
    positions_m, sizes_m = convert_bounds_to_meters(start_rays, stop_rays, distances_m)
    results = {
        "distance_m": distances_m[:, 0],
        "valid_share": valid_shares[:, 0],
        "position_m": positions_m,
        "size_m": sizes_m,
        "depth_range_m": xp.where(is_measured, compute_depth_ranges(samples.depth_m, samples.is_inlier), math.nan),
    }
    return {name: values[1:, ...] for name, values in results.items()}
