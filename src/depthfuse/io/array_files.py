"""Reads NumPy's NPY and NPZ files, and the headerless depth files of the RealSense Viewer."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import FileError
from depthfuse.io.files import PathLike, read_bytes, read_csv_rows, require_file
from depthfuse.io.images import MAX_PIXEL_COUNT, ImageTooLargeError, require_valid_size
from depthfuse.io.unsupported_formats import UnsupportedFormatError

_DEPTH_KEY_PATTERN = re.compile(r"depths?(?:_?(?:map|image|m|mm))?", re.IGNORECASE)
_MAX_ARRAY_BYTES = MAX_PIXEL_COUNT * np.dtype(np.float64).itemsize
_RAW_DEPTH_FORMAT = "Z16"
_RAW_DEPTH_DTYPE = np.dtype("<u2")
_METADATA_FIX = "Save the snapshot again with the RealSense Viewer, or convert the depth to a 16-bit PNG."


def read_numpy_file(path: PathLike) -> NDArray:
    """Return the array of an NPY or NPZ file, whose size is validated before it is loaded.

    NumPy's exceptions for a corrupt file, which are of many types, are left to the caller.
    """
    content = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(content, np.ndarray):
        height, width = (*content.shape, 1, 1)[:2]
        require_valid_size(path, width, height)
        return np.array(content)
    with content as archive:
        key = _select_array_key(archive.files, path)
        if archive.zip.infolist()[archive.files.index(key)].file_size > _MAX_ARRAY_BYTES:
            raise ImageTooLargeError(path, "is over the limit of 100 megapixels.", "Downscale it.")
        return np.asarray(archive[key])


def _select_array_key(keys: list[str], path: PathLike) -> str:
    """Return the key of an NPZ file's only array, or else of the only one that is named as depth."""
    candidates = keys if len(keys) == 1 else [key for key in keys if _DEPTH_KEY_PATTERN.fullmatch(key)]
    if len(candidates) != 1:
        problem = f"has {len(keys)} arrays ({', '.join(keys)}), and their names do not determine which to read."
        raise FileError(path, problem, 'Save one array in each file, or name the depth map "depth".')
    return candidates[0]


def read_raw_depth(path: PathLike) -> NDArray[np.uint16]:
    """Return the (H, W) values of NAME.raw, whose size and pixel format are in NAME_metadata.csv."""
    require_file(path)
    metadata = _read_raw_metadata(path)
    try:
        pixel_format = metadata["Format"]
        width = int(metadata["Resolution x"])
        height = int(metadata["Resolution y"])
    except KeyError, ValueError:
        problem = 'lacks a valid "Format", "Resolution x" or "Resolution y".'
        raise FileError(_get_metadata_path(path), problem, _METADATA_FIX) from None
    if pixel_format != _RAW_DEPTH_FORMAT:
        problem = f"has the pixel format {pixel_format} according to its metadata, and only Z16 is supported."
        raise UnsupportedFormatError(path, problem, "Give the .raw file of the depth stream.")
    require_valid_size(path, width, height)
    file_size = Path(path).stat().st_size
    expected_size = width * height * _RAW_DEPTH_DTYPE.itemsize
    if file_size != expected_size:
        problem = f"has {file_size} bytes, but {width}x{height} in its metadata requires {expected_size}."
        raise FileError(path, problem, _METADATA_FIX)
    return np.frombuffer(read_bytes(path), _RAW_DEPTH_DTYPE).reshape(height, width).copy()


def _get_metadata_path(path: PathLike) -> Path:
    return Path(path).with_name(f"{Path(path).stem}_metadata.csv")


def _read_raw_metadata(path: PathLike) -> dict[str, str]:
    """Return the fields of a .raw file's metadata, or raise FileError if it has none."""
    metadata_path = _get_metadata_path(path)
    if not metadata_path.is_file():
        raise UnsupportedFormatError(
            path,
            "is a headerless .raw file without metadata, so its size and pixel format are unknown.",
            f"Add the RealSense Viewer's {metadata_path.name} beside it, or convert it to a 16-bit PNG.",
        )
    return {cells[0]: cells[1] for _, cells in read_csv_rows(metadata_path) if len(cells) > 1}
