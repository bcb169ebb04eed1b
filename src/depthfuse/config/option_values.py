"""Converts a command's options to and from the JSON values that an unfinished run saves for `--resume`."""

import json
import os
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from depthfuse.config.model_store import get_bundled_names
from depthfuse.io.hub import HUB_PREFIX
from depthfuse.options.commands import LabelOptions
from depthfuse.options.training_commands import CompareOptions, TrainOptions
from depthfuse.structures import Camera

# The options and `--set` keys whose value may be a path.
PATH_KEYS = ("init", "estimator", "proposals", "camera", "backbone", "depth_network", "model", "segmenter")

# These do not affect the results, so they are not saved and may differ in a resumed run.
_UNSAVED_OPTIONS = ("out", "resume", "logger", "device", "backend", "threads", "given_names")
_DISTORTION_KEYS = ("distortion", "is_fisheye")

type _Options = TrainOptions | CompareOptions | LabelOptions


def serialize_values(options: _Options, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that determine the results, updated by `overrides`, as JSON values with absolute paths."""
    values = {item.name: getattr(options, item.name) for item in fields(options) if item.name not in _UNSAVED_OPTIONS}
    return json.loads(json.dumps(_make_portable("options", {**values, **overrides}), default=str))


def restore_options[T: _Options](options: T, saved: Mapping[str, Any]) -> T:
    """Return `options` with the `saved` values. `data` keeps its current value, because the dataset may have moved."""
    values = {item.name: saved[item.name] for item in fields(options) if item.name in saved and item.name != "data"}
    if isinstance(values.get("camera"), list):
        values["camera"] = np.array(values["camera"])
    return replace(options, **values)


def _make_portable(key: str, value: Any) -> Any:
    """Return `value` with arrays and cameras as JSON types, and with existing paths made absolute."""
    if isinstance(value, Mapping):
        return {inner_key: _make_portable(inner_key, item) for inner_key, item in value.items()}
    if isinstance(value, list):
        return [_make_portable(key, item) for item in value]
    if isinstance(value, Camera):
        # A saved camera of 0.7.0 has no distortion keys, and must equal the same camera in a resumed run.
        keys = [name for name, item in vars(value).items() if name not in _DISTORTION_KEYS or item]
        return {name: getattr(value, name) for name in keys}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if key in PATH_KEYS and isinstance(value, str | os.PathLike) and not str(value).startswith(HUB_PREFIX):
        path = value if Path(value).exists() else str(value).rpartition(":")[0]  # as in MODEL:PART
        if path and Path(path).exists() and path not in (*get_bundled_names(), "none"):
            return str(Path(value).absolute())
    return value
