"""The objective, the cached features and the training stage of the DCNF."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from depthfuse.config.input_grid import Grid
from depthfuse.models.cao.architecture import DcnfArchitecture
from depthfuse.models.cao.dcnf.crf import compute_nll
from depthfuse.models.cao.dcnf.network import DcnfNetwork, SuperpixelGraph
from depthfuse.models.cao.dcnf.superpixels import compute_log_depth_targets, compute_superpixels
from depthfuse.models.cao.optimization import create_optimizer, create_scheduler
from depthfuse.models.cao.recipe import DcnfRecipe
from depthfuse.nn.devices import supports_bfloat16
from depthfuse.nn.network import compute_weights_digest
from depthfuse.nn.preprocessing import convert_to_rgb_array
from depthfuse.training.augmentation import TrainingSample
from depthfuse.training.feature_cache import EncodedSample, build_cached_dataset, uses_feature_cache
from depthfuse.training.objective import Objective
from depthfuse.training.setup import TrainingSetup
from depthfuse.training.stage import StageConfig, StageContext
from depthfuse.training.torch_datasets import OnlineDataset
from depthfuse.training.weight_init import initialize_streams, resolve_backbone

_BYTES_PER_SUPERPIXEL = 200  # of a cached `SuperpixelGraph`
_BYTES_PER_FEATURE = 2  # float16
_CONV5_POSITIONS_PER_CELL = 4  # at stride 16


def _encode_sample(sample: Mapping[str, Any], conv5: Tensor, superpixel_count: int) -> EncodedSample:
    """Return (C, h, w) `conv5` together with the superpixel graph and the superpixels' targets of `sample`."""
    image = convert_to_rgb_array(sample["rgb"].float())
    labels = compute_superpixels(image, superpixel_count)
    target = compute_log_depth_targets(labels, sample["depth_m"][0].cpu().numpy())
    graph = SuperpixelGraph.from_labels(image, labels, conv5)
    return {"features": conv5, "target": torch.from_numpy(target).to(conv5.device), **graph._asdict()}


@dataclass(frozen=True)
class _DcnfFeatureEncoder:
    """A `FeatureEncoder` that runs the frozen backbone and computes the superpixels."""

    network: DcnfNetwork
    grid: Grid

    @property
    def key_prefix(self) -> str:
        backbone = self.network.colour
        superpixel_count = self.network.architecture.superpixels
        return f"{compute_weights_digest(backbone)} {superpixel_count} {supports_bfloat16(backbone.device)}"

    @property
    def entry_bytes(self) -> int:
        rows, columns = self.grid
        feature_count = _CONV5_POSITIONS_PER_CELL * rows * columns * self.network.colour.conv5_channels
        return _BYTES_PER_FEATURE * feature_count + _BYTES_PER_SUPERPIXEL * self.network.architecture.superpixels

    def __call__(self, samples: list[TrainingSample]) -> list[EncodedSample]:
        device = self.network.colour.device
        encoded_samples = []
        for sample in samples:
            with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, supports_bfloat16(device)):
                conv5 = self.network.colour(sample["rgb"][None].to(device))[0].half().cpu()
            encoded_samples.append(_encode_sample(sample, conv5, self.network.architecture.superpixels))
        return encoded_samples


