"""Separates an object from an occluder at nearly the same depth, such as a leaf in front of a fruit.

Depth clusters cannot separate the two. However, a depth edge lies between them, and only the occluder continues outside
the box.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.structures import DepthMap

BooleanMask = NDArray[np.bool_]

_MIN_EDGE_STEP = 0.012  # relative to the depth; smaller steps are a sensor's noise
_MIN_EDGE_SLOPE = 5.0  # depth over lateral distance
_MAX_OUTSIDE_RATIO = 0.15  # an enclosed surface's samples outside the box over those inside
# The enclosed surfaces are the object only if they reach both limits, relative to the cluster.
_MIN_ENCLOSED_FRACTION = 0.25
_MIN_ENCLOSED_SPAN = 0.7
_CROSS_KERNEL = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


def find_occluder(
    depth_m: DepthMap, cluster: BooleanMask, box: tuple[slice, slice], sample_angle: float
) -> BooleanMask | None:
    """Return the samples of the occluders in `cluster`, or None if it has none.

    Args:
        depth_m: (H, W) samples of a box and its surroundings.
        cluster: (H, W) the samples in the object's depth range, including those outside the box.
        box: The box's rows and columns among the samples.
        sample_angle: The angle between adjacent samples, in radians.
    """
    cluster_count = np.count_nonzero(cluster[box])
    if cluster_count == np.count_nonzero(cluster):  # no surface continues outside the box
        return None
    max_step = max(_MIN_EDGE_STEP, _MIN_EDGE_SLOPE * sample_angle)
    is_smooth = cluster & (cv2.dilate(depth_m, _CROSS_KERNEL) < depth_m * (1 + max_step))
    label_count, components = cv2.connectedComponents(is_smooth.view(np.uint8), connectivity=4)
    labels = components.astype(np.intp)
    total_counts = np.bincount(labels.ravel(), minlength=label_count)
    inside_counts = np.bincount(labels[box].ravel(), minlength=label_count)
    is_enclosed = total_counts <= (1 + _MAX_OUTSIDE_RATIO) * inside_counts
    is_continued = ~is_enclosed
    is_enclosed[0] = is_continued[0] = False  # label 0 is the edges and the other clusters
    enclosed_count = inside_counts @ is_enclosed
    if not is_continued.any() or enclosed_count <= _MIN_ENCLOSED_FRACTION * cluster_count:
        return None
    enclosed = is_enclosed.take(labels)
    if compute_span(enclosed[box], cluster[box]) < _MIN_ENCLOSED_SPAN:
        return None
    # A farther surface may be a part of the object that touches the floor.
    is_nearer = np.bincount(labels.ravel(), depth_m.ravel()) < total_counts * depth_m[enclosed].mean()
    is_occluder = is_continued & is_nearer
    if not is_occluder.any():
        return None
    occluder = is_occluder.take(labels)
    return cv2.dilate(occluder.view(np.uint8), np.ones((3, 3), np.uint8)).view(bool) & ~enclosed


def compute_span(pixels: BooleanMask, candidates: BooleanMask) -> float:
    """Return the fraction of the columns of `candidates` that contain `pixels`, times the fraction of the rows."""
    column_fraction, row_fraction = (
        np.count_nonzero(pixels.any(axis)) / np.count_nonzero(candidates.any(axis)) for axis in (0, 1)
    )
    return float(column_fraction * row_fraction)
