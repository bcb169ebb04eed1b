"""Determines what tracking requires of each frame: its sequence, its time and the camera's pose."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import DepthfuseError, FileError
from depthfuse.inference.sources.base import FrameInput, FrameSource, PoseLookup
from depthfuse.io.extrinsics import Pose
from depthfuse.io.file_pairing import extract_numbers, pair_files
from depthfuse.io.poses import Trajectory, list_pose_files, read_camera_pose, read_trajectory
from depthfuse.io.timestamps import parse_frame_times, remove_timestamp
from depthfuse.progress import log

_NOMINAL_INTERVAL_S = 1 / 15  # between frames of unknown times. It scales the motion model, and is never reported.
_CAMERA_NUMBER_PATTERN = re.compile(r"(?i)(?<![a-z])(?:cam|camera|view|sensor)[-_]?\d+")


@dataclass(frozen=True)
class Timeline:
    """The frames of a source. The fields that a stream's frames provide themselves are None."""

    period_s: float
    get_pose: PoseLookup | None = None
    has_real_times: bool = True
    index_by_path: dict[Path, int] | None = None
    times_s: NDArray | None = None
    sequences: Sequence[list[int]] = ()  # each has the indices of its frames, in order

    def locate_frame(self, frame_input: FrameInput) -> tuple[int, float]:
        """Return the index and the time in seconds of a frame."""
        if self.index_by_path is None or self.times_s is None:
            assert frame_input.frame_index is not None
            assert frame_input.time_s is not None
            return frame_input.frame_index, frame_input.time_s
        index = self.index_by_path[frame_input.path]
        return index, float(self.times_s[index])


def create_stream_timeline(
    stream: FrameSource, poses_path: Path | None, fps: float | None, world_frame: str | None = None
) -> Timeline:
    """Return the timeline of a video, a webcam or a recording. Raise DepthfuseError unless the poses match it."""
    if fps is not None:
        raise DepthfuseError(
            "--fps is for a directory. The frames of a video, a webcam or a recording have times. Omit it."
        )
    period_s = 1 / stream.frame_rate
    if world_frame is not None:
        assert stream.open_poses is not None
        return Timeline(period_s, stream.open_poses(world_frame))
    if poses_path is None:
        return Timeline(period_s)
    if stream.count_frames is None:
        raise DepthfuseError("A webcam's frames have no pose files. Omit --poses, or use depthfuse.Tracker in Python.")
    frame_count = stream.count_frames()
    if poses_path.is_dir():
        return Timeline(period_s, _pair_poses_by_index(poses_path, frame_count))
    trajectory = read_trajectory(poses_path)
    times_s = (stream.start_stamp_s or 0) + np.arange(frame_count) * period_s
    if stream.start_stamp_s is not None and not trajectory.has_frame_numbers and _overlaps(trajectory, times_s):
        return Timeline(period_s, partial(_interpolate_at_stamp, trajectory))
    if len(trajectory.times_s) == frame_count:
        return Timeline(period_s, _pair_trajectory_by_order(poses_path, trajectory))
    return Timeline(period_s, _pair_trajectory_by_time(poses_path, trajectory, times_s))


def create_image_timeline(image_paths: list[Path], poses_path: Path | None, fps: float | None) -> Timeline:
    """Return the timeline of sorted images. Raise DepthfuseError unless the poses are valid and match them."""
    stems = [path.stem for path in image_paths]
    times_s = parse_frame_times(stems)
    has_timestamps = times_s is not None
    if has_timestamps and fps is not None:
        raise DepthfuseError(f"The images' names have timestamps, such as {image_paths[0].name}. Omit --fps.")
    sequences, numbers = _split_sequences(stems, has_timestamps=has_timestamps)
    if len(sequences) > 1:
        first_names = " and ".join(image_paths[indices[0]].name for indices in sequences[:2])
        log.info("Tracking %d sequences separately. The first two start with %s.", len(sequences), first_names)
    if fps is not None:
        times_s = numbers / fps
        log.info("With --fps %g, the numbered images are %.3g s apart.", fps, _compute_period(times_s, sequences))

    get_pose = None
    if poses_path is not None and poses_path.is_dir():
        get_pose = _pair_poses_by_name(poses_path, image_paths)
    elif poses_path is not None:
        trajectory = read_trajectory(poses_path)
        if len(sequences) > 1:
            problem = f"is one trajectory, but the images form {len(sequences)} sequences."
            raise FileError(poses_path, problem, "Put each sequence in a directory of its own.")
        if len(trajectory.times_s) == len(stems) and not has_timestamps:
            get_pose = _pair_trajectory_by_order(poses_path, trajectory)
            if times_s is None and not trajectory.has_frame_numbers:
                times_s = trajectory.times_s
        elif times_s is None:
            problem = f"has {len(trajectory.times_s)} poses for {len(stems)} images, whose names have no timestamps."
            raise FileError(poses_path, problem, "Give one pose for each image, or the frame rate with --fps.")
        else:
            get_pose = _pair_trajectory_by_time(poses_path, trajectory, times_s)

    has_real_times = times_s is not None
    if times_s is None:
        times_s = numbers / _compute_period(numbers, sequences) * _NOMINAL_INTERVAL_S
        log.info("The images' times are unknown, so no velocities are reported. --fps gives the frame rate.")
    index_by_path = {path: index for index, path in enumerate(image_paths)}
    return Timeline(_compute_period(times_s, sequences), get_pose, has_real_times, index_by_path, times_s, sequences)


