"""Selects the depth file to read where a frame has several, and finds depth files in formats that cannot be read."""

import zipfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from numpy.lib import format as npy_format

from depthfuse.io.depth_files import DEPTH_SUFFIXES
from depthfuse.io.file_pairing import get_frame_key, get_stem, get_suffix
from depthfuse.io.images import IMAGE_SUFFIXES, detect_pixel_format
from depthfuse.io.name_patterns import (
    MASK_PATTERN,
    METADATA_PATTERN,
    PREVIEW_PATTERN,
    RADIAL_DEPTH_PATTERN,
    RENDER_PASS_PATTERN,
    is_depth_name,
    is_image_name,
)

# Readable formats that hold other data at least as often as depth.
GENERIC_DEPTH_SUFFIXES = frozenset({".npz", ".raw"})

_DEPTH_ONLY_SUFFIXES = frozenset({".depth", ".dpt"})
_DATA_SUFFIXES = frozenset(
    {".bin", ".csv", ".dat", ".gz", ".h5", ".hdf5", ".mat", ".pcd", ".pkl", ".ply", ".pt", ".yml", ".z16"}
)
_TEXT_SUFFIXES = frozenset({".json", ".txt", ".xml", ".yaml"})
# Beyond these limits, an array is a table, such as embeddings or keypoints.
_MIN_MAP_SIDE = 8
_MAX_MAP_ASPECT_RATIO = 5


def select_depth_files(directory: Path, names: Iterable[str]) -> list[str]:
    """Return the depth files `names` of `directory`, without those that another file of the same frame supersedes.

    Raw values supersede a preview, planar depth supersedes radial depth, and any other format supersedes NPZ and RAW.
    """
    names = [name for name in names if not (get_suffix(name) == ".raw" and is_image_name(get_stem(name)))]
    names_by_frame = defaultdict(list)
    for name in names:
        names_by_frame[get_frame_key(PREVIEW_PATTERN.sub("", get_stem(name)))].append(name)

    superseded_names: set[str] = set()
    for frame_names in names_by_frame.values():
        if len(frame_names) > 1:
            ranks = {name: _rank_depth_file(directory / name) for name in frame_names}
            best_rank = min(ranks.values())
            superseded_names.update(name for name in frame_names if ranks[name] > best_rank)
    return [name for name in names if name not in superseded_names]


def _rank_depth_file(path: Path) -> tuple[bool, ...]:
    """Return a sort key that is lowest for the most preferred depth file."""
    suffix = get_suffix(path.name)
    is_8bit_image = suffix in IMAGE_SUFFIXES and detect_pixel_format(path) != "high_bit_depth"
    is_named_preview = PREVIEW_PATTERN.search(path.name) is not None
    is_radial = RADIAL_DEPTH_PATTERN.search(path.name) is not None
    return is_8bit_image, is_named_preview, is_radial, suffix in GENERIC_DEPTH_SUFFIXES


def can_contain_depth(path: Path) -> bool:
    """Return False if the headers of an NPY or NPZ file exclude a depth map, and True for any other file."""
    suffix = get_suffix(path.name)
    try:
        if suffix == ".npy":
            with path.open("rb") as file:
                return _has_depth_header(file)
        if suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                return any(_is_depth_member(archive, name) for name in archive.namelist())
    except Exception:  # NumPy raises arbitrary exceptions for a corrupt header, which the file's reader reports
        return True
    return True


def _is_depth_member(archive: zipfile.ZipFile, name: str) -> bool:
    """Return whether an array of an NPZ file is named as depth, or can be depth and is not named as another map."""
    if is_depth_name(get_stem(name)):
        return True
    if MASK_PATTERN.search(name) or RENDER_PASS_PATTERN.search(name):
        return False
    with archive.open(name) as file:
        return _has_depth_header(file)


def _has_depth_header(file: IO[bytes]) -> bool:
    """Return whether an array has one channel of numbers with more than 8 bits, and the shape of an image."""
    is_version_1 = npy_format.read_magic(file) == (1, 0)
    read_header = npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    sides = [side for side in shape if side != 1]
    if len(sides) == 3 and sides[2] <= 4:  # the channels may be equal
        sides.pop()
    if len(sides) != 2 or dtype.kind not in "uif" or dtype.itemsize == 1:
        return False
    return min(sides) >= _MIN_MAP_SIDE and max(sides) <= _MAX_MAP_ASPECT_RATIO * min(sides)


def select_unreadable_depth(names: Iterable[str], *, is_depth_directory: bool) -> list[str]:
    """Return those of a directory's file `names` that appear to be depth maps in an unsupported format."""
    unreadable_names = []
    for name in names:
        suffix = get_suffix(name)
        if suffix in DEPTH_SUFFIXES or METADATA_PATTERN.search(name):
            continue
        stem = get_stem(name)
        # depth.txt lists files, whereas 7_depth.txt belongs to one frame.
        may_hold_values = suffix in _DATA_SUFFIXES or (suffix in _TEXT_SUFFIXES and any(map(str.isdigit, stem)))
        if suffix in _DEPTH_ONLY_SUFFIXES or (may_hold_values and (is_depth_directory or is_depth_name(stem))):
            unreadable_names.append(name)
    return unreadable_names
