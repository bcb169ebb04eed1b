"""Decodes the messages of a camera: Image, CompressedImage and CameraInfo, of ROS 1 or ROS 2.

In each function, `name` is the subject of the FileError that an invalid message raises.
"""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import FileError
from depthfuse.io.calibration_fields import translate_parse_errors
from depthfuse.io.intrinsics import AmbiguousRectificationError, parse_camera
from depthfuse.io.ros.compressed import decompress_color, decompress_depth, get_original_encoding
from depthfuse.io.ros.encodings import convert_to_rgb, read_pixels
from depthfuse.structures import Camera, RgbImage

ImageKind = Literal["color", "grayscale", "depth"]

_DEPTH_UNITS = {"16uc1": "mm", "mono16": "mm", "32fc1": "m", "64fc1": "m"}  # REP 118; the RealSense SDK uses mono16
_GRAYSCALE_ENCODINGS = ("mono8", "8uc1")
_CAMERA_INFO_FIX = "Calibrate the camera at the resolution that it publishes."


def get_stamp_ns(message: Any) -> int:
    """Return the time in a message's header, in nanoseconds."""
    stamp = message.header.stamp
    return int(stamp.sec) * 1_000_000_000 + int(stamp.nanosec)


def classify_image(message: Any) -> ImageKind:
    """Return the kind of an Image or a CompressedImage without decoding it.

    mono16 is "depth", although infrared cameras publish it too. An unknown encoding is "color".
    """
    encoding = _get_encoding(message)
    if encoding in _DEPTH_UNITS:
        return "depth"
    return "grayscale" if encoding in _GRAYSCALE_ENCODINGS else "color"


def decode_color_image(message: Any, name: str) -> RgbImage:
    """Return the pixels of a color or grayscale image. They may be a read-only view of the message's data."""
    encoding = _get_encoding(message)
    if encoding in _DEPTH_UNITS and encoding != "mono16":
        raise FileError(name, f"has the depth encoding {encoding.upper()}.", "Give the color topic instead.")
    if _is_compressed(message):
        return decompress_color(message, name)
    return convert_to_rgb(read_pixels(message, name), encoding, name)


def decode_depth_image(message: Any, name: str) -> tuple[NDArray, str]:
    """Return the (H, W) stored values, which may be a read-only view, and the unit of their encoding: "mm" or "m".

    Invalid pixels are 0, NaN or infinite, all of which `convert_stored_depth` accepts.
    """
    encoding = _get_encoding(message)
    if encoding not in _DEPTH_UNITS:
        problem = f"has the encoding {encoding[:40]!r}, which contains no distances."
        raise FileError(name, problem, "Give a depth topic with the encoding 16UC1 or 32FC1.")
    values = decompress_depth(message, name) if _is_compressed(message) else read_pixels(message, name)
    return values, _DEPTH_UNITS[encoding]


def parse_camera_info(message: Any, is_rectified: bool | None, name: str) -> Camera | None:
    """Return the camera of the published images, after binning and cropping, or None if it is uncalibrated.

    Rectified images have the intrinsics in P, and raw images those in K and D. If `is_rectified` is None, it is
    inferred as for a calibration file.
    """
    matrices = {key: getattr(message, key if hasattr(message, key) else key.upper()) for key in "kdp"}
    if not np.any(matrices["k"]):
        return None
    fields = {
        **matrices,
        **{key: getattr(message, key) for key in ("width", "height", "distortion_model", "binning_x", "binning_y")},
        "roi": {key: getattr(message.roi, key) for key in ("x_offset", "y_offset", "width", "height", "do_rectify")},
        "rectified": is_rectified,
    }
    if is_rectified:  # the lens model does not affect rectified images, so it may be an unsupported one
        del fields["d"], fields["distortion_model"]
    try:
        with translate_parse_errors(name, _CAMERA_INFO_FIX):
            return parse_camera(fields, name)
    except AmbiguousRectificationError as error:  # the original fixes are edits to a calibration file
        raise FileError(name, error.problem, "Give `rectified`: true for a topic such as image_rect.") from None
    except FileError as error:
        raise FileError(name, error.problem, _CAMERA_INFO_FIX) from None


def _is_compressed(message: Any) -> bool:
    return hasattr(message, "format")


def _get_encoding(message: Any) -> str:
    return get_original_encoding(message) if _is_compressed(message) else message.encoding.lower()
