"""The network of RGB-D R-CNN (section IV-B): each proposal is warped, passed through the streams and classified."""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from depthfuse.io.disk_cache import get_or_compute
from depthfuse.models.cao.architecture import RcnnArchitecture
from depthfuse.models.cao.backbones import CnnBackbone
from depthfuse.models.cao.two_stream import StreamWeights, TwoStreamNetwork
from depthfuse.nn.network import BoxCandidates, DetectionOutputs, NetworkOutputs
from depthfuse.nn.preprocessing import convert_to_rgb_array
from depthfuse.options.choices import Task
from depthfuse.structures import RgbImage

_CONTEXT_FRACTION = 16 / 224  # the margin on each side of a proposal, as a fraction of the crop size
_PIXELS_PER_BATCH = 100 * 112**2
_CANDIDATES_PER_CLASS = 300
_MAX_FEATURE_VALUE = 6e4  # within the range of float16


def warp_regions(image: RgbImage, boxes_xyxy: NDArray, crop_size: int, backbone: CnnBackbone) -> Tensor:
    """Return (N, 3, crop_size, crop_size) uint8 crops of the normalized `boxes_xyxy`, on the device of `backbone`.

    Each crop includes a margin of context. Pixels outside `image` get the mean color that `backbone` subtracts.
    """
    height, width = image.shape[:2]
    top_left = boxes_xyxy[:, :2] * (width, height)
    bottom_right = boxes_xyxy[:, 2:] * (width, height)
    scales = (bottom_right - top_left) / (crop_size * (1 - 2 * _CONTEXT_FRACTION))  # image pixels per crop pixel
    origins = top_left + scales * (0.5 - crop_size * _CONTEXT_FRACTION) - 0.5  # the centers of the first crop pixels
    crops = np.empty((len(boxes_xyxy), crop_size, crop_size, 3), np.uint8)
    mean_color = backbone.encoding.mean.tolist()
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for crop, (scale_x, scale_y), (x, y) in zip(crops, scales, origins, strict=True):
        matrix = np.array([[scale_x, 0, x], [0, scale_y, y]])
        cv2.warpAffine(image, matrix, (crop_size, crop_size), crop, flags, borderValue=mean_color)
    return torch.from_numpy(crops).permute(0, 3, 1, 2).to(backbone.device)


class SvmHead(nn.Module):
    """One linear SVM per class, calibrated to return logits.

    The feature `scale` is separate from the weights, so that they stay within the range of float16.
    """

    scale: Tensor

    def __init__(self, in_features: int, class_count: int) -> None:
        super().__init__()
        self.classes = nn.Linear(in_features, class_count).requires_grad_(False)
        self.register_buffer("scale", torch.ones(1))

    def forward(self, features: Tensor) -> Tensor:
        """Return the (N, classes) logits of (N, in_features) `features`."""
        return self.classes(features.float() * self.scale)


class RcnnNetwork(TwoStreamNetwork[RcnnArchitecture]):
    """SVMs on the streams' concatenated features of each proposal. It processes one image per call."""

    parts: ClassVar[Mapping[str, tuple[str, ...]]] = {**TwoStreamNetwork.parts, "detection": ("detection",)}

    def __init__(
        self, architecture: RcnnArchitecture, weights: StreamWeights | None = None, dropout: float = 0.0
    ) -> None:
        super().__init__(architecture, weights, dropout, "crops", architecture.last_stream_layer)
        feature_count = sum(backbone.get_region_feature_count(architecture.layer) for backbone in self.streams.values())
        self.detection = SvmHead(feature_count, len(architecture.box_classes))

    def forward(self, rgb: Tensor, depth_m: Tensor, boxes_xyxy: Tensor) -> Tensor:
        """Return the (N, features) float16 features of the first image's normalized `boxes_xyxy`.

        Each stream's features are cached separately, so that models that share a stream compute them once.
        """
        uses_autocast = torch.is_autocast_enabled(rgb.device.type)
        settings = f"{self.architecture.layer} {self.architecture.crop} {uses_autocast}"
        stream_features = []
        for part, images in self.prepare_stream_inputs(rgb, depth_m).items():
            backbone = self.streams[part]
            key_prefix = f"{self.get_cache_key(backbone)} {settings}"
            compute_features = partial(self._compute_stream_features, backbone)
            inputs = convert_to_rgb_array(images[0]), boxes_xyxy.cpu().numpy()
            stream_features.append(get_or_compute(self.feature_cache, key_prefix, compute_features, *inputs))
        return torch.from_numpy(np.concatenate(stream_features, axis=1)).to(rgb.device)

    @torch.no_grad()
    def _compute_stream_features(
        self, backbone: CnnBackbone, image: RgbImage, boxes_xyxy: NDArray
    ) -> NDArray[np.float16]:
        """Return the (N, features) outputs of `backbone` for the normalized `boxes_xyxy` of `image`."""
        crop_size = self.architecture.crop
        layer = self.architecture.layer
        features = torch.empty(len(boxes_xyxy), backbone.get_region_feature_count(layer))
        batch_size = max(1, _PIXELS_PER_BATCH // crop_size**2)
        for start in range(0, len(boxes_xyxy), batch_size):
            crops = warp_regions(image, boxes_xyxy[start : start + batch_size], crop_size, backbone)
            features[start : start + batch_size] = backbone.compute_crop_features(crops, layer)
        return features.clamp(-_MAX_FEATURE_VALUE, _MAX_FEATURE_VALUE).half().numpy()

    def infer(self, rgb: Tensor, second_input: Tensor, proposals: Tensor | None = None) -> NetworkOutputs:
        assert proposals is not None
        logits = self.detection(self(rgb, second_input, proposals))
        # There is no background class and no regression, so `box_regression` holds the normalized xyxy proposals.
        return {"detect": DetectionOutputs(logits[None], proposals[None])}

    def decode_boxes(self, outputs: DetectionOutputs) -> BoxCandidates:
        scores = outputs.class_logits[0].T.sigmoid()  # (classes, proposals)
        proposals = outputs.box_regression[0]
        if not len(proposals):
            return BoxCandidates(scores.new_zeros(1, 1), proposals.new_zeros(1, 4))  # a score of 0 is never selected
        # Candidates are selected per class, so that one class cannot displace the others before suppression.
        top_scores, top_indices = scores.topk(min(_CANDIDATES_PER_CLASS, len(proposals)))
        return BoxCandidates(top_scores, proposals[top_indices], max_count=top_scores.numel())

    def get_classifiers(self) -> dict[Task, list[nn.Module]]:
        return {"detect": [self.detection.classes]}
