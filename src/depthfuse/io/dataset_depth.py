"""Looks up the unit and the alignment of a depth file in the files of the dataset that contains it."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from depthfuse.errors import DepthfuseError, FileError
from depthfuse.io.calibration import Calibration, parse_calibration
from depthfuse.io.calibration_fields import CAMERA_FORMAT_FIX, Fields, find_flag, find_number, translate_parse_errors
from depthfuse.io.dataset_files import (
    BOP_CAMERA_FILE,
    CAMERA_FILE_PATTERN,
    CONFIG_FIX,
    UNSET_VALUES,
    compile_pattern_part,
    convert_depth_scale,
    find_configured_root,
    normalize_paths,
    read_config_fields,
    read_configured_calibration,
    require_consistent_depth_scale,
    select_config_paths,
)
from depthfuse.io.depth import is_written_depth
from depthfuse.io.depth_files import read_stored_depth
from depthfuse.io.depth_units import DepthFormat, normalize_depth_unit
from depthfuse.io.directory_scan import SKIPPED_DIRECTORIES, parse_name
from depthfuse.io.file_pairing import get_suffix
from depthfuse.io.files import read_bytes, read_text
from depthfuse.io.png import is_png, read_png_description
from depthfuse.progress import log

# Between a dataset's root and its depth files: directories that are named for neither a split nor a kind of file.
MAX_SEQUENCE_LEVEL_COUNT = 2

# A file without such a key is not parsed, so that another tool's file cannot cause an error.
_CONFIG_KEY_PATTERN = re.compile(rb"(?i)\b(depth[-_ ](unit|scale)|aligned|camera)[\"']?\s*:")
_CAMERA_KEY_PATTERN = re.compile(rb"(?i)depth_?(unit|scale)|aligned")
_CAMERA_DIRECTORY_PATTERN = re.compile(r"(?i)calib(ration)?s?|intrinsics?|cameras?")
_IMAGE_KEYS = ("images", "train", "val", "test")


class DatasetFileError(FileError):
    """A file that describes the depth is invalid. It concerns all frames of its dataset."""


@dataclass(frozen=True)
class _ConfigFile:
    """The keys of a directory's dataset.yaml, merged over those of its YOLO file."""

    path: Path
    fields: Fields

    def describes(self, depth_path: Path) -> bool:
        """Return whether the keys that select files include `depth_path`, which is below this file's directory."""
        root = self.path.parent
        configured_root = find_configured_root(self.path, self.fields.get("path"))
        if configured_root is not None:
            if not depth_path.parent.resolve().is_relative_to(configured_root.resolve()):
                return False
            if depth_path.is_relative_to(configured_root):
                root = configured_root
        parts = depth_path.relative_to(root).parts
        if "depth" in self.fields:
            return any(_matches_pattern(parts, root, pattern) for pattern in normalize_paths(self.fields["depth"]))
        # The keys for images exclude the other sequences below the root. A split's list file excludes none.
        patterns = [pattern for key in _IMAGE_KEYS for pattern in normalize_paths(self.fields.get(key, []))]
        if not patterns or len(parts) == 1 or not _is_sequence_name(parts[0]):
            return True
        return any(
            get_suffix(pattern) == ".txt" or _matches_pattern(parts[:1], root, pattern, is_prefix=True)
            for pattern in patterns
        )

    def get_unit(self, depth_path: Path) -> str | None:
        """Return the unit that `depth_unit` or `depth_scale` gives to `depth_path`, or None."""
        unit = self.fields.get("depth_unit")
        with translate_parse_errors(self.path, CONFIG_FIX):
            scale = find_number(self.fields, "depth_scale")
            unit = None if unit is None else _normalize_unit(str.strip(unit), self.path)
        if scale is None:
            return unit
        require_consistent_depth_scale(self.path, scale, unit)
        return unit or convert_depth_scale(self.path, scale, [depth_path.name])

    @property
    def is_aligned(self) -> bool:
        """Whether it has `aligned: true`."""
        with translate_parse_errors(self.path, CONFIG_FIX):
            return bool(find_flag(self.fields, "aligned"))


@dataclass(frozen=True)
class _DirectoryFiles:
    """The content of those files in one directory that may state a depth unit or an alignment."""

    config: _ConfigFile | None = None
    calibration: Calibration | None = None
    bop_entries: dict[str, Any] = field(default_factory=dict)  # by frame id


