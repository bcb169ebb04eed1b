"""Fuses depth into the backbone's input where color fails.

A small CNN renders a well-lit image from depth and from what remains of the color. It is trained once, without
annotations, so that DINOv2's tokens of its result match those of the well-lit scene. It then serves any model.
"""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from depthfuse.models.vit.layers import InvertedResidual, build_conv_bn_relu, build_projection, upsample_bilinear
from depthfuse.nn.layers import compute_coordinates

PRETRAINED_WEIGHTS_PATH = Path(__file__).with_suffix(".safetensors")

# An image is dark if fewer than _MIN_LIT_FRACTION of its pixels have a channel above _DARK_LEVEL.
_DARK_LEVEL = 80
_MIN_LIT_FRACTION = 0.02
# An image is overexposed if more than _MAX_CLIPPED_FRACTION of its pixels with valid depth are white.
_WHITE_LEVEL = 250
_MAX_CLIPPED_FRACTION = 0.4
_SAMPLING_STRIDE = 7

_COLOR_CHANNELS = 9
_GEOMETRY_CHANNELS = 6
_CHANNELS = (24, 48, 96)  # at strides 2, 4 and 8
_SLOPE_SCALE = 50  # converts central differences of log depth at stride 2 to approximate surface slopes


def detect_color_failure(rgb: Tensor, depth_m: Tensor) -> Tensor:
    """Return (B,) whether each image is dark or overexposed. The arguments are those of `ColorRestorer.forward`."""
    brightest = rgb[..., ::_SAMPLING_STRIDE, ::_SAMPLING_STRIDE].amax(1)
    darkest = rgb[..., ::_SAMPLING_STRIDE, ::_SAMPLING_STRIDE].amin(1)
    has_depth = depth_m[:, 0, ::_SAMPLING_STRIDE, ::_SAMPLING_STRIDE] > 0
    lit_fraction = (brightest > _DARK_LEVEL).float().mean((1, 2))
    clipped_fraction = ((darkest >= _WHITE_LEVEL) & has_depth).float().mean((1, 2))
    return (lit_fraction < _MIN_LIT_FRACTION) | (clipped_fraction > _MAX_CLIPPED_FRACTION)


class ColorRestorer(nn.Module):
    """A U-Net that blends the contrast-stretched image with shaded depth, and adds a residual."""

    def __init__(self) -> None:
        super().__init__()
        fine, middle, coarse = _CHANNELS
        self.color = nn.Conv2d(_COLOR_CHANNELS, fine, 2, stride=2, bias=False)
        self.geometry = nn.Conv2d(_GEOMETRY_CHANNELS, fine, 3, padding=1)
        self.encode_middle = nn.Sequential(build_conv_bn_relu(fine, middle, 3, 2), InvertedResidual(middle, 3, 0))
        self.encode_coarse = nn.Sequential(
            build_conv_bn_relu(middle, coarse, 3, 2),
            *(InvertedResidual(coarse, 7, 0) for _ in range(3)),
            build_projection(coarse, middle),
        )
        self.decode_middle = nn.Sequential(build_conv_bn_relu(middle, middle, 3), build_projection(middle, fine))
        self.decode_fine = build_conv_bn_relu(fine, fine, 3)
        self.out = nn.Conv2d(fine, 5, 1)  # the residual's RGB, and the weights of the image and of the shading
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)

    def forward(self, rgb: Tensor, depth_m: Tensor) -> tuple[Tensor, Tensor]:
        """Return the images with those restored whose color fails, and (B,) whether each one is restored.

        Args:
            rgb: (B, 3, H, W) floats in 0..255, with H and W even.
            depth_m: (B, 1, H, W) in any unit, 0 where invalid.
        """
        is_failed = detect_color_failure(rgb, depth_m)
        if torch.compiler.is_exporting():  # the graph takes one image, and skips the CNN in good light
            return torch.cond(
                is_failed[0], self._render_as_branch, lambda rgb, _: rgb.clone(), (rgb, depth_m)
            ), is_failed
        if is_failed.any():
            rgb = rgb.index_put((is_failed,), self.render_images(rgb[is_failed], depth_m[is_failed]))
        return rgb, is_failed

    def render_images(self, rgb: Tensor, depth_m: Tensor) -> Tensor:
        """Return the (B, 3, H, W) restored images, in about 0..255. The arguments are those of `forward`."""
        stretched, color_features = _encode_color(rgb)
        geometry = _encode_geometry(depth_m)
        fine = (self.color(color_features) + self.geometry(geometry)).relu()
        middle = self.encode_middle(fine)
        middle = middle + F.interpolate(self.encode_coarse(middle), middle.shape[2:], mode="bilinear")
        fine = fine + F.interpolate(self.decode_middle(middle), fine.shape[2:], mode="bilinear")
        residual, color_weight, shading_weight = self.out(self.decode_fine(fine)).float().split([3, 1, 1], dim=1)
        # A sub-pixel convolution would learn checkerboard patterns, which only one backbone responds to.
        residual = upsample_bilinear(residual + shading_weight * geometry[:, :3])
        return 115 + 58 * (residual + (0.5 + upsample_bilinear(color_weight)) * stretched)

    def _render_as_branch(self, rgb: Tensor, depth_m: Tensor) -> Tensor:
        """Return `render_images` with the shape and strides of the other branch, as `torch.cond` requires."""
        return torch.empty_like(rgb).copy_(self.render_images(rgb, depth_m))


