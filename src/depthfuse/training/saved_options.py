"""Serializes the options of `train` and `compare`, and compares them with those that a run has saved."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from depthfuse.config.option_values import PATH_KEYS, serialize_values
from depthfuse.io.files import PathLike
from depthfuse.io.hub import HUB_PREFIX, is_hub_reference, is_repository_id
from depthfuse.options.choices import DEFAULT_RECIPE, parse_list, parse_tasks
from depthfuse.options.training_commands import CompareOptions, TrainOptions

ResumableOptions = TrainOptions | CompareOptions

# The options and `--set` keys whose value may name a hub repository.
_HUB_KEYS = ("init", "estimator", "backbone", "depth_network")


def to_path_list(paths: PathLike | Iterable[PathLike] | None) -> list[PathLike]:
    """Return one path, several paths or None as a list."""
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths or ())


def serialize_options(options: ResumableOptions) -> dict[str, Any]:
    """Return the options that determine the weights, in one canonical JSON form with absolute paths."""
    values: dict[str, Any] = {}
    # abspath, because Path.resolve would replace the symbolic links that the user named.
    values["data"] = [os.path.abspath(path) for path in to_path_list(options.data)]  # noqa: PTH100
    values["recipe"] = ",".join(parse_list(options.recipe)) or DEFAULT_RECIPE
    values["task"] = parse_tasks(options.task)
    values["settings"] = dict(options.settings or {})
    if isinstance(options, TrainOptions):
        values["init"] = to_path_list(options.init)
    return serialize_values(options, values)


def find_conflicting_option(options: ResumableOptions, saved: Mapping[str, Any]) -> str | None:
    """Return the flag of the first option that was given and differs from its `saved` value. `data` may differ."""
    requested = serialize_options(options)
    defaults = serialize_options(type(options)(data=options.data))  # type: ignore[arg-type]
    del requested["data"]
    for key, value in requested.pop("settings").items():
        if _normalize_setting(value) != _normalize_setting(saved["settings"].get(key)):
            return f"--set {key}"
    for name, value in requested.items():
        is_given = name in options.given_names and value not in (None, [])
        if is_given and not _matches_saved_value(name, value, saved.get(name, defaults[name])):
            return f"--{name.replace('_', '-')}"
    return None


def add_hub_prefixes(key: str, value: Any) -> Any:
    """Return saved options of 0.7.0 with HUB_PREFIX before each repository id. Its saved paths are absolute."""
    if isinstance(value, Mapping):
        return {inner_key: add_hub_prefixes(inner_key, item) for inner_key, item in value.items()}
    if isinstance(value, list):
        return [add_hub_prefixes(key, item) for item in value]
    if key in _HUB_KEYS and isinstance(value, str) and not is_hub_reference(value):
        model_name, _, _ = value.partition(":")  # as in MODEL:PART
        if is_repository_id(model_name):
            return HUB_PREFIX + value
    return value


def _normalize_setting(value: object) -> str:
    """Return a value of `--set` in a form in which the command line's text equals the Python value."""
    return str(value).lower().removeprefix(HUB_PREFIX)


def _matches_saved_value(key: str, value: Any, saved_value: Any) -> bool:
    """Return whether both values are equal. A relative path matches its absolute form even if it no longer exists."""
    if isinstance(value, list) and isinstance(saved_value, list) and len(value) == len(saved_value):
        return all(_matches_saved_value(key, *items) for items in zip(value, saved_value, strict=True))
    if key in PATH_KEYS and isinstance(value, str) and str(Path(value).absolute()) == saved_value:
        return True
    if key in _HUB_KEYS and f"{HUB_PREFIX}{value}" == saved_value:  # as a command for 0.7.0 names it
        return True
    return value == saved_value
