"""Tests of the heads and of decoding their outputs."""

import pytest
import torch
from torch.nn import functional as F

from depthfuse.models.vit.box_decoding import decode_detections
from depthfuse.models.vit.heads import OffsetUpsampler
from depthfuse.nn.network import DetectionOutputs
from depthfuse.nn.suppression import suppress_boxes


@pytest.mark.parametrize(("offset_x", "offset_y"), [(0, 0), (2, 0), (0, -1), (-3, 30)])
def test_offset_upsampler_is_shifted_bilinear_with_border_padding(offset_x, offset_y):
    torch.manual_seed(0)
    upsampler = OffsetUpsampler(in_channels=4, edge_channels=0, hidden_channels=2)
    upsampler.shift.bias.data += torch.tensor([offset_x, offset_y])
    logits = torch.randn(2, 3, 5, 7)
    rows = (torch.arange(10) + offset_y).clamp(0, 9)
    columns = (torch.arange(14) + offset_x).clamp(0, 13)
    expected = F.interpolate(logits, scale_factor=2, mode="bilinear")[:, :, rows][..., columns]
    torch.testing.assert_close(upsampler(logits, torch.randn(2, 4, 5, 7), None), expected, atol=1e-5, rtol=0)


@pytest.fixture
def detections():
    """Return the decoded outputs of a 10 x 20 grid that predicts one box: twice as class 1, and once as class 0."""
    class_logits = torch.full((1, 2, 10, 20), -20.0)
    class_logits[0, 0, 4, 9] = 1.0
    class_logits[0, 1, 4, 9] = 3.0
    class_logits[0, 1, 4, 10] = 2.0
    box_regression = torch.zeros(1, 4, 10, 20)
    box_regression[0, [0, 2], 4, 10] = torch.tensor([4 / 3, 2 / 3]).log()  # the same box from the next cell
    return suppress_boxes(decode_detections(DetectionOutputs(class_logits, box_regression)), torch.tensor([0.4]))


def test_box_is_suppressed_only_within_its_class(detections):
    assert detections.class_indices.tolist() == [1, 0]
    torch.testing.assert_close(detections.scores, torch.tensor([3.0, 1.0]).sigmoid())


def test_boxes_are_decoded_to_pixels(detections):
    # Three cells in each direction from the center (9.5, 4.5), at 20 x 10 pixels per cell.
    torch.testing.assert_close(
        detections.boxes_xyxy * torch.tensor([400, 100, 400, 100]), torch.tensor([[130.0, 15, 250, 75]] * 2)
    )
