"""Decodes sensor_msgs/CompressedImage, as image_transport's plugins `compressed` and `compressedDepth` write it.

Its `format` is "ENCODING; CODEC compressed STORED_ENCODING", "ENCODING; compressedDepth CODEC", or only a codec.
"""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from depthfuse.errors import FileError
from depthfuse.io.images import require_valid_size
from depthfuse.io.png import decode_png, is_png
from depthfuse.io.ros.encodings import CORRUPT_MESSAGE_FIX, ENCODINGS, convert_to_rgb
from depthfuse.structures import RgbImage

_DEPTH_HEADER = struct.Struct("<4x2f")  # an enum, then the scale and the offset of quantized inverse depth
_PNG_HEADER_SIZE = 26  # up to the bit depth and the color type
_PNG_GRAYSCALE_ENCODINGS = {b"\x08\x00": "mono8", b"\x10\x00": "mono16"}


def get_original_encoding(message: Any) -> str:
    """Return the lowercase encoding before compression. If neither `format` nor a PNG header states it, it is rgb8."""
    encoding, separator, _ = message.format.lower().partition(";")
    if separator or encoding in ("16uc1", "32fc1"):
        return encoding.strip()
    if "compresseddepth" in encoding:
        return "16uc1"
    header = bytes(message.data[:_PNG_HEADER_SIZE])
    return _PNG_GRAYSCALE_ENCODINGS.get(header[-2:], "rgb8") if is_png(header) else "rgb8"


def decompress_color(message: Any, name: str) -> RgbImage:
    """Return the pixels of a JPEG or a PNG."""
    content = bytes(message.data)
    encoding = get_original_encoding(message)
    with _translate_codec_errors(message, name):
        values = decode_png(content, name) if is_png(content) else _decode_jpeg(content, name)
    if values.ndim == 2 or values.shape[2] == 2:  # the second channel is alpha
        is_mosaic = encoding.startswith("bayer_") and encoding in ENCODINGS
        return convert_to_rgb(np.atleast_3d(values)[..., 0], encoding if is_mosaic else "mono8", name)
    # OpenCV's encoder expects BGR, so a file from RGB pixels has red and blue exchanged.
    channel_order = "bgr" if "compressed rgb" in message.format else "rgb"
    return convert_to_rgb(values, f"{channel_order}a8" if values.shape[2] == 4 else f"{channel_order}8", name)


def decompress_depth(message: Any, name: str) -> NDArray:
    """Return uint16 values in the sensor's unit, or float32 meters with 0 for invalid pixels."""
    content = bytes(message.data)
    has_header = not is_png(content)
    png_content = content[_DEPTH_HEADER.size :] if has_header else content
    is_quantized = get_original_encoding(message) in ("32fc1", "64fc1")
    if message.format.endswith(("rvl", "zstd")) or "jpeg" in message.format or (is_quantized and not has_header):
        raise FileError(
            name,
            f"has depth in the format {message.format[:60]!r}, which is not supported.",
            "Use the transport compressedDepth with its format png, or the uncompressed topic.",
        )
    with _translate_codec_errors(message, name):
        if not is_png(png_content) or png_content[24:_PNG_HEADER_SIZE] != b"\x10\x00":
            raise ValueError("it is not a 16-bit grayscale PNG")
        values = np.atleast_3d(decode_png(png_content, name))[..., 0]  # a transparent value adds a channel
    if not is_quantized:
        return values
    scale, offset = _DEPTH_HEADER.unpack_from(content)
    with np.errstate(all="ignore"):
        depth_m = np.float32(scale) / (values - np.float32(offset))
    np.copyto(depth_m, 0, where=values == 0)
    return depth_m


def _decode_jpeg(content: bytes, name: str) -> NDArray:
    """Decode a JPEG with Pillow, which unlike libjpeg's other wrappers reports truncated data."""
    with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
        require_valid_size(name, *image.size)
        return np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB"))


@contextmanager
def _translate_codec_errors(message: Any, name: str) -> Iterator[None]:
    """Convert a decoder's exceptions in the block to a FileError."""
    try:
        yield
    except Image.UnidentifiedImageError:
        problem = f"has the format {message.format[:60]!r}, and its data is neither JPEG nor PNG."
        raise FileError(name, problem, "Use the transport `compressed`, or the uncompressed topic.") from None
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise FileError(name, f"has truncated or corrupt image data ({error}).", CORRUPT_MESSAGE_FIX) from None
