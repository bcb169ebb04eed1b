"""Resizes images to a network's input size. Training and inference share these functions."""

import torch
from torch import Tensor
from torch.nn import functional as F

from depthfuse.config.input_grid import Grid, GridSpec
from depthfuse.structures import RgbImage


def resize_rgb_input(rgb: Tensor, grid: Grid, grid_spec: GridSpec) -> Tensor:
    """Resize an (H, W, 3) uint8 image to (1, 3, h, w) floats in 0..255, bilinearly and with antialiasing."""
    width, height = grid_spec.get_input_size(grid)
    return F.interpolate(rgb.permute(2, 0, 1)[None].float(), (height, width), mode="bilinear", antialias=True)


def resize_map_input(values: Tensor, grid: Grid, cell_pixels: int) -> Tensor:
    """Resize an (H, W) depth map or mask to (1, 1, h, w), with `cell_pixels` pixels along each side of a cell.

    It takes the nearest neighbor, so that invalid pixels and class indices are never interpolated.
    """
    rows, columns = grid
    return resize_nearest(values, rows * cell_pixels, columns * cell_pixels, rows_first=True)[None, None]


def resize_auxiliary_input(values: Tensor, grid: Grid, grid_spec: GridSpec, is_flow: bool) -> Tensor:
    """Resize (H, W, C) infrared or optical flow to (1, C, h, w). Flow is in pixels, so its values are scaled too."""
    width, height = grid_spec.get_input_size(grid)
    resized = resize_nearest(values, height, width).permute(2, 0, 1)[None]
    if not is_flow:
        return resized
    flow_x = resized[:, 0] * width / values.shape[1]
    flow_y = resized[:, 1] * height / values.shape[0]
    return torch.stack([flow_x, flow_y], dim=1)


def resize_nearest(values: Tensor, height: int, width: int, rows_first: bool = False) -> Tensor:
    """Resize the first two axes of `values` to `height` and `width`, taking the pixel under each output center.

    Selecting columns is slower than selecting rows, so `rows_first` is faster when the row count decreases.
    """
    sizes = (height, width)
    axis_order = (0, 1) if rows_first else (1, 0)
    for axis in axis_order:
        values = resize_axis_nearest(values, axis, sizes[axis])
    return values


def resize_axis_nearest(values: Tensor, axis: int, size: int) -> Tensor:
    """Resize one axis of `values` to `size`, taking the element under each output center."""
    doubled_centers = 2 * torch.arange(size, device=values.device) + 1
    return values.index_select(axis, doubled_centers * values.shape[axis] // (2 * size))


def convert_to_rgb_array(image: Tensor) -> RgbImage:
    """Convert a (3, H, W) float tensor in 0..255 to an (H, W, 3) uint8 array."""
    return image.permute(1, 2, 0).round().byte().contiguous().cpu().numpy()
