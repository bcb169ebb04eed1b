"""The disk cache of ONNX graphs. A cache hit imports neither PyTorch nor `onnx`."""

import hashlib
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import RLock

from depthfuse.config.input_grid import Grid
from depthfuse.config.model_store import SavedModel
from depthfuse.io.disk_cache import compute_checksum, list_cache_files
from depthfuse.io.files import PARTIAL_PREFIX, get_cache_directory
from depthfuse.options.choices import GraphPrecision
from depthfuse.progress import log

# The libraries whose versions can change a traced or a quantized graph.
GRAPH_LIBRARIES = ("numpy", "onnx", "onnx_ir", "onnxruntime", "onnxscript", "sympy", "timm", "torch", "torchvision")
TRACE_CACHE = "graphs/traces"  # graphs without weights

_GRAPH_CACHE = "graphs"
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# Matches NAME-VERSION.dist-info, also for a variant such as onnxruntime_gpu.
_METADATA_DIRECTORY_PATTERN = re.compile(rf"({'|'.join(GRAPH_LIBRARIES)})(_\w+)?-.+\.(dist|egg)-info", re.IGNORECASE)
_MAX_CACHED_GRAPHS = 24
_MAX_CACHED_BYTES = 5 * 2**30  # an ONNX file has at most 2 GB, so both precisions of any model fit
_CHUNK_BYTES = 2**16  # small enough to stay in the CPU cache between the read and the checksum
_BUILD_LOCK = RLock()  # the exporter is not thread-safe


def get_graph_path(model: SavedModel, precision: GraphPrecision, grid: Grid | None = None) -> Path:
    """Return the cached ONNX file of `model`, which is built if it is missing or corrupted.

    Without `grid`, the graph supports any grid.
    """
    stem = format_stem(model, grid, precision)
    return get_cached_file(_GRAPH_CACHE, stem, partial(_build_graph, model, precision, grid))


def get_compiled_graph_path(
    model: SavedModel,
    precision: GraphPrecision,
    grid: Grid | None,
    target: str,
    compile_graph: Callable[[Path, Path], None],
) -> Path:
    """Return the cached result of `compile_graph(source_path, output_path)` on the graph of `get_graph_path`.

    `target` identifies the runtime and the hardware for which the result is valid. The source is not cached.
    """

    def write_compiled_graph(path: Path) -> None:
        source_path = path.with_name("source.onnx")
        _build_graph(model, precision, grid, source_path)
        compile_graph(source_path, path)

    return get_cached_file(_GRAPH_CACHE, format_stem(model, grid, f"{precision}_{target}"), write_compiled_graph)


def format_stem(model: SavedModel, grid: Grid | None, variant: str) -> str:
    """Return the part of a cached file's name that precedes its checksum."""
    return "-".join(map(str, (compute_graph_key(model), *(grid or ()), variant)))


def get_cached_file(cache_name: str, stem: str, write: Callable[[Path], None]) -> Path:
    """Return the ONNX file `stem` of the cache `cache_name`. `write` creates it if it is missing or corrupted."""
    with _BUILD_LOCK:
        directory = get_cache_directory(cache_name)
        if path := _find_intact_graph(directory, stem):
            return path
        with TemporaryDirectory(dir=directory, prefix=PARTIAL_PREFIX) as temporary_directory:
            temporary_path = Path(temporary_directory, f"{stem}.onnx")
            write(temporary_path)
            path = temporary_path.replace(directory / _compute_file_name(stem, temporary_path))
        _evict_graphs(directory)
        return path


def _evict_graphs(directory: Path) -> None:
    """Remove the least recently used graphs that exceed the limits on their count and on their total size."""
    total_bytes = 0
    for index, (path, file_bytes) in enumerate(reversed(list_cache_files(directory, "*.onnx"))):
        total_bytes += file_bytes
        if index >= _MAX_CACHED_GRAPHS or total_bytes > _MAX_CACHED_BYTES:
            with suppress(FileNotFoundError, PermissionError):  # Windows cannot delete a file that a session maps
                path.unlink()


def _find_intact_graph(directory: Path, stem: str) -> Path | None:
    """Return the file STEM-CHECKSUM.onnx and mark it as recently used. Remove it if its checksum differs."""
    for name in os.listdir(directory):  # noqa: PTH208
        if not name.startswith(f"{stem}-"):
            continue
        path = directory / name
        with suppress(FileNotFoundError):  # another process has removed it
            if name == _compute_file_name(stem, path):
                with suppress(OSError):  # the cache may be read-only
                    os.utime(path)
                return path
            log.warning("The cached graph %s is corrupted.", path)
            path.unlink()
    return None


def _compute_file_name(stem: str, path: Path) -> str:
    """Return the name in the cache for the content of `path`. One rename thus stores a graph and its checksum."""
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = compute_checksum(chunk, checksum)
    return f"{stem}-{checksum:08x}.onnx"


def _build_graph(model: SavedModel, precision: GraphPrecision, grid: Grid | None, path: Path) -> None:
    """Write the graph to `path`. The imports are deferred, because a cache hit needs no `onnx`."""
    from depthfuse.onnx_graph.assembly import write_graph
    from depthfuse.onnx_graph.template_store import load_template

    write_graph(model, load_template(model, grid), precision, path)


def compute_graph_key(model: SavedModel) -> str:
    """Return a digest of the model's architecture and files, this package's source, and the libraries' versions."""
    digest = hashlib.sha256(_compute_code_digest())
    digest.update(model.config.model_dump_json(include={"backbone_sha256", "architecture"}).encode())
    for path in filter(Path.is_file, (model.weights_path, model.template_path)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


@cache
def _compute_code_digest() -> bytes:
    """Return a digest of the libraries' versions, and of the path and content of every .py file in the package."""
    digest = hashlib.sha256(repr(find_library_versions()).encode())
    # Strings instead of Path objects halve the time, which is part of each command's start-up.
    root = str(_PACKAGE_DIRECTORY)
    for directory, subdirectories, file_names in os.walk(root):
        subdirectories[:] = sorted(name for name in subdirectories if name != "__pycache__")
        for name in sorted(name for name in file_names if name.endswith(".py")):
            path = f"{directory}{os.sep}{name}"
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                content = file.read()
            digest.update(os.fsencode(f"{path.removeprefix(root)}\0{len(content)}\0"))
            digest.update(content)
    return digest.digest()


def find_library_versions() -> list[str]:
    """Return the NAME-VERSION.dist-info directory names of GRAPH_LIBRARIES, in the order of `sys.path`.

    `importlib.metadata.version` would parse each library's METADATA file, which is much slower.
    """
    names: list[str] = []
    for directory in sys.path:
        with suppress(OSError):  # an entry may be missing, or be a zip file
            names += sorted(filter(_METADATA_DIRECTORY_PATTERN.fullmatch, os.listdir(directory or ".")))  # noqa: PTH208
    return list(dict.fromkeys(names))
