"""Tests of the building blocks of the heads."""

import pytest
import torch
from torch.nn import functional as F

from depthfuse.models.vit.layers import DepthwiseConv2d


@pytest.mark.parametrize(("uses_bfloat16", "tolerance"), [(False, 1e-5), (True, 0.02)])
@pytest.mark.parametrize("shape", [(1, 3, 2, 2), (3, 16, 9, 12)])
def test_depthwise_gradients_equal_pytorch(shape, uses_bfloat16, tolerance):
    torch.manual_seed(0)
    channels = shape[1]
    layer = DepthwiseConv2d(channels, 7)
    output_gradient = torch.randn(shape)
    x = torch.randn(shape).to(memory_format=torch.channels_last).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, uses_bfloat16):
        output = layer(x)
    reference_output = F.conv2d(x, layer.weight, padding=3, groups=channels)
    actual_gradients = torch.autograd.grad((output * output_gradient).sum(), (x, layer.weight))
    expected_gradients = torch.autograd.grad((reference_output * output_gradient).sum(), (x, layer.weight))
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        assert (actual - expected).norm() < tolerance * expected.norm()
