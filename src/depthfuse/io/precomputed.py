"""Finds and reads what another tool has computed for each image: relative depth maps and region proposals."""

import os
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import FileError
from depthfuse.io.depth_files import convert_to_float32, extract_single_channel, read_raw_values
from depthfuse.io.directory_scan import parse_standard_split, scan_directories
from depthfuse.io.file_classification import exclude_previews
from depthfuse.io.file_pairing import get_frame_key, get_stem, get_suffix
from depthfuse.io.files import PathLike, read_csv_rows, require_file
from depthfuse.io.orientation import format_aspect_ratio_mismatch, has_same_aspect_ratio
from depthfuse.structures import DepthMap, Frame

DepthMapKind = Literal["depth", "inverse"]  # whether the values are proportional to depth or to its reciprocal

PROPOSAL_SUFFIXES = frozenset({".txt", ".csv", ".npy"})
MAX_DEPTH_RATIO = 100  # of the farthest to the nearest pixel, since inverse depth reaches 0 in the sky

_MAX_BOX_EXTENT = 1.05  # as a fraction of the image's size
_BOX_COLUMNS = ("x1", "y1", "x2", "y2")
_PROPOSALS_FIX = "Give one box per row, best first, as x1 y1 x2 y2 in pixels. An optional fifth number is its score."


class PrecomputedFiles:
    """A directory tree with one file per image, named like the image; or a single file for a single image."""

    def __init__(self, path: PathLike, suffixes: Collection[str]) -> None:
        self.path = Path(path)
        self._files_by_key: dict[str, list[Path]] = defaultdict(list)
        self._image_by_file: dict[Path, str] = {}
        if not self.path.is_dir():
            require_file(path)
            return
        for directory in scan_directories(self.path):
            names = [name for name in directory.file_names if get_suffix(name) in suffixes]
            for name in exclude_previews(names):
                self._files_by_key[get_frame_key(get_stem(name))].append(Path(directory.get_file_path(name)))

    def find_file(self, image_path: str) -> Path:
        """Return the image's file. Raise FileError if there is not exactly one, or if another image has matched it."""
        file = self._select_file(Path(image_path)) if self.path.is_dir() else self.path
        real_image_path = os.path.realpath(image_path)
        first_image_path = self._image_by_file.setdefault(file, real_image_path)
        if first_image_path != real_image_path:
            fix = "Give each image its own file, in directories that are named like the images' directories."
            raise FileError(file, f"matches both {first_image_path} and {image_path}.", fix)
        return file

    def _select_file(self, image_path: Path) -> Path:
        """Select the candidate that shares most directory names with the image, since splits may repeat file names."""
        candidates = self._find_candidates(image_path)
        image_parts = set(image_path.absolute().parent.parts)
        shared_counts = [len(image_parts.intersection(path.relative_to(self.path).parent.parts)) for path in candidates]
        max_count = max(shared_counts)
        file, *ties = [path for path, count in zip(candidates, shared_counts, strict=True) if count == max_count]
        if ties:
            raise FileError(file, f"and {ties[0]} are both named like {image_path}.", "Remove one of the two.")
        image_split = parse_standard_split(image_path.parent.name)
        file_split = parse_standard_split(file.parent.name)
        if image_split and file_split and image_split != file_split:
            raise FileError(file, f"is in the directory of another split than {image_path}.", "Add that image's file.")
        return file

    def _find_candidates(self, image_path: Path) -> list[Path]:
        """Return the files, other than the image, that are named like its stem (a.npy) or else its name (a.jpg.npy)."""
        real_image_path = os.path.realpath(image_path)
        for name in (image_path.stem, image_path.name):
            paths = self._files_by_key.get(get_frame_key(name), ())
            candidates = [path for path in paths if os.path.realpath(path) != real_image_path]
            if candidates:
                return candidates
        raise FileError(self.path, f"has no file named like {image_path}.", "Add one with the image's name.")


