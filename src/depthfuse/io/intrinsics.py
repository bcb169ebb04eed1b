"""Parses one camera's intrinsics and lens distortion, and ROS's projection matrix, region of interest and binning."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import FileError
from depthfuse.io.calibration_fields import (
    Fields,
    find_flag,
    find_number,
    find_numbers,
    find_value,
    flatten_numbers,
    normalize_keys,
)
from depthfuse.structures import Camera

MATRIX_KEYS = r"k|cam_k|camera_?matrix|intrinsics?(_matrix)?"
PROJECTION_KEYS = r"p|projection_matrix"

_INTRINSIC_KEYS = {"fx": "fx", "fy": "fy", "cx": "cx|ppx|u0", "cy": "cy|ppy|v0"}
_DISTORTION_KEYS = r"dist(ortion)?([-_ ]?(coeff?s?|coefficients?|params|parameters|matrix|vector))?|coeff?s|d|kc"
# Keys whose order of coefficients is unknown. Android's lens_distortion, for example, has k3 before p1 and p2.
_OTHER_DISTORTION_KEY_PATTERN = re.compile(r"(?<!un)distor[ts]ion|dist_?coef|radial|tangential|^[kp]_[1-6]$")
_UNRELATED_KEY_PATTERN = re.compile(r"model|type|error|depth|^(is|has|use|apply)_|(?<![a-z])(ir|right)(?![a-z])")
_DISTORTION_METADATA_KEYS = r".*(model|type)|name"
_OPENCV_COEFFICIENTS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")
_FISHEYE_COEFFICIENTS = ("k1", "k2", "k3", "k4")
_OPENCV_MODELS = r"none|pinhole|plumb.?bob|rational|rad.?tan|radial.tangential|brown|opencv"
_FISHEYE_MODELS = r"fisheye|equidistant|kannala|^kb4?$"
_UNSUPPORTED_MODELS = r"f.?theta|omni|double.?sphere|equirect|unified|prism.fisheye|fisheye.?62|^(mei|ds|e?ucm|fov)$"
_REALSENSE_MODEL_NAMES = {"3": "ftheta", "5": "kannala_brandt4"}  # the other values of rs2_distortion are OpenCV's

_MIN_FOCAL_LENGTH = 0.13  # as a fraction of the image's width: a field of view of 150 degrees
_MAX_SKEW = 0.01  # as a fraction of the focal length
_MAX_PRINCIPAL_POINT_OFFSET = 0.15  # from the center, as a fraction of the image's size
_ASPECT_RATIO_RANGE = (1.2, 1.95)  # of the usual sensor modes, from 5:4 to 17:9
_MAX_RAY_DIFFERENCE = 0.01  # in meters at a depth of 1 m, for two cameras to be interchangeable


class AmbiguousRectificationError(FileError):
    """A calibration describes raw and rectified images differently, and nothing states which the images are."""


def parse_camera(fields: Fields, name: str) -> Camera:
    """Return the camera that `fields` describe. Its width and height are 0 if they are absent.

    `name` is the subject of error messages.
    """
    raw_camera = _parse_raw_camera(fields)
    _require_pixel_units(raw_camera)
    if raw_camera.width and not find_flag(fields, "cropped"):
        _require_matching_resolution(raw_camera, name)
    rectified_camera = _parse_rectified_camera(fields, raw_camera)
    is_rectified = _are_images_rectified(fields, raw_camera, rectified_camera, name)
    camera = rectified_camera if is_rectified else raw_camera
    if "roi" in fields:
        camera = _apply_roi(camera, normalize_keys(fields["roi"]), is_warped=camera != raw_camera)
    return _apply_binning(camera, fields)


def has_intrinsics(fields: Fields) -> bool:
    """Return whether `fields` have a focal length or an intrinsic matrix."""
    return find_value(fields, f"fx|{MATRIX_KEYS}") is not None


def are_cameras_equivalent(camera: Camera, other_camera: Camera) -> bool:
    """Return whether two cameras unproject the pixels of `camera`'s image to nearly the same points."""
    fractions = np.linspace(0.05, 0.95, 5)
    columns, rows = np.meshgrid(
        fractions * (camera.width or 2 * camera.cx), fractions * (camera.height or 2 * camera.cy)
    )
    if camera.width and other_camera.width:
        other_camera = other_camera.scale_to(camera.width, camera.height)
    points, other_points = (
        candidate.unproject(rows.ravel(), columns.ravel(), np.ones(rows.size)) for candidate in (camera, other_camera)
    )
    return np.allclose(points, other_points, rtol=0, atol=_MAX_RAY_DIFFERENCE)


