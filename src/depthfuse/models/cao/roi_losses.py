"""The sampling of regions and anchors, and the losses on them, for the R-CNN detectors.

All boxes are in normalized coordinates. `boxes` are one image's ground truth, as `TrainingSample` holds it.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_convert, box_iou

from depthfuse.models.cao.fast_rcnn.rpn import RpnOutput
from depthfuse.nn.box_coder import encode_boxes, is_mostly_inside
from depthfuse.training.augmentation import unpack_boxes

_POSITIVE_REGION_IOU = 0.5
_POSITIVE_REGION_FRACTION = 0.25
_MIN_REGION_SIDE = 1e-3
# An anchor with an IoU between these two is ignored.
_NEGATIVE_ANCHOR_IOU = 0.3
_POSITIVE_ANCHOR_IOU = 0.7
_ANCHORS_PER_IMAGE = 256
_ANCHOR_OFFSET_WEIGHT = 0.2  # `encode_boxes` multiplies offsets by 10 and 5, and Ren et al. do not


class SampledRegions(NamedTuple):
    """One image's training regions, positives first."""

    boxes_xyxy: Tensor  # (R, 4)
    labels: Tensor  # (R,) 0 for the background, else 1 + the class index
    target_boxes_xyxy: Tensor  # (R, 4) the ground-truth box of each positive region; -1 for the background


def _sample_indices(is_candidate: Tensor, max_count: int) -> Tensor:
    """Return up to `max_count` random indices at which `is_candidate` is true."""
    (indices,) = torch.where(is_candidate)
    return indices[torch.randperm(len(indices), device=indices.device)[:max_count]]


def _compute_padded_iou(boxes_xyxy: Tensor, target_boxes_xyxy: Tensor) -> Tensor:
    """Return the (N, targets + 1) IoU. The last column is zero, so that `max` is defined without targets."""
    return F.pad(box_iou(boxes_xyxy, target_boxes_xyxy), (0, 1))


def sample_regions(proposals: Tensor, boxes: Tensor, max_count: int) -> SampledRegions:
    """Sample up to `max_count` regions from the (N, 4) xyxy `proposals` and the ground-truth `boxes`.

    At most a quarter are positive. No negative region is inside an ignored box.
    """
    targets = unpack_boxes(boxes)
    candidates = torch.cat([proposals, targets.boxes_xyxy])
    candidates = candidates[((candidates[:, 2:] - candidates[:, :2]) >= _MIN_REGION_SIDE).all(1)]
    iou, matched_indices = _compute_padded_iou(candidates, targets.boxes_xyxy).max(1)
    is_negative = (iou < _POSITIVE_REGION_IOU) & ~is_mostly_inside(candidates, targets.ignored_xyxy)
    positives = _sample_indices(iou >= _POSITIVE_REGION_IOU, max(1, round(_POSITIVE_REGION_FRACTION * max_count)))
    negatives = _sample_indices(is_negative, max_count - len(positives))
    target_indices = matched_indices[positives]
    return SampledRegions(
        boxes_xyxy=candidates[torch.cat([positives, negatives])],
        labels=F.pad(1 + targets.class_indices[target_indices], (0, len(negatives))),
        target_boxes_xyxy=F.pad(targets.boxes_xyxy[target_indices], (0, 0, 0, len(negatives)), value=-1),
    )


def compute_mean_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean cross-entropy of (R, classes) `logits`, or 0 if R is 0."""
    return F.cross_entropy(logits.float(), labels, reduction="sum") / max(len(labels), 1)


def compute_roi_loss(logits: Tensor, offsets: Tensor, sampled_regions: list[SampledRegions]) -> Tensor:
    """Return Fast R-CNN's loss (equation 9, with lambda = 1) as a mean over the regions of all images.

    `logits` are (R, 1 + classes), and `offsets` are (R, classes, 4).
    """
    boxes_xyxy, labels, target_boxes_xyxy = map(torch.cat, zip(*sampled_regions, strict=True))
    (positives,) = torch.where(labels > 0)
    target_offsets = encode_boxes(target_boxes_xyxy[positives], box_convert(boxes_xyxy[positives], "xyxy", "cxcywh"))
    box_loss = F.smooth_l1_loss(offsets[positives, labels[positives] - 1], target_offsets, reduction="sum")
    return compute_mean_cross_entropy(logits, labels) + box_loss / max(len(labels), 1)


def compute_rpn_loss(rpn_output: RpnOutput, batch_boxes: list[Tensor]) -> Tensor:
    """Return the loss of Ren et al. on 256 anchors per image, of which at most half are positive."""
    anchors_xyxy = box_convert(rpn_output.anchors, "cxcywh", "xyxy")
    total_loss = rpn_output.logits.new_zeros(())
    for logits, offsets, boxes in zip(rpn_output.logits, rpn_output.offsets, batch_boxes, strict=True):
        positives, negatives, target_boxes_xyxy = _sample_anchors(anchors_xyxy, boxes)
        target_offsets = encode_boxes(target_boxes_xyxy, rpn_output.anchors[positives])
        box_loss = _ANCHOR_OFFSET_WEIGHT * F.smooth_l1_loss(offsets[positives], target_offsets, reduction="sum")
        objectness_loss = F.softplus(-logits[positives]).sum() + F.softplus(logits[negatives]).sum()
        total_loss = total_loss + (objectness_loss + box_loss) / _ANCHORS_PER_IMAGE
    return total_loss / len(batch_boxes)


def _sample_anchors(anchors_xyxy: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the indices of P positive anchors, those of the negative anchors, and the (P, 4) xyxy targets."""
    targets = unpack_boxes(boxes)
    iou_matrix = _compute_padded_iou(anchors_xyxy, targets.boxes_xyxy)
    iou, matched_indices = iou_matrix.max(1)
    is_best_for_target = ((iou_matrix == iou_matrix.amax(0)) & (iou_matrix > 0)).any(1)
    is_positive = (iou >= _POSITIVE_ANCHOR_IOU) | is_best_for_target
    is_negative = (iou < _NEGATIVE_ANCHOR_IOU) & ~is_positive & ~is_mostly_inside(anchors_xyxy, targets.ignored_xyxy)
    positives = _sample_indices(is_positive, _ANCHORS_PER_IMAGE // 2)
    negatives = _sample_indices(is_negative, _ANCHORS_PER_IMAGE - len(positives))
    return positives, negatives, targets.boxes_xyxy[matched_indices[positives]]
