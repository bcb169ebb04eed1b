"""The rule by which every command accepts or rejects a depth unit that nothing states.

The evidence is the ratio of the measured depth, read in that unit, to a depth estimate from RGB.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from depthfuse.config.model_config import ModelConfig
from depthfuse.errors import DepthUnitError
from depthfuse.inference.depth_estimate import DepthEstimate
from depthfuse.io.depth_units import SPECIFY_UNIT_HINT, DepthFormat, is_disparity_unit
from depthfuse.structures import Frame

SAMPLE_FRAME_COUNT = 5  # of a directory or a dataset, that are examined to confirm its unit

# The nearest common alternatives change the ratio by 1/3.9 (1/256 m), 3.3 (feet) and 4 (0.25 mm).
_MAX_CONFIRMING_FACTOR = 1.5
_MAX_COMPATIBLE_FACTOR = 1.8  # the geometric midpoint between meters and feet
_MAX_COMPATIBLE_DOMAIN_DISTANCE = 1.25  # other rooms stay below it, and streets exceed it
# For the unit of a model's training data: from its own estimate, or else from the median depth of that data.
_MAX_TRAINED_ESTIMATE_FACTOR = 2.5
_MAX_TRAINED_MEDIAN_FACTOR = 2.0
# For a dark frame: from the median depths of the frames that have confirmed the unit of its source.
_MAX_CONFIRMED_MEDIAN_FACTOR = 3.0
_MAX_ASPECT_FACTOR = 1.25  # it separates 4:3 from 16:9
# Two frames are continuous if this fraction of their pixels changes by less than this fraction of its depth.
_MIN_CONTINUOUS_FRACTION = 0.6
_MAX_CONTINUOUS_CHANGE = 0.05

_INVERTED_CORRELATION = -0.6  # below it, the values are probably disparity
_MIN_DEPTH_SPREAD = 1.2  # the 95th over the 5th percentile; the ranks of a flat wall are noise
_SAMPLES_PER_SIDE = 32
_MIN_SAMPLE_COUNT = 30
_EXAMPLE_UNITS = "0.25mm (RealSense L515), 0.1mm (D405), 1/5000m (TUM), 1/256m (KITTI), sunrgbd or ft"


@dataclass(frozen=True)
class UnitEvidence:
    """The agreement between a frame's measured depth, in its assumed unit, and an estimate."""

    frame_name: str
    unit: str
    median_m: float  # of the measured depth
    ratio: float  # the median of measured / estimated
    correlation: float  # Spearman's, or 0 if it is not meaningful
    domain_distance: float  # of the estimate

    @classmethod
    def from_frame(cls, frame: Frame, estimate: DepthEstimate) -> Self:
        """Compare the two depth maps at a regular sample of the valid pixels."""
        measured, estimated = _sample_valid_pixels(frame, estimate.depth_m)
        correlation = _compute_rank_correlation(measured, estimated) if measured.size >= _MIN_SAMPLE_COUNT else 0
        return cls(
            frame.name,
            str(frame.depth_unit),
            _compute_median(measured),
            _compute_median(measured / estimated),
            correlation,
            estimate.domain_distance or 0,
        )

    @property
    def is_confirming(self) -> bool:
        """Whether a reliable estimate agrees closely enough to exclude the other common units."""
        return self.domain_distance <= 1 and self.agrees_within(_MAX_CONFIRMING_FACTOR)

    @property
    def is_compatible(self) -> bool:
        """Whether the frame may share the unit that another frame of its source has confirmed."""
        return self.domain_distance <= _MAX_COMPATIBLE_DOMAIN_DISTANCE and self.agrees_within(_MAX_COMPATIBLE_FACTOR)

    def agrees_within(self, factor: float) -> bool:
        """Return whether the ratio is between `1 / factor` and `factor`, and the correlation is not inverted."""
        return 1 / factor < self.ratio < factor and self.correlation >= _INVERTED_CORRELATION

    def create_error(self) -> DepthUnitError:
        """Return the error that says why the unit is not confirmed, and how to state it."""
        if self.correlation < _INVERTED_CORRELATION:
            return DepthUnitError(
                self.frame_name,
                f"has depth that correlates negatively with the estimated depth (Spearman {self.correlation:.2f} < "
                f"{_INVERTED_CORRELATION}). It is probably disparity or inverse depth.",
                f"{SPECIFY_UNIT_HINT}: disparity, 1/16px or 1/256px, with a --camera that has a baseline.",
            )
        reason = f"is {self.ratio:.2g} times the depth that is estimated from the image"
        if self.domain_distance > 1 and self.agrees_within(_MAX_TRAINED_ESTIMATE_FACTOR):
            reason = "cannot be confirmed, because the image is unlike those on which the depth estimate was trained"
        elif self.domain_distance > 1:
            reason += ", although that estimate is unreliable for such a scene"
        return _create_unit_error(self.frame_name, self.unit, self.median_m, reason)


def create_unverifiable_error(frame: Frame, cause: object) -> DepthUnitError:
    """Return the error for a frame whose assumed unit cannot be tested, because the estimator failed with `cause`."""
    reason = f"cannot be confirmed without the default model's depth estimate ({cause})"
    return _create_unit_error(frame.name, str(frame.depth_unit), compute_sensor_median_m(frame), reason)


def create_exposure_error(frame: Frame) -> DepthUnitError:
    """Return the error for a frame whose assumed unit cannot be tested, because of its image's exposure."""
    reason = "cannot be confirmed, because the image is too dark or overexposed to estimate depth from"
    return _create_unit_error(frame.name, str(frame.depth_unit), compute_sensor_median_m(frame), reason)


