"""The plateau schedule, driven by the calls that the training loop makes."""

import json
import math
import time
from dataclasses import dataclass, field

import pytest

from depthfuse.models.schneider.plateau_scheduler import PlateauScheduler

INTERVAL = 40


@dataclass
class LoopResult:
    lr_factors: list = field(default_factory=list)  # of each step
    best_step: int | None = None
    last_validated_step: int | None = None

    @property
    def validated_lr_factors(self):
        return self.lr_factors[INTERVAL - 1 :: INTERVAL]


def run_loop(scheduler, validate, train_step=lambda: None):
    """Call `scheduler` as the training loop does. `validate` returns a score, or None if it runs out of time."""
    result = LoopResult()
    while not scheduler.is_finished:
        result.lr_factors.append(scheduler.start_step())
        train_step()
        scheduler.finish_step()
        if scheduler.is_validation_due and (score := validate()) is not None:
            result.last_validated_step = scheduler.completed_steps
            if scheduler.record_score(score):
                result.best_step = scheduler.completed_steps
    return result


def create_scheduler(step_count=None):
    return PlateauScheduler(step_count, math.inf, validation_interval=INTERVAL, patience=2)


def run_with_scores(scores, step_count=None):
    return run_loop(create_scheduler(step_count), iter(scores).__next__)


@pytest.fixture
def converging_run():
    return run_with_scores([0.1, 0.3, 0.2, 0.3, 0.4, 0.35, 0.35, 0.3, 0.39])


@pytest.fixture
def improving_run():
    return run_with_scores(range(11), step_count=410)


def test_learning_rate_drops_tenfold_on_each_plateau(converging_run):
    assert converging_run.validated_lr_factors == pytest.approx([1, 1, 1, 1, 0.1, 0.1, 0.1, 0.01, 0.01])


def test_training_stops_when_a_drop_does_not_improve_the_score(converging_run):
    assert len(converging_run.lr_factors) == 9 * INTERVAL


def test_highest_score_is_reported_as_the_best(converging_run):
    assert converging_run.best_step == 5 * INTERVAL


def test_fixed_length_run_ends_at_a_low_rate_without_a_plateau(improving_run):
    assert improving_run.validated_lr_factors == pytest.approx([1] * 7 + [0.1, 0.1, 0.01])


def test_last_step_is_validated_between_intervals(improving_run):
    assert len(improving_run.lr_factors) == 410
    assert improving_run.best_step == 410


def test_run_finishes_if_the_last_validation_times_out():
    result = run_with_scores([0.5, 0.4, None], step_count=100)
    assert len(result.lr_factors) == 100
    assert result.last_validated_step == 80


def test_last_validation_fits_before_the_deadline(monkeypatch):
    now_s = 0.0
    monkeypatch.setattr(time, "monotonic", lambda: now_s)
    scheduler = PlateauScheduler(None, 1000, validation_interval=200, patience=9)

    def train_step():
        nonlocal now_s
        now_s += 1

    def validate():
        nonlocal now_s
        now_s += 50
        return None if now_s > 1000 else -abs(scheduler.completed_steps - 400)

    result = run_loop(scheduler, validate, train_step)
    assert result.last_validated_step == len(result.lr_factors)
    assert result.best_step == 400
    assert 900 < now_s <= 1000


def test_checkpoint_state_resumes_the_schedule():
    # One drop has occurred, and one validation has not improved since.
    state = {
        "steps": None,
        "done": 4 * INTERVAL,
        "_warm_up": 30,
        "checks": [{"step": INTERVAL, "rate": 1.0, "score": 0.5}],
        "converged": False,
        "_best": 0.5,
        "_drops": 1,
        "_waited": 1,
        "_drop_paid": False,
    }
    scheduler = create_scheduler()
    scheduler.load_state_dict(json.loads(json.dumps(state)))
    assert scheduler.state_dict() == state
    assert run_loop(scheduler, lambda: 0.4).lr_factors == pytest.approx([0.1] * INTERVAL)
