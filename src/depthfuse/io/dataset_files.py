"""Finds and parses the files in which a dataset describes itself, for `predict` and for the dataset readers."""

import codecs
import math
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from depthfuse.errors import FileError
from depthfuse.io.calibration import Calibration, parse_calibration, read_calibration
from depthfuse.io.depth_units import parse_depth_unit
from depthfuse.io.file_pairing import get_suffix
from depthfuse.io.files import read_text, read_yaml

YAML_SUFFIXES = (".yaml", ".yml")
UNSET_VALUES = ("", "null", "~")
CONFIG_FIX = "Correct it. The page `Datasets` in the docs lists its keys."
CAMERA_FILE_PATTERN = re.compile(
    r"(?i)((colou?r|rgb)[-_])?(camera|cam_k|k|camera[-_](info|matrix|intrinsics?)|intrinsics?|calib(ration)?)"
    r"([-_](colou?r|rgb))?\.(json|ya?ml|txt)"
)
COCO_RESULTS_FILE = "coco_results.json"
COCO_IMAGES_FILE = "coco_images.json"  # a dataset without annotations, against which the results can be loaded
BOP_CAMERA_FILE = "scene_camera.json"

_DEPTH_SCALE_FIX = "Replace it with the length of one stored step, as in `depth_unit: 1/256m` or `depth_unit: 0.001`."
_MAX_YOLO_FILE_BYTES = 2**20
_NO_PATH_VALUES = ("none", "null", "~", "false")
_KEY_ALIASES = {"valid": "val", "validation": "val"}


def has_names_key(file: str | Path) -> bool:
    """Return whether a YAML file has the top-level key `names`, as YOLO's does, without parsing it."""
    path = Path(file)
    if path.stat().st_size >= _MAX_YOLO_FILE_BYTES:
        return False
    return b"\nnames:" in b"\n" + path.read_bytes().removeprefix(codecs.BOM_UTF8)


def is_native_config(path: Path) -> bool:
    """Return whether a YAML file is named dataset.yaml, and is therefore not another tool's."""
    return path.stem.lower() == "dataset"


def select_config_paths(directory: Path, names: Iterable[str]) -> tuple[list[Path], list[Path]]:
    """Return the YOLO files, and the files named dataset.yaml, among the `names` in `directory`."""
    paths = sorted(directory / name for name in names if name.lower().endswith(YAML_SUFFIXES) and name[0] != ".")
    native_paths = list(filter(is_native_config, paths))
    yolo_paths = [path for path in paths if path.stem.lower() == "data"] or list(filter(has_names_key, paths))
    return [path for path in yolo_paths if path not in native_paths], native_paths


def read_config_fields(path: Path) -> dict[str, Any]:
    """Return the top-level entries of a dataset's YAML file, with normalized keys and unvalidated values."""
    document = read_yaml(path, CONFIG_FIX) if read_text(path).strip() else None
    if not document:
        return {}
    if not isinstance(document, dict):
        raise FileError(path, "is not a mapping of `key: value` lines.", CONFIG_FIX)
    fields = {}
    for raw_key, value in document.items():
        key = "_".join(raw_key.lower().replace("-", " ").split())
        key = _KEY_ALIASES.get(key, key)
        if key in fields:
            raise FileError(path, f"has the duplicate key {key!r}.", "Remove one of the two entries.")
        fields[key] = value
    # For RealSense and BOP, a depth scale is a multiplier. Only in Ultralytics' file is it known to be a divisor.
    if "depth_scale" in fields and is_native_config(path) and "names" not in fields:
        raise FileError(path, "has `depth_scale`, whose meaning differs between tools.", _DEPTH_SCALE_FIX)
    return fields


def normalize_paths(value: Any) -> Any:
    """Return one path, a list of paths or `none` as a list with forward slashes."""
    if isinstance(value, str) and value.lower() in _NO_PATH_VALUES:
        return []
    paths = value if isinstance(value, list) else [value]
    return [path.replace("\\", "/") if isinstance(path, str) else path for path in paths]


def find_configured_root(config_path: Path, path_value: str | None) -> Path | None:
    """Return the directory that the key `path` names, if it exists. In a file from another machine it may not."""
    if not path_value:
        return None
    # Unlike Path.expanduser, this does not raise for an unknown user.
    root = config_path.parent / os.path.expanduser(path_value)  # noqa: PTH111
    return root if root.is_dir() else None


def compile_pattern_part(part: str) -> re.Pattern[str]:
    """Return the regex for one part of a pattern's path. A repeated placeholder must match the same text."""
    regex = re.escape(re.sub(r"\*+", "*", part)).replace(r"\*", ".*")
    for name in ("split", "name"):
        placeholder = re.escape(f"{{{name}}}")
        regex = regex.replace(placeholder, f"(?P<{name}>.+)", count=1).replace(placeholder, f"(?P={name})")
    return re.compile(regex)


def read_configured_calibration(config_path: Path, camera: str | dict[str, Any]) -> Calibration:
    """Return the calibration for the value of the key `camera`: a file, its keys inline, or a field of view."""
    if isinstance(camera, dict):
        return parse_calibration(camera, str(config_path))
    path = config_path.parent / camera
    is_field_of_view = camera[:1].isdigit() and not path.exists()
    return read_calibration(camera if is_field_of_view else path)


def require_consistent_depth_scale(config_path: Path, scale: float, unit: str | None) -> None:
    """Raise FileError if `depth_scale` is not a divisor, or if it contradicts `depth_unit`."""
    if scale < 1:
        raise FileError(config_path, f"has depth_scale: {scale:g}, under one step per meter.", _DEPTH_SCALE_FIX)
    if unit is not None and not math.isclose(parse_depth_unit(unit) * scale, 1, rel_tol=1e-4):
        problem = f"has depth_unit: {unit}, which contradicts depth_scale: {scale:g}."
        raise FileError(config_path, problem, "Remove one of the two.")


def convert_depth_scale(config_path: Path, scale: float, depth_paths: Collection[str]) -> str:
    """Return the unit for Ultralytics' `depth_scale`, the steps per meter. Its NPY files are always in meters."""
    suffixes = set(map(get_suffix, depth_paths))
    if suffixes == {".npy"}:
        return "m"
    if not suffixes <= {".png"}:
        problem = f"has `depth_scale`, which applies only to PNG files, and depth in {', '.join(sorted(suffixes))}."
        raise FileError(config_path, problem, "Replace it with `depth_unit`, which applies to all depth files.")
    return f"1/{scale:.12g}m"
