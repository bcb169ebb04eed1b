"""Chooses the value that becomes 255 when an image of over 8 bits per channel is scaled to 8 bits.

A 16-bit file may hold 10, 12 or 14 bits, and does not record which. The bit depth is inferred from a sample of the
files in the image's directory, so that all frames of a sequence have one scale, in whichever order they are read.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import FileError
from depthfuse.io.file_pairing import DEPTH_WORDS, MASK_WORDS, get_suffix
from depthfuse.io.files import PathLike

ValueReader = Callable[[str], NDArray | None]  # returns a file's values, or None unless it has over 8 bits per channel

_SENSOR_BIT_DEPTHS = (1, 8, 10, 12, 14, 16)  # the first is for floats from 0 to 1
_SAMPLE_PAIR_COUNT = 8
_MAX_CLIPPED_FRACTION = 0.01
_STREAM_WORD_PATTERN = re.compile(rf"(?<![a-z])(?:{DEPTH_WORDS}|{MASK_WORDS}|conf|confidence|ir|infrared)(?![a-z])")


class _ValueRange(NamedTuple):
    """The maximum of an image, and the properties that it shares with the other images of its sequence."""

    pixel_format: tuple[int, bool]  # the number of dimensions, and whether the values are floats
    max_value: float


def sample_sequence[T](items: Sequence[T]) -> tuple[T, ...]:
    """Return up to 16 items, as evenly spaced adjacent pairs, so that both of two alternating kinds are included."""
    stride = max(2, math.ceil(len(items) / _SAMPLE_PAIR_COUNT))
    return tuple(item for start in range(0, len(items), stride) for item in items[start : start + 2])


def select_white_level(max_value: float) -> float:
    """Return the largest value of the lowest sensor bit depth that can store `max_value`."""
    return next((2**bits - 1 for bits in _SENSOR_BIT_DEPTHS if max_value < 2**bits - 0.5), max_value)


def scale_to_8bit(
    values: NDArray, path: PathLike, read_values: ValueReader, related_paths: Iterable[str] = ()
) -> NDArray[np.uint8]:
    """Scale the values of the image at `path` by the white level of its directory and of `related_paths`.

    Raise FileError if more than a few values are above that level, since they would be clipped.
    """
    own_range = _measure_range(values)
    file = Path(path).absolute()
    sample = _sample_directory(file.parent, _get_stream_key(file.name), _get_version(file.parent))
    ranges = [_read_range(other, read_values, _get_version(other)) for other in (*sample, *related_paths)]
    max_values = [other.max_value for other in ranges if other and other.pixel_format == own_range.pixel_format]
    white_level = select_white_level(max(max_values, default=own_range.max_value))
    scaled = np.rint(_replace_invalid_values(values) * (255 / white_level))
    if own_range.max_value > white_level and (scaled > 255).mean() > _MAX_CLIPPED_FRACTION:
        raise FileError(
            path,
            f"has values up to {own_range.max_value:g}, but a sample of the images in its directory has a white "
            f"level of {white_level:g}.",
            "Convert the images to 8 bits with one scale, or put those of each bit depth in their own directory.",
        )
    return scaled.clip(0, 255).astype(np.uint8)


def _replace_invalid_values(values: NDArray) -> NDArray[np.float32]:
    """Return float32 values with 0 in place of negative and non-finite ones."""
    return np.nan_to_num(values.astype(np.float32), posinf=0).clip(0)


def _measure_range(values: NDArray) -> _ValueRange:
    is_float = values.dtype.kind == "f"
    max_value = _replace_invalid_values(values).max() if is_float else values.max()
    return _ValueRange((values.ndim, is_float), float(max_value))


def _get_stream_key(name: str) -> tuple[str, frozenset[str]]:
    """Return a file name's suffix, and the words that distinguish it from the depth maps and masks beside it."""
    return get_suffix(name), frozenset(_STREAM_WORD_PATTERN.findall(name.lower()))


def _get_version(path: PathLike) -> tuple[int, int] | None:
    """Return the modification time and the size, which invalidate the caches below, or None for a missing file."""
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


@lru_cache(maxsize=1024)
def _sample_directory(directory: Path, stream_key: tuple[str, frozenset[str]], _version: object) -> tuple[str, ...]:
    """Return the paths of a sample of the visible files in `directory` that have `stream_key`."""
    try:
        names = sorted(path.name for path in directory.iterdir())
    except OSError:
        return ()
    matches = [name for name in names if not name.startswith(".") and _get_stream_key(name) == stream_key]
    return tuple(str(directory / name) for name in sample_sequence(matches))


@lru_cache(maxsize=16384)
def _read_range(path: str, read_values: ValueReader, _version: object) -> _ValueRange | None:
    """Return the range of a file that has over 8 bits per channel, and None for any other."""
    values = read_values(path)
    return None if values is None else _measure_range(values)
