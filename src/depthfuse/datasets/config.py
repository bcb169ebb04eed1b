"""Reads dataset.yaml, which specifies what cannot be inferred from the files. Its keys include those of YOLO."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, ValidationError

from depthfuse.datasets.class_lists import ClassList, build_class_list, read_class_list
from depthfuse.datasets.config_keys import select_ignored_keys
from depthfuse.errors import DepthfuseError, FileError, format_validation_error
from depthfuse.io.calibration import CameraLike
from depthfuse.io.dataset_files import (
    CONFIG_FIX,
    UNSET_VALUES,
    YAML_SUFFIXES,
    find_configured_root,
    is_native_config,
    normalize_paths,
    read_config_fields,
    require_consistent_depth_scale,
    select_config_paths,
)
from depthfuse.io.depth_units import DepthFormat
from depthfuse.options.choices import Modality, Task

CONFIG_FILE_NAME = "dataset.yaml"
IGNORE_LABEL: Final = "ignore_label"  # in `label_mapping`, the class id of void
AUXILIARY_MODALITIES: tuple[Literal["infrared", "flow"], ...] = ("infrared", "flow")


def _normalize_ignore_label(value: Any) -> Any:
    """Return IGNORE_LABEL for a null value, which has the same meaning in `label_mapping`."""
    return IGNORE_LABEL if value in UNSET_VALUES else value


Paths = Annotated[tuple[str, ...], BeforeValidator(normalize_paths)]
ClassName = Annotated[str, Field(pattern=r"\S")]
ClassNames = list[str] | dict[int, str] | str  # a string is the path of a class list
MaskValue = Annotated[int, Field(ge=0, le=65535)]
Void = MaskValue | Literal["none"]
MappedClassId = Annotated[MaskValue | Literal["ignore_label"], BeforeValidator(_normalize_ignore_label)]


class DatasetConfig(BaseModel):
    """The keys of dataset.yaml, which docs/datasets.md describes. An absent key is None, and `none` paths are ()."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    path: str | None = None
    images: Paths | None = None
    depth: Paths | None = None
    infrared: Paths | None = None
    flow: Paths | None = None
    masks: Paths | None = None
    annotations: Paths | None = None
    instances: Paths | None = None
    instance_divisor: Annotated[int, Field(ge=2, le=65535)] | None = None
    train: Paths | None = None
    val: Paths | None = None
    test: Paths | None = None
    classes: ClassNames | None = None
    names: ClassNames | None = None
    merge: dict[ClassName, Annotated[list[ClassName], Field(min_length=1)]] | None = None
    class_ids: dict[ClassName, int] | None = None
    partially_annotated: bool | None = None
    nc: int | None = None
    kpt_shape: tuple[NonNegativeInt, NonNegativeInt] | None = None
    void: Void | None = None
    depth_unit: str | None = None
    min_depth: float | None = None
    max_depth: float | None = None
    aligned: bool | None = None
    camera: str | dict[str, Any] | None = None
    # Ultralytics' keys for depth and for semantic masks.
    depth_scale: Annotated[float, Field(gt=0, le=1e9)] | None = None
    masks_dir: str | None = None
    label_mapping: dict[Annotated[int, Field(le=65535)], MappedClassId] | None = None
    channels: int | None = None


@dataclass(frozen=True, kw_only=True)
class DatasetReadOptions:
    """How a command reads a dataset. These options take precedence over dataset.yaml."""

    splits: tuple[str, ...] | None = None  # the splits in use, or None for all
    tasks: tuple[Task, ...] = ()  # the tasks in use, or () for all
    depth_format: DepthFormat = field(default_factory=DepthFormat)
    void: int | None = None
    camera: CameraLike | None = None
    extra_split_names: tuple[str, ...] = ()  # if `splits` is None: directories that are splits despite their names
    modality: Modality | Literal["any", "none"] = "depth"  # the input beside RGB; `check` reads "any" that exists
    merge_cityscapes_boxes: bool = False  # whether to use the five box classes of Schneider et al.
    allows_no_targets: bool = False  # whether a partially annotated dataset may have neither annotations nor depth
    is_legacy_run: bool = False  # a resumed run of 0.7.0 needs the frames and classes that it started with
    is_label_source: bool = False  # `label` copies the classes unmerged, and needs unannotated images without a split
    deadline: float = math.inf  # for reading all files, on the `time.monotonic` clock

    def includes_task(self, task: Task) -> bool:
        """Return whether `task` is in use."""
        return not self.tasks or task in self.tasks


