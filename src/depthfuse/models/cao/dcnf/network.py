"""The deep convolutional neural field (DCNF) of Liu et al., with which Cao et al. estimate depth (section III-B)."""

import math
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from depthfuse.io.disk_cache import get_or_compute
from depthfuse.models.cao.architecture import DcnfArchitecture
from depthfuse.models.cao.backbones import build_backbone
from depthfuse.models.cao.dcnf.crf import solve_map
from depthfuse.models.cao.dcnf.superpixels import (
    SIMILARITY_GAMMAS,
    compute_pooling_weights,
    compute_similarities,
    compute_superpixels,
)
from depthfuse.models.cao.region_statistics import RegionLabels, find_adjacent_regions
from depthfuse.nn.backbones.pretrained import PretrainedWeights
from depthfuse.nn.domain import DomainRecorder
from depthfuse.nn.layers import compute_coordinates
from depthfuse.nn.network import Network, NetworkOutputs
from depthfuse.nn.preprocessing import convert_to_rgb_array
from depthfuse.structures import RgbImage

_INITIAL_BETA = 0.1
_SIMILARITY_COUNT = len(SIMILARITY_GAMMAS)


class SuperpixelGraph(NamedTuple):
    """One image's superpixels: their adjacency, and the sparse matrix that pools a feature map over them."""

    edges: Tensor  # (E, 2) pairs of adjacent superpixels
    similarities: Tensor  # (E, 3)
    pooling_indices: Tensor  # (K, 2) sorted pairs of a superpixel and a feature map cell that it overlaps
    pooling_weights: Tensor  # (K,) the fraction of the superpixel's pixels that are in that cell

    @classmethod
    def from_labels(cls, rgb: RgbImage, labels: RegionLabels, features: Tensor) -> Self:
        """Return the graph of the superpixels `labels`, for feature maps of the size and device of `features`."""
        edges = find_adjacent_regions(labels)
        similarities = compute_similarities(rgb, labels, edges)
        pooling_indices, pooling_weights = compute_pooling_weights(labels, *features.shape[-2:])
        arrays = edges, similarities, pooling_indices, pooling_weights
        return cls(*(torch.from_numpy(array).to(features.device) for array in arrays))

    def pool_features(self, features: Tensor) -> Tensor:
        """Return the (superpixels, C) means of the (C, h, w) map `features` over each superpixel's pixels."""
        superpixel_indices, cell_indices = self.pooling_indices.T
        superpixel_count = int(superpixel_indices[-1]) + 1
        weighted = features.flatten(1).T.float().index_select(0, cell_indices) * self.pooling_weights[:, None]
        return weighted.new_zeros(superpixel_count, len(features)).index_add(0, superpixel_indices, weighted)


def _compress_activations(features: Tensor) -> Tensor:
    """Return a signed square root, which reduces the few very large activations of a backbone without normalization."""
    return features * (features.abs() + 1e-2).rsqrt()


def _pool_features(conv5: Tensor) -> Tensor:
    """Return the (B, C) means of the compressed (B, C, h, w) `conv5`."""
    return _compress_activations(conv5.detach()).mean((2, 3))


class ContextModule(nn.Module):
    """Residual dilated convolutions on the backbone's feature map.

    With the architecture's `context`, they also take each cell's position and the image's mean features, without
    which a frozen backbone's features carry little information about distance.
    """

    def __init__(self, in_channels: int, architecture: DcnfArchitecture, dropout: float) -> None:
        super().__init__()
        channels = architecture.width
        self.dropout = nn.Dropout2d(dropout)
        self.first = nn.Conv2d(in_channels, channels, 1)  # the input projection
        self.nearby = nn.ModuleList(  # the dilated convolutions
            nn.Conv2d(channels, channels, 3, padding=dilation, dilation=dilation) for dilation in architecture.dilations
        )
        self.place = nn.Conv2d(2, channels, 1) if architecture.context else None  # the position embedding
        self.overall = nn.ModuleList()  # for each dilated convolution, one on the globally pooled features
        if architecture.context:
            self.overall.extend(nn.Conv2d(channels, channels, 1) for _ in architecture.dilations)

    def forward(self, features: Tensor) -> Tensor:
        """Map (B, in_channels, h, w) `features` to (B, width, h, w)."""
        x = self.first(self.dropout(_compress_activations(features)))
        if self.place is not None:
            x = x + self.place(torch.cat(torch.broadcast_tensors(*compute_coordinates(x)), dim=1))
        for index, dilated_conv in enumerate(self.nearby):
            activations = x.relu()
            x = x + dilated_conv(activations)
            if self.overall:
                x = x + self.overall[index](activations.mean((2, 3), keepdim=True))
        return x.relu()


