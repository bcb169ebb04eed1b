"""Tests of the graph cache's key and of its hits."""

import ast
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import depthfuse
from depthfuse.config.model_store import find_model
from depthfuse.io.files import get_cache_directory
from depthfuse.onnx_graph import cache

PACKAGE_DIRECTORY = Path(depthfuse.__file__).parent
GRAPH_CONTENT = bytes(range(256)) * 1000


def compute_uncached_key(model="indoor"):
    """Return the key as a new process would compute it."""
    cache._compute_code_digest.cache_clear()
    try:
        return cache.compute_graph_key(find_model(model))
    finally:
        cache._compute_code_digest.cache_clear()


def find_third_party_imports(path):
    """Return the top-level names of the third-party modules that the file at `path` imports."""
    module_names = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            module_names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module_names.append(node.module)
    return {name.partition(".")[0] for name in module_names} - sys.stdlib_module_names - {"depthfuse"}


@pytest.fixture
def source_path(tmp_path, monkeypatch):
    """Return a deeply nested source file of a mock package, which the key hashes instead of the real one."""
    path = tmp_path / "package" / "models" / "family" / "system" / "network.py"
    path.parent.mkdir(parents=True)
    path.write_text("WIDTH = 1\n")
    monkeypatch.setattr(cache, "_PACKAGE_DIRECTORY", tmp_path / "package")
    return path


def test_key_changes_with_a_nested_source_file(source_path):
    original_key = compute_uncached_key()
    source_path.write_text("WIDTH = 2\n")
    assert compute_uncached_key() != original_key


def test_key_changes_with_the_path_of_a_source_file(source_path):
    original_key = compute_uncached_key()
    source_path.move_into(source_path.parents[1])
    assert compute_uncached_key() != original_key


def test_key_is_independent_of_the_installation_directory(source_path, tmp_path, monkeypatch):
    original_key = compute_uncached_key()
    monkeypatch.setattr(cache, "_PACKAGE_DIRECTORY", shutil.copytree(tmp_path / "package", tmp_path / "copy"))
    assert compute_uncached_key() == original_key


def test_key_hashes_from_the_package_root():
    assert cache._PACKAGE_DIRECTORY == PACKAGE_DIRECTORY


@pytest.mark.parametrize("library", [*cache.GRAPH_LIBRARIES, "onnxruntime_gpu"])
def test_key_changes_with_a_library_version(library, source_path, tmp_path, monkeypatch):
    metadata_directory = tmp_path / f"{library}-1.0.dist-info"
    metadata_directory.mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    original_key = compute_uncached_key()
    metadata_directory.rename(tmp_path / f"{library}-1.1.dist-info")
    assert compute_uncached_key() != original_key


@pytest.mark.parametrize("file_name", ["model.safetensors", "graph.onnx.gz"])
def test_key_changes_with_a_file_of_the_model(source_path, tmp_path, file_name):
    directory = shutil.copytree(find_model("indoor").directory, tmp_path / "model")
    original_key = compute_uncached_key(directory)
    with (directory / file_name).open("ab") as file:
        file.write(b"\0")
    assert compute_uncached_key(directory) != original_key


@pytest.mark.parametrize("library", cache.GRAPH_LIBRARIES)
def test_detected_version_equals_importlib_metadata(library):
    assert f"{library}-{version(library)}.dist-info" in cache.find_library_versions()


@pytest.mark.parametrize(
    "pattern", ["onnx_graph/*.py", "nn/inference_module.py", "nn/*processing.py", "models/vit/onnx_blocks.py"]
)
def test_library_list_covers_the_imports_of_graph_building(pattern):
    imports = set.union(*map(find_third_party_imports, PACKAGE_DIRECTORY.glob(pattern)))
    file_readers = {"google", "pydantic", "safetensors"}
    assert imports - file_readers <= set(cache.GRAPH_LIBRARIES)


def test_cache_hit_imports_no_pytorch(tmp_path, monkeypatch):
    monkeypatch.setenv("DEPTHFUSE_CACHE", str(tmp_path))
    path = get_cache_directory("graphs") / f"{compute_uncached_key()}-int8-00000000.onnx"  # the CRC-32 of no bytes
    path.touch()
    script = (
        "import sys; sys.modules['torch'] = None\n"  # makes `import torch` fail
        "from depthfuse.config.model_store import find_model\n"
        "from depthfuse.onnx_graph.cache import get_graph_path\n"
        "print(get_graph_path(find_model('indoor'), 'int8'))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip() == str(path), result.stderr


@pytest.fixture
def built_paths(tmp_path, monkeypatch):
    """Replace graph building by writing GRAPH_CONTENT, and return a list to which each build appends its path."""
    monkeypatch.setenv("DEPTHFUSE_CACHE", str(tmp_path))
    paths = []

    def write_graph(model, precision, grid, path):
        path.write_bytes(GRAPH_CONTENT)
        paths.append(path)

    monkeypatch.setattr(cache, "_build_graph", write_graph)
    return paths


@pytest.mark.parametrize(
    "content",
    [b"", GRAPH_CONTENT[:-1], bytes(len(GRAPH_CONTENT)), b"\1" + GRAPH_CONTENT[1:]],
    ids=["empty", "truncated", "zeroed", "one bit"],
)
def test_corrupted_graph_is_rebuilt(built_paths, content):
    model = find_model("indoor")
    cache.get_graph_path(model, "fp32").write_bytes(content)
    assert cache.get_graph_path(model, "fp32").read_bytes() == GRAPH_CONTENT


def test_intact_graph_is_built_once(built_paths):
    for _ in range(2):
        cache.get_graph_path(find_model("indoor"), "fp32")
    assert len(built_paths) == 1


@pytest.mark.parametrize(("limit_name", "limit"), [("_MAX_CACHED_GRAPHS", 2), ("_MAX_CACHED_BYTES", 29)])
def test_least_recently_used_graphs_are_evicted(limit_name, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, limit_name, limit)
    for modification_time, name in enumerate(["c.onnx", "a.onnx", "b.onnx"]):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (modification_time, modification_time))
    cache._evict_graphs(tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*.onnx")) == ["a.onnx", "b.onnx"]
