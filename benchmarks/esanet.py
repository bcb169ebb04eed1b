"""The layers of ESANet-R34-NBt1D (Seichter et al., 2021), reimplemented only to measure their latency.

Batch normalization is omitted, because an export folds it into the convolutions.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

_ENCODER_CHANNELS = (64, 64, 128, 256, 512)  # of the stem and of the four stages
_ENCODER_BLOCK_COUNTS = (3, 4, 6, 3)
_DECODER_BLOCK_COUNT = 3

_Size2d = int | tuple[int, int]


def _build_conv(in_channels: int, out_channels: int, kernel_size: _Size2d, stride: _Size2d = 1) -> nn.Conv2d:
    padding = np.floor_divide(kernel_size, 2).tolist()
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding)


def _build_conv_relu(in_channels: int, out_channels: int, kernel_size: _Size2d, stride: _Size2d = 1) -> nn.Module:
    return nn.Sequential(_build_conv(in_channels, out_channels, kernel_size, stride), nn.ReLU())


def _build_upsampler(channels: int) -> nn.Module:
    """Return the learned 2x upsampling: nearest-neighbor interpolation and a depthwise convolution."""
    return nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(channels, channels, 3, padding=1, groups=channels))


def _build_channel_gate(channels: int) -> nn.Module:
    """Return the layers that compute (B, channels, 1, 1) squeeze-and-excitation weights."""
    hidden_channels = channels // 16
    return nn.Sequential(
        nn.AdaptiveAvgPool2d(1),
        _build_conv_relu(channels, hidden_channels, 1),
        nn.Conv2d(hidden_channels, channels, 1),
        nn.Sigmoid(),
    )


class _NonBottleneck1d(nn.Module):
    """A residual block in which each 3x3 convolution is factorized into a 3x1 and a 1x3 convolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.body = nn.Sequential(
            _build_conv_relu(in_channels, out_channels, (3, 1), (stride, 1)),
            _build_conv_relu(out_channels, out_channels, (1, 3), (1, stride)),
            _build_conv_relu(out_channels, out_channels, (3, 1)),
            _build_conv(out_channels, out_channels, (1, 3)),
        )
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(in_channels, out_channels, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


def _build_blocks(in_channels: int, out_channels: int, block_count: int) -> nn.Sequential:
    blocks = nn.Sequential(_NonBottleneck1d(in_channels, out_channels))
    return blocks.extend(_NonBottleneck1d(out_channels, out_channels) for _ in range(block_count - 1))


def _build_encoder(in_channels: int) -> nn.ModuleList:
    """Return the stem and the four stages of a ResNet-34 with factorized blocks."""
    stages = [
        _build_blocks(*channels, block_count)
        for channels, block_count in zip(pairwise(_ENCODER_CHANNELS), _ENCODER_BLOCK_COUNTS, strict=True)
    ]
    stages[0].insert(0, nn.MaxPool2d(3, 2, 1))
    stem = _build_conv_relu(in_channels, _ENCODER_CHANNELS[0], 7, 2)
    return nn.ModuleList([stem, *stages])


def _build_decoder_stage(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        _build_conv_relu(in_channels, out_channels, 3),
        _build_blocks(out_channels, out_channels, _DECODER_BLOCK_COUNT),
        _build_upsampler(out_channels),
    )


class Esanet(nn.Module):
    """An RGB encoder and a depth encoder with gated fusion, a pyramid pooling module, and a decoder."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.rgb_encoder = _build_encoder(3)
        self.depth_encoder = _build_encoder(1)
        self.rgb_gates = nn.ModuleList(map(_build_channel_gate, _ENCODER_CHANNELS))
        self.depth_gates = nn.ModuleList(map(_build_channel_gate, _ENCODER_CHANNELS))
        self.pyramid_pools = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(size), _build_conv_relu(512, 256, 1)) for size in (1, 5)
        )
        self.pyramid_projection = _build_conv_relu(1024, 512, 1)
        self.skip_projections = nn.ModuleList(
            _build_conv_relu(channels, 2 * channels, 1) for channels in (256, 128, 64)
        )
        self.decoder = nn.ModuleList(_build_decoder_stage(*channels) for channels in pairwise((512, 512, 256, 128)))
        self.classifier = nn.Sequential(
            _build_conv(128, class_count, 3), _build_upsampler(class_count), _build_upsampler(class_count)
        )

    def forward(self, rgbd: Tensor) -> Tensor:
        """Map a (B, 4, H, W) input to (B, class_count, H, W) logits."""
        x, depth = rgbd.split(3, dim=1)
        fused_features = []  # at strides 2, 4, 8, 16 and 32
        for index in range(len(_ENCODER_CHANNELS)):
            x = self.rgb_encoder[index](x)
            depth = self.depth_encoder[index](depth)
            x = x * self.rgb_gates[index](x) + depth * self.depth_gates[index](depth)
            fused_features.append(x)
        pooled_features = [F.interpolate(pool(x), x.shape[2:]) for pool in self.pyramid_pools]
        x = self.pyramid_projection(torch.cat([x, *pooled_features], dim=1))
        skip_features = reversed(fused_features[1:4])
        for stage, projection, features in zip(self.decoder, self.skip_projections, skip_features, strict=True):
            x = stage(x) + projection(features)
        return self.classifier(x)
