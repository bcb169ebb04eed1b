"""Writes the directory `model` of a run, which holds what inference needs, and none of the user's paths or images."""

import filecmp
import os
import shutil
from pathlib import Path

from depthfuse.config.model_store import ESTIMATOR_DIRECTORY, EXPORT_FILE, GRAPH_FILE, SavedModel, read_model_copy
from depthfuse.io.files import write_atomically
from depthfuse.io.hub import CONFIG_FILE, WEIGHTS_FILE
from depthfuse.io.output_lock import find_unused_path
from depthfuse.progress import log

SHAREABLE_DIRECTORY = "model"


def write_shareable_model(saved: SavedModel) -> None:
    """Write `saved` and its estimator to its subdirectory SHAREABLE_DIRECTORY. config.json is written last."""
    destination = saved.directory / SHAREABLE_DIRECTORY
    _create_directory(destination)
    if (saved.directory / ESTIMATOR_DIRECTORY).is_dir():
        _create_directory(destination / ESTIMATOR_DIRECTORY)
        _copy_without_paths(read_model_copy(saved.directory / ESTIMATOR_DIRECTORY), destination / ESTIMATOR_DIRECTORY)
    _copy_without_paths(saved, destination)


def _copy_without_paths(saved: SavedModel, directory: Path) -> None:
    """Write the files of `saved` to `directory`, without the paths in its config. An export has none."""
    source_path = saved.export_path or saved.weights_path
    copy_path = directory / (EXPORT_FILE if saved.export_path else WEIGHTS_FILE)
    # Only an earlier copy of the same weights is replaced. Any other file is the user's.
    if not (copy_path.is_file() and filecmp.cmp(source_path, copy_path, shallow=False)):
        _back_up_file(copy_path)
        if not saved.export_path:
            _back_up_file(directory / CONFIG_FILE)
            _back_up_file(directory / GRAPH_FILE)
        with write_atomically(copy_path) as partial_path:
            try:
                partial_path.hardlink_to(source_path)
            except OSError:  # the file system has no hard links
                shutil.copyfile(source_path, partial_path)
    if not saved.export_path:
        if saved.template_path.is_file():
            with write_atomically(directory / GRAPH_FILE) as partial_path:
                shutil.copyfile(saved.template_path, partial_path)
        SavedModel(directory, saved.config.remove_paths()).write_config()


def _create_directory(path: Path) -> None:
    if not path.is_dir():
        _back_up_file(path)
        path.mkdir()


def _back_up_file(path: Path) -> None:
    """Rename `path`, if it exists, to an unused name."""
    if os.path.lexists(path):
        backup_path = path.rename(find_unused_path(path.parent, f"{path.name}.backup"))
        log.warning("%s does not belong to this model, and is renamed to %s.", path, backup_path.name)