def _parse_raw_camera(fields: Fields) -> Camera:
    """Return the intrinsics in separate keys or in a matrix, with the lens distortion."""
    matrix = find_value(fields, MATRIX_KEYS)
    if "fx" not in fields and matrix is not None:
        fields = fields | _parse_intrinsic_matrix(matrix)
    intrinsics = []
    for key, key_pattern in _INTRINSIC_KEYS.items():
        value = find_number(fields, key_pattern)
        if value is None:
            raise KeyError(key)
        intrinsics.append(value)
    fx, fy, cx, cy = intrinsics
    width = find_number(fields, "(image_?)?width|w") or 0
    height = find_number(fields, "(image_?)?height|h") or 0
    has_valid_size = min(width, height) >= 1 or width == height == 0
    if min(fx, fy) <= 0 or not has_valid_size:
        raise ValueError("fx, fy, width and height must be positive")
    is_fisheye = _is_fisheye_model(fields)
    return Camera(fx, fy, cx, cy, int(width), int(height), _parse_distortion(fields, is_fisheye), is_fisheye)


def _parse_intrinsic_matrix(value: Any) -> dict[str, float]:
    """Return fx, fy, cx and cy in a 3x3, 3x4 or 4x4 matrix."""
    numbers = flatten_numbers(value)
    if numbers.size not in (9, 12, 16):
        raise ValueError(f"its matrix has {numbers.size} numbers, not 9")
    if not numbers.any():
        raise ValueError("its matrix is all zeros, which marks an uncalibrated camera")
    matrix = numbers.reshape(-1, 3 if numbers.size == 9 else 4)[:3, :3]
    if matrix[2, :2].any():  # column-major, as in Open3D and MATLAB
        matrix = matrix.T
    if matrix[2].tolist() != [0, 0, 1] or matrix[1, 0] or abs(matrix[0, 1]) > _MAX_SKEW * abs(matrix[0, 0]):
        raise ValueError("its matrix is not fx 0 cx, 0 fy cy, 0 0 1")
    (fx, _, cx), (_, fy, cy), _ = matrix.tolist()
    return {"fx": fx, "fy": fy, "cx": cx, "cy": cy}


def _require_pixel_units(camera: Camera) -> None:
    """Raise ValueError if the focal length is too short to be in pixels."""
    width = camera.width or 2 * camera.cx
    height = camera.height or 2 * camera.cy
    if camera.fx < _MIN_FOCAL_LENGTH * width or camera.fy < _MIN_FOCAL_LENGTH * height:
        raise ValueError(
            f"fx {camera.fx:g} and fy {camera.fy:g} give a field of view above 150 degrees, so they are normalized or "
            "in millimeters; in pixels, fx is the focal length times the image's width over the sensor's width"
        )


def _require_matching_resolution(camera: Camera, name: str) -> None:
    """Raise FileError if the principal point is the center of an image of another size."""
    offset = max(abs((camera.cx + 0.5) / camera.width - 0.5), abs((camera.cy + 0.5) / camera.height - 0.5))
    smaller, larger = sorted((camera.cx, camera.cy))
    if offset <= _MAX_PRINCIPAL_POINT_OFFSET or smaller <= 0:
        return
    min_ratio, max_ratio = _ASPECT_RATIO_RANGE
    if min_ratio <= larger / smaller <= max_ratio or offset > 0.5:
        raise FileError(
            name,
            f"has the principal point ({camera.cx:g}, {camera.cy:g}), which is the center of an image of about "
            f"{2 * camera.cx + 1:.0f}x{2 * camera.cy + 1:.0f}, but its size is {camera.width}x{camera.height}.",
            'Give the resolution of the calibration as its width and height. For an off-center crop, add "cropped": '
            "true to the file or the dict.",
        )


def _is_fisheye_model(fields: Fields) -> bool:
    """Return whether the lens model is OpenCV's fisheye model. Raise ValueError for a model that is not OpenCV's."""
    is_fisheye = bool(find_flag(fields, "(is_)?fisheye(_model)?"))
    for key in ("distortion_model", "distortion_type", "camera_model", "model"):
        if not isinstance(fields.get(key), str | int):
            continue
        model = str(fields[key]).strip().lower()
        model = _REALSENSE_MODEL_NAMES.get(model, model)
        is_known = re.search(f"{_OPENCV_MODELS}|{_FISHEYE_MODELS}|^[0124]?$", model)
        # The other keys may hold the device's name.
        if re.search(_UNSUPPORTED_MODELS, model) or (key.startswith("distortion") and not is_known):
            raise ValueError(f"the lens model {model!r} is not supported, only OpenCV's standard and fisheye models")
        is_fisheye |= bool(re.search(_FISHEYE_MODELS, model))
    return is_fisheye


def _parse_distortion(fields: Fields, is_fisheye: bool) -> tuple[float, ...]:
    """Return the coefficients in a list or in separate keys. They are 0 if they are absent."""
    names = _FISHEYE_COEFFICIENTS if is_fisheye else _OPENCV_COEFFICIENTS
    value = find_value(fields, _DISTORTION_KEYS)
    if value is not None and not (isinstance(value, dict) and "data" not in value):
        coefficients = flatten_numbers(value)
        if coefficients.any():
            return tuple(coefficients.tolist())
        unread_keys = _select_distortion_keys(fields)
    elif value is not None:
        section = normalize_keys(value)
        coefficients = _collect_coefficients(section, names)
        unread_keys = [key for key in section if key not in names and not re.fullmatch(_DISTORTION_METADATA_KEYS, key)]
        fields = fields | section
    else:
        coefficients = _collect_coefficients(fields, names)
        unread_keys = _select_distortion_keys(fields)
    for key in unread_keys:
        if _has_nonzero_number(fields[key]) and not find_flag(fields, "rectified"):
            raise ValueError(
                f'the lens distortion in "{key}" has an unknown order; give one list: "distortion": [k1, k2, p1, p2, '
                'k3], or "rectified": true if the images are undistorted'
            )
    return tuple(coefficients.tolist())


