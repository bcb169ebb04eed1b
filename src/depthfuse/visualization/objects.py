"""Draws the instance masks and the 3D boxes of objects on a resized image."""

from itertools import combinations, product

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.io.images import Rgb
from depthfuse.io.projection import project_points
from depthfuse.structures import Bitmap, Box3D, Camera

_OUTLINE_COLOR = (255, 255, 255)
_MASK_ALPHA = 0.55

_CORNERS = np.array(list(product((-0.5, 0.5), repeat=3)))  # (8, 3) of the unit cube
_EDGES = np.array([pair for pair in combinations(_CORNERS, 2) if np.abs(pair[0] - pair[1]).sum() == 1])  # (12, 2, 3)
_SAMPLES_PER_EDGE = 17  # a lens curves the edges, and a part of one may be behind the camera
_SUBPIXEL_BITS = 4


def draw_instance_mask(canvas: NDArray, image: NDArray, mask: Bitmap, color: Rgb, scale: float) -> None:
    """Fill the region of `mask` in `canvas` with a blend of `image` and `color`, and outline it.

    `canvas` and `image` are resized by `scale`, and `mask` is not.
    """
    rows, columns = (slice(round(axis.start * scale), round(axis.stop * scale)) for axis in mask.window)
    target = canvas[rows, columns]
    if not target.size:
        return
    coverage = cv2.resize(mask.pixels.astype(np.float32), target.shape[1::-1], interpolation=cv2.INTER_LINEAR)
    pixels = (coverage >= 0.5).view(np.uint8)
    fill = cv2.addWeighted(image[rows, columns], 1 - _MASK_ALPHA, np.full_like(target, color), _MASK_ALPHA, 0)
    cv2.copyTo(fill, pixels, target)
    contours, _ = cv2.findContours(pixels, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(target, contours, -1, _OUTLINE_COLOR)


def draw_wireframe(canvas: NDArray, box: Box3D, camera: Camera, color: Rgb, scale: float) -> None:
    """Draw the 12 edges of `box`, which is in the camera frame, on `canvas`, which is resized by `scale`."""
    samples = np.linspace(_EDGES[:, 0], _EDGES[:, 1], _SAMPLES_PER_EDGE, axis=1)  # (12, N, 3)
    points_m = (samples * box.extent_m) @ np.transpose(box.rotation) + box.center_m
    pixels_xy, _ = project_points(points_m.mT, camera)
    points = ((pixels_xy.mT + 0.5) * scale - 0.5) * 2**_SUBPIXEL_BITS
    lines = [np.rint(edge[~np.isnan(edge[:, 0])]).astype(np.int32) for edge in points]
    cv2.polylines(canvas, [line for line in lines if len(line)], False, color, 2, cv2.LINE_AA, _SUBPIXEL_BITS)
