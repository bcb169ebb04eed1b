"""Builds a Calibration from a file, a mapping, a Camera, a matrix or a field of view."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import DepthfuseError, FileError
from depthfuse.io.calibration_fields import (
    CAMERA_FORMAT_FIX,
    Fields,
    find_flag,
    find_number,
    find_numbers,
    find_value,
    normalize_keys,
    translate_parse_errors,
)
from depthfuse.io.calibration_files import load_calibration_fields
from depthfuse.io.extrinsics import MAX_BASELINE_M, Pose, find_depth_to_color
from depthfuse.io.files import PathLike
from depthfuse.io.intrinsics import PROJECTION_KEYS, are_cameras_equivalent, has_intrinsics, parse_camera
from depthfuse.structures import Camera

MISSING_POSE_FIX = (
    'Describe both cameras under "color" and "depth", with the transform from the depth camera to the color camera '
    'under "depth_to_color". If depth is already aligned to color, set "aligned": true.'
)

_FOV_PATTERN = re.compile(r"(?P<x>\d+\.?\d*)\s*(?:deg|°)?(?:\s*[x\u00d7]\s*(?P<y>\d+\.?\d*))?\s*(?:deg|°)?")
_COLOR_CAMERA_KEYS = (
    r"(colou?r|rgb)(_?(intrinsics?|camera|cam))?|intrinsics?(_colou?r|_rgb)?|camera(_info|_intrinsics?)?"
)
_DEPTH_CAMERA_KEYS = r"depth(_?(intrinsics?|camera|cam))?|intrinsics?_depth"
# As a fraction of the image's size. A matrix for the next common resolution has a larger offset.
_MAX_PRINCIPAL_POINT_OFFSET = 0.12
# Tools define "depth_scale" in three ways, whose plausible values do not overlap.
_MAX_METERS_PER_STEP = 0.01  # librealsense; exclusive
_MAX_MILLIMETERS_PER_STEP = 10  # BOP
_MIN_STEPS_PER_METER = 100  # Open3D


@dataclass(frozen=True)
class DepthCamera:
    """A separate depth camera, whose depth maps may have to be registered to the color camera."""

    camera: Camera
    depth_to_color: tuple[float, ...] | None  # a row-major 3x4 rigid transform, in meters; None if the file has none


@dataclass(frozen=True)
class Calibration:
    """The content of a calibration file. It has either `color_camera` or `fov_degrees`."""

    name: str  # the subject of error messages
    color_camera: Camera | None  # its width and height are 0 if the file has no image size
    fov_degrees: tuple[float, float | None] | None = None  # horizontal and vertical
    baseline_m: float | None = None
    disparity_offset: float = 0.0  # in pixels
    depth_camera: DepthCamera | None = None
    depth_scale: float | None = None  # as stored; if it gives no `depth_unit`, the user may have to state one
    depth_unit: str | None = None  # not yet validated by `normalize_depth_unit`; None if the file defines none
    is_aligned: bool | None = None  # whether the depth files are in the color camera's view; None if unspecified
    is_cropped: bool = False  # whether the principal point may be far from the image's center

    def get_camera(self, *shapes: tuple[int, ...]) -> Camera:
        """Return the color camera. If it has no image size, it gets the first of `shapes` that it is centered in."""
        height, width = shapes[0][:2]
        camera = self.color_camera
        if camera is None:
            return self._build_camera_from_fov(width, height)
        if camera.width:
            return camera
        for shape in shapes:
            offset = max(abs(camera.cx / shape[1] - 0.5), abs(camera.cy / shape[0] - 0.5))
            if self.is_cropped or offset <= _MAX_PRINCIPAL_POINT_OFFSET:
                return replace(camera, width=shape[1], height=shape[0])
        raise FileError(
            self.name,
            f"has no image size, and its principal point ({camera.cx:g}, {camera.cy:g}) is far from the center of "
            f"{width}x{height}.",
            f"Add the image size of the calibration. {CAMERA_FORMAT_FIX}",
        )

    def _build_camera_from_fov(self, width: int, height: int) -> Camera:
        """Return the camera with `fov_degrees` whose principal point is the center of a `width` x `height` image."""
        assert self.fov_degrees is not None
        fov_x, fov_y = self.fov_degrees
        fx = _compute_focal_length(width, fov_x)
        fy = _compute_focal_length(height, fov_y) if fov_y else fx
        return Camera(fx, fy, (width - 1) / 2, (height - 1) / 2, width, height)


CameraLike = Camera | Calibration | PathLike | float | NDArray | Mapping[str, Any]


def _compute_focal_length(pixel_count: int, fov_degrees: float) -> float:
    return pixel_count / (2 * math.tan(math.radians(fov_degrees) / 2))


def read_calibration(source: CameraLike) -> Calibration:
    """Return the calibration in a file, a mapping, a Camera, a 3x3 array, or a field of view (`69` or `69x42`)."""
    if isinstance(source, Calibration):
        return source
    if not isinstance(source, Camera | str | os.PathLike | int | float | np.ndarray | Mapping):
        raise DepthfuseError(
            "`camera` must be a file's path, a dict, a depthfuse.Camera, a 3x3 array or a field of view."
        )
    name = str(source) if isinstance(source, str | os.PathLike) else "`camera`"
    with translate_parse_errors(name, CAMERA_FORMAT_FIX):
        return _build_calibration(name, _load_fields(source))


def parse_calibration(fields: Mapping[str, Any], name: str) -> Calibration:
    """Return the calibration in a mapping with the keys of a calibration file, or of an entry of a BOP scene."""
    with translate_parse_errors(name, CAMERA_FORMAT_FIX):
        return _build_calibration(name, normalize_keys(fields))


def _load_fields(source: Camera | PathLike | float | NDArray | Mapping[str, Any]) -> Fields:
    """Return `source` as a mapping with the keys of a calibration file. A string may be a field of view or a path."""
    if isinstance(source, Camera):
        return vars(source)
    if isinstance(source, Mapping):
        return normalize_keys(source)
    if isinstance(source, np.ndarray):
        return {"k": source}
    if not isinstance(source, str | os.PathLike):
        return {"fov": source}
    path = Path(source)
    fov_match = _FOV_PATTERN.fullmatch(str(source).strip())
    if fov_match and not path.is_file():
        return {"fov": fov_match["x"], "vfov": fov_match["y"]}
    return load_calibration_fields(path)


def _build_calibration(name: str, root_fields: Fields) -> Calibration:
    """Return the calibration in a file's top-level fields. `name` is the subject of error messages."""
    if root_fields and all(key.isdigit() for key in root_fields):
        return _build_scene_calibration(name, root_fields)
    fields = _flatten_color_fields(root_fields)
    fov_degrees = _parse_fov(fields, name)
    if fields and fields.keys() <= {"aligned", "depth_unit"}:
        fix = 'Add them, or the horizontal field of view in degrees, as in {"fov": 69, "aligned": true}.'
        raise FileError(name, "has no intrinsics.", fix)
    camera = None if fov_degrees else parse_camera(fields, name)
    is_aligned = find_flag(fields, "aligned")
    depth_camera = _parse_depth_camera(root_fields, camera, is_aligned, name)
    if is_aligned is False and (depth_camera is None or depth_camera.depth_to_color is None):
        missing_part = "depth camera" if depth_camera is None else '"depth_to_color" transform'
        raise FileError(name, f'has "aligned": false, but no {missing_part} to align depth with.', MISSING_POSE_FIX)
    depth_scale = find_number(fields, "depth_?(scale|units)")
    if depth_scale is not None:
        depth_scale = float(f"{depth_scale:.6g}")  # RealSense reports 0.001 with float32 rounding error
    is_bop_entry = "cam_k" in fields and "depth_scale" in fields
    return Calibration(
        name,
        camera,
        fov_degrees,
        baseline_m=_parse_baseline(fields),
        disparity_offset=find_number(fields, "disparity_offset|doffs") or 0.0,
        depth_camera=depth_camera,
        depth_scale=depth_scale,
        depth_unit=_parse_depth_unit(fields, depth_scale, is_bop_entry),
        is_aligned=is_aligned,
        is_cropped=is_bop_entry or bool(find_flag(fields, "cropped")),  # T-LESS crops each image differently
    )


