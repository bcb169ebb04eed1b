"""Schneider et al.'s schedule, which divides the learning rate by 10 when the validation score stops improving."""

import math
from typing import Any, ClassVar

from depthfuse.progress import log
from depthfuse.training.lr_schedulers import Scheduler

# By these fractions of a run of fixed length, one and two drops are enforced, so that it ends at a low learning rate.
_FORCED_DROP_FRACTIONS = (0.7, 0.9)
_VALIDATION_TIME_MARGIN = 1.5  # the time reserved for the final validation, as a multiple of the first one's


class PlateauScheduler(Scheduler):
    """Drops the learning rate after `patience` validations without improvement, and stops if that does not help.

    The loop validates every `validation_interval` steps, and after the last step.
    """

    state_keys: ClassVar[dict[str, str]] = Scheduler.state_keys | {
        "checks": "validation_history",
        "converged": "has_converged",
        "_best": "best_score",
        "_drops": "drop_count",
        "_waited": "non_improving_count",
        "_drop_paid": "has_improved_since_drop",
    }

    def __init__(self, step_count: int | None, deadline: float, *, validation_interval: int, patience: int) -> None:
        super().__init__(step_count, deadline)
        self.validation_history: list[dict[str, Any]] = []
        self.has_converged = False
        self.best_score = -math.inf
        self.drop_count = 0
        self.non_improving_count = 0  # validations since the last best score or drop
        self.has_improved_since_drop = True
        self._validation_interval = validation_interval
        self._patience = patience
        self._is_validation_time_reserved = False

    def start_step(self) -> float:
        forced_drop_count = sum(self.completed_fraction >= fraction for fraction in _FORCED_DROP_FRACTIONS)
        self.drop_count = max(self.drop_count, forced_drop_count)
        return self.warmup_factor / 10**self.drop_count

    @property
    def is_validation_due(self) -> bool:
        if self.completed_steps % self._validation_interval == 0:
            return True
        # The last weights need a score only if there are earlier ones to compare them with.
        return super().is_finished and bool(self.validation_history)

    def record_score(self, score: float) -> bool:
        self._reserve_validation_time()
        lr_factor = 10.0**-self.drop_count
        self.validation_history.append({"step": self.completed_steps, "rate": lr_factor, "score": round(score, 4)})
        is_best = score > self.best_score
        if is_best:
            self.best_score = score
            self.non_improving_count = 0
            self.has_improved_since_drop = True
        else:
            self.non_improving_count += 1
        log.info("Step %d: %.3f on val. The best is %.3f.", self.completed_steps, score, self.best_score)
        if self.non_improving_count == self._patience:
            self._drop_learning_rate()
        return is_best

    def build_record(self) -> dict[str, Any]:
        return {"checks": self.validation_history}

    @property
    def is_finished(self) -> bool:
        return self.has_converged or super().is_finished

    def _drop_learning_rate(self) -> None:
        """Divide the learning rate by 10. If the previous drop did not improve the score, training has converged."""
        self.has_converged = not self.has_improved_since_drop
        self.drop_count += 1
        self.non_improving_count = 0
        self.has_improved_since_drop = False
        if self.has_converged:
            log.info("The lower learning rate did not improve the score, so training stops.")
        else:
            log.info("Dividing the learning rate by 10.")

    def _reserve_validation_time(self) -> None:
        """Update the clock. After the first validation, move the deadline earlier so that the final one fits."""
        validation_start = self.now
        self.read_clock()
        if not self._is_validation_time_reserved:
            self.deadline -= _VALIDATION_TIME_MARGIN * (self.now - validation_start)
            self._is_validation_time_reserved = True
