"""Reads semantic masks and instance ids from grayscale, palette and color images, and from NPY files."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from depthfuse.errors import DepthfuseError, FileError
from depthfuse.io.array_files import read_numpy_file
from depthfuse.io.files import PathLike, read_bytes
from depthfuse.io.images import (
    IMAGE_SUFFIXES,
    Rgb,
    get_raw_mode,
    has_equal_channels,
    has_high_bit_depth_mode,
    open_image,
    read_high_bit_depth_values,
    translate_decoding_errors,
)
from depthfuse.io.matlab import LazyArray
from depthfuse.io.netpbm import remove_header_scale
from depthfuse.io.png import decode_png, is_8bit_grayscale_png
from depthfuse.io.unsupported_formats import require_supported_format
from depthfuse.structures import Mask

MASK_SUFFIXES = IMAGE_SUFFIXES | {".gif", ".npy"}

_MAX_CLASS_ID = 65535
# Pillow multiplies the values of a 2-bit or 4-bit grayscale image by these factors.
_SCALE_BY_RAW_MODE = {"L;2": 85, "L;4": 17}
# The limits for `is_mask_like`.
_MAX_DISTINCT_VALUE_COUNT = 48
_MEDIAN_LIMIT = 50  # depth in millimeters has a higher median


def read_mask(source: PathLike | LazyArray, id_by_color: Mapping[Rgb, int] | None = None) -> Mask:
    """Return a mask's (H, W) class ids as uint8 or uint16.

    The ids are the stored values, which for a palette image are its indices. With `id_by_color`, the colors of an RGB
    or a palette image are looked up instead.
    """
    if isinstance(source, LazyArray):
        return _convert_to_class_ids(source.read(), source)
    if os.fspath(source).lower().endswith(".npy"):
        return _convert_to_class_ids(_read_npy(source), source)
    content = read_bytes(source)
    if is_8bit_grayscale_png(content):
        with translate_decoding_errors(source):
            values = decode_png(content, source)
        return _convert_to_class_ids(values, source)
    with open_image(source, remove_header_scale(content)) as image:
        if image.format == "JPEG":
            raise FileError(source, "is a JPEG, whose lossy compression alters class ids.", "Export the masks as PNG.")
        if id_by_color and image.mode in ("RGB", "RGBA", "P"):
            return _map_colors_to_ids(image, id_by_color, source)
        if scale := _SCALE_BY_RAW_MODE.get(get_raw_mode(image)):
            return np.asarray(image) // scale
        high_bit_depth_values = read_high_bit_depth_values(image, source)
        values = np.asarray(image) if high_bit_depth_values is None else high_bit_depth_values
    return _convert_to_class_ids(values, source)


def read_instance_ids(path: str) -> Mask:
    """Return the (H, W) ids of an instance-id image, as `read_mask` does. Colors are numbered, with black as 0."""
    if not path.lower().endswith(".npy"):
        with open_image(path) as image:
            if image.format != "JPEG" and image.mode in ("RGB", "RGBA") and not has_equal_channels(np.asarray(image)):
                run_colors, run_lengths = encode_runs(_pack_colors(image))
                run_ids = np.searchsorted(np.union1d(run_colors, [0]), run_colors)
                return _convert_to_class_ids(run_ids.repeat(run_lengths).reshape(image.height, image.width), path)
    return read_mask(path)


def _pack_colors(image: Image.Image) -> NDArray[np.uint32]:
    """Return each pixel's color as 0xBBGGRR."""
    return np.asarray(image.convert("RGBA")).view("<u4")[..., 0] & 0xFFFFFF


def _read_npy(path: PathLike) -> NDArray:
    """Return the (H, W) or (H, W, 1) array in an NPY file, or raise FileError."""
    fix = "Export it as a grayscale PNG."
    problem = "is truncated, or is not an (H, W) array of class ids."
    try:
        values = read_numpy_file(path)
    except DepthfuseError:
        raise
    except Exception:  # NumPy's header parser raises arbitrary exceptions for a corrupt file
        require_supported_format(path, fix)
        raise FileError(path, problem, fix) from None
    if values.ndim != 2 and values.shape[2:] != (1,):
        raise FileError(path, problem, fix)
    return values


