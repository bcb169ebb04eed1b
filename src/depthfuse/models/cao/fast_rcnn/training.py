"""The objective and the training stages of Fast R-CNN and Faster R-CNN."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from depthfuse.config.depth_input import NoDepth
from depthfuse.config.input_grid import CNN_GRID, Grid, fit_grid_to_aspect
from depthfuse.errors import DepthfuseError
from depthfuse.io.disk_cache import DiskCache, get_or_compute
from depthfuse.models.cao.architecture import FastRcnnArchitecture
from depthfuse.models.cao.fast_rcnn.network import FastRcnnNetwork
from depthfuse.models.cao.fast_rcnn.rpn import ProposalNetwork, select_proposals
from depthfuse.models.cao.recipe import FastRcnnRecipe
from depthfuse.models.cao.roi_losses import compute_roi_loss, compute_rpn_loss, sample_regions
from depthfuse.models.cao.training import (
    TwoStreamObjective,
    apply_init_sources,
    build_architecture,
    build_training_setup,
    freeze_batch_norm,
    freeze_early_layers,
    get_pretrained_parts,
    resolve_stream_weights,
)
from depthfuse.nn.network import compute_weights_digest
from depthfuse.nn.preprocessing import resize_rgb_input
from depthfuse.nn.serialization import read_weights
from depthfuse.structures import Frame, RgbImage
from depthfuse.training.init_sources import InitSource
from depthfuse.training.setup import TrainingSetup
from depthfuse.training.stage import PretrainingStage, StageConfig, StageContext

_PRETRAINING_TIME_FRACTION = 0.3


class FastRcnnObjective(TwoStreamObjective[FastRcnnNetwork, FastRcnnRecipe]):
    """The loss on sampled regions. If the batch has no proposals, the RPN computes them and its loss is added."""

    def forward(self, batch: dict[str, Any]) -> Tensor:
        conv5_maps = self.network.compute_conv5(batch["rgb"], self.augment_second_input(batch["depth_m"]))
        rpn_loss: Tensor | float = 0.0
        proposals = batch.get("proposals")
        if proposals is None:
            rpn_output = self.network.run_rpn(batch["rgb"], conv5_maps)
            proposals = [
                select_proposals(rpn_output, image_index, self.recipe.training_proposals).unique(dim=0)
                for image_index in range(len(rpn_output.logits))
            ]
            rpn_loss = compute_rpn_loss(rpn_output, batch["boxes"])
        sampled_regions = [
            sample_regions(image_proposals, image_boxes, self.recipe.regions)
            for image_proposals, image_boxes in zip(proposals, batch["boxes"], strict=True)
        ]
        logits, offsets = self.network(conv5_maps, [regions.boxes_xyxy for regions in sampled_regions])
        return rpn_loss + compute_roi_loss(logits, offsets, sampled_regions)


class _FrozenProposalSource:
    """A `ProposalSource` that runs a frozen proposal network on whole frames, and caches the results."""

    reads_files = False

    def __init__(self, network: ProposalNetwork, grid: Grid, max_count: int) -> None:
        self._network = network
        self._grid = grid
        self._max_count = max_count
        self._cache = DiskCache("proposals")
        self._key_prefix = f"{compute_weights_digest(network)} {grid} {max_count}"

    def __call__(self, frame: Frame) -> NDArray[np.float32]:
        return get_or_compute(self._cache, self._key_prefix, self._compute_proposals, frame.rgb) * frame.box_scale

    @torch.no_grad()
    def _compute_proposals(self, rgb: RgbImage) -> NDArray[np.float32]:
        """Return up to `max_count` distinct normalized xyxy boxes."""
        height, width = rgb.shape[:2]
        grid = fit_grid_to_aspect(self._grid, width / height)
        image = resize_rgb_input(torch.tensor(rgb, device=self._network.colour.device), grid, CNN_GRID)
        return select_proposals(self._network(image), 0, self._max_count).unique(dim=0).cpu().numpy()


@dataclass(frozen=True)
class _ProposalCheckpoint:
    """A model of `--init` that contains an RGB-only proposal network."""

    source: InitSource
    backbone_name: str
    state_prefix: str  # of the proposal network's keys in the model's weights

    def load_into(self, network: ProposalNetwork) -> None:
        """Copy the saved weights into `network`."""
        saved_state = read_weights(self.source.model)
        network.load_state_dict({key: saved_state[self.state_prefix + key] for key in network.state_dict()})


def plan_proposal_pretraining(recipe: FastRcnnRecipe, stage: StageConfig) -> list[PretrainingStage]:
    """Return the stage that trains Fast R-CNN's proposal network, unless `--init` provides one."""
    if not recipe.uses_frozen_proposal_network or _find_proposal_checkpoint(recipe, stage.init_sources):
        return []
    resolve_stream_weights(recipe, stage.init_sources, "fc7")  # unavailable weights fail now, and not after this stage
    rgb_stage = replace(
        stage,
        recipe=recipe.model_copy(update={"name": "cao-faster-rcnn", "system": "faster-rcnn", "streams": "colour"}),
        depth_input=NoDepth(),
        frame_loader=replace(stage.frame_loader, estimator=None),
        init_sources=tuple(source for source in stage.init_sources if source.part == "colour"),
    )
    return [
        PretrainingStage(
            name="proposals",
            description="an RGB-only Faster R-CNN, for its proposal network",
            stage=rgb_stage,
            part="proposals",
            time_fraction=_PRETRAINING_TIME_FRACTION,
        )
    ]


