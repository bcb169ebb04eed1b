"""Looks up the transform between two coordinate frames in the messages of /tf and /tf_static, as tf2 does."""

import math
from array import array
from bisect import bisect_left, bisect_right
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthfuse.io.poses import MAX_WORLD_TRANSLATION_M, Trajectory
from depthfuse.io.ros.messages import get_stamp_ns

_VALUE_COUNT = 7  # a translation and a quaternion
_MAX_HISTORY_FACTOR = 1.25  # old poses are deleted in batches, because a deletion moves all others
_NEIGHBOR_COUNT = 8  # on each side of a time; their median period determines what counts as a gap


class _Link:
    """The poses of one frame in its parent frame, in order of time."""

    def __init__(self, parent_frame: str, is_static: bool) -> None:
        self.parent_frame = parent_frame
        self.is_static = is_static
        self.stamps_ns = array("q")
        self.values = array("d")

    def add_pose(self, stamp_ns: int, values: list[float], history_ns: float) -> None:
        """Insert a pose, and discard those more than `history_ns` before or after it."""
        self._delete_poses(bisect_right(self.stamps_ns, stamp_ns + history_ns), len(self.stamps_ns))
        if self.stamps_ns and stamp_ns - self.stamps_ns[0] > _MAX_HISTORY_FACTOR * history_ns:
            self._delete_poses(0, bisect_left(self.stamps_ns, stamp_ns - history_ns))
        index = bisect_left(self.stamps_ns, stamp_ns)
        if stamp_ns not in self.stamps_ns[index : index + 1]:
            self.stamps_ns.insert(index, stamp_ns)
            self.values[index * _VALUE_COUNT : index * _VALUE_COUNT] = array("d", values)

    def interpolate_matrix(self, stamp_ns: int) -> NDArray | None:
        """Return the 4x4 pose at `stamp_ns`, or None if that is outside the poses' times or in a gap."""
        if self.is_static:
            stamp_ns = self.stamps_ns[0]
        if not self.stamps_ns[0] <= stamp_ns <= self.stamps_ns[-1]:
            return None
        index = bisect_left(self.stamps_ns, stamp_ns)
        start = max(index - _NEIGHBOR_COUNT, 0)
        end = index + _NEIGHBOR_COUNT
        times_s = (np.array(self.stamps_ns[start:end]) - stamp_ns) / 1e9
        values = np.reshape(self.values[start * _VALUE_COUNT : end * _VALUE_COUNT], (-1, _VALUE_COUNT))
        pose = Trajectory(times_s, values[:, :3], values[:, 3:]).interpolate_pose(0)
        if pose is None:
            return None
        matrix = np.eye(4)
        matrix[:3, :3] = pose.rotation
        matrix[:3, 3] = pose.translation_m
        return matrix

    def _delete_poses(self, start: int, end: int) -> None:
        del self.stamps_ns[start:end]
        del self.values[start * _VALUE_COUNT : end * _VALUE_COUNT]


class TransformBuffer:
    """A tree of coordinate frames. It keeps the last `history_s` seconds of each moving frame, at 64 bytes a pose."""

    def __init__(self, history_s: float = 30.0) -> None:
        self._history_ns = history_s * 1e9
        self._links: dict[str, _Link] = {}  # by child frame

    def add_message(self, message: Any, is_static: bool) -> None:
        """Add the transforms of a TFMessage. As in tf2, invalid ones are ignored, and a frame has one parent."""
        for stamped in message.transforms:
            parent_frame = normalize_frame(stamped.header.frame_id)
            child_frame = normalize_frame(stamped.child_frame_id)
            translation = stamped.transform.translation
            rotation = stamped.transform.rotation
            values = [translation.x, translation.y, translation.z, rotation.x, rotation.y, rotation.z, rotation.w]
            is_valid = math.hypot(*values[:3]) <= MAX_WORLD_TRANSLATION_M and abs(math.hypot(*values[3:]) - 1) < 0.01
            if not is_valid or not parent_frame or child_frame in ("", parent_frame):
                continue
            link = self._links.get(child_frame)
            if link is None or is_static or link.is_static or link.parent_frame != parent_frame:
                link = self._links[child_frame] = _Link(parent_frame, is_static)
            link.add_pose(get_stamp_ns(stamped), values, self._history_ns)

    def get_transform(self, target_frame: str, source_frame: str, stamp_ns: int) -> NDArray | None:
        """Return the 4x4 matrix that maps points in `source_frame` to `target_frame`.

        Return None if the frames are not connected, or if a frame between them has no pose at `stamp_ns`.
        """
        source_path = self._list_ancestors(normalize_frame(source_frame))
        target_path = self._list_ancestors(normalize_frame(target_frame))
        common_frame = next((frame for frame in source_path if frame in target_path), None)
        if common_frame is None:
            return None
        source_to_common = self._compose_links(source_path[: source_path.index(common_frame)], stamp_ns)
        target_to_common = self._compose_links(target_path[: target_path.index(common_frame)], stamp_ns)
        if source_to_common is None or target_to_common is None:
            return None
        return np.linalg.inv(target_to_common) @ source_to_common

    def list_frames(self) -> list[str]:
        """Return the sorted names of all frames so far, without leading slashes."""
        return sorted(self._links.keys() | {link.parent_frame for link in self._links.values()})

    def _list_ancestors(self, frame: str) -> list[str]:
        """Return `frame` and its ancestors, up to the root or to the end of a cycle."""
        frames = {frame: None}
        while frame in self._links and (frame := self._links[frame].parent_frame) not in frames:
            frames[frame] = None
        return list(frames)

    def _compose_links(self, frames: list[str], stamp_ns: int) -> NDArray | None:
        """Return the transform from the first of `frames` to the parent of the last."""
        matrix = np.eye(4)
        for frame in frames:
            frame_to_parent = self._links[frame].interpolate_matrix(stamp_ns)
            if frame_to_parent is None:
                return None
            matrix = frame_to_parent @ matrix
        return matrix


def normalize_frame(frame: str) -> str:
    """Remove the leading slash of ROS 1's first tf library."""
    return frame.lstrip("/")
