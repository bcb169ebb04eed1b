"""Matches the reported objects to the annotated ones, and counts which classes are confused."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from depthfuse.metrics.detection import FALSE_POSITIVE, match_voc
from depthfuse.metrics.overlap import compute_box_overlaps
from depthfuse.structures import BoxAnnotations, DetectedObject


class ObjectMatches(NamedTuple):
    """The result of matching one frame's objects."""

    by_target: dict[int, DetectedObject]  # by the index of the target, whose class may differ
    unmatched: list[DetectedObject]


def match_objects(objects: Sequence[DetectedObject], targets: BoxAnnotations) -> ObjectMatches:
    """Match `objects`, sorted by descending score, by the VOC rule: first within classes, then the rest across classes.

    An object that matches a crowd is in neither part of the result.
    """
    boxes_xyxy = np.array([item.box for item in objects]).reshape(-1, 4)
    iou = compute_box_overlaps(boxes_xyxy, targets.boxes_xyxy).compute_iou()
    is_same_class = np.array([item.class_index for item in objects])[:, None] == targets.class_indices
    same_class_status, same_class_indices = match_voc(iou * is_same_class, targets.is_crowd)
    is_unmatched = same_class_status == FALSE_POSITIVE
    is_candidate = is_unmatched[:, None] & (same_class_indices < 0) & ~is_same_class
    other_class_status, other_class_indices = match_voc(iou * is_candidate, targets.is_crowd)
    is_unmatched &= other_class_status == FALSE_POSITIVE
    object_indices = np.maximum(same_class_indices, other_class_indices).tolist()
    return ObjectMatches(
        by_target={target_index: objects[index] for target_index, index in enumerate(object_indices) if index >= 0},
        unmatched=[objects[index] for index in np.flatnonzero(is_unmatched).tolist()],
    )


class BoxConfusionMatrix:
    """Counts objects by annotated and predicted class. The index `len(class_names)` is the background."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self._class_names = class_names
        self._counts: Counter[tuple[int, int]] = Counter()  # sparse, because a dataset may have thousands of classes

    def update(self, matches: ObjectMatches, targets: BoxAnnotations) -> None:
        """Add one frame."""
        background_index = len(self._class_names)
        for target_index in np.flatnonzero(~targets.is_crowd).tolist():
            item = matches.by_target.get(target_index)
            predicted_index = background_index if item is None else item.class_index
            self._counts[int(targets.class_indices[target_index]), predicted_index] += 1
        self._counts.update((background_index, item.class_index) for item in matches.unmatched)

    def merge(self, other: BoxConfusionMatrix) -> None:
        """Add the frames of `other`."""
        self._counts.update(other._counts)

    def compute(self) -> list[dict[str, Any]]:
        """Return the cells that are not 0, row by row. The name of the background is None."""
        names = [*self._class_names, None]
        return [
            {"annotated": names[row], "predicted": names[column], "count": count}
            for (row, column), count in sorted(self._counts.items())
        ]
