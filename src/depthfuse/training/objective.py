"""The base class of training objectives."""

from abc import ABC, abstractmethod
from typing import Any, Literal

import torch
from torch import Tensor, nn

from depthfuse.config.depth_input import MeasuredDepth
from depthfuse.config.recipe import DepthAugmentationRecipe
from depthfuse.training import losses
from depthfuse.training.depth_augmentation import augment_depth
from depthfuse.training.stage import StageConfig


class Objective(nn.Module, ABC):
    """A module that maps a batch to a scalar loss.

    Checkpoints store its state dict, so the attribute names of its submodules are saved keys.
    """

    class_weights: Tensor

    def __init__(self, stage: StageConfig) -> None:
        super().__init__()
        pixel_counts = [stage.data.statistics.mask_pixels[category.id] for category in stage.data.mask_classes]
        class_weights = losses.compute_class_weights(torch.tensor(pixel_counts, dtype=torch.float64))
        self.register_buffer("class_weights", class_weights, persistent=False)
        self._stage = stage

    @abstractmethod
    def forward(self, batch: dict[str, Any]) -> Tensor:
        """Return the loss of `batch`, as `TrainingDataset.collate` builds it."""

    def augment_second_input(self, second_input: Tensor) -> Tensor:
        """Apply the recipe's depth augmentation to measured depth. Return any other input unchanged."""
        recipe = self._stage.recipe
        if not (isinstance(recipe, DepthAugmentationRecipe) and isinstance(self._stage.depth_input, MeasuredDepth)):
            return second_input
        if not (recipe.max_holes or recipe.no_depth_share):
            return second_input
        return augment_depth(second_input, recipe.max_holes, recipe.no_depth_share)

    def compute_mask_loss(self, logits: Tensor, mask: Tensor, kind: Literal["plain", "balanced"]) -> Tensor:
        """Return the segmentation loss that the recipe's `loss` key selects."""
        if kind == "plain":
            return losses.compute_cross_entropy(logits, mask)
        return losses.compute_segmentation_loss(logits, mask, self.class_weights)
