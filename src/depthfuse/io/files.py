"""Reads text files with errors that name the file, writes files atomically, and creates output directories."""

import csv
import io
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path
from pydantic import TypeAdapter, ValidationError

from depthfuse.errors import DepthfuseError, FileError, format_validation_error
from depthfuse.io.output_lock import lock_output_directory

PathLike = str | os.PathLike[str]

PARTIAL_PREFIX = ".partial-"  # starts the name of the temporary directory of a file that is being written

_MAX_YAML_ERROR_LENGTH = 300


def require_file(path: PathLike) -> None:
    """Raise FileError if `path` is a directory or does not exist."""
    if Path(path).is_dir():
        raise FileError(path, "is a directory.", "Give the path of a file.")
    if not Path(path).exists():
        raise FileError(path, "does not exist.", "Check the path.")


def read_bytes(path: PathLike) -> bytes:
    """Return a file's content, or raise FileError."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (constructing a Path takes longer than reading a small file)
            return file.read()
    except OSError as error:
        require_file(path)
        raise FileError(path, f"cannot be read ({error.strerror}).", "Check its permissions.") from None
    except ValueError:  # a null character or a lone surrogate
        raise FileError(repr(str(path)), "is not a valid path.", "Check the path.") from None


def read_text(path: PathLike) -> str:
    """Return the content of a UTF-8 file, without a byte order mark."""
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise FileError(path, "is not UTF-8 text.", "Save it again as UTF-8.") from None


def read_lines(path: PathLike) -> list[tuple[int, str]]:
    """Return (line number, stripped text) for each line that is not blank."""
    stripped_lines = map(str.strip, read_text(path).splitlines())
    return [(line_number, line) for line_number, line in enumerate(stripped_lines, 1) if line]


def read_csv_rows(path: PathLike) -> list[tuple[int, list[str]]]:
    """Return (line number, non-empty stripped cells) for each row that has such a cell.

    The delimiter is the most frequent of comma, semicolon and tab.
    """
    text = read_text(path)
    delimiter = max(",;\t", key=text.count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for row in reader:
            cells = [cell for cell in map(str.strip, row) if cell]
            if cells:
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise FileError(path, f"is not valid CSV ({error}).", "Save it again as CSV.") from None
    return rows


def read_json[T](path: PathLike, schema: type[T], fix: str) -> T:
    """Parse a JSON file and validate it against `schema` with pydantic. `fix` ends the error message."""
    try:
        return TypeAdapter(schema).validate_json(read_text(path))
    except ValidationError as error:
        raise FileError(path, f"is invalid ({format_validation_error(error)}).", fix) from None


def read_yaml(path: PathLike, fix: str) -> object:
    """Return the first document of a YAML file. All scalars are strings, since a class may be named `no` or `1.10`."""
    import yaml

    from depthfuse.io.yaml_loader import ContentError, LimitedLoader

    text = read_text(path).replace("\xa0", " ")
    text = text.removeprefix("%YAML:1.0")  # OpenCV's header is not a valid YAML directive
    try:
        return next(yaml.load_all(text, LimitedLoader), None)
    except ContentError as error:
        raise FileError(path, *error.args) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # PyYAML does not validate the range of an escape
        reason = " ".join(str(error).split())[:_MAX_YAML_ERROR_LENGTH]
        raise FileError(path, f"is not valid YAML ({reason}).", fix) from None


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of DEPTHFUSE_CACHE or of the user's cache directory, creating it if necessary."""
    directory = Path(os.environ.get("DEPTHFUSE_CACHE") or user_cache_path("depthfuse")) / name
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DepthfuseError(
            f"The cache directory {directory} cannot be created ({error.strerror}). "
            "Set DEPTHFUSE_CACHE to a writable directory."
        ) from None
    return directory


@contextmanager
def write_atomically(path: Path, fsync: bool = False) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    With `fsync`, the content is flushed to the disk first, so that a power failure cannot leave `path` truncated.
    """
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=PARTIAL_PREFIX) as temporary_directory:
        temporary_path = Path(temporary_directory) / path.name
        yield temporary_path
        if fsync:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)


@contextmanager
def create_output_directory(out: PathLike | None, name: str, input_paths: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a locked output directory: `out`, or else the first of runs/NAME, runs/NAME-2, ... that does not exist.

    `name` is the command's name. `out` must be new, empty or left by an interrupted command, whose files are then
    moved to a subdirectory. That is refused if `out` contains one of `input_paths`.
    A directory that this function has created is removed at the end if it is still empty.
    """
    if out is None:
        directory = _create_numbered_directory(name)
        is_new = True
    else:
        directory = Path(out)
        is_new = _try_create_directory(directory)
    try:
        with lock_output_directory(directory, input_paths):
            yield directory
    finally:
        if is_new:
            with suppress(OSError):
                directory.rmdir()


def _create_numbered_directory(name: str) -> Path:
    """Create and return the first of runs/NAME, runs/NAME-2, ... that does not exist."""
    directory = Path("runs", name)
    run_number = 1
    while not _try_create_directory(directory):
        run_number += 1
        directory = Path("runs", f"{name}-{run_number}")
    return directory


def _try_create_directory(directory: Path) -> bool:
    """Create `directory` and return True, or return False if the path exists."""
    try:
        directory.mkdir(parents=True)
    except OSError as error:
        if os.path.lexists(directory):
            return False
        raise DepthfuseError(
            f"{directory} cannot be created ({error.strerror}). Give --out a writable directory."
        ) from None
    return True
