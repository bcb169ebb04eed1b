"""Tests of the ViT family's recipes and saved architecture."""

import json

import pytest

from depthfuse.config.model_store import find_model
from depthfuse.config.recipe_loader import load_recipe
from depthfuse.training.init_sources import parse_init_source


@pytest.fixture(scope="module")
def default_model():
    return find_model("indoor")


def test_architecture_is_serialized_as_it_was_saved(default_model):
    expected = json.loads((default_model.directory / "config.json").read_text())["architecture"]
    actual = json.loads(default_model.config.architecture.model_dump_json())
    assert list(actual.items()) == list(expected.items())


def test_sharpen_is_omitted_from_json_when_false(default_model):
    architecture = default_model.config.architecture.model_copy(update={"sharpen": False})
    assert "sharpen" not in json.loads(architecture.model_dump_json())


@pytest.mark.parametrize(
    ("recipe_name", "init", "expected"),
    [
        ("fast", "indoor", "facebook/dinov2-small"),
        ("accurate", "indoor-accurate", "facebook/dinov2-base"),
        ("fast", "indoor-accurate:estimator", "facebook/dinov2-base"),
        ("fast", "indoor-accurate:depth", "facebook/dinov2-small"),
        ("fast", "indoor-large", "facebook/dinov2-large"),
        ("large", "indoor-accurate", "facebook/dinov2-large"),
    ],
)
def test_init_source_replaces_only_the_default_backbone(recipe_name, init, expected):
    recipe = load_recipe(recipe_name).adopt_backbone([parse_init_source(init, find_model)])
    assert recipe.backbone == expected
