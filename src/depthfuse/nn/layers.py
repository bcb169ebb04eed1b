"""Tensor operations on feature maps that several model families share."""

import torch
from torch import Tensor
from torch.nn import functional as F


def concat_features(rgb_features: Tensor, depth_features: Tensor | None) -> Tensor:
    """Concatenate two (B, C, H, W) maps along the channels. Return `rgb_features` if there are no depth features."""
    if depth_features is None:
        return rgb_features
    return torch.cat([rgb_features, depth_features], dim=1)


def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    """Return `F.pixel_shuffle(x, factor)`. It is exported as two transposes, which ONNX Runtime runs much faster."""
    if not torch.compiler.is_exporting():
        return F.pixel_shuffle(x, factor)
    batch_size, _, rows, columns = x.shape
    x = x.reshape(-1, factor, rows * columns).transpose(1, 2)  # interleaves the columns
    x = x.reshape(-1, factor, rows, columns * factor).transpose(1, 2)  # interleaves the rows
    return x.reshape(batch_size, -1, rows * factor, columns * factor)


def compute_coordinates(feature_map: Tensor) -> tuple[Tensor, Tensor]:
    """Return x (1, 1, 1, W) and y (1, 1, H, 1) of the cell centers of a (B, C, H, W) map, in -1..1."""
    rows, columns = feature_map.shape[2:]
    x = (2 * torch.arange(columns, device=feature_map.device) + 1) / columns - 1
    y = (2 * torch.arange(rows, device=feature_map.device) + 1) / rows - 1
    return x.view(1, 1, 1, -1), y.view(1, 1, -1, 1)


def compute_cell_centers(feature_map: Tensor) -> Tensor:
    """Return the (H * W, 2) xy cell centers of a (B, C, H, W) map in row-major order, normalized to 0..1."""
    x, y = torch.broadcast_tensors(*compute_coordinates(feature_map))
    return (torch.stack([x.flatten(), y.flatten()], dim=1) + 1) / 2