def _select_distortion_keys(fields: Fields) -> list[str]:
    """Return the keys that are named for the lens distortion of this camera, other than its separate coefficients."""
    return [
        key
        for key in fields
        if (re.fullmatch(_DISTORTION_KEYS, key) or _OTHER_DISTORTION_KEY_PATTERN.search(key))
        and not _UNRELATED_KEY_PATTERN.search(key)
    ]


def _has_nonzero_number(value: object) -> bool:
    """Return whether `value`, which may be nested, contains a number other than 0."""
    if isinstance(value, dict):
        return _has_nonzero_number(value["data"] if "data" in value else list(value.values()))
    if isinstance(value, list | tuple | np.ndarray):
        return any(map(_has_nonzero_number, value))
    try:
        return float(str(value)) != 0
    except ValueError:
        return False


def _collect_coefficients(fields: Fields, names: tuple[str, ...]) -> NDArray:
    """Return the values of the keys `names`, with 0 for an absent key."""
    return flatten_numbers([fields.get(name, 0) for name in names])


def _parse_rectified_camera(fields: Fields, raw_camera: Camera) -> Camera:
    """Return the camera of the rectified images: ROS's projection matrix, or else the raw camera without distortion."""
    camera = replace(raw_camera, distortion=(), is_fisheye=False)
    projection = find_numbers(fields, PROJECTION_KEYS)
    if projection.size != 12 or not projection.any():
        return camera
    intrinsics = _parse_intrinsic_matrix(projection)
    if min(intrinsics["fx"], intrinsics["fy"]) < 1:
        raise ValueError("fx and fy of its projection matrix must be at least 1 pixel")
    return replace(camera, fx=intrinsics["fx"], fy=intrinsics["fy"], cx=intrinsics["cx"], cy=intrinsics["cy"])


def _are_images_rectified(fields: Fields, raw_camera: Camera, rectified_camera: Camera, name: str) -> bool:
    """Return whether `rectified_camera` describes the images. Raise FileError if the fields do not determine it."""
    is_rectified = find_flag(fields, "rectified")
    if is_rectified is not None:
        return is_rectified
    # A driver zeroes the distortion of a rectified stream, and only a rectified stereo pair has a baseline.
    if not raw_camera.is_distorted or find_numbers(fields, PROJECTION_KEYS)[3:4].any():
        return True
    # A driver that does not rectify copies K into P.
    if are_cameras_equivalent(replace(raw_camera, distortion=(), is_fisheye=False), rectified_camera):
        return False
    if are_cameras_equivalent(raw_camera, rectified_camera):
        return False
    raise AmbiguousRectificationError(
        name,
        f"describes both raw images (K, fx {raw_camera.fx:g}) and rectified images (P, fx {rectified_camera.fx:g}).",
        "Add `rectified: true` if the images are from a topic such as image_rect, and otherwise `rectified: false`.",
    )


def _apply_roi(camera: Camera, roi_fields: Fields, is_warped: bool) -> Camera:
    """Return the camera of ROS's region of interest. `is_warped` is whether rectification changes the images."""
    x_offset, y_offset, width, height = (
        int(find_number(roi_fields, key) or 0) for key in ("x_offset", "y_offset", "width", "height")
    )
    if (x_offset, y_offset) == (0, 0) and (width, height) in ((0, 0), (camera.width, camera.height)):
        return camera
    if not (0 <= x_offset < x_offset + width <= camera.width and 0 <= y_offset < y_offset + height <= camera.height):
        raise ValueError(f"its roi is empty, or is not inside the image of {camera.width}x{camera.height}")
    if is_warped and find_flag(roi_fields, "do_rectify"):
        raise ValueError("its roi is in raw pixels (do_rectify), but the images are rectified")
    return replace(camera, cx=camera.cx - x_offset, cy=camera.cy - y_offset, width=width, height=height)


def _apply_binning(camera: Camera, fields: Fields) -> Camera:
    """Return the camera of the images after ROS's binning, in which 0 means 1."""
    binning_x, binning_y = (int(find_number(fields, key) or 1) for key in ("binning_x", "binning_y"))
    if binning_x == binning_y == 1:
        return camera
    if not (1 <= binning_x <= camera.width and 1 <= binning_y <= camera.height):
        raise ValueError(f"its binning of {binning_x}x{binning_y} does not fit {camera.width}x{camera.height} pixels")
    return camera.scale_to(camera.width // binning_x, camera.height // binning_y)
