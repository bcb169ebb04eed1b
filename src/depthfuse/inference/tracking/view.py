"""`View`: a posed camera, which converts between pixels and the world frame.

Points are (..., 3, K) and pixels are (..., 2, K), because NumPy is slow along a short last axis.
"""

import numpy as np
from numpy.typing import NDArray

from depthfuse.io.extrinsics import Pose
from depthfuse.lens_distortion import undistort_points
from depthfuse.structures import Camera


class View:
    """A camera and its camera-to-world pose."""

    def __init__(self, camera: Camera, pose: Pose) -> None:
        self.camera = camera
        self.rotation = pose.rotation
        self.translation_m = pose.translation_m[:, None]
        self._focal_lengths = np.array([[camera.fx], [camera.fy]])
        self._principal_point = np.array([[camera.cx], [camera.cy]])

    def transform_to_world(self, camera_points_m: NDArray) -> NDArray:
        """Return points of the camera frame in the world frame."""
        return self.rotation @ camera_points_m + self.translation_m

    def transform_to_camera(self, world_points_m: NDArray) -> NDArray:
        """Return points of the world frame in the camera frame."""
        return self.rotation.T @ (world_points_m - self.translation_m)

    def unproject_pixels(self, pixels_xy: NDArray, depth_m: NDArray) -> NDArray:
        """Return the points in the camera frame of pixels at the (..., 1, K) `depth_m`."""
        camera = self.camera
        tangents = (pixels_xy - self._principal_point) / self._focal_lengths
        if camera.is_distorted:
            x, y = np.unstack(tangents, axis=-2)
            rays = undistort_points(x.ravel(), y.ravel(), camera.distortion, camera.is_fisheye)
            tangents = np.stack([ray.reshape(x.shape) for ray in rays], axis=-2)
        return np.concatenate([tangents * depth_m, depth_m], axis=-2)
