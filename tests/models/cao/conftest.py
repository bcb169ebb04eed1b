"""Fixtures that train the recipes `cao-*` on a tiny backbone."""

from pathlib import Path

import pytest
from safetensors.torch import load_file
from scenes import write_dataset
from small_recipes import get_cao_settings

import depthfuse


@pytest.fixture(scope="session")
def train(two_stream_settings, tmp_path_factory):
    """Return a function that trains the recipe cao-`name` and returns the report.

    `overrides` are recipe settings, and `options` are keywords of `depthfuse.train`.
    """

    def train_recipe(data, name, step_count=2, overrides=None, *, validate=True, **options):
        settings = {**two_stream_settings, **get_cao_settings(name), "steps": step_count, **(overrides or {})}
        options = {"depth_unit": "mm", "device": "cpu", "out": tmp_path_factory.mktemp("run"), **options}
        with pytest.MonkeyPatch.context() as patch:
            if not validate:
                patch.setattr("depthfuse.training.validation.validate_model", lambda *_, **__: None)
            return depthfuse.train(data, recipe=f"cao-{name}", settings=settings, **options)

    return train_recipe


@pytest.fixture(scope="session")
def small_dataset(tmp_path_factory):
    """Return the directory of a dataset with 8 training frames and 2 validation frames."""
    return write_dataset(tmp_path_factory.mktemp("small"), train_count=8, val_count=2)


@pytest.fixture(scope="session")
def read_state():
    """Return a function that reads a model's weights whose keys start with `prefix`, and removes that prefix."""

    def read_model_state(model_directory, prefix=""):
        state = load_file(Path(model_directory, "model.safetensors"))
        return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}

    return read_model_state


@pytest.fixture(scope="session")
def find_changed_keys():
    """Return a function that lists the keys of the non-empty `state` whose values differ in `reference_state`."""

    def compare_states(state, reference_state):
        assert state
        return [key for key, value in state.items() if not value.equal(reference_state[key])]

    return compare_states