def is_within_confirmed_range(frame: Frame, median_range_m: tuple[float, float]) -> bool:
    """Return whether the frame's median depth is near the range of those of the frames that have confirmed its unit."""
    min_m, max_m = median_range_m
    return min_m / _MAX_CONFIRMED_MEDIAN_FACTOR < compute_sensor_median_m(frame) < max_m * _MAX_CONFIRMED_MEDIAN_FACTOR


def apply_training_unit(depth_format: DepthFormat, config: ModelConfig) -> DepthFormat:
    """Return `depth_format` with the unit of the model's training data as the default for integer depth."""
    units = [unit for unit in _get_training_units(config) if unit != "m" and not is_disparity_unit(unit)]
    return replace(depth_format, integer_unit=units[0]) if len(units) == 1 else depth_format


def matches_training_data(frame: Frame, evidence: UnitEvidence | None, config: ModelConfig) -> bool:
    """Return whether the frame has the unit and the aspect ratio of the model's training data, and a similar scale.

    `evidence` is from that model's own estimate, if it has one.
    """
    if frame.depth_unit not in _get_training_units(config) or not has_training_aspect_ratio(frame, config):
        return False
    if evidence is not None:
        return evidence.agrees_within(_MAX_TRAINED_ESTIMATE_FACTOR)
    training_median_m = config.data.get("median_depth_m")
    if not training_median_m:
        return False
    ratio = compute_sensor_median_m(frame) / training_median_m
    return 1 / _MAX_TRAINED_MEDIAN_FACTOR < ratio < _MAX_TRAINED_MEDIAN_FACTOR


def has_training_aspect_ratio(frame: Frame, config: ModelConfig) -> bool:
    """Return whether the frame's aspect ratio allows it to be from the camera of the model's training data."""
    rows, columns = config.grid
    max_factor = max(_MAX_ASPECT_FACTOR, 1 + 1 / rows + 1 / columns)  # each side is rounded to whole cells
    return 1 / max_factor < frame.aspect_ratio * rows / columns < max_factor


def compute_sensor_median_m(frame: Frame) -> float:
    """Return the median of a sample of the sensor's valid depth, before any depth limit."""
    measured, _ = _sample_valid_pixels(frame, frame.rgb)
    return _compute_median(measured)


def sample_depth(frame: Frame) -> NDArray:
    """Return a copy of the sensor's depth on a coarse grid, for `is_continuous`."""
    assert frame.sensor_depth_m is not None
    stride = max(1, min(frame.sensor_depth_m.shape) // _SAMPLES_PER_SIDE)
    return frame.sensor_depth_m[::stride, ::stride].copy()


def is_continuous(previous_m: NDArray, current_m: NDArray) -> bool:
    """Return whether two results of `sample_depth` agree as closely as consecutive frames of one camera do."""
    is_valid = (previous_m > 0) & (current_m > 0)
    if np.count_nonzero(is_valid) < _MIN_SAMPLE_COUNT:
        return False
    changes = np.abs(current_m[is_valid] / previous_m[is_valid] - 1)
    return np.mean(changes < _MAX_CONTINUOUS_CHANGE) >= _MIN_CONTINUOUS_FRACTION


def _get_training_units(config: ModelConfig) -> list[str]:
    """Return the units of the model's training data. A bundled model has none, since users have other cameras."""
    record = config.data.get("depth_unit")
    return record.split(" and ") if isinstance(record, str) else []


def _create_unit_error(frame_name: str, unit: str, median_m: float, reason: str) -> DepthUnitError:
    return DepthUnitError(
        frame_name,
        f"has depth without a stated unit. Read as {unit}, its median is {median_m:.3g} m, which {reason}.",
        f"Give --depth-unit {unit} if that median is right, and otherwise the length of one stored step, such as "
        f"{_EXAMPLE_UNITS}. In dataset.yaml, the key is depth_unit.",
    )


def _sample_valid_pixels(frame: Frame, other_map: NDArray) -> tuple[NDArray, NDArray]:
    """Return the sensor's depth and `other_map` at a regular sample of the pixels where the former is valid."""
    depth_m = frame.sensor_depth_m
    assert depth_m is not None
    stride = max(1, min(depth_m.shape) // _SAMPLES_PER_SIDE)
    if np.count_nonzero(depth_m[::stride, ::stride]) < _MIN_SAMPLE_COUNT:
        stride = 1
    is_valid = depth_m[::stride, ::stride] > 0
    return depth_m[::stride, ::stride][is_valid], other_map[::stride, ::stride][is_valid]


def _compute_median(values: NDArray) -> float:
    return float(np.sort(values)[values.size // 2])


def _compute_rank_correlation(first: NDArray, second: NDArray) -> float:
    """Return Spearman's correlation of two vectors of depths, or 0 if one of them is nearly constant."""
    ranks = []
    for values in (first, second):
        sorted_values = np.sort(values)
        tail_count = len(values) // 20
        if sorted_values[-1 - tail_count] < _MIN_DEPTH_SPREAD * sorted_values[tail_count]:
            return 0
        # Twice the average rank, so that ties have equal ranks.
        ranks.append(np.searchsorted(sorted_values, values, "left") + np.searchsorted(sorted_values, values, "right"))
    return float(np.corrcoef(np.array(ranks, float))[0, 1])
