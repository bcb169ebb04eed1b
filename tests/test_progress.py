"""Tests of the progress messages."""

from types import SimpleNamespace

import pytest

from depthfuse.progress import show_progress


@pytest.mark.parametrize(("initial_fraction", "expected"), [(0, "0:15 left"), (0.6, "1:00 left")])
def test_remaining_time_excludes_earlier_work(monkeypatch, caplog, initial_fraction, expected):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("depthfuse.progress.time", clock)
    with show_progress("Training", initial_fraction) as update_progress:
        clock.monotonic = lambda: 60
        update_progress(0.8, "step 8")
    assert caplog.messages == [f"Training: step 8, {expected}"]
