"""Step 1 of discovery: read a directory's path as a file kind, a split and a sequence.

For example, train/kitchen/depth has the kind "depth", the split "train" and the sequence id ("kitchen",).
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from depthfuse.io.directory_scan import Directory, FileKind, ParsedName, PathParts, parse_name, parse_standard_split

_SPLIT_QUALIFIER = re.compile(r"\d*|set|data|split|obj_data")  # as in train2017 and obj_train_data


@dataclass(frozen=True)
class PathInfo:
    """The file kind, the split and the sequence that are parsed from a directory's path."""

    kind: FileKind | None = None
    split: str | None = None
    sequence_id: PathParts = ()  # the rest of the path, which distinguishes one recording from another
    is_kind_certain: bool = True  # the kind is a directory's entire name, and no directory below it suggests another


class PathParser:
    """Parses paths in the context of the entire dataset: whether test_room is a split depends on the other names."""

    def __init__(self, directories: list[Directory], requested_splits: Collection[str]) -> None:
        names = dict.fromkeys(directory.parts[-1] for directory in directories if directory.parts)
        self._parsed_names = {name: parse_name(name) for name in names}
        # A directory that the user requests as a split is one, regardless of the words in its name.
        self._requested_names = {name for name in requested_splits if name in names and not parse_standard_split(name)}
        for name in self._requested_names:
            self._parsed_names[name] = ParsedName(kind=None, split=None, remainder=name, is_generic=False)
        self._split_by_name = self._find_standard_splits()
        self._add_custom_splits(directories)

    def _find_standard_splits(self) -> dict[str, str]:
        """Return the split for each name in which a split word is not part of a phrase, as it is in train_station."""
        splits_by_remainder = defaultdict(set)
        for parsed in self._parsed_names.values():
            if parsed.split:
                splits_by_remainder[parsed.remainder].add(parsed.split)

        split_by_name = {}
        for name, parsed in self._parsed_names.items():
            if not parsed.split:
                continue
            has_counterpart = len(splits_by_remainder[parsed.remainder]) > 1  # as train_real has in val_real
            if parsed.kind or has_counterpart or _SPLIT_QUALIFIER.fullmatch(parsed.remainder):
                split_by_name[name] = parsed.split
        return split_by_name

    def _add_custom_splits(self, directories: list[Directory]) -> None:
        """Add the splits that keep their directory's name: extra next to train, or both of train1 and train2."""
        names_by_parent = defaultdict(list)
        for directory in directories[1:]:
            if self._parsed_names[directory.parts[-1]].kind is None:
                names_by_parent[directory.parts[:-1]].append(directory.parts[-1])

        for sibling_names in names_by_parent.values():
            splits = [self._split_by_name.get(name) for name in sibling_names]
            split_counts = Counter(splits)
            has_standard_split = any(map(parse_standard_split, sibling_names))
            for name, split in zip(sibling_names, splits, strict=True):
                if split:
                    is_custom_split = split_counts[split] > 1
                else:
                    is_custom_split = has_standard_split or name in self._requested_names
                if is_custom_split:
                    self._split_by_name[name] = name

    def parse(self, parts: PathParts, literal_parts: Collection[str] = ()) -> PathInfo:
        """Return the kind, split and sequence id of a path. The id omits `literal_parts`, from a configured pattern."""
        kind: FileKind | None = None
        split: str | None = None
        sequence_id: list[str] = []
        is_kind_certain = True
        for part in parts:
            parsed = self._parsed_names[part]
            if parsed.is_generic and kind in ("depth", "annotations") and not sequence_id:
                is_kind_certain = False  # depth/images has depth maps, but segmentation/images has color images
            elif parsed.kind:
                kind = parsed.kind
                is_kind_certain = not parsed.remainder
            split = self._split_by_name.get(part) or split
            remainder = parsed.remainder if parsed.kind or self.is_split(part) else part
            if remainder and part not in literal_parts and part != split:
                sequence_id.append(remainder)
        return PathInfo(kind, split, tuple(sequence_id), is_kind_certain)

    def is_split(self, directory_name: str) -> bool:
        """Return whether `directory_name` states a split."""
        return directory_name in self._split_by_name

    def is_requested_split(self, directory_name: str) -> bool:
        """Return whether the user has requested `directory_name` as a split with a non-standard name."""
        return directory_name in self._requested_names

    def parse_file_split(self, stem: str) -> str | None:
        """Return the split in a file's stem: "train" for instances_train2017, or "extra" if that is a split."""
        names = (stem, stem.removeprefix("instances_"), stem.rpartition("_")[2])
        return next(filter(None, map(self._split_by_name.get, names)), None) or parse_name(stem).split


def list_prefixes(parts: PathParts) -> list[PathParts]:
    """Return `parts` and each of its prefixes, from the longest to the empty one."""
    return [parts[:length] for length in range(len(parts), -1, -1)]


def collect_ancestors(directories: Iterable[Directory]) -> set[PathParts]:
    """Return the path parts of `directories` and of every directory that contains one of them."""
    return {prefix for directory in directories for prefix in list_prefixes(directory.parts)}


def find_files_by_name(directories: list[Directory], file_name: str) -> Iterator[str]:
    """Yield the path of each file that is named `file_name`."""
    return (directory.get_file_path(file_name) for directory in directories if file_name in directory.file_names)
