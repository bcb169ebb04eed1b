"""Opens a recording as a source of frames."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from depthfuse.errors import FileError
from depthfuse.inference.sources.base import ESTIMATE_FIX, FrameInput, FrameSource, PoseLookup
from depthfuse.io.calibration import Calibration, read_calibration
from depthfuse.io.extrinsics import Pose
from depthfuse.io.recordings.cameras import build_calibration
from depthfuse.io.recordings.frames import ImagePairs, RecordedFrame
from depthfuse.io.recordings.poses import TransformReader
from depthfuse.io.recordings.realsense import is_sdk_topic, read_sdk_depth_unit
from depthfuse.io.recordings.recording import Recording, open_recording
from depthfuse.io.recordings.topics import ImageTopic, format_names, select_topics
from depthfuse.options.groups import RecordingOptions
from depthfuse.progress import log


@contextmanager
def open_recording_source(path: Path, options: RecordingOptions, use_depth: bool) -> Iterator[FrameSource]:
    """Yield a frame for each color image of the recording at `path`. With `use_depth`, it has the nearest depth."""
    with open_recording(path) as recording:
        color, depth = select_topics(recording, options.color_topic, options.depth_topic, use_depth)
        override = None if options.camera is None else read_calibration(options.camera)
        calibration = build_calibration(recording, color, depth, override)
        _log_selection(color, depth, calibration, use_depth)
        depth_unit = None
        if depth is not None and options.depth_unit is None and is_sdk_topic(depth):
            depth_unit = read_sdk_depth_unit(recording, depth)
        is_aligned = depth is not None and depth.is_aligned_with(color) and calibration is None
        create_frame = partial(RecordedFrame, calibration=calibration, depth_unit=depth_unit, is_aligned=is_aligned)
        pairs = ImagePairs(recording, color, depth)
        yield FrameSource(
            _iterate_frames(recording, pairs, create_frame),
            frame_rate=1e9 / pairs.period_ns,
            frame_count=color.message_count,
            has_depth=depth is not None,
            count_frames=lambda: color.message_count,
            has_camera=calibration is not None,
            start_stamp_s=pairs.start_stamp_ns / 1e9,
            open_poses=partial(_open_poses, recording, color),
        )


def _log_selection(
    color: ImageTopic, depth: ImageTopic | None, calibration: Calibration | None, use_depth: bool
) -> None:
    if depth is None:
        log.info("Using the color on %s.%s", color.name, " The recording has no depth images." if use_depth else "")
    elif calibration is not None and calibration.is_aligned is False:
        log.info("Using the color on %s, and reprojecting the depth on %s.", color.name, depth.name)
    else:
        log.info("Using the color on %s and the depth on %s.", color.name, depth.name)
    if calibration is None:
        log.warning("%s has no calibrated camera_info, so positions require --camera.", color.name)


def _iterate_frames(
    recording: Recording, pairs: ImagePairs, create_frame: partial[RecordedFrame]
) -> Iterator[FrameInput]:
    """Yield the input of each frame. Damage becomes the last input, so that the frames before it are processed."""
    path = recording.path
    has_paired = False
    for index, (time_s, color, depth) in enumerate(pairs):
        has_paired = has_paired or depth is not None
        recorded = create_frame(color, depth)
        yield FrameInput(path, output_stem=f"{index:06d}", frame_index=index, time_s=time_s, recorded=recorded)
    if recording.problem is not None:
        yield FrameInput(path, error_message=f"{path} {recording.problem}. Its readable frames were processed.")
    elif pairs.tolerance_ns is not None and not has_paired:
        problem = f"has no depth image within {pairs.tolerance_ns / 1e6:.0f} ms of a color image"
        yield FrameInput(path, error_message=f"{path} {problem}. Check the timestamps of both topics. {ESTIMATE_FIX}")


def _open_poses(recording: Recording, color: ImageTopic, world_frame: str) -> PoseLookup:
    """Return the lookup of the color camera's pose in `world_frame`. Raise FileError if tf never connects them."""
    if not color.frame_id or is_sdk_topic(color):
        problem = f"has no coordinate frame for {color.name}, so tf has no poses for it."
        raise FileError(recording.path, problem, "Omit --world-frame, or give --poses instead.")
    reader = TransformReader(recording, color.name)
    if next(reader.sample_transforms(world_frame, color.frame_id), None) is None:
        fix = "It has no /tf or /tf_static. Omit --world-frame, or give --poses instead."
        if frames := reader.list_frames():
            fix = f"Give --world-frame a frame that is connected to the camera. Its frames are {format_names(frames)}."
        raise FileError(
            recording.path, f"has no transform from {color.frame_id} to {world_frame}.", recording.add_split_fix(fix)
        )
    reader = TransformReader(recording, color.name)
    optical_to_frame = reader.find_optical_transform(color.frame_id)[:3, :3]

    def get_pose(frame_input: FrameInput, _index: int, _time_s: float) -> Pose | None:
        assert frame_input.recorded is not None
        image = frame_input.recorded.color
        matrix = reader.find_transform(world_frame, color.frame_id, image.stamp_ns, image.log_time_ns)
        return None if matrix is None else Pose(matrix[:3, :3] @ optical_to_frame, matrix[:3, 3])

    return get_pose
