"""Evaluates the objects that `predict` reports: their classes and their meters."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from depthfuse.metrics.detection import DetectionMetrics
from depthfuse.metrics.object_matching import BoxConfusionMatrix, match_objects
from depthfuse.metrics.object_meters import ObjectMeterMetrics, TrueMeters, compute_true_meters
from depthfuse.structures import Bitmap, BoxAnnotations, DetectedObject, Detections, Frame, get_box_slices


class ObjectEvaluator:
    """Accumulates the metrics that apply after duplicate suppression."""

    def __init__(self, box_classes: Sequence[str], mask_classes: Sequence[str]) -> None:
        self._box_classes = box_classes
        self._mask_classes = mask_classes
        self._class_agnostic = DetectionMetrics(["object"])
        self.confusion = BoxConfusionMatrix(box_classes)
        self._meters = ObjectMeterMetrics()

    def update(self, frame: Frame, detections: Detections, objects: Sequence[DetectedObject]) -> None:
        """Add a frame with box annotations, its `detections` of any score, and its `objects` above the threshold."""
        targets = frame.boxes
        assert targets is not None
        self._class_agnostic.update(_merge_classes(detections), _merge_classes(targets))
        matches = match_objects(objects, targets)
        self.confusion.update(matches, targets)
        for target_index, item in matches.by_target.items():
            if item.class_index != targets.class_indices[target_index]:
                continue
            if true_meters := _measure_target(frame, self._find_true_mask(frame, targets, target_index)):
                self._meters.update(item, true_meters)

    def merge(self, other: Self) -> None:
        """Add the frames of `other`."""
        self._class_agnostic.merge(other._class_agnostic)
        self.confusion.merge(other.confusion)
        self._meters.merge(other._meters)

    def compute_metrics(self) -> dict[str, Any]:
        """Return these entries of the scores. Without frames, their values are empty or None."""
        class_agnostic = self._class_agnostic.compute()
        return {
            "class_agnostic_ap": class_agnostic["ap"],
            "class_agnostic_ap50": class_agnostic["ap50"],
            "box_confusion": self.confusion.compute(),
            "object_meters": self._meters.compute(),
        }

    def _find_true_mask(self, frame: Frame, targets: BoxAnnotations, index: int) -> Bitmap | None:
        """Return a target's instance mask, or else the pixels in its box that have its class in the semantic mask."""
        if targets.masks is not None and targets.masks[index] is not None:
            return targets.masks[index]
        class_name = self._box_classes[targets.class_indices[index]]
        if frame.mask is None or class_name not in self._mask_classes:
            return None
        rows, columns = get_box_slices(targets.boxes_xyxy[index].clip(0).tolist())
        return Bitmap(frame.mask[rows, columns] == self._mask_classes.index(class_name), columns.start, rows.start)


def _measure_target(frame: Frame, mask: Bitmap | None) -> TrueMeters | None:
    """Return the true meters, or None if they are unknown or outside the depth limits, where none are reported."""
    depth_m = frame.sensor_depth_m
    if mask is None or depth_m is None or frame.depth_origin != "measured":
        return None
    true_meters = compute_true_meters(mask, depth_m, frame.camera)
    min_depth_m, max_depth_m = frame.depth_limits_m
    return true_meters if true_meters and min_depth_m <= np.float32(true_meters.distance_m) <= max_depth_m else None


def _merge_classes[T: (Detections, BoxAnnotations)](boxes: T) -> T:
    return replace(boxes, class_indices=np.zeros_like(boxes.class_indices))
