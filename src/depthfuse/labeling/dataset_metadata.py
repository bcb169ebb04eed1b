"""Writes dataset.yaml for the datasets of `extract` and `label`."""

from pathlib import Path
from typing import Any

import yaml

from depthfuse.datasets.config import CONFIG_FILE_NAME
from depthfuse.io.depth_units import DepthFormat

CAMERA_FILE = "camera.json"


def describe_depth(unit: str | None, depth_format: DepthFormat, *, is_aligned: bool) -> dict[str, Any]:
    """Return the keys of dataset.yaml for depth files in `unit`, with the limits of `depth_format`."""
    limits = {"min_depth": depth_format.min_m, "max_depth": depth_format.max_m}
    return {"depth_unit": unit, "aligned": is_aligned or None, **limits}


def write_dataset_config(directory: Path, fields: dict[str, Any]) -> None:
    """Write dataset.yaml in `directory`, without the keys whose value is None."""
    stated_fields = {key: value for key, value in fields.items() if value is not None}
    text = yaml.safe_dump(stated_fields, allow_unicode=True, sort_keys=False)
    (directory / CONFIG_FILE_NAME).write_text(text, encoding="utf-8")
