"""The heads for depth, segmentation and detection. Their inputs are (B, C, rows, columns) maps at the token grid."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from depthfuse.models.vit.depth_encoder import DepthFeatures
from depthfuse.models.vit.layers import (
    InvertedResidual,
    PixelShuffleUpsample,
    build_conv_bn_relu,
    build_projection,
    upsample_bilinear,
)
from depthfuse.nn.layers import compute_coordinates, concat_features, pixel_shuffle
from depthfuse.nn.network import DetectionOutputs

_INITIAL_CLASS_LOGIT = -5.0  # nearly every cell is background


class DepthHead(nn.Module):
    """Estimates log depth relative to the training data's median, from RGB tokens, at 4 times the token grid."""

    def __init__(self, in_channels: int, width: int, drop_path_rate: float) -> None:
        super().__init__()
        coarse_channels = 2 * width // 3
        middle_channels = width // 6
        self.body = nn.Sequential(
            build_projection(in_channels, coarse_channels),
            *(InvertedResidual(coarse_channels, 7, drop_path_rate) for _ in range(3)),
            PixelShuffleUpsample(coarse_channels, middle_channels),
            build_conv_bn_relu(middle_channels, middle_channels, 3),
        )
        self.out = nn.Conv2d(middle_channels, 1, 3, padding=1, padding_mode="replicate")

    def forward(self, token_map: Tensor) -> Tensor:
        features = self.body(token_map)
        # The depth encoder takes finite differences of the result, which 16-bit floats would quantize.
        with torch.autocast(features.device.type, enabled=False):
            return upsample_bilinear(self.out(features.float()))


class UpsamplingNeck(nn.Module):
    """Upsamples the fused features to 2 times the token grid for one task, and fuses depth features again there."""

    def __init__(self, width: int, depth_channels: int, block_count: int, drop_path_rate: float) -> None:
        super().__init__()
        self.out_channels = width // 2
        self.coarse = nn.Sequential(
            *(InvertedResidual(width, 7, drop_path_rate) for _ in range(block_count)),
            PixelShuffleUpsample(width, self.out_channels),
        )
        self.middle = nn.Sequential(
            build_conv_bn_relu(self.out_channels + depth_channels, self.out_channels),
            InvertedResidual(self.out_channels, 3, drop_path_rate),
        )

    def forward(self, fused_features: Tensor, depth_features: Tensor | None) -> Tensor:
        return self.middle(concat_features(self.coarse(fused_features), depth_features))


class OffsetUpsampler(nn.Module):
    """Upsamples logits by 2, sampling them bilinearly at learned offsets, as DySample does (Liu et al., 2023).

    A pixel near a boundary learns to sample from the interior of its own region, which sharpens the mask.
    """

    def __init__(self, in_channels: int, edge_channels: int, hidden_channels: int) -> None:
        super().__init__()
        self.detail = nn.Conv2d(in_channels, 4 * hidden_channels, 1)  # a sub-pixel convolution
        self.body = build_conv_bn_relu(hidden_channels + edge_channels, hidden_channels, 3)
        self.shift = nn.Conv2d(hidden_channels, 2, 3, padding=1)  # predicts the sampling offsets
        for parameter in self.shift.parameters():
            nn.init.zeros_(parameter)

    def forward(self, logits: Tensor, features: Tensor, edge_features: Tensor | None) -> Tensor:
        """`logits` and `features` are at the input resolution, and `edge_features` at the output resolution."""
        hidden = self.body(concat_features(pixel_shuffle(self.detail(features), 2), edge_features))
        offsets = self.shift(hidden).float()  # (B, 2, H, W) x and y in output pixels
        sample_coordinates = []
        for axis, centers in enumerate(compute_coordinates(offsets)):
            first_input_center = centers.flatten()[:2].mean()
            pixel_size = 1 + first_input_center  # of the output, in the coordinates -1..1
            coordinates = centers[0] + pixel_size * offsets[:, axis]
            # Clamping equals padding_mode="border", with which ONNX Runtime takes eight times as long.
            sample_coordinates.append(coordinates.clamp(first_input_center, -first_input_center))
        return F.grid_sample(logits.float(), torch.stack(sample_coordinates, dim=3), align_corners=False)


class SegmentationHead(nn.Module):
    """Predicts class logits at 4 times the token grid.

    With `edge_channels` of None, the last upsampling is bilinear. Otherwise an `OffsetUpsampler` performs it.
    """

    def __init__(
        self, width: int, depth_channels: int, edge_channels: int | None, class_count: int, drop_path_rate: float
    ) -> None:
        super().__init__()
        self.branch = UpsamplingNeck(width, depth_channels, block_count=1, drop_path_rate=drop_path_rate)
        self.classes = nn.Conv2d(self.branch.out_channels, class_count, 1)
        self.sharpener = None  # the learned upsampler
        if edge_channels is not None:
            self.sharpener = OffsetUpsampler(self.branch.out_channels, edge_channels, hidden_channels=width // 12)

    def forward(self, fused_features: Tensor, depth_features: DepthFeatures) -> Tensor:
        features = self.branch(fused_features, depth_features.middle)
        logits = self.classes(features)
        if self.sharpener is None:
            return upsample_bilinear(logits)
        return self.sharpener(logits, features, depth_features.edges)


class DetectionHead(nn.Module):
    """An anchor-free head that predicts class logits and log ltrb distances for each cell at 2 times the token grid."""

    def __init__(self, width: int, depth_channels: int, class_count: int, drop_path_rate: float) -> None:
        super().__init__()
        self.branch = UpsamplingNeck(width, depth_channels, block_count=2, drop_path_rate=drop_path_rate)
        channels = self.branch.out_channels
        self.classes = nn.Conv2d(channels, class_count, 1)
        # The box regressor.
        self.sides = nn.Sequential(InvertedResidual(channels, 3, drop_path_rate), nn.Conv2d(channels, 4, 1))
        assert self.classes.bias is not None
        nn.init.constant_(self.classes.bias, _INITIAL_CLASS_LOGIT)

    def forward(self, fused_features: Tensor, depth_features: DepthFeatures) -> tuple[DetectionOutputs, Tensor]:
        """Return the outputs, and the features from which they are computed."""
        features = self.branch(fused_features, depth_features.middle)
        return DetectionOutputs(self.classes(features), self.sides(features)), features
