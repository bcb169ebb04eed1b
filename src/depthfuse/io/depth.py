"""Converts stored depth values to meters, and writes depth files. No other module applies a depth unit."""

import math
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import DepthfuseError, DepthUnitError, FileError
from depthfuse.io.calibration import Calibration, read_calibration
from depthfuse.io.depth_encodings import (
    convert_radial_depth,
    is_radial_name,
    reject_nonlinear_values,
    remove_sentinel_values,
)
from depthfuse.io.depth_files import StoredDepth, extract_single_channel, read_stored_depth
from depthfuse.io.depth_statistics import compute_median_depth, sample_valid_depth
from depthfuse.io.depth_units import (
    SPECIFY_UNIT_HINT,
    DepthFormat,
    get_default_unit,
    is_disparity_unit,
    normalize_depth_unit,
    parse_depth_unit,
)
from depthfuse.io.images import encode_image
from depthfuse.io.png import encode_png, insert_png_description, write_png
from depthfuse.options.commands import ReadDepthOptions
from depthfuse.options.declaration import expand_options
from depthfuse.structures import DepthMap, DepthOrigin

_SATURATED_VALUE = 65534  # sensors store it or 65535 for an invalid pixel
_MAX_ROUNDING_M = 0.00051  # half a step of millimeters, with a margin for float32
_UNAMBIGUOUS_DEPTH_SCALES = (None, 1, 1000, 0.001)
# No depth camera produces a median outside this range, so such values are in another unit.
_MIN_MEDIAN_M = 0.03
_MAX_MEDIAN_M = 150.0
# The metadata that `write_depth` stores. Releases have written these texts, so they are a saved format.
_ORIGIN_BY_DESCRIPTION: dict[str, DepthOrigin] = {f"{origin} depth": origin for origin in get_args(DepthOrigin)}


class ConvertedDepth(NamedTuple):
    """Depth in meters, before any limit, and how it was obtained from the stored values."""

    depth_m: DepthMap
    unit: str
    is_unit_assumed: bool  # whether neither the options, the file nor the calibration states `unit`
    origin: DepthOrigin


@expand_options(ReadDepthOptions)
def read_depth(options: ReadDepthOptions) -> DepthMap:
    """Read a depth file and convert it to meters. Without an image, it cannot confirm a unit that nothing states.

    Returns:
        (H, W) float32 depth in meters, 0 where it is invalid.
    """
    calibration = None if options.camera is None else read_calibration(options.camera)
    unit = None if options.unit is None else normalize_depth_unit(options.unit)
    depth_format = DepthFormat(unit, options.min_depth, options.max_depth)
    converted = convert_stored_depth(read_stored_depth(options.path), depth_format, str(options.path), calibration)
    return depth_format.apply_limits(converted.depth_m)


def write_depth(stem: Path, depth_m: DepthMap, origin: DepthOrigin = "measured") -> tuple[Path, str]:
    """Write depth in the default unit of its dtype, with `origin` as metadata. Return the path and the unit.

    The file is a 16-bit PNG in millimeters if the range fits, and otherwise a float TIFF in meters.
    """
    description = f"{origin} depth"
    depth_mm = np.rint(depth_m * 1000)
    if depth_mm.max() < _SATURATED_VALUE:
        path = stem.with_name(f"{stem.name}.png")
        path.write_bytes(insert_png_description(encode_png(depth_mm.astype(np.uint16)), description))
        return path, "mm"
    path = stem.with_name(f"{stem.name}.tiff")
    path.write_bytes(encode_image(depth_m, "TIFF", description=description))
    return path, "m"


def select_storage_unit(unit: str) -> str:
    """Return the unit in which `write_sensor_depth` keeps the resolution of depth that was read in `unit`."""
    if is_disparity_unit(unit):
        return "m"
    return "mm" if unit == "sunrgbd" else unit


def write_sensor_depth(stem: Path, depth_m: DepthMap, unit: str) -> Path:
    """Write depth in steps of `unit`, which the caller must record, and return the path.

    The file is a 16-bit PNG if the range fits and rounding changes no depth by over 0.5 mm, and else a float TIFF.
    """
    step_m = parse_depth_unit(unit)
    steps = depth_m * np.float32(1 / step_m)
    rounded_steps = np.rint(steps)
    if rounded_steps.max() < _SATURATED_VALUE and np.abs(rounded_steps - steps).max() * step_m <= _MAX_ROUNDING_M:
        path = stem.with_name(f"{stem.name}.png")
        write_png(path, rounded_steps.astype(np.uint16))
        return path
    path = stem.with_name(f"{stem.name}.tiff")
    path.write_bytes(encode_image(steps, "TIFF", compression="tiff_adobe_deflate"))
    return path


