"""Tests of mask decoding and IoU against PyTorch and torchvision."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torchvision.ops import box_iou

from depthfuse.nn.postprocessing import decode_mask
from depthfuse.nn.suppression import compute_iou


@given(st.integers(0, 1000))
def test_two_class_mask_equals_argmax_of_upsampled_logits(seed):
    logits = torch.randn(1, 2, 5, 7, generator=torch.Generator().manual_seed(seed))
    expected = F.interpolate(logits, (30, 42), mode="bilinear")[0].argmax(0)
    assert torch.equal(decode_mask(logits, 30, 42).long(), expected)


def test_multiclass_mask_approximates_argmax_at_any_size():
    coarse_logits = torch.randn(1, 40, 6, 8, generator=torch.Generator().manual_seed(0))
    logits = F.interpolate(coarse_logits, (48, 64), mode="bicubic")
    expected = F.interpolate(logits, (333, 471), mode="bilinear")[0].argmax(0)
    assert (decode_mask(logits, 333, 471) == expected).float().mean() > 0.98


@given(st.integers(0, 1000))
def test_iou_equals_torchvision(seed):
    corners = torch.rand(12, 2, 2, generator=torch.Generator().manual_seed(seed))
    boxes_xyxy = corners.sort(1).values.flatten(1)
    torch.testing.assert_close(compute_iou(boxes_xyxy[:5], boxes_xyxy), box_iou(boxes_xyxy[:5], boxes_xyxy))
