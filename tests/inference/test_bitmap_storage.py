"""The pixels that `BitmapStorage` finds, against NumPy's list of all valid pixels."""

import numpy as np
import pytest

from depthfuse.inference.geometry.bitmap_storage import BitmapStorage
from depthfuse.structures import Bitmap


@pytest.mark.parametrize("height", [5, 900])
def test_valid_pixels_are_found_by_rank(height):
    rng = np.random.default_rng(0)
    is_valid = rng.random((height, 7)) < 0.2
    ranks = np.sort(np.r_[0, is_valid.sum() - 1, rng.integers(is_valid.sum(), size=510)])
    mask = Bitmap(np.ones_like(is_valid), left=3, top=2)
    storage = BitmapStorage([mask], [is_valid], np.ones((1000, 10), np.float32))
    rows, columns = storage.find_valid_pixels(ranks[None])
    np.testing.assert_array_equal(np.column_stack([rows[0], columns[0]]), np.argwhere(is_valid)[ranks] + (2, 3))
