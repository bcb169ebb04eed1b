"""The registry of model families. It is the only path from shared code to `depthfuse.models`."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from depthfuse.config.architecture import Architecture
from depthfuse.config.recipe import Recipe

MODELS_DIRECTORY = Path(__file__).parents[1] / "models"

_BUNDLED_FAMILY = "vit"


@dataclass(frozen=True)
class ModelFamily:
    """The types of one sub-package of `depthfuse.models`, which its `config` module exports as `FAMILY`."""

    recipe_types: Mapping[str | None, type[Recipe]]  # by the recipe's `system` key; None if it has no such key
    # config.json has no type tag. This returns the type for a saved `architecture`, or None for another family's.
    find_architecture_type: Callable[[Mapping[str, Any]], type[Architecture] | None]


@cache
def load_families() -> dict[str, ModelFamily]:
    """Return all model families by package name."""
    return {name: _import_family(name) for name in _list_family_names()}


def iterate_families() -> Iterator[ModelFamily]:
    """Import the families one at a time, starting with that of the bundled models, which shortens their start-up."""
    return map(_import_family, sorted(_list_family_names(), key=lambda name: name != _BUNDLED_FAMILY))


def _list_family_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules([str(MODELS_DIRECTORY)]) if module.ispkg]


def _import_family(name: str) -> ModelFamily:
    return import_module(f"depthfuse.models.{name}.config").FAMILY
