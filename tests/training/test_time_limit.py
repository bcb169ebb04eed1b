"""Runs with `--minutes`, on a clock that only the backbone and the training steps advance."""

import pytest
from run_support import simulate_crash
from scenes import write_dataset

from depthfuse.config.model_store import find_model
from depthfuse.models.vit.backbone import VitBackbone
from depthfuse.training import time_budget, validation
from depthfuse.training.feature_cache import CachedDataset
from depthfuse.training.lr_schedulers import Scheduler
from depthfuse.training.validation import validate_model

FRAME_COUNT = 12


@pytest.fixture
def train_timed(train_few_steps, tmp_path, monkeypatch):
    """Return a function that trains for ten minutes. A step takes 60 s, and `view_durations_s` yields the views'."""
    data = write_dataset(tmp_path / "data", train_count=FRAME_COUNT, val_count=2)
    now = 0.0
    durations_s = iter(())
    forward_frozen = VitBackbone.forward_frozen
    start_step = Scheduler.start_step

    def encode_slowly(backbone, rgb, frozen_block_count):
        nonlocal now
        now += next(durations_s, 0)
        return forward_frozen(backbone, rgb, frozen_block_count)

    def start_step_slowly(scheduler):
        nonlocal now
        lr_factor = start_step(scheduler)
        now += 60
        return lr_factor

    monkeypatch.setattr("time.monotonic", lambda: now)
    monkeypatch.setattr(time_budget, "_measure_time_unit", lambda: 100)  # too slow for an export
    monkeypatch.setattr(VitBackbone, "forward_frozen", encode_slowly)
    monkeypatch.setattr(Scheduler, "start_step", start_step_slowly)

    def train(view_durations_s, threads=1, **options):
        nonlocal durations_s
        durations_s = iter(view_durations_s)
        settings = {"steps": None, "views": 1, "batch_size": 6}
        return train_few_steps(data, settings, minutes=10, threads=threads, **options)

    return train


def test_a_stall_in_the_first_views_keeps_all_frames(train_timed):
    assert train_timed([1, 200, *[1] * FRAME_COUNT], threads=2)["training"]["views"] == 1


def test_a_slow_machine_trains_on_the_cached_frames(train_timed, capsys):
    record = train_timed([35] * FRAME_COUNT)["training"]
    assert record["mode"] == "cached"
    # 40% of the 443 s after the first view, which is not counted, hold 6 more views.
    assert "training on 7 of the 12 frames" in capsys.readouterr().err


def test_a_resumed_run_reads_the_same_frames(train_timed, call_after_step, monkeypatch):
    items = []
    get_item = CachedDataset.__getitem__

    def record_item(dataset, index):
        sample = get_item(dataset, index)
        items.append((index, sample["features"].sum().item()))
        return sample

    monkeypatch.setattr(CachedDataset, "__getitem__", record_item)
    call_after_step(4, simulate_crash)  # step 4 has no checkpoint, and is repeated
    with pytest.raises(MemoryError):
        train_timed([35] * FRAME_COUNT, out="run")
    first_items = dict(items)
    items.clear()
    train_timed([], out="run", resume=True)
    repeated_items = {index: key for index, key in items if index in first_items}
    assert len(repeated_items) >= 6
    assert repeated_items.items() <= first_items.items()


def test_a_model_is_scored_in_fp32_if_the_export_does_not_fit(train_timed, monkeypatch):
    monkeypatch.setattr(validation, "validate_model", validate_model)
    monkeypatch.setattr(validation, "build_graph_files", simulate_crash)
    config = find_model(train_timed([])["model"]).config
    assert config.scores["frames"] == 2
    assert config.precision == "fp32"