class DatasetDepthLookup:
    """Completes a DepthFormat for each depth file, with the precedence that the dataset readers apply.

    Each directory is read once. `requested` and `calibration` are from the options.
    """

    def __init__(self, requested: DepthFormat, calibration: Calibration | None) -> None:
        self._requested = requested
        self._calibration = calibration
        self._read_enclosing_files = cache(_read_enclosing_files)
        self._logged_sources: set[str] = set()

    def resolve_format(self, depth_path: Path) -> DepthFormat:
        """Return the requested format, with the unit and the alignment that the dataset states for `depth_path`."""
        # Unlike Path.resolve, this keeps a file that is a symbolic link inside its dataset.
        absolute_path = Path(os.path.abspath(depth_path))  # noqa: PTH100
        try:
            return self._resolve_format(absolute_path)
        except FileError as error:
            if error.file == str(absolute_path):
                raise type(error)(depth_path, error.problem, error.fix) from None
            raise DatasetFileError(error.file, error.problem, error.fix) from None

    def _resolve_format(self, depth_path: Path) -> DepthFormat:
        configs = []
        calibrations = []
        for directory, files in self._read_enclosing_files(depth_path.parent):
            if files.config is not None:
                with translate_parse_errors(files.config.path, CONFIG_FIX):
                    if not files.config.describes(depth_path):
                        continue
                configs.append(files.config)
            calibrations.append(_parse_bop_entry(directory, files.bop_entries, depth_path) or files.calibration)
        calibration = next(filter(None, calibrations), None)
        is_aligned = any(config.is_aligned for config in configs) or self._is_aligned_by_camera(calibration)
        unit = self._requested.unit or self._find_unit(depth_path, configs, calibration)
        return replace(self._requested, unit=unit, is_aligned=self._requested.is_aligned or is_aligned)

    def _is_aligned_by_camera(self, calibration: Calibration | None) -> bool:
        """Return whether the dataset's `calibration` states alignment, and --camera has no depth camera."""
        has_depth_camera = self._calibration is not None and self._calibration.depth_camera is not None
        return calibration is not None and bool(calibration.is_aligned) and not has_depth_camera

    def _find_unit(self, depth_path: Path, configs: list[_ConfigFile], calibration: Calibration | None) -> str | None:
        """Return the unit in `configs`, or else that of the dataset's `calibration` unless --camera states one."""
        source_by_unit = {unit: str(config.path) for config in configs if (unit := config.get_unit(depth_path))}
        has_option_unit = self._calibration is not None and self._calibration.depth_unit is not None
        uses_calibration = not (source_by_unit or has_option_unit)
        if uses_calibration and calibration and (unit := _get_calibration_unit(calibration, depth_path)):
            source_by_unit[unit] = calibration.name
        if not source_by_unit or _is_written_by_depthfuse(depth_path):
            return None
        (unit, source), *others = source_by_unit.items()
        if others:
            other_unit, other_source = others[0]
            problem = f"states the depth unit {unit}, but {other_source} states {other_unit}."
            raise FileError(source, problem, "Remove one of the two, or give --depth-unit.")
        if source not in self._logged_sources:
            self._logged_sources.add(source)
            log.info("Using the depth unit in %s.", source)
        return unit


def find_dataset_calibration(image_directory: Path) -> Calibration | None:
    """Return the calibration in `image_directory`, or else the nearest one in the dataset that contains it."""
    enclosing_files = _read_enclosing_files(Path(os.path.abspath(image_directory)))  # noqa: PTH100
    return next((files.calibration for _, files in enclosing_files if files.calibration), None)


def _read_enclosing_files(depth_directory: Path) -> list[tuple[Path, _DirectoryFiles]]:
    """Return each directory that may be the root of a dataset with `depth_directory`, the nearest first."""
    directories = [(directory, _read_directory(directory)) for directory in _iterate_roots(depth_directory)]
    return [(directory, files) for directory, files in directories if files != _DirectoryFiles()]


def _iterate_roots(depth_directory: Path) -> Iterator[Path]:
    """Yield `depth_directory` and its ancestors, up to `MAX_SEQUENCE_LEVEL_COUNT` or a directory that scans skip."""
    sequence_level_count = 0
    for directory in (depth_directory, *depth_directory.parents):
        yield directory
        if _is_sequence_name(directory.name):
            sequence_level_count += 1
        is_skipped = directory.name in SKIPPED_DIRECTORIES or directory.name.startswith(".")
        if is_skipped or sequence_level_count > MAX_SEQUENCE_LEVEL_COUNT:
            return


def _is_sequence_name(name: str) -> bool:
    parsed = parse_name(name)
    return parsed.kind is None and parsed.split is None