def _split_sequences(stems: list[str], *, has_timestamps: bool) -> tuple[list[list[int]], NDArray]:
    """Return the indices of each sequence, whose stems differ only in a timestamp or a counter, and the counters."""
    indices_by_text = defaultdict(list)
    names = [remove_timestamp(stem) for stem in stems] if has_timestamps else stems.copy()
    for index, name in enumerate(names):
        cameras = tuple(_CAMERA_NUMBER_PATTERN.findall(name))
        names[index] = _CAMERA_NUMBER_PATTERN.sub("", name)
        indices_by_text[cameras, re.sub(r"\d+", "0", names[index])].append(index)

    counters = np.zeros(len(stems))
    sequences: dict[Hashable, list[int]] = defaultdict(list)
    for text, indices in indices_by_text.items():
        rows = [extract_numbers(names[index]) for index in indices]
        value_counts = [len(set(column)) for column in zip(*rows, strict=False)]
        # A counter is a number that never repeats. Without one and without timestamps, it is the last that varies.
        counter_columns = [column for column, count in enumerate(value_counts) if count == len(rows)]
        if not has_timestamps and not counter_columns:
            counter_columns = [column for column, count in enumerate(value_counts) if count > 1][-1:]
        for index, row in zip(indices, rows, strict=True):
            counters[index] = row[counter_columns[0]] if counter_columns else 0
            sequences[text, *(value for column, value in enumerate(row) if column not in counter_columns)].append(index)
    if len(sequences) == len(stems):  # the names have no counter
        return [list(range(len(stems)))], np.arange(len(stems), dtype=float)
    return list(sequences.values()), counters


def _compute_period(values: NDArray, sequences: list[list[int]]) -> float:
    """Return the median positive difference of consecutive `values` within the sequences, or 1 if there is none."""
    differences = np.concatenate([np.diff(values[indices]) for indices in sequences])
    differences = differences[differences > 0]
    return float(np.median(differences)) if differences.size else 1.0


def _pair_poses_by_name(directory: Path, image_paths: list[Path]) -> PoseLookup:
    paths, stems = list_pose_files(directory)
    pairing = pair_files([path.stem for path in image_paths], stems, by_time=True)
    for image_indices, pose_indices in pairing.conflicts:
        conflicting_paths = [image_paths[index] for index in image_indices] + [paths[index] for index in pose_indices]
        raise DepthfuseError(f"{' and '.join(map(str, conflicting_paths))} cannot be paired one to one. Rename them.")
    if not pairing.matches:
        fix = f"Name each like its image, as {image_paths[0].stem}.txt, or give --poses a TUM trajectory file."
        raise FileError(directory, "has no pose files that are named like the images.", fix)
    return _read_pose_files(directory, {index: paths[pose_index] for index, pose_index in pairing.matches.items()})


def _pair_poses_by_index(directory: Path, frame_count: int) -> PoseLookup:
    paths, stems = list_pose_files(directory)
    numbered_paths = [
        (numbers[-1], path) for path, stem in zip(paths, stems, strict=True) if (numbers := extract_numbers(stem))
    ]
    path_by_number = dict(numbered_paths)
    first_number = 0 if 0 in path_by_number else 1
    is_start_known = first_number == 0 or frame_count in path_by_number
    if (
        not is_start_known
        or len(path_by_number) < len(numbered_paths)
        or max(path_by_number) >= frame_count + first_number
    ):
        problem = f"has file names that cannot be matched to the input's {frame_count} frames."
        fix = f"Number the pose files from 0 to {frame_count - 1}, or from 1 to {frame_count}."
        raise FileError(directory, problem, fix)
    return _read_pose_files(directory, {number - first_number: path for number, path in numbered_paths})


def _read_pose_files(directory: Path, path_by_index: dict[int, Path]) -> PoseLookup:
    pose_by_index = {index: read_camera_pose(path) for index, path in path_by_index.items()}
    if not any(pose_by_index.values()):
        raise FileError(directory, "has only lost poses, whose values are not finite.", "Use --track without --poses.")
    return lambda _input, index, _time_s: pose_by_index.get(index)


def _pair_trajectory_by_order(path: Path, trajectory: Trajectory) -> PoseLookup:
    log.info("%s has one pose for each frame, so they are paired in order.", path)
    times_s = dict(enumerate(trajectory.times_s))
    return lambda _input, index, _time_s: trajectory.interpolate_pose(times_s[index]) if index in times_s else None


def _pair_trajectory_by_time(path: Path, trajectory: Trajectory, times_s: NDArray) -> PoseLookup:
    if trajectory.has_frame_numbers:
        problem = f"has frame numbers as its timestamps, and {len(trajectory.times_s)} poses for {len(times_s)} frames."
        raise FileError(path, problem, "Give one pose for each frame, or timestamps in seconds.")
    if not _overlaps(trajectory, times_s):
        start_s, end_s = trajectory.times_s[[0, -1]]
        problem = f"spans {start_s:.3f} s to {end_s:.3f} s, and the frames {times_s[0]:.3f} s to {times_s[-1]:.3f} s."
        raise FileError(path, problem, "Give the trajectory of these frames, on their clock.")
    return lambda _input, _index, time_s: trajectory.interpolate_pose(time_s)


def _overlaps(trajectory: Trajectory, times_s: NDArray) -> bool:
    return bool(((trajectory.times_s[0] <= times_s) & (times_s <= trajectory.times_s[-1])).any())


def _interpolate_at_stamp(trajectory: Trajectory, frame_input: FrameInput, _index: int, _time_s: float) -> Pose | None:
    assert frame_input.recorded is not None
    return trajectory.interpolate_pose(frame_input.recorded.color.stamp_ns / 1e9)
