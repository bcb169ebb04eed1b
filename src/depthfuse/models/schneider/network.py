"""Schneider et al.'s network: a color stream and a depth stream, their fusion, and an FCN or SSD head."""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from depthfuse.config.depth_input import AuxiliaryModality
from depthfuse.errors import DepthfuseError
from depthfuse.models.schneider.config import SchneiderArchitecture
from depthfuse.models.schneider.encodings import AuxiliaryEncoding, DisparityEncoding
from depthfuse.models.schneider.fcn import FcnDecoder
from depthfuse.models.schneider.ssd import SsdHead, decode_detections
from depthfuse.nn.backbones.feature_extractor import LAST_STRIDE, FeatureExtractor, FusionPoint, resize_bilinear
from depthfuse.nn.backbones.pretrained import PretrainedWeights
from depthfuse.nn.layers import concat_features
from depthfuse.nn.network import BoxCandidates, DetectionOutputs, Network, NetworkOutputs
from depthfuse.nn.normalization import Normalize
from depthfuse.options.choices import Task

# The standard deviation of a Network-in-Network's input, which is about that of disparity in pixels. The first filters
# are initialized smaller by this factor, so that the updates soon outweigh the random initialization.
NIN_INPUT_STD = 8.0

FeatureMaps = dict[int, Tensor]  # (B, C, H / stride, W / stride) by stride


class Stream(nn.Module):
    """The layers that process one input. With early fusion, the second stream has only its `encoding`."""

    def __init__(self, encoding: Normalize, stages: FeatureExtractor | None) -> None:
        super().__init__()
        self.encoding = encoding
        self.stages = stages  # the CNN
        self.decoder: FcnDecoder | None = None

    @property
    def channels(self) -> dict[int, int]:
        """The channel count of each feature map, by stride."""
        return {} if self.stages is None else self.stages.channels


class MidFusion(nn.Module):
    """Concatenates both streams' features, and projects them to the color stream's channels with a 1x1 convolution.

    The convolution is a residual that is initialized to zero. Both initialization and weight decay therefore favor
    the unchanged color features, which the pretrained later layers expect.
    """

    def __init__(self, color_channels: int, depth_channels: int) -> None:
        super().__init__()
        self.change = nn.Conv2d(color_channels + depth_channels, color_channels, 1)  # the residual
        nn.init.zeros_(self.change.weight)
        nn.init.zeros_(cast(Tensor, self.change.bias))

    def forward(self, color_features: Tensor, depth_features: Tensor) -> Tensor:
        depth_features = resize_bilinear(depth_features, (color_features.shape[2], color_features.shape[3]))
        return color_features + self.change(concat_features(color_features, depth_features))


