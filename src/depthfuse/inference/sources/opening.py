"""Opens any input as a source of frames."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from depthfuse.errors import DepthfuseError
from depthfuse.inference.sources.base import FrameSource
from depthfuse.inference.sources.images import find_image_inputs
from depthfuse.inference.sources.video import is_stream, open_stream
from depthfuse.io.recordings.paths import is_recording
from depthfuse.options.groups import RecordingOptions

_IMAGE_FRAME_RATE = 10.0  # of the overlay video of a directory of images


@contextmanager
def open_source(
    path: Path,
    recording_options: RecordingOptions,
    *,
    depth_path: Path | None = None,
    auxiliary_path: Path | None = None,
    use_depth: bool = True,
    is_recorded: bool | None = None,
) -> Iterator[FrameSource]:
    """Yield the frames of an image, a directory of images, a video, a webcam or a recording.

    `FrameReader` reads them. For a recording, the camera is that in `recording_options`, or else the recorded one.
    `is_recorded` is the result of `is_recording`, which lists a directory, if the caller has it.
    """
    if is_recorded is None:
        is_recorded = is_recording(path)
    if is_recorded:
        from depthfuse.inference.sources.recording import open_recording_source

        if depth_path is not None:
            raise DepthfuseError(f"{path} is a recording, whose depth is a topic. Give --depth-topic, not --depth.")
        with open_recording_source(path, recording_options, use_depth) as recording:
            yield recording
        return
    if recording_options.color_topic is not None or recording_options.depth_topic is not None:
        raise DepthfuseError(f"{path} is not a recording, so it has no topics. Omit --color-topic and --depth-topic.")
    if is_stream(path):
        with open_stream(path, depth_path, use_depth) as stream:
            yield stream
        return
    inputs = find_image_inputs(path, depth_path, auxiliary_path, use_depth)
    has_depth = any(frame_input.depth is not None for frame_input in inputs)
    image_paths = [frame_input.path for frame_input in inputs]
    yield FrameSource(iter(inputs), _IMAGE_FRAME_RATE, len(inputs), has_depth, image_paths=image_paths)
