"""The objective and the training stage of the segmenters."""

from typing import Any

import torch
from torch import Tensor

from depthfuse.models.cao.architecture import SegmentationArchitecture
from depthfuse.models.cao.recipe import SegmentationRecipe
from depthfuse.models.cao.segmentation.network import SegmentationNetwork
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
from depthfuse.nn.preprocessing import resize_nearest
from depthfuse.training.losses import compute_squared_log_error
from depthfuse.training.setup import TrainingSetup
from depthfuse.training.stage import StageConfig, StageContext


class SegmentationObjective(TwoStreamObjective[SegmentationNetwork, SegmentationRecipe]):
    """The loss of equation 14, with means over the pixels instead of both sums."""

    def forward(self, batch: dict[str, Any]) -> Tensor:
        depth_weight = self.recipe.depth_loss_weight
        depth_m = self.augment_second_input(batch["depth_m"])
        outputs = self.network(batch["rgb"], depth_m, predicts_depth=depth_weight > 0)
        with torch.autocast(batch["mask"].device.type, enabled=False):
            loss = self.compute_mask_loss(outputs["segment"], batch["mask"], self.recipe.loss)
            if "depth" not in outputs:
                return loss
            # `resize_nearest` resizes the first two axes.
            target_m = resize_nearest(batch["depth_m"].permute(2, 3, 0, 1), *outputs["depth"].shape[2:])
            return loss + depth_weight * compute_squared_log_error(outputs["depth"], target_m.permute(2, 3, 0, 1))


def build_segmentation_stage(recipe: SegmentationRecipe, stage: StageConfig, context: StageContext) -> TrainingSetup:
    """Return the training setup of a segmenter."""
    weights = resolve_stream_weights(recipe, stage.init_sources, recipe.layer)
    architecture = build_architecture(SegmentationArchitecture, recipe, weights, stage.get_architecture_fields())
    network = SegmentationNetwork(architecture, weights, recipe.dropout)
    origins = apply_init_sources(network, recipe, weights, stage.init_sources)
    freeze_early_layers(network, recipe, get_pretrained_parts(origins))
    freeze_batch_norm(network, recipe, get_pretrained_parts(origins))
    network.to(context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    stage.frame_loader.fill_caches(stage.data.train, context.deadline)
    return build_training_setup(SegmentationObjective(network, recipe, stage), stage, context, weights, origins)
