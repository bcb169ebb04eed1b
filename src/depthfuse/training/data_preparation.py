"""Validates a dataset as `check` does, and derives the configuration of a training stage from it."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from depthfuse.config.depth_input import (
    AuxiliaryModality,
    DepthInput,
    ExternalEstimate,
    MeasuredDepth,
    NoDepth,
    OwnEstimate,
)
from depthfuse.config.recipe import DataRequirements, Recipe
from depthfuse.dataset_check.depth_unit import validate_depth_unit
from depthfuse.dataset_check.input_size import select_input_size
from depthfuse.datasets.class_subsets import parse_class_subset, select_classes
from depthfuse.datasets.concat import ConcatDataset
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.validation.checks import DatasetValidation, validate_dataset
from depthfuse.datasets.validation.mask_values import format_void_summary
from depthfuse.errors import DepthfuseError
from depthfuse.inference.depth_estimators import DepthEstimator, open_depth_estimator
from depthfuse.io.depth_units import format_unit_report
from depthfuse.io.files import PathLike
from depthfuse.options.choices import DEFAULT_MODEL, DepthSource
from depthfuse.progress import log
from depthfuse.training.config import TrainConfig
from depthfuse.training.data import TrainingData
from depthfuse.training.frame_loader import FrameLoader
from depthfuse.training.stage import StageConfig


def prepare_stage(
    config: TrainConfig, recipe: Recipe | None = None, data_path: PathLike | None = None, deadline: float = math.inf
) -> StageConfig:
    """Read and validate one dataset, by default the first of `config`, and return the stage that trains on it."""
    recipe = recipe or config.recipe
    read_options = replace(config.get_read_options(recipe), deadline=deadline)
    diagnostics = Diagnostics(read_options.splits)
    validation = validate_dataset(
        data_path or config.data_paths[0], config.train_split, read_options, diagnostics, config.threads
    )
    estimator = _open_estimator(config, recipe, validation)
    if estimator is None:
        _report_missing_depth(config.depth_source, recipe, validation, diagnostics)
    if not (config.run.is_legacy or config.run.is_resumed):  # an earlier command has accepted the depth
        find_unit_model = partial(config.run.pin_model, "unit-check")
        validate_depth_unit(validation, diagnostics, config.threads, use_pytorch=True, find_model=find_unit_model)
    diagnostics.raise_on_errors()

    data = _split_training_data(validation)
    input_size = select_input_size(data.statistics, recipe, config.input_size)
    frame_loader = FrameLoader(estimator, recipe.create_proposal_source(config.options.proposals))
    if recipe.classes != "all":
        data = _select_class_subset(data, recipe.classes)
    stage = StageConfig(
        recipe=recipe,
        data=data,
        grid=input_size.grid,
        depth_input=select_depth_input(recipe.data_requirements, config.depth_source, data, estimator),
        frame_loader=frame_loader,
    )
    _read_precomputed_validation_files(stage)
    _log_summary(stage, input_size.summary)
    return stage


def select_depth_input(
    requirements: DataRequirements, depth_source: DepthSource, data: TrainingData, estimator: DepthEstimator | None
) -> DepthInput:
    """Decide what the network receives at its second input."""
    if requirements.modality == "infrared" or requirements.modality == "flow":
        return AuxiliaryModality(requirements.modality, int(data.statistics.frames["auxiliary_channels"].max()))
    if not requirements.depth_is_input or depth_source == "none":
        return NoDepth()
    if estimator is not None:
        return ExternalEstimate(estimator.kind)
    if requirements.estimates_missing_depth and (data.statistics.depth_summary is None or depth_source == "estimated"):
        return OwnEstimate()
    return MeasuredDepth()


def concatenate_stages(stages: list[StageConfig]) -> StageConfig:
    """Return the first stage, on the datasets of all. If any has held-out frames, only those are validated on."""
    if len(stages) == 1:
        return stages[0]
    parts = [stage.data for stage in stages]
    validated_parts = [part for part in parts if part.is_held_out] or parts
    train = ConcatDataset.from_datasets([part.train for part in parts])
    validation = ConcatDataset.from_datasets([part.validation for part in validated_parts])
    is_held_out = validated_parts[0].is_held_out
    if is_held_out and validation.contains_any_digest(train.compute_content_digests()):
        log.warning("Warning: One dataset trains on val frames of another, so the validation scores are optimistic.")
        is_held_out = False
    statistics = replace(
        parts[0].statistics,
        frames=np.concatenate([part.statistics.frames for part in parts]),
        depth_units=sorted({unit for part in parts for unit in part.statistics.depth_units}),
    )
    data = replace(
        parts[0],
        train=train,
        statistics=statistics,
        validation=validation,
        is_held_out=is_held_out,
        auto_split_datasets=tuple(dataset for part in parts for dataset in part.auto_split_datasets),
    )
    return replace(stages[0], data=data)


def _open_estimator(config: TrainConfig, recipe: Recipe, validation: DatasetValidation) -> DepthEstimator | None:
    """Return the requested estimator, or the default one if the recipe requires depth and the dataset has none."""
    lacks_required_depth = (
        recipe.data_requirements.requires_depth
        and config.depth_source == "auto"
        and "depth" not in validation.dataset.annotated_tasks
    )
    if not (lacks_required_depth or config.requests_estimator(recipe)):
        return None
    return open_depth_estimator(
        config.options.estimator or DEFAULT_MODEL,
        config.device,
        config.threads,
        use_cache=True,
        find_model=partial(config.run.pin_model, "estimator"),
    )


def _report_missing_depth(
    depth_source: DepthSource, recipe: Recipe, validation: DatasetValidation, diagnostics: Diagnostics
) -> None:
    """Add an error for the frames that have no depth file, if the recipe or `depth_source` requires one."""
    requirements = recipe.data_requirements
    needs_depth = validation.is_train
    if requirements.requires_depth and requirements.depth_is_input:
        needs_depth = needs_depth | validation.is_validation
    files = [sample.rgb for sample in validation.select_frames(needs_depth).samples if sample.depth is None]
    if requirements.requires_depth:
        problem = f"has no depth file, which the recipe {recipe.name} requires."
        diagnostics.add_for_files("error", files, problem, "Add it, or pass --depth-source estimated or none.")
    elif depth_source == "measured":
        problem = "has no depth file, and --depth-source measured requires one for each image."
        diagnostics.add_for_files("error", files, problem, "Add it, or use --depth-source auto.")


def _split_training_data(validation: DatasetValidation) -> TrainingData:
    """Divide a validated dataset into its training and validation frames."""
    if validation.is_auto_split:
        held_out_count = validation.is_validation.sum() if validation.is_held_out else 0
        log.info("The dataset has no split, so %d of its frames are held out as val.", held_out_count)
    statistics = validation.statistics.select(validation.is_train)
    box_only_indices = statistics.box_only_class_indices if "instance" in validation.tasks else ()
    return TrainingData(
        tasks=validation.tasks,
        train=validation.select_frames(validation.is_train),
        statistics=statistics,
        box_only_classes=tuple(validation.dataset.box_classes[index].name for index in box_only_indices),
        validation=validation.select_frames(validation.is_validation),
        is_held_out=validation.is_held_out,
        split_names=validation.split_names,
        auto_split_datasets=(validation.dataset,) if validation.is_auto_split else (),
    )


def _select_class_subset(data: TrainingData, classes: str) -> TrainingData:
    """Apply `--set classes=...`, which may also drop frames."""
    names = parse_class_subset(classes, data.train, data.tasks)
    train = select_classes(data.train, names, data.tasks)
    validation = select_classes(data.validation, names, data.tasks)
    if not (train.samples and validation.samples):
        raise DepthfuseError(f"--set classes={classes} leaves no training frames or no validation frames.")
    remaining_images = {str(sample.rgb) for sample in train.samples}
    data = data.filter_train(lambda sample: str(sample.rgb) in remaining_images)
    return replace(data, train=train, validation=validation)


def _read_precomputed_validation_files(stage: StageConfig) -> None:
    """Read the validation frames' depth maps and proposals, so that an invalid file fails before training."""
    estimator = stage.frame_loader.estimator if isinstance(stage.depth_input, ExternalEstimate) else None
    sources = [source for source in (estimator, stage.frame_loader.proposal_source) if source and source.reads_files]
    if not sources:
        return
    for sample in stage.data.validation.samples:
        frame = stage.data.validation.read(sample)
        for source in sources:
            source(frame)


def _log_summary(stage: StageConfig, input_size_summary: str) -> None:
    """Log the stage's tasks, frame count, input size, void value, depth unit and estimator."""
    data = stage.data
    log.info("Training for %s on %d frames.", ", ".join(data.tasks), data.frame_count)
    log.info(input_size_summary)
    if "segment" in data.tasks:
        log.info(format_void_summary(data.train))
    if data.statistics.depth_summary is not None:
        median_depth_m = data.statistics.depth_summary.median_m
        is_explicit = not data.statistics.is_unit_assumed
        log.info(format_unit_report(data.statistics.depth_units, is_explicit, median_depth_m))
    estimator = stage.frame_loader.estimator
    if estimator is not None:
        log.info("Depth is estimated by %s.", estimator.name)
        if data.train.contains_any_digest(estimator.frame_digests):
            log.info("It was trained on frames of this dataset, and is more accurate on them than on new ones.")