def _read_directory(directory: Path) -> _DirectoryFiles:
    """Return the content of the dataset's files in `directory`. It is empty if they cannot be listed."""
    try:
        names = os.listdir(directory)  # noqa: PTH208 (a Path for each of many depth files would be slow)
        yolo_paths, native_paths = select_config_paths(directory, names)
    except OSError:
        return _DirectoryFiles()
    config = _read_config(yolo_paths[:1] + native_paths)
    calibration = None
    if config is not None and isinstance(camera := config.fields.get("camera"), str | dict):
        calibration = _read_camera(config.path, camera)
    elif camera_path := _find_camera_file(directory, names):
        calibration = _read_camera(camera_path, camera_path.name)
    bop_entries = {}
    if BOP_CAMERA_FILE in names:
        with translate_parse_errors(directory / BOP_CAMERA_FILE, CAMERA_FORMAT_FIX):
            bop_entries = dict(json.loads(read_text(directory / BOP_CAMERA_FILE)))
    return _DirectoryFiles(config, calibration, bop_entries)


def _find_camera_file(directory: Path, names: list[str]) -> Path | None:
    """Return the color camera's file among the `names` in `directory`, or in a subdirectory such as calibration/."""
    parsed = parse_name(directory.name)
    if parsed.kind == "depth" and not parsed.remainder:  # a file in depth/ describes the depth camera
        return None
    if name := min(filter(CAMERA_FILE_PATTERN.fullmatch, names), default=None):
        return directory / name
    subdirectories = [directory / name for name in names if _CAMERA_DIRECTORY_PATTERN.fullmatch(name)]
    paths = [path for subdirectory in subdirectories for path in subdirectory.glob("*")]
    return min((path for path in paths if CAMERA_FILE_PATTERN.fullmatch(path.name)), default=None)


def _read_config(paths: list[Path]) -> _ConfigFile | None:
    """Return the merged keys of `paths`, of which later ones take precedence, or None if none concerns depth."""
    paths = [path for path in paths if path.is_file()]
    if not any(_CONFIG_KEY_PATTERN.search(read_bytes(path)) for path in paths):
        return None
    fields: Fields = {}
    for path in paths:
        fields |= {key: value for key, value in read_config_fields(path).items() if value not in UNSET_VALUES}
    return _ConfigFile(paths[-1], fields)


def _read_camera(path: Path, camera: str | dict[str, Any]) -> Calibration | None:
    """Return the calibration `camera` beside or in the file `path`, or None if it is invalid."""
    try:
        return read_configured_calibration(path, camera)
    except DepthfuseError as error:
        with suppress(FileError):
            if _CAMERA_KEY_PATTERN.search(read_bytes(path)):
                log.warning("A camera file near the depth is ignored: %s", error)
        return None


def _parse_bop_entry(scene: Path, entries: dict[str, Any], depth_path: Path) -> Calibration | None:
    """Return the calibration of a frame in the scene's depth/, or None for any other file."""
    if not entries or depth_path.parent != scene / "depth" or not depth_path.stem.isdecimal():
        return None
    entry = entries.get(str(int(depth_path.stem)))
    if entry is None:
        return None
    calibration = parse_calibration(entry, str(scene / BOP_CAMERA_FILE))
    return replace(calibration, is_aligned=True)  # the format has one camera for color and depth


def _matches_pattern(parts: tuple[str, ...], root: Path, pattern: str, *, is_prefix: bool = False) -> bool:
    """Return whether `pattern` matches the path `parts` or one of its parents. With `is_prefix`, it may be longer."""
    pattern_path = PurePosixPath(pattern)
    if pattern_path.is_relative_to(root.as_posix()):
        pattern_path = pattern_path.relative_to(root.as_posix())
    if len(pattern_path.parts) > len(parts) and not is_prefix:
        return False
    part_pairs = zip(pattern_path.parts, parts, strict=False)
    return all(compile_pattern_part(pattern_part).fullmatch(part) for pattern_part, part in part_pairs)


def _normalize_unit(unit: str, source: object) -> str:
    try:
        return normalize_depth_unit(unit)
    except DepthfuseError as error:
        raise FileError(source, "has an invalid depth_unit.", str(error)) from None


def _get_calibration_unit(calibration: Calibration, depth_path: Path) -> str | None:
    """Return the unit that `calibration` states for a file. A sensor's scale applies only to integers."""
    if calibration.depth_unit is None:
        return None
    may_be_float = calibration.depth_scale is not None and get_suffix(depth_path.name) != ".png"
    if may_be_float and read_stored_depth(depth_path).values.dtype.kind == "f":
        return None
    return _normalize_unit(calibration.depth_unit, calibration.name)


def _is_written_by_depthfuse(path: Path) -> bool:
    """Return whether a file is an output of `predict`, whose own unit takes precedence over its dataset's."""
    if path.name.endswith("_depth.tiff"):
        return is_written_depth(read_stored_depth(path).description)
    if not path.name.endswith("_depth.png"):
        return False
    content = read_bytes(path)
    return is_png(content) and is_written_depth(read_png_description(content))
