"""Patterns and lines for dataset.yaml, which error messages offer so that the user can resolve an ambiguity."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from os.path import commonprefix
from pathlib import Path
from string import digits

from depthfuse.datasets.annotations.interface import MultiImageFormat
from depthfuse.datasets.config import DatasetConfigFile
from depthfuse.datasets.discovery.file_groups import ConfigKey, FileGroup
from depthfuse.datasets.discovery.path_parser import PathParser
from depthfuse.io.directory_scan import Directory, parse_name

_SPLIT_WORD = re.compile(r"(?i)train(ing)?|e?val(id(ation)?)?|test(ing)?")


def replace_split_with_wildcard(name: str) -> str:
    """Return `name` with `*` in place of its first split word, as in instances_*2017.json."""
    return _SPLIT_WORD.sub("*", name, count=1)


def build_pattern(directory: Directory, parser: PathParser, file_pattern: str | None = None) -> str:
    """Return a pattern for all files in `directory`, or for those that match `file_pattern`, in every split."""
    parts = [replace_split_with_wildcard(part) if parser.is_split(part) else part for part in directory.parts]
    if file_pattern:
        return "/".join([*parts, file_pattern])

    # A directory pattern includes all subdirectories, so it can end at the last name that states a file kind.
    kind_indices = [index for index, part in enumerate(directory.parts) if parse_name(part).kind]
    if kind_indices:
        parts = parts[: kind_indices[-1] + 1]
    while len(parts) > 1 and parts[-1] == "*":
        parts.pop()
    return "/".join(parts) or "."


def build_file_pattern(selected_names: list[str], all_names: list[str]) -> str:
    """Return `*` and the common suffix of `selected_names`, after their common prefix if other names end likewise."""
    reversed_names = [name[::-1] for name in selected_names]
    suffix = commonprefix(reversed_names)[::-1].lstrip(digits)  # noqa: RUF071
    if sum(name.endswith(suffix) for name in all_names) == len(selected_names):
        return f"*{suffix}"
    prefix = commonprefix([name.removesuffix(suffix) for name in selected_names])  # noqa: RUF071
    prefix_before_digits = re.split(r"\d", prefix)[0]
    return f"{prefix_before_digits}*{suffix}"


def build_name_pattern(path: str, root: Path) -> str:
    """Return `path` relative to `root` as a quoted pattern, with `{name}` in place of the numbers in its file name."""
    relative_path = Path(path).relative_to(root)
    file_pattern = re.sub(r"\d(.*\d)?", "{name}", relative_path.stem, count=1) + relative_path.suffix
    return json.dumps(relative_path.with_name(file_pattern).as_posix(), ensure_ascii=False)


def list_patterns(groups: Iterable[FileGroup]) -> list[str]:
    """Return the distinct patterns of `groups`.

    A multi-image annotation file is given by its exact path, because a pattern might match unrelated files.
    """
    patterns = []
    for group in groups:
        if isinstance(group.annotation_format, MultiImageFormat):
            patterns.append("/".join([*group.directory.parts, group.file_names[0]]))
        else:
            patterns.append(group.pattern)
    return list(dict.fromkeys(patterns))


def merge_patterns(patterns: list[str]) -> list[str]:
    """Merge the patterns that differ only in their first directory: a/gt and b/gt become */gt."""
    subpaths = [pattern.partition("/")[2] for pattern in patterns]
    subpath_counts = Counter(subpaths)
    merged_patterns = [
        f"*/{subpath}" if subpath and subpath_counts[subpath] > 1 else pattern
        for pattern, subpath in zip(patterns, subpaths, strict=True)
    ]
    return list(dict.fromkeys(merged_patterns))


def format_config_choices(config_file: DatasetConfigFile, key: ConfigKey, choices: list[list[str]]) -> str:
    """Return a fix with one YAML line for each choice of patterns. All lines but the first are commented out."""
    lines = [f"Specify the files to use in {config_file.path}, with one of these lines:"]
    for index, patterns in enumerate(choices):
        value = patterns[0] if len(patterns) == 1 else patterns
        line = f"{key}: {json.dumps(value or 'none', ensure_ascii=False)}"
        lines.append(line if index == 0 else f"# {line}")
    return "\n".join(lines)
