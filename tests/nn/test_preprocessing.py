"""Tests of resizing to the network's input size."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from depthfuse.nn.preprocessing import resize_map_input


@given(st.integers(1, 90), st.integers(1, 90))
def test_resized_depth_contains_only_input_values(height, repeat_count):
    depth_m = torch.tensor([0.0, 1.0, 4.0]).repeat(height, repeat_count)
    resized = resize_map_input(depth_m, grid=(3, 5), cell_pixels=4)
    assert set(resized.unique().tolist()) <= {0, 1, 4}
