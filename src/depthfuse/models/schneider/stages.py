"""Plans the pretraining of the depth network: on coarse masks, and then on the training split's masks."""

from dataclasses import replace
from typing import cast

from depthfuse.config.recipe import Recipe
from depthfuse.datasets.dataset import UNSPLIT
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.loader import open_dataset
from depthfuse.errors import DepthfuseError
from depthfuse.models.schneider.config import SchneiderArchitecture, SchneiderRecipe
from depthfuse.models.schneider.training import initialize_network
from depthfuse.nn.backbones.cnn import NIN_WIDTH_FRACTIONS
from depthfuse.progress import log, suppress_logging
from depthfuse.training.config import TrainConfig
from depthfuse.training.data import TrainingData
from depthfuse.training.data_preparation import prepare_stage
from depthfuse.training.stage import PretrainingStage, StageConfig

_DEPTH_RECIPE = "schneider-depth"
# The depth recipe inherits all other keys from the fused recipe.
_NEVER_INHERITED_KEYS = {"name", "description", "task", "backbone", "classes"}
_INHERITED_IF_OVERRIDDEN_KEYS = {"crop", "batch_size"}
_DEFAULT_COARSE_SPLIT = "train_extra"  # Cityscapes' coarse annotations; a dataset need not have it
_STAGE_TIME_FRACTION = 0.15


def plan_depth_pretraining(
    recipe: SchneiderRecipe, stage: StageConfig, config: TrainConfig, deadline: float
) -> list[PretrainingStage]:
    """Return the stages "coarse" and "depth", as far as they apply, which train the depth network of `stage` alone."""
    if not _requires_pretraining(recipe, stage):
        return []
    has_coarse_stage = _has_coarse_stage(recipe, stage.data)
    has_depth_stage = recipe.has_color_input  # otherwise the main stage is that stage
    if not (has_coarse_stage or has_depth_stage):
        return []
    depth_recipe = _load_depth_recipe(recipe, config) if recipe.has_color_input else recipe
    config = replace(config, tasks=("segment",))
    if "segment" not in stage.data.tasks and not _has_masks(config, depth_recipe):
        log.warning("The dataset has no masks to pretrain the depth network on. --init MODEL:depth can supply one.")
        return []
    # Missing or incompatible weights of the main stage must stop the run now, and not after pretraining.
    # The random numbers that this draws affect no stage, because each one sets its seed.
    with suppress_logging():
        initialize_network(recipe, stage)

    depth_stages = {}
    if has_coarse_stage:
        depth_stages["coarse"] = _prepare_coarse_stage(depth_recipe, config, deadline)
    if has_depth_stage:
        with suppress_logging():  # the main stage has logged the warnings about these frames
            depth_stages["depth"] = prepare_stage(config, depth_recipe, deadline=deadline)
    return [
        PretrainingStage(
            name=name,
            description=f"the {recipe.modality} network alone",
            stage=_align_with_main_stage(depth_stage, stage),
            part="depth",
            time_fraction=_STAGE_TIME_FRACTION,
        )
        for name, depth_stage in depth_stages.items()
    ]


def _requires_pretraining(recipe: SchneiderRecipe, stage: StageConfig) -> bool:
    """Return whether `recipe` asks to pretrain a Network-in-Network that `--init` does not provide."""
    if not recipe.pretrain or recipe.backbone_names.get("depth") not in NIN_WIDTH_FRACTIONS:
        return False
    architectures = [source.model.config.architecture for source in stage.init_sources if source.provides_part("depth")]
    return not any(
        isinstance(architecture, SchneiderArchitecture)
        and architecture.depth_network == recipe.depth_network
        and architecture.modality == recipe.modality
        for architecture in architectures
    )


def _has_coarse_stage(recipe: SchneiderRecipe, data: TrainingData) -> bool:
    """Return whether `coarse_split` exists and is not a training split. Raise DepthfuseError for an invalid name."""
    additional_splits = [split for split in data.split_names if split not in ("train", "val", "test", UNSPLIT)]
    choices = [*additional_splits, "none"]
    if recipe.coarse_split not in (*choices, _DEFAULT_COARSE_SPLIT):
        raise DepthfuseError(
            f"--set coarse_split={recipe.coarse_split} is not an additional split of this dataset. "
            f"Choose from: {', '.join(choices)}."
        )
    is_training_split = any(sample.split == recipe.coarse_split for sample in data.train.samples)
    return recipe.coarse_split in data.split_names and not is_training_split


def _load_depth_recipe(recipe: SchneiderRecipe, config: TrainConfig) -> SchneiderRecipe:
    """Return the recipe of the depth network alone, with the settings that it inherits from the fused `recipe`."""
    excluded_keys = _NEVER_INHERITED_KEYS | (_INHERITED_IF_OVERRIDDEN_KEYS - config.overridden_keys)
    return cast(SchneiderRecipe, config.load_recipe(_DEPTH_RECIPE, recipe.model_dump(exclude=excluded_keys)))


def _has_masks(config: TrainConfig, recipe: Recipe) -> bool:
    """Return whether the dataset has mask annotations."""
    dataset = open_dataset(config.data_paths[0], config.get_read_options(recipe), Diagnostics())
    return "segment" in dataset.annotated_tasks


def _prepare_coarse_stage(recipe: SchneiderRecipe, config: TrainConfig, deadline: float) -> StageConfig:
    """Return the stage that trains on the recipe's `coarse_split`."""
    try:
        return prepare_stage(replace(config, train_split=recipe.coarse_split), recipe, deadline=deadline)
    except DepthfuseError as error:
        raise DepthfuseError(
            f"The stage `coarse` requires masks and {recipe.modality} in the split {recipe.coarse_split}. Complete "
            f"that split, or skip the stage with --set coarse_split=none. The error is:\n{error}"
        ) from None


def _align_with_main_stage(stage: StageConfig, main_stage: StageConfig) -> StageConfig:
    """Return `stage` with the grid of `main_stage`, and without training frames that `main_stage` holds out.

    A generated split depends on the task, so the one for masks can differ from the main stage's one for boxes.
    """
    data = stage.data
    if main_stage.data.is_held_out:
        held_out_images = {str(sample.rgb) for sample in main_stage.data.validation.samples}
        data = data.filter_train(lambda sample: str(sample.rgb) not in held_out_images)
    else:
        data = replace(data, is_held_out=False)
    return replace(stage, data=data, grid=main_stage.grid)
