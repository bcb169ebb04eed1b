"""Distinguishes the rows of a YOLO pose dataset from polygons, which can have the same number of columns.

One row does not suffice: the first two vertices of a small polygon often form a box that contains the other vertices.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

BOX_LENGTH = 4
KEYPOINT_LENGTHS = (2, 3)  # x and y, optionally followed by a visibility

_VISIBILITY_FLAGS = {0, 1, 2}
_BOX_MARGIN = 0.1  # by which a box may exceed the image, and a keypoint its box, as a fraction of the box's size
_MIN_CONTAINED_FRACTION = 0.75  # of a row's keypoints, and of the rows
_MIN_IMPLAUSIBLE_FRACTION = 0.25  # of the rows
_MAX_VERTEX_DISTANCE = 1.0  # from the box of a polygon's other vertices, as a multiple of that box's longer side

type Row = tuple[int, list[float]]  # the class id and the other values


def count_flagged_keypoints(values: Sequence[float]) -> int:
    """Return the number of (x, y, visibility) keypoints after the box, or 0 if the row may be a normalized polygon."""
    keypoint_count, remainder = divmod(len(values) - BOX_LENGTH, 3)
    flags = values[BOX_LENGTH + 2 :: 3]
    if remainder or not flags or not _VISIBILITY_FLAGS.issuperset(flags):
        return 0
    return keypoint_count if len(values) % 2 or 2 in flags else 0


def infer_keypoint_shape(rows: Sequence[Row]) -> tuple[int, int] | None:
    """Return the `kpt_shape` with which a dataset's `rows` are boxes with keypoints, or None if they are not."""
    rows = [(class_id, values) for class_id, values in rows if len(values) > BOX_LENGTH]
    lengths = {(class_id, len(values)) for class_id, values in rows}
    if not rows or len(lengths) > len(dict(lengths)):  # all objects of a class have the same number of keypoints
        return None

    for keypoint_length in KEYPOINT_LENGTHS:
        keypoints_by_row = [_extract_contained_keypoints(values, keypoint_length) for _, values in rows]
        contained_rows = [
            (values, keypoints)
            for (_, values), keypoints in zip(rows, keypoints_by_row, strict=True)
            if keypoints is not None
        ]
        if len(contained_rows) < _MIN_CONTAINED_FRACTION * len(rows):
            continue
        implausible_count = sum(_is_implausible_polygon(values, keypoints) for values, keypoints in contained_rows)
        if implausible_count >= _MIN_IMPLAUSIBLE_FRACTION * len(rows):
            return (len(contained_rows[0][0]) - BOX_LENGTH) // keypoint_length, keypoint_length
    return None


def _extract_contained_keypoints(values: list[float], keypoint_length: int) -> NDArray | None:
    """Return the (N, 2) labeled keypoints, or None unless the box is in the image and contains most of them."""
    if (len(values) - BOX_LENGTH) % keypoint_length:
        return None
    center, size = np.reshape(values[:BOX_LENGTH], (2, 2))
    if (np.abs(center - 0.5) + (0.5 - _BOX_MARGIN) * size > 0.5).any():
        return None
    keypoints = np.reshape(values[BOX_LENGTH:], (-1, keypoint_length))[:, :2]
    keypoints = keypoints[(keypoints > 0).any(axis=1)]  # an unlabeled keypoint is (0, 0) or negative
    is_contained = (np.abs(keypoints - center) <= (0.5 + _BOX_MARGIN) * size).all(axis=1)
    return keypoints if is_contained.sum() >= _MIN_CONTAINED_FRACTION * len(keypoints) else None


def _is_implausible_polygon(values: list[float], keypoints: NDArray) -> bool:
    """Return whether, as a polygon, the first vertex would be among the others, or the second far from them."""
    if not len(keypoints):
        return True
    center, size = np.reshape(values[:BOX_LENGTH], (2, 2))
    angles = np.sort(np.arctan2(*(keypoints - center).T))
    largest_gap = np.diff(angles, append=angles[0] + 2 * np.pi).max()
    if largest_gap < np.pi:  # the center is inside the convex hull of the keypoints
        return True
    other_vertices = np.vstack([center, keypoints])
    distance = np.abs(size - size.clip(other_vertices.min(axis=0), other_vertices.max(axis=0))).max()
    return bool(distance > _MAX_VERTEX_DISTANCE * np.ptp(other_vertices, axis=0).max())
