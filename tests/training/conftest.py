"""Fixtures for the tests of training."""

import pytest

import depthfuse
from depthfuse.training.lr_schedulers import Scheduler


@pytest.fixture
def train_few_steps(tiny_settings, skip_validation, monkeypatch, tmp_path):
    """Return a function that trains three steps of a tiny ViT, with an empty cache and without validation."""
    monkeypatch.setenv("DEPTHFUSE_CACHE", str(tmp_path / "cache"))

    def train(data, settings=None, **options):
        settings = {**tiny_settings, "steps": 3, **(settings or {})}
        return depthfuse.train(data, settings=settings, device="cpu", **{"depth_unit": "mm", **options})

    return train


@pytest.fixture
def call_after_step(monkeypatch):
    """Return a function that schedules one call after `step_count` steps, counted over all stages and runs.

    That function returns a list, to which each later step appends its number within its stage.
    """

    def schedule_call(step_count, function):
        step_numbers = []
        finish_step = Scheduler.finish_step

        def finish_step_and_count(scheduler):
            finish_step(scheduler)
            step_numbers.append(scheduler.completed_steps)
            if len(step_numbers) == step_count:
                function()

        monkeypatch.setattr(Scheduler, "finish_step", finish_step_and_count)
        return step_numbers

    return schedule_call
