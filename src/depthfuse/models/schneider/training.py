"""Builds the network, objective, optimizer and scheduler of a `SchneiderRecipe`."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from depthfuse.config.input_grid import Grid
from depthfuse.datasets.validation.statistics import sample_evenly
from depthfuse.models.schneider.config import SchneiderArchitecture, SchneiderRecipe
from depthfuse.models.schneider.filter_plot import write_filter_plot
from depthfuse.models.schneider.multibox_loss import compute_multibox_loss
from depthfuse.models.schneider.network import NIN_INPUT_STD, SchneiderNetwork
from depthfuse.models.schneider.plateau_scheduler import PlateauScheduler
from depthfuse.nn.backbones.cnn import requires_fixed_grid
from depthfuse.nn.backbones.pretrained import PretrainedWeights
from depthfuse.progress import log
from depthfuse.training.augmentation import build_sample, get_full_view
from depthfuse.training.lr_schedulers import Scheduler
from depthfuse.training.muon import create_muon
from depthfuse.training.objective import Objective
from depthfuse.training.setup import TrainingSetup
from depthfuse.training.stage import StageConfig, StageContext
from depthfuse.training.torch_datasets import OnlineDataset
from depthfuse.training.weight_init import WeightOrigin, initialize_streams, resolve_backbone

_MIN_VALIDATION_INTERVAL = 100  # steps
# The second input's statistics are computed from a subsample of frames and pixels.
_STATISTICS_FRAME_COUNT = 32
_STATISTICS_PIXEL_STEP = 4


class SchneiderObjective(Objective):
    """The sum of the segmentation loss and SSD's loss, for the heads that the network has."""

    def __init__(self, network: SchneiderNetwork, recipe: SchneiderRecipe, stage: StageConfig) -> None:
        super().__init__(stage)
        self.network = network
        self._recipe = recipe

    def forward(self, batch: dict[str, Any]) -> Tensor:
        second_input = self.augment_second_input(batch.get("auxiliary_input", batch["depth_m"]))
        outputs = self.network(batch["rgb"].contiguous(memory_format=torch.channels_last), second_input)
        loss = torch.zeros((), device=second_input.device)
        with torch.autocast(second_input.device.type, enabled=False):
            if "segment" in outputs:
                loss = loss + self.compute_mask_loss(outputs["segment"], batch["mask"], self._recipe.loss)
            if "detect" in outputs:
                loss = loss + compute_multibox_loss(outputs["detect"], batch["boxes"], batch["has_boxes"])
        return loss


@dataclass(frozen=True)
class InitializedNetwork:
    """A network with its initial weights, and where each stream's weights come from."""

    network: SchneiderNetwork
    backbones: dict[str, PretrainedWeights]  # by part
    origins: dict[str, WeightOrigin]  # by part


