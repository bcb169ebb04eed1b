"""Part of steps 4 and 7 of discovery: select the class list that applies to the masks or to a group of annotations."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Literal

from depthfuse.datasets.class_lists import ClassList, has_background, read_class_list
from depthfuse.datasets.config import DatasetConfigFile, read_config
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.discovery.file_groups import FileGroup, FileIndex
from depthfuse.datasets.discovery.path_parser import collect_ancestors, list_prefixes
from depthfuse.errors import FileError
from depthfuse.io.dataset_files import YAML_SUFFIXES
from depthfuse.io.directory_scan import PathParts
from depthfuse.structures import Category

_YOLO_LIST_SUFFIXES = (".names", ".labels", *YAML_SUFFIXES)
_CONFLICT_FIX_BY_KEY = {
    "classes": "export the masks again with one list",
    "names": "put each in a directory with its own annotation files, and none in a parent directory",
}


class ClassListResolver:
    """Divides a dataset's class list files between masks and annotations. A file is read only when it is needed."""

    def __init__(
        self, file_index: FileIndex, config_file: DatasetConfigFile, mask_names_file: DatasetConfigFile
    ) -> None:
        self._config_file = config_file
        self._mask_names_file = mask_names_file
        self._read_list = cache(_read_list_file)
        self._has_masks = bool(file_index.groups["masks"])
        self._has_id_only_format = any(
            group.annotation_format is not None and group.annotation_format.uses_class_list
            for group in file_index.groups["annotations"]
        )
        self._may_share_mask_list = False  # whether class ids were named by a list that may be the masks'

        mask_paths, self._annotation_paths_by_directory = self._divide_lists(file_index)
        self._annotation_paths = [path for paths in self._annotation_paths_by_directory.values() for path in paths]
        # If labelmap.txt or dataset.yaml names the mask classes, the other lists are available to the annotations.
        labelmap_paths = [path for path in mask_paths if path.lower().endswith("labelmap.txt")]
        self._mask_paths = labelmap_paths or mask_paths
        self._fallback_paths: list[str] = []
        if labelmap_paths or config_file.config.classes:
            self._fallback_paths = [path for path in mask_paths if path not in labelmap_paths]

    def _divide_lists(self, file_index: FileIndex) -> tuple[list[str], dict[PathParts, list[str]]]:
        """Return the paths of the lists for masks, and those of the lists for annotations by their directory."""
        mask_directories = collect_ancestors(group.directory for group in file_index.groups["masks"])
        annotation_directories = collect_ancestors(group.directory for group in file_index.groups["annotations"])
        annotation_only_directories = annotation_directories - mask_directories

        mask_paths = []
        annotation_paths: dict[PathParts, list[str]] = {}
        for list_file in file_index.class_lists:
            parts = list_file.directory.parts
            is_for_annotations = (
                list_file.name.lower().endswith(_YOLO_LIST_SUFFIXES) or parts in annotation_only_directories
            )
            is_labelmap = list_file.name.lower().startswith("labelmap")  # it counts from the background, unlike YOLO
            if self._has_masks and not is_for_annotations:
                mask_paths.append(list_file.path)
            elif not (is_labelmap and self._has_id_only_format):
                annotation_paths.setdefault(parts, []).append(list_file.path)
        return mask_paths, annotation_paths

    def resolve_for_masks(self) -> ClassList | None:
        """Return the list that names the values in the mask files."""
        if not self._has_masks:
            return None
        if class_list := self._config_file.read_class_list("classes"):
            return class_list
        # With these keys, `names` are known to be the masks' classes, whereas another list may name the stored values.
        names_config = self._mask_names_file.config
        if names_config.names and (names_config.label_mapping or names_config.masks_dir):
            return self._mask_names_file.read_class_list("names")
        class_list = self._merge_lists(self._mask_paths, "classes")
        if class_list is None and not self._has_id_only_format:
            return self._mask_names_file.read_class_list("names")
        return class_list

    def resolve_for_class_ids(self, group: FileGroup) -> ClassList | None:
        """Return the list that names the class ids in `group`, whose format has no names.

        Two exports may number their classes differently, so the lists in the group's directory and its ancestors
        take precedence over other files. They must agree with each other and with dataset.yaml.
        """
        ancestor_paths = [
            path
            for parts in list_prefixes(group.directory.parts)
            for path in self._annotation_paths_by_directory.get(parts, ())
        ]
        configured_list = self._config_file.read_class_list("names")
        if configured_list is None and not self._has_masks:
            configured_list = self._config_file.read_class_list("classes")

        if configured_list is None:
            if not self._annotation_paths:
                self._may_share_mask_list = True
            paths = ancestor_paths or self._annotation_paths or self._fallback_paths
            return self._merge_lists(paths, "names") or self.resolve_for_masks()

        for path in ancestor_paths:
            if _has_conflict(self._read_list(path), configured_list):
                problem = f"and {self._config_file.path} give different names to one class id."
                raise FileError(path, problem, "Remove the list that the annotation files were not created with.")
        return configured_list

    def resolve_for_instances(self) -> ClassList | None:
        """Return the list that names the classes of instance-id images, in a dataset without mask files."""
        return (
            self._config_file.read_class_list("classes")
            or self._merge_lists(self._annotation_paths, "classes")
            or self._config_file.read_class_list("names")
        )

    def resolve_for_class_names(self) -> ClassList | None:
        """Return the list that gives ids to the class names in annotations. It is optional, so errors give None."""
        try:
            return (
                self._config_file.read_class_list("classes")
                or self._merge_lists(self._annotation_paths, "classes")
                or self.resolve_for_masks()
            )
        except FileError:
            return None

    def report_shifted_ids(self, box_classes: Sequence[Category], diagnostics: Diagnostics) -> None:
        """Report an error if the masks' list, where 0 is the background, has named YOLO ids, where 0 is an object."""
        if self._may_share_mask_list and has_background(box_classes):
            problem = "gives no names for the YOLO class ids, and by the masks' list some boxes are of the background."
            fix = "List the YOLO classes there, starting with id 0, as in `names: [cup, box]`."
            diagnostics.add_error(self._config_file.path, problem, fix)

    def _merge_lists(self, paths: list[str], key: Literal["classes", "names"]) -> ClassList | None:
        """Return the longest of the lists at `paths`. Raise FileError if another one conflicts with it."""
        if not paths:
            return None
        longest_path, *other_paths = sorted(paths, key=lambda path: -len(self._read_list(path).categories))
        longest_list = self._read_list(longest_path)
        for path in other_paths:
            if _has_conflict(self._read_list(path), longest_list):
                fix = f"Remove the wrong one. If each is correct for some of the files, {_CONFLICT_FIX_BY_KEY[key]}."
                raise FileError(path, f"and {longest_path} list different classes.", fix)
        return longest_list


def _read_list_file(path: str) -> ClassList:
    """Return the classes under `names` in a YAML file, or else those in a text or CSV file."""
    if path.lower().endswith(YAML_SUFFIXES) and (class_list := read_config(Path(path)).read_class_list("names")):
        return class_list
    return read_class_list(path)


def _has_conflict(class_list: ClassList, reference: ClassList) -> bool:
    """Return whether the lists name one id differently, or `reference` lacks one of the other's color mappings."""
    reference_names = {category.id: category.name for category in reference.categories}
    if any(reference_names.get(category.id, category.name) != category.name for category in class_list.categories):
        return True
    reference_colors = reference.colors or {}
    return any(reference_colors.get(color) != class_id for color, class_id in (class_list.colors or {}).items())