def _encode_color(rgb: Tensor) -> tuple[Tensor, Tensor]:
    """Return `rgb` with its contrast stretched to about -2..2, and _COLOR_CHANNELS features."""
    local_means = F.avg_pool2d(rgb.mean(1, keepdim=True), _SAMPLING_STRIDE)
    value_range = local_means.amax((2, 3), keepdim=True) - local_means.amin((2, 3), keepdim=True)
    centered = rgb - local_means.mean((2, 3), keepdim=True)
    stretched = 4 * centered / (value_range + 8)
    return stretched, torch.cat([stretched, rgb / 128 - 1, centered / (centered.abs() + 4)], dim=1)


def _encode_geometry(depth_m: Tensor) -> Tensor:
    """Return (B, 6, H / 2, W / 2): the normal's x and y, standardized log depth, the normal's z, height and validity.

    All are 0 where depth is invalid, and none depends on the unit of `depth_m`.
    """
    weighted = torch.cat([depth_m.clamp(min=1e-6).log() * (depth_m > 0), (depth_m > 0).float()], dim=1)
    log_sums, weights = F.avg_pool2d(F.avg_pool2d(weighted, 2), 3, 1, 1).split(1, dim=1)
    is_valid = (weights > 0).float()
    log_depth = log_sums / weights.clamp(min=1e-6)
    valid_fraction = is_valid.mean((2, 3), keepdim=True).clamp(min=1e-6)
    centered = (log_depth - log_depth.mean((2, 3), keepdim=True) / valid_fraction) * is_valid
    standardized = centered * (centered.square().mean((2, 3), keepdim=True) / valid_fraction + 1e-3).rsqrt()

    padded, is_inside = F.pad(torch.cat([log_depth, is_valid], dim=1), (1, 1, 1, 1), mode="replicate").split(1, dim=1)
    slope_x = (padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]) * is_inside[..., 1:-1, 2:] * is_inside[..., 1:-1, :-2]
    slope_y = (padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]) * is_inside[..., 2:, 1:-1] * is_inside[..., :-2, 1:-1]
    normal_z = (1 + _SLOPE_SCALE**2 * (slope_x.square() + slope_y.square())).rsqrt() * is_valid
    normal_x = _SLOPE_SCALE * slope_x * normal_z
    normal_y = _SLOPE_SCALE * slope_y * normal_z
    height = compute_coordinates(centered)[1] * centered.clamp(max=1).exp() * is_valid
    return torch.cat([2 * normal_x, 2 * normal_y, standardized, 2 * normal_z - is_valid, height, is_valid], dim=1)
