"""A wrapper that returns a CNN's feature maps by stride, and can replace one of them during the forward pass."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

LAST_STRIDE = 32

_EXAMPLE_SIZE = (160, 224)  # height and width of the input from which shapes are inferred

# The order of a feature tensor's axes. NLC is a sequence of H * W tokens.
Layout = Literal["NCHW", "NHWC", "NLC"]


class FusionPoint(NamedTuple):
    """The layer whose output is the feature map of `stride` and the input of all later stages."""

    module_path: str
    layout: Layout
    stride: int


def resize_bilinear(features: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize (B, C, H, W) `features` to `size`, a height and a width, without antialiasing."""
    return F.interpolate(features, size, mode="bilinear")


class FeatureExtractor(nn.Module):
    """A timm feature extractor whose outputs are (B, C, H / stride, W / stride) maps, whatever its own layout.

    If `body` accepts only one input size, `fixed_size` is that height and width, and every input is resized to it.
    """

    def __init__(self, body: Any, fixed_size: tuple[int, int] | None = None) -> None:
        super().__init__()
        self.body = body
        self.fixed_size = fixed_size
        strides = body.feature_info.reduction()
        self._output_indices = {stride: index for index, stride in enumerate(strides)}
        self.channels: dict[int, int] = dict(zip(strides, body.feature_info.channels(), strict=True))

        with torch.no_grad():
            outputs = body.eval()(self._create_example_input())
        is_channels_first = all(
            outputs[index].shape[1] == self.channels[stride] for stride, index in self._output_indices.items()
        )
        self._layout: Layout = "NCHW" if is_channels_first else "NHWC"
        # Convolutions without padding produce smaller maps than their stride implies.
        self._has_nominal_sizes = fixed_size is None and all(
            features.shape[2:] == (_EXAMPLE_SIZE[0] // stride, _EXAMPLE_SIZE[1] // stride)
            for stride, features in self._get_feature_maps(outputs).items()
        )
        self.train()

    @property
    def first_conv(self) -> nn.Conv2d:
        """The first convolution of the network."""
        return next(module for module in self.body.modules() if isinstance(module, nn.Conv2d))

    def set_input_filters(self, filters: Tensor) -> None:
        """Replace the weight of `first_conv` by (out_channels, C, h, w) `filters`, so that it takes C channels."""
        self.first_conv.weight = nn.Parameter(filters)
        self.first_conv.in_channels = filters.shape[1]

    def forward(
        self, images: Tensor, fusion_point: FusionPoint | None = None, fuse: Callable[[Tensor], Tensor] | None = None
    ) -> dict[int, Tensor]:
        """Return the feature map of each stride for (B, C, H, W) `images`.

        The NCHW feature map at `fusion_point` is replaced by the result of `fuse`, which later stages then take.
        """
        inputs = resize_bilinear(images, self.fixed_size) if self.fixed_size else images
        with ExitStack() as hooks:
            if fusion_point is not None and fuse is not None:

                def replace_output(module: nn.Module, module_inputs: Any, output: Tensor) -> Tensor:
                    features = _convert_to_nchw(output, fusion_point.layout, inputs.shape[2] // fusion_point.stride)
                    return _convert_from_nchw(fuse(features), fusion_point.layout)

                # A hook leaves the control flow between the stages to the network's own forward method.
                layer = self.body.get_submodule(fusion_point.module_path)
                hooks.enter_context(layer.register_forward_hook(replace_output, prepend=True))
            outputs = self.body(inputs)
        feature_maps = self._get_feature_maps(outputs)
        if self._has_nominal_sizes:
            return feature_maps
        return {
            stride: resize_bilinear(features, (images.shape[2] // stride, images.shape[3] // stride))
            for stride, features in feature_maps.items()
        }

    @torch.enable_grad()
    def find_fusion_point(self, stride: int) -> FusionPoint | None:
        """Return the last layer that outputs the features of `stride` and feeds the later stages, or None.

        It is found with a forward pass, because for some model families timm's `feature_info` names layers that do
        not exist or whose output no later stage uses.
        """
        if stride not in self._output_indices:
            return None
        outputs, layer_outputs = self._record_layer_outputs()
        stage_output = outputs[self._output_indices[stride]]
        expected = _convert_to_nchw(stage_output, self._layout)
        channel_count, height, width = expected.shape[1:]
        layout_by_shape: dict[tuple[int, ...], Layout] = {
            (1, height * width, channel_count): "NLC",
            (1, height, width, channel_count): "NHWC",
            (1, channel_count, height, width): "NCHW",
        }
        call_counts = Counter(path for path, _ in layer_outputs)
        for path, output in reversed(layer_outputs):
            if call_counts[path] > 1 or not isinstance(output, Tensor):
                continue
            layout = layout_by_shape.get(tuple(output.shape))
            if layout is None or not _convert_to_nchw(output, layout, height).allclose(expected, equal_nan=True):
                continue
            if _is_upstream_of(output, (stage_output, outputs[-1])):
                return FusionPoint(path, layout, stride)
        return None

    def _record_layer_outputs(self) -> tuple[list[Tensor], list[tuple[str, Any]]]:
        """Run `body` on the example input. Return its outputs, and each layer call's path and output, in order."""
        layer_outputs: list[tuple[str, Any]] = []

        def record_output(path: str, module: nn.Module, inputs: Any, output: Any) -> Any:
            # Without a copy, a later layer that returns the same tensor would share its node in the autograd graph.
            if isinstance(output, Tensor):
                output = output.clone()
            layer_outputs.append((path, output))
            return output

        with ExitStack() as hooks:
            for path, layer in self.body.named_modules():
                hooks.enter_context(layer.register_forward_hook(partial(record_output, path), prepend=True))
            outputs = self.body.eval()(self._create_example_input().requires_grad_())
        self.train()
        return outputs, layer_outputs

    def _create_example_input(self) -> Tensor:
        """Return a random image, without advancing the global random generator."""
        return torch.randn(1, 3, *(self.fixed_size or _EXAMPLE_SIZE), generator=torch.Generator().manual_seed(0))

    def _get_feature_maps(self, outputs: Sequence[Tensor]) -> dict[int, Tensor]:
        """Return the outputs of `body` as NCHW maps, keyed by stride."""
        return {
            stride: _convert_to_nchw(outputs[index], self._layout) for stride, index in self._output_indices.items()
        }


def _convert_to_nchw(features: Tensor, layout: Layout, height: int = 0) -> Tensor:
    """Convert `features` from `layout`. Only NLC requires the `height` of the feature map."""
    if layout == "NCHW":
        return features
    if layout == "NLC":
        features = features.unflatten(1, (height, -1))
    return features.permute(0, 3, 1, 2)


def _convert_from_nchw(features: Tensor, layout: Layout) -> Tensor:
    """Convert (B, C, H, W) `features` to `layout`."""
    if layout == "NCHW":
        return features
    features = features.permute(0, 2, 3, 1)
    return features.flatten(1, 2) if layout == "NLC" else features


def _is_upstream_of(source: Tensor, targets: Iterable[Tensor]) -> bool:
    """Return whether each of `targets` depends on `source` in the autograd graph."""
    return all(
        torch.autograd.grad(target.sum(), source, retain_graph=True, allow_unused=True)[0] is not None
        for target in targets
    )
