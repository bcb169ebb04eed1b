"""The recipes and the bundled weights of 0.7.0, which that release's unfinished runs need but do not store."""

from depthfuse.config.model_store import BUNDLED_DIRECTORY
from depthfuse.config.recipe_loader import RecipeDefinitions
from depthfuse.io.files import read_json

LEGACY_DIRECTORY = BUNDLED_DIRECTORY / "0.7.0"
LEGACY_RECIPES_PATH = LEGACY_DIRECTORY / "recipes.json"
# The subdirectories of LEGACY_DIRECTORY. These models have only their adapters and their depth head.
LEGACY_MODEL_NAMES = ("indoor", "indoor-accurate", "indoor-realtime")


def read_legacy_recipes() -> RecipeDefinitions:
    """Return the recipes of 0.7.0. A key that they lack has a default in code with that release's behavior."""
    return read_json(LEGACY_RECIPES_PATH, RecipeDefinitions, "Reinstall depthfuse.")
