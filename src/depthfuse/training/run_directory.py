"""Creates a run's directory, or finds the one to resume, and locks it while the run is in progress."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from depthfuse.config.input_paths import find_input_paths
from depthfuse.config.option_values import restore_options
from depthfuse.errors import DepthfuseError
from depthfuse.io.file_lock import hold_file_lock
from depthfuse.io.files import create_output_directory
from depthfuse.io.output_lock import ARGUMENTS_FILE, LOCK_FILE, UNFINISHED_DIRECTORY, remove_running_marker
from depthfuse.progress import log
from depthfuse.training import distributed, run_state
from depthfuse.training.data_digest import compute_data_digest
from depthfuse.training.legacy_files import read_legacy_recipes
from depthfuse.training.run_state import FORMAT_VERSION, MIN_FORMAT_VERSION, Run, SavedArguments
from depthfuse.training.saved_options import (
    ResumableOptions,
    find_conflicting_option,
    serialize_options,
    to_path_list,
)


@contextmanager
def open_run[T: ResumableOptions](command: str, options: T) -> Iterator[Run[T]]:
    """Yield a new run, or with `options.resume` the run to continue. A block that completes marks it as finished."""
    _require_equal_options_on_all_ranks(options)
    with ExitStack() as stack:
        run = distributed.run_on_rank_zero(lambda: stack.enter_context(_open_directory(command, options)))
        if not all(distributed.all_gather_objects(run.directory.is_dir())):
            raise DepthfuseError(
                f"{run.directory} is not visible on every machine. Give --out a directory on a shared file system."
            )
        # Each rank keeps its own `data`, because each machine may have its own copy of the dataset.
        if run.options is not None:
            options = restore_options(options, run.options)
        yield replace(cast(Run[T], run), options=options)
        distributed.wait_for_all_ranks()  # before rank 0 deletes files that the others may still read


def _require_equal_options_on_all_ranks(options: ResumableOptions) -> None:
    """Raise DepthfuseError if the ranks differ in `out`, or in a saved option other than `data`."""
    description = json.dumps([serialize_options(options) | {"data": None}, str(options.out)])
    if len(set(distributed.all_gather_objects(description))) > 1:
        raise DepthfuseError(
            "The processes of one launch train one model, but their options differ. Launch each one separately."
        )


@contextmanager
def _open_directory(command: str, options: ResumableOptions) -> Iterator[Run[dict[str, Any] | None]]:
    """Yield a run whose `options` are the saved arguments if it is resumed, and otherwise None."""
    directory = None if options.out is None else Path(options.out)
    if directory is None and options.resume:
        directory = _find_latest_unfinished_run(command, options)

    if directory and (directory / UNFINISHED_DIRECTORY / ARGUMENTS_FILE).exists():
        if not options.resume:
            raise DepthfuseError(f"{directory} holds an unfinished run. Add --resume, or give --out a new directory.")
        saved = _read_matching_arguments(directory / UNFINISHED_DIRECTORY, command, options)
        with _track_run_outcome(directory, is_resumed=True):
            log.info("Resuming %s.", directory)
            _record_data_digest(directory, saved, options)
            uses_legacy_files = run_state.requires_legacy_files(directory)
            yield Run(
                directory,
                saved.arguments,
                read_legacy_recipes() if uses_legacy_files else run_state.pin_recipe_definitions(directory),
                is_legacy=saved.is_legacy,
                is_resumed=run_state.has_checkpoint(directory),
                uses_legacy_files=uses_legacy_files,
            )
        return

    if directory and options.resume and (directory / ARGUMENTS_FILE).exists():
        _require_unchanged_data(directory, _read_matching_arguments(directory, command, options), options)
        log.warning("%s has finished already, so nothing is trained.", directory)
        remove_running_marker(directory)
        run_state.remove_state(directory)
        yield Run(directory, None, {}, is_finished=True)
        return

    if directory and (directory / UNFINISHED_DIRECTORY / LOCK_FILE).exists():
        with _lock_directory(directory):  # a run that was killed before it wrote its arguments
            run_state.remove_state(directory)
    with (
        create_output_directory(options.out, command, find_input_paths(options)) as directory,
        _track_run_outcome(directory, is_resumed=False),
    ):
        saved = SavedArguments(FORMAT_VERSION, command, serialize_options(options))
        run_state.write_arguments(directory, saved)
        _record_data_digest(directory, saved, options)
        yield Run(directory, None, run_state.pin_recipe_definitions(directory))


def _record_data_digest(directory: Path, saved: SavedArguments, options: ResumableOptions) -> None:
    """Store the digest of the data that this command trains on. A resumed run uses corrected annotations."""
    data_digest = compute_data_digest(restore_options(options, saved.arguments), saved.is_legacy)
    run_state.write_arguments(directory, replace(saved, data_digest=data_digest))


def _require_unchanged_data(directory: Path, saved: SavedArguments, options: ResumableOptions) -> None:
    """Raise DepthfuseError unless `options.data` holds the data with which the run in `directory` finished."""
    if saved.data_digest is None:
        if saved.arguments["data"] != serialize_options(options)["data"]:
            raise DepthfuseError(f"{directory} holds a finished run on other data. Give --out a new directory.")
        log.warning("%s has no digest of its data, so changes to the dataset's files cannot be detected.", directory)
    elif compute_data_digest(restore_options(options, saved.arguments), saved.is_legacy) != saved.data_digest:
        data_paths = ", ".join(map(str, to_path_list(options.data)))
        raise DepthfuseError(
            f"{directory} holds a finished run on other data: the frames, annotations or classes in {data_paths} "
            "are missing, or differ from those that it used. Give --out a new directory."
        )


def _read_matching_arguments(directory: Path, command: str, options: ResumableOptions) -> SavedArguments:
    """Return the arguments that are saved in `directory`. Raise DepthfuseError if `options` contradict them."""
    saved = run_state.read_arguments(directory, command)
    if saved.format_version < MIN_FORMAT_VERSION:
        raise DepthfuseError(
            f"{directory} has run format {saved.format_version}, and this release resumes {MIN_FORMAT_VERSION} or "
            "later. Resume it with depthfuse 0.7.0, or start a new run."
        )
    if flag := find_conflicting_option(options, saved.arguments):
        raise DepthfuseError(f"{directory / ARGUMENTS_FILE} has another {flag}. Omit that option, or start a new run.")
    return saved


def _find_latest_unfinished_run(command: str, options: ResumableOptions) -> Path:
    """Return the latest unfinished run in runs/ on the same data, preferring one that `options` do not contradict."""
    paths = Path("runs").glob(f"{command}*/{UNFINISHED_DIRECTORY}/{ARGUMENTS_FILE}")
    data_paths = serialize_options(options)["data"]
    candidates = {}
    for path in sorted(paths, key=lambda path: -path.stat().st_mtime):
        try:
            arguments = run_state.read_arguments(path.parent, command).arguments
        except DepthfuseError as error:
            log.warning("The run in %s is skipped: %s", path.parents[1], error)
            continue
        if arguments["data"] == data_paths:
            candidates[path.parents[1]] = arguments
    if not candidates:
        raise DepthfuseError(
            "runs/ holds no unfinished run on this data. Give its directory with --out, or omit --resume."
        )
    return min(candidates, key=lambda directory: find_conflicting_option(options, candidates[directory]) is not None)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Hold the run's file lock, which the operating system releases if the process is killed."""
    (directory / UNFINISHED_DIRECTORY).mkdir(parents=True, exist_ok=True)
    busy_message = f"{directory} is locked: its run is in progress. Wait for it, or stop it."
    with hold_file_lock(directory / UNFINISHED_DIRECTORY / LOCK_FILE, busy_message):
        yield


@contextmanager
def _track_run_outcome(directory: Path, is_resumed: bool) -> Iterator[None]:
    """Lock `directory` within the block. Mark the run as finished afterwards, or keep it resumable after an error."""
    with _lock_directory(directory):
        run_state.remove_partial_files(directory)
        try:
            yield
        except BaseException as error:
            is_rejected_input = isinstance(error, DepthfuseError)
            if is_rejected_input and not (is_resumed or run_state.has_checkpoint(directory)):
                run_state.remove_state(directory)
            else:
                log.warning("The run in %s is unfinished. The same command with --resume continues it.", directory)
            raise
        # This move marks the run as finished.
        (directory / UNFINISHED_DIRECTORY / ARGUMENTS_FILE).replace(directory / ARGUMENTS_FILE)
        remove_running_marker(directory)
        run_state.remove_state(directory)
