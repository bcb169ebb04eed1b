"""`SourceTracker`: tracks the frames of `predict_files`, with one tracker for each sequence."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from depthfuse.inference.prediction import Prediction
from depthfuse.inference.sources.base import FrameInput
from depthfuse.inference.sources.timelines import Timeline
from depthfuse.inference.tracking.tracker import DEFAULT_TIMEOUT_S, Tracker
from depthfuse.inference.writers.viewer_frame import TrackingContext
from depthfuse.io.extrinsics import Pose
from depthfuse.progress import log

_MIN_TIMEOUT_PERIODS = 3  # for a time lapse


class _SequenceTracker(Tracker):
    """A tracker whose ids come from an iterator that several sequences share."""

    def __init__(self, timeout_s: float, track_ids: Iterator[int]) -> None:
        super().__init__(timeout_s)
        self._track_ids = track_ids

    def track_frame(self, prediction: Prediction, time_s: float, context: TrackingContext) -> Prediction:
        """Return the result of `update` for a pose that is already validated."""
        return self._track_objects(prediction, time_s, context.pose, has_pose=context.has_poses)


class SourceTracker:
    """Adds tracks to the predictions of the frames of `timeline`, which it must receive in order."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._timeout_s = max(DEFAULT_TIMEOUT_S, _MIN_TIMEOUT_PERIODS * timeline.period_s)
        self._track_ids = count(1)
        # A sequence is identified by the index of its last frame, at which its tracker is released.
        self._last_index_by_index = {index: indices[-1] for indices in timeline.sequences for index in indices}
        self._trackers: dict[int | None, _SequenceTracker] = {}
        self._is_pose_lost = False

    def track_frame(self, frame_input: FrameInput, prediction: Prediction) -> tuple[Prediction, TrackingContext]:
        """Return `prediction` with tracks, and the frame's time and pose."""
        index, time_s = self._timeline.locate_frame(frame_input)
        last_index = self._last_index_by_index.get(index)
        tracker = self._trackers.pop(last_index, None) or _SequenceTracker(self._timeout_s, self._track_ids)
        if index != last_index:
            self._trackers[last_index] = tracker
        has_one_clock = self._timeline.has_real_times and len(self._timeline.sequences) <= 1
        context = TrackingContext(
            time_s=time_s if has_one_clock else None,
            has_poses=self._timeline.get_pose is not None,
            pose=self._get_pose(frame_input, index, time_s),
        )
        prediction = tracker.track_frame(prediction, time_s, context)
        if not self._timeline.has_real_times:
            prediction = replace(prediction, objects=[replace(item, velocity_mps=None) for item in prediction.objects])
        return prediction, context

    def _get_pose(self, frame_input: FrameInput, index: int, time_s: float) -> Pose | None:
        """Return the camera's pose if it is known, and log the start and the end of frames without a pose."""
        if self._timeline.get_pose is None:
            return None
        pose = self._timeline.get_pose(frame_input, index, time_s)
        if (pose is None) != self._is_pose_lost:
            self._is_pose_lost = pose is None
            status = "no pose, so objects have ids but no track positions" if pose is None else "poses have resumed"
            log.warning("%s: %s.", frame_input.name, status)
        return pose