def _convert_to_class_ids(values: NDArray, source: object) -> Mask:
    """Reduce decoded values to one channel of uint8 or uint16, or raise FileError if they cannot be class ids."""
    if values.ndim == 3:
        if values.shape[2] >= 3 and not has_equal_channels(values):
            raise FileError(
                source,
                "contains colors, not class ids.",
                "Add a labelmap.txt with a line such as `cup:255,0,0` for each class, "
                "or export grayscale or palette PNGs.",
            )
        values = values[..., 0]
    if values.dtype in (np.uint8, np.bool_):
        return values.astype(np.uint8, copy=False)
    is_numeric_matrix = values.ndim == 2 and values.dtype.kind in "uif"
    if not is_numeric_matrix or not np.array_equal(values.clip(0, _MAX_CLASS_ID).round(), values):
        problem = f"contains values that are not class ids (0 to {_MAX_CLASS_ID})."
        raise FileError(source, problem, "Export it as a grayscale PNG.")
    return values.astype(np.uint16)


def _map_colors_to_ids(image: Image.Image, id_by_color: Mapping[Rgb, int], source: object) -> Mask:
    """Return the (H, W) class id of each pixel's color. Raise FileError for a color that `id_by_color` lacks."""
    packed_pixels = _pack_colors(image)
    run_values, run_lengths = encode_runs(packed_pixels)
    packed_colors, color_index_by_run = np.unique(run_values, return_inverse=True)
    colors = [(packed & 255, packed >> 8 & 255, packed >> 16) for packed in packed_colors.tolist()]
    unknown_colors = [color for color in colors if color not in id_by_color]
    if not unknown_colors:
        class_ids = np.array([id_by_color[color] for color in colors], np.uint16)
        return class_ids[color_index_by_run].repeat(run_lengths).reshape(packed_pixels.shape)
    # If no color but black is known, the palette is unrelated to `id_by_color`, and its indices are the ids.
    if image.mode == "P" and not any(color in id_by_color for color in colors if color != (0, 0, 0)):
        return np.asarray(image)
    first_color = ",".join(map(str, unknown_colors[0]))
    raise FileError(
        source,
        f"contains the color {first_color}, which is not in labelmap.txt ({len(unknown_colors)} such colors).",
        "Add the color's class to labelmap.txt. If the mask was resized or smoothed, export it again.",
    )


def is_mask_like(path: PathLike) -> bool:
    """Return whether an image file is lossless and has as few distinct values as a mask."""
    with suppress(FileError), open_image(path, remove_header_scale(read_bytes(path))) as image:
        if has_high_bit_depth_mode(image):
            values = np.asarray(image)
            return bool(np.median(values) < _MEDIAN_LIMIT and len(np.unique(values)) <= _MAX_DISTINCT_VALUE_COUNT)
        return image.format != "JPEG" and image.getcolors(_MAX_DISTINCT_VALUE_COUNT) is not None
    return False


def read_used_palette(path: PathLike) -> dict[Rgb, int]:
    """Return the palette index of each color that occurs in a palette image. It is empty for any other file."""
    with suppress(FileError), open_image(path) as image:
        if image.mode == "P":
            palette = image.getpalette() or []
            colors = list(zip(palette[0::3], palette[1::3], palette[2::3], strict=False))
            used_indices = np.flatnonzero(image.histogram()[: len(colors)]).tolist()
            return {colors[index]: index for index in used_indices}
    return {}


def encode_rle(pixels: NDArray[np.bool_]) -> dict[str, Any]:
    """Return an (H, W) boolean mask in COCO's compressed run-length encoding."""
    from pycocotools.mask import encode

    rle = encode(np.asfortranarray(pixels).view(np.uint8))
    return {"size": list(pixels.shape), "counts": rle["counts"].decode()}


def encode_runs(values: NDArray) -> tuple[NDArray, NDArray]:
    """Return the value and the length of each run in row-major order. A mask has far fewer runs than pixels."""
    flat_values = values.ravel()
    change_indices = np.flatnonzero(flat_values[1:] != flat_values[:-1]) + 1
    boundaries = np.concatenate(([0], change_indices, [flat_values.size]))
    return flat_values[boundaries[:-1]], boundaries[1:] - boundaries[:-1]


def compute_class_fractions(mask: Mask) -> NDArray:
    """Return the fraction of all pixels for each class index, up to the highest in `mask`. IGNORE_INDEX is omitted."""
    class_indices, run_lengths = encode_runs(mask)
    return np.bincount(class_indices + 1, run_lengths)[1:] / mask.size
