"""What a recipe builds for one training stage."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from depthfuse.config.architecture import Architecture
from depthfuse.nn.network import Network
from depthfuse.training.lr_schedulers import Scheduler
from depthfuse.training.objective import Objective
from depthfuse.training.torch_datasets import TrainingDataset


@dataclass(frozen=True, kw_only=True)
class TrainingSetup:
    """All that the training loop needs from a model family."""

    network: Network
    architecture: Architecture
    objective: Objective
    dataset: TrainingDataset
    optimizer: Optimizer  # each parameter group has a `peak_lr`, which the scheduler's factor multiplies
    # Takes the loop's deadline. It is called immediately before the loop, because a scheduler starts its clock.
    create_scheduler: Callable[[float], Scheduler]
    backbone: str | None
    backbone_sha256: str | None
    record: dict[str, Any]  # entries for `training` in config.json
    loop_deadline: float = math.inf  # set it to leave time for `after_fit`
    after_fit: Callable[[], dict[str, Any]] | None = None  # fits remaining weights, and returns more of `record`
    write_artifacts: Callable[[Path], None] | None = None  # writes additional files into the model's directory
