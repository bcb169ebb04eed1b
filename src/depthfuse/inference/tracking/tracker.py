"""`Tracker`: gives the objects of consecutive predictions stable ids, smoothed positions and velocities."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from depthfuse.arguments import validate_arguments
from depthfuse.errors import DepthfuseError, require_positive
from depthfuse.inference.prediction import Prediction
from depthfuse.inference.tracking import association, bounds
from depthfuse.inference.tracking.compensation import compensate_camera_motion, compensate_visibility
from depthfuse.inference.tracking.kalman import COVARIANCE, RATE, VALUE, VARIANCE, predict_states, update_states
from depthfuse.inference.tracking.records import (
    LOG_DISTANCE,
    MEASURED_DEPTH,
    METRIC,
    POSITION,
    TRACK_DTYPE,
    Measurements,
    compute_acceleration_variances,
    compute_initial_rate_variances,
    create_tracks,
)
from depthfuse.inference.tracking.stationarity import MIN_SETTLING_TIME_S, update_stationarity
from depthfuse.inference.tracking.view import View
from depthfuse.io.extrinsics import Pose
from depthfuse.io.poses import read_camera_pose
from depthfuse.options.lazy_types import PoseLike
from depthfuse.structures import Camera, DetectedObject, Point

DEFAULT_TIMEOUT_S = 2.0

_STATIONARY_TIMEOUT_FACTOR = 15
_MAX_STATIONARY_INTERVAL_S = 0.3  # the uncertainty of a stationary track stops growing after it
_MAX_UNDETECTED_COUNT = 256  # of tracks
_OUTLIER_THRESHOLD = 3.5  # standard deviations
_MAX_OUTLIER_COUNT = 3  # the consecutive outliers after which the track's own distance is considered wrong


class Tracker:
    """Follows the objects of one camera across frames. Call `update` with each frame, in order, on one thread.

    Attributes:
        timeout_s: The time in seconds for which an undetected object keeps its id. With poses, a stationary object
            keeps it 15 times as long.
    """

    @validate_arguments
    def __init__(self, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        require_positive("`timeout_s`", timeout_s)
        self.timeout_s = timeout_s
        self._tracks = np.zeros(0, TRACK_DTYPE)
        self._track_ids: Iterator[int] = count(1)
        self._time_s = -math.inf
        self._is_in_world_frame: bool | None = None
        self._last_view: View | None = None

    @validate_arguments
    def update(self, prediction: Prediction, time_s: float, pose: PoseLike | None = None) -> Prediction:
        """Return `prediction` with the `track_id`, `track_position_m` and `velocity_mps` of its objects.

        Args:
            prediction: The next frame's prediction.
            time_s: The frame's capture time in seconds, from any origin. It must not decrease.
            pose: The 4x4 camera-to-world matrix in meters, for tracks in the world frame. A matrix of NaN marks a frame
                whose pose is unknown, as does None after the first frame. Its objects get only ids.
        """
        camera_pose = None if pose is None else read_camera_pose(pose)
        return self._track_objects(prediction, time_s, camera_pose, has_pose=pose is not None)

    def _track_objects(self, prediction: Prediction, time_s: float, pose: Pose | None, *, has_pose: bool) -> Prediction:
        """Implement `update` for a parsed `pose`. With `has_pose`, None marks a frame whose pose is unknown."""
        self._validate_frame(prediction, time_s, has_pose=has_pose)
        view = None if pose is None or prediction.camera is None else View(prediction.camera, pose)
        self._is_in_world_frame = self._is_in_world_frame or has_pose
        self._last_view = view or self._last_view
        self._remove_expired_tracks(time_s)
        self._time_s = time_s
        if not prediction.objects:
            return prediction

        measurements = Measurements.from_objects(prediction.objects, prediction.camera)
        tracks = self._match_tracks(measurements, view)
        is_young = time_s - tracks["start_time_s"] <= MIN_SETTLING_TIME_S
        is_accepted = self._select_distances(tracks, measurements, is_young, view)
        self._correct_tracks(tracks, measurements, is_accepted, prediction.camera, view)
        association.update_parents(tracks, measurements, is_young)
        if view is not None and prediction.depth is not None and prediction.depth_source == "measured":
            is_valid = is_accepted & (measurements.depth_rank == MEASURED_DEPTH)
            update_stationarity(tracks, measurements, is_valid, prediction.depth, view, time_s)
        has_positions = view is not None or not self._is_in_world_frame
        return replace(prediction, objects=_annotate_objects(prediction.objects, tracks, is_young, has_positions))

    def _validate_frame(self, prediction: Prediction, time_s: float, *, has_pose: bool) -> None:
        if prediction.objects is None:
            raise DepthfuseError("`prediction` has no objects to track. Use a model that detects objects.")
        if not math.isfinite(time_s):
            raise DepthfuseError(f"`time_s` is {time_s}. Give the frame's capture time in seconds.")
        if time_s < self._time_s:
            raise DepthfuseError(
                f"`time_s` runs backward, from {self._time_s} to {time_s}. "
                "Give the frames in order, and use a new Tracker for each sequence."
            )
        if has_pose and prediction.camera is None:
            raise DepthfuseError("`pose` requires a prediction with a camera. Pass `camera` to `predict`.")
        if has_pose and self._is_in_world_frame is False:
            raise DepthfuseError(
                "`pose` is given, but the first frame had none, so the tracks are in the camera frame. "
                "Pass np.full((4, 4), np.nan) until the pose is known, or use a new Tracker."
            )

    def _remove_expired_tracks(self, time_s: float) -> None:
        tracks = self._tracks
        factors = np.where(tracks["is_stationary"], _STATIONARY_TIMEOUT_FACTOR, 1.0)
        is_alive = time_s - tracks["time_s"] <= factors * self.timeout_s
        if not is_alive.all():
            self._tracks = tracks.compress(is_alive)

    def _predict_states(self) -> NDArray:
        """Return the tracks' states at the current time, as the current camera sees them."""
        tracks = self._tracks
        states = tracks["state"].copy()
        interval_s = self._time_s - tracks["time_s"]
        is_at_rest = tracks["is_stationary"] & (interval_s > _MAX_STATIONARY_INTERVAL_S)
        states[is_at_rest, RATE] = 0
        interval_s[is_at_rest] = _MAX_STATIONARY_INTERVAL_S
        states = predict_states(states, interval_s[:, None], compute_acceleration_variances(states[:, VALUE]))
        if self._last_view is not None:
            compensate_camera_motion(states[:, VALUE], tracks, self._last_view)
        return states

    def _match_tracks(self, measurements: Measurements, view: View | None) -> NDArray:
        """Move each measurement's track to the same index, and return a view of these, with their predicted states."""
        tracks = self._tracks
        states = self._predict_states()
        pair_scores = association.compute_pair_scores(tracks, states, measurements, self._time_s)
        scores = pair_scores if view is None else bounds.apply_bounds(pair_scores, tracks, measurements, view)
        track_indices, detection_indices = association.assign_detections(tracks, scores)
        # A match by bounds alone is another part of the object, whose box and distance do not continue the last ones.
        states[track_indices[~(pair_scores[track_indices, detection_indices] > 0)], VALUE] = np.nan
        tracks["state"][track_indices] = states[track_indices]

        index_by_detection = dict(zip(detection_indices.tolist(), track_indices.tolist(), strict=True))
        new_indices = count(len(tracks))
        indices = [
            index_by_detection[index] if index in index_by_detection else next(new_indices)
            for index in range(scores.shape[1])
        ]
        undetected_indices = sorted(set(range(len(tracks))).difference(indices))
        if new_count := len(indices) - len(track_indices):
            new_tracks = create_tracks(list(islice(self._track_ids, new_count)))
            tracks = np.concatenate([tracks, new_tracks], dtype=TRACK_DTYPE)
        self._tracks = tracks.take(indices + undetected_indices[:_MAX_UNDETECTED_COUNT])

        tracks = self._tracks[: len(indices)]
        is_starting = self._time_s - tracks["time_s"] > self.timeout_s  # it is new, or stationary and back in view
        tracks["start_time_s"][is_starting] = tracks["depth_time_s"][is_starting] = self._time_s
        return tracks

    def _select_distances(
        self, tracks: NDArray, measurements: Measurements, is_young: NDArray, view: View | None
    ) -> NDArray:
        """Return which distances are accepted, and clear the metric state of each track that they cannot continue."""
        states = tracks["state"]
        residuals = measurements.values[:, LOG_DISTANCE] - states[:, VALUE, LOG_DISTANCE]
        total_variances = states[:, VARIANCE, LOG_DISTANCE] + measurements.variances[:, LOG_DISTANCE]
        has_same_source = measurements.depth_rank == tracks["depth_rank"]
        is_outlier = has_same_source & (residuals**2 > _OUTLIER_THRESHOLD**2 * total_variances)
        tracks["outlier_count"] += is_outlier & ~(measurements.is_marginal & tracks["is_stationary"])
        # During a dropout, the track's own distance is more accurate than an estimate, until it times out.
        is_stale = self._time_s - tracks["depth_time_s"] > self.timeout_s
        is_reset = is_stale | (measurements.depth_rank > tracks["depth_rank"])
        is_reset |= tracks["outlier_count"] >= _MAX_OUTLIER_COUNT
        is_accepted = (is_reset | (has_same_source & ~is_outlier)) & (measurements.distance_m > 0)

        is_unconfirmed = bounds.find_unconfirmed_tracks(tracks) & ~is_reset
        if self._is_in_world_frame:  # where a track's first position may be held
            is_accepted &= is_unconfirmed | ~(measurements.is_marginal & is_young)
        if view is None:
            is_accepted &= ~is_unconfirmed
        elif is_unconfirmed.any():
            is_inside = bounds.intersect_bounds(tracks, measurements, measurements.distance_m, view).diagonal()
            is_accepted &= is_inside | ~is_unconfirmed

        if is_reset.any():
            states[is_reset, VALUE, METRIC] = np.nan
            tracks["depth_rank"][is_reset] = measurements.depth_rank[is_reset]
            tracks["is_stationary"][is_reset] = False
            tracks["anchors_m"][is_reset] = np.nan
            tracks["anchor_time_s"][is_reset] = np.nan
        tracks["outlier_count"][is_accepted] = 0
        tracks["depth_time_s"][is_accepted] = self._time_s
        return is_accepted

    def _correct_tracks(
        self,
        tracks: NDArray,
        measurements: Measurements,
        is_accepted: NDArray,
        camera: Camera | None,
        view: View | None,
    ) -> None:
        """Update `tracks` with their `measurements`."""
        values = measurements.values.copy()
        variances = measurements.variances.copy()
        compensate_visibility(tracks["state"][:, VALUE], values, variances, measurements.is_truncated, camera, view)
        positions_m = values[:, POSITION]
        if self._is_in_world_frame:
            positions_m[:] = np.nan if view is None else view.transform_to_world(positions_m.T).T
        values[~is_accepted, METRIC] = np.nan

        tracks["state"] = update_states(tracks["state"], values, variances, compute_initial_rate_variances(values))
        tracks["time_s"] = self._time_s
        tracks["hit_count"] += 1
        association.update_labels(tracks, measurements)
        tracks["rotation"] = np.nan if view is None else view.rotation
        tracks["translation_m"] = np.nan if view is None else view.translation_m.T


