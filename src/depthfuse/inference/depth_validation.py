"""Validates what is only assumed about the depth of one source: its unit, and its alignment with the images."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from threading import RLock
from typing import Literal

from numpy.typing import NDArray

from depthfuse.config.model_config import ModelConfig
from depthfuse.config.model_store import SavedModel
from depthfuse.errors import DepthfuseError, FileError
from depthfuse.inference.backends import InferenceBackend, open_backend, resolve_precision
from depthfuse.inference.depth_estimate import DepthEstimate, estimate_depth
from depthfuse.inference.depth_unit_check import (
    UnitEvidence,
    compute_sensor_median_m,
    create_exposure_error,
    create_unverifiable_error,
    has_training_aspect_ratio,
    is_continuous,
    is_within_confirmed_range,
    matches_training_data,
    sample_depth,
)
from depthfuse.io.depth_alignment import judge_scores, score_transforms
from depthfuse.io.depth_statistics import has_depth_readings
from depthfuse.io.exposure import classify_exposure
from depthfuse.options.choices import BackendName
from depthfuse.structures import Frame

# The alignment test takes a tenth of the time of a prediction, and a camera's alignment does not change.
_FIRST_TESTED_COUNT = 3
_TEST_INTERVAL = 30


class MisalignedDepthError(FileError):
    """The depth is not in the color camera's view. It concerns the whole source."""


@dataclass
class ReferenceEstimator:
    """The default model as the source of unit evidence. It is loaded only when a frame requires it."""

    find_model: Callable[[], SavedModel]
    device: str = "cpu"
    threads: int | None = None
    backend: BackendName | None = None

    def examine(self, frame: Frame) -> UnitEvidence:
        """Return the evidence about the unit of `frame`. Raise DepthUnitError if the model cannot be loaded."""
        try:
            saved, backend = self._model
        except DepthfuseError as error:
            raise create_unverifiable_error(frame, error) from None
        return UnitEvidence.from_frame(frame, estimate_depth(backend, saved, frame.rgb, frame.camera))

    @cached_property
    def _model(self) -> tuple[SavedModel, InferenceBackend]:
        saved = self.find_model()
        precision = resolve_precision(saved, self.device, self.backend)
        return saved, open_backend(saved, self.device, self.threads, precision, self.backend)


