"""Step 3 of discovery: number the color images, and look them up by sequence, by directory or by path."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote

from depthfuse.datasets.discovery.file_groups import FileGroup
from depthfuse.datasets.discovery.path_parser import PathInfo, list_prefixes
from depthfuse.io.directory_scan import Directory, PathParts
from depthfuse.io.file_pairing import get_stem, get_suffix, pair_files
from depthfuse.io.images import IMAGE_SUFFIXES

_PATH_SEPARATORS = re.compile(r"[/\\]+")

_PathTable = dict[str, list[int]]  # image indices by each trailing subpath, without the file suffix


class SearchScope(NamedTuple):
    """The set of images that a group of files is paired with."""

    split: str | None  # None for all splits
    sequence_id: PathParts
    includes_subsequences: bool


class ImageIndex:
    """The dataset's color images. Later steps refer to an image by its index in `paths`, `stems` and `groups`."""

    def __init__(self, groups: list[FileGroup], ambiguous_groups: list[FileGroup]) -> None:
        self.paths = [path for group in groups for path in group.paths]
        self.stems = [stem for group in groups for stem in group.stems]
        self.groups = [group for group in groups for _ in group.file_names]

        # Each range has the indices of one group. The first table's key is (sequence_id, includes_subsequences).
        self._ranges_by_sequence: dict[tuple[PathParts, bool], list[range]] = defaultdict(list)
        self._ranges_by_directory: dict[PathParts, list[range]] = defaultdict(list)
        start = 0
        for group in groups:
            indices = range(start, start + len(group.file_names))
            start = indices.stop
            self._ranges_by_sequence[group.path_info.sequence_id, False].append(indices)
            for prefix in list_prefixes(group.path_info.sequence_id):
                self._ranges_by_sequence[prefix, True].append(indices)
            for prefix in list_prefixes(group.directory.parts):
                self._ranges_by_directory[prefix].append(indices)

        self._sequences_with_ambiguous_images = {
            prefix for group in ambiguous_groups for prefix in list_prefixes(group.path_info.sequence_id)[1:-1]
        }
        # Only the most recent table is cached, because one can take more memory than the rest of the index.
        self._path_table_key: tuple[PathParts, str | None] | None = None
        self._path_table: _PathTable = {}

    def get_file_name(self, image_index: int) -> str:
        """Return an image's file name."""
        return self.paths[image_index].removeprefix(self.groups[image_index].directory.get_file_path(""))

    def find_scope(self, path_info: PathInfo) -> SearchScope:
        """Return the scope for files at `path_info`: their own sequence, or the nearest enclosing one with images."""
        for sequence_id in list_prefixes(path_info.sequence_id):
            for includes_subsequences in (False, True):
                scope = SearchScope(path_info.split, sequence_id, includes_subsequences)
                if any(self._iterate_ranges(scope)):
                    return scope
            if sequence_id in self._sequences_with_ambiguous_images:
                break  # the sequence has its own images, so those of another sequence would be the wrong ones
        return scope

    def _iterate_ranges(self, scope: SearchScope) -> Iterator[range]:
        """Yield the range of image indices of each group in `scope`."""
        for indices in self._ranges_by_sequence.get((scope.sequence_id, scope.includes_subsequences), ()):
            if self._may_be_in_split(indices[0], scope.split):
                yield indices

    def _may_be_in_split(self, image_index: int, split: str | None) -> bool:
        return split is None or self.groups[image_index].path_info.split in (None, split)

    def list_in_scope(self, scope: SearchScope) -> list[int]:
        """Return the indices of the images in `scope`."""
        return [index for indices in self._iterate_ranges(scope) for index in indices]

    def list_in_directory(self, parts: PathParts) -> list[int]:
        """Return the indices of the images in the directory at `parts` and in its subdirectories."""
        return [index for indices in self._ranges_by_directory.get(parts, ()) for index in indices]

    def resolve_paths(self, listed_paths: Sequence[str], directory: Directory, split: str | None) -> list[list[int]]:
        """Return, for each path that a file in `directory` lists, the indices of the images that it may refer to.

        A path may come from another machine, so the longest common trailing subpath decides. The search covers the
        images of `split` under `directory`, or under its nearest ancestor that has images.
        """
        search_root = next(parts for parts in list_prefixes(directory.parts) if parts in self._ranges_by_directory)
        candidates = [index for index in self.list_in_directory(search_root) if self._may_be_in_split(index, split)]
        if self._path_table_key != (search_root, split):
            self._path_table = self._build_path_table(candidates)
            self._path_table_key = (search_root, split)
        results = [self._look_up_path(path) or self._look_up_path(unquote(path)) for path in listed_paths]
        self._resolve_renamed_paths(listed_paths, candidates, results)
        return results

    def _build_path_table(self, image_indices: list[int]) -> _PathTable:
        """Return `image_indices` by each trailing subpath of their paths, without the file suffix."""
        path_table = defaultdict(list)
        for image_index in image_indices:
            stem = get_stem(self.get_file_name(image_index))
            parts = _split_path("/".join((*self.groups[image_index].directory.parts, stem)))
            for start in range(len(parts)):
                path_table["/".join(parts[start:])].append(image_index)
        return path_table

    def _look_up_path(self, listed_path: str) -> list[int]:
        """Return the images with the longest trailing subpath in common. The file suffix only breaks ties."""
        *directory_names, file_name = _split_path(listed_path)
        parts = [*directory_names, _remove_image_suffix(file_name)]
        for start in range(len(parts)):
            if image_indices := self._path_table.get("/".join(parts[start:])):
                if len(image_indices) == 1:
                    return image_indices
                return [index for index in image_indices if self.get_file_name(index) == file_name] or image_indices
        return []

    def _resolve_renamed_paths(
        self, listed_paths: Sequence[str], candidates: list[int], results: list[list[int]]
    ) -> None:
        """Fill the empty entries of `results` by pairing stems, which tolerates the affixes that export tools add."""
        unresolved_positions = [position for position, image_indices in enumerate(results) if not image_indices]
        if not unresolved_positions:
            return
        used_indices = {index for image_indices in results for index in image_indices}
        unused_indices = [index for index in candidates if index not in used_indices]
        file_names = [_split_path(unquote(listed_paths[position]))[-1] for position in unresolved_positions]
        listed_stems = [_remove_image_suffix(name) for name in file_names]
        pairing = pair_files([self.stems[index] for index in unused_indices], listed_stems, by_number=False)
        for image_position, stem_position in pairing.matches.items():
            results[unresolved_positions[stem_position]] = [unused_indices[image_position]]

    def describe_candidates(self, image_indices: list[int]) -> str:
        """Return "A or B" for the first two images that an ambiguous name may refer to."""
        return " or ".join(self.paths[index] for index in image_indices[:2])


def _split_path(path: str) -> list[str]:
    """Return the parts of a POSIX or Windows path, in Unicode normal form C."""
    return _PATH_SEPARATORS.split(unicodedata.normalize("NFC", path))


def _remove_image_suffix(name: str) -> str:
    return get_stem(name) if get_suffix(name) in IMAGE_SUFFIXES else name
