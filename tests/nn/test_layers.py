"""Tests of the shared tensor operations."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from depthfuse.nn.layers import compute_cell_centers, pixel_shuffle


@given(st.tuples(*[st.integers(1, 4)] * 5))
def test_exported_pixel_shuffle_equals_pytorch(sizes):
    batch_size, channels, rows, columns, factor = sizes
    x = torch.randn(batch_size, channels * factor**2, rows, columns)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.compiler, "is_exporting", lambda: True)
        assert torch.equal(pixel_shuffle(x, factor), F.pixel_shuffle(x, factor))


def test_cell_centers_are_normalized_xy_in_row_major_order():
    expected = [[x, y] for y in (0.25, 0.75) for x in (0.125, 0.375, 0.625, 0.875)]
    assert compute_cell_centers(torch.zeros(1, 1, 2, 4)).tolist() == expected
