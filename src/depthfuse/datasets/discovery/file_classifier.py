"""Step 2 of discovery: determine the purpose of each file.

The patterns in dataset.yaml take precedence. For the keys that it omits, the directory's name decides, and then the
files' names and pixels. Files that only their pixels identify are "ambiguous": they are reported, but not used.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Literal

from depthfuse.datasets.annotations.formats import ANNOTATION_SUFFIXES
from depthfuse.datasets.config import DatasetConfigFile
from depthfuse.datasets.discovery.annotation_files import group_annotation_files
from depthfuse.datasets.discovery.config_suggestions import build_file_pattern, build_pattern
from depthfuse.datasets.discovery.file_groups import ConfigKey, FileGroup, FileIndex, GroupsByKey
from depthfuse.datasets.discovery.metadata_files import extract_metadata_files
from depthfuse.datasets.discovery.path_parser import PathInfo, PathParser
from depthfuse.datasets.discovery.path_patterns import expand_pattern, list_directory_patterns
from depthfuse.datasets.discovery.unused_files import list_unread_label_files, select_unsupported_files
from depthfuse.errors import FileError
from depthfuse.io.auxiliary import AUXILIARY_SUFFIXES
from depthfuse.io.depth_files import DEPTH_SUFFIXES
from depthfuse.io.depth_selection import select_depth_files
from depthfuse.io.directory_scan import Directory, parse_name
from depthfuse.io.file_classification import ClassifiedFiles, classify_files
from depthfuse.io.file_pairing import get_suffix
from depthfuse.io.images import IMAGE_SUFFIXES, detect_pixel_format, is_natural_image
from depthfuse.io.masks import MASK_SUFFIXES, is_mask_like
from depthfuse.io.name_patterns import PREVIEW_WORDS, compile_word_pattern

# The keys' patterns are applied in this order, and a file belongs to the first pattern that matches it.
_SUFFIXES_BY_KEY: dict[ConfigKey, frozenset[str]] = {
    "infrared": DEPTH_SUFFIXES,
    "flow": AUXILIARY_SUFFIXES,
    "instances": MASK_SUFFIXES,
    "depth": DEPTH_SUFFIXES,
    "masks": MASK_SUFFIXES,
    "annotations": ANNOTATION_SUFFIXES,
    "images": IMAGE_SUFFIXES,
}
_IGNORED_WORD = compile_word_pattern(
    f"{PREVIEW_WORDS}|inst|instances?|panoptic|visuali[sz]ations?|object|conf|confidence"
)
_ALPHANUMERIC = re.compile(r"[^\W_]")


def build_file_index(directories: list[Directory], parser: PathParser, config_file: DatasetConfigFile) -> FileIndex:
    """Classify the files in `directories`. Raise FileError if a pattern in `config_file` matches no file."""
    return _FileIndexBuilder(directories, parser, config_file).build_index()


def _select_depth_files(group: FileGroup) -> FileGroup:
    return replace(group, file_names=select_depth_files(Path(group.directory.path), group.file_names))


class _FileIndexBuilder:
    """The state of one run of `build_file_index`."""

    def __init__(self, directories: list[Directory], parser: PathParser, config_file: DatasetConfigFile) -> None:
        self._directories = directories
        self._parser = parser
        self._config_file = config_file
        self._patterns_by_key = {key: getattr(config_file.config, key) for key in _SUFFIXES_BY_KEY}
        if config_file.config.masks is None and config_file.config.masks_dir:
            self._patterns_by_key["masks"] = list_directory_patterns(config_file.config.masks_dir, directories)
        self._inferred_keys = {key for key in _SUFFIXES_BY_KEY if self._patterns_by_key[key] is None}
        self._index = FileIndex()
        # By directory path, the files that are not metadata and that no pattern has matched.
        self._remaining_names = {
            directory.path: extract_metadata_files(directory, self._index) for directory in directories
        }

    def build_index(self) -> FileIndex:
        """Apply the configured patterns, classify the remaining files, and then revise the choice of images."""
        for key in _SUFFIXES_BY_KEY:
            for pattern in self._patterns_by_key[key] or ():
                self._apply_pattern(key, pattern)
        self._classify_remaining_files()
        if "images" in self._inferred_keys:
            self._accept_images_with_counterparts()
            self._reclassify_depth_like_images()
        if {"masks", "annotations", "instances"} <= self._inferred_keys:
            self._index.unsupported_paths["annotations"] += list_unread_label_files(
                self._index, self._directories, self._parser, self._remaining_names
            )
        return self._index

    def _apply_pattern(self, key: ConfigKey, pattern: str) -> None:
        """Assign the remaining files that `pattern` matches to `key`."""

        def list_file_names(directory: Directory) -> list[str]:
            return self._select_names(directory, _SUFFIXES_BY_KEY[key])

        previous_count = len(self._index.groups[key]) + len(self._index.unsupported_paths[key])
        for group in expand_pattern(pattern, self._directories, self._parser, list_file_names):
            if key == "images" and group.captured_stems is None:  # the directory may have depth maps and masks too
                classified = classify_files(Path(group.directory.path), group.file_names, expects_images=True)
                group = replace(group, file_names=classified.images)
            self._remove_remaining_names(group)
            if key == "depth" and group.captured_stems is None:
                group = _select_depth_files(group)
            if key == "annotations":
                self._add_annotation_files(group, is_explicit=True)
            elif group.file_names:
                self._index.groups[key].append(group)

        if len(self._index.groups[key]) + len(self._index.unsupported_paths[key]) == previous_count:
            raise FileError(
                self._config_file.path,
                f"has `{key}: {pattern}`, which matches no such files in {self._directories[0].path}.",
                "Give a directory or a pattern inside the dataset directory. Use symbolic links for files elsewhere.",
            )

    def _classify_remaining_files(self) -> None:
        """Classify the files that no pattern has matched, one directory at a time."""
        directories = [directory for directory in self._directories if self._remaining_names[directory.path]]
        path_infos = [self._resolve_path_info(directory) for directory in directories]
        has_image_directory = "images" not in self._inferred_keys or any(
            path_info.kind == "rgb" and self._select_names(directory, IMAGE_SUFFIXES)
            for directory, path_info in zip(directories, path_infos, strict=True)
        )
        for directory, path_info in zip(directories, path_infos, strict=True):
            if "annotations" in self._inferred_keys and path_info.kind != "depth":
                candidates = FileGroup(directory, path_info, self._remaining_names[directory.path], pattern="")
                self._add_annotation_files(candidates, is_explicit=False)
            self._add_unsupported_files(directory, path_info)
            self._classify_raster_files(self._create_raster_group(directory, path_info), has_image_directory)

    def _resolve_path_info(self, directory: Directory) -> PathInfo:
        """Return the directory's path info, without the kind "annotations" or "depth" if its pixels contradict that."""
        path_info = self._parser.parse(directory.parts)
        if path_info.kind not in ("annotations", "depth"):
            return path_info
        image_names = self._select_names(directory, IMAGE_SUFFIXES)
        if not image_names:
            return path_info

        is_in_rgb_directory = any(parse_name(part).kind == "rgb" for part in directory.parts)
        if path_info.kind == "annotations":
            # with_mask/ may be a class of color images, and labelme saves its files next to the images.
            may_have_color_images = not path_info.is_kind_certain or self._has_annotation_suffix(directory)
        else:
            may_have_color_images = not path_info.is_kind_certain and is_in_rgb_directory
        if not may_have_color_images or self._is_ignored_directory(directory):
            return path_info
        if any(is_natural_image(directory.get_file_path(name)) for name in image_names[:2]):
            return replace(path_info, kind="rgb" if is_in_rgb_directory else None, is_kind_certain=False)
        return path_info

    def _is_ignored_directory(self, directory: Directory) -> bool:
        """Return whether the path denotes previews or instance masks: depth_vis does, but colored_blocks does not."""
        for part in directory.parts:
            remainder = parse_name(part).remainder
            if _IGNORED_WORD.search(remainder) and not self._parser.is_requested_split(part):
                other_words = _IGNORED_WORD.sub("", remainder.removeprefix("class_"))
                if not _ALPHANUMERIC.search(other_words):
                    return True
        return False

    def _add_annotation_files(self, candidates: FileGroup, *, is_explicit: bool) -> None:
        """Add the annotation groups among `candidates`, and the files in unsupported formats, to the index."""
        groups, unsupported_paths = group_annotation_files(candidates, self._parser, is_explicit=is_explicit)
        self._index.groups["annotations"] += groups
        self._index.unsupported_paths["annotations"] += unsupported_paths

    def _add_unsupported_files(self, directory: Directory, path_info: PathInfo) -> None:
        """Record the files in unsupported formats whose directory or own name states their kind."""
        for key, names in select_unsupported_files(self._remaining_names[directory.path], path_info).items():
            if key in self._inferred_keys:
                self._index.unsupported_paths[key] += map(directory.get_file_path, names)

    def _create_raster_group(self, directory: Directory, path_info: PathInfo) -> FileGroup:
        """Return all remaining image and array files in `directory` as one group."""
        names = self._select_names(directory, MASK_SUFFIXES if path_info.kind == "annotations" else DEPTH_SUFFIXES)
        return FileGroup(directory, path_info, names, build_pattern(directory, self._parser))

    def _classify_raster_files(self, group: FileGroup, has_image_directory: bool) -> None:
        """Classify a directory's image and array files by the directory's name, or else by their content."""
        if not group.file_names:
            return
        kind = group.path_info.kind
        if self._is_ignored_directory(group.directory):
            if kind == "annotations":
                self._add_ignored_masks(group)
        elif kind == "depth":
            self._add_group(self._index.groups, "depth", _select_depth_files(group))
        elif kind == "annotations":
            self._add_group(self._index.groups, "masks", group)
        else:
            self._classify_by_content(group, has_image_directory)

    def _classify_by_content(self, group: FileGroup, has_image_directory: bool) -> None:
        """Classify the files of a directory that may have color images, depth maps and masks together.

        `has_image_directory` means that the dataset has a directory such as images/, which makes the images in a
        directory of unknown kind ambiguous.
        """
        kind = group.path_info.kind
        classified = classify_files(Path(group.directory.path), group.file_names, expects_images=kind == "rgb")
        ambiguous_groups = self._index.ambiguous_groups
        match self._detect_non_image_content(group, classified, has_image_directory):
            case "ignored":
                self._add_ignored_masks(group)
            case "masks":
                self._add_group(ambiguous_groups, "masks", group)
            case "depth":
                self._add_group(ambiguous_groups, "depth", replace(group, file_names=classified.depth))
            case None:
                destination = ambiguous_groups if kind is None and has_image_directory else self._index.groups
                self._add_subgroup(destination, "images", group, classified.images)
                self._add_subgroup(destination, "depth", group, classified.depth)
                self._add_subgroup(destination, "masks", group, classified.masks)
                self._add_subgroup(ambiguous_groups, "masks", group, classified.ambiguous)

    def _detect_non_image_content(
        self, group: FileGroup, classified: ClassifiedFiles, has_image_directory: bool
    ) -> Literal["ignored", "masks", "depth"] | None:
        """Return what a directory of unknown kind contains instead of color images, or None if it may have some."""
        has_mixed_content = classified.images and (classified.depth or classified.masks or classified.ambiguous)
        if group.path_info.kind is not None or has_mixed_content:
            return None

        directory = group.directory
        sample_path = directory.get_file_path(group.file_names[len(group.file_names) // 2])
        is_color = detect_pixel_format(sample_path) == "color"
        may_have_color_masks = has_image_directory and not group.path_info.split
        if not is_mask_like(sample_path) or (is_color and not may_have_color_masks):
            return "depth" if classified.depth else None
        if directory.parts and _IGNORED_WORD.search(directory.parts[-1]):
            return "ignored"
        return None if self._has_annotation_suffix(directory) else "masks"

    def _accept_images_with_counterparts(self) -> None:
        """Accept the ambiguous images of each sequence that has depth or annotations but no other images.

        Otherwise those files would be matched to images with the same names in another sequence.
        """
        groups = self._index.groups
        ambiguous_groups = self._index.ambiguous_groups
        sequence_ids = {group.path_info.sequence_id for key_groups in groups.values() for group in key_groups}
        sequence_ids -= {group.path_info.sequence_id for group in groups["images"]}
        sequence_ids.discard(())
        accepted_groups = [
            group
            for group in ambiguous_groups["images"]
            if group.path_info.sequence_id in sequence_ids and len(group.file_names) > 1
        ]
        for group in accepted_groups:
            for key in _SUFFIXES_BY_KEY:
                ambiguous_groups[key] = [
                    other for other in ambiguous_groups[key] if other.directory is not group.directory
                ]
            all_files = self._create_raster_group(group.directory, group.path_info)
            self._classify_by_content(all_files, has_image_directory=False)

    def _reclassify_depth_like_images(self) -> None:
        """Reclassify high-bit-depth images as ambiguous depth if only other sequences have 8-bit images.

        An example is range_images/ next to rgb/.
        """
        groups = self._index.groups["images"]
        sequences_with_8bit_images = {
            group.path_info.sequence_id for group in groups if detect_pixel_format(group.first_path) != "high_bit_depth"
        }
        if not sequences_with_8bit_images:
            return
        self._index.groups["images"] = []
        for group in groups:
            if group.path_info.sequence_id in sequences_with_8bit_images:
                self._index.groups["images"].append(group)
            else:
                pattern = "/".join("*" if self._parser.is_split(part) else part for part in group.directory.parts)
                self._add_group(self._index.ambiguous_groups, "depth", replace(group, pattern=pattern))

    def _add_group(self, destination: GroupsByKey, key: ConfigKey, group: FileGroup) -> None:
        """Add `group` unless it is empty or dataset.yaml specifies `key`."""
        if group.file_names and key in self._inferred_keys:
            destination[key].append(group)

    def _add_subgroup(self, destination: GroupsByKey, key: ConfigKey, group: FileGroup, names: list[str]) -> None:
        """Add the files `names` of `group`, with a pattern that distinguishes them from its other files."""
        if not names:
            return
        is_entire_group = len(names) == len(group.file_names)
        file_pattern = None if is_entire_group else build_file_pattern(names, group.file_names)
        pattern = build_pattern(group.directory, self._parser, file_pattern)
        self._add_group(destination, key, replace(group, file_names=names, pattern=pattern))

    def _add_ignored_masks(self, group: FileGroup) -> None:
        if "masks" in self._inferred_keys:
            self._index.ignored_mask_groups.append(group)

    def _select_names(self, directory: Directory, suffixes: Collection[str]) -> list[str]:
        """Return the remaining files in `directory` that have one of `suffixes`."""
        return [name for name in self._remaining_names[directory.path] if get_suffix(name) in suffixes]

    def _has_annotation_suffix(self, directory: Directory) -> bool:
        return bool(self._select_names(directory, ANNOTATION_SUFFIXES))

    def _remove_remaining_names(self, group: FileGroup) -> None:
        matched_names = set(group.file_names)
        path = group.directory.path
        self._remaining_names[path] = [name for name in self._remaining_names[path] if name not in matched_names]
