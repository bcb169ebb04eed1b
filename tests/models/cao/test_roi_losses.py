"""The sampling and the losses of the region-based detectors."""

import math

import pytest
import torch
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import box_iou

from depthfuse.models.cao.fast_rcnn.rpn import RpnOutput
from depthfuse.models.cao.roi_losses import SampledRegions, compute_roi_loss, compute_rpn_loss, sample_regions

BOXES = torch.tensor([[0.1, 0.1, 0.4, 0.5, 2, 0], [0.6, 0.6, 1, 1, 0, 1]])  # an object of class 2, and a crowd
OBJECT_XYXY = BOXES[:1, :4]
BACKGROUND_XYXY = torch.tensor([[0.3, 0.1, 0.6, 0.5]])
NO_PROPOSALS = torch.zeros(0, 4)
# In cxcywh: the object itself, an IoU of 0.5 with it, no overlap, and inside the crowd.
ANCHORS = torch.tensor([[0.25, 0.3, 0.3, 0.4], [0.35, 0.3, 0.3, 0.4], [0.8, 0.2, 0.2, 0.2], [0.8, 0.8, 0.2, 0.2]])


@pytest.fixture(scope="module")
def regions():
    """Return 32 regions that are sampled from proposals near the object, inside the crowd and on the background."""
    torch.manual_seed(0)
    near_object = OBJECT_XYXY + 0.02 * torch.randn(50, 4)
    inside_crowd = torch.tensor([[0.7, 0.7, 0.9, 0.9]]).repeat(500, 1)
    return sample_regions(torch.cat([near_object, inside_crowd, BACKGROUND_XYXY.repeat(50, 1)]), BOXES, 32)


def test_a_quarter_of_the_regions_are_positive(regions):
    assert regions.labels.tolist() == [3] * 8 + [0] * 24


def test_positive_regions_overlap_the_object(regions):
    assert box_iou(regions.boxes_xyxy[:8], OBJECT_XYXY).min() >= 0.5


def test_target_of_positive_regions_is_the_object(regions):
    assert regions.target_boxes_xyxy[:8].tolist() == 8 * OBJECT_XYXY.tolist()


def test_no_negative_region_is_inside_a_crowd(regions):
    assert regions.boxes_xyxy[8:].tolist() == 24 * BACKGROUND_XYXY.tolist()


@pytest.mark.parametrize(
    ("proposals", "boxes", "expected_labels"),
    [(BOXES[:, :4], BOXES[:0], [0, 0]), (NO_PROPOSALS, BOXES, [3]), (NO_PROPOSALS, BOXES[:0], [])],
    ids=["no objects", "no proposals", "neither"],
)
def test_image_without_objects_or_proposals_is_sampled(proposals, boxes, expected_labels):
    assert sample_regions(proposals, boxes, 8).labels.tolist() == expected_labels


def test_roi_loss_follows_equation_9():
    torch.manual_seed(0)
    boxes_xyxy = torch.tensor([[0.12, 0.1, 0.5, 0.45], [0.5, 0.5, 0.7, 0.9]])
    logits = torch.randn(2, 4)
    offsets = torch.randn(2, 3, 4)
    target_offsets = BoxCoder((10, 10, 5, 5)).encode_single(OBJECT_XYXY, boxes_xyxy[:1])[0]
    errors = (offsets[0, 2] - target_offsets).abs()
    smooth_l1 = torch.where(errors < 1, errors**2 / 2, errors - 0.5).sum()
    log_probabilities = logits.log_softmax(1)
    expected_sum = -log_probabilities[0, 3] - log_probabilities[1, 0] + smooth_l1

    loss = compute_roi_loss(logits, offsets, [SampledRegions(boxes_xyxy, torch.tensor([3, 0]), BOXES[:, :4])])
    assert loss.item() == pytest.approx(expected_sum.item() / 2)


def test_anchors_are_positive_above_iou_07_and_negative_below_03():
    logits = torch.zeros(1, 4, requires_grad=True)
    compute_rpn_loss(RpnOutput(logits, torch.zeros(1, 4, 4), ANCHORS), [BOXES]).backward()
    assert logits.grad.sign().tolist() == [[-1, 0, 1, 0]]


def test_rpn_loss_is_normalized_by_256_anchors():
    loss = compute_rpn_loss(RpnOutput(torch.zeros(1, 4), torch.zeros(1, 4, 4), ANCHORS), [BOXES])
    assert loss.item() == pytest.approx(2 * math.log(2) / 256)
