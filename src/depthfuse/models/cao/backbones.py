"""The backbone of one stream: convolutions, pool5, fc6 and fc7, from AlexNet, VGG-16 or any timm model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import AlexNet, vgg

from depthfuse.errors import DepthfuseError
from depthfuse.models.cao.architecture import LAYERS, Layer, get_layers_through
from depthfuse.nn.backbones.feature_extractor import LAST_STRIDE, resize_bilinear
from depthfuse.nn.backbones.pretrained import PretrainedWeights
from depthfuse.nn.initialization import init_kaiming
from depthfuse.nn.normalization import Normalize

# What fc6 is applied to: a warped proposal, a RoI-pooled window, or every position of the feature map.
FcInput = Literal["crops", "rois", "dense"]


class _FcSpec(NamedTuple):
    """The fully connected layers of an ImageNet classifier."""

    pool_size: int  # the side of fc6's input
    state_prefixes: tuple[str, str]  # of fc6 and fc7 in the pretrained state dict


_FC_SPECS = {
    "alexnet": _FcSpec(6, ("classifier.1", "classifier.4")),
    "vgg16": _FcSpec(7, ("pre_logits.fc1", "pre_logits.fc2")),
}
_ALEXNET_VGG_FC_WIDTH = 4096
_TIMM_POOL_SIZES: dict[FcInput, int] = {"crops": 2, "rois": 7, "dense": 3}
_TIMM_WIDTH_DIVISORS: dict[FcInput, int] = {"rois": 4, "dense": 2}  # fc width / conv5 channels


def has_pretrained_fc_layers(backbone_name: str | None) -> bool:
    """Return whether the ImageNet weights of the architecture `backbone_name` include fc6 and fc7."""
    return backbone_name in _FC_SPECS


class FullyConnectedLayers(nn.ModuleDict):
    """fc6, fc7, both or neither, each followed by ReLU and dropout. On a feature map they act as convolutions."""

    def __init__(self, layers: Mapping[str, nn.Linear], dropout: float) -> None:
        super().__init__(layers)
        self.dropout = dropout

    def forward(self, x: Tensor, last_layer: Layer = "fc7") -> Tensor:
        """Apply the layers up to `last_layer` to (N, features) vectors or to a (B, C, h, w) feature map."""
        for name, layer in cast(dict[str, nn.Linear], self).items():
            if name not in get_layers_through(last_layer):
                break
            x = layer(x) if x.ndim == 2 else self._apply_as_convolution(layer, x)
            x = F.dropout(x.relu(), self.dropout, self.training)
        return x

    def _apply_as_convolution(self, layer: nn.Linear, x: Tensor) -> Tensor:
        """Apply `layer` to the window around each position of the (B, C, h, w) map `x`, with zero padding."""
        kernel_size = round((layer.in_features // x.shape[1]) ** 0.5)
        padded = F.pad(x, ((kernel_size - 1) // 2, kernel_size // 2) * 2)
        if self.training:  # conv2d would convert the memory layout of VGG-16's 400 MB fc6 several times per step
            windows = F.unfold(padded, kernel_size).mT
            return layer(windows).unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
        return F.conv2d(padded, layer.weight.view(layer.out_features, -1, kernel_size, kernel_size), layer.bias)


class CnnBackbone(nn.Module, ABC):
    """A CNN with AlexNet's sequence of layers: conv5, pool5, fc6 and fc7."""

    body: nn.Module  # the convolutional layers
    connected: FullyConnectedLayers  # fc6 and fc7
    conv5_channels: int
    pool_size: int  # the side of fc6's input
    fc_width: int  # the output features of fc6 and of fc7

    def __init__(self, weights: PretrainedWeights) -> None:
        super().__init__()
        self.encoding = Normalize(3)
        self.encoding.set_rgb_statistics(weights.mean, weights.std)

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.encoding.mean.device

    def forward(self, images: Tensor) -> Tensor:
        """Return the conv5 feature map of (B, 3, H, W) `images` in 0..255."""
        return self._compute_conv5(self.encoding(images.float()).contiguous(memory_format=torch.channels_last))

    @abstractmethod
    def _compute_conv5(self, normalized_images: Tensor) -> Tensor:
        """Return the (B, conv5_channels, h, w) feature map."""

    @abstractmethod
    def compute_pool5(self, conv5: Tensor) -> Tensor:
        """Return the pool5 feature map of the (B, C, h, w) map `conv5`."""

    @abstractmethod
    def get_pretrained_modules(self) -> list[nn.Module]:
        """Return the submodules whose weights an ImageNet checkpoint provides."""

    @abstractmethod
    def get_early_parameters(self, stride: int) -> list[nn.Parameter]:
        """Return the parameters that compute the feature maps whose stride is less than `stride`."""

    def compute_crop_features(self, crops: Tensor, layer: Layer) -> Tensor:
        """Return the (N, features) outputs of `layer` for (N, 3, H, W) `crops` in 0..255."""
        pool5 = F.adaptive_avg_pool2d(self.compute_pool5(self(crops)), self.pool_size)
        return self.connected(pool5.flatten(1), layer)

    def get_region_feature_count(self, layer: Layer) -> int:
        """Return the length of one region's feature vector at `layer`."""
        return self.conv5_channels * self.pool_size**2 if layer == "pool5" else self.fc_width

    def get_channel_count(self, layer: Layer) -> int:
        """Return the number of channels of the dense feature map at `layer`."""
        return self.conv5_channels if layer == "pool5" else self.fc_width

    def pop_layers_after(self, layer: Layer) -> FullyConnectedLayers:
        """Remove the fully connected layers that follow `layer`, and return them."""
        names = [name for name in LAYERS[LAYERS.index(layer) + 1 :] if name in self.connected]
        layers: dict[str, nn.Linear] = {name: cast(nn.Linear, self.connected.pop(name)) for name in names}
        return FullyConnectedLayers(layers, self.connected.dropout)

    def _build_fc_layers(self, last_layer: Layer, dropout: float) -> FullyConnectedLayers:
        """Return randomly initialized fully connected layers up to `last_layer`, which are none for pool5."""
        in_features = {"fc6": self.get_region_feature_count("pool5"), "fc7": self.fc_width}
        names = get_layers_through(last_layer)[1:]
        layers: dict[str, nn.Linear] = {
            name: init_kaiming(nn.Linear(in_features[name], self.fc_width)) for name in names
        }
        return FullyConnectedLayers(layers, dropout)


