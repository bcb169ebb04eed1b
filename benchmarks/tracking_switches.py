"""Counts the id switches of `Tracker` and of ByteTrack on the same simulated detections.

Each tracker's parameters are selected on `TUNING_SEEDS` and scored on `TEST_SEEDS`. ByteTrack is from the package
`trackers`, whose dependency opencv-python overwrites the files of opencv-python-headless. To avoid that:

    pip install --target peers --no-deps trackers supervision "pydeprecate<0.17" requests urllib3
    PYTHONPATH=peers python benchmarks/tracking_switches.py
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import supervision
from scipy.optimize import linear_sum_assignment
from tables import format_percent, print_header, print_row
from trackers import ByteTrackTracker
from trackers.utils.state_representations import XCYCSRStateEstimator, XYXYStateEstimator
from tracking_simulation import CAMERA, FRAME_RATE, PERSON_COUNT, SimulatedFrame, simulate_sequence

import depthfuse

TUNING_SEEDS = range(5)
TEST_SEEDS = range(100, 130)
MIN_COVERAGE = 0.85  # a tracker could otherwise avoid switches by withholding ids

STATE_ESTIMATORS = {"xyxy": XYXYStateEstimator, "xcycsr": XCYCSRStateEstimator}
BYTETRACK_GRID = {
    "lost_track_buffer": (30, 60, 120),
    "minimum_iou_threshold": (0.001, 0.02, 0.1),
    "track_activation_threshold": (0.6, 0.7, 0.8),
    "high_conf_det_threshold": (0.5, 0.7),
    "state": tuple(STATE_ESTIMATORS),
}
DEPTHFUSE_GRID = {"timeout_s": (0.5, 1.0, 2.0, 4.0)}

type Sequence = list[SimulatedFrame]
type TrackFunction = Callable[..., list[list[int]]]  # returns each frame's ids, with -1 for a detection without one


class Score(NamedTuple):
    switch_count: int
    idf1: float
    coverage: float  # the fraction of the true detections that have an id


def run_depthfuse(frames: Sequence, *, use_depth: bool, **parameters: Any) -> list[list[int]]:
    tracker = depthfuse.Tracker(**parameters)
    ids = []
    for frame in frames:
        objects = frame.objects
        if not use_depth:
            objects = [replace(item, distance_m=None, position_m=None, depth_range_m=None) for item in objects]
        prediction = depthfuse.Prediction(None, None, objects, ["person"], None, None, camera=CAMERA)
        ids.append([item.track_id for item in tracker.update(prediction, frame.time_s).objects])
    return ids


def run_bytetrack(frames: Sequence, state: str = "xyxy", **parameters: Any) -> list[list[int]]:
    tracker = ByteTrackTracker(frame_rate=FRAME_RATE, state_estimator_class=STATE_ESTIMATORS[state], **parameters)
    ids = []
    for frame in frames:
        detections = supervision.Detections(
            xyxy=np.array([item.box for item in frame.objects]).reshape(-1, 4),
            confidence=np.array([item.score for item in frame.objects]),
            data={"index": np.arange(len(frame.objects))},
        )
        tracked = tracker.update(detections, timestamp=frame.time_s)
        frame_ids = np.full(len(frame.objects), -1)
        if len(tracked):
            frame_ids[tracked.data["index"]] = tracked.tracker_id
        ids.append(frame_ids.tolist())
    return ids


def score_tracker(track: TrackFunction, sequences: list[Sequence], parameters: dict[str, Any]) -> Score:
    """Return the CLEAR MOT id switches and the IDF1, over the detections of real people."""
    counts: Counter[str] = Counter()
    for frames in sequences:
        last_ids: dict[int, int] = {}
        pairs = []
        for frame, track_ids in zip(frames, track(frames, **parameters), strict=True):
            for true_id, track_id in zip(frame.true_ids, track_ids, strict=True):
                counts["detections"] += true_id >= 0
                if true_id >= 0 and track_id >= 0:
                    counts["switches"] += last_ids.get(true_id, track_id) != track_id
                    last_ids[true_id] = track_id
                    pairs.append((true_id, track_id))
        overlaps = np.zeros((PERSON_COUNT, max(track_id for _, track_id in pairs) + 1))
        np.add.at(overlaps, tuple(zip(*pairs, strict=True)), 1)
        counts["tracked"] += len(pairs)
        counts["correct"] += int(overlaps[linear_sum_assignment(overlaps, maximize=True)].sum())
    idf1 = 2 * counts["correct"] / (counts["detections"] + counts["tracked"])
    return Score(counts["switches"], idf1, counts["tracked"] / counts["detections"])


def select_parameters(track: TrackFunction, grid: dict[str, tuple], sequences: list[Sequence]) -> dict[str, Any]:
    """Return the point of `grid` with the fewest switches, among those that reach `MIN_COVERAGE`."""

    def compute_rank(parameters: dict[str, Any]) -> tuple[bool, int]:
        score = score_tracker(track, sequences, parameters)
        return score.coverage < MIN_COVERAGE, score.switch_count

    return min((dict(zip(grid, values, strict=True)) for values in product(*grid.values())), key=compute_rank)


def main() -> None:
    tuning_sequences = [simulate_sequence(seed) for seed in TUNING_SEEDS]
    test_sequences = [simulate_sequence(seed) for seed in TEST_SEEDS]
    trackers: dict[str, tuple[TrackFunction, dict[str, tuple]]] = {
        "depthfuse": (partial(run_depthfuse, use_depth=True), DEPTHFUSE_GRID),
        "depthfuse without depth": (partial(run_depthfuse, use_depth=False), DEPTHFUSE_GRID),
        "ByteTrack": (run_bytetrack, BYTETRACK_GRID),
    }
    print_header(f"{len(test_sequences)} sequences", "Parameters", "Id switches", "IDF1", "Detections with an id")
    for name, (track, grid) in trackers.items():
        for parameters in ({}, select_parameters(track, grid, tuning_sequences)):
            score = score_tracker(track, test_sequences, parameters)
            settings = ", ".join(f"{key}={value}" for key, value in parameters.items()) or "default"
            print_row(name, settings, score.switch_count, format_percent(score.idf1), format_percent(score.coverage))


if __name__ == "__main__":
    main()
