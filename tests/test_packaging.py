"""The package's metadata, against its source."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain
from pathlib import Path

import pytest

import depthfuse
from depthfuse import extras

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
OPTIONAL_DISTRIBUTIONS = {"openvino"}  # imported only by `export --openvino`


def normalize_name(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def find_imported_packages():
    """Return the top-level names of all third-party packages that the source imports."""
    module_names = []
    for path in Path(depthfuse.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                module_names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                module_names.append(node.module)
    return {name.partition(".")[0] for name in module_names} - sys.stdlib_module_names - {"depthfuse"}


def test_the_dependencies_are_exactly_the_imported_distributions():
    distributions_by_package = packages_distributions()
    optional = PROJECT["optional-dependencies"]
    requirements = chain(PROJECT["dependencies"], *(optional[name] for name in ("formats", "train", "label", "viewer")))
    declared = set(map(normalize_name, requirements)) - {"depthfuse"} | OPTIONAL_DISTRIBUTIONS
    providers = {name: set(map(normalize_name, distributions_by_package[name])) for name in find_imported_packages()}
    assert [name for name, distributions in providers.items() if distributions.isdisjoint(declared)] == []
    assert declared - set().union(*providers.values()) == {"imagecodecs"}  # tifffile imports it


@pytest.mark.parametrize(
    ("extra", "packages"), [("train", extras._TRAIN_PACKAGES), ("formats", extras._FORMATS_PACKAGES)]
)
def test_the_detected_packages_match_the_declared_extra(extra, packages):
    distributions_by_package = packages_distributions()
    detected = {normalize_name(distributions_by_package[name][0]) for name in packages}
    detected_elsewhere = {"depthfuse", "ndonnx", "spox"}  # `export` itself reports the last two
    assert detected == set(map(normalize_name, PROJECT["optional-dependencies"][extra])) - detected_elsewhere


def test_the_two_version_numbers_are_equal():
    assert depthfuse.__version__ == PROJECT["version"]
