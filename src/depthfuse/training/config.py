"""Validates the options of `train`, and resolves them into the configuration that all stages share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, get_args

from depthfuse.config.input_grid import parse_size
from depthfuse.config.recipe import InputSizeOptions, Recipe
from depthfuse.config.recipe_loader import load_recipe
from depthfuse.datasets.config import DatasetReadOptions
from depthfuse.datasets.loader import parse_split_names
from depthfuse.errors import DepthfuseError, require_choice, require_positive
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.files import PathLike
from depthfuse.options.choices import DepthSource, Task, parse_gpu_index, parse_tasks
from depthfuse.options.training_commands import TrainOptions
from depthfuse.training import distributed
from depthfuse.training.run_state import Run
from depthfuse.training.saved_options import to_path_list

if TYPE_CHECKING:
    from lightning.fabric.loggers import Logger

_MAX_SEED = 2**32 - 1


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The resolved options of one training run. An option that needs no resolution is read from `options`."""

    options: TrainOptions
    run: Run
    recipe: Recipe
    data_paths: list[PathLike]
    tasks: tuple[Task, ...]  # from `--task`; empty if the recipe or the data decides
    train_split: str
    depth_format: DepthFormat
    depth_source: DepthSource
    input_size: InputSizeOptions
    device: str  # of this process
    threads: int | None  # of this process
    seed: int
    logger: Logger | None = None

    @property
    def overridden_keys(self) -> frozenset[str]:
        """The recipe keys that `--set` names."""
        return self.input_size.overridden_keys

    def load_recipe(self, name: str, overrides: Mapping[str, object] | None = None) -> Recipe:
        """Return a recipe as it was defined when the run started."""
        return load_recipe(name, overrides, self.run.recipe_definitions)

    def requests_estimator(self, recipe: Recipe) -> bool:
        """Return whether the options ask for an estimator's output instead of the dataset's depth."""
        if self.options.estimator is not None:
            return True
        return recipe.data_requirements.requires_depth and self.depth_source == "estimated"

    def get_read_options(self, recipe: Recipe) -> DatasetReadOptions:
        """Return the options with which the training and validation splits are opened for `recipe`."""
        requirements = recipe.data_requirements
        modality = None if self.requests_estimator(recipe) else requirements.modality
        return DatasetReadOptions(
            splits=parse_split_names(f"{self.train_split}+val"),
            tasks=self.tasks or recipe.default_tasks,
            depth_format=self.depth_format,
            void=self.options.void,
            camera=self.options.camera,
            modality=modality or "none",
            merge_cityscapes_boxes=requirements.merge_cityscapes_boxes,
            is_legacy_run=self.run.is_legacy,
        )


def resolve_config(options: TrainOptions, run: Run) -> TrainConfig:
    """Return the configuration for `options`. Raise DepthfuseError for an invalid value or combination."""
    _validate_values(options)
    recipe = _load_run_recipe(options, run)
    grid = None if options.size is None else parse_size(options.size, recipe.grid_spec)
    requested_tasks = parse_tasks(options.task)
    tasks = requested_tasks or recipe.default_tasks
    _validate_inputs(options, recipe)
    _validate_dataset_count(options, tasks)
    depth_source = options.depth_source if options.estimator is None else "estimated"
    return TrainConfig(
        options=options,
        run=run,
        data_paths=to_path_list(options.data),
        tasks=requested_tasks,
        train_split=options.train_split,
        depth_format=DepthFormat.from_options(options),
        depth_source=depth_source,
        input_size=InputSizeOptions(grid, frozenset(options.settings or ()), options.minutes),
        device=distributed.select_local_device(options.device),
        threads=distributed.select_thread_count(options.threads),
        seed=options.seed,
        recipe=recipe.apply_options(tasks, depth_source),
    )


def _validate_values(options: TrainOptions) -> None:
    """Reject each option whose value is invalid, whatever the other options are."""
    require_positive("--minutes", options.minutes)
    require_positive("--epochs", options.epochs)
    require_positive("--threads", options.threads)
    require_choice("--depth-source", options.depth_source, get_args(DepthSource))
    parse_gpu_index(options.device)
    if not 0 <= options.seed <= _MAX_SEED:
        raise DepthfuseError(f"--seed {options.seed} is out of range. Give a number from 0 to {_MAX_SEED}.")


def _load_run_recipe(options: TrainOptions, run: Run) -> Recipe:
    """Return the recipe with `--set` and `--epochs` applied, and a batch size that the processes can divide."""
    overrides = dict(options.settings or {})
    if options.epochs:
        overrides["epochs"] = options.epochs
    recipe = load_recipe(options.recipe, overrides, run.recipe_definitions)
    if sum(length is not None for length in (options.minutes, recipe.epochs, recipe.steps)) > 1:
        raise DepthfuseError("Give only one of --minutes, --epochs and --set steps=N.")
    padding = -recipe.batch_size % distributed.get_world_size()
    return recipe.model_copy(update={"batch_size": recipe.batch_size + padding})


def _validate_inputs(options: TrainOptions, recipe: Recipe) -> None:
    """Reject `--estimator` and `--proposals` where they do not apply."""
    excludes_estimator = options.depth_source in ("measured", "none") or "depth" in parse_tasks(options.task)
    if options.estimator is not None and excludes_estimator:
        raise DepthfuseError(
            "--estimator cannot be combined with --depth-source measured or none, or with --task depth."
        )
    if options.proposals is not None and not recipe.data_requirements.uses_proposals:
        raise DepthfuseError(f"The recipe {recipe.name} takes no region proposals. Omit --proposals.")


def _validate_dataset_count(options: TrainOptions, tasks: tuple[Task, ...]) -> None:
    """Require one dataset, or for the task depth alone several without `--depth-unit` and `--camera`."""
    dataset_count = len(to_path_list(options.data))
    if dataset_count == 0 or (dataset_count > 1 and tasks != ("depth",)):
        raise DepthfuseError(
            f"Give one dataset, not {dataset_count}. Several can be combined only if depth is the only task."
        )
    if dataset_count > 1 and (options.depth_unit is not None or options.camera is not None):
        raise DepthfuseError(
            "--depth-unit and --camera would apply to all these datasets. Set them in each one's dataset.yaml."
        )
