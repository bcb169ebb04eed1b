"""Reads a moving camera's camera-to-world poses: 4x4 matrices, and trajectories in the TUM RGB-D format."""

import math
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import FileError
from depthfuse.io.calibration_fields import split_numbers, translate_parse_errors
from depthfuse.io.extrinsics import Pose, PoseLike, parse_pose, read_pose_file
from depthfuse.io.file_classification import list_visible_files
from depthfuse.io.file_pairing import get_stem
from depthfuse.io.files import read_lines
from depthfuse.io.rotations import convert_quaternion_to_matrix, interpolate_quaternions

_MATRIX_FIX = "Give a row-major 4x4 camera-to-world matrix in meters."
_TRAJECTORY_FIX = (
    "Give a TUM trajectory, whose lines are `timestamp tx ty tz qx qy qz qw`, or a directory of 4x4 files."
)
MAX_WORLD_TRANSLATION_M = 1e9  # far beyond any map's coordinates; float64 resolves a micrometer there
_MAX_TIME_S = 1e11  # a larger Unix time is in milliseconds or a smaller unit
_POSE_SUFFIXES = frozenset({".txt", ".json", ".yaml", ".yml"})
_POSE_WORD_PATTERN = re.compile(r"(?i)(?<![a-z])(?:camera_?)?poses?(?![a-z])")
_NON_FINITE_PATTERN = re.compile(r"(?i)[-+]?(?:inf|nan|1\.#(?:inf|ind|qnan))")  # the last are those of Windows
_QUATERNION_NAME_PATTERN = re.compile(r"(?i)(?<![a-z])(?:q|quat|rot|orientation)[._]?(?:rs_)?([wxyz])(?![a-z])")

# Poses are interpolated over an interval up to the larger of these.
_MAX_GAP_S = 0.25
_MAX_GAP_PERIODS = 2.5
_MAX_TIME_DIFFERENCE_S = 0.02  # between a frame and a pose that is used without interpolation


def read_camera_pose(source: PoseLike) -> Pose | None:
    """Return the pose in a matrix or a file, or None if its rotation and translation are all infinite or NaN."""
    if isinstance(source, Pose):
        return source
    with translate_parse_errors(source if isinstance(source, str | os.PathLike) else "`pose`", _MATRIX_FIX):
        content = read_pose_file(Path(source)) if isinstance(source, str | os.PathLike) else source
        return None if _is_lost_pose(content) else parse_pose(content, MAX_WORLD_TRANSLATION_M)


def list_pose_files(directory: Path) -> tuple[list[Path], list[str]]:
    """Return the files in `directory` that may be poses, and their stems without the word "pose"."""
    names = list_visible_files(directory, _POSE_SUFFIXES)
    names = [name for name in names if _POSE_WORD_PATTERN.search(name)] or names
    return [directory / name for name in names], [_POSE_WORD_PATTERN.sub("", get_stem(name)) for name in names]


@dataclass(frozen=True)
class Trajectory:
    """N camera-to-world poses at strictly increasing times."""

    times_s: NDArray  # (N,)
    translations_m: NDArray  # (N, 3)
    quaternions: NDArray  # (N, 4) x, y, z, w

    @cached_property
    def max_gap_s(self) -> float:
        """The longest interval between two poses over which they are interpolated."""
        period_s = float(np.median(np.diff(self.times_s))) if len(self.times_s) > 1 else 0
        return max(_MAX_GAP_S, _MAX_GAP_PERIODS * period_s)

    @property
    def has_frame_numbers(self) -> bool:
        """Whether `times_s` counts from 0 or 1 in steps of 1, as in ICL-NUIM, and so is probably not in seconds."""
        return len(self.times_s) > 2 and self.times_s[0] in (0, 1) and bool((np.diff(self.times_s) == 1).all())

    def interpolate_pose(self, time_s: float) -> Pose | None:
        """Return the pose at `time_s`, or None if that is outside the trajectory or in a gap."""
        index = int(np.searchsorted(self.times_s, time_s))
        indices = [max(index - 1, 0), min(index, len(self.times_s) - 1)]
        start_s, end_s = self.times_s[indices]
        if 0 < end_s - start_s <= self.max_gap_s:
            fraction = (time_s - start_s) / (end_s - start_s)
        elif abs(time_s - end_s) <= _MAX_TIME_DIFFERENCE_S:
            fraction = 1.0
        elif abs(time_s - start_s) <= _MAX_TIME_DIFFERENCE_S:
            fraction = 0.0
        else:
            return None
        start, end = self.quaternions[indices]
        rotation = convert_quaternion_to_matrix(interpolate_quaternions(start, end, fraction))
        start_m, end_m = self.translations_m[indices]
        return Pose(rotation, start_m + fraction * (end_m - start_m))


def read_trajectory(path: Path) -> Trajectory:
    """Return the poses in a TUM trajectory file. Of several lines with one timestamp, the first is used."""
    rows: list[list[float]] = []
    for line_number, line in read_lines(path):
        cells = split_numbers(line.partition("#")[0])
        with translate_parse_errors(f"{path}, line {line_number}", _TRAJECTORY_FIX):
            if not rows and _QUATERNION_NAME_PATTERN.search(line):
                _require_scalar_last(line)
            elif cells:
                row = _parse_trajectory_row(cells)
                if rows and row[0] < rows[-1][0]:
                    raise ValueError(f"its timestamp {cells[0]} precedes that of the line before")
                if not rows or row[0] > rows[-1][0]:
                    rows.append(row)
    if not rows:
        raise FileError(path, "has no poses.", _TRAJECTORY_FIX)
    values = np.array(rows)
    return Trajectory(values[:, 0], values[:, 1:4], values[:, 4:])


def _require_scalar_last(header: str) -> None:
    """Raise ValueError if the column names in `header` state another order of the quaternion than x, y, z, w."""
    order = "".join(_QUATERNION_NAME_PATTERN.findall(header)).lower()
    if order != "xyzw":
        raise ValueError(f"it names the quaternion's components in the order {order}, not xyzw")


def _parse_trajectory_row(cells: list[str]) -> list[float]:
    if len(cells) != 8:
        raise ValueError(f"it has {len(cells)} values, not 8")
    row = [float(cell) for cell in cells]
    if not abs(row[0]) < _MAX_TIME_S:
        raise ValueError(f"its timestamp {cells[0]} is not in seconds")
    if not math.hypot(*row[1:4]) <= MAX_WORLD_TRANSLATION_M:
        raise ValueError(f"its translation must be in meters, and at most {MAX_WORLD_TRANSLATION_M:g}")
    if not abs(math.hypot(*row[4:]) - 1) < 0.01:
        raise ValueError("its quaternion does not have length 1")
    return row


def _is_lost_pose(content: object) -> bool:
    """Return whether `content` is a matrix whose first 12 numbers are not finite, as ScanNet marks a lost pose."""
    if isinstance(content, np.ndarray):
        return content.size in (12, 16) and not np.isfinite(content.ravel()[:12]).any()
    if not isinstance(content, list) or len(content) not in (12, 16):
        return False
    return all(isinstance(cell, str) and _NON_FINITE_PATTERN.match(cell) for cell in content[:12])