def read_precomputed_depth(source: NDArray | PathLike, kind: DepthMapKind, frame: Frame) -> DepthMap:
    """Return relative depth with a median of 1, and 0 where invalid. The map must be in the displayed orientation."""
    if isinstance(source, str | os.PathLike):
        name = str(source)
        values = read_raw_values(source)
    else:
        name = "`estimate`"
        values = np.asarray(source)
    if values.ndim == 3 and len(values) == 1:  # a batch of one
        values = values[0]
    values = convert_to_float32(extract_single_channel(values, name))
    if not has_same_aspect_ratio(values.shape, frame.rgb.shape):
        problem = format_aspect_ratio_mismatch(values.shape, frame.name, frame.rgb.shape)
        raise FileError(name, problem, "Save the map at the image's size.")
    is_valid = np.isfinite(values)
    if not (values[is_valid] > 0).any():
        raise FileError(name, "has no value above 0.", "Compute the map again.")
    if kind == "inverse":
        values = np.reciprocal(np.maximum(values, values[is_valid].max() / MAX_DEPTH_RATIO))
    is_valid &= values > 0
    return np.where(is_valid, values / np.median(values[is_valid]), np.float32(0))


def read_proposals(source: NDArray | PathLike, frame: Frame) -> NDArray[np.float32]:
    """Return (N, 4) xyxy boxes in pixels of the displayed image, best first, clipped, and without empty boxes."""
    if isinstance(source, str | os.PathLike):
        name = str(source)
        rows = read_raw_values(source) if get_suffix(name) == ".npy" else _read_proposal_table(source)
    else:
        name = "`proposals`"
        rows = np.asarray(source)
    if not rows.size:
        return np.zeros((0, 4), np.float32)
    if rows.ndim != 2 or rows.shape[1] not in (4, 5) or rows.dtype.kind not in "uif" or not np.isfinite(rows).all():
        raise FileError(name, "does not consist of rows of four or five finite numbers.", _PROPOSALS_FIX)
    if rows.shape[1] == 5:
        rows = rows[np.argsort(-rows[:, 4].astype(float), kind="stable")]
    boxes_xyxy = rows[:, :4]
    _require_pixel_xyxy(boxes_xyxy, frame, name)
    boxes_xyxy = boxes_xyxy.clip(0, frame.box_scale).astype(np.float32)
    return boxes_xyxy[(boxes_xyxy[:, 2:] > boxes_xyxy[:, :2]).all(1)]


def _require_pixel_xyxy(boxes: NDArray, frame: Frame, name: str) -> None:
    """Raise FileError if (N, 4) boxes are evidently in another format or for another image size."""
    if (boxes[:, 2:] < boxes[:, :2]).any():
        raise FileError(
            name, "has boxes with x2 < x1 or y2 < y1, as in the format x, y, width, height.", _PROPOSALS_FIX
        )
    if (boxes > _MAX_BOX_EXTENT * frame.box_scale + 1).any():
        raise FileError(name, f"has boxes that extend far outside {frame.name}.", _PROPOSALS_FIX)
    if boxes.max() <= 1:
        raise FileError(name, "has boxes in normalized coordinates.", _PROPOSALS_FIX)


def _read_proposal_table(path: PathLike) -> NDArray:
    """Return the numbers of a CSV or a whitespace-separated file. A header with x1, y1, x2 and y2 selects columns."""
    lines = []
    for line_number, cells in read_csv_rows(path):
        if not cells[0].startswith("#"):
            lines.append((line_number, cells[0].split() if len(cells) == 1 else cells))
    if not lines:
        return np.array([])

    first_row = [cell.lower() for cell in lines[0][1]]
    column_indices = list(range(len(first_row)))
    if set(_BOX_COLUMNS) <= set(first_row):
        column_indices = [first_row.index(column) for column in (*_BOX_COLUMNS, "score") if column in first_row]
        lines = lines[1:]

    rows = []
    for line_number, cells in lines:
        if len(cells) != len(first_row):
            problem = f"line {line_number} has {len(cells)} values, but the first line has {len(first_row)}."
            raise FileError(path, problem, _PROPOSALS_FIX)
        try:
            rows.append([float(cells[index]) for index in column_indices])
        except ValueError:
            problem = f"line {line_number} has a value that is not a number with a decimal point."
            raise FileError(path, problem, _PROPOSALS_FIX) from None
    return np.array(rows)
