"""Recognizes a recording by its path, and lists the files that it consists of. It imports no reader."""

import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from depthfuse.errors import FileError
from depthfuse.io.file_pairing import extract_numbers, get_suffix
from depthfuse.io.files import read_yaml, require_file
from depthfuse.io.images import IMAGE_SUFFIXES

METADATA_NAME = "metadata.yaml"

_RECORDING_PATTERN = re.compile(r"(?i)[^.].*\.(bag(\.active)?|(db3|mcap)(\.zstd)?)")
_SPLIT_PATTERN = re.compile(r"(?i)(?P<prefix>.*?)(_(?P<index>\d+))?\.(?P<format>db3|mcap)(\.zstd)?")
# `rosbag record --split` puts each file's own start time into its name, unless it was given -O.
_ROS1_SPLIT_PATTERN = re.compile(r"(?P<prefix>.*?)(\d{4}(-\d\d){5})?_(?P<index>0|[1-9]\d*)\.bag(\.active)?")


def is_recording(path: Path) -> bool:
    """Return whether `path` is a recording's file, or a directory whose content is recordings."""
    if not path.is_dir():
        return is_recording_name(path.name)
    children = [child for child in path.iterdir() if not child.name.startswith(".")]
    if not any(is_recording_name(child.name) for child in children):
        return False
    has_images = any(get_suffix(child.name) in IMAGE_SUFFIXES or child.is_dir() for child in children)
    return not has_images or (path / METADATA_NAME).exists()


def is_recording_name(name: str) -> bool:
    """Return whether a file name has the suffix of a recording."""
    return _RECORDING_PATTERN.fullmatch(name) is not None


def is_later_split(path: Path) -> bool:
    """Return whether `path` is named like a file of a split bag other than the first."""
    match = _SPLIT_PATTERN.fullmatch(path.name) or _ROS1_SPLIT_PATTERN.fullmatch(path.name)
    return match is not None and int(match["index"] or 0) > 0


def list_recording_files(path: Path) -> tuple[list[Path], str | None]:
    """Return a recording's files in order of time, and a predicate that says why it is incomplete, or None."""
    if not path.is_dir():
        require_file(path)
        return [path], None
    names = sorted((child.name for child in path.iterdir() if is_recording_name(child.name)), key=extract_numbers)
    if listed_names := _read_listed_names(path / METADATA_NAME):
        # A file may have been decompressed since.
        expected_names = [name if name in names else name.removesuffix(".zstd") for name in listed_names]
        missing_names = [name for name in expected_names if name not in names]
        if len(missing_names) < len(expected_names):
            problem = f"lacks {missing_names[0]}, which {METADATA_NAME} lists" if missing_names else None
            return [path / name for name in expected_names if name in names], problem

    if split_names := _sort_ros1_splits(names):
        return [path / name for name in split_names], None

    # A recorder that is killed while it compresses a file leaves both versions.
    names = [name for name in names if not (name.endswith(".zstd") and name.removesuffix(".zstd") in names)]
    matches = [_SPLIT_PATTERN.fullmatch(name) for name in names]
    bags = {match.group("prefix", "format") if match else name for name, match in zip(names, matches, strict=True)}
    if len(bags) > 1:
        raise FileError(path, f"contains {len(bags)} recordings.", f"Give one of them, such as {path / names[0]}.")
    is_ros2_bag = matches[0] is not None and bool(matches[0]["index"] or matches[0]["prefix"] == path.resolve().name)
    problem = None
    if is_ros2_bag and not listed_names:
        problem = f"has no valid {METADATA_NAME}, which a recorder writes when it stops normally"
    return [path / name for name in names], problem


def _sort_ros1_splits(names: list[str]) -> list[str]:
    """Return `names` in order if they are the files of one split ROS 1 bag, numbered from 0, and otherwise none."""
    matches = sorted(filter(None, map(_ROS1_SPLIT_PATTERN.fullmatch, names)), key=lambda match: int(match["index"]))
    is_complete = [int(match["index"]) for match in matches] == list(range(len(names)))
    is_one_bag = len({match["prefix"] for match in matches}) == 1
    return [match.string for match in matches] if is_complete and is_one_bag else []


def _read_listed_names(metadata_path: Path) -> list[str]:
    """Return the names of a ROS 2 bag's files, or none if its metadata is missing or invalid."""
    with suppress(FileError, KeyError, TypeError):
        metadata: Any = read_yaml(metadata_path, "")
        return [PurePosixPath(name).name for name in metadata["rosbag2_bagfile_information"]["relative_file_paths"]]
    return []
