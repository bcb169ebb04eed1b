"""Converts the regions of semantic classes to detections with masks."""

import math
from collections.abc import Iterator

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.inference.region_splitting import GRID_PIXEL_COUNT, Labels, label_objects
from depthfuse.io.label_images import find_label_windows
from depthfuse.structures import Bitmap, DepthMap, Detections

# The relative depth difference between neighboring cells that is an edge. An estimate has no noise, but blurred edges.
_MEASURED_EDGE_STEP = 0.04
_ESTIMATED_EDGE_STEP = 0.02
# Calibrates the mean confidence. Most regions with a mean below 0.7, which becomes 0.5, have another true class.
_SCORE_EXPONENT = 2
# Without confidences, an object that covers this fraction of the image has the score 0.5.
_HALF_SCORE_AREA_FRACTION = 0.005


def find_region_objects(
    is_class: NDArray[np.bool_],
    class_index: int,
    depth_m: DepthMap | None,
    mask_confidence: NDArray[np.float32] | None,
    *,
    is_measured: bool,
) -> Detections:
    """Return the objects among the (H, W) pixels `is_class`, with disjoint masks and the class `class_index`.

    `depth_m` may have any scale. `mask_confidence` is the top class's probability, at any resolution.
    """
    height, width = is_class.shape
    stride = math.ceil(math.sqrt(is_class.size / GRID_PIXEL_COUNT))
    samples = np.ix_(_compute_cell_centers(height, stride), _compute_cell_centers(width, stride))
    is_class_cell = is_class[samples]
    max_step = _MEASURED_EDGE_STEP if is_measured else _ESTIMATED_EDGE_STEP
    labels = label_objects(is_class_cell, None if depth_m is None else depth_m[samples], max_step)
    scores = _compute_scores(labels, mask_confidence)[1:].astype(np.float32)
    # A cell whose center has another class can still contain pixels of the object beside it.
    adjacent_labels = cv2.dilate(labels.astype(np.float32), np.ones((3, 3), np.uint8)).astype(np.int32)
    labels = np.where(is_class_cell, labels, adjacent_labels)
    masks = tuple(_upsample_labels(labels, stride, is_class))
    boxes_xyxy = np.array([mask.box for mask in masks], np.float32).reshape(-1, 4)
    detections = Detections(boxes_xyxy, np.full(len(masks), class_index), scores, masks)
    return detections.select(np.argsort(-scores, kind="stable").tolist())


def _upsample_labels(labels: Labels, stride: int, is_class: NDArray[np.bool_]) -> Iterator[Bitmap]:
    """Yield, for each label from 1, the pixels `is_class` in its cells of `stride` x `stride` pixels."""
    for label, (rows, columns) in find_label_windows(labels).items():
        top = rows.start * stride
        left = columns.start * stride
        class_pixels = is_class[top : rows.stop * stride, left : columns.stop * stride]
        height, width = class_pixels.shape
        cell_pixels = (labels[rows, columns] == label).repeat(stride, axis=1).repeat(stride, axis=0)
        yield Bitmap(class_pixels & cell_pixels[:height, :width], left, top).trim_margins()


def _compute_cell_centers(length: int, stride: int) -> NDArray[np.intp]:
    """Return the central pixel of each run of `stride` pixels along an axis. The last run may be shorter."""
    return np.minimum(np.arange(0, length, stride) + stride // 2, length - 1)


def _compute_scores(labels: Labels, mask_confidence: NDArray[np.float32] | None) -> NDArray:
    """Return each label's score: from its mean confidence, or without `mask_confidence` from its area."""
    areas = np.bincount(labels.ravel())
    if mask_confidence is None:
        return areas / (areas + _HALF_SCORE_AREA_FRACTION * labels.size)
    confidence = cv2.resize(mask_confidence, labels.shape[::-1])
    mean_confidences = np.bincount(labels.ravel(), confidence.ravel()) / areas.clip(min=1)
    return mean_confidences**_SCORE_EXPONENT
