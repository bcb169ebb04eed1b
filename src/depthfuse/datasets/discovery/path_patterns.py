"""Part of step 2 of discovery: expand a pattern from dataset.yaml, with `*`, `{split}` and `{name}`, to file groups."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from depthfuse.datasets.discovery.file_groups import FileGroup
from depthfuse.datasets.discovery.path_parser import PathInfo, PathParser
from depthfuse.io.dataset_files import compile_pattern_part
from depthfuse.io.directory_scan import Directory, PathParts, parse_name
from depthfuse.io.file_pairing import get_stem


def expand_pattern(
    pattern: str, directories: list[Directory], parser: PathParser, list_file_names: Callable[[Directory], list[str]]
) -> Iterator[FileGroup]:
    """Yield the groups that `pattern` matches, among the files that `list_file_names` returns for each directory.

    A pattern matches either directories, including their subdirectories, or files. Only in the second case do the
    groups have `captured_stems`.
    """
    root = Path(directories[0].path).absolute()
    pattern_path = Path(pattern)
    if pattern_path.is_relative_to(root):
        pattern_path = pattern_path.relative_to(root)
    regexes = [compile_pattern_part(part) for part in pattern_path.parts]

    for directory in directories:
        matches = _match_directory(regexes, directory.parts)
        if matches is None:
            continue
        path_info = _parse_matched_path(directory, matches, pattern_path.parts, parser)
        group = FileGroup(directory, path_info, list_file_names(directory), pattern)
        if len(matches) == len(regexes):
            yield group
        else:
            yield from _match_file_names(group, regexes[-1])


def list_directory_patterns(name: str, directories: list[Directory]) -> list[str]:
    """Return the patterns that match each directory `name`, at any level: masks, or */masks for train/masks."""
    levels = {len(directory.parts) - 1 for directory in directories if directory.parts[-1:] == (name,)}
    return [f"{'*/' * level}{name}" for level in sorted(levels)] or [name]


def _match_directory(regexes: list[re.Pattern[str]], parts: PathParts) -> list[re.Match[str]] | None:
    """Return the matches of a directory's leading `parts`, or None. The last regex may remain for the file names."""
    if len(parts) < len(regexes) - 1:
        return None
    matches = []
    for regex, part in zip(regexes, parts, strict=False):
        match = regex.fullmatch(part)
        if match is None:
            return None
        matches.append(match)
    return matches


def _parse_matched_path(
    directory: Directory, matches: list[re.Match[str]], pattern_parts: PathParts, parser: PathParser
) -> PathInfo:
    """Return the directory's path info. The pattern's literal parts and the split do not identify a sequence."""
    placeholder_matches = [match for match in matches if "split" in match.groupdict()]
    wildcard_matches = [match for match in matches if "*" in match.re.pattern and parser.is_split(match[0])]
    split_parts = [match[0] for match in placeholder_matches + wildcard_matches]
    path_info = parser.parse(directory.parts, literal_parts=(*pattern_parts, *split_parts))
    if placeholder_matches and not parser.is_split(split_name := placeholder_matches[0]["split"]):
        return replace(path_info, split=_normalize_split(split_name))
    return path_info


def _match_file_names(candidates: FileGroup, regex: re.Pattern[str]) -> Iterator[FileGroup]:
    """Yield one group for each split, of those `candidates` whose names match `regex`."""
    matches_by_split = defaultdict(list)
    for match in filter(None, map(regex.fullmatch, candidates.file_names)):
        split = _normalize_split(match["split"]) if "split" in regex.groupindex else candidates.path_info.split
        matches_by_split[split].append(match)

    for split, matches in matches_by_split.items():
        yield replace(
            candidates,
            path_info=replace(candidates.path_info, split=split),
            file_names=[match[0] for match in matches],
            captured_stems=[match.groupdict().get("name") or get_stem(match[0]) for match in matches],
        )


def _normalize_split(name: str) -> str:
    return parse_name(name).split or name