class AlexNetVggBackbone(CnnBackbone):
    """torchvision's AlexNet, or VGG-16."""

    def __init__(self, weights: PretrainedWeights, last_layer: Layer, dropout: float) -> None:
        super().__init__(weights)
        features = vgg.make_layers(vgg.cfgs["D"]) if weights.architecture == "vgg16" else AlexNet().features
        *layers, self.pool = features
        self.body = nn.Sequential(*layers)
        convolutions = [layer for layer in layers if isinstance(layer, nn.Conv2d)]
        for convolution in convolutions:
            init_kaiming(convolution)
        self.conv5_channels = convolutions[-1].out_channels
        self.pool_size = _FC_SPECS[weights.architecture].pool_size
        self.fc_width = _ALEXNET_VGG_FC_WIDTH
        self.connected = self._build_fc_layers(last_layer, dropout)
        if weights.state_dict is not None:
            self._copy_pretrained_weights(weights, weights.state_dict)

    def _copy_pretrained_weights(self, weights: PretrainedWeights, source_state: Mapping[str, Tensor]) -> None:
        """Copy `source_state` into the layers. It is reshaped, because timm stores fc6 and fc7 as convolutions."""
        target_state = self.body.state_dict(prefix="features.")
        fc_prefixes = _FC_SPECS[weights.architecture].state_prefixes
        for prefix, layer in zip(fc_prefixes, self.connected.values(), strict=False):
            target_state |= layer.state_dict(prefix=f"{prefix}.")
        for key, target in target_state.items():
            if key not in source_state or source_state[key].numel() != target.numel():
                raise DepthfuseError(
                    f"{weights.name} lacks the weights {key} of the architecture {weights.architecture}. "
                    "Download it again."
                )
            target.copy_(source_state[key].reshape(target.shape))

    def _compute_conv5(self, normalized_images: Tensor) -> Tensor:
        return self.body(normalized_images)

    def compute_pool5(self, conv5: Tensor) -> Tensor:
        return self.pool(conv5)

    def get_pretrained_modules(self) -> list[nn.Module]:
        return [self.body, self.connected]

    def get_early_parameters(self, stride: int) -> list[nn.Parameter]:
        parameters: list[nn.Parameter] = []
        output_stride = 1
        for layer in self.body.children():
            output_stride *= int(torch.tensor(getattr(layer, "stride", 1)).max())  # an int or a pair
            if output_stride < stride:
                parameters += layer.parameters()
        return parameters


