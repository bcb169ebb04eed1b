"""The loss of the anchor-free detection head, and its task-aligned assignment (TOOD; Feng et al., 2021).

Ground-truth boxes are one (N, 6) tensor per frame, as `TrainingSample` holds them.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from depthfuse.models.vit.box_decoding import decode_cell_boxes
from depthfuse.nn.layers import compute_cell_centers
from depthfuse.nn.network import DetectionOutputs
from depthfuse.nn.suppression import compute_iou
from depthfuse.training.augmentation import CLASS_COLUMN, IGNORE_COLUMN, XYXY_COLUMNS
from depthfuse.training.instance_maps import resize_instance_map

_MAX_CELLS_PER_BOX = 30
_MAX_PAIRS_PER_CHUNK = 2**24  # the number of (box, cell) pairs that a GPU assigns in one call
_NEGATIVE_WEIGHT = 0.75
_GIOU_WEIGHT = 2


class Assignment(NamedTuple):
    """The training targets of each cell."""

    target_scores: Tensor  # (B, cells, classes); above 0 only for the class of the matched box
    target_boxes: Tensor  # (B, cells, 4) normalized xyxy; arbitrary for a cell without a match
    is_ignored: Tensor  # (B, cells, classes) whether the cell's center is in an ignored region of that class
    box_indices: Tensor  # (B, cells) the matched row of the frame's boxes; arbitrary for a cell without a match


def compute_detection_loss(
    outputs: DetectionOutputs, boxes: list[Tensor], has_boxes: Tensor, instance_map: Tensor | None = None
) -> tuple[Tensor, Assignment]:
    """Return the classification loss plus the GIoU loss, divided by the sum of the target scores, and the targets.

    The classification loss is binary cross-entropy in which, as in varifocal loss, a negative has the weight
    0.75 * score ** 2. `has_boxes` is (B,), and is false for a frame without annotations, which contributes nothing.
    With the batch's `instance_map`, an object that has a mask is matched only to cells inside that mask.
    """
    centers = compute_cell_centers(outputs.box_regression)
    predicted_boxes = decode_cell_boxes(outputs.box_regression)
    logits = outputs.class_logits.flatten(2).transpose(1, 2).float()  # (B, cells, classes)
    with torch.no_grad():
        scores = logits.sigmoid()
        cell_owners = None
        if instance_map is not None:
            cell_owners = resize_instance_map(instance_map, outputs.class_logits).flatten(1)
        assignment = _assign_in_chunks(centers, predicted_boxes, scores, boxes, cell_owners)
        target_scores, target_boxes, is_ignored, _ = assignment
        cell_weights = target_scores.sum(2)
        is_supervised = has_boxes.view(-1, 1, 1) & ~is_ignored
        focal_weights = torch.where(target_scores > 0, 1.0, _NEGATIVE_WEIGHT * scores.square() * is_supervised)
    class_loss = F.binary_cross_entropy_with_logits(logits, target_scores, focal_weights, reduction="sum")
    box_loss = (compute_giou_losses(predicted_boxes, target_boxes) * cell_weights).sum()
    return (class_loss + _GIOU_WEIGHT * box_loss) / cell_weights.sum().clamp(min=1), assignment


def compute_giou_losses(boxes: Tensor, target_boxes: Tensor) -> Tensor:
    """Return 1 - GIoU of each pair in two (..., 4) tensors of xyxy boxes.

    Unlike `torchvision.ops.generalized_box_iou_loss`, it does not make the CPU wait for a GPU.
    """
    starts, stops = boxes.chunk(2, dim=-1)
    target_starts, target_stops = target_boxes.chunk(2, dim=-1)

    def compute_areas(sides: Tensor) -> Tensor:
        width, height = sides.relu().unbind(-1)
        return width * height

    intersections = compute_areas(stops.minimum(target_stops) - starts.maximum(target_starts))
    hulls = compute_areas(stops.maximum(target_stops) - starts.minimum(target_starts))
    unions = compute_areas(stops - starts) + compute_areas(target_stops - target_starts) - intersections
    return 1 - intersections / (unions + 1e-7) + (hulls - unions) / (hulls + 1e-7)


def pad_boxes(boxes: list[Tensor]) -> Tensor:
    """Return the frames' boxes as (B, boxes, 6), with at least one row. All values of a padding row are -1."""
    return pad_sequence([*boxes, boxes[0].new_zeros(1, 6)], batch_first=True, padding_value=-1)[:-1]


