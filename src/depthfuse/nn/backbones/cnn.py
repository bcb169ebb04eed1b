"""Builds feature extractors from Network-in-Network (NiN), GoogLeNet and timm's architectures."""

import logging
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

import timm
from timm.models import FeatureListNet
from torch import Tensor, nn
from torchvision.models import GoogLeNet

from depthfuse.errors import DepthfuseError
from depthfuse.nn.backbones.feature_extractor import LAST_STRIDE, FeatureExtractor
from depthfuse.nn.initialization import init_kaiming

NIN_WIDTH_FRACTIONS = {"nin": 1 / 3, "nin-full": 1.0}  # of the original network's channel counts


class _FeatureLayer(NamedTuple):
    """The last layer of a stage."""

    name: str
    channel_count: int


_NIN_MODULES = ((96, 11, 4), (256, 5, 1), (384, 3, 1))  # channel count, kernel size, stride
# The layer before each pooling layer, by stride. The last pooling layer is the global average.
_GOOGLENET_LAYERS = {
    2: _FeatureLayer("conv1", 64),
    4: _FeatureLayer("conv3", 192),
    8: _FeatureLayer("inception3b", 480),
    16: _FeatureLayer("inception4e", 832),
    32: _FeatureLayer("inception5b", 1024),
}
_REQUIRED_STRIDES = {8, 16, LAST_STRIDE}
# For timm's other model families, tracing with a dynamic input size can fail or take hours.
_DYNAMIC_SIZE_FAMILIES = ("resnet", "vgg", "convnext", "regnet", "efficientnet", "mobilenetv3")
# What timm's models raise when they do not support feature extraction or an input size.
_UNSUPPORTED_MODEL_ERRORS = (RuntimeError, AssertionError, ValueError, LookupError, AttributeError, TypeError)


def build_feature_extractor(
    name: str, last_stride: int = LAST_STRIDE, state_dict: dict[str, Tensor] | None = None
) -> FeatureExtractor:
    """Return the stages up to `last_stride` of "nin", "nin-full", "googlenet" or a timm architecture.

    The network takes three channels. `state_dict` holds the whole classifier's weights; without it they are random.
    """
    if name in NIN_WIDTH_FRACTIONS:
        return _build_nin(NIN_WIDTH_FRACTIONS[name], last_stride)
    if name == "googlenet":
        return _build_googlenet(last_stride, state_dict)
    try:
        return _build_timm_model(name, last_stride, state_dict)
    except _UNSUPPORTED_MODEL_ERRORS as error:
        raise DepthfuseError(
            f"The backbone {name} is not supported ({error}). Choose a timm model that has feature stages at the "
            "strides 8, 16 and 32, such as timm/resnet18.tv_in1k."
        ) from None


def requires_fixed_grid(name: str) -> bool:
    """Return whether the architecture `name` requires a separate ONNX graph for each input size."""
    if not timm.is_model(name):
        return False
    has_dynamic_padding = name.startswith("tf_")  # ports from TensorFlow compute their padding from the input size
    return has_dynamic_padding or not timm.models.is_model_in_modules(name, _DYNAMIC_SIZE_FAMILIES)


def _build_nin(width_fraction: float, last_stride: int) -> FeatureExtractor:
    """Return Lin et al.'s ImageNet NiN, without its classifier and with `width_fraction` of its channels."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    feature_layers = {}
    in_channels = 3
    feature_stride = 1
    for number, (original_channels, kernel_size, stride) in enumerate(_NIN_MODULES, 1):
        out_channels = round(width_fraction * original_channels)
        layers[f"nin{number}"] = _build_nin_module(in_channels, out_channels, kernel_size, stride)
        feature_stride *= stride
        feature_layers[feature_stride] = _FeatureLayer(f"nin{number}", out_channels)
        layers[f"pool{number}"] = nn.MaxPool2d(3, stride=2, padding=1)
        feature_stride *= 2
        in_channels = out_channels
    feature_layers[LAST_STRIDE] = _FeatureLayer("pool3", in_channels)
    return _truncate_network(nn.Sequential(layers), feature_layers, last_stride)


def _build_nin_module(in_channels: int, out_channels: int, kernel_size: int, stride: int) -> nn.Sequential:
    """Return a convolution and two 1x1 convolutions, each followed by a ReLU."""
    convolutions = [
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2),
        nn.Conv2d(out_channels, out_channels, 1),
        nn.Conv2d(out_channels, out_channels, 1),
    ]
    module = nn.Sequential()
    for convolution in convolutions:
        module.extend([init_kaiming(convolution), nn.ReLU(inplace=True)])
    return module


def _build_googlenet(last_stride: int, state_dict: dict[str, Tensor] | None) -> FeatureExtractor:
    """Return torchvision's GoogLeNet up to `last_stride`, without its auxiliary classifiers."""
    network = GoogLeNet(aux_logits=False, init_weights=False)
    if state_dict is not None:
        network.load_state_dict({key: value for key, value in state_dict.items() if not key.startswith("aux")})
    return _truncate_network(network, _GOOGLENET_LAYERS, last_stride)


def _truncate_network(network: Any, feature_layers: Mapping[int, _FeatureLayer], last_stride: int) -> FeatureExtractor:
    """Return the extractor of `feature_layers` up to `last_stride`. `network` must run its children in order."""
    network.feature_info = [
        {"module": layer.name, "reduction": stride, "num_chs": layer.channel_count}
        for stride, layer in feature_layers.items()
    ]
    stage_count = _count_stages(list(feature_layers), last_stride)
    return FeatureExtractor(FeatureListNet(network, out_indices=tuple(range(stage_count))))


def _count_stages(strides: Sequence[int], last_stride: int) -> int:
    """Return how many of the ascending `strides` are at most `last_stride`, but at least 1."""
    return max(1, sum(stride <= last_stride for stride in strides))


def _build_timm_model(name: str, last_stride: int, state_dict: dict[str, Tensor] | None) -> FeatureExtractor:
    """Return timm's architecture `name` up to `last_stride`. Raise ValueError if it is unknown or lacks a stride."""
    if not timm.is_model(name):  # timm would download a name such as hf-hub:owner/model
        raise ValueError("timm has no such architecture")
    logging.getLogger("timm").setLevel(logging.ERROR)  # timm warns about the unused weights of the classifier
    feature_info = cast(Any, timm.create_model(name, features_only=True)).feature_info
    # If several stages have the same stride, the last one is kept.
    index_by_stride = dict(zip(feature_info.reduction(), feature_info.out_indices, strict=True))
    strides = list(index_by_stride)
    if not _REQUIRED_STRIDES.issubset(strides):
        raise ValueError(f"its strides are {', '.join(map(str, strides))}")
    body = timm.create_model(
        name,
        features_only=True,
        out_indices=tuple(index_by_stride.values())[: _count_stages(strides, last_stride)],
        pretrained=state_dict is not None,
        pretrained_cfg_overlay={"state_dict": state_dict, "custom_load": False} if state_dict else None,
    )
    pretrained_config = timm.get_pretrained_cfg(name)
    assert pretrained_config is not None
    if not pretrained_config.fixed_input_size:
        # Some models accept only multiples of a window size, although their configuration does not say so.
        with suppress(*_UNSUPPORTED_MODEL_ERRORS):
            return FeatureExtractor(body)
    return FeatureExtractor(body, fixed_size=pretrained_config.input_size[1:])