class UnitValidator:
    """Validates the assumed unit of the frames of one source.

    A frame is accepted if it continues the previous accepted frame, matches the model's training data, or confirms the
    unit. Otherwise, `scope` says how far a confirmation by another frame extends: in a "video" to all frames, in a
    "directory" to the compatible ones, and among separate "calls" to none. A dark or overexposed image neither
    confirms nor contradicts a unit.
    """

    def __init__(
        self,
        reference: ReferenceEstimator,
        config: ModelConfig | None = None,
        read_sample_frames: Callable[[], Iterable[Frame]] = tuple,
        scope: Literal["video", "directory", "calls"] = "directory",
    ) -> None:
        """`config` is that of the model that predicts. `read_sample_frames` yields a few frames of the source."""
        self._reference = reference
        self._config = config
        self._read_sample_frames = read_sample_frames
        self._scope = scope
        # For each confirmed format: the smallest and the largest median depth of the frames that have confirmed it.
        self._confirmed_ranges_m: dict[tuple, tuple[float, float]] = {}
        self._previous_depth_by_format: dict[tuple, NDArray] = {}  # of the last accepted frame only
        self._has_examined_sample = False
        self._lock = RLock()

    def validate_frame(self, frame: Frame, get_own_estimate: Callable[[], DepthEstimate | None] = lambda: None) -> None:
        """Raise DepthUnitError unless the frame's unit is stated or accepted.

        `get_own_estimate` returns the estimate of the model that predicts. It is called only if evidence is required.
        """
        if not _has_assumed_unit(frame) or (self._scope == "video" and self._confirmed_ranges_m):
            return
        depth_m = sample_depth(frame)
        previous_depth_m = self._previous_depth_by_format.get(_get_format(frame))
        if previous_depth_m is None or not is_continuous(previous_depth_m, depth_m):
            if _is_well_exposed(frame):
                self._require_evidence(frame, get_own_estimate())
            else:
                self._require_indirect_evidence(frame)
        self._previous_depth_by_format = {_get_format(frame): depth_m}

    def _require_evidence(self, frame: Frame, own_estimate: DepthEstimate | None) -> None:
        """Raise DepthUnitError unless the training data, an estimate or another frame supports the frame's unit."""
        config = self._config
        evidence = None
        # Without a description of its domain, a model can be relied on only for its own camera.
        is_own_camera = config is not None and has_training_aspect_ratio(frame, config)
        if own_estimate is not None and (own_estimate.domain_distance is not None or is_own_camera):
            evidence = UnitEvidence.from_frame(frame, own_estimate)
        if config and matches_training_data(frame, evidence, config):
            self._record_confirmation(frame)
            return
        # The default model may know a scene that the user's model does not.
        is_user_model = bool(config and config.data.get("depth_unit"))
        if evidence is None or (is_user_model and not evidence.is_confirming):
            evidence = self._reference.examine(frame)
        if evidence.is_confirming:
            self._record_confirmation(frame)
        elif not (evidence.is_compatible and self._is_confirmed_by_directory(frame, compare_medians=False)):
            raise evidence.create_error()

    def _require_indirect_evidence(self, frame: Frame) -> None:
        """Raise DepthUnitError unless the training data or other frames support the unit, without the frame's image."""
        if self._config and matches_training_data(frame, None, self._config):
            if self._scope == "video":  # in a directory, the tolerances of the two comparisons would multiply
                self._record_confirmation(frame)
        elif not self._is_confirmed_by_directory(frame, compare_medians=True):
            raise create_exposure_error(frame)

    def _record_confirmation(self, frame: Frame) -> None:
        median_m = compute_sensor_median_m(frame)
        with self._lock:
            medians_m = (median_m, *self._confirmed_ranges_m.get(_get_format(frame), ()))
            self._confirmed_ranges_m[_get_format(frame)] = (min(medians_m), max(medians_m))

    def _is_confirmed_by_directory(self, frame: Frame, *, compare_medians: bool) -> bool:
        """Return whether other frames of the same format confirm the unit: earlier ones, or those of the sample.

        With `compare_medians`, the frame's median depth must also be near theirs.
        """

        def is_confirmed() -> bool:
            range_m = self._confirmed_ranges_m.get(_get_format(frame))
            return range_m is not None and (not compare_medians or is_within_confirmed_range(frame, range_m))

        if self._scope != "directory":
            return False
        with self._lock:
            if not (is_confirmed() or self._has_examined_sample):
                self._has_examined_sample = True
                for sample_frame in filter(_has_assumed_unit, self._read_sample_frames()):
                    if _is_well_exposed(sample_frame) and self._reference.examine(sample_frame).is_confirming:
                        self._record_confirmation(sample_frame)
        return is_confirmed()


class AlignmentValidator:
    """Tests the first frames with distinct edges of each directory and image size, and then a few of the others."""

    def __init__(self) -> None:
        self._frame_counts: Counter[tuple] = Counter()

    @property
    def has_tested_frame(self) -> bool:
        """Whether a frame has passed the test, which requires distinct edges."""
        return self._frame_counts.total() > 0

    def validate_frame(self, frame: Frame) -> None:
        """Raise MisalignedDepthError if the edges of the frame's depth clearly disagree with those of its image."""
        if not frame.is_alignment_assumed:
            return
        source = (PurePath(frame.name).parent, frame.rgb.shape)
        frame_count = self._frame_counts[source]
        if frame_count < _FIRST_TESTED_COUNT or frame_count % _TEST_INTERVAL == 0:
            scores = score_transforms(frame)
            if scores is None:
                return
            if (error := judge_scores(scores, frame)) is not None:
                raise MisalignedDepthError(error.file, error.problem, error.fix)
        self._frame_counts[source] += 1


def _has_assumed_unit(frame: Frame) -> bool:
    return frame.is_unit_assumed and has_depth_readings(frame)


def _is_well_exposed(frame: Frame) -> bool:
    return classify_exposure(frame.rgb) == "normal"


def _get_format(frame: Frame) -> tuple:
    """Return the properties that the frames of one camera share."""
    return frame.rgb.shape, frame.depth_unit
