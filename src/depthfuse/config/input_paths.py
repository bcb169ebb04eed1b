"""Finds the files and directories that a command's options name as inputs."""

import os
from collections.abc import Iterator
from pathlib import Path

from depthfuse.config.model_store import get_bundled_names

_FILE_KEYS = ("source", "depth", "extra", "data", "annotations", "camera", "to_robot", "poses", "proposals")
_MODEL_KEYS = ("model", "estimator", "init", "backbone", "depth_network")  # the last two are keys of `settings`


def find_input_paths(options: object) -> Iterator[Path]:
    """Yield the existing paths in `options`, which is the dataclass of a command in `depthfuse.options`."""
    values = {**(getattr(options, "settings", None) or {}), **vars(options)}
    for key in (*_FILE_KEYS, *_MODEL_KEYS):
        value = values.get(key)
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, str | os.PathLike) or (key in _MODEL_KEYS and item in get_bundled_names()):
                continue
            names = [item]
            if key == "init":
                names.append(str(item).rpartition(":")[0])  # as in MODEL:PART
            yield from (Path(name) for name in names if os.path.lexists(name))
