"""Fixtures that build and train Schneider et al.'s networks."""

import pytest

import depthfuse
from depthfuse.config.depth_input import MeasuredDepth, NoDepth
from depthfuse.config.recipe_loader import load_recipe
from depthfuse.models.schneider.network import SchneiderNetwork
from depthfuse.models.schneider.training import build_architecture
from depthfuse.nn.backbones.pretrained import PretrainedWeights
from depthfuse.structures import Category


@pytest.fixture(scope="session")
def train_schneider():
    """Return a function that trains the recipe schneider-`variant` on the CPU, with depth in millimeters."""

    def train(data, variant, settings, **options):
        options = {"depth_unit": "mm", "device": "cpu"} | options
        return depthfuse.train(data, recipe=f"schneider-{variant}", settings=settings, **options)

    return train


@pytest.fixture(scope="session")
def build_network():
    """Return a function that builds a recipe's network with random weights, for 19 mask or 5 box classes."""

    def build(recipe_name, **settings):
        recipe = load_recipe(recipe_name, settings)
        classes = tuple(Category(index, str(index)) for index in range(19))
        architecture = build_architecture(
            recipe,
            {part: PretrainedWeights(name, name) for part, name in recipe.backbone_names.items()},
            mask_classes=classes if recipe.task == "segment" else (),
            box_classes=classes[:5] if recipe.task == "detect" else (),
            depth_input=MeasuredDepth() if recipe.has_second_input else NoDepth(),
        )
        return SchneiderNetwork(architecture).eval().requires_grad_(False)

    return build
