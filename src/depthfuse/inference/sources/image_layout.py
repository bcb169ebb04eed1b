"""Finds the directory of images within a scene, and the depth that belongs to images if --depth is omitted."""

import os
from itertools import chain
from pathlib import Path
from typing import Literal

from depthfuse.errors import FileError
from depthfuse.inference.sources.base import ESTIMATE_FIX
from depthfuse.io.depth_encodings import is_radial_name
from depthfuse.io.depth_files import DEPTH_SUFFIXES
from depthfuse.io.depth_selection import select_depth_files, select_unreadable_depth
from depthfuse.io.directory_scan import parse_name
from depthfuse.io.file_classification import list_visible_files
from depthfuse.io.file_pairing import ALIGNED_PATTERN, get_frame_key, get_stem, get_suffix, pair_files
from depthfuse.io.name_patterns import DISPARITY_PATTERN, PREVIEW_PATTERN, is_depth_name
from depthfuse.io.unsupported_formats import get_unsupported_format
from depthfuse.progress import log

_CONTAINER_SUFFIXES = frozenset({".h5", ".hdf5", ".z16"})  # unsupported formats of depth that is named like its image
_MAX_PARALLEL_LEVEL_COUNT = 2  # images/val is parallel to depth/val

type _Rank = Literal["aligned", "corresponding", "possible"]


def find_image_subdirectory(directory: Path) -> Path | None:
    """Return the only subdirectory that is named for color images, such as rgb/, or None."""
    candidates = [path for path in _list_subdirectories(directory) if parse_name(path.name).kind == "rgb"]
    return candidates[0] if len(candidates) == 1 else None


def list_file_names(directory: Path) -> list[str]:
    """Return the sorted names of the files in `directory` that are not hidden."""
    return sorted(entry.name for entry in _list_entries(directory) if not entry.is_dir())


def warn_about_unread_depth(path: Path) -> None:
    """Name a file or directory beside the image or video at `path` that may be its depth.

    A single file without --depth is a request for an estimate, so that depth is not used. Only names are compared,
    because opening the files of a large directory would be slow.
    """
    own_key = get_frame_key(path.stem)
    for entry in _list_entries(path.parent):
        stem = get_stem(entry.name)
        if entry.name == path.name or not is_depth_name(stem) or PREVIEW_PATTERN.search(stem):
            continue
        if get_frame_key(stem) in (own_key, ""):
            log.warning("%s is not read. If it is the depth of %s, give it with --depth.", entry.path, path)
            return


def require_no_container_depth(image_paths: list[Path], names: list[str]) -> None:
    """Raise FileError if one of the file `names` beside the images is an HDF5 or Z16 file with an image's name."""
    container_names = [name for name in names if get_suffix(name) in _CONTAINER_SUFFIXES]
    if not container_names:
        return
    image_keys = {get_frame_key(path.stem) for path in image_paths}
    container_names = [name for name in container_names if get_frame_key(get_stem(name)) in image_keys]
    require_no_unreadable_depth(image_paths[0].parent, container_names)


def require_no_unreadable_depth(directory: Path, names: list[str]) -> None:
    """Raise FileError if `names`, which are depth files in an unsupported format, is not empty."""
    if not names:
        return
    format_name = get_unsupported_format(names[0]) or get_suffix(names[0])
    problem = f"appears to be depth in an unsupported format ({format_name})."
    if len(names) > 1:
        problem += f" The same applies to {len(names) - 1} more."
    raise FileError(directory / names[0], problem, f"Export it as 16-bit PNG, TIFF, NPY or EXR. {ESTIMATE_FIX}")


def find_depth_directory(image_paths: list[Path]) -> Path | None:
    """Return the depth directory that corresponds to that of `image_paths`, as depth/val does to images/val.

    Raise FileError if a nearby directory has depth files with the images' names, but may be from another camera or
    sequence, or if they cannot be read.
    """
    image_directory = image_paths[0].parent
    directories_by_rank = _list_depth_directories(image_directory)
    preferred_directories = directories_by_rank["aligned"] or directories_by_rank["corresponding"]
    planar_directories = [path for path in preferred_directories if not is_radial_name(str(path))]
    preferred_directories = planar_directories or preferred_directories
    if len(preferred_directories) == 1 and list_visible_files(preferred_directories[0]):
        return preferred_directories[0]

    image_stems = [path.stem for path in image_paths]
    for directory in chain.from_iterable(directories_by_rank.values()):
        names = list_file_names(directory)
        readable_names = select_depth_files(directory, [name for name in names if get_suffix(name) in DEPTH_SUFFIXES])
        unreadable_names = select_unreadable_depth(names, is_depth_directory=True)
        stems = [get_stem(name) for name in readable_names or unreadable_names]
        pairing = pair_files(image_stems, stems, by_time=True)
        if not (pairing.matches or pairing.conflicts):
            continue
        if not readable_names:
            require_no_unreadable_depth(directory, unreadable_names)
        problem = f"has files that are named like the images in {image_directory}, and that may be their depth."
        raise FileError(directory, problem, f"Give the images' depth directory with --depth. {ESTIMATE_FIX}")
    return None


def _list_depth_directories(image_directory: Path) -> dict[_Rank, list[Path]]:
    """Return the depth directories within `image_directory`, beside it, or parallel to it."""
    directories_by_rank: dict[_Rank, list[Path]] = {"aligned": [], "corresponding": [], "possible": []}
    # Unlike Path.resolve, this keeps the name of a symbolic link.
    path = Path(os.path.abspath(image_directory))  # noqa: PTH100
    # Each is the directory to search, the name to correspond to, and the path below that name.
    levels: list[tuple[Path, str, list[str]]] = [(path, "images", [])]
    for level_count in range(1, min(_MAX_PARALLEL_LEVEL_COUNT, len(path.parents)) + 1):
        name, *subpath = path.parts[-level_count:]
        if level_count == 1 or parse_name(name).kind == "rgb":
            levels.append((path.parents[level_count - 1], name, subpath))

    for parent, image_name, subpath in levels:
        for directory in _list_subdirectories(parent):
            candidate = directory.joinpath(*subpath)
            rank = _rank_depth_directory(image_name, directory.name)
            if rank and candidate != path and candidate.is_dir():
                directories_by_rank[rank].append(candidate)
    return directories_by_rank


def _rank_depth_directory(image_name: str, depth_name: str) -> _Rank | None:
    """Return how certain it is that the directory `depth_name` belongs to `image_name`, or None if it does not.

    Two names correspond if they differ only in their kind, as train_rgb and train_depth do.
    """
    image = parse_name(image_name)
    depth = parse_name(ALIGNED_PATTERN.sub("", depth_name))
    if depth.kind != "depth" or PREVIEW_PATTERN.search(depth_name) or depth.split not in (None, image.split):
        return None
    if image.remainder and depth.remainder not in ("", image.remainder):
        return None
    has_same_qualifiers = image.split == depth.split and image.remainder == depth.remainder
    if image.kind != "rgb" or not has_same_qualifiers or DISPARITY_PATTERN.search(depth_name):
        return "possible"
    return "aligned" if ALIGNED_PATTERN.search(depth_name) else "corresponding"


def _list_subdirectories(directory: Path) -> list[Path]:
    return sorted(directory / entry.name for entry in _list_entries(directory) if entry.is_dir())


def _list_entries(directory: Path) -> list[os.DirEntry[str]]:
    """Return the entries that are not hidden. There are none in a directory that the user may enter but not list."""
    try:
        with os.scandir(directory) as entries:
            return [entry for entry in entries if not entry.name.startswith(".")]
    except PermissionError:
        return []