def _build_scene_calibration(name: str, entries: Fields) -> Calibration:
    """Return the calibration that all frames of BOP's scene_camera.json share. `entries` are keyed by frame id."""
    calibrations = {_build_calibration(name, normalize_keys(entry)) for entry in entries.values()}
    if len(calibrations) > 1:
        raise FileError(
            name,
            f"has {len(calibrations)} different cameras or depth scales for its {len(entries)} frames.",
            "Give a file or a dict with the entry of one frame.",
        )
    return calibrations.pop()


def _flatten_color_fields(fields: Fields) -> Fields:
    """Merge the nested sections that describe the color camera into the top level. Inner keys take precedence."""
    while True:
        section = find_value(fields, _COLOR_CAMERA_KEYS, dict)
        if section is None or "data" in section:  # a mapping with "data" is a matrix
            return fields
        outer_fields = {key: value for key, value in fields.items() if not re.fullmatch(_COLOR_CAMERA_KEYS, key)}
        fields = outer_fields | normalize_keys(section)


def _parse_fov(fields: Fields, name: str) -> tuple[float, float | None] | None:
    """Return the (horizontal, vertical) field of view in degrees, or None if absent or if a focal length is given."""
    fov_x = find_value(fields, r"h?fov(_deg)?|fov_?[xh]")
    if fov_x is None or has_intrinsics(fields):
        return None
    fov_y = find_value(fields, r"vfov|fov_?[yv]")
    fov_degrees = (float(fov_x), None if fov_y is None else float(fov_y))
    # An angle below pi is probably in radians.
    if not all(angle is None or math.pi < angle < 180 for angle in fov_degrees):
        raise FileError(name, "is not a field of view in degrees.", "Give the horizontal angle, such as 69.")
    return fov_degrees