class DcnfNetwork(Network):
    """Predicts the unary and the pairwise potentials of a CRF over superpixels."""

    parts: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "colour": ("colour",),
        "estimator": ("added", "unary", "log_beta"),
    }

    def __init__(
        self, architecture: DcnfArchitecture, weights: PretrainedWeights | None = None, dropout: float = 0.0
    ) -> None:
        """Without `weights`, the backbone is initialized randomly."""
        super().__init__()
        self.architecture = architecture
        weights = weights or PretrainedWeights(architecture.color_network, architecture.color_network)
        self.colour = build_backbone(weights, "pool5", "crops", architecture.width)  # the RGB backbone
        # The layers that follow the backbone.
        self.added = ContextModule(self.colour.conv5_channels, architecture, dropout)
        self.unary = nn.Sequential(
            nn.Linear(architecture.width, 128), nn.ReLU(), nn.Linear(128, 16), nn.ReLU(), nn.Linear(16, 1)
        )
        # The similarities' weights are stored as logarithms, so that they stay positive.
        initial_log_beta = torch.full((_SIMILARITY_COUNT,), math.log(_INITIAL_BETA))
        self.log_beta = nn.Parameter(initial_log_beta) if architecture.pairwise else None
        self.domain = DomainRecorder(self.colour.conv5_channels)

    def forward(self, conv5: Tensor, graphs: list[SuperpixelGraph]) -> list[tuple[Tensor, Tensor]]:
        """Return each image's (superpixels,) unary log depths and (E,) pairwise weights, from (B, C, h, w) `conv5`."""
        if self.domain is not None and self.training:
            self.domain(_pool_features(conv5))
        potentials = []
        for features, graph in zip(self.added(conv5), graphs, strict=True):
            with torch.autocast(conv5.device.type, enabled=False):
                unary = self.unary(graph.pool_features(features))[:, 0] + math.log(self.architecture.median_depth_m)
                beta = unary.new_zeros(_SIMILARITY_COUNT) if self.log_beta is None else self.log_beta.exp()
                potentials.append((unary, graph.similarities @ beta))
        return potentials

    def infer(self, rgb: Tensor, second_input: Tensor, proposals: Tensor | None = None) -> NetworkOutputs:
        image = convert_to_rgb_array(rgb[0])
        conv5_array = get_or_compute(self.feature_cache, self.get_cache_key(self.colour), self._compute_conv5, image)
        conv5 = torch.from_numpy(conv5_array).to(rgb.device).float()
        labels = compute_superpixels(image, self.architecture.superpixels)
        graph = SuperpixelGraph.from_labels(image, labels, conv5)
        ((unary, pairwise_weights),) = self(conv5, [graph])
        log_depths = unary if self.log_beta is None else solve_map(unary, graph.edges, pairwise_weights)
        outputs = NetworkOutputs(depth=log_depths[torch.from_numpy(labels)][None, None])
        if self.domain is not None:
            outputs["embedding"] = self.domain(_pool_features(conv5))
        return outputs

    def _compute_conv5(self, image: RgbImage) -> NDArray[np.float16]:
        rgb = torch.from_numpy(image).permute(2, 0, 1)[None].to(self.colour.device)
        return self.colour(rgb).half().cpu().numpy()
