"""Locks an output directory for one command, and moves the output of an interrupted command to a subdirectory.

The subdirectory `.running` holds the file lock. If it exists and is not locked, a command was interrupted.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from depthfuse.errors import DepthfuseError
from depthfuse.io.file_lock import hold_file_lock
from depthfuse.progress import log

UNFINISHED_DIRECTORY = "unfinished"  # in a run directory: the state that --resume reads
ARGUMENTS_FILE = "arguments.json"  # in UNFINISHED_DIRECTORY, it marks a run that --resume can continue
LOCK_FILE = "lock"

_RUNNING_MARKER = ".running"
_BACKUP_NAME = "interrupted"
_BACKUP_PATTERN = re.compile(rf"{_BACKUP_NAME}(-\d+)?")


@contextmanager
def lock_output_directory(directory: Path, input_paths: Iterable[Path]) -> Iterator[None]:
    """Hold the lock of `directory`. Raise DepthfuseError unless it is empty or an interrupted command has left it.

    `input_paths` are those that the command reads, which must not be moved.
    """
    marker = directory / _RUNNING_MARKER
    was_interrupted = marker.is_dir()
    _require_available(directory, was_interrupted)
    with ExitStack() as stack:
        try:
            marker.mkdir(exist_ok=True)
            busy_message = f"{directory} is in use by a running command. Wait for it, or give --out another directory."
            stack.enter_context(hold_file_lock(marker / LOCK_FILE, busy_message))
        except OSError as error:
            raise DepthfuseError(
                f"{directory} cannot be written ({error.strerror}). Give --out a writable directory."
            ) from None

        is_incomplete = was_interrupted
        try:
            _require_available(directory, was_interrupted)  # another command may have run since the first check
            is_incomplete = True
            with _back_up_entries(directory, input_paths):
                yield
            is_incomplete = False
        finally:
            with suppress(OSError):
                if not (is_incomplete and _list_entries(directory)):
                    if sys.platform == "win32":  # Windows cannot delete an open file
                        stack.close()
                    remove_running_marker(directory)


def remove_running_marker(directory: Path) -> None:
    """Mark the content of `directory` as a finished result, which no command moves."""
    with suppress(OSError):
        (directory / _RUNNING_MARKER / LOCK_FILE).unlink(missing_ok=True)
        (directory / _RUNNING_MARKER).rmdir()


def find_unused_path(directory: Path, name: str) -> Path:
    """Return the first of NAME, NAME-2, ... in `directory` that does not exist."""
    candidates = (directory / (name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(path for path in candidates if not os.path.lexists(path))


def _require_available(directory: Path, was_interrupted: bool) -> None:
    """Raise DepthfuseError if `directory` is a file, or holds a resumable run, a finished result or a user's files."""
    if (directory / UNFINISHED_DIRECTORY / ARGUMENTS_FILE).exists():
        raise DepthfuseError(
            f"{directory} holds an unfinished run, which `depthfuse train --resume`, `compare --resume` or "
            "`label --resume` continues. Give --out a new or empty directory."
        )
    if not directory.is_dir() or (not was_interrupted and _list_entries(directory)):
        raise DepthfuseError(f"{directory} is in use, and is not overwritten. Give --out a new or empty directory.")


@contextmanager
def _back_up_entries(directory: Path, input_paths: Iterable[Path]) -> Iterator[None]:
    """Move the entries of `directory` to a new subdirectory, and back if the block fails before it writes a file."""
    names = _list_output_entries(directory)
    if not names:
        yield
        return
    _require_inputs_outside(directory, input_paths)
    backup_directory = find_unused_path(directory, _BACKUP_NAME)
    backup_directory.mkdir()
    _move_entries(names, directory, backup_directory)
    log.warning("%s held the output of an interrupted command, which is moved to %s.", directory, backup_directory)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            if not _list_output_entries(directory):
                _move_entries(names, backup_directory, directory)
                backup_directory.rmdir()
                log.warning("Nothing was written, so the content of %s is moved back.", backup_directory)
        raise


def _require_inputs_outside(directory: Path, input_paths: Iterable[Path]) -> None:
    """Raise DepthfuseError if one of `input_paths`, or the working directory, would be moved."""
    resolved_directory = directory.resolve()
    paths = list(input_paths)
    if Path.cwd() != resolved_directory:
        paths.append(Path.cwd())
    for path in paths:
        # The parents are resolved too, because a symbolic link in `directory` may point outside it.
        parents = Path(os.path.abspath(path)).parents  # noqa: PTH100
        if any(candidate.resolve().is_relative_to(resolved_directory) for candidate in (path, *parents)):
            raise DepthfuseError(
                f"{directory} holds the output of an interrupted command, which cannot be moved because this command "
                f"uses {path}. Give --out another directory."
            )


def _move_entries(names: Iterable[str], source: Path, destination: Path) -> None:
    for name in names:
        (source / name).rename(destination / name)


def _list_entries(directory: Path) -> list[str]:
    return [path.name for path in directory.iterdir() if path.name != _RUNNING_MARKER]


def _list_output_entries(directory: Path) -> list[str]:
    """Return the names in `directory`, except for the marker and the backups of earlier interruptions."""
    return [name for name in _list_entries(directory) if not _BACKUP_PATTERN.fullmatch(name)]
