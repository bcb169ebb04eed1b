"""Reads rigid transforms: from the camera frame to a robot's frame, and between the cameras of an RGB-D sensor."""

import json
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from depthfuse.errors import DepthfuseError
from depthfuse.io.calibration_fields import (
    Fields,
    find_value,
    flatten_numbers,
    normalize_keys,
    split_numbers,
    translate_parse_errors,
)
from depthfuse.io.files import PathLike, read_text, read_yaml
from depthfuse.io.rotations import convert_quaternion_to_matrix

MAX_BASELINE_M = 2.0  # a larger distance between two lenses is in another unit

_FORMAT_FIX = (
    "Give a row-major 4x4 matrix, or `translation: {x: 0.1, y: 0, z: 0.5}` in meters with the quaternion "
    "`rotation: {x: -0.5, y: 0.5, z: -0.5, w: 0.5}`."
)
_MAX_TRANSLATION_M = 20.0  # a larger distance between a camera and its robot is in another unit
_DEPTH_TO_COLOR_KEYS = r"(extrinsics?_)?depth_?(to|2)_?(colou?r|rgb)(_extrinsics?)?"
_COLOR_TO_DEPTH_KEYS = r"(extrinsics?_)?(colou?r|rgb)_?(to|2)_?depth(_extrinsics?)?"
_MATRIX_KEYS = ("transform", "matrix", "data")
_UNIT_KEYS = ("unit", "units")
# The keys of ROS's TransformStamped and of OpenCV's matrices that do not affect the transform.
_METADATA_KEYS = ("header", "frame_id", "child_frame_id", "rows", "cols", "dt", "type_id")


@dataclass(frozen=True)
class Pose:
    """A rigid transform: a rotation followed by a translation."""

    rotation: NDArray  # (3, 3)
    translation_m: NDArray  # (3,)

    def transform_points(self, points: ArrayLike) -> NDArray:
        """Return the transformed (..., 3) points, in meters."""
        return np.einsum("ij,...j->...i", self.rotation, np.asarray(points)) + self.translation_m


PoseLike = Pose | PathLike | ArrayLike


def read_pose(source: PoseLike) -> Pose:
    """Return the transform in a 3x4 or 4x4 matrix, or in a JSON, YAML or text file."""
    if isinstance(source, Pose):
        return source
    name = source if isinstance(source, str | os.PathLike) else "`to_robot`"
    with translate_parse_errors(name, _FORMAT_FIX):
        content = read_pose_file(Path(source)) if isinstance(source, str | os.PathLike) else source
        return parse_pose(content, _MAX_TRANSLATION_M)


def reject_pose_options(values_by_flag: dict[str, object]) -> None:
    """Raise DepthfuseError if one of these options is set. They transform positions, and the input has no camera."""
    for flag, value in values_by_flag.items():
        if value is not None:
            raise DepthfuseError(f"{flag} transforms positions, which require --camera. Give both.")


def parse_pose(content: object, max_translation_m: float) -> Pose:
    """Return the transform in a matrix or in a file's parsed content. Raise ValueError or KeyError if it is invalid."""
    return _build_pose(_parse_matrix(content), max_translation_m)


def find_depth_to_color(fields: Fields, is_realsense: bool) -> Pose | None:
    """Return the transform from the depth camera to the color camera, or None unless a key names its direction.

    The key is among a calibration's top-level `fields`, or under "extrinsics".
    """
    fields = fields | normalize_keys(find_value(fields, "extrinsics?", dict) or {})
    forward_value = find_value(fields, _DEPTH_TO_COLOR_KEYS)
    value = find_value(fields, _COLOR_TO_DEPTH_KEYS) if forward_value is None else forward_value
    if value is None:
        return None
    _require_meters(fields)
    pose = _build_pose(_parse_matrix(value, is_column_major=is_realsense), MAX_BASELINE_M)
    if forward_value is None:
        return Pose(pose.rotation.T, -pose.rotation.T @ pose.translation_m)
    return pose


def read_pose_file(path: Path) -> object:
    """Return a file's parsed JSON or YAML or, for plain text, the list of its numbers as strings."""
    text = re.sub(r"#(?!INF|IND|QNAN).*", "", read_text(path))  # Windows prints infinity as 1.#INF
    if text.lstrip().startswith("{") and '"' in text:
        return json.loads(text)
    if ":" in text:
        return read_yaml(path, _FORMAT_FIX)
    return split_numbers(text)


