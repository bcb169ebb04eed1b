"""Places the world frame in the 3D view, and keeps the trails of the tracks."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from depthfuse.io.extrinsics import Pose

TRAIL_FRAME_COUNT = 60

_MAX_COORDINATE_M = 1000.0  # Rerun stores float32, which resolves 0.1 mm there
# In the camera frame, up is between the image's top and the backward axis, because most cameras are pitched down.
_TYPICAL_UP_DIRECTION = np.array([0, -0.8, -0.6])
_MIN_Z_UP_COSINE = 0.5


def select_origin(camera_to_world: Pose) -> NDArray:
    """Return the (3,) offset to subtract from world positions. It is 0 unless they are too large for float32."""
    position_m = camera_to_world.translation_m
    return position_m.round() if np.abs(position_m).max() > _MAX_COORDINATE_M else np.zeros(3)


def select_up_axis(camera_to_world: Pose) -> NDArray:
    """Return the world axis that probably points up: +z, as in ROS, unless the camera's orientation contradicts it."""
    direction = camera_to_world.rotation @ _TYPICAL_UP_DIRECTION
    index = 2 if direction[2] > _MIN_Z_UP_COSINE else np.abs(direction).argmax()
    return np.eye(3)[index] * np.sign(direction[index])


def compute_world_to_view(camera_to_world: Pose, up_direction: NDArray) -> Pose:
    """Return the transform to a frame with z along the world's `up_direction`, x ahead of the camera and it at 0."""
    z_axis = up_direction / np.linalg.norm(up_direction)
    # The camera's x axis is vertical if the camera is mounted on its side.
    right, _, forward = camera_to_world.rotation.T
    x_axis = max(np.cross(z_axis, right), forward - (forward @ z_axis) * z_axis, key=lambda axis: axis @ axis)
    x_axis = x_axis / np.linalg.norm(x_axis)
    rotation = np.array([x_axis, np.cross(z_axis, x_axis), z_axis])
    return Pose(rotation, -rotation @ camera_to_world.translation_m)


class TrailHistory:
    """The tracks' positions in the last `TRAIL_FRAME_COUNT` frames."""

    def __init__(self) -> None:
        self._frames: deque[dict[int, NDArray]] = deque(maxlen=TRAIL_FRAME_COUNT)

    def extend_trails(self, position_by_id: dict[int, NDArray]) -> list[NDArray]:
        """Add one frame, and return the (K, 3) trail of each of its tracks, with the oldest position first."""
        self._frames.append(position_by_id)
        return [
            np.array([positions[track_id] for positions in self._frames if track_id in positions])
            for track_id in position_by_id
        ]
