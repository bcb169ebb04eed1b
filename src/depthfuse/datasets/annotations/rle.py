"""COCO's run-length encoding (RLE): alternating background and foreground runs, in column-major order."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from depthfuse.structures import Bitmap

# In compressed RLE, each character minus _ASCII_OFFSET holds 5 bits of a signed integer, lowest bits first.
_ASCII_OFFSET = 48
_BITS_PER_CHARACTER = 5
_VALUE_BITS = 0b011111
_SIGN_BIT = 0b010000  # of an integer's last character
_CONTINUATION_BIT = 0b100000


def decode_rle(counts: bytes | Sequence[int], height: int, width: int) -> Bitmap:
    """Return the region, cropped to its box. Raise ValueError unless the runs sum to `height * width`.

    pycocotools' decoder allocates a full image for each object, and leaves it uninitialized if the runs end early.
    """
    runs = _decompress_counts(counts) if isinstance(counts, bytes) else np.array(counts, np.int64)
    pixel_count = height * width
    if not runs.size or runs.min() < 0 or runs.max() > pixel_count or runs.sum() != pixel_count:
        raise ValueError(f"its runs do not cover exactly {width}x{height} pixels")

    # (N, 2): the index of the first and of the last pixel of each foreground run
    bounds = runs.cumsum()[: len(runs) // 2 * 2].reshape(-1, 2) - (0, 1)
    bounds = bounds[bounds[:, 0] <= bounds[:, 1]]
    if not bounds.size:
        return Bitmap(np.zeros((0, 0), bool))
    columns, rows = np.divmod(bounds, height)
    spans_columns = (columns[:, 0] != columns[:, 1]).any()
    top, bottom = (0, height) if spans_columns else (int(rows.min()), int(rows.max()) + 1)
    left = int(columns[0, 0])
    shape = (int(columns[-1, 1]) + 1 - left, bottom - top)  # transposed
    run_ends = (columns - left) * shape[1] + rows - top + (0, 1)
    cropped_runs = np.diff(np.concatenate([[0], run_ends.ravel(), [shape[0] * shape[1]]]))
    is_foreground = np.arange(len(cropped_runs)) % 2 == 1
    return Bitmap(is_foreground.repeat(cropped_runs).reshape(shape).T, left, top)


def _decompress_counts(text: bytes) -> NDArray[np.int64]:
    """Return the run lengths in a compressed RLE string, or an empty array if it is empty or truncated."""
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - _ASCII_OFFSET
    if not codes.size or codes[-1] & _CONTINUATION_BIT:
        return np.zeros(0, np.int64)

    last_indices = np.flatnonzero((codes & _CONTINUATION_BIT) == 0)
    first_indices = np.concatenate([[0], last_indices[:-1] + 1])
    lengths = last_indices + 1 - first_indices
    shifts = _BITS_PER_CHARACTER * (np.arange(len(codes)) - first_indices.repeat(lengths))
    runs = np.add.reduceat((codes & _VALUE_BITS) << shifts, first_indices)
    sign_bits = (codes[last_indices] & _SIGN_BIT) // _SIGN_BIT
    runs -= sign_bits << (_BITS_PER_CHARACTER * lengths)

    # From the fourth on, each run is stored as its difference from the run two before it.
    for start in (1, 2):
        runs[start::2] = runs[start::2].cumsum()
    return runs


def clip_polygon(points: NDArray, height: int, width: int) -> NDArray:
    """Return the (N, 2) xy `points`, moved to within one image size of the image."""
    image_size = np.array([width, height])
    return points.clip(-image_size, 2 * image_size)


def rasterize_polygon(points: NDArray, height: int, width: int) -> Bitmap:
    """Return the pixels that pycocotools assigns to the polygon with (N, 2) finite xy `points`, in pixels.

    pycocotools traces each edge pixel by pixel, so its time and memory are proportional to the polygon's perimeter.
    """
    from pycocotools.mask import frPyObjects

    encoded = frPyObjects([points.ravel().tolist()], height, width)[0]
    return decode_rle(encoded["counts"], height, width)