class LateFusion(nn.Module):
    """A 1x1 classifier on both streams' class logits, which is initialized to compute their sum."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.classes = nn.Conv2d(2 * class_count, class_count, 1)
        self.classes.weight.data = torch.eye(class_count).repeat(1, 2)[..., None, None]
        nn.init.zeros_(cast(Tensor, self.classes.bias))

    def forward(self, color_logits: Tensor, depth_logits: Tensor) -> Tensor:
        return self.classes(concat_features(color_logits, depth_logits))


class SchneiderNetwork(Network):
    """The network of a `SchneiderArchitecture`. `backbones` holds the streams' pretrained weights, by part."""

    parts: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "colour": ("colour",),
        "depth": ("depth",),
        "fusion": ("fusion",),
        "segmentation": ("colour.decoder", "depth.decoder"),
        "detection": ("detection",),
    }

    def __init__(
        self,
        architecture: SchneiderArchitecture,
        backbones: Mapping[str, PretrainedWeights] | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self._fusion_point: FusionPoint | None = None
        self.colour = _build_color_stream(_get_backbone(architecture, backbones, "colour"))
        self.depth = _build_depth_stream(_get_backbone(architecture, backbones, "depth"), architecture)
        self.fusion = self._build_fusion()

        # The heads take the features of the first stream, which include those of the second unless fusion is late.
        streams = list(self.streams.values())
        if architecture.mask_classes:
            decoded_streams = streams if architecture.fusion == "late" else streams[:1]
            for stream in decoded_streams:
                stream.decoder = FcnDecoder(stream.channels, len(architecture.mask_classes), dropout)
        self.detection: SsdHead | None = None
        if architecture.box_classes:
            self.detection = SsdHead(streams[0].channels, len(architecture.box_classes), architecture.anchor_size)

    @property
    def streams(self) -> dict[str, Stream]:
        """The streams that the network has, by part, with the color stream first."""
        streams = {"colour": self.colour, "depth": self.depth}
        return {part: stream for part, stream in streams.items() if stream is not None}

    def forward(self, rgb: Tensor, second_input: Tensor) -> NetworkOutputs:
        """Return the outputs of the heads. The arguments are those of `Network.infer`."""
        features = self._extract_features(rgb, second_input)
        mask_logits = [
            stream.decoder(features[part]) for part, stream in self.streams.items() if stream.decoder is not None
        ]
        outputs = NetworkOutputs()
        if isinstance(self.fusion, LateFusion):
            outputs["segment"] = self.fusion(*mask_logits)
        elif mask_logits:
            outputs["segment"] = mask_logits[0]
        if self.detection is not None:
            outputs["detect"] = self.detection(features.get("colour") or features["depth"])
        return outputs

    def infer(self, rgb: Tensor, second_input: Tensor, proposals: Tensor | None = None) -> NetworkOutputs:
        return self(rgb, second_input)

    def decode_boxes(self, outputs: DetectionOutputs) -> BoxCandidates:
        return decode_detections(outputs)

    def get_classifiers(self) -> dict[Task, list[nn.Module]]:
        mask_classifiers: list[nn.Module] = []
        for stream in self.streams.values():
            if stream.decoder is not None:
                mask_classifiers += [stream.decoder.classes, stream.decoder.doubled_classes]
        if isinstance(self.fusion, LateFusion):
            mask_classifiers.append(self.fusion.classes)
        return {"segment": mask_classifiers, "detect": [] if self.detection is None else [self.detection.classes]}

    def _extract_features(self, rgb: Tensor, second_input: Tensor) -> dict[str, FeatureMaps]:
        """Return the feature maps of each stream that has a CNN, by part."""
        features: dict[str, FeatureMaps] = {}
        if self.depth is not None:
            second_input = self.depth.encoding(second_input)
            if self.depth.stages is not None:
                features["depth"] = self.depth.stages(second_input)
        if self.colour is not None and self.colour.stages is not None:
            images = self.colour.encoding(rgb.float())
            if self.architecture.fusion == "early":
                images = concat_features(images, second_input)
            fuse = None
            if isinstance(self.fusion, MidFusion):
                fuse = partial(self.fusion, depth_features=features["depth"][max(features["depth"])])
            features["colour"] = self.colour.stages(images, self._fusion_point, fuse)
        return features

    def _build_fusion(self) -> MidFusion | LateFusion | None:
        """Return the fusion layer, if there is one. Early fusion instead widens the color stream's first layer."""
        level = self.architecture.fusion
        if level is None:
            return None
        if level == "late":
            return LateFusion(len(self.architecture.mask_classes))
        assert self.colour is not None
        assert self.colour.stages is not None
        assert self.depth is not None
        color_stages = self.colour.stages
        backbone_name = cast(str, self.architecture.color_network)
        if level == "early":
            rgb_filters = _get_rgb_filters(color_stages, backbone_name)
            filter_count, _, *kernel_size = rgb_filters.shape
            zero_filters = rgb_filters.new_zeros(filter_count, self.depth.encoding.output_channels, *kernel_size)
            color_stages.set_input_filters(torch.cat([rgb_filters, zero_filters], dim=1))
            return None
        self._fusion_point = _require_fusion_point(color_stages, level, backbone_name)
        return MidFusion(color_stages.channels[level], self.depth.channels[max(self.depth.channels)])


def _get_backbone(
    architecture: SchneiderArchitecture, backbones: Mapping[str, PretrainedWeights] | None, part: str
) -> PretrainedWeights | None:
    """Return the backbone of the stream `part`, or None if it has none. Without `backbones`, it has no weights."""
    name = architecture.get_backbone_name(part)
    if name is None:
        return None
    return PretrainedWeights(name, architecture=name) if backbones is None else backbones[part]


def _build_color_stream(backbone: PretrainedWeights | None) -> Stream | None:
    """Return the RGB stream, with the input normalization of `backbone`, or None without a backbone."""
    if backbone is None:
        return None
    encoding = Normalize(3)
    encoding.set_rgb_statistics(backbone.mean, backbone.std)
    return Stream(encoding, backbone.build_feature_extractor(LAST_STRIDE))


def _build_depth_stream(backbone: PretrainedWeights | None, architecture: SchneiderArchitecture) -> Stream | None:
    """Return the stream of depth or of the auxiliary modality. With mid-level fusion, it ends at the fusion stride."""
    encoding: Normalize = DisparityEncoding()
    if isinstance(architecture.depth_input, AuxiliaryModality):
        encoding = AuxiliaryEncoding(architecture.depth_input.channel_count)
    if backbone is None:
        return Stream(encoding, stages=None) if architecture.fusion == "early" else None
    last_stride = architecture.fusion if isinstance(architecture.fusion, int) else LAST_STRIDE
    stages = backbone.build_feature_extractor(last_stride)
    stages.set_input_filters(_create_input_filters(stages, backbone, encoding.output_channels))
    return Stream(encoding, stages)


def _create_input_filters(stages: FeatureExtractor, backbone: PretrainedWeights, channel_count: int) -> Tensor:
    """Return the first layer's filters for an input of `channel_count` channels.

    A Network-in-Network gets random filters. Any other backbone responds as it would to the mean of the channels as
    a grayscale image. timm's adapt_input_conv would instead repeat the R, G and B filters over the channels.
    """
    rgb_filters = _get_rgb_filters(stages, backbone.architecture)
    if backbone.is_nin:
        filter_count, _, *kernel_size = rgb_filters.shape
        return nn.init.kaiming_normal_(rgb_filters.new_empty(filter_count, channel_count, *kernel_size)) / NIN_INPUT_STD
    return rgb_filters.sum(1, keepdim=True).repeat(1, channel_count, 1, 1) / channel_count


def _get_rgb_filters(stages: FeatureExtractor, backbone_name: str) -> Tensor:
    """Return the (filters, 3, h, w) weight of the first convolution. Raise DepthfuseError if it does not take RGB."""
    in_channels = stages.first_conv.in_channels
    if in_channels != 3:
        raise DepthfuseError(
            f"The first convolution of {backbone_name} has {in_channels} input channels, not 3, so it cannot be "
            "adapted to another input."
        )
    return stages.first_conv.weight.data


def _require_fusion_point(stages: FeatureExtractor, stride: int, backbone_name: str) -> FusionPoint:
    """Return the fusion point at `stride`, or raise DepthfuseError with the values of `fusion` that are possible."""
    if fusion_point := stages.find_fusion_point(stride):
        return fusion_point
    levels = [str(candidate) for candidate in stages.channels if stages.find_fusion_point(candidate)]
    raise DepthfuseError(
        f"{backbone_name} has no fusion point at stride {stride}. Set fusion to one of: {', '.join([*levels, 'late'])}."
    )
