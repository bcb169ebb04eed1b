"""Step 6 of discovery: read the splits from `train`, `val` and `test` in dataset.yaml, or from files like train.txt."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from depthfuse.datasets.config import CONFIG_FILE_NAME, DatasetConfigFile, DatasetReadOptions
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.discovery.file_groups import SplitList
from depthfuse.datasets.discovery.image_index import ImageIndex
from depthfuse.errors import FileError
from depthfuse.io.directory_scan import Directory, parse_name
from depthfuse.io.file_pairing import get_stem
from depthfuse.io.files import read_csv_rows, read_lines
from depthfuse.io.images import IMAGE_SUFFIXES
from depthfuse.io.name_patterns import DEPTH_PATTERN, MASK_PATTERN

_ANY_IMAGE_SUFFIX = "|".join(map(re.escape, sorted(IMAGE_SUFFIXES)))
_LEADING_IMAGE_PATH = re.compile(rf"(?i).*?(?:{_ANY_IMAGE_SUFFIX})(?=[\s,;\"']|$)")
_GENERIC_QUALIFIER = re.compile(r"^(\d{4}|list|lst|set|files?|ids?|names?|split|data|_)*$")  # as in train_list.txt
_COLUMN_HEADER = re.compile(r"(?i)(image|img|rgb|colou?r|file|path|name|id|[_ ])*")
_SAMPLED_ENTRY_COUNT = 5

_IndicesBySplit = defaultdict[str, list[int]]


@dataclass(frozen=True)
class SplitListReader:
    """Resolves the entries of split lists to `images`."""

    images: ImageIndex
    config_file: DatasetConfigFile
    options: DatasetReadOptions
    diagnostics: Diagnostics

    def read_splits(self, directories: list[Directory], split_lists: list[SplitList]) -> dict[int, list[str]]:
        """Return the splits of each listed image, by image index. The result is empty if no list applies.

        dataset.yaml takes precedence over split directories, and those take precedence over `split_lists`.
        """
        config = self.config_file.config
        if config.train and config.train == config.val:
            return {}  # YOLO requires `val`, so users without a validation split repeat `train`

        indices_by_split = self._read_configured_splits(directories)
        directory_splits = {group.path_info.split for group in self.images.groups} - {None}
        if not any(indices_by_split.values()) and len(directory_splits) < 2:
            for split_list in _select_for_tasks(self._select_variant(split_lists), self.options):
                indices_by_split[split_list.split] += self._read_list(split_list)

        splits_by_image = defaultdict(list)
        for split, image_indices in indices_by_split.items():
            for image_index in dict.fromkeys(image_indices):
                splits_by_image[image_index].append(split)
        return dict(splits_by_image)

    def _read_configured_splits(self, directories: list[Directory]) -> _IndicesBySplit:
        """Return the images in the directories and list files that dataset.yaml gives for each split."""
        indices_by_split: _IndicesBySplit = defaultdict(list)
        for split in ("train", "val", "test"):
            for path in getattr(self.config_file.config, split) or ():
                target = _resolve_configured_path(path, split, directories)
                if isinstance(target, SplitList):
                    indices_by_split[split] += self._read_list(target)
                elif target is not None:
                    indices_by_split[split] += self.images.list_in_directory(target.parts)
                elif split != "test":
                    self._report_missing_path(split, path)
        return indices_by_split

    def _report_missing_path(self, split: str, path: str) -> None:
        """Report an error, or only a warning for a YOLO configuration, whose paths are often from another machine."""
        config_file = self.config_file
        is_yolo_config = config_file.path.name != CONFIG_FILE_NAME or config_file.config.names is not None
        report = self.diagnostics.add_warning if is_yolo_config else self.diagnostics.add_error
        report(config_file.path, f"has `{split}: {path}`, which does not exist.", "Correct the path.")

    def _select_variant(self, split_lists: list[SplitList]) -> list[SplitList]:
        """Return one consistent set of lists: train.txt takes precedence over a variant such as train_v2.txt."""
        lists_by_variant = defaultdict(list)
        for split_list in split_lists:
            variant = _GENERIC_QUALIFIER.sub("", parse_name(get_stem(split_list.name)).remainder)
            has_standard_name = not variant and not split_list.name.endswith(".csv")
            if has_standard_name or self._lists_any_image(split_list):  # excludes files such as train_log.txt
                lists_by_variant[variant].append(split_list)

        variants = list(lists_by_variant.values())
        if "" in lists_by_variant:
            selected_lists = list(lists_by_variant[""])
        elif len(variants) > 1:
            problem = f"and {variants[1][0].path} belong to two different sets of splits."
            fix = f"Specify the lists to use in {self.config_file.path}, with `train:` and `val:`."
            raise FileError(variants[0][0].path, problem, fix)
        else:
            selected_lists = [split_list for variant_lists in variants for split_list in variant_lists]

        # A missing split comes from another variant if that is unambiguous, as with train.txt and val_clean.txt.
        missing_splits = {"train", "val"} - {split_list.split for split_list in selected_lists}
        for split in sorted(missing_splits):
            candidates = [item for variant_lists in variants for item in variant_lists if item.split == split]
            if len(candidates) == 1:
                selected_lists += candidates
        return selected_lists

    def _lists_any_image(self, split_list: SplitList) -> bool:
        """Return whether any of the first `_SAMPLED_ENTRY_COUNT` entries of `split_list` refers to an image."""
        listed_paths = [path for _, path in _read_entries(split_list.path)[:_SAMPLED_ENTRY_COUNT]]
        return any(self.images.resolve_paths(listed_paths, split_list.directory, split=None))

    def _read_list(self, split_list: SplitList) -> list[int]:
        """Return the indices of the images in `split_list`, and report each line that does not identify one image."""
        split = split_list.split
        image_indices = []
        with self.diagnostics.capture_errors(split):
            entries = _read_entries(split_list.path)
            if not entries and split == "train":
                raise FileError(split_list.path, "is empty.", "List the training images, or remove the file.")
            results = self.images.resolve_paths([path for _, path in entries], split_list.directory, split=None)
            if split == "test" and not any(results):
                return []  # PASCAL VOC's download lists the test images but does not include them

            for (line_number, listed_path), candidates in zip(entries, results, strict=True):
                if len(candidates) == 1:
                    image_indices.append(candidates[0])
                    continue
                cause = "is not among the images"
                if candidates:
                    cause = f"may be {self.images.describe_candidates(candidates)}"
                problem = f"line {line_number} has {listed_path}, which {cause}."
                fix = "Give the name or path of one image on each line."
                self.diagnostics.add_error(split_list.path, problem, fix, split)
        return image_indices


def _resolve_configured_path(path: str, split: str, directories: list[Directory]) -> Directory | SplitList | None:
    """Return the directory or list file that matches the longest trailing subpath of `path`."""
    parts = Path(path).parts
    directory_by_parts = {directory.parts: directory for directory in directories}
    for start in range(len(parts)):
        subpath = parts[start:]
        directory = directory_by_parts.get(subpath)
        # The last part alone is weak evidence: ../valid/images must not match an images/ that has only subdirectories.
        if directory is not None and (len(subpath) > 1 or len(parts) == 1 or directory.file_names):
            return directory
        parent = directory_by_parts.get(subpath[:-1])
        if parent is not None and subpath[-1] in parent.file_names:
            return SplitList(parent, subpath[-1], split)
    return None


def _select_for_tasks(split_lists: list[SplitList], options: DatasetReadOptions) -> list[SplitList]:
    """Omit PASCAL VOC's lists for other tasks. A `trainval` list is used as `train` if its directory has none."""
    is_voc_task_used = {
        "Main": options.includes_task("detect"),
        "Segmentation": options.includes_task("segment"),
        "Layout": False,
        "Action": False,
    }
    task_lists = [
        split_list
        for split_list in split_lists
        if not split_list.directory.parts or is_voc_task_used.get(split_list.directory.parts[-1], True)
    ]
    task_lists = task_lists or split_lists

    directories_with_train = {split_list.directory.path for split_list in task_lists if split_list.split == "train"}
    selected_lists = []
    for split_list in task_lists:
        if split_list.split != "trainval":
            selected_lists.append(split_list)
        elif split_list.directory.path not in directories_with_train:
            selected_lists.append(replace(split_list, split="train"))
    return selected_lists


