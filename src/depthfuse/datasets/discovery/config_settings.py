"""Part of steps 4 and 7 of discovery: look up the YAML keys that state what the values in the files mean.

An export in a subdirectory may have its own data.yaml. The root's file takes precedence over it.
"""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, get_args

from depthfuse.datasets.annotations.base import IGNORE_VALUE
from depthfuse.datasets.config import IGNORE_LABEL, DatasetConfig, DatasetConfigFile, read_config
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.discovery.file_groups import ConfigKey, FileGroup, FileIndex
from depthfuse.datasets.discovery.path_parser import collect_ancestors, list_prefixes
from depthfuse.errors import FileError
from depthfuse.io.dataset_files import convert_depth_scale
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.directory_scan import PathParts

_DEPTH_KEYS = ("depth_unit", "depth_scale", "min_depth", "max_depth", "aligned")
_ROOT_ONLY_KEYS = (*get_args(ConfigKey), "merge", "void", "camera")
_ULTRALYTICS_IGNORE_ID = 255


class ConfigSettings:
    """The keys of the root's YAML file, and of those in the subdirectories that contain files in use."""

    def __init__(self, file_index: FileIndex, config_file: DatasetConfigFile) -> None:
        self._root_file = config_file
        self._groups = file_index.groups
        used_directories = collect_ancestors(group.directory for groups in self._groups.values() for group in groups)
        self._nested_files: list[tuple[PathParts, DatasetConfigFile]] = [
            (file.directory.parts, read_config(Path(file.path)))
            for file in file_index.config_files
            if file.directory.parts in used_directories
        ]

    def get_keypoint_shape(self, group: FileGroup) -> tuple[int, int] | None:
        """Return `kpt_shape` for the annotation files in `group`."""
        files = (self._root_file, *self._iterate_enclosing_files(group))
        return next((file.config.kpt_shape for file in files if file.config.kpt_shape), None)

    def resolve_mask_names_file(self) -> DatasetConfigFile:
        """Return the file whose `names` apply to the masks: that of the export with all masks, or else the root's."""
        mask_groups = self._groups["masks"]
        if self._root_file.config.names is None and mask_groups:
            for file in self._iterate_enclosing_files(mask_groups[0]):
                if all(file in self._iterate_enclosing_files(group) for group in mask_groups):
                    return file
        return self._root_file

    def resolve_label_mapping(self) -> dict[int, int] | None:
        """Return the class id of each mask value that `label_mapping` lists, or None if there is no such key."""
        mapping = self._resolve_value("label_mapping", self._groups["masks"])
        if not mapping:
            return None
        return {
            value: IGNORE_VALUE if class_id in (IGNORE_LABEL, _ULTRALYTICS_IGNORE_ID) else class_id
            for value, class_id in mapping.items()
            if value >= 0  # Cityscapes' list has -1, which no mask contains
        }

    def resolve_depth_format(self, depth_paths: Collection[str]) -> DepthFormat:
        """Return the format that the YAML files state for the depth maps at `depth_paths`."""
        values = {key: self._resolve_value(key, self._groups["depth"]) for key in _DEPTH_KEYS}
        scale = values["depth_scale"]
        if scale is not None and values["depth_unit"] is None:
            values["depth_unit"] = convert_depth_scale(self._root_file.path, scale, depth_paths)
        merged_file = DatasetConfigFile(self._root_file.path, DatasetConfig.model_construct(**values))
        return merged_file.resolve_depth_format(DepthFormat(), DepthFormat())

    def report_unused_keys(self, diagnostics: Diagnostics) -> None:
        """Warn about the keys of other tools, and report an error for a nested key that only the root's file reads."""
        for file in (self._root_file, *(file for _, file in self._nested_files)):
            if file.ignored_keys:
                problem = f"has keys that are not used: {', '.join(file.ignored_keys)}."
                diagnostics.add_warning(file.path, problem, "They have no effect on how the dataset is read.")
        for _, file in self._nested_files:
            for key in _ROOT_ONLY_KEYS:
                if getattr(file.config, key) is not None and getattr(self._root_file.config, key) is None:
                    problem = f"sets `{key}`, which is not read from a subdirectory."
                    diagnostics.add_error(file.path, problem, f"Move it to {self._root_file.path}.")

    def _iterate_enclosing_files(self, group: FileGroup) -> Iterator[DatasetConfigFile]:
        """Yield the nested files in the directory of `group` and in its ancestors, the nearest first."""
        for prefix in list_prefixes(group.directory.parts):
            yield from (file for parts, file in self._nested_files if parts == prefix)

    def _resolve_value(self, key: str, groups: list[FileGroup]) -> Any:
        """Return the value of `key` for `groups`, or None. Raise FileError unless all groups have the same value."""
        if (root_value := getattr(self._root_file.config, key)) is not None:
            return root_value
        defining_file = next((file for _, file in self._nested_files if getattr(file.config, key) is not None), None)
        if defining_file is None:
            return None
        value = getattr(defining_file.config, key)
        for group in groups:
            if not any(getattr(file.config, key) == value for file in self._iterate_enclosing_files(group)):
                problem = f"sets `{key}`, but no such file gives the same value for {group.first_path}."
                fix = f"A dataset has one `{key}`. Convert the files that differ, and set it in {self._root_file.path}."
                raise FileError(defining_file.path, problem, fix)
        return value