def is_written_depth(description: str) -> bool:
    """Return whether `write_depth` wrote a file with `description`. It is aligned with the displayed image."""
    return description in _ORIGIN_BY_DESCRIPTION


def convert_stored_depth(
    stored: StoredDepth, depth_format: DepthFormat, name: str, calibration: Calibration | None = None
) -> ConvertedDepth:
    """Convert stored values to (H, W) meters, with 0 for invalid pixels. `name` is their file or API parameter."""
    values = extract_single_channel(stored.values, name)
    origin = _ORIGIN_BY_DESCRIPTION.get(stored.description)
    if origin == "relative":
        raise FileError(name, "contains relative depth, which has no scale.", "Remove it, or give measured depth.")
    if origin is not None:
        unit = _get_written_unit(values, depth_format, name)
        return ConvertedDepth(_apply_unit(values, unit, name, None), unit, False, origin)

    stated_unit = depth_format.unit
    if stated_unit is None and calibration is not None:
        stated_unit = _get_calibration_unit(values, calibration)
    if stated_unit is None:
        _require_unambiguous_unit(values, name, calibration)
    unit = stated_unit or get_default_unit(values, depth_format.integer_unit)
    depth_m = _apply_unit(values, unit, name, calibration)
    if not is_disparity_unit(unit):  # distant pixels share a few small disparities
        remove_sentinel_values(depth_m)
    if unit == "m":
        reject_nonlinear_values(depth_m, name, is_unit_assumed=stated_unit is None)
    if stated_unit is None:
        _require_plausible_median(depth_m, depth_format, unit, name)
    else:
        _require_consistent_dtype(values, depth_m, unit, name)
    if is_radial_name(name):
        if calibration is None:
            problem = "is named as radial distance, and its conversion to depth along the optical axis needs a camera."
            raise FileError(name, problem, "Give --camera, or the planar depth, such as distance_to_image_plane.")
        depth_m = convert_radial_depth(depth_m, calibration.get_camera(depth_m.shape))
    return ConvertedDepth(depth_m, unit, stated_unit is None, "measured")


def _get_written_unit(values: NDArray, depth_format: DepthFormat, name: str) -> str:
    """Return the unit of a file from `write_depth`. Raise DepthUnitError if `depth_format` states another."""
    unit = get_default_unit(values)
    stated_unit = depth_format.unit or unit
    is_length = stated_unit != "sunrgbd" and not is_disparity_unit(stated_unit)
    if not (is_length and math.isclose(parse_depth_unit(stated_unit), parse_depth_unit(unit))):
        raise DepthUnitError(name, f"was written by depthfuse in {unit}, not in {stated_unit}.", "Omit --depth-unit.")
    return unit


def _get_calibration_unit(values: NDArray, calibration: Calibration) -> str | None:
    """Return the unit that a camera file states for `values`."""
    # A sensor's scale applies to the integers that it delivers. Floats have been converted since.
    if calibration.depth_unit is None or (calibration.depth_scale is not None and values.dtype.kind == "f"):
        return None
    try:
        return normalize_depth_unit(calibration.depth_unit)
    except DepthfuseError as error:
        raise FileError(calibration.name, "has an invalid depth_unit.", str(error)) from None


def _require_unambiguous_unit(values: NDArray, name: str, calibration: Calibration | None) -> None:
    """Raise FileError if the dtype or the calibration contradicts the default unit."""
    if values.dtype.itemsize == 1:
        raise FileError(
            name,
            "has 8 bits per pixel, so it is probably a visualization of depth and contains no distances.",
            "Export the raw 16-bit depth instead, or specify the length of one step with --depth-unit.",
        )
    if calibration and calibration.depth_unit is None and calibration.depth_scale not in _UNAMBIGUOUS_DEPTH_SCALES:
        problem = f"has a depth scale of {calibration.depth_scale:g}, which tools interpret in different ways."
        raise FileError(calibration.name, problem, f"{SPECIFY_UNIT_HINT}, such as 0.25mm.")


