"""The head of Liu et al.'s single shot multibox detector (SSD), for any backbone."""

import math
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from depthfuse.nn.box_coder import decode_boxes, generate_anchors
from depthfuse.nn.initialization import init_normal
from depthfuse.nn.network import BoxCandidates, DetectionOutputs

_BACKBONE_STRIDES = (8, 16, 32)
_EXTRA_CHANNELS = (512, 256, 256)  # of three additional feature maps, each with half the resolution of the previous
# For each feature map, the aspect ratios that are used together with their reciprocals, beside two square anchors.
_ASPECT_RATIOS = ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,))
_BACKGROUND_ODDS = 10  # of the background against all other classes, at initialization


class SsdHead(nn.Module):
    """Predicts class logits and box offsets for the anchors of six feature maps."""

    def __init__(self, channels: Mapping[int, int], class_count: int, min_anchor_size: float) -> None:
        super().__init__()
        self._anchor_sizes = [
            _compute_anchor_sizes(min_anchor_size * 2**level, aspect_ratios)
            for level, aspect_ratios in enumerate(_ASPECT_RATIOS)
        ]
        self._logit_count = 1 + class_count  # the background comes first
        map_channels = [channels[stride] for stride in _BACKBONE_STRIDES]
        self.extras = nn.ModuleList()  # the blocks that compute the additional feature maps
        for out_channels in _EXTRA_CHANNELS:
            self.extras.append(_build_extra_block(map_channels[-1], out_channels))
            map_channels.append(out_channels)
        self.classes = self._build_predictors(map_channels, self._logit_count)
        self.offsets = self._build_predictors(map_channels, 4)
        for predictor in (*self.classes, *self.offsets):
            init_normal(cast(nn.Conv2d, predictor), std=1e-3)
        for classifier in self.classes:
            cast(Tensor, classifier.bias).data[:: self._logit_count] = math.log(_BACKGROUND_ODDS * class_count)

    def forward(self, features: Mapping[int, Tensor]) -> DetectionOutputs:
        """Return the predictions and the anchors for the backbone's `features`, which are keyed by stride."""
        feature_maps = [features[stride] for stride in _BACKBONE_STRIDES]
        height = feature_maps[0].shape[2] * _BACKBONE_STRIDES[0]
        width = feature_maps[0].shape[3] * _BACKBONE_STRIDES[0]
        # On a CPU with native bfloat16, a strided convolution of a feature map of width 1 can get wrong gradients.
        with torch.autocast(feature_maps[0].device.type, enabled=False):
            for block in self.extras:
                feature_maps.append(block(feature_maps[-1].float()))
        anchors = [
            generate_anchors(feature_map, sizes, height, width)
            for feature_map, sizes in zip(feature_maps, self._anchor_sizes, strict=True)
        ]
        return DetectionOutputs(
            class_logits=_predict_per_anchor(self.classes, feature_maps, self._logit_count),
            box_regression=_predict_per_anchor(self.offsets, feature_maps, 4),
            anchors=torch.cat(anchors),
        )

    def _build_predictors(self, map_channels: Sequence[int], values_per_anchor: int) -> nn.ModuleList:
        """Return one 3x3 convolution for each feature map."""
        return nn.ModuleList(
            nn.Conv2d(in_channels, len(sizes) * values_per_anchor, 3, padding=1)
            for in_channels, sizes in zip(map_channels, self._anchor_sizes, strict=True)
        )


def decode_detections(outputs: DetectionOutputs) -> BoxCandidates:
    """Return the first image's scored boxes from the outputs of an `SsdHead`."""
    assert outputs.anchors is not None
    scores = outputs.class_logits[0].softmax(1)[:, 1:].T  # (classes, anchors), without the background
    boxes_xyxy = decode_boxes(outputs.box_regression[0], outputs.anchors)
    return BoxCandidates(scores, boxes_xyxy)


def _compute_anchor_sizes(side: float, aspect_ratios: Sequence[float]) -> list[tuple[float, float]]:
    """Return the widths and heights of one feature map's anchors.

    They are in pixels, because the paper's normalized sizes would stretch the anchors of a wide image.
    """
    sizes = [(side, side), (side * math.sqrt(2), side * math.sqrt(2))]
    for aspect_ratio in aspect_ratios:
        for ratio in (aspect_ratio, 1 / aspect_ratio):
            sizes.append((side * math.sqrt(ratio), side / math.sqrt(ratio)))
    return sizes


def _build_extra_block(in_channels: int, out_channels: int) -> nn.Sequential:
    """Return a 1x1 bottleneck and a 3x3 convolution of stride 2."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels // 2, 1),
        nn.ReLU(inplace=True),
        nn.Conv2d(out_channels // 2, out_channels, 3, stride=2, padding=1),
        nn.ReLU(inplace=True),
    )


def _predict_per_anchor(predictors: nn.ModuleList, feature_maps: Sequence[Tensor], values_per_anchor: int) -> Tensor:
    """Return (B, anchors, values_per_anchor) predictions, in the order of the anchors."""
    predictions = []
    for predictor, feature_map in zip(predictors, feature_maps, strict=True):
        prediction = predictor(feature_map).permute(0, 2, 3, 1)
        predictions.append(prediction.reshape(prediction.shape[0], -1, values_per_anchor))
    return torch.cat(predictions, dim=1)
