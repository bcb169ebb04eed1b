"""The order of a run: the pretraining stages, the main stage, validation and the report."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from depthfuse.config.model_store import SavedModel
from depthfuse.datasets.splits import save_split
from depthfuse.options.choices import REPORT_FILE
from depthfuse.progress import log
from depthfuse.reports.evaluation_report import write_training_report
from depthfuse.training import distributed, validation
from depthfuse.training.config import TrainConfig
from depthfuse.training.history import read_history
from depthfuse.training.init_sources import InitSource
from depthfuse.training.stage import StageConfig
from depthfuse.training.stage_runner import StageRunner
from depthfuse.training.time_budget import TimeBudget


def train_and_validate(stage: StageConfig, config: TrainConfig, budget: TimeBudget) -> None:
    """Train all stages into the run's directory, validate the model if time remains, and write the report."""
    reserved_s = 0.0
    if budget.minutes is not None:
        cost = validation.measure_validation_cost(stage)
        reserved_s = cost.compute_reserve_s(budget.deadline - time.monotonic())
    saved = train_stages(stage, config, config.run.directory, budget, reserved_s)

    log.info("The model is saved in %s. Scoring it.", saved.directory)
    result = validation.validate_model(saved, stage, config, budget.deadline)
    if result is None:
        log.warning("--minutes leaves no time to score the model, so it predicts in fp32. `depthfuse eval` scores it.")
    if budget.minutes is not None and not (saved.config.architecture.export_blocker or saved.template_path.is_file()):
        log.warning("--minutes leaves no time to trace the graph. To predict without PyTorch, run `depthfuse trace`.")
    distributed.run_on_rank_zero(partial(_write_results, saved, result, config, budget))


def train_stages(
    stage: StageConfig,
    config: TrainConfig,
    directory: Path,
    budget: TimeBudget,
    reserved_s: float = 0,
    feature_keys: dict[tuple, str] | None = None,
) -> SavedModel:
    """Train the recipe's pretraining stages into subdirectories of `directory`, and then `stage` into `directory`.

    `reserved_s` seconds of the budget are left unused. See `StageContext` for `feature_keys`.
    """
    runner = StageRunner(config, budget, {} if feature_keys is None else feature_keys)
    pretraining_stages = stage.recipe.plan_pretraining(stage, config, budget.deadline)
    available_s = budget.deadline - time.monotonic()
    pretrained_sources: tuple[InitSource, ...] = ()
    for pretraining in pretraining_stages:
        log.info("Stage `%s`: %s.", pretraining.name, pretraining.description)
        deadline = min(time.monotonic() + pretraining.time_fraction * available_s, budget.deadline)
        initialized_stage = _append_init_sources(pretraining.stage, pretrained_sources)
        model = runner.run_stage(initialized_stage, directory / pretraining.name, deadline)
        pretrained_sources = (InitSource(model, str(model.directory), pretraining.part),)
    if pretraining_stages:
        log.info("The last stage: the whole model.")
    saved = runner.run_stage(_append_init_sources(stage, pretrained_sources), directory, budget.deadline - reserved_s)
    for dataset_number, dataset in enumerate(stage.data.auto_split_datasets, 1):
        distributed.run_on_rank_zero(partial(save_split, dataset, directory, dataset_number))
    return saved


def attach_scores(saved: SavedModel, scores: dict[str, Any]) -> SavedModel:
    """Return `saved` with `scores` in its config. Only held-out frames may suggest a confidence threshold."""
    suggested_conf = scores["suggested_conf"] if scores["held_out"] else None
    return saved.update_config(precision=scores["precision"], scores=scores, suggested_conf=suggested_conf)


def _append_init_sources(stage: StageConfig, sources: tuple[InitSource, ...]) -> StageConfig:
    return replace(stage, init_sources=stage.init_sources + sources)


def _write_results(
    saved: SavedModel, result: validation.ValidationResult | None, config: TrainConfig, budget: TimeBudget
) -> None:
    """Write the scores to config.json, to the experiment logger and to the HTML report."""
    details = None
    if result is not None:
        details = result.build_details()
        saved = attach_scores(saved, result.scores)
    saved = saved.update_config(training=saved.config.training | {"minutes_taken": round(budget.elapsed_s / 60, 2)})
    saved.write_config()
    if config.logger is not None:
        scores = saved.config.scores or {}
        metrics = {f"val/{key}": value for key, value in scores.items() if isinstance(value, float)}
        config.logger.log_hyperparams(saved.config.recipe)
        config.logger.log_metrics(metrics, saved.config.training["steps_done"])
    write_training_report(saved.directory / REPORT_FILE, saved.config, read_history(saved.directory), details)
