"""Tests of choosing and parsing input grids."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from depthfuse import DepthfuseError
from depthfuse.config.input_grid import compute_grid, parse_size
from depthfuse.models.vit.config import VIT_GRID


@given(st.floats(0.25, 4))
def test_grid_has_the_requested_aspect_ratio_and_cell_count(aspect_ratio):
    rows, columns = compute_grid(aspect_ratio, 475)
    assert columns / rows == pytest.approx(aspect_ratio, rel=0.05)
    assert rows * columns == pytest.approx(475, rel=0.12)


@pytest.mark.parametrize("size", ["448x336", (450, 340)])
def test_size_is_parsed_as_width_by_height(size):
    assert parse_size(size, VIT_GRID) == (24, 32)


@pytest.mark.parametrize("size", ["448", "5x5", "9000x9000"])
def test_invalid_size_is_rejected(size):
    with pytest.raises(DepthfuseError, match="WxH"):
        parse_size(size, VIT_GRID)
