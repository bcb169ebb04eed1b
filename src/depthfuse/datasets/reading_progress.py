"""The progress display and the time limit of a pass over a dataset's files."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from depthfuse.errors import DepthfuseError
from depthfuse.progress import track_progress

_MIN_FRAMES_FOR_TIME_ESTIMATE = 100


def track_reading[T](results: Iterable[T], frame_count: int, root: Path, deadline: float) -> Iterator[T]:
    """Yield the result of each of `frame_count` frames in the dataset at `root`, and show the progress.

    Raise DepthfuseError once reading is projected to end after `deadline`, which is on the `time.monotonic` clock.
    """
    start_time = time.monotonic()
    for read_count, result in enumerate(track_progress(results, frame_count, "Reading"), 1):
        duration_s = (time.monotonic() - start_time) * frame_count / read_count
        if read_count >= _MIN_FRAMES_FOR_TIME_ESTIMATE and start_time + duration_s > deadline:
            raise DepthfuseError(f"Reading {root} alone takes {duration_s / 60:.1f} minutes. Increase --minutes.")
        yield result
