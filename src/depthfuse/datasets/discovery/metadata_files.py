"""Part of step 2 of discovery: recognize the files that belong to no single frame, such as class lists and cameras."""

import re

from depthfuse.datasets.annotations.format_detection import is_box_table
from depthfuse.datasets.discovery.file_groups import FileIndex, MetadataFile, SplitList
from depthfuse.io.dataset_files import CAMERA_FILE_PATTERN, YAML_SUFFIXES, has_names_key
from depthfuse.io.depth_files import DEPTH_SUFFIXES
from depthfuse.io.directory_scan import Directory, parse_name
from depthfuse.io.file_pairing import get_stem, get_suffix
from depthfuse.io.images import IMAGE_SUFFIXES

_CLASS_LIST_NAME = re.compile(
    r"(?i)(classes|labels|labelmap|label_map|class_names|names)\.txt(\.txt)?|_classes\.csv|.*\.names|_darknet\.labels"
)
_SPLIT_LIST_SUFFIXES = (".txt", ".lst", ".csv")
_VOC_LIST_DIRECTORY = "ImageSets"


def extract_metadata_files(directory: Directory, file_index: FileIndex) -> list[str]:
    """Add the metadata files in `directory` to `file_index`, and return the names of those that may be frame data."""
    may_have_split_lists = _may_have_split_lists(directory)
    image_stems = set()
    if may_have_split_lists:
        image_stems = {get_stem(name) for name in directory.file_names if get_suffix(name) in IMAGE_SUFFIXES}

    remaining_names = []
    for name in directory.file_names:
        if get_suffix(name) in DEPTH_SUFFIXES:  # images and arrays are most of the files, so they are tested first
            remaining_names.append(name)
        elif _is_nested_config(directory, name):
            file_index.config_files.append(MetadataFile(directory, name))
            if has_names_key(directory.get_file_path(name)):
                file_index.class_lists.append(MetadataFile(directory, name))
        elif _CLASS_LIST_NAME.fullmatch(name):
            file_index.class_lists.append(MetadataFile(directory, name))
        elif CAMERA_FILE_PATTERN.fullmatch(name):
            file_index.camera_files.append(MetadataFile(directory, name))
        elif may_have_split_lists and get_stem(name) not in image_stems and (split := _parse_split(directory, name)):
            file_index.split_lists.append(SplitList(directory, name, split))
        elif _VOC_LIST_DIRECTORY not in directory.parts and not name.lower().startswith(("readme", "license")):
            remaining_names.append(name)
    return remaining_names


def _is_nested_config(directory: Directory, file_name: str) -> bool:
    """Return whether the file is a subdirectory's dataset.yaml or YOLO file. The root's has already been read."""
    if not directory.parts or get_suffix(file_name) not in YAML_SUFFIXES:
        return False
    return get_stem(file_name).lower() == "dataset" or has_names_key(directory.get_file_path(file_name))


def _may_have_split_lists(directory: Directory) -> bool:
    """Return whether `directory` is the root, VOC's ImageSets, named like splits/ or lists/, or a YOLO export."""
    if not directory.parts or _VOC_LIST_DIRECTORY in directory.parts:
        return True
    return directory.parts[-1].lower().rstrip("s") in ("split", "list") or _is_yolo_export(directory)


def _is_yolo_export(directory: Directory) -> bool:
    """Return whether `directory` has train and val lists next to a class list."""
    names = directory.file_names
    if "train.txt" not in names or not ("val.txt" in names or "valid.txt" in names):
        return False
    return any(_CLASS_LIST_NAME.fullmatch(name) or get_suffix(name) in YAML_SUFFIXES for name in names)


def _parse_split(directory: Directory, file_name: str) -> str | None:
    """Return the split whose images the file lists, or None if it is not a split list."""
    if get_suffix(file_name) not in _SPLIT_LIST_SUFFIXES:
        return None
    parsed = parse_name(get_stem(file_name))
    if not parsed.split or parsed.kind not in (None, "rgb"):
        return None
    is_voc_class_list = _VOC_LIST_DIRECTORY in directory.parts and bool(parsed.remainder)  # such as cat_train.txt
    if is_voc_class_list or is_box_table(directory.get_file_path(file_name)):
        return None
    return parsed.split
