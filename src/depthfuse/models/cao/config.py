"""Registers the recipe and architecture types of this family. It imports no PyTorch."""

from collections.abc import Mapping
from typing import Any

from depthfuse.config.architecture import Architecture
from depthfuse.config.families import ModelFamily
from depthfuse.models.cao.architecture import (
    DcnfArchitecture,
    FastRcnnArchitecture,
    RcnnArchitecture,
    SegmentationArchitecture,
)
from depthfuse.models.cao.recipe import ConcatRecipe, DcnfRecipe, FastRcnnRecipe, MultitaskRecipe, RcnnRecipe


def _find_architecture_type(saved_keys: Mapping[str, Any]) -> type[Architecture] | None:
    """Return the type of the `architecture` entry of config.json, or None if it is another family's."""
    match saved_keys:
        case {"superpixels": _}:
            return DcnfArchitecture
        case {"system": "rcnn"}:
            return RcnnArchitecture
        case {"system": "fast-rcnn" | "faster-rcnn"}:
            return FastRcnnArchitecture
        case {"system": "concat" | "multitask"}:
            return SegmentationArchitecture
    return None


FAMILY = ModelFamily(
    recipe_types={
        "dcnf": DcnfRecipe,
        "rcnn": RcnnRecipe,
        "fast-rcnn": FastRcnnRecipe,
        "faster-rcnn": FastRcnnRecipe,
        "concat": ConcatRecipe,
        "multitask": MultitaskRecipe,
    },
    find_architecture_type=_find_architecture_type,
)
