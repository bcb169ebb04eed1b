"""Which changes to the source code make a graph template stale."""

import pytest

from depthfuse.onnx_graph import source_digest
from depthfuse.onnx_graph.source_digest import compute_source_digest

ROOT_MODULES = ["depthfuse.nn.network"]
SOURCES = {
    "nn/network.py": "from depthfuse.nn.layers import WIDTH\nfrom depthfuse.nn import heads\nimport depthfuse.io.files",
    "nn/layers.py": "WIDTH = 1",
    "nn/heads.py": "WIDTH = 1",
    "nn/unused.py": "WIDTH = 1",
    "io/files.py": "WIDTH = 1",
}


@pytest.fixture(autouse=True)
def mock_package(tmp_path, monkeypatch):
    for name, source in SOURCES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.setattr(source_digest, "_PACKAGE_DIRECTORY", tmp_path)


@pytest.mark.parametrize("name", ["nn/network.py", "nn/layers.py", "nn/heads.py"])
def test_digest_changes_with_traceable_code(tmp_path, name):
    original_digest = compute_source_digest(ROOT_MODULES)
    (tmp_path / name).write_text(SOURCES[name] + "\nWIDTH = 2")
    assert compute_source_digest(ROOT_MODULES) != original_digest


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("nn/layers.py", '"""A docstring."""\r\n\r\nWIDTH = (1)  # a comment'),
        ("nn/unused.py", "WIDTH = 2"),
        ("io/files.py", "WIDTH = 2"),
    ],
)
def test_digest_is_independent_of_comments_and_other_modules(tmp_path, name, source):
    original_digest = compute_source_digest(ROOT_MODULES)
    (tmp_path / name).write_text(source)
    assert compute_source_digest(ROOT_MODULES) == original_digest


def test_a_path_is_not_read_as_a_module(tmp_path):
    assert compute_source_digest([f"depthfuse.nn.{tmp_path}/io/files"]) == compute_source_digest([])


def test_digest_changes_with_a_traced_constant(monkeypatch):
    original_digest = compute_source_digest(ROOT_MODULES)
    monkeypatch.setattr(source_digest, "_TRACED_CONSTANTS", (0.25,))
    assert compute_source_digest(ROOT_MODULES) != original_digest
