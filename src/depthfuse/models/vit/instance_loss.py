"""The loss of the instance head. No shape depends on the data, so that a GPU processes a whole batch at once."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from depthfuse.models.vit.box_decoding import decode_cell_boxes
from depthfuse.models.vit.instance_head import BOX_CHANNELS, InstanceHead
from depthfuse.models.vit.losses import Assignment, compute_giou_losses, pad_boxes
from depthfuse.nn.network import InstanceOutputs, NetworkOutputs
from depthfuse.training.augmentation import XYXY_COLUMNS
from depthfuse.training.instance_maps import UNKNOWN_INSTANCE, resize_instance_map

_MAX_CELLS_PER_FRAME = 16
_DICE_WEIGHT = 2.0


def compute_instance_loss(
    head: InstanceHead, outputs: NetworkOutputs, assignment: Assignment, boxes: list[Tensor], instance_map: Tensor
) -> Tensor:
    """Return the mask loss of a random sample of the matched cells, plus the GIoU loss of the pixels' boxes.

    `instance_map` is (B, H, W), at twice the head's resolution, so that the targets at a boundary are fractions.
    """
    instance_outputs = outputs["instance"]
    boxes_xyxy = pad_boxes(boxes)[..., XYXY_COLUMNS]
    owners = instance_map.flatten(1).long()
    areas = torch.zeros_like(boxes_xyxy[..., 0]).scatter_add(1, owners.relu(), (owners >= 0).float())  # (B, boxes)

    cell_weights = assignment.target_scores.sum(2) * (areas.gather(1, assignment.box_indices) > 0)
    cell_indices, is_sampled = _sample_cells(cell_weights, assignment.box_indices, boxes_xyxy.shape[1])
    cell_boxes = decode_cell_boxes(outputs["detect"].box_regression.detach()).clamp(0, 1)
    # On a CPU, the tensors of one frame fit in the cache.
    compute_batch_losses = torch.vmap(partial(_compute_mask_losses, head), chunk_size=1 if areas.is_cpu else None)
    mask_losses = compute_batch_losses(instance_outputs, instance_map, cell_boxes, assignment.box_indices, cell_indices)
    mask_loss = (mask_losses * is_sampled).sum() / is_sampled.sum().clamp(min=1)
    return mask_loss + _compute_pixel_box_loss(instance_outputs.descriptors, instance_map, boxes_xyxy, areas)


def _sample_cells(weights: Tensor, box_indices: Tensor, box_count: int) -> tuple[Tensor, Tensor]:
    """Sample N of each frame's cells by their (B, cells) `weights`, so that each box is equally likely.

    Return their (B, N) indices, and whether each one has a positive weight.
    """
    box_totals = weights.new_zeros(len(weights), box_count).scatter_add(1, box_indices, weights).clamp(min=1e-30)
    priorities = weights / box_totals.gather(1, box_indices) / torch.empty_like(weights).exponential_()
    top = priorities.topk(min(_MAX_CELLS_PER_FRAME, weights.shape[1]))
    return top.indices, top.values > 0


def _compute_mask_losses(
    head: InstanceHead,
    outputs: InstanceOutputs,
    instance_map: Tensor,
    cell_boxes: Tensor,
    box_indices: Tensor,
    cell_indices: Tensor,
) -> Tensor:
    """Return the cross-entropy, relative to the object's area, plus the Dice loss of one frame's `cell_indices`."""
    logits = head.compute_mask_logits(outputs, cell_boxes[cell_indices], cell_indices).flatten(1)
    is_target = instance_map == box_indices[cell_indices, None, None]
    maps = torch.cat([(instance_map != UNKNOWN_INSTANCE)[None], is_target])
    is_known, targets = F.avg_pool2d(maps.float(), 2).flatten(1).split([1, len(logits)])
    probabilities = logits.sigmoid() * is_known
    areas = (probabilities + targets).sum(1)
    dice_losses = 1 - 2 * (probabilities * targets).sum(1) / areas.clamp(min=1e-6)
    cross_entropy = ((F.softplus(logits) - logits * targets) * is_known).sum(1)
    return cross_entropy / (areas.detach() + 4) + _DICE_WEIGHT * dice_losses


def _compute_pixel_box_loss(descriptors: Tensor, instance_map: Tensor, boxes_xyxy: Tensor, areas: Tensor) -> Tensor:
    """Return the mean GIoU loss of the objects' pixels, each weighted by 1 / sqrt(its object's entry in `areas`)."""
    owners = resize_instance_map(instance_map, descriptors).flatten(1).long()
    box_indices = owners.relu()
    weights = (owners >= 0) / areas.gather(1, box_indices).clamp(min=1).sqrt()
    pixel_boxes = descriptors[:, BOX_CHANNELS].flatten(2).mT
    losses = compute_giou_losses(pixel_boxes, boxes_xyxy.take_along_dim(box_indices[..., None], 1))
    return (losses * weights).sum() / weights.sum().clamp(min=1e-6)
