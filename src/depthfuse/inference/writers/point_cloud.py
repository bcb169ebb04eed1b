"""Converts a prediction to a labeled point cloud, and writes it as binary PLY."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import DepthfuseError, FileError
from depthfuse.inference.writers.frame_result import get_mask_categories
from depthfuse.io.depth_registration import compute_rays
from depthfuse.structures import Camera, Category, DepthMap, PointCloud

if TYPE_CHECKING:
    from depthfuse.inference.prediction import Prediction

MISSING_CAMERA_MESSAGE = "A point cloud requires --camera. Give a calibration file, or the field of view."

# The PLY type of each vertex property.
_PROPERTY_TYPES = {
    **dict.fromkeys(("x", "y", "z"), "float"),
    **dict.fromkeys(("red", "green", "blue"), "uchar"),
    **dict.fromkeys(("label", "object"), "int"),
}
_NUMPY_TYPES = {"float": "<f4", "uchar": "u1", "int": "<i4"}
_VERTEX_DTYPE = np.dtype([(name, _NUMPY_TYPES[ply_type]) for name, ply_type in _PROPERTY_TYPES.items()])


def build_point_cloud(prediction: Prediction) -> PointCloud:
    """Return a point for each pixel with valid depth. Raise DepthfuseError without a camera or depth in meters."""
    name = prediction.image_path or "The image"
    if prediction.camera is None:
        raise DepthfuseError(MISSING_CAMERA_MESSAGE)
    if prediction.depth is None:
        cause = "no usable color to estimate it from" if prediction.color_dropout else "the model does not estimate it"
        problem = f"has no depth for a point cloud, and {cause}."
        raise FileError(name, problem, "Give its depth with --depth.")
    if prediction.depth_source == "relative":
        problem = "has only relative depth, whose scale is unknown, so it has no point cloud in meters."
        raise FileError(name, problem, "Give measured depth with --depth.")

    points_m, is_valid = unproject_depth(prediction.depth, prediction.camera)
    if prediction.to_robot is not None:
        points_m = prediction.to_robot.transform_points(points_m)

    object_indices = compute_object_indices(prediction, is_valid.shape)[is_valid]
    category_indices = object_indices if prediction.mask is None else prediction.mask[is_valid]
    # The index -1 selects the appended id -1.
    class_ids = np.array([*(category.id for category in _get_label_categories(prediction)), -1], np.int32)
    return PointCloud(
        points_m=np.ascontiguousarray(points_m, np.float32),
        colors=prediction.rgb[is_valid],
        labels=class_ids[category_indices],
        object_indices=object_indices,
    )


def unproject_depth(depth_m: DepthMap, camera: Camera, stride: int = 1) -> tuple[NDArray, NDArray[np.bool_]]:
    """Return the (N, 3) points of the valid pixels of `depth_m[::stride, ::stride]`, and the mask of those pixels."""
    rays = compute_rays(camera)[:, ::stride, ::stride]
    depth_m = depth_m[::stride, ::stride]
    is_valid = (depth_m > 0) & ~np.isnan(rays[0])
    return (rays[:, is_valid] * depth_m[is_valid]).T, is_valid


def write_point_cloud(path: Path, prediction: Prediction) -> None:
    """Write the prediction's point cloud, with its depth source, axes and class names as comments."""
    cloud = build_point_cloud(prediction)
    vertices = np.empty(len(cloud.points_m), _VERTEX_DTYPE)
    vertices["x"], vertices["y"], vertices["z"] = cloud.points_m.T
    vertices["red"], vertices["green"], vertices["blue"] = cloud.colors.T
    vertices["label"] = cloud.labels
    vertices["object"] = cloud.object_indices

    axes = "x right, y down, z forward" if prediction.to_robot is None else "in the robot's frame"
    class_comments = _format_class_comments(_get_label_categories(prediction))
    comments = [f"{prediction.depth_source} depth", f"meters, {axes}", *class_comments]
    with path.open("wb") as file:
        file.write(_format_header(comments, len(vertices)).encode("ascii"))
        file.write(vertices.data)


def _get_label_categories(prediction: Prediction) -> list[Category]:
    """Return the classes of the semantic mask or, if the prediction has none, the class of each object."""
    if prediction.mask is None:
        return [Category(item.class_id, item.label) for item in prediction.objects or ()]
    return get_mask_categories(prediction)


def compute_object_indices(prediction: Prediction, shape: tuple[int, ...]) -> NDArray[np.int32]:
    """Return each pixel's index in `prediction.objects`, or -1. The highest score wins where objects overlap."""
    object_indices = np.full(shape, -1, np.int32)
    for index, item in reversed(list(enumerate(prediction.objects or ()))):
        if item.mask is not None:
            object_indices[item.mask.window][item.mask.pixels] = index
    return object_indices


def _format_class_comments(categories: Iterable[Category]) -> list[str]:
    """Return a comment with the id and the name of each distinct category."""
    # JSON escapes line breaks in a name. Some readers search for "end_header" anywhere in a line.
    return [
        f"label {category.id} {json.dumps(category.name)}".replace("end_header", "end header")
        for category in dict.fromkeys(categories)
    ]


def _format_header(comments: Iterable[str], vertex_count: int) -> str:
    """Return the header of a binary PLY file with the vertex properties in `_PROPERTY_TYPES`."""
    lines = [
        "ply",
        "format binary_little_endian 1.0",
        *(f"comment {comment}" for comment in comments),
        f"element vertex {vertex_count}",
        *(f"property {ply_type} {name}" for name, ply_type in _PROPERTY_TYPES.items()),
        "end_header",
    ]
    return "\n".join(lines) + "\n"
