"""The models that `compare` trains: one recipe with each depth source, or several recipes.

All of them have the same tasks, classes and step count.
"""

from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, cast, get_args

from depthfuse.config.recipe import Recipe
from depthfuse.config.recipe_loader import load_recipe
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.loader import open_dataset, resolve_splits
from depthfuse.errors import DepthfuseError, require_choice
from depthfuse.options.choices import DEFAULT_MODEL, DepthSource, Task, parse_list, parse_tasks
from depthfuse.options.training_commands import CompareOptions, RunOptions, TrainOptions
from depthfuse.progress import suppress_logging
from depthfuse.training.config import TrainConfig, resolve_config
from depthfuse.training.data import TrainingData
from depthfuse.training.data_preparation import prepare_stage
from depthfuse.training.run_state import Run
from depthfuse.training.stage import StageConfig


@dataclass(frozen=True)
class Variant:
    """One of the compared models, which is trained once per seed."""

    name: str
    stage: StageConfig
    config: TrainConfig

    @property
    def has_precomputed_inputs(self) -> bool:
        """Whether the model takes depth maps or optical flow that another tool has computed from the images."""
        estimator = self.stage.frame_loader.estimator
        reads_maps = estimator is not None and estimator.reads_files
        return reads_maps or self.stage.recipe.data_requirements.modality == "flow"


class _VariantSpec(NamedTuple):
    """One RECIPE:SOURCE entry of `--recipe`."""

    recipe_name: str
    depth_source: str


def is_depth_ablation(options: CompareOptions) -> bool:
    """Return whether `options` name one recipe, whose depth sources are then compared."""
    return len(parse_list(options.recipe)) == 1


def prepare_variants(run: Run[CompareOptions]) -> list[Variant]:
    """Validate the dataset for each variant, and return the variants. The first is the baseline."""
    options = run.options
    specs = _parse_specs(options)
    recipes = {spec.recipe_name: load_recipe(spec.recipe_name, definitions=run.recipe_definitions) for spec in specs}
    baseline_recipe = recipes[specs[0].recipe_name]
    _require_known_settings(run, list(recipes.values()))
    annotated_tasks = _read_annotated_tasks(run, baseline_recipe)
    tasks = _select_tasks(options, list(recipes.values()), annotated_tasks)
    has_depth = "depth" in annotated_tasks
    if is_depth_ablation(options):
        specs_by_name = _expand_depth_sources(specs[0], baseline_recipe, tasks, has_depth)
    else:
        specs_by_name = _name_recipe_specs(specs)

    variants: list[Variant] = []
    for name, spec in specs_by_name.items():
        train_options = _build_variant_options(options, recipes[spec.recipe_name], spec, tasks, has_depth)
        with suppress_logging() if variants else nullcontext():  # the dataset's warnings are logged once
            config = resolve_config(train_options, run)
            stage = prepare_stage(config)
        baseline_stage = variants[0].stage if variants else stage
        if _get_targets(stage.data) != _get_targets(baseline_stage.data):
            raise DepthfuseError(
                f"{name} and {variants[0].name} have different classes or tasks, and are not comparable."
            )
        recipe = stage.recipe.model_copy(update={"steps": baseline_stage.step_count, "epochs": None})
        variants.append(Variant(name, replace(stage, recipe=recipe), config))
    _require_disjoint_splits(variants[0].stage.data, options.split)
    return variants


def _parse_specs(options: CompareOptions) -> list[_VariantSpec]:
    """Parse the RECIPE[:SOURCE] entries of `--recipe`. Raise DepthfuseError for a duplicate."""
    specs = []
    for text in parse_list(options.recipe):
        recipe_name, _, depth_source = text.partition(":")
        specs.append(_VariantSpec(recipe_name, depth_source or "auto"))
    if len(set(specs)) < len(specs):
        raise DepthfuseError(
            "A recipe is named twice. To compare its depth sources, write NAME:none and NAME:measured."
        )
    return specs


def _require_known_settings(run: Run[CompareOptions], recipes: list[Recipe]) -> None:
    """Raise DepthfuseError, which lists the first recipe's keys, if no recipe has one of the keys of `--set`."""
    unknown_keys = set(run.options.settings or ()).difference(*(type(recipe).model_fields for recipe in recipes))
    if unknown_keys:
        load_recipe(recipes[0].name, dict.fromkeys(unknown_keys), run.recipe_definitions)


