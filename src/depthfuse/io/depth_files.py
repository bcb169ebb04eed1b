"""Decodes depth files to their stored values. `depth` converts those to meters."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import DepthfuseError, FileError
from depthfuse.io.array_files import read_numpy_file, read_raw_depth
from depthfuse.io.exif import convert_to_image_orientation, parse_orientation
from depthfuse.io.exr import read_exr_depth
from depthfuse.io.file_pairing import get_suffix
from depthfuse.io.files import PathLike, read_bytes
from depthfuse.io.images import IMAGE_SUFFIXES, has_equal_channels, require_valid_size
from depthfuse.io.matlab import LazyArray
from depthfuse.io.netpbm import remove_header_scale
from depthfuse.io.opencv_decoding import decode_with_opencv
from depthfuse.io.png import decode_png, is_png, read_png_description
from depthfuse.io.tiff import decode_tiff_page, is_tiff, open_tiff_page
from depthfuse.io.unsupported_formats import require_supported_format

DEPTH_SUFFIXES = IMAGE_SUFFIXES | {".npy", ".npz", ".pfm", ".exr", ".raw"}

_MAX_TIFF_CHANNEL_COUNT = 16
_DEPTH_FORMATS = "16-bit PNG, TIFF, NPY or EXR"


class StoredDepth(NamedTuple):
    """The content of a depth file, before its unit is applied."""

    values: NDArray  # with the stored dtype and channels, in RGB order
    description: str = ""  # the text that a PNG or a TIFF stores about itself


def extract_single_channel(values: NDArray, source: object) -> NDArray:
    """Return the (H, W) values of a map that may be stored with repeated channels or alpha, or raise FileError."""
    channel_count = values.shape[2] if values.ndim == 3 else 1
    if values.dtype.kind not in "uif" or values.ndim not in (2, 3) or not 0 < channel_count <= 4:
        problem = f"has dtype {values.dtype} and shape {values.shape}."
        raise FileError(source, problem, "Give depth as an (H, W) array of numbers.")
    require_valid_size(source, values.shape[1], values.shape[0])
    if channel_count > 2 and not has_equal_channels(values):
        raise FileError(
            source,
            "is a color image of depth: either a visualization, which contains no distances, or depth that is packed "
            "into the color channels, such as CARLA's 24-bit encoding.",
            "Export the raw 16-bit depth instead, or unpack it to one channel.",
        )
    return values[..., 0] if values.ndim == 3 else values


def convert_to_float32(values: NDArray) -> NDArray[np.float32]:
    """Return a float32 copy. Values beyond its range become infinite, and are therefore invalid."""
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(np.float32)


def read_raw_values(source: PathLike | LazyArray) -> NDArray:
    """Return a file's values with their stored dtype and channels, without converting the unit."""
    return read_stored_depth(source).values


def read_stored_depth(source: PathLike | LazyArray, image_orientation: int = 1) -> StoredDepth:
    """Return a file's values with their stored dtype and channels, and its description.

    A TIFF that has an orientation tag is returned in the stored orientation of its image, whose EXIF orientation is
    `image_orientation`. By default, that is the displayed orientation.
    """
    if isinstance(source, LazyArray):
        return StoredDepth(source.read())
    with translate_depth_file_errors(source):
        return _decode_file(os.fspath(source), image_orientation)


@contextmanager
def translate_depth_file_errors(path: PathLike) -> Iterator[None]:
    """Convert a decoder's exceptions in the block to a FileError that names `path`."""
    try:
        yield
    except DepthfuseError:
        raise
    except Exception:  # the header parsers of NumPy and tifffile raise arbitrary exceptions for a corrupt file
        require_supported_format(path, f"Convert it to {_DEPTH_FORMATS}.", DEPTH_SUFFIXES)
        fix = f"Copy or export it again, as {_DEPTH_FORMATS}."
        raise FileError(path, "is truncated, corrupt or not a depth file.", fix) from None


def _decode_file(path: str, image_orientation: int) -> StoredDepth:
    """Decode a file with the library for its format."""
    suffix = get_suffix(path)
    if suffix in (".npy", ".npz"):
        return StoredDepth(read_numpy_file(path))
    if suffix == ".exr":
        return StoredDepth(read_exr_depth(path))
    if suffix == ".raw":
        return StoredDepth(read_raw_depth(path))
    if suffix not in DEPTH_SUFFIXES:  # a recording may be too large to read
        require_supported_format(path, f"Convert it to {_DEPTH_FORMATS}.")
    content = read_bytes(path)
    if is_png(content):
        return StoredDepth(decode_png(content, path), read_png_description(content))
    if is_tiff(content):
        return _decode_tiff(content, path, image_orientation)
    return StoredDepth(decode_with_opencv(remove_header_scale(content)))


def _decode_tiff(content: bytes, path: str, image_orientation: int) -> StoredDepth:
    """Decode a TIFF of any sample format and compression, after validating the size in its header."""
    with open_tiff_page(content) as page:
        require_valid_size(path, page.imagewidth, page.imagelength)
        has_more_pages = any(other.shape == page.shape for other in page.parent.pages[1:2])
        if has_more_pages or page.imagedepth > 1 or page.samplesperpixel > _MAX_TIFF_CHANNEL_COUNT:
            problem = f"has several pages, or over {_MAX_TIFF_CHANNEL_COUNT} channels."
            raise FileError(path, problem, "Save each map as a file of its own.")
        values = decode_tiff_page(page, path)
        orientation = parse_orientation(page.tags.valueof("Orientation"))
        return StoredDepth(convert_to_image_orientation(values, orientation, image_orientation), page.description)
