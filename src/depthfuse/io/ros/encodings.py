"""Converts the pixels of a sensor_msgs/Image, in the encodings of sensor_msgs/image_encodings, to arrays."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import FileError
from depthfuse.io.images import require_valid_size
from depthfuse.io.white_level import select_white_level
from depthfuse.structures import RgbImage

CORRUPT_MESSAGE_FIX = "Check the node that published it."


class Encoding(NamedTuple):
    """The memory layout of an image encoding."""

    dtype: str
    channel_count: int
    rgb_conversion: int | None = None  # the code for cv2.cvtColor; None for RGB itself and for depth


_CHANNEL_ORDERS = {
    "rgb": (3, None),
    "bgr": (3, cv2.COLOR_BGR2RGB),
    "rgba": (4, cv2.COLOR_RGBA2RGB),
    "bgra": (4, cv2.COLOR_BGRA2RGB),
    "mono": (1, cv2.COLOR_GRAY2RGB),
    "bayer_rggb": (1, cv2.COLOR_BayerRGGB2RGB),
    "bayer_bggr": (1, cv2.COLOR_BayerBGGR2RGB),
    "bayer_gbrg": (1, cv2.COLOR_BayerGBRG2RGB),
    "bayer_grbg": (1, cv2.COLOR_BayerGRBG2RGB),
}
# The keys are lowercase.
ENCODINGS = {
    **{f"{order}8": Encoding("u1", *layout) for order, layout in _CHANNEL_ORDERS.items()},
    **{f"{order}16": Encoding("u2", *layout) for order, layout in _CHANNEL_ORDERS.items()},
    # OpenCV's type names state no channel order, so they have OpenCV's.
    "8uc1": Encoding("u1", 1, cv2.COLOR_GRAY2RGB),
    "8uc3": Encoding("u1", 3, cv2.COLOR_BGR2RGB),
    "8uc4": Encoding("u1", 4, cv2.COLOR_BGRA2RGB),
    "uyvy": Encoding("u1", 2, cv2.COLOR_YUV2RGB_UYVY),
    "yuv422": Encoding("u1", 2, cv2.COLOR_YUV2RGB_UYVY),
    "yuyv": Encoding("u1", 2, cv2.COLOR_YUV2RGB_YUY2),
    "yuv422_yuy2": Encoding("u1", 2, cv2.COLOR_YUV2RGB_YUY2),
    "nv12": Encoding("u1", 1, cv2.COLOR_YUV2RGB_NV12),
    "nv21": Encoding("u1", 1, cv2.COLOR_YUV2RGB_NV21),
    "16uc1": Encoding("u2", 1),
    "32fc1": Encoding("f4", 1),
    "64fc1": Encoding("f8", 1),
}
_SEMI_PLANAR_ENCODINGS = ("nv12", "nv21")  # half as many rows of chroma follow the rows of luma


def read_pixels(message: Any, name: str) -> NDArray:
    """Return an Image's (H, W) or (H, W, C) values in native byte order, as a view of its data where possible."""
    encoding_name = message.encoding.lower()
    if encoding_name not in ENCODINGS:
        fix = "Publish color as rgb8 or bgr8, and depth as 16UC1 or 32FC1."
        raise FileError(name, f"has the encoding {message.encoding[:40]!r}, which is not supported.", fix)
    require_valid_size(name, message.width, message.height)
    encoding = ENCODINGS[encoding_name]
    dtype = np.dtype(encoding.dtype).newbyteorder(">" if message.is_bigendian else "<")
    data = np.frombuffer(message.data, np.uint8)
    row_count = message.height * 3 // 2 if encoding_name in _SEMI_PLANAR_ENCODINGS else message.height
    row_size = message.width * encoding.channel_count * dtype.itemsize
    # Some publishers leave `step` at 0 or count it in pixels, which is unambiguous if the rows have no padding.
    step = row_size if data.size == row_count * row_size else message.step
    if step < row_size or data.size != row_count * step:
        raise FileError(
            name,
            f"has {data.size} bytes of data, which is not a {message.width}x{message.height} {message.encoding} "
            f"image with a step of {message.step}.",
            CORRUPT_MESSAGE_FIX,
        )
    values = data.reshape(row_count, step)[:, :row_size].view(dtype)
    if encoding.channel_count > 1:
        values = values.reshape(row_count, message.width, encoding.channel_count)
    return np.require(values, dtype.newbyteorder("="), ["C_CONTIGUOUS", "ALIGNED"])


def convert_to_rgb(values: NDArray, encoding_name: str, name: str) -> RgbImage:
    """Convert the result of `read_pixels` for a color or grayscale encoding to 8-bit RGB."""
    if values.dtype == np.uint16:  # drivers store 10 or 12 bits in the low bits too
        values = cv2.convertScaleAbs(values, alpha=255 / select_white_level(float(values.max())))
    conversion = ENCODINGS[encoding_name].rgb_conversion
    if conversion is None:
        return values
    try:
        return np.asarray(cv2.cvtColor(values, conversion))
    except cv2.error:
        problem = f"has an odd width or height, which the encoding {encoding_name} does not allow."
        raise FileError(name, problem, CORRUPT_MESSAGE_FIX) from None