def _build_train_options(options: CompareOptions, recipe_name: str) -> TrainOptions:
    """Return the options of `train` that equal `options` wherever both commands have them."""
    shared_values = {field.name: getattr(options, field.name) for field in fields(RunOptions)}
    return TrainOptions(options.data, recipe=recipe_name, **shared_values)


def _read_annotated_tasks(run: Run[CompareOptions], recipe: Recipe) -> tuple[Task, ...]:
    """Open the dataset as `recipe` would, and return the tasks that it has annotations for."""
    train_options = replace(_build_train_options(run.options, recipe.name), settings=None, estimator=None)
    read_options = resolve_config(train_options, run).get_read_options(recipe)
    return tuple(open_dataset(run.options.data, read_options, Diagnostics()).annotated_tasks)


def _select_tasks(
    options: CompareOptions, recipes: list[Recipe], annotated_tasks: tuple[Task, ...]
) -> tuple[Task, ...]:
    """Return the tasks of `--task`, else those of the first recipe that has defaults, else the annotated ones."""
    for tasks in (parse_tasks(options.task), *(recipe.default_tasks for recipe in recipes)):
        if tasks:
            return tasks
    # As an auxiliary loss, depth would also help the RGB-only baseline. Not every recipe has an instance head.
    return tuple(task for task in annotated_tasks if task in ("segment", "detect"))


def _expand_depth_sources(
    spec: _VariantSpec, recipe: Recipe, tasks: tuple[Task, ...], has_depth: bool
) -> dict[str, _VariantSpec]:
    """Return one recipe's variants by name: without depth, with estimated depth, and with measured depth."""
    if spec.depth_source != "auto":
        raise DepthfuseError(
            f"A single recipe is trained with each depth source. Write --recipe {recipe.name}, or name a second one."
        )
    if not tasks or "depth" in tasks:
        raise DepthfuseError(
            "The effect of depth is measured on masks or boxes. Give data that has some, and no --task depth."
        )
    if recipe.data_requirements.modality != "depth":
        raise DepthfuseError(
            f"The recipe {recipe.name} takes no depth, so it has no depth variants. Name a second recipe, or another."
        )
    # These names are values in compare.json, and the prefixes of the runs' directories.
    depth_sources = {"colour only": "none", "estimated depth": "estimated"}
    if has_depth:
        depth_sources["measured depth"] = "auto"
    return {name: _VariantSpec(recipe.name, depth_source) for name, depth_source in depth_sources.items()}


def _name_recipe_specs(specs: list[_VariantSpec]) -> dict[str, _VariantSpec]:
    """Return `specs` by their names, which are RECIPE or RECIPE:SOURCE."""
    for spec in specs:
        require_choice("The source in --recipe NAME:SOURCE,", spec.depth_source, get_args(DepthSource))
    return {spec.recipe_name if spec.depth_source == "auto" else ":".join(spec): spec for spec in specs}


def _build_variant_options(
    options: CompareOptions, recipe: Recipe, spec: _VariantSpec, tasks: tuple[Task, ...], has_depth: bool
) -> TrainOptions:
    """Return one variant's options, with only the settings that its recipe has."""
    requirements = recipe.data_requirements
    settings = {key: value for key, value in (options.settings or {}).items() if key in type(recipe).model_fields}
    lacks_depth = spec.depth_source == "auto" and not has_depth and requirements.modality == "depth"
    estimator = None
    if spec.depth_source == "estimated" or lacks_depth:
        estimator = options.estimator
        # Such a recipe would otherwise borrow weights from the default model, which the baseline does not get.
        if estimator is None and not has_depth and requirements.estimates_missing_depth:
            estimator = DEFAULT_MODEL
    return replace(
        _build_train_options(options, recipe.name),
        depth_source=cast(DepthSource, spec.depth_source),
        task=tasks,
        settings={**settings, **recipe.comparison_settings},
        estimator=estimator,
    )


def _get_targets(data: TrainingData) -> tuple[object, ...]:
    return data.tasks, data.mask_classes, data.box_classes


def _require_disjoint_splits(data: TrainingData, evaluation_split: str) -> None:
    """Raise DepthfuseError if `evaluation_split` includes a training split."""
    available_splits = data.auto_split_datasets[0].splits if data.auto_split_datasets else data.split_names
    training_splits = {sample.split for sample in data.train.samples}
    if not training_splits.isdisjoint(resolve_splits(data.train, evaluation_split, available_splits)):
        raise DepthfuseError(
            f"The models would be trained on {evaluation_split}, and scored on it. Change --split or --train-split."
        )
