"""Reuses a benchmark's result only if the code, the arguments and the input files are those that produced it."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import depthfuse
from depthfuse.onnx_graph.cache import find_library_versions

PACKAGE_DIRECTORY = Path(depthfuse.__file__).parent  # includes the recipes and the bundled models


def get_or_compute_result(
    output_directory: Path, arguments: object, input_directories: Iterable[Path], compute_result: Callable[[], Any]
) -> Any:
    """Return the saved result of `output_directory` if it is current. Otherwise delete the directory, and compute it.

    `arguments` is any value whose `repr` identifies the command.
    """
    fingerprint = compute_fingerprint(arguments, input_directories)
    record_path = _get_record_path(output_directory)
    if record_path.exists() and output_directory.exists():
        record = json.loads(record_path.read_text())
        if record["fingerprint"] == fingerprint:
            return record["result"]
    record_path.unlink(missing_ok=True)
    shutil.rmtree(output_directory, ignore_errors=True)
    result = compute_result()
    record_path.write_text(json.dumps({"fingerprint": fingerprint, "result": result}))
    return result


def read_result(output_directory: Path) -> Any:
    """Return the last result of `get_or_compute_result` for `output_directory`."""
    return json.loads(_get_record_path(output_directory).read_text())["result"]


def compute_fingerprint(arguments: object, input_directories: Iterable[Path]) -> str:
    """Return a digest of `arguments`, the package's files, the libraries' versions, and the input files' metadata."""
    digest = hashlib.sha256(repr((arguments, find_library_versions())).encode())
    for path in _list_files(PACKAGE_DIRECTORY):
        digest.update(repr(path.relative_to(PACKAGE_DIRECTORY)).encode())
        digest.update(path.read_bytes())
    for directory in input_directories:
        for path in _list_files(directory):
            status = path.stat()
            digest.update(repr((path, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()


def _list_files(directory: Path) -> list[Path]:
    paths = directory.rglob("*", recurse_symlinks=True)
    return sorted(path for path in paths if path.is_file() and "__pycache__" not in path.parts)


def _get_record_path(output_directory: Path) -> Path:
    return output_directory.with_name(f"{output_directory.name}.result.json")
