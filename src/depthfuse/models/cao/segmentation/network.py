"""The network for segmentation by feature concatenation (section V-A) and by multi-task training (section V-B)."""

from collections.abc import Mapping
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from depthfuse.config.input_grid import CNN_GRID
from depthfuse.models.cao.architecture import SegmentationArchitecture
from depthfuse.models.cao.two_stream import StreamWeights, TwoStreamNetwork
from depthfuse.nn.initialization import init_kaiming
from depthfuse.nn.network import NetworkOutputs
from depthfuse.options.choices import Task

_HIDDEN_CHANNELS = (512, 512, 256, 128)  # of the convolutions before the output layer
_HEAD_LAYER_COUNT = len(_HIDDEN_CHANNELS) + 1
_OUTPUT_STRIDE = CNN_GRID.rgb_pixels // CNN_GRID.mask_pixels


class FcnHead(nn.Module):
    """The last `layer_count` of the five convolutions that the paper adds to the streams."""

    def __init__(self, in_channels: int, out_channels: int, layer_count: int, kernel_size: int) -> None:
        super().__init__()
        channels = (in_channels, *_HIDDEN_CHANNELS[_HEAD_LAYER_COUNT - layer_count :])
        self.hidden = nn.Sequential()
        for layer_in_channels, layer_out_channels in pairwise(channels):
            convolution = nn.Conv2d(layer_in_channels, layer_out_channels, kernel_size, padding=kernel_size // 2)
            self.hidden.append(init_kaiming(convolution))
            self.hidden.append(nn.ReLU(inplace=True))
        self.classes = nn.Conv2d(channels[-1], out_channels, 1)
        nn.init.normal_(self.classes.weight, std=1e-3)

    def forward(self, features: Tensor) -> Tensor:
        """Map (B, in_channels, h, w) `features` to (B, out_channels, h, w)."""
        return self.classes(self.hidden(features))


class SegmentationNetwork(TwoStreamNetwork[SegmentationArchitecture]):
    """A segmentation head on the streams' concatenated feature maps, and optionally a depth regression head.

    The regression head has `depth_layers` convolutions of its own, and shares the earlier ones with segmentation.
    """

    parts: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **TwoStreamNetwork.parts,
        "segmentation": ("segmentation", "regression"),
    }

    def __init__(
        self, architecture: SegmentationArchitecture, weights: StreamWeights | None = None, dropout: float = 0.0
    ) -> None:
        super().__init__(architecture, weights, dropout, "dense", architecture.layer)
        in_channels = sum(backbone.get_channel_count(architecture.layer) for backbone in self.streams.values())
        self.segmentation = FcnHead(in_channels, len(architecture.mask_classes), _HEAD_LAYER_COUNT, architecture.kernel)
        self._shared_layer_count = _HEAD_LAYER_COUNT - architecture.depth_layers
        self.regression: FcnHead | None = None
        if architecture.depth_layers:
            shared_channels = (in_channels, *_HIDDEN_CHANNELS)[self._shared_layer_count]
            self.regression = FcnHead(shared_channels, 1, architecture.depth_layers, architecture.kernel)

    def forward(self, rgb: Tensor, depth_m: Tensor, predicts_depth: bool = True) -> NetworkOutputs:
        """Return the logits at stride 4, and log depth if `predicts_depth` is true and there is a regression head."""
        feature_maps = self._compute_stream_features(rgb, depth_m)
        output_size = rgb.shape[2] // _OUTPUT_STRIDE, rgb.shape[3] // _OUTPUT_STRIDE
        hidden_layers = self.segmentation.hidden
        split_index = 2 * self._shared_layer_count  # each convolution is followed by a ReLU
        shared_features = hidden_layers[:split_index](torch.cat(feature_maps, dim=1))
        logits = self.segmentation.classes(hidden_layers[split_index:](shared_features))
        outputs: NetworkOutputs = {"segment": self._upsample_output(logits, output_size)}
        if self.regression is not None and predicts_depth:
            outputs["depth"] = self._upsample_output(self.regression(shared_features), output_size)
        return outputs

    def _compute_stream_features(self, rgb: Tensor, depth_m: Tensor) -> list[Tensor]:
        """Return each stream's feature map at the architecture's `layer`, all at the resolution of the first."""
        conv5_maps = self.compute_conv5(rgb, depth_m)
        feature_maps = [
            backbone.connected(backbone.compute_pool5(conv5))
            for backbone, conv5 in zip(self.streams.values(), conv5_maps, strict=True)
        ]
        strides_may_differ = self.architecture.color_network != self.architecture.depth_network
        if len(feature_maps) > 1 and strides_may_differ:
            feature_maps[1] = F.interpolate(feature_maps[1], feature_maps[0].shape[2:], mode="bilinear")
        return feature_maps

    def _upsample_output(self, values: Tensor, size: tuple[int, int]) -> Tensor:
        return F.interpolate(values.float(), size, mode=self.architecture.upsampling)

    def infer(self, rgb: Tensor, second_input: Tensor, proposals: Tensor | None = None) -> NetworkOutputs:
        return self(rgb, second_input, predicts_depth=False)

    def get_classifiers(self) -> dict[Task, list[nn.Module]]:
        # `--init` copies the output layers of both heads or of neither.
        heads = (self.segmentation, self.regression)
        return {"segment": [head.classes for head in heads if head is not None]}
