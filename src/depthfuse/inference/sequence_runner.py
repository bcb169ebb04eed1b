"""The frame loop of `predict_files`: several frames are in progress at a time, and results are reported in order."""

import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from depthfuse.concurrency import map_ordered
from depthfuse.errors import DepthfuseError, DepthUnitError, FileError
from depthfuse.inference.depth_selection import MEASURED_DEPTH_SOURCES
from depthfuse.inference.depth_unit_check import SAMPLE_FRAME_COUNT, apply_training_unit
from depthfuse.inference.depth_validation import MisalignedDepthError, UnitValidator
from depthfuse.inference.postprocessing import Postprocessor
from depthfuse.inference.prediction import Prediction
from depthfuse.inference.predictor import Model
from depthfuse.inference.sources.base import FrameInput, FrameSource, add_estimate_fix
from depthfuse.inference.sources.frame_reader import FrameReader
from depthfuse.inference.tracking.source_tracker import SourceTracker
from depthfuse.inference.writers.frame_writer import FrameOutput, FrameWriter
from depthfuse.inference.writers.sequence_writer import SequenceWriter
from depthfuse.inference.writers.viewer_frame import TrackingContext
from depthfuse.io.dataset_depth import DatasetFileError
from depthfuse.io.depth_statistics import MAX_SAMPLE_COUNT, compute_median_depth, has_depth_readings
from depthfuse.io.depth_units import format_unit_report
from depthfuse.io.frames import FrameReadOptions
from depthfuse.options.commands import PredictFilesOptions
from depthfuse.progress import log, show_progress
from depthfuse.structures import Frame

# After this many frames contradict the assumed depth unit, the unit is considered wrong and the run stops.
_MAX_UNIT_ERRORS = 3
_MAX_INITIAL_RECORDING_ERRORS = 60
# For each flag of a frame's result: the messages at the start and at the end of a dropout.
_DROPOUT_MESSAGES = {
    "sensor_dropout": ("no depth from the sensor", "depth from the sensor has resumed"),
    "color_dropout": ("no usable color, because the image is black or white", "usable color has resumed"),
}

type _Outcome[T] = tuple[FrameInput, T | DepthfuseError]


