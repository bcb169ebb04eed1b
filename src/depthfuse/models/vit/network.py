"""The default network: a ViT backbone, a depth head, a depth encoder, mid-level fusion, and the task heads."""

import math
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from depthfuse.config.depth_input import NoDepth
from depthfuse.models.vit.backbone import VitBackbone
from depthfuse.models.vit.box_decoding import decode_detections
from depthfuse.models.vit.color_restorer import ColorRestorer
from depthfuse.models.vit.config import UPSAMPLE_FACTOR, VitArchitecture
from depthfuse.models.vit.depth_encoder import DepthEncoder, DepthFeatures
from depthfuse.models.vit.heads import DepthHead, DetectionHead, SegmentationHead
from depthfuse.models.vit.instance_head import InstanceHead
from depthfuse.models.vit.layers import InvertedResidual, build_conv_bn_relu, build_projection
from depthfuse.models.vit.lora import get_adapter_state, merge_adapters
from depthfuse.models.vit.onnx_blocks import convert_to_onnx_blocks
from depthfuse.nn.domain import DomainRecorder
from depthfuse.nn.layers import concat_features
from depthfuse.nn.network import (
    BoxCandidates,
    DetectionOutputs,
    InstanceOutputs,
    Network,
    NetworkOutputs,
    SelectedBoxes,
)
from depthfuse.options.choices import Task

# For the last two levels. The last one varies most between rooms, which hides the difference from other scenes.
_LEVEL_WEIGHTS = (1.0, 0.3)
_INSTANCE_CANDIDATE_COUNT = 1500  # each object has up to 30 cells with a high score


