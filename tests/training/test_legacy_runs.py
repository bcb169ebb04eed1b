"""Runs in the format of 0.7.0, which omits recipes and borrowed weights, resume after both have been replaced."""

import json
import runpy
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from run_support import assert_equal_weights, read_config, simulate_crash
from scenes import write_dataset

import depthfuse
from depthfuse.training import run_state
from depthfuse.training.legacy_files import read_legacy_recipes

pytestmark = pytest.mark.usefixtures("pytorch_backend", "skip_validation")

write_depth_model = runpy.run_path(str(Path(__file__).parents[1] / "compatibility/write_migration_files.py"))[
    "write_depth_model"
]


@pytest.fixture
def settings(tiny_settings):
    return tiny_settings | {"steps": 2, "batch_size": 2, "views": 1}


@pytest.fixture
def earlier_release(trained_model_directory, monkeypatch):
    """Return a context in which the recipes are those of 0.7.0, and `indoor` is a tiny model."""
    model_directory = shutil.copytree(trained_model_directory, Path("bundled/indoor").resolve())
    contents = [(model_directory / name).read_bytes() for name in ("model.safetensors", "config.json")]
    write_depth_model(Path("legacy/indoor"), *contents)
    monkeypatch.setattr(run_state, "LEGACY_DIRECTORY", Path("legacy").resolve())

    @contextmanager
    def install_release():
        with monkeypatch.context() as patch:
            patch.setattr("depthfuse.config.model_store.BUNDLED_DIRECTORY", model_directory.parent)
            patch.setattr(run_state, "resolve_recipe_definitions", read_legacy_recipes)
            yield

    return install_release


def convert_to_format_3(run_directory):
    state_directory = Path(run_directory, "unfinished")
    (state_directory / "recipes.json").unlink()
    shutil.rmtree(state_directory / "borrowed")
    path = state_directory / "arguments.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3, "data_digest": None}))


def write_data(*parts):
    return write_dataset(Path("data"), train_count=2, val_count=1, parts=("masks", *parts))


@pytest.mark.parametrize(
    ("parts", "options"),
    [
        pytest.param((), {}, id="frozen depth head"),
        pytest.param(("depth",), {"init": "indoor"}, id="frozen adapters"),
        pytest.param(("depth",), {"init": "indoor:segmentation"}, id="part without frozen weights"),
        pytest.param((), {"estimator": "indoor"}, id="estimator"),
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(
    earlier_release, settings, call_after_step, monkeypatch, parts, options
):
    data = write_data(*parts)
    options = {"settings": settings, "depth_unit": "mm", "threads": 1, **options}
    with earlier_release():
        # Both runs start with an empty cache, because loading an estimator on a miss advances the random generator.
        monkeypatch.setenv("DEPTHFUSE_CACHE", "expected-cache")
        depthfuse.train(data, out="expected", **options)
        monkeypatch.setenv("DEPTHFUSE_CACHE", "run-cache")
        call_after_step(2, simulate_crash)
        with pytest.raises(MemoryError):
            depthfuse.train(data, out="run", **options)
    convert_to_format_3("run")
    depthfuse.train(data, out="run", resume=True, threads=1)
    assert_equal_weights("run", "expected")


def test_a_variant_that_has_not_started_gets_the_earlier_estimator(
    earlier_release, settings, call_after_step, monkeypatch
):
    monkeypatch.setattr("depthfuse.comparison.compare.measure_latencies_ms", lambda variants, _: [1.0] * len(variants))
    data = write_data()
    call_after_step(2, simulate_crash)
    with earlier_release(), pytest.raises(MemoryError):
        depthfuse.compare(data, settings=settings, seeds=2, out="run")
    convert_to_format_3("run")
    depthfuse.compare(data, out="run", resume=True)
    assert_equal_weights("run/estimated-depth-1/estimator", "legacy/indoor")


def test_a_run_without_a_checkpoint_starts_with_the_current_models(earlier_release, settings, call_after_step):
    data = write_data()
    call_after_step(1, simulate_crash)
    with earlier_release(), pytest.raises(MemoryError):
        depthfuse.train(data, settings=settings, out="run")
    convert_to_format_3("run")
    depthfuse.train(data, out="run", resume=True)
    # No current model has the tiny backbone, so no depth head is borrowed.
    assert read_config("run")["architecture"]["estimator"] == "none"
