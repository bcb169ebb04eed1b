"""Writes src/depthfuse/bundled/0.7.0/ from the git history: the recipes and the weights that runs of 0.7.0 omit.

A checkpoint omits frozen parameters. Of a bundled model, only the adapters and the depth head can be frozen in a run,
and an estimator needs the same tensors. Each model is therefore reduced to a model with the task depth alone.
"""

import json
import subprocess
import tomllib
from pathlib import Path

from safetensors.numpy import load, save_file

from depthfuse.config.recipe_loader import resolve_extends
from depthfuse.training.legacy_files import LEGACY_DIRECTORY, LEGACY_MODEL_NAMES, LEGACY_RECIPES_PATH

RELEASE_COMMIT = "5084328"
CONFIG_COMMIT = "7dda2f1"  # the same models, whose config.json also has the terms of their training data
FAMILIES = ("cao", "schneider")  # the prefixes of the recipes that are not of the family vit


def run_git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=Path(__file__).parents[2])


def write_recipes():
    paths = run_git("ls-tree", "--name-only", RELEASE_COMMIT, "src/depthfuse/recipes/").decode().split()
    files = {
        Path(path).stem: tomllib.loads(run_git("show", f"{RELEASE_COMMIT}:{path}").decode())
        for path in paths
        if path.endswith(".toml")
    }
    lines = []
    for name in sorted(files):
        family = next(filter(name.startswith, FAMILIES), "vit")
        lines.append(f'"{name}": ' + json.dumps({"family": family, "settings": resolve_extends(name, files)}))
    LEGACY_RECIPES_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def write_depth_model(directory, weights_file_content, config_file_content):
    """Write a model that has only the adapters and the depth head of the model with these two files."""
    directory.mkdir(parents=True, exist_ok=True)
    weights = load(weights_file_content)
    frozen_weights = {key: value for key, value in weights.items() if key.startswith(("backbone.", "depth_head."))}
    save_file(frozen_weights, directory / "model.safetensors")

    config = json.loads(config_file_content)
    config |= {"tasks": ["depth"], "scores": None}
    config["architecture"] |= {"mask_classes": [], "box_classes": [], "depth_input": "none", "sharpen": False}
    (directory / "config.json").write_text(json.dumps(config) + "\n", encoding="utf-8")


if __name__ == "__main__":
    for model_name in LEGACY_MODEL_NAMES:
        write_depth_model(
            LEGACY_DIRECTORY / model_name,
            run_git("show", f"{RELEASE_COMMIT}:src/depthfuse/bundled/{model_name}/model.safetensors"),
            run_git("show", f"{CONFIG_COMMIT}:src/depthfuse/bundled/{model_name}/config.json"),
        )
    write_recipes()