@dataclass(frozen=True)
class DatasetConfigFile:
    """A dataset's configuration and the path of its file. If there is no file, `path` is where to create it."""

    path: Path
    config: DatasetConfig
    ignored_keys: tuple[str, ...] = ()  # those that another tool has added

    def resolve_modality(self, options: DatasetReadOptions) -> Modality:
        """Return the auxiliary modality to read, or "depth" if there is none."""
        modalities: list[Modality] = [key for key in AUXILIARY_MODALITIES if getattr(self.config, key)]
        if options.modality in AUXILIARY_MODALITIES and options.modality not in modalities:
            fix = f"Name its files there, as in `{options.modality}: DIRECTORY`."
            raise FileError(self.path, f"names no {options.modality} files, which this model requires.", fix)
        return next((modality for modality in modalities if options.modality in (modality, "any")), "depth")

    def read_class_list(self, key: str) -> ClassList | None:
        """Return the classes under `key`, which is "classes" or "names", or None if it is absent or empty."""
        names = getattr(self.config, key)
        if isinstance(names, str):
            return read_class_list(self.path.parent / names)
        if not names:
            return None
        return build_class_list(names.items() if isinstance(names, dict) else enumerate(names), self.path)

    def resolve_depth_format(self, requested: DepthFormat, default: DepthFormat) -> DepthFormat:
        """Return the format that takes each field from `requested`, else from this file, else from `default`."""
        try:
            return replace(
                requested,
                unit=_coalesce(requested.unit, self.config.depth_unit, default.unit),
                min_m=_coalesce(requested.min_m, self.config.min_depth, default.min_m),
                max_m=_coalesce(requested.max_m, self.config.max_depth, default.max_m),
                is_aligned=requested.is_aligned or bool(self.config.aligned) or default.is_aligned,
            )
        except DepthfuseError as error:
            raise FileError(self.path, "is invalid.", str(error)) from None


def find_config(data: Path) -> tuple[Path, DatasetConfigFile]:
    """Return the root directory and the configuration of the dataset at `data`, a directory or a YAML file."""
    if data.is_dir():
        config_file = _read_directory_config(data)
        # A directory with subdirectories is itself the root, whatever `path` says.
        if any(path.is_dir() for path in data.iterdir() if path.name != "runs"):
            return data, config_file
        return find_configured_root(config_file.path, config_file.config.path) or data, config_file
    if not data.is_file() or data.suffix.lower() not in YAML_SUFFIXES:
        raise DepthfuseError(f"{data} is not a directory. Give the dataset's directory, or its {CONFIG_FILE_NAME}.")
    config_file = read_config(data)
    return find_configured_root(config_file.path, config_file.config.path) or data.parent, config_file


def read_config(path: Path) -> DatasetConfigFile:
    """Return the configuration in the YAML file at `path`."""
    return _validate_fields(path, _read_fields(path))


def _coalesce[T](*values: T | None) -> T | None:
    """Return the first of `values` that is not None."""
    return next((value for value in values if value is not None), None)


def _read_directory_config(directory: Path) -> DatasetConfigFile:
    """Return the keys of the directory's dataset.yaml, merged over those of its YOLO file. Both are optional."""
    misnamed_path = directory / f"{CONFIG_FILE_NAME}.txt"
    if misnamed_path.exists():
        raise FileError(misnamed_path, "has the extra suffix .txt.", f"Rename it to {CONFIG_FILE_NAME}.")
    yolo_paths, native_paths = select_config_paths(directory, (path.name for path in directory.iterdir()))
    primary_paths = native_paths or yolo_paths or [directory / CONFIG_FILE_NAME]
    if len(primary_paths) > 1:
        problem = f"and {primary_paths[1].name} both describe the dataset."
        raise FileError(primary_paths[0], problem, "Give the path of one of them instead of the directory.")
    fields: dict[str, Any] = {}
    for path in yolo_paths[:1] + native_paths:
        fields |= _read_fields(path)
    return _validate_fields(primary_paths[0], fields)


def _read_fields(path: Path) -> dict[str, Any]:
    """Return the keys that a YAML file sets, without YOLO's irrelevant ones. The values are not yet validated."""
    fields = read_config_fields(path)
    is_native = is_native_config(path)
    known_keys = DatasetConfig.model_fields
    ignored_keys = select_ignored_keys(path, fields, known_keys, allows_other_keys=not is_native and "names" in fields)
    return {
        key: value for key, value in fields.items() if key in (*known_keys, *ignored_keys) and value not in UNSET_VALUES
    }


def _validate_fields(path: Path, fields: dict[str, Any]) -> DatasetConfigFile:
    """Return the configuration with `fields`. Raise FileError, naming `path`, if a value is invalid."""
    try:
        # Without fields, `model_construct` saves the time of building the validator.
        config = DatasetConfig.model_validate(fields) if fields else DatasetConfig.model_construct()
    except ValidationError as error:
        raise FileError(path, f"is invalid ({format_validation_error(error)}).", CONFIG_FIX) from None
    if config.nc is not None and isinstance(config.names, list | dict) and config.nc != len(config.names):
        raise FileError(path, f"has nc: {config.nc}, but {len(config.names)} names.", "Correct one of the two.")
    if config.channels not in (None, 1, 3):
        problem = f"has channels: {config.channels}, but only grayscale and RGB images are supported."
        raise FileError(path, problem, "Save the images as RGB, and any depth channel as separate files in depth/.")
    if config.instance_divisor is not None and not config.instances:
        raise FileError(
            path, "has `instance_divisor` without `instances`.", "Add `instances: DIRECTORY`, or remove it."
        )
    if config.aligned is False:
        fix = 'Remove it, and give both cameras and their pose in a calibration file that has `"aligned": false`.'
        raise FileError(path, "has `aligned: false`, but cannot describe how to align the depth.", fix)
    config_file = DatasetConfigFile(path, config, tuple(key for key in fields if key not in DatasetConfig.model_fields))
    unit = config_file.resolve_depth_format(DepthFormat(), DepthFormat()).unit
    if config.depth_scale is not None:
        require_consistent_depth_scale(path, config.depth_scale, unit)
    return config_file
