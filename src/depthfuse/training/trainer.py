"""The training loop."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from lightning.fabric import Fabric

from depthfuse.nn.serialization import require_finite_weights
from depthfuse.progress import ProgressCallback, log, show_progress
from depthfuse.training import distributed
from depthfuse.training.batch_loader import open_batches
from depthfuse.training.checkpoint import Checkpoint, TrainingState, set_rng_state
from depthfuse.training.fabric import launch_fabric
from depthfuse.training.setup import TrainingSetup
from depthfuse.training.stage import StageConfig, StageContext
from depthfuse.training.stop_signals import StopRequest, defer_stop_signals
from depthfuse.training.thread_tuner import ThreadTuner

_MAX_GRADIENT_NORM = 5.0
_LOG_INTERVAL_STEPS = 10
_CHECKPOINT_INTERVAL_S = 120
# After a checkpoint that took _SLOW_WRITE_S or more, the next one waits for this multiple of that duration.
_SLOW_WRITE_S = 0.25
_SLOW_WRITE_WAIT_FACTOR = 10


class _StepStatus(NamedTuple):
    """The values of one step on which all ranks agree."""

    mean_loss: float
    is_checkpoint_due: bool  # on rank 0
    signal_number: int  # of a stop signal on any rank, or 0


def _gather_status(loss: float, is_checkpoint_due: bool, signal_number: int) -> _StepStatus:
    """Combine the values of all ranks in one collective."""
    world_size = distributed.get_world_size()
    if world_size == 1:
        return _StepStatus(loss, is_checkpoint_due, signal_number)
    values = torch.zeros(world_size, 3, dtype=torch.float64)
    values[distributed.get_rank()] = values.new_tensor([loss, is_checkpoint_due, signal_number])
    torch.distributed.all_reduce(values)
    losses, due_flags, signal_numbers = values.T.tolist()
    return _StepStatus(sum(losses) / world_size, bool(due_flags[0]), int(max(signal_numbers)))


@dataclass(kw_only=True)
class Trainer:
    """Trains one stage's network in place, from its checkpoint if there is one."""

    stage: StageConfig
    context: StageContext
    setup: TrainingSetup
    state: TrainingState
    checkpoint: Checkpoint
    validate: Callable[[], float | None]  # returns the validation score, or None if the deadline prevents it
    save_best_model: Callable[[], object]

    def __post_init__(self) -> None:
        self._last_checkpoint_time = time.monotonic()
        self._checkpoint_duration_s = 0.0

    def fit(self) -> None:
        """Train until the scheduler finishes. After a stop signal, save a checkpoint and raise its exception."""
        scheduler = self.state.scheduler
        rng_state = {}
        if self.checkpoint.can_resume:
            rng_state = self.checkpoint.restore(self.state)
            log.info("Resuming after step %d.", scheduler.completed_steps)
            if scheduler.is_finished:
                return
        if not distributed.is_rank_zero():  # dropout and depth augmentation must differ between ranks
            stream_index = distributed.get_rank() + distributed.get_world_size() * scheduler.completed_steps
            torch.manual_seed(torch.initial_seed() + 2**32 * stream_index)

        # The caller may have disabled gradients, as in a notebook that also runs inference.
        with torch.enable_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            warnings.filterwarnings("ignore", "Grad strides do not match")
            device = self.context.device
            batch_size = self.stage.recipe.batch_size
            fabric = launch_fabric(device)
            with (
                open_batches(self.setup.dataset, batch_size, scheduler.completed_steps, device) as batches,
                defer_stop_signals() as stop_request,
                show_progress("Training", scheduler.completed_fraction) as update_progress,
            ):
                set_rng_state(rng_state, device)  # after `open_batches`, which draws a seed
                self._run_steps(fabric, batches, stop_request, update_progress)
        if stop_request.signal_number:
            log.warning("Training was stopped after step %d.", scheduler.completed_steps)
            raise stop_request.create_exception()

    def _run_steps(
        self,
        fabric: Fabric,
        batches: Iterator[dict[str, Any]],
        stop_request: StopRequest,
        update_progress: ProgressCallback,
    ) -> None:
        """Train, validate and save checkpoints until the scheduler finishes or a stop signal arrives."""
        scheduler = self.state.scheduler
        objective, optimizer = fabric.setup(self.state.objective, self.state.optimizer)
        self._last_checkpoint_time = step_end_time = time.monotonic()
        tuner = self._create_thread_tuner()
        for batch in batches:
            lr_factor = scheduler.start_step()
            for group in self.state.optimizer.param_groups:
                group["lr"] = lr_factor * group["peak_lr"]
            with tuner.time_step() if tuner else nullcontext():
                status = self._train_batch(fabric, objective, optimizer, batch, stop_request)
            scheduler.finish_step()
            if scheduler.is_validation_due:
                self._run_validation()

            previous_end_time = step_end_time
            step_end_time = time.monotonic()
            self.state.history.elapsed_s += step_end_time - previous_end_time
            self.state.history.record_step(scheduler.completed_steps, lr_factor)
            should_stop = self._checkpoint_if_due(status, stop_request)
            self._report_step(lr_factor, update_progress)
            if should_stop:
                return

    def _create_thread_tuner(self) -> ThreadTuner | None:
        """Return a tuner for a single CPU process with a time limit. Other runs must have reproducible weights."""
        if self.context.deadline == math.inf or self.context.device.type != "cpu" or distributed.get_world_size() > 1:
            return None
        return ThreadTuner(torch.get_num_threads())

    def _train_batch(
        self, fabric: Fabric, objective: Any, optimizer: Any, batch: dict[str, Any], stop_request: StopRequest
    ) -> _StepStatus:
        """Take one optimizer step with Fabric's wrappers. A non-finite loss on any rank changes no weight."""
        loss = objective(fabric.to_device(batch))
        status = _gather_status(loss.item(), self._is_checkpoint_due(), stop_request.signal_number)
        optimizer.zero_grad()
        fabric.backward(loss)
        fabric.clip_gradients(objective, optimizer, max_norm=_MAX_GRADIENT_NORM, error_if_nonfinite=False)
        if math.isfinite(status.mean_loss):
            self.state.history.update_loss(status.mean_loss)
        else:
            optimizer.zero_grad()
        optimizer.step()
        return status

    def _run_validation(self) -> None:
        """Pass a validation score to the scheduler, keep the best weights, and restore them when training ends."""
        score = self.validate()
        if score is None:
            return
        network = self.setup.network
        if self.state.scheduler.record_score(score):
            self.state.best_weights = {name: tensor.clone() for name, tensor in network.state_dict().items()}
            self.save_best_model()
        if self.state.scheduler.is_finished:
            network.load_state_dict(self.state.best_weights)

    def _checkpoint_if_due(self, status: _StepStatus, stop_request: StopRequest) -> bool:
        """Save a checkpoint if it is due or training must stop, and return whether it must stop."""
        stop_request.signal_number = stop_request.signal_number or status.signal_number
        # In a launch, a signal that arrived after this step's collective takes effect in the next step.
        signal_number = status.signal_number if distributed.get_world_size() > 1 else stop_request.signal_number
        should_stop = self.state.scheduler.is_finished or signal_number != 0
        if status.is_checkpoint_due or should_stop:
            start_time = time.monotonic()
            distributed.run_on_rank_zero(lambda: require_finite_weights(self.setup.network))
            self.checkpoint.save(self.state)
            self._last_checkpoint_time = time.monotonic()
            self._checkpoint_duration_s = self._last_checkpoint_time - start_time
        return should_stop

    def _is_checkpoint_due(self) -> bool:
        """Return whether the current step ends an epoch or _CHECKPOINT_INTERVAL_S, unless a slow write was recent."""
        since_checkpoint_s = time.monotonic() - self._last_checkpoint_time
        duration_s = self._checkpoint_duration_s
        if duration_s >= _SLOW_WRITE_S and since_checkpoint_s <= _SLOW_WRITE_WAIT_FACTOR * duration_s:
            return False
        batch_size = self.stage.recipe.batch_size
        sample_count = (self.state.scheduler.completed_steps + 1) * batch_size
        is_epoch_end = sample_count % self.stage.data.frame_count < batch_size
        return is_epoch_end or since_checkpoint_s > _CHECKPOINT_INTERVAL_S

    def _report_step(self, lr_factor: float, update_progress: ProgressCallback) -> None:
        """Update the progress bar, and periodically the experiment logger."""
        scheduler = self.state.scheduler
        recipe = self.stage.recipe
        step = scheduler.completed_steps
        loss = self.state.history.smoothed_loss
        logger = self.context.config.logger
        if logger and loss is not None and (step % _LOG_INTERVAL_STEPS == 0 or scheduler.is_finished):
            prefix = self.checkpoint.stage_name or "train"
            learning_rate = lr_factor * recipe.learning_rate
            logger.log_metrics({f"{prefix}/loss": loss, f"{prefix}/learning_rate": learning_rate}, step)
        epoch = step * recipe.batch_size / self.stage.data.frame_count
        status = f"step {step} of {scheduler.step_count or '?'}, epoch {epoch:.1f}, loss {loss or 0:.3f}"
        update_progress(scheduler.completed_fraction, status)
