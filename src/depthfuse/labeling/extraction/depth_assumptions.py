"""Validates the assumed unit and alignment of a source's depth, before a dataset states them."""

import math
from functools import partial

from depthfuse.config.model_config import ModelConfig
from depthfuse.config.model_store import find_model
from depthfuse.errors import DepthfuseError, DepthUnitError
from depthfuse.inference.depth_unit_check import SAMPLE_FRAME_COUNT
from depthfuse.inference.depth_validation import AlignmentValidator, ReferenceEstimator, UnitValidator
from depthfuse.io.depth_statistics import has_depth_readings
from depthfuse.labeling.extraction.source import ExtractionSource
from depthfuse.options.choices import DEFAULT_MODEL
from depthfuse.options.commands import ExtractOptions
from depthfuse.structures import Frame

_MAX_STREAM_STRIDE = 30  # between the sample frames of a stream, all of whose earlier frames must be decoded


class DepthAssumptions:
    """Applies the rules of `predict` to the frames of `source`. `config` is that of --model.

    The constructor examines a few frames, so that a source that fails as a whole is refused before it is read.
    """

    def __init__(self, source: ExtractionSource, options: ExtractOptions, config: ModelConfig | None) -> None:
        frames = [frame for frame in _read_sample_frames(source) if has_depth_readings(frame)]
        reference = ReferenceEstimator(
            partial(find_model, DEFAULT_MODEL), options.device, options.threads, options.backend
        )
        self.unit_validator = UnitValidator(
            reference, config, frames.copy, "video" if source.is_stream else "directory"
        )
        self._alignment_validator = AlignmentValidator()
        self._is_alignment_assumed = False
        for frame in frames:
            self._alignment_validator.validate_frame(frame)
        self._require_accepted_unit(frames)

    @property
    def is_aligned(self) -> bool:
        """Whether the alignment of the validated frames is stated, or has passed a test of their edges."""
        return not self._is_alignment_assumed or self._alignment_validator.has_tested_frame

    def validate_frame(self, frame: Frame) -> None:
        """Raise MisalignedDepthError or DepthUnitError unless the frame's depth is accepted."""
        self._alignment_validator.validate_frame(frame)
        self.unit_validator.validate_frame(frame)
        self._is_alignment_assumed |= frame.is_alignment_assumed

    def _require_accepted_unit(self, frames: list[Frame]) -> None:
        """Raise the error of the first of `frames` if the unit of each one is rejected."""
        errors = []
        for frame in frames:
            try:
                self.unit_validator.validate_frame(frame)
                return
            except DepthUnitError as error:
                errors.append(error)
        if errors:
            raise errors[0]


def _read_sample_frames(source: ExtractionSource) -> list[Frame]:
    """Return a few frames of `source`. Raise the first error if none is readable."""
    stride = math.ceil((source.frame_count or 1) / SAMPLE_FRAME_COUNT)
    stop_index = math.inf
    if source.is_stream:
        stride = min(stride, _MAX_STREAM_STRIDE)
        stop_index = stride * (SAMPLE_FRAME_COUNT - 1) + 1
    errors: list[DepthfuseError] = []
    items = source.read_frames(
        "Validating", lambda index: index % stride == 0, stop_index, lambda _index, _input, error: errors.append(error)
    )
    frames = [item.frame for item in items]
    if errors and not frames:
        raise errors[0]
    return frames
