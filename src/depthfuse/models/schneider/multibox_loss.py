"""SSD's loss, with anchor matching and hard negative mining."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_convert, box_iou

from depthfuse.nn.box_coder import encode_boxes, is_mostly_inside
from depthfuse.nn.network import DetectionOutputs
from depthfuse.training.augmentation import unpack_boxes

_UNMATCHED = -1
_MIN_MATCH_IOU = 0.5
_NEGATIVES_PER_POSITIVE = 3


def match_anchors(boxes_xyxy: Tensor, anchors_xyxy: Tensor) -> Tensor:
    """Return the index of each anchor's box, or _UNMATCHED.

    An anchor matches the box with the highest IoU if that is at least _MIN_MATCH_IOU. Each box also matches its best
    anchor, whatever their IoU.
    """
    if len(boxes_xyxy) == 0:
        return torch.full((len(anchors_xyxy),), _UNMATCHED, device=anchors_xyxy.device)
    iou = box_iou(boxes_xyxy, anchors_xyxy)
    max_iou, matched_indices = iou.max(0)
    matched_indices[max_iou < _MIN_MATCH_IOU] = _UNMATCHED
    matched_indices[iou.argmax(1)] = torch.arange(len(boxes_xyxy), device=matched_indices.device)
    return matched_indices


def compute_multibox_loss(outputs: DetectionOutputs, boxes: Sequence[Tensor], has_boxes: Tensor) -> Tensor:
    """Return the batch's loss, divided by the number of matched anchors.

    It sums the smooth L1 loss of the matched anchors' offsets, and the cross-entropy of the matched and of the hardest
    unmatched anchors. `boxes` and `has_boxes` are those of each `TrainingSample`.
    """
    anchors = outputs.anchors
    assert anchors is not None
    anchors_xyxy = box_convert(anchors, "cxcywh", "xyxy")
    batch_log_probs = outputs.class_logits.float().log_softmax(2)
    loss = outputs.box_regression.new_zeros((), dtype=torch.float32)
    positive_count = 0
    for log_probs, offsets, image_boxes, is_annotated in zip(
        batch_log_probs, outputs.box_regression, boxes, has_boxes, strict=True
    ):
        targets = unpack_boxes(image_boxes)
        matched_indices = match_anchors(targets.boxes_xyxy, anchors_xyxy)
        (positive_indices,) = torch.where(matched_indices != _UNMATCHED)
        box_indices = matched_indices[positive_indices]
        target_offsets = encode_boxes(targets.boxes_xyxy[box_indices], anchors[positive_indices])
        loss = loss + F.smooth_l1_loss(offsets[positive_indices].float(), target_offsets, reduction="sum")
        loss = loss - log_probs[positive_indices, 1 + targets.class_indices[box_indices]].sum()

        is_ignored = is_mostly_inside(anchors_xyxy, targets.ignored_xyxy)
        is_negative = (matched_indices == _UNMATCHED) & ~is_ignored & is_annotated
        # Counting at least one positive lets an image without objects contribute negatives.
        negative_count = min(_NEGATIVES_PER_POSITIVE * max(len(positive_indices), 1), len(anchors))
        loss = loss + (-log_probs[:, 0] * is_negative).topk(negative_count).values.sum()
        positive_count += len(positive_indices)
    return loss / max(positive_count, 1)