class VitNetwork(Network):
    """The network of the ViT recipes. A submodule that the architecture's tasks do not require is None."""

    parts: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "colour": ("restorer", "backbone", "tokens"),
        "estimator": ("backbone", "depth_head"),  # the head depends on the adapters that it was trained with
        "depth": ("depth_branch",),
        "fusion": ("fusion",),
        "segmentation": ("segmentation",),
        "detection": ("detection", "instances"),
    }
    has_static_shapes = True

    def __init__(self, backbone: VitBackbone, architecture: VitArchitecture, drop_path_rate: float = 0.0) -> None:
        super().__init__()
        self.backbone = backbone
        backbone.add_adapters(architecture.adapted_blocks, architecture.adapter_rank)
        self.log_median_depth_m = math.log(architecture.median_depth_m)
        self.depth_head: DepthHead | None = None
        self.depth_branch: DepthEncoder | None = None
        self.tokens: nn.Module | None = None  # projects the token map to the fusion's width
        self.fusion: nn.Module | None = None
        self.segmentation: SegmentationHead | None = None
        self.detection: DetectionHead | None = None
        self.instances: InstanceHead | None = None
        if architecture.restorer:
            self.restorer = ColorRestorer().requires_grad_(False).eval()

        token_channels = len(backbone.out_indices) * backbone.channels
        if architecture.depth_head != "none":
            self.depth_head = DepthHead(token_channels, architecture.width, drop_path_rate)
        if architecture.depth_head == "trained":
            self.domain = DomainRecorder(min(len(backbone.out_indices), len(_LEVEL_WEIGHTS)) * backbone.channels)
        if architecture.mask_classes or architecture.box_classes:
            self._add_fusion_and_heads(architecture, token_channels, drop_path_rate)

    def _add_fusion_and_heads(self, architecture: VitArchitecture, token_channels: int, drop_path_rate: float) -> None:
        """Build the depth encoder, the fusion layers and the heads for masks and boxes that `architecture` has."""
        width = architecture.width
        edge_channels = middle_channels = coarse_channels = 0
        if not isinstance(architecture.depth_input, NoDepth):
            self.depth_branch = DepthEncoder(width, has_edge_output=architecture.sharpen or architecture.instances)
            edge_channels, middle_channels, coarse_channels = self.depth_branch.channels
        self.tokens = build_projection(token_channels, width)
        self.fusion = nn.Sequential(
            build_conv_bn_relu(width + coarse_channels, width), InvertedResidual(width, 7, drop_path_rate)
        )
        if architecture.mask_classes:
            self.segmentation = SegmentationHead(
                width,
                depth_channels=middle_channels,
                edge_channels=edge_channels if architecture.sharpen else None,
                class_count=len(architecture.mask_classes),
                drop_path_rate=drop_path_rate,
            )
        if architecture.box_classes:
            self.detection = DetectionHead(width, middle_channels, len(architecture.box_classes), drop_path_rate)
            if architecture.instances:
                in_channels = self.detection.branch.out_channels
                self.instances = InstanceHead(in_channels, edge_channels, width // 8, drop_path_rate)

    def forward(
        self, features: Tensor, depth_m: Tensor, frozen_block_count: int, is_degraded: Tensor | None = None
    ) -> NetworkOutputs:
        """Run all layers after the backbone's frozen blocks.

        Args:
            features: The result of `backbone.forward_frozen`.
            depth_m: (B, 1, 4 * rows, 4 * columns) depth in meters, 0 where invalid.
            frozen_block_count: The number of blocks that produced `features`.
            is_degraded: (B,) in training: the images with a simulated color failure, which do not define the domain.
        """
        rows = depth_m.shape[2] // UPSAMPLE_FACTOR
        columns = depth_m.shape[3] // UPSAMPLE_FACTOR
        token_map = self._build_token_map(self.backbone.forward_trainable(features, frozen_block_count), rows, columns)
        outputs = NetworkOutputs()
        log_estimated = None
        if self.depth_head is not None:
            log_estimated = self.depth_head(token_map)
            outputs["depth"] = log_estimated + self.log_median_depth_m
        if self.domain is not None:
            outputs["embedding"] = self.domain(self._pool_tokens(token_map), is_degraded)
        if self.tokens is None or self.fusion is None:
            return outputs

        depth_features = self._compute_depth_features(depth_m, log_estimated)
        fused_features = self.fusion(concat_features(self.tokens(token_map), depth_features.coarse))
        if self.segmentation is not None:
            outputs["segment"] = self.segmentation(fused_features, depth_features)
        if self.detection is not None:
            outputs["detect"], object_features = self.detection(fused_features, depth_features)
            if self.instances is not None:
                outputs["instance"] = self.instances(object_features, depth_features)
        return outputs

    def infer(self, rgb: Tensor, second_input: Tensor, proposals: Tensor | None = None) -> NetworkOutputs:
        block_count = self.backbone.block_count
        return self(self.backbone.forward_frozen(rgb, block_count), second_input, block_count)

    def decode_boxes(self, outputs: DetectionOutputs) -> BoxCandidates:
        candidates = decode_detections(outputs)
        return candidates if self.instances is None else candidates._replace(max_count=_INSTANCE_CANDIDATE_COUNT)

    def decode_instances(self, outputs: InstanceOutputs, boxes: SelectedBoxes) -> Tensor:
        assert self.instances is not None
        frame_outputs = InstanceOutputs(outputs.foreground_logits[0], outputs.descriptors[0])
        return self.instances.compute_mask_logits(frame_outputs, boxes.boxes_xyxy, boxes.candidate_indices)

    def get_classifiers(self) -> dict[Task, list[nn.Module]]:
        classifiers: dict[Task, list[nn.Module]] = {}
        if self.segmentation is not None:
            classifiers["segment"] = [self.segmentation.classes]
        if self.detection is not None:
            classifiers["detect"] = [self.detection.classes]
        return classifiers

    def get_saved_state(self) -> dict[str, Tensor]:
        """Return all tensors except the backbone's pretrained weights, which are loaded by the backbone's name."""
        pretrained_keys = self.get_state_keys([self.backbone]) - get_adapter_state(self).keys()
        return {key: value for key, value in self.state_dict().items() if key not in pretrained_keys}

    def prepare_for_inference(self) -> None:
        merge_adapters(self.backbone)

    def prepare_for_export(self) -> None:
        convert_to_onnx_blocks(self.backbone)

    def _build_token_map(self, features: Tensor, rows: int, columns: int) -> Tensor:
        """Convert backbone features to (B, levels * channels, rows, columns), normalizing each level separately.

        The class token is dropped, because heads that receive it overfit to the training scenes.
        """
        tokens = F.layer_norm(features[:, :, 1:].transpose(1, 2).float(), (self.backbone.channels,))
        return tokens.reshape(features.shape[0], rows, columns, -1).permute(0, 3, 1, 2)

    def _pool_tokens(self, token_map: Tensor) -> Tensor:
        """Return the mean tokens of the last levels, multiplied by `_LEVEL_WEIGHTS` and concatenated."""
        levels = token_map.mean((2, 3)).split(self.backbone.channels, dim=1)[-len(_LEVEL_WEIGHTS) :]
        return torch.cat([weight * level for weight, level in zip(_LEVEL_WEIGHTS, levels, strict=False)], dim=1)

    def _compute_depth_features(self, depth_m: Tensor, log_estimated: Tensor | None) -> DepthFeatures:
        """Run the depth encoder, if there is one. `log_estimated` is the depth head's output, if there is one."""
        if self.depth_branch is None:
            return DepthFeatures()
        log_measured = depth_m.clamp(min=1e-6).log() - self.log_median_depth_m
        if log_estimated is None:  # `depth_m` is then an external estimate
            log_estimated = torch.zeros_like(log_measured)
        # Detached, so that only the depth loss trains the estimate.
        return self.depth_branch(log_measured, log_estimated.detach(), (depth_m > 0).float())
