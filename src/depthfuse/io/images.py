"""Decodes and encodes image files."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from depthfuse.errors import DepthfuseError, FileError
from depthfuse.io.exif import TRANSPOSED_ORIENTATIONS, apply_orientation, read_orientation, revert_orientation
from depthfuse.io.file_pairing import get_suffix
from depthfuse.io.files import PathLike, read_bytes
from depthfuse.io.matlab import LazyArray
from depthfuse.io.opencv_decoding import decode_with_opencv
from depthfuse.io.tiff import TIFF_SUFFIXES, decode_tiff_page, open_tiff_page
from depthfuse.io.unsupported_formats import require_supported_format
from depthfuse.io.white_level import scale_to_8bit

JPEG_SUFFIXES = frozenset({".jpg", ".jpeg"})
IMAGE_SUFFIXES = JPEG_SUFFIXES | {".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
MAX_PIXEL_COUNT = 100_000_000

Rgb = tuple[int, int, int]
# "high_bit_depth" is one channel of 16 bits or more, and "single_channel_8bit" is a lossless one of 8 bits or fewer.
PixelFormat = Literal["color", "single_channel_8bit", "high_bit_depth"]

_SINGLE_CHANNEL_8BIT_MODES = ("1", "L", "LA", "P")
_MIN_PREVIEW_SIZE = (60, 60)


class ImageTooLargeError(FileError):
    """An image has more than MAX_PIXEL_COUNT pixels."""


@dataclass(frozen=True)
class DecodedImage:
    """An image as it is stored, before its EXIF orientation is applied."""

    pixels: NDArray[np.uint8]  # (H, W, 3) RGB; a preview is (h, w) grayscale, and may be downscaled
    shape: tuple[int, int]  # (H, W) at full resolution
    orientation: int = 1  # the value of the EXIF tag


def require_valid_size(source: object, width: int, height: int) -> None:
    """Raise FileError, naming `source`, if an image of this size is empty or has over MAX_PIXEL_COUNT pixels."""
    if width * height > MAX_PIXEL_COUNT:
        raise ImageTooLargeError(source, f"is {width}x{height}, over the limit of 100 megapixels.", "Downscale it.")
    if width * height == 0:
        raise FileError(source, f"is {width}x{height}, so it has no pixels.", "Check its source.")


@contextmanager
def open_image(path: PathLike, content: bytes | None = None) -> Iterator[Image.Image]:
    """Open an image with Pillow and validate its size. A decoding error in the block becomes a FileError.

    `content` is decoded in place of the file, if it has been read already.
    """
    # OpenCV is unsuitable here: it pads a truncated JPEG with gray and reports no error.
    with translate_decoding_errors(path), Image.open(path if content is None else io.BytesIO(content)) as image:
        if isinstance(image, ImageFile.StubImageFile):  # Pillow identifies formats such as HDF5, but has no decoder
            raise Image.UnidentifiedImageError
        require_valid_size(path, *image.size)
        yield image


@contextmanager
def translate_decoding_errors(path: PathLike) -> Iterator[None]:
    """Convert the image libraries' exceptions in the block to a FileError that names `path`."""
    try:
        yield
    except Image.DecompressionBombError:
        raise ImageTooLargeError(path, "is over the limit of 100 megapixels.", "Downscale it.") from None
    except DepthfuseError:
        raise
    except Exception as error:  # Pillow's parsers raise arbitrary built-in exceptions for a corrupt file
        require_supported_format(path, "Convert it to PNG or JPEG.", IMAGE_SUFFIXES | {".gif"})
        # The message of UnidentifiedImageError has no cause, only the file object.
        reason = "unknown header" if isinstance(error, Image.UnidentifiedImageError) else error
        problem = f"is truncated, corrupt or not an image ({reason})."
        raise FileError(path, problem, "Copy or export it again, as PNG or JPEG.") from None


def read_image_shape(path: PathLike) -> tuple[int, int]:
    """Return the stored (height, width) from the file's header, without decoding the pixels."""
    with open_image(path) as image:
        return _get_stored_shape(image, _read_decoder_orientation(image, path))


def read_image(
    source: PathLike | LazyArray, *, allow_gray16: bool, preview: bool = False, related_paths: Iterable[str] = ()
) -> DecodedImage:
    """Decode an image to 8-bit RGB.

    Without `allow_gray16`, one channel of 16 bits or more is rejected, because it is probably a depth map. A `preview`
    is grayscale and may be downscaled. It detects the same errors, and takes half the time for a JPEG. An image of
    over 8 bits has one scale with the others in its directory, and with `related_paths`, a sample of its dataset.
    """
    mode = "L" if preview else "RGB"
    if isinstance(source, LazyArray):
        array_image = Image.fromarray(source.read())
        return DecodedImage(_convert_to_array(array_image, mode), (array_image.height, array_image.width))
    with open_image(source) as image:
        decoder_orientation = _read_decoder_orientation(image, source)
        shape = _get_stored_shape(image, decoder_orientation)
        values = read_high_bit_depth_values(image, source)
        if values is None:
            if preview:
                image.draft(mode, _MIN_PREVIEW_SIZE)
            pixels = _convert_to_array(image, mode)
        elif values.ndim == 2 and not allow_gray16:
            raise FileError(
                source,
                "has one channel of 16 bits or more, like a depth map.",
                "Give the color image here and the depth with --depth. "
                "If it is a grayscale image, pass --depth-source estimated.",
            )
        else:
            scaled = scale_to_8bit(values, source, _try_read_high_bit_depth_values, related_paths)
            pixels = _convert_to_array(Image.fromarray(scaled), mode)
        if decoder_orientation != 1:
            stored_pixels = np.ascontiguousarray(revert_orientation(pixels, decoder_orientation))
            return DecodedImage(stored_pixels, shape, decoder_orientation)
        return DecodedImage(pixels, shape, read_orientation(image, source))