def _require_plausible_median(depth_m: DepthMap, depth_format: DepthFormat, unit: str, name: str) -> None:
    """Raise FileError if the median depth in the assumed `unit` is outside `_MIN_MEDIAN_M` to `_MAX_MEDIAN_M`."""
    # The limits remove noise, such as the sky. If they remove every pixel, the unit is validated on all of them.
    median_m = compute_median_depth(depth_format.apply_limits(depth_m), 300) or compute_median_depth(depth_m, 300)
    if median_m is not None and not _MIN_MEDIAN_M <= median_m <= _MAX_MEDIAN_M:
        raise FileError(
            name,
            f"has a median depth of {median_m:.4g} m if its unit is {unit}, which is outside the plausible range of "
            f"{_MIN_MEDIAN_M:g} to {_MAX_MEDIAN_M:g} m.",
            f"{SPECIFY_UNIT_HINT}, such as mm or m.",
        )


def _require_consistent_dtype(values: NDArray, depth_m: DepthMap, unit: str, name: str) -> None:
    """Raise DepthUnitError if the stated `unit` is a sensor's step for float meters, or meters for a sensor's steps."""
    if is_disparity_unit(unit) or (unit != "m" and values.dtype.kind != "f"):
        return
    sample_m = sample_valid_depth(depth_m, 300)
    if not sample_m.size:
        return
    median_m = sample_m[sample_m.size // 2]
    problem = f"has {values.dtype} values with a median of {median_m:.4g} m in the stated unit {unit}"
    if unit != "m" and median_m < _MIN_MEDIAN_M:
        fix = "Give --depth-unit m. If the scene is really this near, convert the values to meters first."
        raise DepthUnitError(name, f"{problem}, so they are probably meters already.", fix)
    if unit == "m" and median_m > _MAX_MEDIAN_M and (sample_m == np.rint(sample_m)).all():
        fix = "Give --depth-unit the length of one step, such as mm, or 1.0m if the steps are really meters."
        raise DepthUnitError(name, f"{problem}, and all are whole numbers, as a sensor's steps are.", fix)


def _apply_unit(values: NDArray, unit: str, name: str, calibration: Calibration | None) -> DepthMap:
    """Convert (H, W) values to meters, and set saturated, negative and non-finite ones to 0."""
    if unit in ("sunrgbd", "cityscapes") and values.dtype != np.uint16:
        raise FileError(name, f"is not 16-bit, which the encoding {unit} requires.", "Correct --depth-unit.")
    if unit == "sunrgbd":  # millimeters, rotated left by 3 bits
        values = (values >> 3) | (values << 13)
    is_disparity = is_disparity_unit(unit)
    with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
        scaled = np.divide(values, np.float32(1 / parse_depth_unit(unit)), dtype=np.float32)
        if unit == "cityscapes":  # the stored value is 256 * disparity + 1
            scaled -= np.float32(1 / 256)
        depth_m = _convert_disparity(scaled, calibration, name) if is_disparity else scaled
        # The conditions skip both passes for the common case, unsigned integers without saturation.
        if values.dtype.kind != "u" or is_disparity:
            np.copyto(depth_m, 0, where=~((depth_m > 0) & (depth_m < np.inf)))
        if not float(values.max()) < _SATURATED_VALUE:  # also true if the maximum is NaN
            np.copyto(depth_m, 0, where=(values == _SATURATED_VALUE) | (values == _SATURATED_VALUE + 1))
    return depth_m


def _convert_disparity(disparity: NDArray[np.float32], calibration: Calibration | None, source: object) -> DepthMap:
    """Convert disparity, in pixels of the map's own resolution, to meters."""
    if calibration is None or not calibration.baseline_m:
        raise FileError(
            source,
            "contains disparity, which requires the stereo camera's focal length and baseline.",
            'Give --camera a file that has them, with the baseline in meters as "baseline_m".',
        )
    camera = calibration.get_camera(disparity.shape)
    scale = max(disparity.shape) / max(camera.width, camera.height)
    offset_disparity = disparity + np.float32(calibration.disparity_offset * scale)
    depth_m = np.float32(camera.fx * scale * calibration.baseline_m) / offset_disparity
    return np.where(disparity > 0, depth_m, np.float32(0))
