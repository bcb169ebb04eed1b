"""The disk cache of frozen features."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from run_support import assert_equal_weights, list_differing_weights
from scenes import load_image, save_image, write_dataset

from depthfuse.io.disk_cache import DiskCache
from depthfuse.models.vit.backbone import VitBackbone


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "data", train_count=3)


@pytest.fixture
def encoded_views(monkeypatch):
    """Return a list to which each view is appended when the frozen blocks process it."""
    views = []
    forward_frozen = VitBackbone.forward_frozen

    def record_views(backbone, rgb, frozen_block_count):
        views.extend(rgb)
        return forward_frozen(backbone, rgb, frozen_block_count)

    monkeypatch.setattr(VitBackbone, "forward_frozen", record_views)
    return views


def test_a_warm_cache_gives_the_same_weights_without_encoding(train_few_steps, data, encoded_views):
    cold_run = train_few_steps(data)["model"]
    encoded_views.clear()
    assert_equal_weights(train_few_steps(data)["model"], cold_run)
    assert len(encoded_views) == 0


def test_another_seed_gives_other_weights(train_few_steps, data):
    assert list_differing_weights(train_few_steps(data)["model"], train_few_steps(data, seed=1)["model"])


@pytest.mark.parametrize("part", ["images", "depth", "masks"])
def test_a_changed_file_is_encoded_again(train_few_steps, data, encoded_views, part):
    first_run = train_few_steps(data, {"views": 1})["model"]
    path = data / part / "train/0.png"
    save_image(path, load_image(path)[::-1])
    encoded_views.clear()
    second_run = train_few_steps(data, {"views": 1})["model"]
    assert len(encoded_views) == 1
    assert list_differing_weights(first_run, second_run)


def test_another_backbone_block_count_or_size_is_encoded_again(train_few_steps, data, tiny_backbone, encoded_views):
    other_backbone = shutil.copytree(tiny_backbone, data.parent / "other")
    weights_path = other_backbone / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-4] + b"\0\0\0\1")
    for settings in ({}, {"backbone": str(other_backbone)}, {"tuned_blocks": 1}, {"tokens": 12}):
        encoded_views.clear()
        train_few_steps(data, {"views": 1, **settings})
        assert len(encoded_views) == 3, settings


def test_truncated_entries_are_encoded_again(train_few_steps, data, tmp_path, encoded_views):
    settings = {"views": 1}
    intact_run = train_few_steps(data, settings)["model"]
    for path in tmp_path.glob("cache/features/*"):
        path.write_bytes(path.read_bytes()[:100])
    encoded_views.clear()
    repaired_run = train_few_steps(data, settings)["model"]
    assert len(encoded_views) == 3
    assert_equal_weights(repaired_run, intact_run)


def test_a_small_disk_budget_caches_fewer_views(train_few_steps, data, tmp_path):
    budget_bytes = 150_000
    for token_count in (48, 35):
        report = train_few_steps(data, {"cache_gb": budget_bytes / 2**30, "tokens": token_count})
        assert 1 <= report["training"]["views"] < 4
        assert 0 < sum(path.stat().st_size for path in tmp_path.glob("cache/features/*")) <= budget_bytes


def test_a_budget_below_one_view_per_frame_trains_live(train_few_steps, data, capsys):
    assert train_few_steps(data, {"cache_gb": 1e-6})["training"]["mode"] == "live"
    assert "mode=live instead" in capsys.readouterr().err


def test_concurrent_users_of_a_full_cache_read_only_complete_entries():
    def access_cache(seed):
        """Return, for each cache hit, whether its values are those that were written."""
        cache = DiskCache("shared", budget_gb=1e-3)
        hit_results = []
        for key in np.random.default_rng(seed).integers(30, size=150).tolist():
            entry = cache.read(str(key)) if cache.touch_entry(str(key)) else None
            if entry is None:
                cache.write(str(key), {"values": np.full(20_000, key)})
            else:
                hit_results.append(entry["values"].tolist() == [key] * 20_000)
        return hit_results

    with ThreadPoolExecutor(3) as pool:
        assert set().union(*pool.map(access_cache, range(3))) == {True}