def build_fast_rcnn_stage(recipe: FastRcnnRecipe, stage: StageConfig, context: StageContext) -> TrainingSetup:
    """Return the training setup of a Fast R-CNN or a Faster R-CNN."""
    weights = resolve_stream_weights(recipe, stage.init_sources, "fc7")
    fields = stage.get_architecture_fields()
    init_sources = stage.init_sources
    checkpoint = _find_proposal_checkpoint(recipe, init_sources) if recipe.uses_frozen_proposal_network else None
    if checkpoint is not None:
        fields["proposal_network"] = checkpoint.backbone_name
        if checkpoint.source.part:  # MODEL:proposals provides no other weights
            init_sources = tuple(source for source in init_sources if source is not checkpoint.source)

    architecture = build_architecture(FastRcnnArchitecture, recipe, weights, fields)
    network = FastRcnnNetwork(architecture, weights, recipe.dropout)
    origins = apply_init_sources(network, recipe, weights, init_sources)
    freeze_early_layers(network, recipe, get_pretrained_parts(origins))
    freeze_batch_norm(network, recipe, get_pretrained_parts(origins))
    network.to(context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    if checkpoint is not None:
        assert network.proposer is not None
        checkpoint.load_into(network.proposer)
        network.proposer.requires_grad_(False).eval()
        proposal_source = _FrozenProposalSource(network.proposer, stage.grid, recipe.training_proposals)
        stage = replace(stage, frame_loader=replace(stage.frame_loader, proposal_source=proposal_source))
    stage.frame_loader.fill_caches(stage.data.train, context.deadline)
    return build_training_setup(FastRcnnObjective(network, recipe, stage), stage, context, weights, origins)


def _find_proposal_checkpoint(recipe: FastRcnnRecipe, init_sources: Sequence[InitSource]) -> _ProposalCheckpoint | None:
    """Return the last of `init_sources` that has an RGB-only proposal network.

    Raise DepthfuseError if that network does not fit `recipe`, or if a source named as MODEL:proposals has none.
    """
    for source in reversed(init_sources):
        if not source.provides_part("proposals"):
            continue
        architecture = source.model.config.architecture
        if isinstance(architecture, FastRcnnArchitecture) and architecture.rgb_proposal_backbone:
            if (architecture.width, architecture.anchor_size) != (recipe.width, recipe.anchor_size):
                raise DepthfuseError(
                    f"--init {source} has a different width or anchor_size. Pass --set width={architecture.width} "
                    f"--set anchor_size={architecture.anchor_size:g}."
                )
            state_prefix = "proposer." if architecture.proposal_network else ""
            return _ProposalCheckpoint(source, architecture.rgb_proposal_backbone, state_prefix)
        if source.part:
            raise DepthfuseError(
                f"--init {source} has no RGB-only proposal network. Give a run of cao-fast-rcnn, or one of "
                "cao-faster-rcnn with --depth-source none."
            )
    return None
