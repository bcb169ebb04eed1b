"""Non-maximum suppression: of boxes by their IoU within a class, and of instance masks by their overlap."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import nms

from depthfuse.config.architecture import MAX_DETECTIONS, MIN_SCORE
from depthfuse.nn.network import BoxCandidates, SelectedBoxes

_MIN_UNCLAIMED_FRACTION = 0.5  # of a mask's pixels; with fewer, it duplicates masks of higher scores
_MASK_PASS_COUNT = 3  # after an odd number, no duplicate remains


@torch.library.custom_op("depthfuse::nms", mutates_args=())
def _apply_nms(boxes_xyxy: Tensor, scores: Tensor, iou_threshold: Tensor, score_threshold: Tensor) -> Tensor:
    """Apply `torchvision.ops.nms` to the boxes whose descending `scores` exceed `score_threshold`.

    The thresholds are (1,) tensors, so that they can be inputs of the traced graph.
    """
    count = int((scores > score_threshold).sum())
    return nms(boxes_xyxy[:count], scores[:count], float(iou_threshold))


@_apply_nms.register_fake
def _describe_nms_result(boxes_xyxy: Tensor, scores: Tensor, iou_threshold: Tensor, score_threshold: Tensor) -> Tensor:
    return scores.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.long)


def compute_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the (..., N, M) IoU of (..., N, 4) and (..., M, 4) xyxy boxes.

    Unlike `torchvision.ops.box_iou`, it processes one coordinate at a time, which vectorizes on a CPU.
    """
    coordinates1 = boxes1.movedim(-1, 0)[..., None]  # (4, ..., N, 1)
    coordinates2 = boxes2.movedim(-1, 0)[..., None, :]  # (4, ..., 1, M)
    width, height = (
        (coordinates1[axis + 2].minimum(coordinates2[axis + 2]) - coordinates1[axis].maximum(coordinates2[axis])).relu()
        for axis in (0, 1)
    )
    area1, area2 = ((xyxy[2] - xyxy[0]) * (xyxy[3] - xyxy[1]) for xyxy in (coordinates1, coordinates2))
    return width * height / (area1 + area2 - width * height + 1e-12)


def select_top_boxes(candidates: BoxCandidates) -> SelectedBoxes:
    """Return the `candidates.max_count` pairs of a class and a box that have the highest scores."""
    box_count = candidates.scores.shape[1]
    # The padding provides enough entries on the smallest grid. Its score is 0.
    scores, flat_indices = F.pad(candidates.scores.flatten(), (0, candidates.max_count)).topk(candidates.max_count)
    class_indices = flat_indices // box_count
    if candidates.boxes_xyxy.ndim == 2:
        box_indices = flat_indices - class_indices * box_count
    else:
        box_indices = torch.where(scores > 0, flat_indices, 0)
    boxes_xyxy = candidates.boxes_xyxy.reshape(-1, 4)[box_indices].clamp(0, 1)
    return SelectedBoxes(boxes_xyxy, class_indices, scores, box_indices)


def suppress_boxes(candidates: BoxCandidates, iou_threshold: Tensor) -> SelectedBoxes:
    """Return a detector's complete list: `suppress_top_boxes` with MIN_SCORE and MAX_DETECTIONS."""
    min_score = torch.full_like(iou_threshold, MIN_SCORE)
    top_boxes = select_top_boxes(candidates)
    return suppress_top_boxes(top_boxes, iou_threshold, min_score, MAX_DETECTIONS, candidates.uses_box_voting)


def suppress_top_boxes(
    top_boxes: SelectedBoxes, iou_threshold: Tensor, min_score: Tensor, max_count: int, uses_box_voting: bool
) -> SelectedBoxes:
    """Apply per-class non-maximum suppression, and return up to `max_count` boxes.

    Their scores exceed `min_score`. Both thresholds are (1,).
    """
    boxes_xyxy, class_indices, scores, _ = top_boxes
    offset_boxes = boxes_xyxy + 2 * class_indices[:, None]  # so that boxes of different classes never overlap
    keep_indices = _apply_nms(offset_boxes, scores, iou_threshold, min_score)[:max_count]
    selected = top_boxes.select(keep_indices)
    if not uses_box_voting:
        return selected
    iou = compute_iou(offset_boxes[keep_indices], offset_boxes)
    votes = (iou > iou_threshold) * iou * scores
    voted_boxes = (votes @ boxes_xyxy + 1e-6 * selected.boxes_xyxy) / (votes.sum(1, keepdim=True) + 1e-6)
    return selected._replace(boxes_xyxy=voted_boxes)


def find_distinct_masks(logits: Tensor) -> Tensor:
    """Return which masks are neither empty nor mostly covered by earlier distinct ones, of any class.

    `logits` is (N, h, w), sorted by descending score. Each pass corrects the previous one, as in Cluster-NMS.
    """
    # An empty mask is appended, so that the maximum is defined without any mask.
    masks = (F.pad(logits.flatten(1), (0, 0, 0, 1)) > 0).float()
    min_areas = _MIN_UNCLAIMED_FRACTION * masks.sum(1)
    claims = masks * (masks.shape[0] - torch.arange(masks.shape[0], device=masks.device)).float()[:, None]
    is_distinct = min_areas > 0
    for _ in range(_MASK_PASS_COUNT):
        highest_claims = (claims * is_distinct[:, None]).amax(0).clamp(min=1)  # an earlier mask has a higher claim
        is_distinct = (claims >= highest_claims).float().sum(1) > min_areas
    return is_distinct[:-1]