def _annotate_objects(
    objects: list[DetectedObject], tracks: NDArray, is_young: NDArray, has_positions: bool
) -> list[DetectedObject]:
    """Return `objects` with the ids, positions and velocities of their `tracks`."""
    states = tracks["state"]
    positions_m = np.where(tracks["is_stationary"][:, None], tracks["rest_position_m"], states[:, VALUE, POSITION])
    positions_m[bounds.find_unconfirmed_tracks(tracks) | (not has_positions)] = np.nan
    # A new track counts as stationary before it could have moved, so its velocity is still the filter's.
    has_settled = tracks["is_stationary"] & ~is_young
    has_rate = states[:, COVARIANCE, POSITION] > 0  # it is 0 until the second measurement
    velocities_mps = np.where(has_settled[:, None], 0, np.where(has_rate, states[:, RATE, POSITION], np.nan))
    may_have_moved = has_settled & (tracks["violation_count"] > 0)
    velocities_mps[may_have_moved | np.isnan(positions_m[:, 0])] = np.nan
    rows = zip(objects, tracks["id"].tolist(), positions_m.tolist(), velocities_mps.tolist(), strict=True)
    return [
        _copy_object(item, track_id=track_id, track_position_m=_to_point(position), velocity_mps=_to_point(velocity))
        for item, track_id, position, velocity in rows
    ]


def _copy_object(item: DetectedObject, **changes: object) -> DetectedObject:
    """Return `dataclasses.replace(item, **changes)`, in a fifth of its time."""
    copy = object.__new__(type(item))
    vars(copy).update(vars(item), **changes)
    return copy


def _to_point(values: list[float]) -> Point | None:
    x, y, z = values
    return None if math.isnan(x) else (x, y, z)
