"""Semantic segmentation metrics: IoU per class, mIoU and pixel accuracy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthfuse.structures import Mask

CITYSCAPES_KEYS = ("iou_class", "iou_category", "mask_categories")


class ConfusionMatrix:
    """Pixel counts over all frames, indexed as `counts[target class, predicted class]`.

    The extra last row is for the target index `len(class_names)`: a background that the model has no class for. Any
    prediction there is a false positive.
    """

    def __init__(self, class_names: Sequence[str]) -> None:
        self.class_names = class_names
        self.counts = np.zeros((len(class_names) + 1, len(class_names)), np.int64)

    def update(self, predicted: Mask, target: Mask) -> float | None:
        """Add a frame and return its pixel accuracy, or None if it has no labeled pixel."""
        class_count = len(self.class_names)
        # IGNORE_INDEX is -1, so the offset of 1 puts unlabeled pixels in a first row, which is dropped.
        flat_indices = (target.astype(np.intp) + 1) * class_count + predicted
        counts = np.bincount(flat_indices.ravel(), minlength=(class_count + 2) * class_count)
        counts = counts.reshape(-1, class_count)[1:]
        self.counts += counts
        labeled_count = counts[:-1].sum()
        return float(counts.trace() / labeled_count) if labeled_count else None

    def merge(self, other: ConfusionMatrix) -> None:
        """Add the frames of `other`."""
        self.counts += other.counts

    def compute(self) -> dict[str, Any]:
        """Return the metrics. A class without labeled pixels has an IoU of None, and is excluded from `miou`.

        `miou_union` includes such a class with an IoU of 0 if it is predicted.
        """
        intersections = np.diag(self.counts)
        target_counts = self.counts[:-1].sum(1)
        predicted_counts = self.counts.sum(0)
        unions = target_counts + predicted_counts - intersections
        class_metrics = {}
        ious = []
        for index, name in enumerate(self.class_names):
            iou = float(intersections[index] / unions[index]) if target_counts[index] else None
            ious.append(iou)
            class_metrics[name] = {
                "iou": iou,
                "pixels": int(target_counts[index]),
                "predicted_pixels": int(predicted_counts[index]),
            }
        union_ious = [(iou or 0.0) for iou, union in zip(ious, unions, strict=True) if union]
        return {
            "miou": compute_mean_ignoring_none(ious),
            "miou_union": compute_mean_ignoring_none(union_ious) if target_counts.any() else None,
            "pixel_accuracy": float(intersections.sum() / target_counts.sum()) if target_counts.any() else None,
            "mask_classes": class_metrics,
        }

    def compute_cityscapes_metrics(self, categories: Mapping[str, Sequence[str]]) -> dict[str, Any]:
        """Return the Cityscapes benchmark's metrics, in which a class that is predicted but absent has an IoU of 0.

        `categories` maps each category to the names of the classes that it merges.
        """
        counts = self.counts[:-1]
        membership = np.array([[name in names for name in self.class_names] for names in categories.values()], np.int64)
        category_ious = _compute_ious(membership @ counts @ membership.T)
        return {
            "iou_class": compute_mean_ignoring_none(_compute_ious(counts)),
            "iou_category": compute_mean_ignoring_none(category_ious),
            "mask_categories": dict(zip(categories, category_ious, strict=True)),
        }


def _compute_ious(counts: NDArray) -> list[float | None]:
    """Return each class's IoU in a square confusion matrix, or None if the class is neither labeled nor predicted."""
    intersections = np.diag(counts)
    unions = counts.sum(0) + counts.sum(1) - intersections
    return [
        float(intersection / union) if union else None
        for intersection, union in zip(intersections, unions, strict=True)
    ]


def compute_mean_ignoring_none(values: Sequence[float | None]) -> float | None:
    """Return the mean of the values other than None, or None if there are none."""
    numbers = [value for value in values if value is not None]
    return float(np.mean(numbers)) if numbers else None