def build_schneider_stage(recipe: SchneiderRecipe, stage: StageConfig, context: StageContext) -> TrainingSetup:
    """Return the training setup of `stage`, whose recipe is `recipe`."""
    stage.frame_loader.fill_caches(stage.data.train, context.deadline)
    initialized = initialize_network(recipe, stage)
    network = initialized.network
    network.to(context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    color_backbone = initialized.backbones.get("colour")
    return TrainingSetup(
        network=network,
        architecture=network.architecture,
        objective=SchneiderObjective(network, recipe, stage),
        dataset=OnlineDataset(stage, context.config.seed, crop=_get_crop_grid(recipe, stage.grid)),
        optimizer=create_muon(build_parameter_groups(initialized, recipe), recipe, context.device),
        create_scheduler=partial(_create_scheduler, recipe, stage, context.step_count),
        backbone=None if color_backbone is None else color_backbone.name,
        backbone_sha256=None if color_backbone is None else color_backbone.compute_sha256(),
        record={"mode": "live", "started_from": initialized.origins},
        write_artifacts=partial(write_filter_plot, network),
    )


def build_architecture(
    recipe: SchneiderRecipe, backbones: Mapping[str, PretrainedWeights], **data_fields: Any
) -> SchneiderArchitecture:
    """Return the architecture of `recipe`. `data_fields` are those of `StageConfig.get_architecture_fields`."""
    network_names = {part: backbone.architecture for part, backbone in backbones.items()}
    return SchneiderArchitecture(
        depth_head="none",
        fixed_grid=any(requires_fixed_grid(name) for name in network_names.values()),
        color_network=network_names.get("colour"),
        depth_network=network_names.get("depth"),
        fusion=recipe.fusion_level,
        anchor_size=recipe.anchor_size,
        **data_fields,
    )


def initialize_network(recipe: SchneiderRecipe, stage: StageConfig) -> InitializedNetwork:
    """Build the network on the CPU, fit its second input's encoding, and load the ImageNet and `--init` weights."""
    backbones = {
        part: resolve_backbone(part, name, recipe.pretrained, stage.init_sources)
        for part, name in recipe.backbone_names.items()
    }
    second_inputs = _sample_second_inputs(recipe, stage) if recipe.has_second_input else None
    architecture = build_architecture(recipe, backbones, **stage.get_architecture_fields())
    network = SchneiderNetwork(architecture, backbones, recipe.dropout)
    for stream in network.streams.values():
        if stream.stages is not None and stream.stages.fixed_size is not None:
            height, width = stream.stages.fixed_size
            log.warning("The backbone accepts only %dx%d pixels, so every image is resized to that.", width, height)
    if network.depth is not None and second_inputs is not None:
        network.depth.encoding.fit_statistics(second_inputs)
        if "depth" in backbones and backbones["depth"].is_nin:
            network.depth.encoding.spread /= NIN_INPUT_STD
    required_parts = [part for part, backbone in backbones.items() if recipe.pretrained and not backbone.is_nin]
    origins = initialize_streams(network, architecture, backbones, required_parts, stage.init_sources)
    return InitializedNetwork(network, backbones, origins)


def build_parameter_groups(initialized: InitializedNetwork, recipe: SchneiderRecipe) -> list[dict[str, Any]]:
    """Return Muon's parameter groups. Checkpoints depend on the order of the groups and of their parameters."""
    network = initialized.network
    nin_first_weights: set[Tensor] = set()
    pretrained_weights: set[Tensor] = set()
    for part, stream in network.streams.items():
        if stream.stages is None:
            continue
        if initialized.backbones[part].is_nin:
            nin_first_weights.add(stream.stages.first_conv.weight)
        elif initialized.origins[part] != "random":
            pretrained_weights.update(stream.stages.parameters())
    heads = nn.ModuleList(network.get_classifiers()["segment"])
    if network.detection is not None:
        heads.append(network.detection)
    head_weights = set(heads.parameters())
    other_weights = set(network.parameters()) - nin_first_weights - head_weights - pretrained_weights

    def order_weights(weights: Container[Tensor]) -> list[nn.Parameter]:
        """Return `weights` in the order of `network.parameters()`."""
        return [weight for weight in network.parameters() if weight in weights]

    return [
        {"params": order_weights(other_weights), "peak_lr": recipe.learning_rate},
        # Depth is smooth, so without orthogonalization all first filters would converge to its local mean.
        {"params": order_weights(nin_first_weights), "peak_lr": recipe.learning_rate, "orthogonal": True},
        {"params": order_weights(head_weights), "peak_lr": recipe.learning_rate, "orthogonal": False},
        # Orthogonalizing a backbone's wide layers would take as long as the rest of the step.
        {"params": order_weights(pretrained_weights), "peak_lr": recipe.backbone_learning_rate, "orthogonal": False},
    ]


def _create_scheduler(
    recipe: SchneiderRecipe, stage: StageConfig, step_count: int | None, deadline: float
) -> Scheduler:
    """Return the scheduler that `recipe.schedule` names, or the linear one if there is no held-out split."""
    if recipe.schedule == "linear":
        return Scheduler(step_count, deadline)
    if not stage.data.is_held_out:
        log.warning("No frames are held out to detect a plateau, so the schedule is linear and of fixed length.")
        return Scheduler(step_count, deadline)
    if recipe.steps is None and recipe.epochs is None:
        step_count = None  # train until convergence or the deadline
    steps_per_epoch = math.ceil(stage.data.frame_count / recipe.batch_size)
    validation_interval = max(steps_per_epoch, _MIN_VALIDATION_INTERVAL)
    return PlateauScheduler(step_count, deadline, validation_interval=validation_interval, patience=recipe.patience)


def _sample_second_inputs(recipe: SchneiderRecipe, stage: StageConfig) -> Tensor:
    """Return a (frames, C, h, w) subsample of the second input, from frames with valid depth if there are any."""
    train = stage.data.train
    samples = list(train.samples)
    has_valid_depth = stage.data.statistics.frames["median_depth_m"] > 0
    if recipe.modality == "depth" and has_valid_depth.any():
        samples = [samples[index] for index in np.flatnonzero(has_valid_depth)]
    second_inputs = []
    for sample in sample_evenly(samples, _STATISTICS_FRAME_COUNT):
        frame = stage.frame_loader.read_frame(train, sample)
        view = get_full_view(frame.rgb.shape, stage.grid)
        inputs = build_sample(frame, view, stage.grid, recipe.grid_spec, is_flow=recipe.modality == "flow")
        second_input = inputs.get("auxiliary_input", inputs["depth_m"])
        # The copy releases the full-resolution tensor.
        second_inputs.append(second_input[:, ::_STATISTICS_PIXEL_STEP, ::_STATISTICS_PIXEL_STEP].clone())
    return torch.stack(second_inputs)


def _get_crop_grid(recipe: SchneiderRecipe, grid: Grid) -> Grid:
    """Return the grid of the training crops, limited to the input `grid`."""
    rows, columns = recipe.parse_crop() or grid
    return min(rows, grid[0]), min(columns, grid[1])