def _read_decoder_orientation(image: Image.Image, path: PathLike) -> int:
    """Return the orientation that decoding applies. Pillow applies a TIFF's, and no other format's."""
    return read_orientation(image, path) if image.format == "TIFF" else 1


def _get_stored_shape(image: Image.Image, decoder_orientation: int) -> tuple[int, int]:
    return image.size if decoder_orientation in TRANSPOSED_ORIENTATIONS else (image.height, image.width)


def _try_read_high_bit_depth_values(path: str) -> NDArray | None:
    """Return `read_high_bit_depth_values` of a file, or None if the file is unreadable."""
    with suppress(FileError), open_image(path) as image:
        return read_high_bit_depth_values(image, path)
    return None


def _convert_to_array(image: Image.Image, mode: str) -> NDArray[np.uint8]:
    return np.asarray(image if image.mode == mode else image.convert(mode))


def has_high_bit_depth_mode(image: Image.Image) -> bool:
    """Return whether Pillow decodes `image` to one channel of 16-bit or 32-bit integers, or of floats."""
    return image.mode.startswith(("I", "F"))


def read_high_bit_depth_values(image: Image.Image, path: PathLike) -> NDArray | None:
    """Return the values of an image with over 8 bits per channel, or None for any other image.

    The shape is (H, W) if there is one channel or all channels are equal, and otherwise (H, W, 3) in RGB order.
    """
    if has_high_bit_depth_mode(image):
        return np.asarray(image)
    if not _has_16bit_color(image):
        return None
    if image.format == "TIFF":
        with open_tiff_page(os.fspath(path)) as page:  # the orientation is applied as Pillow applies it
            rgb = apply_orientation(decode_tiff_page(page, path)[..., :3], read_orientation(image, path))
    else:
        image.load()  # Pillow keeps only the high bytes, but unlike OpenCV it detects a truncated file
        rgb = decode_with_opencv(read_bytes(path))
    return rgb[..., 0] if has_equal_channels(rgb) else rgb


def _has_16bit_color(image: Image.Image) -> bool:
    """Return whether the file stores 16-bit RGB or RGBA. Pillow's mode is 8-bit for these, but its raw mode is not."""
    return get_raw_mode(image).startswith(("RGB;16", "RGBA;16"))


def get_raw_mode(image: Image.Image) -> str:
    """Return Pillow's name for the stored pixel format, such as "RGB;16B", or "" if the image is already decoded."""
    tiles = getattr(image, "tile", ())
    if not tiles:
        return ""
    decoder_args = tiles[0].args
    raw_mode = decoder_args[0] if isinstance(decoder_args, tuple) and decoder_args else decoder_args
    return raw_mode if isinstance(raw_mode, str) else ""


def has_equal_channels(values: NDArray) -> bool:
    """Return whether the first three channels of an (H, W, C) array are equal."""
    return all(np.array_equal(values[..., 0], values[..., channel], equal_nan=True) for channel in (1, 2))


def detect_pixel_format(path: PathLike) -> PixelFormat:
    """Return an image file's pixel format. An unreadable file counts as "color", so that its reader reports it."""
    if get_suffix(os.fspath(path)) in TIFF_SUFFIXES and _is_high_bit_depth_tiff(path):
        return "high_bit_depth"
    with suppress(FileError), open_image(path) as image:
        if has_high_bit_depth_mode(image):
            return "high_bit_depth"
        values = read_high_bit_depth_values(image, path)
        if values is not None and values.ndim == 2:
            return "high_bit_depth"
        if image.mode in _SINGLE_CHANNEL_8BIT_MODES and image.format != "JPEG":
            return "single_channel_8bit"
    return "color"


def _is_high_bit_depth_tiff(path: PathLike) -> bool:
    """Return whether a TIFF has one channel of 16 bits or more. Pillow cannot open some, such as those of float16."""
    with suppress(FileError), translate_decoding_errors(path), open_tiff_page(os.fspath(path)) as page:
        return page.samplesperpixel == 1 and page.bitspersample >= 16
    return False


def is_natural_image(path: PathLike) -> bool:
    """Return whether a file is a color image with a more varied histogram than a mask, even a JPEG-compressed one."""
    with suppress(FileError), open_image(path) as image:
        if image.mode in ("RGB", "RGBA", "CMYK"):
            bin_counts = sorted(np.add.reduceat(image.convert("L").histogram(), range(0, 256, 2)))
            has_many_colors = image.getcolors(256) is None
            # In a mask, the 12 largest of the 128 bins contain almost all pixels.
            return has_many_colors and sum(bin_counts[-12:]) < 0.8 * sum(bin_counts)
    return False


def encode_image(values: NDArray, image_format: str, **options: Any) -> bytes:
    """Return `values` as a file in one of Pillow's formats. Pillow itself would ignore a short write to a full disk."""
    buffer = io.BytesIO()
    buffer.name = f"image.{image_format.lower()}"  # with a name, Pillow imports only that format's plugin
    Image.fromarray(values).save(buffer, **options)
    return buffer.getvalue()
