"""The base class of the detectors and segmenters: a color stream and a depth stream that share no weights."""

from collections.abc import Collection, Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

from depthfuse.models.cao.architecture import CaoTwoStreamArchitecture, Layer
from depthfuse.models.cao.backbones import CnnBackbone, FcInput, build_backbone
from depthfuse.nn.backbones.pretrained import PretrainedWeights
from depthfuse.nn.network import Network

StreamWeights = Mapping[str, PretrainedWeights]  # by part: "colour" or "depth"


def encode_log_depth(depth_m: Tensor) -> Tensor:
    """Return (B, 1, H, W) `depth_m` as a (B, 3, H, W) gray image (section IV-B1).

    Each image's log depth is scaled to 0..255, so the result does not depend on the depth scale. Invalid pixels are 0.
    """
    is_valid = depth_m > 0
    log_depth = depth_m.clamp(min=1e-6).log()
    min_log_depth = torch.where(is_valid, log_depth, 1e2).amin((2, 3), keepdim=True)
    log_range = (log_depth.amax((2, 3), keepdim=True) - min_log_depth).clamp(min=1e-3)
    return torch.where(is_valid, 255 * (log_depth - min_log_depth) / log_range, 0).expand(-1, 3, -1, -1)


class TwoStreamNetwork[ArchitectureT: CaoTwoStreamArchitecture](Network):
    """A network with one backbone for each stream of its architecture. An absent stream is None."""

    parts: ClassVar[Mapping[str, tuple[str, ...]]] = {"colour": ("colour",), "depth": ("depth",)}

    def __init__(
        self,
        architecture: ArchitectureT,
        weights: StreamWeights | None,
        dropout: float,
        fc_input: FcInput,
        last_layer: Layer,
    ) -> None:
        """Build the streams up to `last_layer`. Without `weights`, they are initialized randomly."""
        super().__init__()
        self.architecture = architecture

        def build_stream(part: str) -> CnnBackbone | None:
            name = architecture.get_backbone_name(part)
            if not name:
                return None
            stream_weights = weights[part] if weights else PretrainedWeights(name, name)
            return build_backbone(stream_weights, last_layer, fc_input, architecture.width, dropout)

        self.colour = build_stream("colour")
        self.depth = build_stream("depth")

    @property
    def streams(self) -> dict[str, CnnBackbone]:
        """The backbones that the network has, by part."""
        backbones = {"colour": self.colour, "depth": self.depth}
        return {part: backbone for part, backbone in backbones.items() if backbone is not None}

    def prepare_stream_inputs(self, rgb: Tensor, depth_m: Tensor) -> dict[str, Tensor]:
        """Return each stream's (B, 3, H, W) input in 0..255, by part."""
        inputs = dict.fromkeys(self.streams, rgb)
        if "depth" in inputs and self.architecture.has_depth_input:
            inputs["depth"] = encode_log_depth(depth_m)
        return inputs

    def compute_conv5(self, rgb: Tensor, depth_m: Tensor) -> list[Tensor]:
        """Return each stream's (B, C, h, w) conv5 feature map."""
        return [self.streams[part](images) for part, images in self.prepare_stream_inputs(rgb, depth_m).items()]

    def get_pretrained_modules(self, parts: Collection[str]) -> list[nn.Module]:
        """Return the modules that start from trained weights if the streams `parts` do."""
        return [module for part in parts for module in self.streams[part].get_pretrained_modules()]

    def get_output_layers(self) -> list[nn.Module]:
        """Return the last layer of each trainable head."""
        return [layer for layers in self.get_classifiers().values() for layer in layers]
