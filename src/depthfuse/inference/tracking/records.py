"""The arrays that hold all tracks and all of a frame's measurements, so that each step is vectorized over them."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from depthfuse.structures import Camera, DetectedObject

# The filter's channels. The box and the distance serve the association, and the position is the output.
CENTER = slice(0, 2)  # of the box, in pixels
LOG_SIZE = slice(2, 4)  # of the box's width and height
LOG_DISTANCE = 4
POSITION = slice(5, 8)  # in meters
METRIC = slice(4, 8)
CHANNEL_COUNT = 8

NO_DEPTH, ESTIMATED_DEPTH, MEASURED_DEPTH = range(3)  # by increasing accuracy
ANCHOR_GRID_SIZE = 9

TRACK_DTYPE = np.dtype(
    [
        ("id", np.int64),
        ("parent_id", np.int64),  # of the track of which this one may be a duplicate detection, or 0
        ("label_hash", np.int64),  # of the majority class of its recent detections
        ("label_vote_count", np.int64),
        ("hit_count", np.int64),
        ("start_time_s", float),
        # The filter's state and the camera's pose, at the time of the last detection. An unknown pose is NaN.
        ("time_s", float),
        ("state", float, (5, CHANNEL_COUNT)),
        ("rotation", float, (3, 3)),
        ("translation_m", float, 3),
        # The last accepted distance, and the number of consecutive outliers since.
        ("depth_time_s", float),
        ("depth_rank", np.int64),
        ("outlier_count", np.int64),
        # See the modules `stationarity` and `anchors`.
        ("is_stationary", bool),
        ("anchors_m", float, (3, ANCHOR_GRID_SIZE**2)),
        ("is_surface_anchor", bool, ANCHOR_GRID_SIZE**2),  # it was on the object
        ("is_free_anchor", bool, ANCHOR_GRID_SIZE**2),  # it was in free space, with a surface behind the object
        ("anchor_time_s", float),
        ("anchor_center_m", float, 3),  # in the camera frame at that time
        ("anchor_log_area", float),  # of its box times its squared distance
        ("settling_time_s", float),
        ("violation_count", np.int64),
        ("bounds_m", float, (2, 3)),
        ("rest_position_m", float, 3),
        ("rest_sample_count", np.int64),
    ],
    align=True,
)

# Standard deviations by channel. Those of the center are in units of the box's mean side.
_ACCELERATION_STD = np.array([0.45, 0.45, 0.15, 0.15, 0.1, 0.6, 0.6, 0.6])  # the rate's change in one second
_INITIAL_RATE_STD = np.array([2.5, 2.5, 0.2, 0.2, 0.3, 1.5, 1.5, 1.5])
_IS_IN_BOX_SIDES = np.arange(CHANNEL_COUNT) < CENTER.stop

_CENTER_STD = 0.05  # of the box's side
_LOG_SIZE_STD = 0.08
_MEASURED_DISTANCE_STD = 0.025  # of the distance
_ESTIMATED_DISTANCE_STD = 0.1
_MIN_BOX_SIDE = 1.0
_MARGIN_FRACTION = 0.125  # of the image's side
_BORDER_FRACTION = 0.02  # of the image's side


@dataclass(frozen=True)
class Measurements:
    """A frame's N objects. An unknown value is NaN."""

    values: NDArray  # (N, C) by channel, with the position in the camera frame
    variances: NDArray  # (N, C)
    corners: NDArray  # (N, 2, 2): the top-left and the bottom-right corner in pixels
    distance_m: NDArray  # (N,)
    depth_range_m: NDArray  # (N, 2)
    depth_rank: NDArray  # (N,)
    label_hash: NDArray  # (N,)
    # (N,) Whether a box is a thin strip at the image border, whose distance is often that of the background.
    is_marginal: NDArray
    is_truncated: NDArray  # (N, 2, 2): whether each coordinate of `corners` is at the image border

    @classmethod
    def from_objects(cls, objects: list[DetectedObject], camera: Camera | None) -> Self:
        """Return the measurements of one or more `objects`."""
        fields = np.array([_list_fields(item) for item in objects], float)
        corners = fields[:, :4].reshape(-1, 2, 2)
        corners[:, 1] = np.maximum(corners[:, 1], corners[:, 0] + _MIN_BOX_SIDE)
        sizes = corners[:, 1] - corners[:, 0]
        distance_m = fields[:, 4]
        depth_range_m = fields[:, 5:7]
        depth_rank = np.array([_get_depth_rank(item) for item in objects])

        values = np.empty((len(objects), CHANNEL_COUNT))
        values[:, CENTER] = corners[:, 0] + sizes / 2
        values[:, LOG_SIZE] = np.log(sizes)
        values[:, LOG_DISTANCE] = np.log(distance_m)
        values[:, POSITION] = fields[:, 7:]

        sensor_std = np.where(depth_rank == ESTIMATED_DEPTH, _ESTIMATED_DISTANCE_STD, _MEASURED_DISTANCE_STD)
        std = np.empty_like(values)
        std[:, CENTER] = _CENTER_STD * sizes
        std[:, LOG_SIZE] = _LOG_SIZE_STD
        std[:, LOG_DISTANCE] = sensor_std
        std[:, POSITION] = (sensor_std * distance_m)[:, None]
        label_hash = np.array([hash(item.label) for item in objects])
        border_distances = np.full(corners.shape, np.inf)  # in image sides
        if camera is not None:
            border_distances = 0.5 - np.abs(corners / (camera.width, camera.height) - 0.5)
        is_marginal = (border_distances < _MARGIN_FRACTION).all(axis=1).any(axis=1)
        is_truncated = border_distances < _BORDER_FRACTION
        return cls(
            values, std**2, corners, distance_m, depth_range_m, depth_rank, label_hash, is_marginal, is_truncated
        )

    @property
    def position_m(self) -> NDArray:
        """The (N, 3) positions in the camera frame."""
        return self.values[:, POSITION]


def create_tracks(track_ids: list[int]) -> NDArray:
    """Return tracks that have not been measured yet."""
    tracks = np.zeros(len(track_ids), TRACK_DTYPE)
    tracks["id"] = track_ids
    tracks["time_s"] = -math.inf
    for name in ("state", "anchors_m", "anchor_time_s", "bounds_m"):
        tracks[name] = np.nan
    return tracks


def compute_acceleration_variances(values: NDArray) -> NDArray:
    """Return the (N, C) process noise of the (N, C) channel `values`."""
    return _scale_variances(_ACCELERATION_STD, values)


def compute_initial_rate_variances(values: NDArray) -> NDArray:
    """Return the (N, C) variances of the unknown rates of the (N, C) channel `values`."""
    return _scale_variances(_INITIAL_RATE_STD, values)


def _scale_variances(std: NDArray, values: NDArray) -> NDArray:
    log_width, log_height = values[:, LOG_SIZE].T
    return std**2 * np.where(_IS_IN_BOX_SIDES, np.exp(log_width + log_height)[:, None], 1)


def _list_fields(item: DetectedObject) -> tuple[float, ...]:
    distance_m = item.distance_m or math.nan
    depth_range_m = item.depth_range_m or (distance_m, distance_m)
    return (*item.box, distance_m, *depth_range_m, *(item.position_m or (math.nan,) * 3))


def _get_depth_rank(item: DetectedObject) -> int:
    if not item.distance_m:
        return NO_DEPTH
    return ESTIMATED_DEPTH if item.depth_source == "estimated" else MEASURED_DEPTH
