"""The output directory of `label`, with the state from which `--resume` continues an interrupted run."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from depthfuse.config.input_paths import find_input_paths
from depthfuse.config.option_values import restore_options, serialize_values
from depthfuse.errors import DepthfuseError
from depthfuse.inference.predictor import Model
from depthfuse.io.file_lock import hold_file_lock
from depthfuse.io.files import create_output_directory, read_json, write_atomically
from depthfuse.io.output_lock import ARGUMENTS_FILE, LOCK_FILE, UNFINISHED_DIRECTORY, remove_running_marker
from depthfuse.labeling.coco_records import FrameRecord
from depthfuse.options.commands import LabelOptions
from depthfuse.progress import log

_FINISHED_FILE = ".label.json"  # has the digest of the inputs and no paths, because users share the dataset
_NEW_DIRECTORY_FIX = "Give --out a new directory."


@dataclass(frozen=True)
class _SavedRun:
    """The content of the arguments file."""

    command: str
    arguments: dict[str, Any]
    input_digest: str | None = None  # a run of `train` has none
    format_version: int = 1  # `train --resume` requires this key to read `command`


@dataclass(frozen=True)
class LabelRun:
    """A locked output directory. A frame is finished once its record is saved."""

    directory: Path

    def has_record(self, index: int) -> bool:
        """Return whether the frame at `index` is finished."""
        return self._get_record_path(index).exists()

    def read_record(self, index: int) -> FrameRecord:
        """Return the record of a finished frame."""
        return msgspec.json.decode(self._get_record_path(index).read_bytes(), type=FrameRecord)

    def write_record(self, index: int, record: FrameRecord) -> None:
        """Mark the frame at `index` as finished."""
        with write_atomically(self._get_record_path(index), fsync=True) as path:
            path.write_bytes(msgspec.json.encode(record))

    def write_result(self, input_digest: str, counts: dict[str, Any]) -> None:
        """Save what `read_finished_counts` returns."""
        content = json.dumps({"input_digest": input_digest, "counts": counts})
        (self.directory / _FINISHED_FILE).write_text(content, encoding="utf-8")

    def _get_record_path(self, index: int) -> Path:
        return self.directory / UNFINISHED_DIRECTORY / f"{index}.record"


def serialize_options(options: LabelOptions) -> dict[str, Any]:
    """Return the options that determine the labels, as JSON values with absolute paths."""
    model = options.model.name if isinstance(options.model, Model) else options.model
    # abspath, because Path.resolve would replace the symbolic links that the user named.
    return serialize_values(options, {"data": os.path.abspath(options.data), "model": model})  # noqa: PTH100


def resolve_resumed_options(options: LabelOptions) -> LabelOptions:
    """Return `options` with the directory and the saved options of the run to resume, if there is one."""
    if options.out is None and options.resume:
        options = replace(options, out=_find_latest_unfinished_run(options))
    if options.out is None or not _get_arguments_path(Path(options.out)).exists():
        return options
    saved = _read_saved_run(Path(options.out))
    if saved.command != "label":
        raise DepthfuseError(f"{options.out} holds an unfinished run of `{saved.command}`. {_NEW_DIRECTORY_FIX}")
    if not options.resume:
        raise DepthfuseError(f"{options.out} holds an unfinished run. Add --resume, or give --out a new directory.")
    for name, value in serialize_options(options).items():
        # The dataset may have moved.
        if name in options.given_names and name != "data" and value != saved.arguments.get(name, value):
            flag = f"--{name.replace('_', '-')}"
            raise DepthfuseError(f"The run in {options.out} has another {flag}. Omit that option, or start a new run.")
    # A given value remains, because it may be a loaded model.
    omitted_values = {name: value for name, value in saved.arguments.items() if name not in options.given_names}
    return restore_options(options, omitted_values)


def read_finished_counts(options: LabelOptions, input_digest: str) -> dict[str, Any] | None:
    """Return the counts of the finished run that `--resume` names, or None. Raise if its inputs were different."""
    directory = Path(options.out or "")
    if not options.resume or _get_arguments_path(directory).exists() or not (directory / _FINISHED_FILE).exists():
        return None
    result = read_json(directory / _FINISHED_FILE, dict[str, Any], _NEW_DIRECTORY_FIX)
    if result.get("input_digest") != input_digest:
        raise DepthfuseError(f"{directory} holds a finished run with other data or options. {_NEW_DIRECTORY_FIX}")
    log.warning("%s has finished already, so nothing is labeled.", directory)
    _remove_state(directory)
    return result["counts"]


@contextmanager
def open_label_run(options: LabelOptions, input_digest: str) -> Iterator[LabelRun]:
    """Yield a new run, or the unfinished one in `options.out`. A block that completes marks it as finished."""
    with ExitStack() as stack:
        directory = Path(options.out or "")
        is_resumed = options.out is not None and _get_arguments_path(directory).exists()
        if not is_resumed:
            directory = stack.enter_context(create_output_directory(options.out, "label", find_input_paths(options)))
            (directory / UNFINISHED_DIRECTORY).mkdir()
        busy_message = f"{directory} is locked: its run is in progress. Wait for it, or stop it."
        with hold_file_lock(directory / UNFINISHED_DIRECTORY / LOCK_FILE, busy_message):
            if is_resumed:
                _require_unchanged_inputs(directory, input_digest)
                log.info("Resuming %s.", directory)
            else:
                with write_atomically(_get_arguments_path(directory), fsync=True) as path:
                    path.write_bytes(msgspec.json.encode(_SavedRun("label", serialize_options(options), input_digest)))
            run = LabelRun(directory)
            try:
                yield run
            except BaseException as error:
                if not isinstance(error, DepthfuseError) or _has_output(directory):
                    log.warning("The run in %s is unfinished. The same command with --resume continues it.", directory)
                else:  # so that the corrected command can use the same directory
                    shutil.rmtree(directory / UNFINISHED_DIRECTORY, ignore_errors=True)
                raise
            _get_arguments_path(directory).unlink()  # marks the run as finished
        _remove_state(directory)


def _has_output(directory: Path) -> bool:
    return (directory / "images").exists()


def _remove_state(directory: Path) -> None:
    remove_running_marker(directory)
    shutil.rmtree(directory / UNFINISHED_DIRECTORY, ignore_errors=True)


def _require_unchanged_inputs(directory: Path, input_digest: str) -> None:
    if _read_saved_run(directory).input_digest != input_digest:
        raise DepthfuseError(
            f"The dataset or the model has changed since the run in {directory} began. "
            "Restore it, or start a new run in another directory."
        )


def _get_arguments_path(directory: Path) -> Path:
    return directory / UNFINISHED_DIRECTORY / ARGUMENTS_FILE


def _read_saved_run(directory: Path) -> _SavedRun:
    return read_json(_get_arguments_path(directory), _SavedRun, _NEW_DIRECTORY_FIX)


def _find_latest_unfinished_run(options: LabelOptions) -> Path:
    """Return the latest unfinished run in runs/ on the same data."""
    data_path = serialize_options(options)["data"]
    paths = Path("runs").glob(f"label*/{UNFINISHED_DIRECTORY}/{ARGUMENTS_FILE}")
    for path in sorted(paths, key=lambda path: -path.stat().st_mtime):
        if _read_saved_run(path.parents[1]).arguments.get("data") == data_path:
            return path.parents[1]
    raise DepthfuseError("runs/ holds no unfinished run on this data. Give its directory with --out, or omit --resume.")
