"""The overlap between a frame's detections and its targets, by boxes or by instance masks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from depthfuse.structures import Bitmap


class Overlaps(NamedTuple):
    """The areas, in pixels, from which the IoU of D detections and T targets is computed."""

    intersections: NDArray  # (D, T)
    detected_areas: NDArray  # (D,)
    target_areas: NDArray  # (T,)

    def compute_iou(self, is_crowd: NDArray | bool = False) -> NDArray:
        """Return the (D, T) IoU. For a crowd target, the denominator is the detection's area."""
        detected_areas = self.detected_areas[:, None]
        denominators = np.where(is_crowd, detected_areas, detected_areas + self.target_areas - self.intersections)
        return self.intersections / np.maximum(denominators, 1e-9)


def compute_box_overlaps(detected_xyxy: NDArray, target_xyxy: NDArray) -> Overlaps:
    """Return the overlaps of (D, 4) and (T, 4) boxes."""
    detected = detected_xyxy.astype(float)
    target = target_xyxy.astype(float)
    top_left = np.maximum(detected[:, None, :2], target[:, :2])
    bottom_right = np.minimum(detected[:, None, 2:], target[:, 2:])
    return Overlaps(
        intersections=(bottom_right - top_left).clip(0).prod(2),
        detected_areas=(detected[:, 2:] - detected[:, :2]).prod(1),
        target_areas=(target[:, 2:] - target[:, :2]).prod(1),
    )


def compute_mask_overlaps(detected_masks: Sequence[Bitmap], target_masks: Sequence[Bitmap]) -> Overlaps:
    """Return the overlaps of D and T masks. Only the pairs whose bounding boxes intersect are compared."""
    detected_xyxy = np.reshape([mask.box for mask in detected_masks], (-1, 4))
    target_xyxy = np.reshape([mask.box for mask in target_masks], (-1, 4))
    box_intersections = compute_box_overlaps(detected_xyxy, target_xyxy).intersections
    intersections = np.zeros_like(box_intersections)
    for row, column in np.argwhere(box_intersections).tolist():
        detected = detected_masks[row]
        target = target_masks[column]
        is_shared = detected.crop_pixels(target.window) & target.crop_pixels(detected.window)
        intersections[row, column] = np.count_nonzero(is_shared)
    return Overlaps(intersections, _count_pixels(detected_masks), _count_pixels(target_masks))


def _count_pixels(masks: Sequence[Bitmap]) -> NDArray:
    return np.array([np.count_nonzero(mask.pixels) for mask in masks], float)
