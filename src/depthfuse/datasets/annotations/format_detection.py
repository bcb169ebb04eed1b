"""Helpers that recognize annotation files without parsing them, so that a corrupt file still reaches its reader."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from depthfuse.datasets.annotations.file_sampling import (
    HEADER_BYTES,
    MAX_SAMPLED_FILES,
    read_non_empty_headers,
    read_normalized_bytes,
)
from depthfuse.datasets.annotations.unsupported_formats import identify_json_format, identify_text_format
from depthfuse.io.directory_scan import Directory
from depthfuse.io.file_pairing import get_suffix

JsonKind = Literal["coco", "labelme", "unsupported", "other_annotations", "truncated", "unrelated"]

_ANNOTATION_KEY = re.compile(rb'"(bbox|regions|objects|annotations?|segmentation|rectanglelabels|polygonlabels)"')
_ANNOTATION_FILE_NAME = re.compile(r"(?i)_?annotations?\b")
_OTHER_COCO_TASK = re.compile(r"(captions|person_keypoints|image_info|labels|stuff|panoptic)_")
_CVAT_XML_ROOT = re.compile(rb"<annotations[\s>]")
_BOX_COLUMN = re.compile(rb"(?i)x_?min|bbox|region_shape")
_TABLE_SUFFIXES = (".csv", ".jsonl", ".ndjson", ".mat")


@dataclass(frozen=True)
class DetectionContext:
    """The directory whose files are being assigned to formats, with methods that sample their content."""

    directory: Directory
    file_names: list[str]  # all files under consideration, with any suffix
    is_explicit: bool  # `annotations` in dataset.yaml names these files
    expects_annotations: bool  # they are explicit, or the directory has a name such as labels/
    has_split_name: Callable[[str], bool]  # whether a file name states a split, as instances_train.json does

    def read_headers(self, file_names: list[str]) -> list[bytes]:
        """Return the first `HEADER_BYTES` of each of the first `MAX_SAMPLED_FILES` of `file_names`."""
        return [
            read_normalized_bytes(self.directory.get_file_path(name), HEADER_BYTES)
            for name in file_names[:MAX_SAMPLED_FILES]
        ]

    def select_json_files(self, file_names: list[str], *kinds: JsonKind) -> list[str]:
        """Return those of `file_names` whose content is of one of `kinds`, in the order of `kinds`."""
        available_names = set(file_names)
        return [name for kind in kinds for name in self._json_names_by_kind[kind] if name in available_names]

    def select_cvat_files(self, file_names: list[str]) -> list[str]:
        """Return those of the XML `file_names` whose root is <annotations>. All are read only if a sample has one."""
        sample_names = sorted(file_names, key=has_annotation_name, reverse=True)
        if not any(map(_CVAT_XML_ROOT.search, self.read_headers(sample_names))):
            return []
        return [name for name in file_names if _CVAT_XML_ROOT.search(self.read_headers([name])[0])]

    @cached_property
    def _json_names_by_kind(self) -> defaultdict[JsonKind, list[str]]:
        """The JSON files, each read once. The COCO download's files for other tasks are omitted unless explicit."""
        json_names = [name for name in self.file_names if get_suffix(name) == ".json"]
        if not self.is_explicit and any(name.startswith("instances_") for name in json_names):
            json_names = [name for name in json_names if not _OTHER_COCO_TASK.match(name)]
        names_by_kind = defaultdict(list)
        for name in json_names:
            names_by_kind[_classify_json(self.directory.get_file_path(name))].append(name)
        return names_by_kind


def _classify_json(path: str) -> JsonKind:
    """Return the kind of a JSON file from the keys in its bytes and from its last character, without parsing it."""
    content = read_normalized_bytes(path)
    if b'"images"' in content and b'"annotations"' in content:
        is_panoptic = b'"segments_info"' in content and b'"segmentation"' not in content
        return "unsupported" if is_panoptic else "coco"
    if b'"shapes"' in content:
        return "labelme"
    if identify_json_format(content):
        return "unsupported"
    if _ANNOTATION_KEY.search(content):
        return "other_annotations"
    return "unrelated" if content[-64:].rstrip().endswith((b"}", b"]")) else "truncated"


def has_annotation_name(file_name: str) -> bool:
    """Return whether `file_name` starts with the word "annotation", as _annotations.coco.json does."""
    return _ANNOTATION_FILE_NAME.match(file_name) is not None


def is_box_table(path: str) -> bool:
    """Return whether the file's first line names a box column, such as xmin."""
    first_line = read_normalized_bytes(path, HEADER_BYTES).partition(b"\n")[0]
    return _BOX_COLUMN.search(first_line) is not None


def select_unsupported_files(names_by_suffix: Mapping[str, list[str]], context: DetectionContext) -> list[str]:
    """Return the files that appear to hold annotations, among those that no format has selected."""
    unsupported_names = []
    if json_names := names_by_suffix.get(".json"):
        unsupported_names += context.select_json_files(json_names, "unsupported", "other_annotations")

    unsupported_names += context.select_cvat_files(names_by_suffix.get(".xml", []))

    text_names = names_by_suffix.get(".txt", [])
    if any(map(identify_text_format, read_non_empty_headers(map(context.directory.get_file_path, text_names)))):
        unsupported_names += text_names
    else:
        unsupported_names += filter(has_annotation_name, text_names)

    for suffix in _TABLE_SUFFIXES:
        for name in names_by_suffix.get(suffix, []):
            if context.expects_annotations or is_box_table(context.directory.get_file_path(name)):
                unsupported_names.append(name)
    return unsupported_names
