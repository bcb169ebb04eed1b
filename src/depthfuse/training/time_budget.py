"""How `--minutes` is divided between caching, training and the final validation.

Each duration is a continuous function of the machine's speed, so a slightly slower machine gives a similar model.
"""

import math
import time
from collections import deque
from dataclasses import dataclass
from typing import Self

MIN_VALIDATION_FRAMES = 20
REPORT_TIME_S = 3.0  # to reduce the metrics and write the report

_INTERPRETER_OVERHEAD_S = 3.0  # start-up and exit, which no clock in the process measures
_CACHING_FRACTION = 0.4  # of a stage's time
_STALL_FACTOR = 2.0  # the part of an interval that exceeds this multiple of the longest recent one is a stall
# Fractions of the time that remains when training starts.
_MAX_VALIDATION_FRACTION = 0.2
_SCORING_FRACTION = 0.04
_UNKNOWN_COST_FRACTION = 0.1  # for a recipe that cannot estimate its validation cost
_MAX_RESERVED_FRAMES = 100
_RESERVE_MARGIN = 1.2
# Measured multiples of `_measure_time_unit`.
_EXPORT_TIME_UNITS = 5.3
_FRAME_TIME_UNITS = 0.054
_QUANTIZATION_FRACTION = 0.05  # of the export time


@dataclass(frozen=True)
class TimeBudget:
    """A run's time limit. Times are on the `time.monotonic` clock."""

    start_time: float
    minutes: float | None

    @property
    def deadline(self) -> float:
        """The time by which all work must be done, or infinity without a limit."""
        if self.minutes is None:
            return math.inf
        return self.start_time + 60 * self.minutes - _INTERPRETER_OVERHEAD_S

    @property
    def elapsed_s(self) -> float:
        """The seconds since the run started."""
        return time.monotonic() - self.start_time


class CachingTimer:
    """Ends caching when it has used `_CACHING_FRACTION` of the time until `deadline`.

    A stall does not count as caching time, so it shortens caching and training by the same factor.
    """

    def __init__(self, deadline: float, window_size: int) -> None:
        """`window_size` is a number of batches that exceeds those which concurrent workers can finish at once."""
        self._deadline = deadline
        self._last_time = time.monotonic()
        self._recent_intervals_s: deque[float] = deque(maxlen=window_size)
        self._caching_s = 0.0

    def record_batch(self) -> float:
        """Count the time since the previous batch, and return the used fraction of the caching time."""
        now = time.monotonic()
        interval_s = now - self._last_time
        self._caching_s += min(interval_s, _STALL_FACTOR * max(self._recent_intervals_s, default=0.0))
        self._recent_intervals_s.append(interval_s)
        self._last_time = now
        if now >= self._deadline:
            return 1.0
        return self._caching_s / (_CACHING_FRACTION * (self._caching_s + self._deadline - now))


@dataclass(frozen=True)
class ValidationCost:
    """The expected durations of the final validation's steps."""

    export_s: float  # to build the ONNX graphs
    frame_s: float  # to score one frame in all precisions
    frame_count: int
    is_frame_cost_known: bool

    @classmethod
    def measure(cls, frame_count: int, frame_cost: float | None, export_cost: float = 1) -> Self:
        """Return the cost at the machine's current speed. `frame_cost` and `export_cost` are the recipe's."""
        unit_s = _measure_time_unit()
        frame_s = _FRAME_TIME_UNITS * unit_s * (frame_cost or 1)
        export_s = _EXPORT_TIME_UNITS * unit_s * export_cost
        return cls(export_s, frame_s, frame_count, is_frame_cost_known=frame_cost is not None)

    @property
    def min_scoring_s(self) -> float:
        """The time to score the fewest frames that are reported."""
        return self.frame_s * min(self.frame_count, MIN_VALIDATION_FRAMES)

    def allows_export(self, remaining_s: float) -> bool:
        """Return whether `remaining_s` suffices to build the graphs and to score them."""
        return remaining_s >= self.export_s + self.min_scoring_s + REPORT_TIME_S

    def allows_quantization(self, remaining_s: float) -> bool:
        """Return whether `remaining_s` suffices to derive the int8 graph from the fp32 graph and to score both."""
        return remaining_s >= _QUANTIZATION_FRACTION * self.export_s + self.min_scoring_s + REPORT_TIME_S

    def compute_reserve_s(self, remaining_s: float) -> float:
        """Return how much of `remaining_s` training leaves for the validation."""
        max_scoring_s = self.frame_s * min(self.frame_count, _MAX_RESERVED_FRAMES)
        scoring_s = min(max(_SCORING_FRACTION * remaining_s, self.min_scoring_s), max_scoring_s)
        required_s = _RESERVE_MARGIN * (self.export_s + scoring_s) + REPORT_TIME_S
        if not self.is_frame_cost_known:
            required_s = max(required_s, _UNKNOWN_COST_FRACTION * remaining_s)
        return min(required_s, _MAX_VALIDATION_FRACTION * max(remaining_s, 0))


def _measure_time_unit() -> float:
    """Return the seconds that this machine takes for a fixed pure-Python workload, which an ONNX export resembles."""
    durations_s = []
    for _ in range(7):
        start_time = time.perf_counter()
        sorted({str(number): number for number in range(100_000)})
        durations_s.append(time.perf_counter() - start_time)
    return 200 * min(durations_s)  # the minimum excludes stalls and page faults
