"""The division of `--minutes`, on a simulated clock with stalls and slowdowns."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest
import torch

from depthfuse.nn.devices import use_thread_count
from depthfuse.training import time_budget
from depthfuse.training.lr_schedulers import Scheduler
from depthfuse.training.thread_tuner import ThreadTuner
from depthfuse.training.time_budget import CachingTimer, ValidationCost

DEADLINE = 270.0
# The durations at slowdown 1.
VIEW_S = 0.15
STEP_S = 0.35
TIME_UNIT_S = 5.0


class SimulatedClock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class Outcome(NamedTuple):
    view_count: int
    step_count: int


@pytest.fixture
def clock(monkeypatch):
    clock = SimulatedClock()
    monkeypatch.setattr("time.monotonic", clock)
    return clock


@pytest.fixture
def simulate_run(clock, monkeypatch):
    """Return a function that caches and trains until DEADLINE. `get_slowdown` maps the clock to a factor."""

    def run(get_slowdown=lambda _: 1, stall_time=math.inf, stall_s=0.0):
        def advance_clock(duration_s):
            end_time = clock.now + duration_s * get_slowdown(clock.now)
            clock.now = end_time + stall_s if clock.now <= stall_time < end_time else end_time

        clock.now = 0.0
        monkeypatch.setattr(time_budget, "_measure_time_unit", lambda: TIME_UNIT_S * get_slowdown(0))
        deadline = DEADLINE - ValidationCost.measure(100, 1).compute_reserve_s(DEADLINE)
        timer = CachingTimer(deadline, window_size=6)
        advance_clock(VIEW_S)
        view_count = 1
        while timer.record_batch() < 1:
            advance_clock(VIEW_S)
            view_count += 1
        scheduler = Scheduler(None, deadline)
        while not scheduler.is_finished:
            advance_clock(STEP_S)
            scheduler.finish_step()
        return Outcome(view_count, scheduler.completed_steps)

    return run


@pytest.mark.parametrize("field", Outcome._fields)
def test_the_outcome_is_monotonic_and_continuous_in_the_speed(simulate_run, field):
    slowdowns = 0.5 * 1.05 ** np.arange(60)  # up to 8.9
    counts = [getattr(simulate_run(lambda _, slowdown=slowdown: slowdown), field) for slowdown in slowdowns]
    for faster_count, slower_count in pairwise(counts):
        assert 0.93 * faster_count - 1 <= slower_count <= faster_count


@pytest.mark.parametrize("stall_time", [0, 1, 60, 100, 150])
@pytest.mark.parametrize("stall_s", [0.7, 20])
def test_a_stall_costs_about_its_duration(simulate_run, stall_time, stall_s):
    baseline = simulate_run()
    stalled = simulate_run(stall_time=stall_time, stall_s=stall_s)
    lost_s = VIEW_S * (baseline.view_count - stalled.view_count) + STEP_S * (baseline.step_count - stalled.step_count)
    assert -1 <= lost_s <= stall_s + 1


def test_an_early_stall_shortens_caching_and_training_equally(simulate_run):
    baseline = simulate_run()
    stalled = simulate_run(stall_time=1, stall_s=120)
    expected = stalled.step_count / baseline.step_count
    assert stalled.view_count / baseline.view_count == pytest.approx(expected, rel=0.03)


def test_a_slowdown_during_warmup_does_not_end_training_early(simulate_run):
    slowed = simulate_run(lambda now: 3 if 90 < now < 120 else 1)
    lost_step_count = 20 / STEP_S  # the 30 s do the work of 10 s
    assert slowed.step_count >= 0.93 * (simulate_run().step_count - lost_step_count)


def test_caching_takes_the_same_time_if_results_arrive_in_bursts(clock):
    timer = CachingTimer(deadline=100, window_size=6)
    while max(timer.record_batch() for _ in range(4)) < 1:
        clock.now += 1
    assert clock.now == pytest.approx(40, abs=1)


@pytest.mark.parametrize("remaining_s", [240, 600, 3600])
def test_the_reserve_suffices_for_the_export(remaining_s):
    cost = ValidationCost(export_s=25, frame_s=0.27, frame_count=100, is_frame_cost_known=True)
    assert cost.allows_export(cost.compute_reserve_s(remaining_s))


def run_tuner(clock, max_thread_count, get_step_time):
    """Return the thread counts of the steps in 200 s. `get_step_time` takes the thread count."""
    tuner = ThreadTuner(max_thread_count)
    thread_counts = []
    with use_thread_count(None):
        while clock.now < 200:
            with tuner.time_step():
                thread_counts.append(torch.get_num_threads())
                clock.now += get_step_time(thread_counts[-1])
    return thread_counts


@pytest.mark.parametrize(
    "step_times_s",
    [{2: 0.35, 1: 0.6}, {2: 0.8, 1: 0.6}, {2: 3, 1: 0.6}, {1: 0.6}, {8: 1, 4: 0.5, 2: 0.3, 1: 0.6}],
    ids=["idle", "busy", "very busy", "one core", "eight cores"],
)
def test_the_tuner_nearly_reaches_the_best_throughput(clock, step_times_s):
    step_count = len(run_tuner(clock, max(step_times_s), step_times_s.get))
    assert step_count >= 0.9 * 200 / min(step_times_s.values())


def test_the_tuner_returns_to_all_threads_when_the_load_ends(clock):
    thread_counts = run_tuner(clock, 2, lambda count: {1: 0.6, 2: 1 if clock.now < 50 else 0.35}[count])
    assert thread_counts[-200:].count(2) >= 190
