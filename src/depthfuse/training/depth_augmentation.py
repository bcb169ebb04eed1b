"""Simulates sensor defects in training depth, so that one model supports dense, sparse and missing depth."""

import torch
from torch import Tensor
from torch.nn import functional as F

from depthfuse.nn.layers import compute_coordinates

_INTACT_PROBABILITY = 0.3  # of a frame getting no additional invalid pixels
_SPECKLE_PROBABILITY = 0.3  # of a frame's defects including independent pixels
_BLOB_GRID_SIZES = (4, 9, 20)  # the resolutions of the noise that simulates dark or specular surfaces


def augment_depth(depth_m: Tensor, max_invalid_fraction: float, drop_probability: float) -> Tensor:
    """Return (B, 1, H, W) depth with a scale error, noise and invalid pixels, which are 0.

    Up to `max_invalid_fraction` of each frame is invalidated, and a whole frame with `drop_probability`.
    """

    def sample_per_frame() -> Tensor:
        return torch.rand(len(depth_m), 1, 1, 1, device=depth_m.device)

    scale = (0.2 * (sample_per_frame() - 0.5)).exp()
    noise = 1 + 0.01 * sample_per_frame() ** 2 * torch.randn_like(depth_m)
    # Each frame has its own random mixture of the defects. The pixels with the highest scores become invalid.
    defect_scores = sum(sample_per_frame() ** 2 * _standardize_map(values) for values in _sample_defect_maps(depth_m))
    assert isinstance(defect_scores, Tensor)
    invalid_fraction = max_invalid_fraction * sample_per_frame() ** 1.5 * (sample_per_frame() > _INTACT_PROBABILITY)
    sorted_scores = defect_scores.flatten(1).sort(descending=True).values
    invalid_count = (invalid_fraction.view(-1, 1) * sorted_scores.shape[1]).long()
    threshold = sorted_scores.gather(1, invalid_count).view_as(invalid_fraction)
    is_valid = defect_scores <= threshold
    has_depth = sample_per_frame() >= drop_probability
    return depth_m * scale * noise * is_valid * has_depth


def _sample_defect_maps(depth_m: Tensor) -> list[Tensor]:
    """Return one (B, 1, H, W) map per sensor defect, which is high where that defect invalidates pixels.

    The defects are blobs of three sizes, speckle, limited range, occlusion shadows at depth edges, and the border
    that registration to the RGB camera leaves empty.
    """
    batch_size, _, height, width = depth_m.shape
    blobs = [
        F.interpolate(torch.randn(batch_size, 1, size, size, device=depth_m.device), (height, width), mode="bilinear")
        for size in _BLOB_GRID_SIZES
    ]
    speckle = torch.randn_like(depth_m) * (torch.rand_like(depth_m[..., :1, :1]) < _SPECKLE_PROBABILITY)
    log_depth = depth_m.clamp(min=1e-3).log()
    edges = (F.max_pool2d(log_depth, 3, 1, 1) - log_depth).clamp(max=0.2)
    x, y = compute_coordinates(depth_m)
    border = torch.maximum(x.abs(), y.abs()).pow(8).expand_as(depth_m)
    return [*blobs, speckle, log_depth, edges, border]


def _standardize_map(values: Tensor) -> Tensor:
    """Return (B, 1, H, W) `values` with zero mean and unit variance in each frame."""
    return (values - values.mean((2, 3), keepdim=True)) / (values.std((2, 3), keepdim=True) + 1e-6)
