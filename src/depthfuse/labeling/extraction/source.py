"""Reads the frames of the source of `extract` in several passes, and collects the errors of unreadable frames."""

import math
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from depthfuse.concurrency import get_cpu_count, map_ordered
from depthfuse.errors import DepthfuseError, FileError
from depthfuse.inference.depth_selection import MEASURED_DEPTH_SOURCES
from depthfuse.inference.sources.base import ESTIMATE_FIX, FrameInput, FrameSource
from depthfuse.inference.sources.frame_reader import FrameReader
from depthfuse.inference.sources.opening import open_source
from depthfuse.inference.sources.video import is_webcam
from depthfuse.io.calibration import read_calibration
from depthfuse.io.dataset_depth import DatasetFileError, find_dataset_calibration
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.frames import FrameReadOptions
from depthfuse.io.timestamps import parse_frame_times
from depthfuse.options.commands import ExtractOptions
from depthfuse.progress import log, show_progress, suppress_logging
from depthfuse.structures import Frame

_MAX_WORKER_COUNT = 8  # each worker holds two frames


class SourceFrame(NamedTuple):
    """A frame, with its index in the source and the input that it was read from."""

    frame_index: int
    frame_input: FrameInput
    frame: Frame


class ExtractionSource:
    """A recording, a video or a directory of images, which can be read repeatedly."""

    def __init__(self, options: ExtractOptions, depth_format: DepthFormat) -> None:
        self.path = Path(options.source)
        if is_webcam(self.path):
            raise DepthfuseError(f"{self.path} is a webcam, which has no end. Record a video, and give its file.")
        self._options = options
        self._error_by_index: dict[int, dict[str, str]] = {}
        with self._open() as source:
            self._listed_inputs = list(source.frames) if source.image_paths else None
        if options.depth_source == "measured" and not source.has_depth:
            raise DepthfuseError(f"{self.path} has no depth, which --depth-source measured requires. Give --depth.")
        self.frame_count = source.frame_count  # approximate or None for a stream
        self.is_stream = self._listed_inputs is None
        self._times_s = None if self.is_stream else parse_frame_times([path.stem for path in source.image_paths])

        calibration = None
        if options.camera is not None:
            calibration = read_calibration(options.camera)
        elif source.image_paths and (calibration := find_dataset_calibration(source.image_paths[0].parent)):
            log.info("Using the camera in %s.", calibration.name)
        self._reader = FrameReader(self.path, FrameReadOptions(calibration, depth_format))

    @property
    def errors(self) -> list[dict[str, str]]:
        """The `image` and the `error` of each skipped frame, in frame order."""
        return [self._error_by_index[index] for index in sorted(self._error_by_index)]

    def get_times(self, item: SourceFrame) -> dict[str, float | None]:
        """Return a frame's `time_s` in its stream or from its file name, and for a recording its `stamp_ns`."""
        if self._times_s is not None:
            return {"time_s": float(self._times_s[item.frame_index])}
        if item.frame_input.recorded is not None:
            return {"time_s": item.frame_input.time_s, "stamp_ns": item.frame_input.recorded.color.stamp_ns}
        return {"time_s": item.frame_input.time_s}

    def record_error(self, frame_index: int, frame_input: FrameInput, error: DepthfuseError) -> None:
        """Report a frame as skipped, once for all passes."""
        if frame_index not in self._error_by_index:
            log.warning("Skipped: %s", error)
            self._error_by_index[frame_index] = {"image": str(frame_input.path), "error": str(error)}

    def read_frames(
        self,
        title: str,
        is_selected: Callable[[int], bool],
        stop_index: float = math.inf,
        on_error: Callable[[int, FrameInput, DepthfuseError], None] | None = None,
    ) -> Generator[SourceFrame]:
        """Yield the readable frames before `stop_index` whose index `is_selected`, in order.

        `title` names the progress bar. `on_error` takes the other selected frames, and defaults to `record_error`.
        """
        worker_count = min(self._options.threads or get_cpu_count(), _MAX_WORKER_COUNT)
        inputs = self._select_inputs(title, is_selected, stop_index)
        outcomes = map_ordered(self._try_read_frame, inputs, worker_count, 2 * worker_count)
        with closing(inputs), closing(outcomes):
            for frame_index, frame_input, outcome in outcomes:
                if isinstance(outcome, Frame):
                    yield SourceFrame(frame_index, frame_input, outcome)
                else:
                    (on_error or self.record_error)(frame_index, frame_input, outcome)

    def _open(self) -> AbstractContextManager[FrameSource]:
        depth_path = None if self._options.depth is None else Path(self._options.depth)
        use_depth = self._options.depth_source in MEASURED_DEPTH_SOURCES
        return open_source(self.path, self._options, depth_path=depth_path, use_depth=use_depth)

    def _iterate_inputs(self) -> Generator[FrameInput]:
        """Yield all inputs. A directory is listed only once."""
        if self._listed_inputs is not None:
            yield from self._listed_inputs
            return
        with ExitStack() as stack:
            with suppress_logging():  # the constructor has logged the same messages
                source = stack.enter_context(self._open())
            yield from source.frames

    def _select_inputs(
        self, title: str, is_selected: Callable[[int], bool], stop_index: float
    ) -> Generator[tuple[int, FrameInput]]:
        """Yield the selected inputs, and each one with an error, such as the end of a truncated stream."""
        total = min(self.frame_count or math.inf, stop_index)
        with show_progress(title) as update_progress, closing(self._iterate_inputs()) as inputs:
            for index, frame_input in enumerate(inputs):
                if is_selected(index) or frame_input.error_message:
                    yield index, frame_input
                if index + 1 >= stop_index:
                    return
                update_progress(min((index + 1) / total, 1), f"frame {index + 1}")

    def _try_read_frame(self, indexed_input: tuple[int, FrameInput]) -> tuple[int, FrameInput, Frame | DepthfuseError]:
        """Return an input with its frame, or with the error that concerns only that frame."""
        index, frame_input = indexed_input
        try:
            frame = self._reader.read_frame(frame_input)
        except DatasetFileError:
            raise
        except DepthfuseError as error:
            return index, frame_input, error
        if frame.depth_origin != "measured":
            problem = f"has {frame.depth_origin} depth, but a dataset's depth must be measured."
            return index, frame_input, FileError(frame.name, problem, ESTIMATE_FIX)
        return index, frame_input, frame
