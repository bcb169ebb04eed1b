"""The training stage of R-CNN: fine-tuning the streams, and then fitting the SVMs."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from depthfuse.errors import DepthfuseError
from depthfuse.io.disk_cache import DiskCache
from depthfuse.models.cao.architecture import RcnnArchitecture
from depthfuse.models.cao.backbones import AlexNetVggBackbone
from depthfuse.models.cao.rcnn.network import RcnnNetwork, warp_regions
from depthfuse.models.cao.rcnn.svm import train_svms
from depthfuse.models.cao.recipe import RcnnRecipe
from depthfuse.models.cao.roi_losses import compute_mean_cross_entropy, sample_regions
from depthfuse.models.cao.training import (
    TwoStreamObjective,
    apply_init_sources,
    build_architecture,
    build_training_setup,
    freeze_early_layers,
    get_pretrained_parts,
    resolve_stream_weights,
)
from depthfuse.nn.preprocessing import convert_to_rgb_array
from depthfuse.training.init_sources import InitSource
from depthfuse.training.setup import TrainingSetup
from depthfuse.training.stage import StageConfig, StageContext

# Fine-tuning and hard negative mining end at these fractions of the time that remains once proposals are computed.
_FINE_TUNING_TIME_FRACTION = 0.3
_MINING_TIME_FRACTION = 0.85


class RcnnObjective(TwoStreamObjective[RcnnNetwork, RcnnRecipe]):
    """The sum of each fine-tuned stream's cross-entropy on sampled regions, with classifiers that are not saved."""

    def __init__(self, network: RcnnNetwork, recipe: RcnnRecipe, stage: StageConfig) -> None:
        super().__init__(network, recipe, stage)
        self.classes = nn.ModuleDict()
        for part in recipe.tuned_parts:
            self.classes[part] = nn.Linear(network.streams[part].fc_width, 1 + len(stage.data.box_classes))

    def forward(self, batch: dict[str, Any]) -> Tensor:
        sampled_regions = [
            sample_regions(proposals, boxes, self.recipe.regions)
            for proposals, boxes in zip(batch["proposals"], batch["boxes"], strict=True)
        ]
        labels = torch.cat([regions.labels for regions in sampled_regions])
        stream_inputs = self.network.prepare_stream_inputs(batch["rgb"], self.augment_second_input(batch["depth_m"]))
        loss = torch.zeros((), device=labels.device, requires_grad=True)
        if not len(labels):
            return loss
        for part, classifier in self.classes.items():
            backbone = self.network.streams[part]
            crops = []
            for image, regions in zip(stream_inputs[part], sampled_regions, strict=True):
                boxes_xyxy = regions.boxes_xyxy.cpu().numpy()
                crops.append(warp_regions(convert_to_rgb_array(image.float()), boxes_xyxy, self.recipe.crop, backbone))
            logits = classifier(backbone.compute_crop_features(torch.cat(crops), "fc7"))
            loss = loss + compute_mean_cross_entropy(logits, labels)
        return loss

    def get_output_layers(self) -> list[nn.Module]:
        return [self.classes]


def build_rcnn_stage(recipe: RcnnRecipe, stage: StageConfig, context: StageContext) -> TrainingSetup:
    """Return the training setup of an R-CNN, whose `after_fit` trains the SVMs."""
    weights = resolve_stream_weights(recipe, stage.init_sources, "fc7")
    architecture = build_architecture(RcnnArchitecture, recipe, weights, stage.get_architecture_fields())
    network = RcnnNetwork(architecture, weights, recipe.dropout)
    origins = apply_init_sources(network, recipe, weights, stage.init_sources)
    for part, backbone in network.streams.items():
        if part not in recipe.tuned_parts:
            backbone.requires_grad_(False).eval()
    freeze_early_layers(network, recipe, [part for part in get_pretrained_parts(origins) if part in recipe.tuned_parts])
    trained_parts = [
        part
        for part in network.streams
        if part in recipe.tuned_parts or _was_tuned(part, architecture, stage.init_sources)
    ]
    _require_trained_fc_layers(network, recipe, trained_parts)
    network.to(context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    stage.frame_loader.fill_caches(stage.data.train, context.deadline)
    setup = build_training_setup(RcnnObjective(network, recipe, stage), stage, context, weights, origins)

    network.feature_cache = DiskCache("streams")
    now = time.monotonic()
    remaining_s = context.deadline - now
    mining_context = replace(context, deadline=now + _MINING_TIME_FRACTION * remaining_s)
    return replace(
        setup,
        record=setup.record | {"tuned_streams": trained_parts},
        loop_deadline=now + _FINE_TUNING_TIME_FRACTION * remaining_s,
        after_fit=partial(train_svms, network, recipe, stage, mining_context),
    )


def _was_tuned(part: str, architecture: RcnnArchitecture, init_sources: Sequence[InitSource]) -> bool:
    """Return whether the stream `part` is initialized from a model in which it was fine-tuned."""
    for source in reversed(init_sources):
        config = source.model.config
        if source.provides_part(part) and architecture.is_part_compatible(part, config.architecture):
            return part in config.training.get("tuned_streams", ())
    return False


def _require_trained_fc_layers(network: RcnnNetwork, recipe: RcnnRecipe, trained_parts: Sequence[str]) -> None:
    """Raise DepthfuseError if the SVMs would take the outputs of an fc6 or fc7 that has random weights."""
    if recipe.layer == "pool5":
        return
    for part, backbone in network.streams.items():
        if part not in trained_parts and not isinstance(backbone, AlexNetVggBackbone):
            raise DepthfuseError(
                f"{recipe.backbone_names[part]} has no pretrained {recipe.layer}, and the {part} stream is not "
                "fine-tuned. Pass --set layer=pool5, or --set tune=both."
            )
