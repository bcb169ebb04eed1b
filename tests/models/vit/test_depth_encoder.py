"""Tests of the depth encoder's fixed input transforms."""

import torch

from depthfuse.models.vit.depth_encoder import compute_depth_edges, fill_invalid_depth


def test_invalid_pixels_get_the_estimate_without_its_offset():
    log_depth = torch.rand(1, 1, 16, 16)
    is_valid = torch.ones_like(log_depth)
    is_valid[..., 3:14, 2:15] = 0
    torch.testing.assert_close(fill_invalid_depth(log_depth * is_valid, log_depth + 0.4, is_valid), log_depth)


def test_frame_without_valid_pixels_gets_the_unchanged_estimate():
    log_depth = torch.rand(1, 1, 16, 16)
    log_estimated = log_depth + 0.4
    is_valid = torch.zeros_like(log_depth)
    torch.testing.assert_close(fill_invalid_depth(log_depth, log_estimated, is_valid), log_estimated)


def test_edge_channels_respond_where_the_neighbor_crosses_an_edge():
    depth_m = torch.tensor([1.0] * 4 + [2.0] * 4).expand(1, 1, 5, 8)
    middle_row = compute_depth_edges(depth_m.log())[0, :, 2].round().int()
    # The response of a channel whose neighbor is to the left, in the same column, or to the right.
    left = [0, 0, 0, 0, 1, 1, 0, 0]
    center = [0] * 8
    right = [0, 0, 1, 1, 0, 0, 0, 0]
    assert middle_row.tolist() == [left, center, right, left, right, left, center, right]
