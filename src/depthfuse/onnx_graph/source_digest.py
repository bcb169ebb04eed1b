"""Identifies the version of the source code that a trace has executed."""

import ast
import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from depthfuse.options.choices import DEFAULT_CONF

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The modules and packages that can define an operator or a constant of a trace.
_TRACEABLE_MODULES = (
    "depthfuse.config.architecture",
    "depthfuse.config.depth_input",
    "depthfuse.config.input_grid",
    "depthfuse.models",
    "depthfuse.nn",
    "depthfuse.onnx_graph.tracing",
)
_TRACED_CONSTANTS = (DEFAULT_CONF,)  # those of other modules, whose remaining code does not affect a trace


def compute_source_digest(root_modules: Iterable[str]) -> str:
    """Return a digest of `root_modules` and of the traceable modules that they import at their top level.

    Comments, docstrings and formatting do not affect it. Names other than those of traceable modules are ignored.
    """
    code_by_module: dict[str, str] = {}
    pending_names = list(root_modules)
    while pending_names:
        name = pending_names.pop()
        if name not in code_by_module and (path := _find_traceable_source(name)):
            code_by_module[name], imported_names = _parse_source(path.read_bytes())
            pending_names += imported_names
    return hashlib.sha256(repr((sorted(code_by_module.items()), _TRACED_CONSTANTS)).encode()).hexdigest()[:32]


def _find_traceable_source(name: str) -> Path | None:
    """Return the file of the module `name`, or None if it is not among `_TRACEABLE_MODULES`."""
    parts = name.split(".")
    if not (all(map(str.isidentifier, parts)) and any(f"{name}.".startswith(f"{x}.") for x in _TRACEABLE_MODULES)):
        return None
    stem = _PACKAGE_DIRECTORY.joinpath(*parts[1:])
    return next(filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py")), None)


@cache
def _parse_source(source: bytes) -> tuple[str, list[str]]:
    """Return `source` in a canonical form, and the names that may be those of modules in its top-level imports."""
    tree = ast.parse(source)
    imported_names = []
    for node in tree.body:
        if isinstance(node, ast.Import):
            imported_names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            imported_names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    for scope in ast.walk(tree):
        if isinstance(scope, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(scope) is not None:
            del scope.body[0]
    return ast.unparse(tree), imported_names
