"""Runs the `depthfuse` command with its internals patched. Usage: patched_command.py PATCH ARGUMENTS...

Each patch imports only what it modifies, so that it takes effect before other modules import the patched names.
"""

import json
import os
import sys
import time


def disable_bfloat16() -> None:
    """Train in float32, as on a processor without bfloat16 instructions."""
    from depthfuse.nn import devices

    devices.supports_bfloat16 = lambda device: False


def print_step_numbers() -> None:
    """Print each training step's one-based number to stdout when the step starts."""
    from depthfuse.training.lr_schedulers import Scheduler

    original_start_step = Scheduler.start_step

    def start_step(self: Scheduler) -> float:
        print(self.completed_steps + 1, flush=True)
        return original_start_step(self)

    Scheduler.start_step = start_step  # type: ignore[method-assign]


def report_step_time() -> None:
    """Save no checkpoints, and exit after the main stage's training loop.

    The JSON output then has `step_s`, the mean duration of the last two thirds of the steps, and the `input_size`.
    """
    from depthfuse.training import trainer
    from depthfuse.training.checkpoint import Checkpoint
    from depthfuse.training.lr_schedulers import Scheduler

    original_finish_step = Scheduler.finish_step
    original_fit = trainer.Trainer.fit
    step_end_times: list[float] = []

    def finish_step(self: Scheduler) -> None:
        step_end_times.append(time.perf_counter())
        original_finish_step(self)

    def fit(self: trainer.Trainer) -> None:
        step_end_times.clear()
        original_fit(self)
        if self.checkpoint.stage_name:  # a pretraining stage
            return
        end_times = step_end_times[len(step_end_times) // 3 :]
        step_s = (end_times[-1] - end_times[0]) / (len(end_times) - 1)
        input_size = self.setup.architecture.grid_spec.get_input_size(self.stage.grid)
        print(json.dumps({"step_s": step_s, "input_size": input_size}), flush=True)
        os._exit(0)

    Scheduler.finish_step = finish_step  # type: ignore[method-assign]
    trainer.Trainer.fit = fit  # type: ignore[method-assign]
    Checkpoint.save = lambda self, state: None  # type: ignore[method-assign]
    trainer.require_finite_weights = lambda network: None  # it runs before each checkpoint


def main() -> None:
    patches = {patch.__name__: patch for patch in (disable_bfloat16, print_step_numbers, report_step_time)}
    patches[sys.argv.pop(1)]()
    from depthfuse.cli.main import main as run_depthfuse

    run_depthfuse()


if __name__ == "__main__":
    main()
