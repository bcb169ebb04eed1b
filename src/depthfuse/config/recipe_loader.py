"""Loads recipes from the TOML files in `models/FAMILY/recipes/`."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from depthfuse.config.families import MODELS_DIRECTORY, load_families
from depthfuse.config.recipe import Recipe
from depthfuse.errors import DepthfuseError, format_validation_error


@dataclass(frozen=True)
class RecipeDefinition:
    """The contents of a recipe's TOML file, with `extends` resolved."""

    family: str
    settings: dict[str, Any]


RecipeDefinitions = dict[str, RecipeDefinition]  # by recipe name


def read_recipe_definitions() -> RecipeDefinitions:
    """Return the definitions of all installed recipes, sorted by name."""
    paths = sorted(MODELS_DIRECTORY.glob("*/recipes/*.toml"), key=lambda path: path.stem)
    files = {path.stem: tomllib.loads(path.read_text(encoding="utf-8")) for path in paths}
    return {path.stem: RecipeDefinition(path.parents[1].name, resolve_extends(path.stem, files)) for path in paths}


def resolve_recipe_definitions() -> RecipeDefinitions:
    """Return `read_recipe_definitions()` with a value for every key, including those that have a default in code."""
    definitions = read_recipe_definitions()
    return {
        name: RecipeDefinition(definition.family, load_recipe(name, definitions=definitions).model_dump(mode="json"))
        for name, definition in definitions.items()
    }


def get_recipe_names() -> list[str]:
    """Return the names of all installed recipes, sorted."""
    return list(read_recipe_definitions())


def load_recipe(
    name: str, overrides: Mapping[str, object] | None = None, definitions: RecipeDefinitions | None = None
) -> Recipe:
    """Return the recipe `name` with `overrides` applied. A run passes the `definitions` that it started with."""
    definitions = definitions or read_recipe_definitions()
    if name not in definitions:
        raise DepthfuseError(f"There is no recipe {name!r}. Choose from: {', '.join(definitions)}.")
    definition = definitions[name]
    recipe_type = load_families()[definition.family].recipe_types[definition.settings.get("system")]
    try:
        return recipe_type.model_validate({"name": name, **definition.settings, **(overrides or {})})
    except ValidationError as error:
        keys = ", ".join(key for key in recipe_type.model_fields if key not in ("name", "description"))
        raise DepthfuseError(f"--set is invalid ({format_validation_error(error)}). The keys are: {keys}.") from None


def resolve_extends(name: str, files: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the settings of the parsed TOML file `name`, merged over those of the recipe that it `extends`."""
    settings = dict(files[name])
    if "extends" not in settings:
        return settings
    return resolve_extends(settings.pop("extends"), files) | settings
