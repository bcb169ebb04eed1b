"""Selects PyTorch's thread count from measured step times."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import torch

_MIN_SAMPLE_COUNT = 3  # steps with the selected count between two probes
_MAX_SAMPLE_COUNT = 9
_PROBE_STEP_COUNT = 2  # the first step with a new count also creates its kernels
_MAX_PROBE_OVERHEAD = 0.02  # the fraction of the time that probes of a slower count may cost
_MIN_SPEEDUP = 1.05


class ThreadTuner:
    """Periodically probes half or twice the selected thread count, and selects it if it is faster.

    The threads of one operator wait for each other, so if another process uses one of the cores, a step can be several
    times slower on all cores than on fewer.
    """

    def __init__(self, max_thread_count: int) -> None:
        self._candidates = [max_thread_count >> shift for shift in range(max_thread_count.bit_length())]
        self._selected_index = 0
        self._probe_index: int | None = None
        self._probe_direction = 1
        self._durations_s: deque[float] = deque(maxlen=_MAX_SAMPLE_COUNT)
        self._probe_durations_s: list[float] = []
        self._time_to_probe_s = 0.0

    @property
    def thread_count(self) -> int:
        """The thread count for the next step."""
        return self._candidates[self._selected_index if self._probe_index is None else self._probe_index]

    @contextmanager
    def time_step(self) -> Iterator[None]:
        """Set PyTorch's thread count, which remains set after the block, and record the block's duration."""
        if torch.get_num_threads() != self.thread_count:  # setting it clears the cache of kernels
            torch.set_num_threads(self.thread_count)
        start_time = time.monotonic()
        yield
        self._record_step(time.monotonic() - start_time)

    def _record_step(self, duration_s: float) -> None:
        """Take the duration of a step that ran with `thread_count` threads."""
        if self._probe_index is not None:
            self._probe_durations_s.append(duration_s)
            if len(self._probe_durations_s) == _PROBE_STEP_COUNT:
                self._finish_probe(self._probe_index)
            return
        self._durations_s.append(duration_s)
        self._time_to_probe_s -= duration_s
        if len(self._candidates) > 1 and len(self._durations_s) >= _MIN_SAMPLE_COUNT and self._time_to_probe_s <= 0:
            if not 0 <= self._selected_index + self._probe_direction < len(self._candidates):
                self._probe_direction *= -1
            self._probe_index = self._selected_index + self._probe_direction

    def _finish_probe(self, probe_index: int) -> None:
        """Select the probed count if it was faster. Otherwise postpone the next probe in proportion to the loss."""
        selected_s = median(self._durations_s)
        probe_s = min(self._probe_durations_s)
        if probe_s * _MIN_SPEEDUP < selected_s:
            self._selected_index = probe_index
        else:
            self._probe_direction *= -1
            self._time_to_probe_s = _PROBE_STEP_COUNT * (probe_s - selected_s) / _MAX_PROBE_OVERHEAD
        self._probe_index = None
        self._durations_s.clear()
        self._probe_durations_s.clear()
