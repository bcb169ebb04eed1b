"""Prepares training views for the color restorer, and degrades the color of some."""

import numpy as np
import torch

from depthfuse.config.depth_input import MeasuredDepth
from depthfuse.models.vit.color_restorer import detect_color_failure
from depthfuse.models.vit.config import PATCH_SIZE, VitRecipe
from depthfuse.structures import Frame
from depthfuse.training.augmentation import AugmentationParams, TrainingSample, crop_depth
from depthfuse.training.color_degradation import degrade_color
from depthfuse.training.depth_augmentation import augment_depth
from depthfuse.training.stage import StageConfig


def simulate_color_failure(
    recipe: VitRecipe,
    stage: StageConfig,
    sample: TrainingSample,
    frame: Frame,
    view: AugmentationParams,
    rng: np.random.Generator,
) -> None:
    """Degrade the `rgb` of a random view with the recipe's probability, and add the restorer's depth to `sample`."""
    depth_m = torch.zeros(1, *sample["rgb"].shape[1:])
    if recipe.restore_color and isinstance(stage.depth_input, MeasuredDepth):
        depth_m = crop_depth(frame, view, stage.grid, PATCH_SIZE)
    is_degraded = view.color_jitter is not None and rng.random() < recipe.color_failure_probability
    if recipe.color_failure_probability:
        sample["is_degraded"] = torch.tensor(is_degraded)
    if is_degraded:
        with torch.random.fork_rng(devices=[]):  # a cached view must be reproducible
            torch.default_generator.manual_seed(int(rng.integers(2**63)))
            depth_m = augment_depth(depth_m[None], recipe.max_holes, drop_probability=0)[0]
        sample["rgb"] = degrade_color(sample["rgb"], bool(depth_m.any()), rng)
    if recipe.restore_color:
        # A well-lit view gets zeros, so that runs with and without depth share its cached features.
        sample["restorer_depth_m"] = depth_m * detect_color_failure(sample["rgb"][None], depth_m[None])
