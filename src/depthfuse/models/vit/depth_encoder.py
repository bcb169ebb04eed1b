"""The depth branch: it fills invalid pixels from the estimate, encodes geometry, and applies a small CNN.

All maps are (B, 1, H, W) at UPSAMPLE_FACTOR times the token grid. Log depth is relative to the training data's
median, so that the network does not depend on the depth range. `is_valid` is a float mask of 0 and 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from depthfuse.models.vit.config import UPSAMPLE_FACTOR
from depthfuse.models.vit.layers import InvertedResidual, build_conv_bn_relu, upsample_bilinear
from depthfuse.nn.layers import compute_coordinates

_ENCODING_CHANNELS = 8
_EDGE_CHANNELS = 8
_GRADIENT_SCALE = 40  # converts central differences of log depth to approximate surface slopes


class DepthFeatures(NamedTuple):
    """The depth encoder's (B, C, h, w) feature maps. All are None in a network without a depth input."""

    edges: Tensor | None = None  # at 4 times the token grid; only for the `OffsetUpsampler` and the `InstanceHead`
    middle: Tensor | None = None  # at 2 times the token grid
    coarse: Tensor | None = None  # at the token grid
    log_depth: Tensor | None = None  # the encoder's input, with its invalid pixels filled


def fill_invalid_depth(log_measured: Tensor, log_estimated: Tensor, is_valid: Tensor) -> Tensor:
    """Return `log_measured`, with invalid pixels replaced by the estimate plus its mean error at nearby valid pixels.

    Far from any valid pixel, the frame's mean error is added. A frame with no valid pixel gets the unchanged estimate.
    """
    error = (log_measured - log_estimated) * is_valid
    global_offset = error.mean((2, 3), keepdim=True) / is_valid.mean((2, 3), keepdim=True).clamp(min=1e-6)
    token_means = F.avg_pool2d(torch.cat([error, is_valid], dim=1), UPSAMPLE_FACTOR)
    local_means = F.avg_pool2d(token_means, 3, 1, 1)  # channel 0 is the error, and channel 1 the valid fraction
    offset = (local_means[:, :1] + 0.01 * global_offset) / (local_means[:, 1:] + 0.01)
    return is_valid * log_measured + (1 - is_valid) * (log_estimated + upsample_bilinear(offset, UPSAMPLE_FACTOR))


def encode_depth(log_depth: Tensor, is_valid: Tensor) -> Tensor:
    """Return (B, 8, H, W): log depth, its zero-mean form, height, image y, the surface normal's xyz, and validity."""
    log_depth = log_depth.clamp(-3, 3)
    _, y = compute_coordinates(log_depth)
    height = y * log_depth.clamp(max=1.5).exp()
    padded = F.pad(log_depth, (1, 1, 1, 1), mode="replicate")
    # The gradient of log depth is independent of distance, so it approximates surface normals without intrinsics.
    slope_x = (padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]) * _GRADIENT_SCALE
    slope_y = (padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]) * _GRADIENT_SCALE
    normal_z = (1 + slope_x * slope_x + slope_y * slope_y).rsqrt()
    centered = log_depth - log_depth.mean((2, 3), keepdim=True)
    position = [log_depth, 2 * centered, height, y.expand_as(height)]
    normal = [slope_x * normal_z, slope_y * normal_z, normal_z]
    return torch.cat([*position, *normal, is_valid], dim=1)


def compute_depth_edges(log_depth: Tensor) -> Tensor:
    """Return (B, 8, H, W) `abs(tanh(15 * difference))` between `log_depth` and its 8 neighbors at dilation 2."""
    padded = F.pad(log_depth, (2, 2, 2, 2), mode="replicate")
    windows = (slice(-4), slice(2, -2), slice(4, None))  # at the offsets -2, 0 and 2
    neighbors = [padded[..., windows[y], windows[x]] for y in range(3) for x in range(3) if (y, x) != (1, 1)]
    return (15 * (torch.cat(neighbors, dim=1) - log_depth)).tanh().abs()


class DepthEncoder(nn.Module):
    """A three-stage CNN on encoded depth. `channels` holds the channel counts of `edges`, `middle` and `coarse`."""

    def __init__(self, width: int, has_edge_output: bool) -> None:
        super().__init__()
        fine_channels = width // 12
        middle_channels = width // 6
        coarse_channels = width // 3
        self.channels = (fine_channels + _EDGE_CHANNELS, middle_channels, coarse_channels)
        self._has_edge_output = has_edge_output
        self.fine = build_conv_bn_relu(_ENCODING_CHANNELS, fine_channels, 3)
        self.middle = nn.Sequential(
            build_conv_bn_relu(fine_channels, middle_channels, 3, stride=2),
            build_conv_bn_relu(middle_channels, middle_channels, 3),
        )
        self.coarse = nn.Sequential(
            build_conv_bn_relu(middle_channels, coarse_channels, 3, stride=2),
            InvertedResidual(coarse_channels, 7, drop_path_rate=0.0),
        )

    def forward(self, log_measured: Tensor, log_estimated: Tensor, is_valid: Tensor) -> DepthFeatures:
        """Return the features of `log_measured`, after filling its invalid pixels from `log_estimated`."""
        log_depth = fill_invalid_depth(log_measured, log_estimated, is_valid)
        fine = self.fine(encode_depth(log_depth, is_valid))
        middle = self.middle(fine)
        edges = None
        if self._has_edge_output:
            edges = torch.cat([fine, compute_depth_edges(log_depth).to(fine.dtype)], dim=1)
        return DepthFeatures(edges, middle, self.coarse(middle), log_depth)
