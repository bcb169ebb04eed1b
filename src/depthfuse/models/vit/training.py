"""Builds the objective, the dataset and the optimizer of a ViT recipe's training stage."""

import math
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from depthfuse.config.depth_input import ExternalEstimate, MeasuredDepth
from depthfuse.errors import DepthfuseError
from depthfuse.models.vit.backbone_loader import load_backbone
from depthfuse.models.vit.config import VitArchitecture, VitRecipe
from depthfuse.models.vit.frozen_encoder import FrozenBlockEncoder
from depthfuse.models.vit.initialization import build_initial_network
from depthfuse.models.vit.instance_loss import compute_instance_loss
from depthfuse.models.vit.losses import compute_detection_loss
from depthfuse.models.vit.network import VitNetwork
from depthfuse.nn.network import NetworkOutputs
from depthfuse.training.depth_augmentation import augment_depth
from depthfuse.training.feature_cache import build_cached_dataset, uses_feature_cache
from depthfuse.training.losses import compute_depth_loss, compute_segmentation_loss
from depthfuse.training.lr_schedulers import Scheduler
from depthfuse.training.muon import create_muon
from depthfuse.training.objective import Objective
from depthfuse.training.setup import TrainingSetup
from depthfuse.training.stage import StageConfig, StageContext
from depthfuse.training.torch_datasets import OnlineDataset

_DEPTH_LOSS_WEIGHT = 3.0


class VitObjective(Objective):
    """The sum of the losses of all trained heads. A batch has either `rgb` or cached backbone `features`."""

    def __init__(
        self, network: VitNetwork, architecture: VitArchitecture, stage: StageConfig, frozen_block_count: int
    ) -> None:
        super().__init__(stage)
        self.network = network
        self._architecture = architecture
        self._recipe = cast(VitRecipe, stage.recipe)
        self._frozen_block_count = frozen_block_count

    def forward(self, batch: dict[str, Any]) -> Tensor:
        features = batch["features"] if "features" in batch else self._compute_frozen_features(batch)
        depth_m = batch["depth_m"]
        depth_input = self._build_depth_input(depth_m)
        outputs = self.network(features, depth_input, self._frozen_block_count, batch.get("is_degraded"))

        loss = torch.zeros((), device=depth_m.device)
        with torch.autocast(depth_m.device.type, enabled=False):
            if "segment" in outputs:
                loss = loss + compute_segmentation_loss(outputs["segment"], batch["mask"], self.class_weights)
            if "detect" in outputs:
                loss = loss + self._compute_object_loss(outputs, batch)
            if self._architecture.depth_head == "trained":
                loss = loss + _DEPTH_LOSS_WEIGHT * compute_depth_loss(outputs["depth"], depth_m)
        return loss

    def _compute_frozen_features(self, batch: dict[str, Any]) -> Tensor:
        """Return the features that a cached batch would have. They have a gradient only if the restorer is trained."""
        rgb = batch["rgb"]
        if self.network.restorer is not None:
            rgb, _ = self.network.restorer(rgb.float(), batch["restorer_depth_m"])
        return self.network.backbone.forward_frozen(rgb, self._frozen_block_count)

    def _compute_object_loss(self, outputs: NetworkOutputs, batch: dict[str, Any]) -> Tensor:
        """Return the loss of the detection head, plus that of the instance head if there is one."""
        boxes = batch["boxes"]
        instance_map = batch.get("instance_map")
        loss, assignment = compute_detection_loss(outputs["detect"], boxes, batch["has_boxes"], instance_map)
        if self.network.instances is None:
            return loss
        return loss + compute_instance_loss(self.network.instances, outputs, assignment, boxes, batch["instance_map"])

    def _build_depth_input(self, depth_m: Tensor) -> Tensor:
        """Return the network's depth input for a batch's depth. With zeros, the network uses only its own estimate."""
        match self._architecture.depth_input:
            case MeasuredDepth():
                return augment_depth(depth_m, self._recipe.max_holes, self._recipe.no_depth_share)
            case ExternalEstimate():
                return depth_m
        return torch.zeros_like(depth_m)


