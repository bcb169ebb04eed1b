"""The API function `train`."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

from depthfuse.config.model_store import SavedModel, find_model
from depthfuse.config.shareable_model import SHAREABLE_DIRECTORY, write_shareable_model
from depthfuse.io.hub import CONFIG_FILE
from depthfuse.options.choices import REPORT_FILE, parse_tasks
from depthfuse.options.declaration import expand_options
from depthfuse.options.training_commands import TrainOptions
from depthfuse.progress import log
from depthfuse.training import distributed
from depthfuse.training.config import TrainConfig, resolve_config
from depthfuse.training.data_preparation import concatenate_stages, prepare_stage
from depthfuse.training.init_sources import InitSource, parse_init_source
from depthfuse.training.loggers import open_logger
from depthfuse.training.run_directory import open_run
from depthfuse.training.run_state import Run
from depthfuse.training.saved_options import to_path_list
from depthfuse.training.stage import StageConfig
from depthfuse.training.time_budget import TimeBudget


@expand_options(TrainOptions)
def train(options: TrainOptions) -> dict[str, Any]:
    """Train a model on a dataset, validate it and save it.

    Returns:
        A dict with the run directory as `model`, its subdirectory without your images and paths as `shareable_model`,
        the report's path as `page`, the `tasks`, the `training` record, and the `scores` on the val split, which are
        None if `minutes` left no time for them.
    """
    start_time = time.monotonic()
    # These may be iterators, and are read more than once.
    options = replace(
        options, data=to_path_list(options.data), init=to_path_list(options.init), task=parse_tasks(options.task)
    )
    with distributed.init_process_group(), open_run("train", options) as run:
        if not run.is_finished:
            _execute_run(run, TimeBudget(start_time, run.options.minutes))
        model_config = distributed.run_on_rank_zero(partial(_finish_model, run)).config
    return {
        "model": str(run.directory),
        "shareable_model": str(run.directory / SHAREABLE_DIRECTORY),
        "page": str(run.directory / REPORT_FILE),
        "tasks": list(model_config.tasks),
        "training": model_config.training,
        "scores": model_config.scores,
    }


def _execute_run(run: Run[TrainOptions], budget: TimeBudget) -> None:
    """Resolve the options and `--init`, validate the datasets, and then train and validate the model."""
    config = resolve_config(run.options, run)
    init_sources = tuple(
        parse_init_source(argument, partial(run.pin_model, f"init-{index}"))
        for index, argument in enumerate(to_path_list(run.options.init))
    )
    if "backbone" not in config.overridden_keys:
        config = replace(config, recipe=config.recipe.adopt_backbone(init_sources))
    with open_logger(run.options.logger, run.directory) as logger:
        config = replace(config, logger=logger)
        stages = [prepare_stage(config, data_path=path, deadline=budget.deadline) for path in config.data_paths]
        stage = _set_source_models(concatenate_stages(stages), init_sources, config)
        # Imported late, so that invalid options or data are reported before PyTorch and Lightning load.
        from depthfuse.training.pipeline import train_and_validate

        train_and_validate(stage, config, budget)


def _finish_model(run: Run[TrainOptions]) -> SavedModel:
    """Return the run's model, after writing its shareable copy unless a finished run has that already."""
    saved = find_model(run.directory)
    if not (run.is_finished and (run.directory / SHAREABLE_DIRECTORY / CONFIG_FILE).exists()):
        write_shareable_model(saved)
    return saved


def _set_source_models(stage: StageConfig, init_sources: tuple[InitSource, ...], config: TrainConfig) -> StageConfig:
    """Return `stage` with the models that it builds on. If one was trained on val, that is no longer held out."""
    stage = replace(stage, init_sources=init_sources)
    stage = replace(stage, borrowed_source=stage.recipe.find_borrowed_source(stage, config))
    for source in stage.weight_sources:
        log.warning(
            "The model will contain weights of `%s`, whose training data is %s. %s %s",
            source.model,
            source.data,
            source.terms,
            _suggest_alternative(stage),
        )
    data = stage.data
    if stage.inherited_digests and data.is_held_out and data.validation.contains_any_digest(stage.inherited_digests):
        log.warning("Warning: A model that this one builds on was trained on val frames, so scores are optimistic.")
        return replace(stage, data=replace(data, is_held_out=False))
    return stage


def _suggest_alternative(stage: StageConfig) -> str:
    """Return the sentence that says how to train `stage` without the weights of other models."""
    if stage.init_sources:
        return "To train without them, omit --init, and for a dataset without depth pass --depth-source none."
    return "To train without them, pass --depth-source none."
