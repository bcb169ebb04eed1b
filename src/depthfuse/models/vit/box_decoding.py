"""Converts the anchor-free detection head's outputs to boxes."""

import torch
from torch import Tensor

from depthfuse.nn.layers import compute_cell_centers
from depthfuse.nn.network import BoxCandidates, DetectionOutputs

_DISTANCE_UNIT_CELLS = 3  # the distance that a regression output of 0 encodes
_MAX_LOG_DISTANCE = 6


def decode_cell_boxes(box_regression: Tensor) -> Tensor:
    """Convert (B, 4, h, w) log ltrb distances from the cell centers to (B, h * w, 4) normalized xyxy boxes."""
    distances = _DISTANCE_UNIT_CELLS * box_regression.float().clamp(max=_MAX_LOG_DISTANCE).exp()  # in cells
    rows, columns = box_regression.shape[2:]
    left = distances[:, 0] / -columns
    top = distances[:, 1] / -rows
    right = distances[:, 2] / columns
    bottom = distances[:, 3] / rows
    corner_offsets = torch.stack([left, top, right, bottom], dim=3)
    return compute_cell_centers(box_regression).repeat(1, 2) + corner_offsets.flatten(1, 2)


def decode_detections(outputs: DetectionOutputs) -> BoxCandidates:
    """Return the scored box of each cell of the first image."""
    scores = outputs.class_logits[0].flatten(1).sigmoid()
    return BoxCandidates(scores, decode_cell_boxes(outputs.box_regression)[0], uses_box_voting=True)