def build_vit_stage(recipe: VitRecipe, stage: StageConfig, context: StageContext) -> TrainingSetup:
    """Return the setup of `stage`. In cached mode, this also computes the frozen features of the training frames."""
    backbone, backbone_sha256 = load_backbone(recipe.backbone)
    uses_cache = uses_feature_cache(recipe.mode, context.device)
    tuned_block_count = _resolve_tuned_block_count(recipe, backbone.block_count, uses_cache)
    frozen_block_count = backbone.block_count - tuned_block_count
    network, architecture = build_initial_network(
        recipe, stage, context.config, backbone, backbone_sha256, tuned_block_count
    )
    network.to(context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    # The gradient reaches the restorer at almost no cost if it already passes through every block.
    if network.restorer is not None and frozen_block_count == 0 and not uses_cache:
        network.restorer.requires_grad_()

    cached_dataset = None
    if uses_cache:
        encoder = FrozenBlockEncoder(
            backbone, backbone_sha256, frozen_block_count, stage.grid, recipe.cache_int8, network.restorer
        )
        cached_dataset = build_cached_dataset(
            stage,
            context,
            encoder,
            views=_resolve_view_count(recipe, stage),
            cache_gb=recipe.cache_gb,
            is_thread_safe=context.device.type == "cpu",
        )
    if cached_dataset is None:  # otherwise the feature cache has read each frame that training uses
        stage.frame_loader.fill_caches(stage.data.train, context.deadline)
    backbone_path = Path(recipe.backbone)
    return TrainingSetup(
        network=network,
        architecture=architecture,
        objective=VitObjective(network, architecture, stage, frozen_block_count),
        dataset=OnlineDataset(stage, context.config.seed) if cached_dataset is None else cached_dataset,
        optimizer=create_muon(_build_parameter_groups(network, recipe), recipe, context.device),
        create_scheduler=partial(Scheduler, context.step_count),
        backbone=str(backbone_path.resolve()) if backbone_path.is_dir() else recipe.backbone,
        backbone_sha256=backbone_sha256,
        record={
            "mode": "live" if cached_dataset is None else "cached",
            "views": None if cached_dataset is None else cached_dataset.views_per_frame,
            "tuned_blocks": tuned_block_count,
        },
    )


def _resolve_view_count(recipe: VitRecipe, stage: StageConfig) -> int:
    """Return the number of cached views of each frame. Pasting makes many views of a small dataset distinct."""
    if not stage.pastes_objects:
        return recipe.views
    return max(recipe.views, math.ceil(recipe.min_pasted_views / stage.data.frame_count))


def _resolve_tuned_block_count(recipe: VitRecipe, block_count: int, uses_cache: bool) -> int:
    """Return the number of final backbone blocks whose adapters are trained."""
    if recipe.tuned_blocks == "auto":
        return 0 if uses_cache else block_count // 2
    if recipe.tuned_blocks > block_count:
        raise DepthfuseError(
            f"--set tuned_blocks={recipe.tuned_blocks} is out of range: the backbone has {block_count} blocks."
        )
    return recipe.tuned_blocks


def _build_parameter_groups(network: VitNetwork, recipe: VitRecipe) -> list[dict[str, Any]]:
    """Return the optimizer's groups: the classifiers, the adapters and the restorer, and all other parameters."""

    def get_trainable_parameters(*modules: nn.Module) -> list[nn.Parameter]:
        return [parameter for module in modules for parameter in module.parameters() if parameter.requires_grad]

    classifier_layers = [layer for layers in network.get_classifiers().values() for layer in layers]
    classifier_parameters = get_trainable_parameters(*classifier_layers)
    adapter_parameters = get_trainable_parameters(network.backbone)
    if network.restorer is not None:
        adapter_parameters += get_trainable_parameters(network.restorer)
    grouped_parameters = {*classifier_parameters, *adapter_parameters}
    other_parameters = [
        parameter for parameter in get_trainable_parameters(network) if parameter not in grouped_parameters
    ]
    return [
        {"params": other_parameters, "peak_lr": recipe.learning_rate},
        {"params": classifier_parameters, "peak_lr": recipe.learning_rate, "orthogonal": False},
        {"params": adapter_parameters, "peak_lr": recipe.adapter_learning_rate},
    ]