def _parse_matrix(content: object, *, is_column_major: bool = False) -> NDArray:
    """Return the 3x4 matrix in a list of numbers, or in a mapping with a matrix or a rotation and a translation.

    `is_column_major` accepts a rotation of nine numbers, in librealsense's order.
    """
    if isinstance(content, dict):
        fields = normalize_keys(content)
        _require_meters(fields)
        for key in _MATRIX_KEYS:
            if key in fields:
                _require_known_keys(fields, [key], (*_UNIT_KEYS, *_METADATA_KEYS))
                return _parse_matrix(fields[key], is_column_major=is_column_major)
        _require_known_keys(fields, ["rotation", "translation"], (*_UNIT_KEYS, *_METADATA_KEYS))
        rotation = _parse_rotation(fields["rotation"], is_column_major)
        return np.column_stack([rotation, _parse_vector(fields["translation"], "xyz")])
    numbers = flatten_numbers(content)
    if numbers.size not in (12, 16):
        raise ValueError(f"it has {numbers.size} numbers, not 16")
    if numbers[12:].tolist() not in ([], [0, 0, 0, 1]):
        raise ValueError("its last row is not 0 0 0 1, so it is not a row-major rigid transform")
    return numbers[:12].reshape(3, 4)


def _require_meters(fields: Fields) -> None:
    """Raise ValueError if `fields` state a unit other than meters."""
    for key in _UNIT_KEYS:
        unit = fields.get(key, "m")
        if not isinstance(unit, str):
            raise ValueError(f"its {key} is not m")
        if not re.fullmatch("m|met(er|re)s?", unit.lower()):
            raise ValueError(f"its {key} is {unit!r}, but the translation must be in meters")


def _require_known_keys(fields: Fields, expected_keys: list[str], optional_keys: tuple[str, ...] = ()) -> None:
    """Raise ValueError for any other key, which may change the meaning of the transform."""
    for key in fields:
        if key in expected_keys or key in optional_keys:
            continue
        if key[:1].isdigit():  # YAML parses {x: 0,5} as {x: 0, 5: null}
            raise ValueError(f"a number has a decimal comma before {key}: use a decimal point")
        raise ValueError(f"the key {key!r} is unknown; expected {', '.join(expected_keys)}")


def _parse_vector(value: object, axes: str) -> NDArray:
    """Return the vector in a list, or in a mapping with one key per letter of `axes`."""
    if isinstance(value, dict):
        fields = normalize_keys(value)
        _require_known_keys(fields, list(axes))
        value = [fields[axis] for axis in axes]
    numbers = flatten_numbers(value)
    if numbers.size != len(axes):
        raise ValueError(f"a vector has {numbers.size} numbers, not {len(axes)}")
    return numbers


def _parse_rotation(value: Any, is_column_major: bool) -> NDArray:
    """Return the 3x3 rotation in three rows, in nine numbers if `is_column_major`, or in a quaternion's x, y, z, w."""
    if not isinstance(value, dict):
        numbers = flatten_numbers(value)
        if numbers.size == 9 and len(value) == 3:
            return numbers.reshape(3, 3)
        if numbers.size == 9 and is_column_major:
            return numbers.reshape(3, 3).T
        raise ValueError("the order of a flat rotation is ambiguous: name x, y, z and w, or give three rows")
    quaternion = _parse_vector(value, "xyzw")
    if not abs(math.hypot(*quaternion) - 1) < 0.01:
        raise ValueError("its quaternion does not have length 1")
    return convert_quaternion_to_matrix(quaternion)


def _is_rotation(x: list[float], y: list[float], z: list[float]) -> bool:
    """Return whether three rows are orthonormal and right-handed. NumPy takes several times as long for a 3x3."""
    cross = (x[1] * y[2] - x[2] * y[1], x[2] * y[0] - x[0] * y[2], x[0] * y[1] - x[1] * y[0])
    products = ((x, x, 1), (y, y, 1), (z, z, 1), (x, y, 0), (x, z, 0), (y, z, 0))
    return all(abs(math.sumprod(a, b) - expected) <= 0.01 for a, b, expected in products) and math.sumprod(cross, z) > 0


def _build_pose(matrix: NDArray, max_translation_m: float) -> Pose:
    """Return the pose in a 3x4 matrix, or raise ValueError if it is not a plausible rigid transform."""
    rotation = matrix[:, :3]
    translation_m = matrix[:, 3]
    if not _is_rotation(*rotation.tolist()):
        raise ValueError("its rotation is not orthonormal, or is a reflection")
    if not math.hypot(*translation_m) <= max_translation_m:
        raise ValueError(f"its translation must be in meters, and at most {max_translation_m:g}")
    return Pose(rotation, translation_m)
