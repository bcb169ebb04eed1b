"""Anchors, and the encoding of boxes as offsets from them, as in SSD and Faster R-CNN.

Boxes are xyxy (two corners) and anchors are cxcywh (center and size), both normalized to the image's size.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import box_area, box_convert

from depthfuse.nn.layers import compute_cell_centers

# These scale the offsets to about unit variance.
_CENTER_WEIGHT = 10.0
_SIZE_WEIGHT = 5.0
_MAX_LOG_SCALE = 5.0  # of a decoded box relative to its anchor; it keeps exp() finite


def encode_boxes(boxes_xyxy: Tensor, anchors: Tensor) -> Tensor:
    """Return the (N, 4) offsets of (N, 4) `boxes_xyxy` from (N, 4) `anchors`: center shifts and log size ratios."""
    boxes = box_convert(boxes_xyxy, "xyxy", "cxcywh")
    center_shifts = (boxes[:, :2] - anchors[:, :2]) / anchors[:, 2:]
    log_scales = (boxes[:, 2:] / anchors[:, 2:]).log()
    return torch.cat([_CENTER_WEIGHT * center_shifts, _SIZE_WEIGHT * log_scales], dim=1)


def decode_boxes(offsets: Tensor, anchors: Tensor) -> Tensor:
    """Return the (..., N, 4) xyxy boxes at (..., N, 4) `offsets` from (N, 4) `anchors`. It inverts `encode_boxes`."""
    centers = anchors[:, :2] + anchors[:, 2:] * offsets[..., :2] / _CENTER_WEIGHT
    sizes = anchors[:, 2:] * (offsets[..., 2:] / _SIZE_WEIGHT).clamp(max=_MAX_LOG_SCALE).exp()
    return box_convert(torch.cat([centers, sizes], dim=-1), "cxcywh", "xyxy")


def generate_anchors(features: Tensor, sizes: Sequence[tuple[float, float]], height: int, width: int) -> Tensor:
    """Return (h * w * len(sizes), 4) anchors: one of each size at the center of each cell of (B, C, h, w) `features`.

    `sizes` are widths and heights in pixels of an image of `height` x `width`.
    """
    sizes_px = torch.tensor(sizes, device=features.device)
    normalized_sizes = torch.stack([sizes_px[:, 0] / width, sizes_px[:, 1] / height], dim=1)
    centers = compute_cell_centers(features)[:, None]
    return torch.cat(torch.broadcast_tensors(centers, normalized_sizes), dim=2).flatten(0, 1)


def is_mostly_inside(boxes_xyxy: Tensor, regions_xyxy: Tensor) -> Tensor:
    """Return (N,) whether each of (N, 4) `boxes_xyxy` has over half of its area inside one of (M, 4) `regions_xyxy`."""
    top_left = torch.maximum(boxes_xyxy[:, :2], regions_xyxy[:, None, :2])
    bottom_right = torch.minimum(boxes_xyxy[:, 2:], regions_xyxy[:, None, 2:])
    intersection_areas = (bottom_right - top_left).clamp(min=0).prod(2)  # (M, N)
    return (intersection_areas > box_area(boxes_xyxy) / 2).any(0)
