"""The learning rate schedulers, on a simulated clock."""

import math
from functools import partial
from typing import NamedTuple

import pytest

from depthfuse.training.lr_schedulers import Scheduler, StepScheduler


class SimulatedRun(NamedTuple):
    scheduler: Scheduler
    lr_factors: list[float]
    end_time: float


@pytest.fixture
def simulate_run(monkeypatch):
    """Return a function that steps a new scheduler to its end. `get_step_time` maps the clock to a step's duration."""

    def run_steps(get_step_time, step_count, deadline=math.inf, scheduler_type=Scheduler):
        now = 0.0
        monkeypatch.setattr("time.monotonic", lambda: now)
        scheduler = scheduler_type(step_count, deadline)
        lr_factors = []
        while not scheduler.is_finished:
            lr_factors.append(scheduler.start_step())
            now += get_step_time(now)
            scheduler.finish_step()
        return SimulatedRun(scheduler, lr_factors, now)

    return run_steps


def test_a_deadline_sets_a_step_count_that_ends_on_time(simulate_run):
    run = simulate_run(lambda _: 0.25, step_count=None, deadline=100)
    assert 95 < run.end_time <= 100
    assert run.scheduler.completed_steps == run.scheduler.step_count


def test_that_step_count_reproduces_the_learning_rates(simulate_run):
    run = simulate_run(lambda _: 0.25, step_count=None, deadline=100)
    assert simulate_run(lambda _: 9, run.scheduler.step_count).lr_factors == run.lr_factors


def test_after_a_slowdown_the_run_ends_on_time_at_a_low_rate(simulate_run):
    run = simulate_run(lambda now: 0.25 if now < 20 else 1, step_count=None, deadline=100)
    assert run.scheduler.completed_steps < run.scheduler.step_count
    assert run.end_time == pytest.approx(100, abs=1)
    assert run.lr_factors[-1] < 0.05


@pytest.mark.parametrize("step_count", [1, 2, 7, 500])
def test_any_step_count_reaches_the_peak_rate(simulate_run, step_count):
    lr_factors = simulate_run(lambda _: 1, step_count).lr_factors
    assert len(lr_factors) == step_count
    assert max(lr_factors) == 1
    assert min(lr_factors) > 0


@pytest.mark.parametrize(("step_count", "deadline"), [(400, 1e9), (None, 2000)])
def test_drops_occur_at_the_same_fractions_of_any_run(simulate_run, step_count, deadline):
    scheduler_type = partial(StepScheduler, step_size=100, gamma=0.5, nominal_steps=400)
    lr_factors = simulate_run(lambda _: 1, step_count, deadline, scheduler_type).lr_factors
    assert [lr_factors[len(lr_factors) * eighths // 8] for eighths in (1, 3, 5, 7)] == [1, 0.5, 0.25, 0.125]
