"""The network of RGB-D Fast R-CNN (section IV-C) and of Faster R-CNN (section VI-A2)."""

from collections.abc import Collection, Mapping
from typing import ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_convert, roi_pool

from depthfuse.models.cao.architecture import FastRcnnArchitecture
from depthfuse.models.cao.backbones import AlexNetVggBackbone
from depthfuse.models.cao.fast_rcnn.rpn import ProposalNetwork, RpnHead, RpnOutput, select_proposals
from depthfuse.models.cao.two_stream import StreamWeights, TwoStreamNetwork
from depthfuse.nn import box_coder
from depthfuse.nn.initialization import init_normal
from depthfuse.nn.network import BoxCandidates, DetectionOutputs, NetworkOutputs
from depthfuse.options.choices import Task


class RoiHead(nn.Module):
    """Classifies regions, and regresses one box for each class."""

    def __init__(self, in_features: int, class_count: int) -> None:
        super().__init__()
        self.classes = init_normal(nn.Linear(in_features, 1 + class_count), std=1e-2)
        # The class-specific box regressor.
        self.offsets_of_classes = init_normal(nn.Linear(in_features, 4 * class_count), std=1e-3)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return (R, 1 + classes) logits, background first, and (R, classes, 4) offsets."""
        return self.classes(features).float(), self.offsets_of_classes(features).float().unflatten(1, (-1, 4))


class FastRcnnNetwork(TwoStreamNetwork[FastRcnnArchitecture]):
    """RoI pooling on both streams, whose features are concatenated at the architecture's `layer`.

    Fast R-CNN has a frozen `proposer` with its own backbone. Faster R-CNN has an `rpn` on the streams instead.
    """

    parts: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **TwoStreamNetwork.parts,
        "fusion": ("fusion",),
        "detection": ("detection",),
        "proposals": ("rpn",),
    }

    def __init__(
        self, architecture: FastRcnnArchitecture, weights: StreamWeights | None = None, dropout: float = 0.0
    ) -> None:
        super().__init__(architecture, weights, dropout, "rois", "fc7")
        backbones = list(self.streams.values())
        later_layers = [backbone.pop_layers_after(architecture.layer) for backbone in backbones]
        self.fusion = later_layers[0]  # the first stream's remaining layers take the concatenated features
        feature_count = sum(backbone.get_region_feature_count(architecture.layer) for backbone in backbones)
        if self.fusion:
            _pad_in_features(cast(nn.Linear, next(iter(self.fusion.values()))), feature_count)
            feature_count = backbones[0].fc_width
        self.detection = RoiHead(feature_count, len(architecture.box_classes))
        self.proposer: ProposalNetwork | None = None
        self.rpn: RpnHead | None = None
        if architecture.proposal_network:
            self.proposer = ProposalNetwork(architecture.proposal_network, architecture.width, architecture.anchor_size)
        else:
            self.rpn = RpnHead(backbones, architecture.anchor_size)

    def forward(self, conv5_maps: list[Tensor], regions: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the `RoiHead` outputs for all regions. `regions` has each image's (N, 4) normalized xyxy boxes."""
        rois = torch.cat([F.pad(boxes, (1, 0), value=image_index) for image_index, boxes in enumerate(regions)])
        features = [
            backbone.connected(_pool_regions(conv5, rois, backbone.pool_size))
            for backbone, conv5 in zip(self.streams.values(), conv5_maps, strict=True)
        ]
        return self.detection(self.fusion(torch.cat(features, dim=1)))

    def run_rpn(self, rgb: Tensor, conv5_maps: list[Tensor]) -> RpnOutput:
        """Return the output of the RPN on `conv5_maps`, or of the frozen proposal network on `rgb`."""
        if self.rpn is not None:
            return self.rpn(conv5_maps, rgb.shape[2], rgb.shape[3])
        assert self.proposer is not None
        return self.proposer(rgb)

    def infer(self, rgb: Tensor, second_input: Tensor, proposals: Tensor | None = None) -> NetworkOutputs:
        conv5_maps = self.compute_conv5(rgb, second_input)
        regions = select_proposals(self.run_rpn(rgb, conv5_maps), 0, self.architecture.proposals)
        logits, offsets = self(conv5_maps, [regions])
        # The offsets are (1, regions, classes, 4), and the regions are their anchors.
        return {"detect": DetectionOutputs(logits[None], offsets[None], box_convert(regions, "xyxy", "cxcywh"))}

    def decode_boxes(self, outputs: DetectionOutputs) -> BoxCandidates:
        assert outputs.anchors is not None
        scores = outputs.class_logits[0].softmax(1)[:, 1:].T  # (classes, regions)
        boxes_xyxy = box_coder.decode_boxes(outputs.box_regression[0].transpose(0, 1), outputs.anchors)
        return BoxCandidates(scores, boxes_xyxy)

    def get_classifiers(self) -> dict[Task, list[nn.Module]]:
        return {"detect": [self.detection.classes, self.detection.offsets_of_classes]}

    def get_output_layers(self) -> list[nn.Module]:
        layers = super().get_output_layers()
        if self.rpn is not None:
            layers += [self.rpn.objectness, self.rpn.offsets]
        return layers

    def get_pretrained_modules(self, parts: Collection[str]) -> list[nn.Module]:
        modules = super().get_pretrained_modules(parts)
        first_backbone = next(iter(self.streams.values()))
        if modules and isinstance(first_backbone, AlexNetVggBackbone):
            modules.append(self.fusion)
        return modules


def _pad_in_features(layer: nn.Linear, in_features: int) -> None:
    """Extend `layer` to `in_features` inputs with zero weights, so that its output is initially unchanged."""
    layer.weight = nn.Parameter(F.pad(layer.weight.data, (0, in_features - layer.in_features)))
    layer.in_features = in_features


def _pool_regions(conv5: Tensor, rois: Tensor, pool_size: int) -> Tensor:
    """Return (R, C * pool_size**2) max-pooled features. A row of `rois` is an image index and a normalized xyxy box."""
    image_indices, x1, y1, x2, y2 = rois.unbind(1)
    rows, columns = conv5.shape[2:]
    # `roi_pool` includes the cell at (x2, y2).
    cell_rois = torch.stack([image_indices, x1 * columns, y1 * rows, x2 * columns - 1, y2 * rows - 1], dim=1)
    cell_rois = cell_rois.clamp(min=0)
    return roi_pool(conv5.float().contiguous(), cell_rois, pool_size).flatten(1)
