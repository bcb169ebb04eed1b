"""The region proposal network (RPN) of Ren et al., 2015."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import nms

from depthfuse.models.cao.backbones import CnnBackbone, build_backbone
from depthfuse.nn.backbones.pretrained import PretrainedWeights
from depthfuse.nn.box_coder import decode_boxes, generate_anchors
from depthfuse.nn.initialization import init_kaiming, init_normal

_NMS_IOU = 0.7
_CANDIDATES_PER_PROPOSAL = 6  # before non-maximum suppression
_MIN_BOX_SIDE = 1e-3  # normalized
# Widths and heights, as multiples of the smallest anchor size.
_ANCHOR_SHAPES = [
    (scale * math.sqrt(aspect_ratio), scale / math.sqrt(aspect_ratio))
    for scale in (1, 2, 4)
    for aspect_ratio in (0.5, 1, 2)
]


class RpnOutput(NamedTuple):
    """An RPN's predictions for all anchors."""

    logits: Tensor  # (B, anchors) objectness
    offsets: Tensor  # (B, anchors, 4)
    anchors: Tensor  # (anchors, 4) normalized cxcywh


class RpnHead(nn.Module):
    """Predicts objectness and box offsets from the concatenated conv5 feature maps of `backbones`."""

    def __init__(self, backbones: list[CnnBackbone], min_anchor_size: float) -> None:
        super().__init__()
        self._anchor_sizes = [(min_anchor_size * width, min_anchor_size * height) for width, height in _ANCHOR_SHAPES]
        in_channels = sum(backbone.conv5_channels for backbone in backbones)
        hidden_channels = backbones[0].conv5_channels
        self.hidden = init_kaiming(nn.Conv2d(in_channels, hidden_channels, 3, padding=1))
        self.objectness = init_normal(nn.Conv2d(hidden_channels, len(_ANCHOR_SHAPES), 1), std=1e-3)
        self.offsets = init_normal(nn.Conv2d(hidden_channels, 4 * len(_ANCHOR_SHAPES), 1), std=1e-3)

    def forward(self, conv5_maps: list[Tensor], height: int, width: int) -> RpnOutput:
        """Return the predictions for input images of `height` x `width` pixels."""
        first_map, *other_maps = conv5_maps
        resized_maps = [F.interpolate(other_map, first_map.shape[2:]) for other_map in other_maps]
        x = self.hidden(torch.cat([first_map, *resized_maps], dim=1)).relu()
        logits = self.objectness(x).float().permute(0, 2, 3, 1)
        offsets = self.offsets(x).float().permute(0, 2, 3, 1)
        anchors = generate_anchors(x, self._anchor_sizes, height, width)
        return RpnOutput(logits.flatten(1), offsets.reshape(x.shape[0], -1, 4), anchors)


class ProposalNetwork(nn.Module):
    """An RPN with its own RGB backbone. Its state keys are those of an RGB-only Faster R-CNN."""

    def __init__(self, backbone_name: str, fc_width: int, min_anchor_size: float) -> None:
        super().__init__()
        self.colour = build_backbone(PretrainedWeights(backbone_name, backbone_name), "pool5", "rois", fc_width)
        self.rpn = RpnHead([self.colour], min_anchor_size)

    def forward(self, rgb: Tensor) -> RpnOutput:
        """Return the predictions for (B, 3, H, W) `rgb` in 0..255."""
        return self.rpn([self.colour(rgb)], rgb.shape[2], rgb.shape[3])


def select_proposals(rpn_output: RpnOutput, image_index: int, count: int) -> Tensor:
    """Return one image's (count, 4) normalized xyxy proposals, by descending objectness.

    If fewer survive non-maximum suppression, the best one is repeated, so that the shape is static for ONNX.
    """
    candidate_count = _CANDIDATES_PER_PROPOSAL * count
    padded_logits = F.pad(rpn_output.logits[image_index].detach(), (0, candidate_count), value=-1e4)
    scores, anchor_indices = padded_logits.topk(candidate_count)
    anchor_indices = torch.where(anchor_indices < rpn_output.anchors.shape[0], anchor_indices, anchor_indices[:1])
    offsets = rpn_output.offsets[image_index].detach()[anchor_indices]
    boxes = decode_boxes(offsets, rpn_output.anchors[anchor_indices]).clamp(0, 1)
    boxes = torch.cat([boxes[:, :2], torch.maximum(boxes[:, 2:], boxes[:, :2] + _MIN_BOX_SIDE)], dim=1)
    keep_indices = F.pad(nms(boxes, scores, _NMS_IOU), (0, count))
    return boxes[keep_indices.index_select(0, torch.arange(count, device=keep_indices.device))]
