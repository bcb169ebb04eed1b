"""Removes the duplicate detections that the graph's per-class non-maximum suppression (NMS) leaves."""

import cv2
import numpy as np

from depthfuse.structures import Detections

# Above this IoU, two boxes are one object. About 1 in 1,000 annotated objects overlaps another class so much.
CROSS_CLASS_IOU = 0.7
# The same within a class. Box voting follows the graph's NMS, and can move two boxes onto one object.
SAME_CLASS_IOU = 0.5


def suppress_duplicates(detections: Detections, same_class_iou: float, any_class_iou: float) -> Detections:
    """Return `detections` without those whose box overlaps a reported box with a higher score.

    `same_class_iou` is the maximum IoU within a class, and `any_class_iou` that of any two boxes. 1 disables either.
    """
    detections = _apply_nms(detections, detections.class_indices.tolist(), same_class_iou)
    return _apply_nms(detections, [0] * len(detections.scores), any_class_iou)


def suppress_unmasked_duplicates(detections: Detections) -> Detections:
    """Apply SAME_CLASS_IOU to those detections of an instance model that have no mask to be compared by."""
    class_indices = detections.class_indices.tolist()
    masks = detections.masks or ()
    if None not in masks:
        return detections
    first_unused_id = max(class_indices) + 1
    group_ids = [class_indices[index] if mask is None else first_unused_id + index for index, mask in enumerate(masks)]
    return _apply_nms(detections, group_ids, SAME_CLASS_IOU)


def _apply_nms(detections: Detections, group_ids: list[int], max_iou: float) -> Detections:
    """Apply greedy NMS within each group of detections."""
    if max_iou >= 1 or len(group_ids) < 2:
        return detections
    top_left, bottom_right = np.hsplit(detections.boxes_xyxy, 2)
    boxes_xywh = np.hstack([top_left, bottom_right - top_left]).tolist()
    ranks = list(range(len(group_ids), 0, -1))  # instead of the scores, because OpenCV drops a score of 0
    keep_indices = cv2.dnn.NMSBoxesBatched(boxes_xywh, ranks, group_ids, 0, max_iou)
    return detections.select(sorted(map(int, keep_indices)))
