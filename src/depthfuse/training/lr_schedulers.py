"""Learning rate schedulers, which also decide when training ends."""

import math
import time
from collections import deque
from statistics import median
from typing import Any, ClassVar

from depthfuse.training import distributed

_WARMUP_STEPS = 30
_PLANNED_TIME_FRACTION = 0.97  # of the remaining time, when a deadline sets the step count
_MIN_EXTENSION_FACTOR = 1.05  # of the step count; a smaller speedup changes nothing
_DEADLINE_DECAY_FRACTION = 0.6  # within this last fraction of the time, the factor is capped by a linear decay


class Scheduler:
    """A linear warmup, followed by a linear decay to zero. Subclasses override `start_step`.

    If `step_count` is None, the step time during warmup and `deadline` determine it. If the machine speeds up later,
    it is increased. If it slows down, the decay steepens, so that training ends on time with a low learning rate.
    """

    # Maps each key in a checkpoint to its attribute. The keys are a saved format.
    state_keys: ClassVar[dict[str, str]] = {
        "steps": "step_count",
        "done": "completed_steps",
        "_warm_up": "warmup_steps",
    }

    def __init__(self, step_count: int | None, deadline: float = math.inf) -> None:
        self.step_count = step_count
        self.completed_steps = 0
        self.warmup_steps = _WARMUP_STEPS if step_count is None else max(1, min(_WARMUP_STEPS, step_count // 4))
        # All ranks use the clock of rank 0, read once per step, so that they stop at the same step.
        self.now, self.deadline = distributed.broadcast_object((time.monotonic(), deadline))
        self._start_time = self.now
        self._step_durations_s: deque[float] = deque(maxlen=_WARMUP_STEPS)
        self._plans_step_count = step_count is None and self.deadline < math.inf

    def state_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable state for a checkpoint."""
        return {key: getattr(self, attribute) for key, attribute in self.state_keys.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state that `state_dict` returned."""
        for key, attribute in self.state_keys.items():
            setattr(self, attribute, state[key])
        if self.step_count is not None:  # a resumed run keeps its step count
            self._plans_step_count = False

    def start_step(self) -> float:
        """Return the learning rate of the next step, as a fraction of the peak."""
        decay_factor = 1.0
        if self.step_count:
            decay_factor = (self.step_count - self.completed_steps) / max(1, self.step_count - self.warmup_steps)
        return min(self.warmup_factor, decay_factor, self._remaining_time_fraction / _DEADLINE_DECAY_FRACTION)

    def finish_step(self) -> None:
        """Count one optimizer step, and after warmup derive `step_count` from the deadline if it was not given."""
        self.completed_steps += 1
        previous_time = self.now
        self.read_clock()
        if not self._plans_step_count:
            return
        self._step_durations_s.append(self.now - previous_time)
        if self.completed_steps >= self.warmup_steps:
            remaining_steps = _PLANNED_TIME_FRACTION * (self.deadline - self.now) / median(self._step_durations_s)
            step_count = self.completed_steps + max(0, int(remaining_steps))
            if self.step_count is None or step_count > _MIN_EXTENSION_FACTOR * self.step_count:
                self.step_count = step_count

    @property
    def is_validation_due(self) -> bool:
        """Whether the loop should validate after this step, and pass the score to `record_score`."""
        return False

    def record_score(self, score: float) -> bool:
        """Take a validation score, and return whether it is the best so far.

        The loop saves the model at each best score, and restores the best weights when training finishes.
        """
        return False

    def build_record(self) -> dict[str, Any]:
        """Return this scheduler's additional entries for `training` in config.json."""
        return {}

    def read_clock(self) -> None:
        """Update `now` on all ranks. Without a deadline, the time is not needed."""
        if self.deadline < math.inf:
            self.now = distributed.broadcast_object(time.monotonic())

    @property
    def is_finished(self) -> bool:
        """Whether all steps are completed or the deadline has passed."""
        return self.completed_steps == self.step_count or self.now >= self.deadline

    @property
    def completed_fraction(self) -> float:
        """The fraction of the steps or of the time that has been used, whichever is larger."""
        step_fraction = self.completed_steps / self.step_count if self.step_count else 0.0
        return max(step_fraction, 1 - self._remaining_time_fraction)

    @property
    def warmup_factor(self) -> float:
        """The factor of the next step, which rises linearly to 1 over `warmup_steps`."""
        return min(1.0, (self.completed_steps + 1) / self.warmup_steps)

    @property
    def _remaining_time_fraction(self) -> float:
        if self.deadline == math.inf:
            return 1.0
        return max(0.0, self.deadline - self.now) / max(self.deadline - self._start_time, 1e-3)


class StepScheduler(Scheduler):
    """A linear warmup, after which the learning rate is multiplied by `gamma` every `step_size` steps.

    If a deadline sets the step count, the drops occur at the same fractions of the run as in one of `nominal_steps`.
    """

    def __init__(
        self, step_count: int | None, deadline: float, *, step_size: float, gamma: float, nominal_steps: int
    ) -> None:
        super().__init__(step_count, deadline)
        self._step_size = step_size
        self._gamma = gamma
        self._nominal_steps = step_count or nominal_steps

    def start_step(self) -> float:
        nominal_step = self.completed_steps * self._nominal_steps / self.step_count if self.step_count else 0
        return self.warmup_factor * self._gamma ** (nominal_step // self._step_size)
