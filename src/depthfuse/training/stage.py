"""The description of one training stage, which a recipe turns into a `TrainingSetup`."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from depthfuse.config.depth_input import DepthInput
from depthfuse.config.input_grid import Grid
from depthfuse.config.model_config import ModelConfig, WeightSource
from depthfuse.config.recipe import Recipe
from depthfuse.inference.depth_estimators import ModelDepthEstimator
from depthfuse.training.config import TrainConfig
from depthfuse.training.data import TrainingData
from depthfuse.training.frame_loader import FrameLoader
from depthfuse.training.init_sources import InitSource

if TYPE_CHECKING:
    import torch

DEFAULT_EPOCHS = 20
MIN_DEFAULT_STEPS = 300  # a small dataset trains for more than DEFAULT_EPOCHS


@dataclass(frozen=True, kw_only=True)
class StageConfig:
    """What one stage trains: a recipe, on data, from initial weights."""

    recipe: Recipe
    data: TrainingData
    grid: Grid
    depth_input: DepthInput
    frame_loader: FrameLoader
    init_sources: tuple[InitSource, ...] = ()
    borrowed_source: InitSource | None = None  # see `Recipe.find_borrowed_source`

    @property
    def step_count(self) -> int:
        """The number of optimizer steps in a run that has no time limit."""
        recipe = self.recipe
        if recipe.steps:
            return recipe.steps
        step_count = math.ceil((recipe.epochs or DEFAULT_EPOCHS) * self.data.frame_count / recipe.batch_size)
        return step_count if recipe.epochs else max(step_count, MIN_DEFAULT_STEPS)

    @property
    def pastes_objects(self) -> bool:
        """Whether random views get objects from other frames, which requires their masks."""
        # An external estimate would not be that of the composed image.
        has_masks = "instance" in self.data.tasks and self.frame_loader.estimator is None
        return has_masks and self.recipe.paste_probability > 0

    @property
    def inherited_digests(self) -> list[str]:
        """The digests of the frames on which the models that this stage builds on were trained."""
        return [digest for config in self._get_source_configs() for digest in config.frame_digests]

    @property
    def weight_sources(self) -> tuple[WeightSource, ...]:
        """The sources with terms of use whose weights the trained model or its estimator contains."""
        sources = (source for config in self._get_source_configs() for source in config.weight_sources)
        return tuple(dict.fromkeys(sources))

    def _get_source_configs(self) -> list[ModelConfig]:
        """Return the configs of the models of `--init`, of the borrowed model and of the depth estimator."""
        configs = [source.model.config for source in (*self.init_sources, self.borrowed_source) if source]
        if isinstance(self.frame_loader.estimator, ModelDepthEstimator):
            configs.append(self.frame_loader.estimator.model.config)
        return configs

    def get_architecture_fields(self) -> dict[str, Any]:
        """Return the fields of an `Architecture` that follow from the data, and not from the model family."""
        return {
            "mask_classes": self.data.mask_classes,
            "box_classes": self.data.box_classes,
            "depth_input": self.depth_input,
            "subset": self.recipe.classes != "all",
        }


@dataclass(frozen=True, kw_only=True)
class StageContext:
    """The conditions under which one stage runs."""

    config: TrainConfig
    device: torch.device
    step_count: int | None  # None if the time limit determines it
    deadline: float  # on the `time.monotonic` clock; infinite without a time limit
    cached_view_count: int | None = None  # from a checkpoint: the size of its feature cache, or 0 if it had none
    # Maps a view to its feature cache key. `compare` shares it, so that further seeds read no frame again.
    feature_keys: dict[tuple, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class PretrainingStage:
    """A stage that runs before the main one. Its model's `part` is appended to the next stage's `init_sources`."""

    name: str  # of its subdirectory in the run directory
    description: str  # for the log
    stage: StageConfig
    part: str
    time_fraction: float  # of the time that remains when pretraining starts