class DcnfObjective(Objective):
    """The CRF's exact negative log-likelihood, divided by the number of superpixels that have a depth target."""

    def __init__(self, network: DcnfNetwork, stage: StageConfig) -> None:
        super().__init__(stage)
        self.network = network

    def forward(self, batch: dict[str, Any]) -> Tensor:
        samples = batch["samples"]
        if "features" not in samples[0]:
            samples = [self._encode_online(sample) for sample in samples]
        device = samples[0]["target"].device
        total_nll = torch.zeros((), device=device)
        target_count = 0
        # Images differ in size, so only those with equal feature shapes are stacked.
        for _, group_iterator in groupby(sorted(samples, key=_get_feature_shape), _get_feature_shape):
            group = list(group_iterator)
            conv5 = torch.stack([sample["features"].float() for sample in group])
            graphs = [SuperpixelGraph(*(sample[name] for name in SuperpixelGraph._fields)) for sample in group]
            potentials = self.network(conv5.contiguous(memory_format=torch.channels_last), graphs)
            for sample, (unary, pairwise_weights) in zip(group, potentials, strict=True):
                with torch.autocast(device.type, enabled=False):
                    total_nll = total_nll + compute_nll(sample["target"], unary, sample["edges"], pairwise_weights)
                target_count += int(sample["target"].isfinite().sum())
        return total_nll / max(target_count, 1)

    def _encode_online(self, sample: Mapping[str, Any]) -> EncodedSample:
        """Run the backbone and compute the superpixels for a sample that has no cached features."""
        conv5 = self.network.colour(sample["rgb"][None])[0]
        return _encode_sample(sample, conv5, self.network.architecture.superpixels)


def _get_feature_shape(sample: EncodedSample) -> tuple[int, ...]:
    return tuple(sample["features"].shape)


def build_dcnf_stage(recipe: DcnfRecipe, stage: StageConfig, context: StageContext) -> TrainingSetup:
    """Return the training setup of a DCNF. In cached mode, its backbone is frozen."""
    weights = resolve_backbone("colour", recipe.backbone, recipe.pretrained, stage.init_sources)
    architecture = _build_architecture(recipe, stage, weights.architecture)
    network = DcnfNetwork(architecture, weights, recipe.dropout)
    required_parts = ["colour"] if recipe.pretrained else []
    origins = initialize_streams(network, architecture, {"colour": weights}, required_parts, stage.init_sources)
    network.to(context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    network.colour.eval()  # it takes one image at a time, which is too few for batch statistics

    cached_dataset = None
    if uses_feature_cache(recipe.mode, context.device):
        network.colour.requires_grad_(False)
        encoder = _DcnfFeatureEncoder(network, stage.grid)
        cached_dataset = build_cached_dataset(
            stage, context, encoder, views=recipe.views, cache_gb=recipe.cache_gb, per_frame_grids=True
        )
    return TrainingSetup(
        network=network,
        architecture=architecture,
        objective=DcnfObjective(network, stage),
        dataset=cached_dataset or OnlineDataset(stage, context.config.seed, per_frame_grids=True),
        optimizer=create_optimizer(recipe, _build_parameter_groups(network, recipe), context.device),
        create_scheduler=partial(create_scheduler, recipe, stage, context.step_count),
        backbone=recipe.backbone,
        backbone_sha256=weights.compute_sha256(),
        record={
            "mode": "cached" if cached_dataset else "live",
            "views": cached_dataset.views_per_frame if cached_dataset else None,
            "started_from": origins,
        },
    )


def _build_architecture(recipe: DcnfRecipe, stage: StageConfig, backbone_name: str) -> DcnfArchitecture:
    """Return the architecture that `recipe` describes, with the median depth of the training data."""
    assert stage.data.statistics.depth_summary is not None
    median_depth_m = stage.data.statistics.depth_summary.median_m
    return DcnfArchitecture.model_validate(
        {
            **recipe.model_dump(include=set(DcnfArchitecture.model_fields)),
            **stage.get_architecture_fields(),
            "depth_head": "trained",
            "color_network": backbone_name,
            "median_depth_m": median_depth_m,
        }
    )


def _build_parameter_groups(network: DcnfNetwork, recipe: DcnfRecipe) -> list[dict[str, Any]]:
    """Return the optimizer's groups: the unary layers, the similarities' weights, and the backbone."""
    unary_parameters = [*network.added.parameters(), *network.unary.parameters()]
    pairwise_parameters = [] if network.log_beta is None else [network.log_beta]
    backbone_parameters = [parameter for parameter in network.colour.parameters() if parameter.requires_grad]
    return [
        {"params": unary_parameters, "peak_lr": recipe.learning_rate},
        {"params": pairwise_parameters, "peak_lr": recipe.pairwise_learning_rate},
        {"params": backbone_parameters, "peak_lr": recipe.backbone_learning_rate, "orthogonal": False},
    ]