class TimmBackbone(CnnBackbone):
    """Any other CNN, with randomly initialized fc6 and fc7.

    conv5 is the sum of projections of its last two stages, at stride 16. For crops, it is the last stage itself.
    """

    def __init__(
        self, weights: PretrainedWeights, last_layer: Layer, fc_input: FcInput, fc_width: int, dropout: float
    ) -> None:
        super().__init__(weights)
        extractor = weights.build_feature_extractor(LAST_STRIDE)
        self.body = extractor
        self.pool_size = _TIMM_POOL_SIZES[fc_input]
        self.fc_width = fc_width
        self.sum = nn.ModuleList()  # the 1x1 projections of the summed stages
        if fc_input == "crops":
            self.conv5_channels = extractor.channels[LAST_STRIDE]
        else:
            self.conv5_channels = fc_width // _TIMM_WIDTH_DIVISORS[fc_input]
            for stride in (16, LAST_STRIDE):
                self.sum.append(nn.Conv2d(extractor.channels[stride], self.conv5_channels, 1))
        self.connected = self._build_fc_layers(last_layer, dropout)

    def _compute_conv5(self, normalized_images: Tensor) -> Tensor:
        feature_maps = self.body(normalized_images)
        if not self.sum:
            return feature_maps[LAST_STRIDE]
        fine = self.sum[0](feature_maps[16])
        coarse = self.sum[1](feature_maps[LAST_STRIDE])
        return (fine + resize_bilinear(coarse, (fine.shape[2], fine.shape[3]))).relu()

    def compute_pool5(self, conv5: Tensor) -> Tensor:
        return conv5

    def get_pretrained_modules(self) -> list[nn.Module]:
        return [self.body]

    def get_early_parameters(self, stride: int) -> list[nn.Parameter]:
        # timm's models share no layout, so autograd finds the parameters on which the early feature maps depend.
        was_training = self.body.training
        feature_maps = self.body.eval()(torch.zeros(1, 3, 64, 64))
        self.body.train(was_training)
        early_sums = [features.sum() for map_stride, features in feature_maps.items() if map_stride < stride]
        if not early_sums:
            return []
        parameters = list(self.body.parameters())
        gradients = torch.autograd.grad(early_sums, parameters, allow_unused=True)
        return [parameter for parameter, gradient in zip(parameters, gradients, strict=True) if gradient is not None]


def build_backbone(
    weights: PretrainedWeights, last_layer: Layer, fc_input: FcInput, fc_width: int, dropout: float = 0.0
) -> CnnBackbone:
    """Return the backbone of `weights`, up to `last_layer`. AlexNet and VGG-16 ignore `fc_input` and `fc_width`."""
    if has_pretrained_fc_layers(weights.architecture):
        return AlexNetVggBackbone(weights, last_layer, dropout)
    return TimmBackbone(weights, last_layer, fc_input, fc_width, dropout)
