"""The building blocks of the depth encoder and the heads."""

from typing import Any

import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torch.nn import functional as F

from depthfuse.nn.layers import pixel_shuffle


def build_conv_bn_relu(in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1) -> nn.Sequential:
    """Return a padded convolution, followed by batch normalization and ReLU."""
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def build_projection(in_channels: int, out_channels: int) -> nn.Sequential:
    """Return a 1x1 convolution, followed by batch normalization."""
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 1, bias=False), nn.BatchNorm2d(out_channels))


def upsample_bilinear(x: Tensor, factor: int = 2) -> Tensor:
    """Return the (B, C, H, W) map `x` at `factor` times its resolution."""
    return F.interpolate(x, scale_factor=factor, mode="bilinear")


class _DepthwiseConvFunction(torch.autograd.Function):
    """A depthwise convolution that computes both gradients as forward convolutions.

    For large kernels on a CPU, PyTorch's own weight gradient takes up to ten times as long.
    """

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.conv2d(x, weight, padding=weight.shape[2] // 2, groups=len(weight))

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        padding = weight.shape[2] // 2
        # Each channel of each sample is one group, whose kernel is its output gradient.
        input_maps = x.flatten(0, 1)[None]  # (1, B * C, H, W)
        kernels = output_gradient.flatten(0, 1)[:, None]  # (B * C, 1, H, W)
        sample_gradients = F.conv2d(input_maps, kernels, padding=padding, groups=len(kernels))
        weight_gradient = sample_gradients.reshape(-1, *weight.shape).float().sum(0)
        input_gradient = F.conv2d(output_gradient, weight.flip(2, 3), padding=padding, groups=len(weight))
        return input_gradient, weight_gradient


class DepthwiseConv2d(nn.Conv2d):
    """A padded depthwise convolution without bias, with a faster backward pass on a CPU."""

    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__(channels, channels, kernel_size, padding=kernel_size // 2, groups=channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.training and x.is_cpu and self.kernel_size[0] > 3:
            return _DepthwiseConvFunction.apply(x, self.weight)
        return super().forward(x)


class InvertedResidual(nn.Module):
    """A residual block: a depthwise convolution, followed by two 1x1 convolutions with an expansion ratio of 2."""

    def __init__(self, channels: int, kernel_size: int, drop_path_rate: float) -> None:
        super().__init__()
        self.body = nn.Sequential(
            DepthwiseConv2d(channels, kernel_size),
            nn.BatchNorm2d(channels),
            nn.Conv2d(channels, 2 * channels, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(2 * channels, channels, 1),
            DropPath(drop_path_rate),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


class PixelShuffleUpsample(nn.Module):
    """Upsamples by 2, as the sum of a bilinear path and a zero-initialized sub-pixel convolution.

    A token encodes the layout within its patch, which the sub-pixel convolution recovers for each quadrant.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.smooth = nn.Conv2d(in_channels, out_channels, 1)  # the bilinear path
        self.detail = nn.Conv2d(in_channels, 4 * out_channels, 1, bias=False)  # the sub-pixel convolution
        nn.init.zeros_(self.detail.weight)

    def forward(self, x: Tensor) -> Tensor:
        return upsample_bilinear(self.smooth(x)) + pixel_shuffle(self.detail(x), 2)