@dataclass(kw_only=True)
class SequenceRunner:
    """Reads, predicts and writes the frames of `source`, and counts the outcomes."""

    options: PredictFilesOptions
    source_path: Path
    source: FrameSource
    read_options: FrameReadOptions
    model: Model
    postprocessor: Postprocessor
    frame_writer: FrameWriter
    sequence_writer: SequenceWriter
    tracker: SourceTracker | None = None

    errors: list[dict[str, str]] = field(default_factory=list, init=False)
    completed_count: int = field(default=0, init=False)
    dropout_counts: Counter[str] = field(default_factory=Counter, init=False)  # by the flag's name
    _unit_error_count: int = field(default=0, init=False)
    _is_unit_confirmed: bool = field(default=False, init=False)
    _previous_result: dict[str, Any] = field(default_factory=dict, init=False)
    _unit_validator: UnitValidator = field(init=False)
    _frame_reader: FrameReader = field(init=False)

    def __post_init__(self) -> None:
        depth_format = apply_training_unit(self.read_options.depth_format, self.model.config)
        allow_gray16 = self.options.depth_source not in MEASURED_DEPTH_SOURCES
        read_options = replace(self.read_options, depth_format=depth_format, allow_gray16=allow_gray16)
        self._frame_reader = FrameReader(self.source_path, read_options)
        sample_inputs = []
        if self.source.image_paths:
            inputs = list(self.source.frames)
            self.source = replace(self.source, frames=iter(inputs))
            sample_inputs = inputs[:: math.ceil(len(inputs) / SAMPLE_FRAME_COUNT) or 1]
        read_sample_frames = partial(self._read_valid_frames, sample_inputs)
        self._unit_validator = self.model.create_unit_validator(read_sample_frames, is_video=not sample_inputs)

    def process_frames(self, worker_count: int, on_result: Callable[[dict[str, Any]], object]) -> None:
        """Process all frames on `worker_count` threads, and call `on_result` with each result in frame order."""
        outcomes = self._iterate_outcomes(worker_count)
        total = self.source.frame_count
        with show_progress("Predicting") as update_progress, closing(outcomes):
            try:
                for count, (frame_input, outcome) in enumerate(outcomes, 1):
                    if isinstance(outcome, DepthfuseError):
                        self._handle_error(frame_input, outcome)
                    else:
                        self._record_output(outcome)
                        on_result(outcome.result)
                    update_progress(min(count / total, 1) if total else 0, f"{count} of {total or '?'}")
            except KeyboardInterrupt:
                # Ctrl+C is the normal way to stop a webcam.
                if not self.source.is_live:
                    raise

    @property
    def _is_initialized(self) -> bool:
        """Whether a frame has confirmed the depth unit and set the video's depth range, which later frames share."""
        return self.completed_count > 0 and (self._is_unit_confirmed or not self.source.has_depth)

    def _iterate_outcomes(self, worker_count: int) -> Generator[_Outcome[FrameOutput]]:
        """Yield each frame's output or error, in order."""
        # Frames that wait in the buffer would add to a webcam's latency.
        buffer_size = worker_count if self.source.is_live else 2 * worker_count
        map_frames = partial(map_ordered, buffer_size=buffer_size, serial_until=lambda _: self._is_initialized)
        if self.tracker is None:
            yield from map_frames(self._process_frame, self.source.frames, worker_count)
            return
        # Tracking is sequential, so it runs on this thread, between concurrent prediction and concurrent writing.
        with closing(map_frames(self._try_predict_frame, self.source.frames, worker_count)) as predictions:
            tracked_predictions = map(partial(_apply_step, self.tracker.track_frame), predictions)
            writer_count = 1 if self.source.is_live else worker_count
            yield from map_frames(partial(_apply_step, self._write_tracked_frame), tracked_predictions, writer_count)

    def _process_frame(self, frame_input: FrameInput) -> _Outcome[FrameOutput]:
        """Predict one frame and write its own files."""
        return _apply_step(self._write_frame, self._try_predict_frame(frame_input))

    def _try_predict_frame(self, frame_input: FrameInput) -> _Outcome[Prediction]:
        """Return `frame_input` with its prediction, or with the error that it raised. It runs on a worker thread."""
        try:
            return frame_input, self._predict_frame(frame_input)
        except DepthfuseError as error:
            if self.options.depth is None and isinstance(error, FileError) and _is_depth_error(error, frame_input):
                return frame_input, add_estimate_fix(error)
            return frame_input, error

    def _predict_frame(self, frame_input: FrameInput) -> Prediction:
        """Read and predict one frame."""
        frame = self._frame_reader.read_frame(frame_input)
        prediction = self.model.predict_frame(
            frame, self.postprocessor, self.options.size, self.options.depth_source, self._unit_validator
        )
        if self.source.has_depth and not has_depth_readings(frame):
            prediction = replace(prediction, sensor_dropout=True)
        elif not self._is_unit_confirmed and frame.depth_m is not None and frame.depth_unit is not None:
            median_m = compute_median_depth(frame.depth_m, MAX_SAMPLE_COUNT)
            log.info(format_unit_report([frame.depth_unit], not frame.is_unit_assumed, median_m))
            self._is_unit_confirmed = True
        return prediction

    def _write_tracked_frame(self, frame_input: FrameInput, tracked: tuple[Prediction, TrackingContext]) -> FrameOutput:
        return self._write_frame(frame_input, *tracked)

    def _write_frame(
        self, frame_input: FrameInput, prediction: Prediction, tracking: TrackingContext | None = None
    ) -> FrameOutput:
        """Write the frame's own files."""
        stream_fields = None
        if frame_input.frame_index is not None:
            stream_fields = {
                "image": str(frame_input.path),
                "frame": frame_input.frame_index,
                "time_s": frame_input.time_s,
            }
            if frame_input.recorded is not None:
                stream_fields["stamp_ns"] = frame_input.recorded.color.stamp_ns
        return self.frame_writer.write_frame(frame_input.output_stem, prediction, stream_fields, tracking)

    def _read_valid_frames(self, inputs: list[FrameInput]) -> Iterator[Frame]:
        """Yield the frames of those `inputs` that can be read."""
        for frame_input in inputs:
            with suppress(DepthfuseError):  # it is reported when the frame is processed
                yield self._frame_reader.read_frame(frame_input)

    def _handle_error(self, frame_input: FrameInput, error: DepthfuseError) -> None:
        """Record a skipped frame, or raise `error` if it concerns the entire input."""
        if isinstance(error, MisalignedDepthError | DatasetFileError):
            raise error
        if isinstance(error, DepthUnitError):
            self._unit_error_count += 1
        if not self._is_unit_confirmed and self._unit_error_count == _MAX_UNIT_ERRORS:
            raise error
        # A recording's first frames may be invalid while its sensors start.
        max_initial_errors = 0 if frame_input.recorded is None else _MAX_INITIAL_RECORDING_ERRORS
        is_image_directory = bool(self.source.image_paths) and self.source_path.is_dir()
        if self.completed_count == 0 and not is_image_directory and len(self.errors) >= max_initial_errors:
            raise error
        log.warning("Skipped: %s", error)
        self.errors.append({"image": str(frame_input.path), "error": str(error)})

    def _record_output(self, output: FrameOutput) -> None:
        """Append a frame to the per-run files, and log the start and the end of each dropout."""
        self.sequence_writer.write_frame(output)
        self.completed_count += 1
        for flag, (start_message, end_message) in _DROPOUT_MESSAGES.items():
            is_dropout = output.result[flag]
            if is_dropout:
                self.dropout_counts[flag] += 1
            if is_dropout != self._previous_result.get(flag, False):
                log.warning("%s: %s.", output.frame_name, start_message if is_dropout else end_message)
        self._previous_result = output.result.copy()  # the callback may modify its argument


def _apply_step[T, R](step: Callable[[FrameInput, T], R], outcome: _Outcome[T]) -> _Outcome[R]:
    """Return the outcome of `step` for a frame that has no error yet."""
    frame_input, value = outcome
    if isinstance(value, DepthfuseError):
        return frame_input, value
    try:
        return frame_input, step(frame_input, value)
    except DepthfuseError as error:
        return frame_input, error


def _is_depth_error(error: FileError, frame_input: FrameInput) -> bool:
    """Return whether `error` is caused by the frame's depth, and not by its image or its camera."""
    if isinstance(error, DepthUnitError | MisalignedDepthError | DatasetFileError):
        return True
    depth_name = str(frame_input.depth) if isinstance(frame_input.depth, Path) else "`depth`"
    return error.file == depth_name
