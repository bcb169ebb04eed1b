"""The files in a run's directory `unfinished`, which hold all that `--resume` needs."""

import json
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from depthfuse.config.model_store import SavedModel, find_model, read_model_copy
from depthfuse.config.recipe_loader import RecipeDefinitions, resolve_recipe_definitions
from depthfuse.errors import DepthfuseError, FileError
from depthfuse.io.files import PARTIAL_PREFIX, PathLike, read_json, write_atomically
from depthfuse.io.output_lock import ARGUMENTS_FILE, LOCK_FILE, UNFINISHED_DIRECTORY
from depthfuse.training import distributed
from depthfuse.training.legacy_files import LEGACY_DIRECTORY, LEGACY_MODEL_NAMES
from depthfuse.training.saved_options import add_hub_prefixes

FORMAT_VERSION = 5  # of arguments.json and of everything in `unfinished`
MIN_FORMAT_VERSION = 3  # which has neither recipes.json nor borrowed models; see `requires_legacy_files`
# Earlier versions name hub repositories without a prefix, and continue with the dataset rules of 0.7.0.
_MIN_CURRENT_VERSION = 5

_RECIPES_FILE = "recipes.json"
_BORROWED_DIRECTORY = "borrowed"
_STAGE_PATTERNS = ("stage*.safetensors", "stage*.done")


@dataclass(frozen=True)
class SavedArguments:
    """The contents of arguments.json."""

    format_version: int
    command: str
    arguments: dict[str, Any]
    data_digest: str | None = None  # of the data at the start of the last command; 0.7.0 recorded none

    @property
    def is_legacy(self) -> bool:
        """Whether 0.7.0 started the run."""
        return self.format_version < _MIN_CURRENT_VERSION


@dataclass(frozen=True)
class Run[Options]:
    """An open run: its directory, and the options and recipes that it started with."""

    directory: Path
    options: Options
    recipe_definitions: RecipeDefinitions
    is_finished: bool = False  # whether it had finished before this command started
    is_legacy: bool = False  # whether 0.7.0 started it
    is_resumed: bool = False  # whether an earlier command has saved progress, and so has accepted the data
    uses_legacy_files: bool = False  # see `requires_legacy_files`

    def pin_model(self, role: str, name: PathLike) -> SavedModel:
        """Return the model `name`, and store a copy under `role`. If that copy exists, return it instead.

        A resumed run thus has the same frozen weights even if the model has changed. All ranks must call this.
        """
        copy_directory = self.directory / UNFINISHED_DIRECTORY / _BORROWED_DIRECTORY / role
        if distributed.run_on_rank_zero(copy_directory.exists):
            return read_model_copy(copy_directory)
        if self.uses_legacy_files and name in LEGACY_MODEL_NAMES:
            # Not copied, because a stage whose checkpoint is deleted needs a complete model to start from.
            return find_model(LEGACY_DIRECTORY / name)
        model = find_model(name)
        distributed.run_on_rank_zero(lambda: _store_model_copy(model, copy_directory))
        return model

    def pin_file(self, path: Path) -> Path:
        """Return the run's copy of the installed file `path`, which the first call makes. All ranks must call this."""
        copy_path = self.directory / UNFINISHED_DIRECTORY / _BORROWED_DIRECTORY / path.name
        distributed.run_on_rank_zero(lambda: _store_file_copy(path, copy_path))
        return copy_path


def _store_file_copy(path: Path, copy_path: Path) -> None:
    if not copy_path.exists():
        copy_path.parent.mkdir(exist_ok=True)
        with write_atomically(copy_path, fsync=True) as partial_path:
            shutil.copyfile(path, partial_path)


def _store_model_copy(model: SavedModel, copy_directory: Path) -> None:
    copy_directory.parent.mkdir(exist_ok=True)
    with write_atomically(copy_directory) as partial_directory:
        model.copy_files(partial_directory)


def write_arguments(run_directory: Path, saved: SavedArguments) -> None:
    """Write arguments.json, which marks `run_directory` as an unfinished run."""
    _write_json(run_directory / UNFINISHED_DIRECTORY / ARGUMENTS_FILE, asdict(saved))


def read_arguments(directory: Path, command: str) -> SavedArguments:
    """Read arguments.json in `directory`, and verify that this release's `command` can interpret it."""
    saved = read_json(directory / ARGUMENTS_FILE, SavedArguments, "Start a new run.")
    if saved.format_version > FORMAT_VERSION:
        raise DepthfuseError(
            f"{directory} has run format {saved.format_version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade depthfuse."
        )
    if saved.command != command:
        raise DepthfuseError(f"{directory} was started by `depthfuse {saved.command}`. Resume it with that command.")
    if not (isinstance(saved.arguments.get("data"), list) and isinstance(saved.arguments.get("settings"), dict)):
        raise FileError(directory / ARGUMENTS_FILE, "lacks the argument `data` or `settings`.", "Start a new run.")
    if saved.is_legacy:
        return replace(saved, arguments=add_hub_prefixes("options", saved.arguments))
    return saved


def pin_recipe_definitions(run_directory: Path) -> RecipeDefinitions:
    """Return the recipes that the run has stored. If it has none yet, store the installed ones first."""
    path = run_directory / UNFINISHED_DIRECTORY / _RECIPES_FILE
    if not path.exists():
        _write_json(path, {name: asdict(definition) for name, definition in resolve_recipe_definitions().items()})
    return read_json(path, RecipeDefinitions, "Start a new run.")


def requires_legacy_files(run_directory: Path) -> bool:
    """Return whether 0.7.0 has saved progress, which depends on that release's recipes and bundled weights.

    Later releases store the recipes before any checkpoint. A run of 0.7.0 without progress starts as a new run does.
    """
    return has_checkpoint(run_directory) and not (run_directory / UNFINISHED_DIRECTORY / _RECIPES_FILE).exists()


def has_checkpoint(run_directory: Path) -> bool:
    """Return whether any stage has saved progress."""
    return any(any((run_directory / UNFINISHED_DIRECTORY).glob(pattern)) for pattern in _STAGE_PATTERNS)


def remove_partial_files(directory: Path) -> None:
    """Delete what an interrupted `write_atomically` has left anywhere below `directory`."""
    for path in list(directory.rglob(f"{PARTIAL_PREFIX}*")):
        shutil.rmtree(path, ignore_errors=True)


def remove_state(run_directory: Path) -> None:
    """Delete the files that a run wrote to `unfinished`, and the directory if nothing else is in it."""
    state_directory = run_directory / UNFINISHED_DIRECTORY
    remove_partial_files(state_directory)
    # arguments.json is deleted first, so that no run resumes from a partial state. The lock file is deleted last,
    # because it tells a later command that the remaining files belong to a run.
    for pattern in (ARGUMENTS_FILE, _RECIPES_FILE, *_STAGE_PATTERNS):
        for path in list(state_directory.glob(pattern)):
            path.unlink()
    shutil.rmtree(state_directory / _BORROWED_DIRECTORY, ignore_errors=True)
    with suppress(FileNotFoundError, PermissionError):  # Windows cannot delete the lock file while it is held
        (state_directory / LOCK_FILE).unlink()
    with suppress(OSError):
        state_directory.rmdir()


def _write_json(path: Path, content: object) -> None:
    with write_atomically(path, fsync=True) as partial_path:
        partial_path.write_text(json.dumps(content, indent=2), encoding="utf-8")