def _assign_in_chunks(
    centers: Tensor, predicted_boxes: Tensor, scores: Tensor, boxes: list[Tensor], cell_owners: Tensor | None
) -> Assignment:
    """Call `assign_targets` on as many frames at a time as is fastest on their device."""
    if scores.is_cpu:
        chunk_size = 1  # a single frame requires no padding
    else:
        max_box_count = max(1, *map(len, boxes))
        chunk_size = max(1, _MAX_PAIRS_PER_CHUNK // (len(centers) * max_box_count))
    chunks = [slice(start, start + chunk_size) for start in range(0, len(boxes), chunk_size)]
    assignments = []
    for chunk in chunks:
        chunk_owners = None if cell_owners is None else cell_owners[chunk]
        assignments.append(assign_targets(centers, predicted_boxes[chunk], scores[chunk], boxes[chunk], chunk_owners))
    return Assignment(*map(torch.cat, zip(*assignments, strict=True)))


def assign_targets(
    centers: Tensor, predicted_boxes: Tensor, scores: Tensor, boxes: list[Tensor], cell_owners: Tensor | None = None
) -> Assignment:
    """Match each cell to at most one ground-truth box.

    Each box selects the 30 candidate cells with the highest alignment metric, sqrt(score) * IoU ** 2. A cell that
    several boxes select is matched to the one with the highest IoU. The target scores of a box's cells are
    proportional to the metric, and their maximum is the maximum IoU of those cells.

    Args:
        centers: (cells, 2) normalized xy.
        predicted_boxes: (B, cells, 4) normalized xyxy.
        scores: (B, cells, classes) predicted probabilities.
        boxes: The ground truth of each frame.
        cell_owners: (B, cells) the index of the box whose mask covers each cell, or a negative value.
    """
    padded = pad_boxes(boxes)  # a padding row has no class, and is neither an object (0) nor an ignored region (1)
    boxes_xyxy = padded[..., XYXY_COLUMNS]
    ignore_flags = padded[..., IGNORE_COLUMN, None]
    class_indices = torch.arange(scores.shape[2], device=scores.device)
    class_one_hot = (padded[..., CLASS_COLUMN, None] == class_indices).float()  # (B, boxes, classes)
    is_inside, nearest_index = _locate_cells(centers, boxes_xyxy)
    is_ignored = is_inside.mT.float() @ (class_one_hot * (ignore_flags == 1)) > 0

    # From here on, tensors are (B, boxes, cells).
    iou = compute_iou(boxes_xyxy, predicted_boxes).clamp(min=0.01)
    # A box that is smaller than a cell may contain no cell center, so its nearest cell is always a candidate.
    is_candidate = is_inside.scatter(2, nearest_index, True) & (ignore_flags == 0)
    box_indices = torch.arange(padded.shape[1], device=padded.device)[:, None]
    if cell_owners is not None:
        is_in_mask = cell_owners[:, None] == box_indices
        is_candidate = torch.where(is_in_mask.any(2, keepdim=True), is_in_mask & (ignore_flags == 0), is_candidate)
    alignment_metric = (class_one_hot @ scores.mT).clamp(min=1e-6).sqrt() * iou**2 * is_candidate
    top_indices = alignment_metric.topk(min(_MAX_CELLS_PER_BOX, len(centers))).indices
    is_selected = torch.zeros_like(is_candidate).scatter_(2, top_indices, True) & is_candidate
    matched_index = (iou * is_selected).max(1, keepdim=True).indices  # (B, 1, cells)
    is_matched = is_selected & (matched_index == box_indices)

    alignment_metric = alignment_metric * is_matched
    max_metric = alignment_metric.amax(2, keepdim=True).clamp(min=1e-30)
    max_iou = (iou * is_matched).amax(2, keepdim=True)
    target_scores = (alignment_metric / max_metric * max_iou).mT @ class_one_hot
    return Assignment(target_scores, boxes_xyxy.take_along_dim(matched_index.mT, 1), is_ignored, matched_index[:, 0])


def _locate_cells(centers: Tensor, boxes_xyxy: Tensor) -> tuple[Tensor, Tensor]:
    """Return whether each cell center is inside each box, (B, boxes, cells), and its nearest cell, (B, boxes, 1)."""
    x, y = centers.T
    left, top, right, bottom = boxes_xyxy[..., None].unbind(2)
    is_inside = (x > left) & (x < right) & (y > top) & (y < bottom)
    squared_distances = (left + right - 2 * x).square() + (top + bottom - 2 * y).square()
    return is_inside, squared_distances.argmin(2, keepdim=True)