def _parse_baseline(fields: Fields) -> float | None:
    """Return the baseline in ROS's projection matrix, in "baseline_m", or in a "baseline" that can be in meters."""
    projection = find_numbers(fields, PROJECTION_KEYS)
    if projection.size == 12 and projection[0] and projection[3]:
        return abs(float(projection[3] / projection[0]))
    baseline_m = find_number(fields, "baseline_m")
    if baseline_m is not None:
        return abs(baseline_m)
    extrinsic_fields = find_value(fields, "extrinsic", dict) or {}  # Cityscapes' section
    baseline = find_number(normalize_keys(extrinsic_fields) | fields, "baseline")
    if baseline is not None and abs(baseline) <= MAX_BASELINE_M:
        return abs(baseline)
    return None


def _parse_depth_unit(fields: Fields, depth_scale: float | None, is_bop_entry: bool) -> str | None:
    """Return the unit in "depth_unit", or the one that `depth_scale` can only mean; or else None."""
    unit = fields.get("depth_unit")
    if isinstance(unit, str) and unit[-1:].isalpha():
        return unit
    if unit is not None:
        return _format_number(find_number(fields, "depth_unit") or 0)
    if depth_scale is None or depth_scale <= 0:
        return None
    if depth_scale < _MAX_METERS_PER_STEP:
        return _format_unit(depth_scale * 1000, "mm")
    if is_bop_entry and depth_scale <= _MAX_MILLIMETERS_PER_STEP:
        return _format_unit(depth_scale, "mm")
    if depth_scale == 1000:
        return "mm"
    # librealsense's "depth_units" may be in micrometers.
    if depth_scale >= _MIN_STEPS_PER_METER and find_value(fields, "depth_?scale") is not None:
        return f"1/{_format_unit(depth_scale, 'm')}"
    return None


def _format_unit(factor: float, base_unit: str) -> str:
    """Return a depth unit such as "0.25mm" or "mm"."""
    digits = _format_number(factor)
    return base_unit if digits == "1" else f"{digits}{base_unit}"


def _format_number(number: float) -> str:
    """Return the number in a depth unit as text, without an exponent."""
    if number <= 0:
        raise ValueError(f"depth_unit is {number:g}, not a positive number of meters")
    return np.format_float_positional(number, precision=6, fractional=False, trim="-")


def _parse_depth_camera(
    root_fields: Fields, color_camera: Camera | None, is_aligned: bool | None, name: str
) -> DepthCamera | None:
    """Return the depth camera, or None if the fields describe no camera other than `color_camera`."""
    fields = normalize_keys(find_value(root_fields, _DEPTH_CAMERA_KEYS, dict) or {})
    fields |= normalize_keys(find_value(fields, "intrinsics?", dict) or {})
    if not has_intrinsics(fields):
        return None
    camera = parse_camera(fields, name)
    pose = find_depth_to_color(root_fields, is_realsense="ppx" in fields)
    if pose is None and (is_aligned or (color_camera and are_cameras_equivalent(color_camera, camera))):
        return None
    if not camera.width:
        raise KeyError("width and height for the depth camera")
    return DepthCamera(camera, None if pose is None else _flatten_pose(pose))


def _flatten_pose(pose: Pose) -> tuple[float, ...]:
    """Return the row-major 3x4 matrix of `pose`, as a hashable value."""
    return tuple(np.column_stack([pose.rotation, pose.translation_m]).ravel().tolist())
