"""Runs one training stage: builds it, trains it and saves its model."""

import math
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from depthfuse import __version__
from depthfuse.config.model_config import ModelConfig
from depthfuse.config.model_store import ESTIMATOR_DIRECTORY, SavedModel, find_model
from depthfuse.errors import DepthfuseError
from depthfuse.inference.depth_estimators import ModelDepthEstimator
from depthfuse.nn.devices import disable_malloc_trim, select_device, use_thread_count
from depthfuse.nn.serialization import save_weights
from depthfuse.progress import log
from depthfuse.training import distributed
from depthfuse.training.checkpoint import Checkpoint, TrainingState
from depthfuse.training.config import TrainConfig
from depthfuse.training.history import History
from depthfuse.training.lr_schedulers import Scheduler
from depthfuse.training.setup import TrainingSetup
from depthfuse.training.stage import StageConfig, StageContext
from depthfuse.training.time_budget import TimeBudget
from depthfuse.training.trainer import Trainer
from depthfuse.training.validation import compute_validation_score

_MIN_COMPLETED_FRACTION = 0.9  # of the planned steps; a deadline that cuts more causes a warning


@dataclass(frozen=True)
class StageRunner:
    """Trains the stages of one run."""

    config: TrainConfig
    budget: TimeBudget
    feature_keys: dict[tuple, str] = field(default_factory=dict)  # see `StageContext`

    def run_stage(self, stage: StageConfig, directory: Path, deadline: float) -> SavedModel:
        """Train `stage` until `deadline` at the latest, and save it in `directory`. A complete stage is skipped."""
        checkpoint = Checkpoint(self.config.run.directory, directory, stage.data)
        if checkpoint.is_complete:
            return find_model(directory)
        context = StageContext(
            config=self.config,
            device=select_device(self.config.device),
            step_count=None if self.budget.minutes else stage.step_count,
            deadline=deadline,
            cached_view_count=checkpoint.cached_view_count,
            feature_keys=self.feature_keys,
        )
        with use_thread_count(self.config.threads), disable_malloc_trim():
            torch.manual_seed(self.config.seed)
            setup = stage.recipe.build_stage(stage, context)
            self._require_remaining_time(stage, deadline)
            unsaved = SavedModel(directory, self._build_model_config(stage, context, setup))
            checkpoint.set_model(unsaved.config, setup.dataset.cached_view_count)
            state = _fit_network(stage, context, setup, unsaved, checkpoint)
            return distributed.run_on_rank_zero(partial(_finish_stage, stage, setup, unsaved, state, checkpoint))

    def _require_remaining_time(self, stage: StageConfig, deadline: float) -> None:
        """Raise DepthfuseError on all ranks if `deadline` has passed on rank 0."""
        if distributed.broadcast_object(time.monotonic() > deadline):
            raise DepthfuseError(
                f"--minutes {self.budget.minutes:.3g} is too short: reading {stage.data.train.root} and loading the "
                f"backbone took {self.budget.elapsed_s / 60:.2f} minutes. Increase it."
            )

    def _build_model_config(self, stage: StageConfig, context: StageContext, setup: TrainingSetup) -> ModelConfig:
        """Return the contents of config.json that are known before training."""
        estimator = stage.frame_loader.estimator
        proposal_source = stage.frame_loader.proposal_source
        return ModelConfig(
            tasks=stage.data.tasks,
            backbone=setup.backbone,
            backbone_sha256=setup.backbone_sha256,
            grid=stage.grid,
            architecture=setup.architecture,
            void=stage.data.train.void,
            weight_sources=stage.weight_sources,
            recipe=stage.recipe.model_dump(),
            data=stage.data.build_record(stage.inherited_digests),
            training={
                "depthfuse": __version__,
                "device": context.device.type,
                "processes": distributed.get_world_size(),
                **setup.record,
                "init": [str(source) for source in stage.init_sources],
                "estimator": estimator.name if estimator else None,
                "supplied_proposals": proposal_source is not None and proposal_source.reads_files,
                "seed": self.config.seed,
                "minutes": self.budget.minutes,
            },
        )


def _fit_network(
    stage: StageConfig, context: StageContext, setup: TrainingSetup, unsaved: SavedModel, checkpoint: Checkpoint
) -> TrainingState:
    """Run the training loop, unless all parameters are frozen, and return its final state."""
    deadline = min(context.deadline, setup.loop_deadline)
    scheduler = setup.create_scheduler(deadline)
    state = TrainingState(setup.objective, setup.optimizer, scheduler, History(), best_weights={})
    if not any(parameter.requires_grad for parameter in setup.objective.parameters()):
        scheduler.step_count = 0
        return state
    save_best_model = partial(_save_model, stage, setup, unsaved, scheduler, {})
    trainer = Trainer(
        stage=stage,
        context=context,
        setup=setup,
        state=state,
        checkpoint=checkpoint,
        validate=partial(compute_validation_score, setup.network, unsaved, stage, context, deadline),
        save_best_model=partial(distributed.run_on_rank_zero, save_best_model),
    )
    trainer.fit()
    planned_steps = math.inf if scheduler.step_count is None else scheduler.step_count
    if time.monotonic() >= deadline and scheduler.completed_steps < _MIN_COMPLETED_FRACTION * planned_steps:
        log.warning("--minutes ran out after %d steps. More time would give a better model.", scheduler.completed_steps)
    return state


def _finish_stage(
    stage: StageConfig, setup: TrainingSetup, unsaved: SavedModel, state: TrainingState, checkpoint: Checkpoint
) -> SavedModel:
    """Run `setup.after_fit`, save the model and its history, and mark the stage as complete."""
    start_time = time.monotonic()
    after_fit_record = setup.after_fit() if setup.after_fit else {}
    history = state.history
    record = {
        "loss": None if history.smoothed_loss is None else round(history.smoothed_loss, 4),
        "seconds": round(history.elapsed_s + time.monotonic() - start_time, 1),
        **after_fit_record,
    }
    saved = _save_model(stage, setup, unsaved, state.scheduler, record)
    history.write_csv(saved.directory)
    checkpoint.mark_complete()
    return saved


def _save_model(
    stage: StageConfig, setup: TrainingSetup, unsaved: SavedModel, scheduler: Scheduler, record: dict[str, Any]
) -> SavedModel:
    """Write the current weights and the config, with `record` added to its `training` entry."""
    training = {
        **unsaved.config.training,
        "steps": scheduler.step_count or scheduler.completed_steps,
        "steps_done": scheduler.completed_steps,
        "loss": None,
        **scheduler.build_record(),
        **record,
    }
    saved = unsaved.update_config(training=training)
    saved.directory.mkdir(parents=True, exist_ok=True)
    save_weights(setup.network, saved.weights_path)
    estimator = stage.frame_loader.estimator
    if isinstance(estimator, ModelDepthEstimator) and setup.architecture.uses_external_estimate:
        estimator.model.copy_files(saved.directory / ESTIMATOR_DIRECTORY)
    saved.write_config()
    if setup.write_artifacts:
        setup.write_artifacts(saved.directory)
    return saved