def _read_entries(path: str) -> list[tuple[int, str]]:
    """Return the line number and the image path of each entry. The paths of other files may follow on the line."""
    if path.endswith(".csv"):
        lines = _read_csv_entries(path)
    else:
        lines = [(line_number, line.strip("\"'")) for line_number, line in read_lines(path) if line[0] != "#"]
    entries = []
    for line_number, line in lines:
        match = _LEADING_IMAGE_PATH.match(line)
        entries.append((line_number, match[0] if match else line))
    return entries


def _read_csv_entries(path: str) -> list[tuple[int, str]]:
    """Return the line number and the image path of each row, without comments and the header."""
    rows = [(line_number, cells) for line_number, cells in read_csv_rows(path) if not cells[0].startswith("#")]
    has_header = bool(rows) and any(map(_COLUMN_HEADER.fullmatch, rows[0][1]))
    if has_header:
        rows = rows[1:]
    return [(line_number, _select_image_cell(cells)) for line_number, cells in rows]


def _select_image_cell(cells: list[str]) -> str:
    """Return the image path with the fewest depth and mask words, or the first cell if none is an image path."""
    image_paths = filter(_LEADING_IMAGE_PATH.match, cells)
    return min(image_paths, key=_count_depth_and_mask_words, default=cells[0]).strip("'")


def _count_depth_and_mask_words(path: str) -> int:
    return len(DEPTH_PATTERN.findall(path)) + len(MASK_PATTERN.findall(path))
