"""The optimizer and the learning rate schedule that a recipe's `optimiser` and `schedule` select."""

from typing import Any

import torch
from torch.optim import SGD, Optimizer

from depthfuse.models.cao.recipe import CaoRecipe
from depthfuse.training.lr_schedulers import Scheduler, StepScheduler
from depthfuse.training.muon import create_muon
from depthfuse.training.stage import DEFAULT_EPOCHS, MIN_DEFAULT_STEPS, StageConfig

_SGD_MOMENTUM = 0.9


def create_optimizer(recipe: CaoRecipe, parameter_groups: list[dict[str, Any]], device: torch.device) -> Optimizer:
    """Return SGD with momentum, or Muon. Each of `parameter_groups` has its `peak_lr`."""
    if recipe.optimiser == "sgd":
        return SGD(parameter_groups, recipe.learning_rate, _SGD_MOMENTUM, weight_decay=recipe.weight_decay)
    return create_muon(parameter_groups, recipe, device)


def create_scheduler(recipe: CaoRecipe, stage: StageConfig, step_count: int | None, deadline: float) -> Scheduler:
    """Return the linear schedule, or one that multiplies the rate by `drop_factor` every `drop_every` epochs."""
    if recipe.schedule == "linear":
        return Scheduler(step_count, deadline)
    # A small dataset trains for more than DEFAULT_EPOCHS, so its drops are spaced proportionally further apart.
    steps_per_epoch = max(stage.data.frame_count / recipe.batch_size, MIN_DEFAULT_STEPS / DEFAULT_EPOCHS)
    return StepScheduler(
        step_count,
        deadline,
        step_size=recipe.drop_every * steps_per_epoch,
        gamma=recipe.drop_factor,
        nominal_steps=stage.step_count,
    )
