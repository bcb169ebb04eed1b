"""Reprojects a depth map from the depth camera's view to the color camera's."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import FileError
from depthfuse.io.calibration import MISSING_POSE_FIX, Calibration, DepthCamera
from depthfuse.io.orientation import Shape, has_same_aspect_ratio
from depthfuse.io.projection import compute_max_tangent
from depthfuse.lens_distortion import distort_points
from depthfuse.structures import Camera, DepthMap

# The target is slightly coarser than the source, so that the projected points leave no gaps.
_RELATIVE_RESOLUTION = 0.8
_MIN_TARGET_SIDE = 64
_MAX_TARGET_SIDE = 4096
_BLOCK_SIZE = 32_000  # in pixels, so that the intermediate arrays stay in the CPU's cache


def needs_registration(depth_shape: Shape, image_shape: Shape, calibration: Calibration) -> bool:
    """Return whether a depth map is in the depth camera's view. Its shape decides, unless "aligned" specifies it.

    `image_shape` is in the stored orientation. Raise FileError if the view is ambiguous, or registration impossible.
    """
    depth_camera = calibration.depth_camera
    if depth_camera is None or calibration.is_aligned:
        return False
    if len(depth_shape) < 2 or 0 in depth_shape:  # `convert_stored_depth` reports it
        return False
    shape = depth_shape[:2]
    camera_shape = (depth_camera.camera.height, depth_camera.camera.width)
    if not has_same_aspect_ratio(shape, camera_shape):
        if calibration.is_aligned is None:
            return False
        raise FileError(
            calibration.name,
            f'has "aligned": false and a depth camera of {camera_shape[1]}x{camera_shape[0]}, but the depth map is '
            f"{shape[1]}x{shape[0]}.",
            "Give the depth camera's intrinsics for that resolution.",
        )
    if calibration.is_aligned is None and has_same_aspect_ratio(shape, image_shape):
        has_depth_camera_size = shape == camera_shape
        if has_depth_camera_size == (shape == image_shape[:2]):
            raise FileError(
                calibration.name,
                "has two cameras, and the depth map's size does not determine which camera's view it is in.",
                'Add "aligned": true if depth is already aligned to color, and otherwise "aligned": false.',
            )
        if not has_depth_camera_size:
            return False
    if depth_camera.depth_to_color is None:
        raise FileError(calibration.name, 'has two cameras, but no "depth_to_color" transform.', MISSING_POSE_FIX)
    return True


def register_depth(depth_m: DepthMap, depth_camera: DepthCamera, color_camera: Camera) -> DepthMap:
    """Return depth along the color camera's optical axis, in its view and at about the depth map's resolution."""
    # cv2.registerDepth is unsuitable, because it ignores the depth camera's distortion.
    source_camera = depth_camera.camera.scale_to(depth_m.shape[1], depth_m.shape[0])
    target_camera = _select_target_camera(source_camera, color_camera)
    assert depth_camera.depth_to_color is not None
    rays = _compute_rotated_rays(source_camera, depth_camera.depth_to_color)
    translation_m = np.array(depth_camera.depth_to_color, np.float32).reshape(3, 4)[:, 3:]
    depths_m = depth_m.ravel()
    # Its border of one pixel receives all points that are not visible.
    z_buffer = np.full((target_camera.height + 2, target_camera.width + 2), np.inf, np.float32)
    with np.errstate(all="ignore"):
        for start in range(0, depths_m.size, _BLOCK_SIZE):
            block = slice(start, start + _BLOCK_SIZE)
            points = rays[:, block] * depths_m[block]
            points += translation_m
            indices = _compute_buffer_indices(points, target_camera, is_valid=depths_m[block] > 0)
            np.minimum.at(z_buffer.ravel(), indices, points[2])
    rendered_m = z_buffer[1:-1, 1:-1]
    return np.where(rendered_m < np.inf, rendered_m, np.float32(0))


def _select_target_camera(source_camera: Camera, color_camera: Camera) -> Camera:
    """Return the color camera, downscaled to about the angular resolution of `source_camera`."""
    sides = (color_camera.width, color_camera.height)
    scale = _RELATIVE_RESOLUTION * min(source_camera.fx / color_camera.fx, source_camera.fy / color_camera.fy)
    scale = max(scale, _MIN_TARGET_SIDE / min(sides))
    scale = min(scale, _MAX_TARGET_SIDE / max(sides), 1)
    return color_camera.scale_to(round(color_camera.width * scale), round(color_camera.height * scale))


def _compute_buffer_indices(points: NDArray, camera: Camera, is_valid: NDArray) -> NDArray[np.intp]:
    """Return the flat pixel indices of (3, N) points in the camera's image with a border of one pixel."""
    # `project_points` is unsuitable for each depth pixel, because it computes in float64.
    x, y, z = points
    is_valid = is_valid & (z > 0)
    ray_x = x / z
    ray_y = y / z
    if camera.is_distorted:
        # Outside the field of view, a distortion polynomial can map a point back into the image.
        is_valid &= ray_x * ray_x + ray_y * ray_y <= compute_max_tangent(camera) ** 2
        ray_x, ray_y = distort_points(ray_x, ray_y, camera.distortion, camera.is_fisheye)
    # The cast rounds down. It gives an arbitrary integer for NaN, so the result is clipped again.
    columns = (camera.fx * ray_x + (camera.cx + 1.5)).clip(0, camera.width + 1).astype(np.int32)
    rows = (camera.fy * ray_y + (camera.cy + 1.5)).clip(0, camera.height + 1).astype(np.int32)
    indices = (rows * (camera.width + 2) + columns) * is_valid
    return indices.clip(0, (camera.width + 2) * (camera.height + 2) - 1).astype(np.intp)


@lru_cache(maxsize=4)
def _compute_rotated_rays(camera: Camera, transform: tuple[float, ...]) -> NDArray[np.float32]:
    """Return the (3, H * W) result of `compute_rays`, rotated by a row-major 3x4 `transform`."""
    rotation = np.array(transform, np.float32).reshape(3, 4)[:, :3]
    return rotation @ compute_rays(camera).reshape(3, -1)


@lru_cache(maxsize=4)
def compute_rays(camera: Camera) -> NDArray[np.float32]:
    """Return the (3, H, W) x, y, z of the point at depth 1 that projects to each pixel. See `Camera.unproject`."""
    rows, columns = np.indices((camera.height, camera.width)).reshape(2, -1)
    rays = camera.unproject(rows, columns, np.ones(rows.size))
    return np.ascontiguousarray(rays.T, np.float32).reshape(3, camera.height, camera.width)
