"""Metrics that are binned by the measured distance of pixels and objects."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthfuse.metrics.detection import SCORE_LEVEL_COUNT, quantize_scores
from depthfuse.structures import DepthMap, Mask

BIN_EDGES_M = (0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 12, 20, 40, 80)  # lower edges; the last bin is unbounded

_BIN_COUNT = len(BIN_EDGES_M)
_SUBSAMPLE = np.s_[1::3, 1::3]


class DistanceBinnedMetrics:
    """Accumulates segmentation, detection and depth metrics per bin. Pixels are subsampled with a stride of 3."""

    def __init__(self, class_count: int) -> None:
        # (bins, classes + 1). The last column is the background that the model has no class for.
        self._target_pixel_counts = np.zeros((_BIN_COUNT, class_count + 1))
        self._predicted_pixel_counts = np.zeros((_BIN_COUNT, class_count + 1))
        self._correct_pixel_counts = np.zeros((_BIN_COUNT, class_count + 1))
        # Column 0 counts the unmatched objects, and column 1 + n those that are matched with a score of n hundredths.
        self._object_counts = np.zeros((_BIN_COUNT, 1 + SCORE_LEVEL_COUNT))
        self._depth_pixel_counts = np.zeros(_BIN_COUNT)
        self._relative_error_sums = np.zeros(_BIN_COUNT)

    def update_mask(self, predicted: Mask, target: Mask, depth_m: DepthMap) -> None:
        """Add the pixels of one frame that are labeled and have valid depth."""
        is_valid = (target[_SUBSAMPLE] >= 0) & (depth_m[_SUBSAMPLE] > 0)
        predicted_classes = predicted[_SUBSAMPLE][is_valid]
        target_classes = target[_SUBSAMPLE][is_valid]
        row_offsets = _get_bin_indices(depth_m[_SUBSAMPLE][is_valid]) * self._target_pixel_counts.shape[1]
        predicted_indices = row_offsets + predicted_classes
        _increment_counts(self._target_pixel_counts, row_offsets + target_classes)
        _increment_counts(self._predicted_pixel_counts, predicted_indices)
        _increment_counts(self._correct_pixel_counts, predicted_indices[predicted_classes == target_classes])

    def update_objects(self, distances_m: Sequence[float], matched_scores: NDArray) -> None:
        """Add target objects, each with its distance and the score of its matched detection, or -1."""
        np.add.at(self._object_counts, (_get_bin_indices(distances_m), quantize_scores(matched_scores) + 1), 1)

    def update_depth(self, estimated_m: DepthMap, target_m: DepthMap) -> None:
        """Add the pixels of one frame that have valid target depth."""
        is_valid = target_m[_SUBSAMPLE] > 0
        target = target_m[_SUBSAMPLE][is_valid]
        estimate = estimated_m[_SUBSAMPLE][is_valid]
        bin_indices = _get_bin_indices(target)
        self._depth_pixel_counts += np.bincount(bin_indices, minlength=_BIN_COUNT)
        self._relative_error_sums += np.bincount(bin_indices, np.abs(estimate / target - 1), _BIN_COUNT)

    def merge(self, other: DistanceBinnedMetrics) -> None:
        """Add the frames of `other`."""
        self._target_pixel_counts += other._target_pixel_counts
        self._predicted_pixel_counts += other._predicted_pixel_counts
        self._correct_pixel_counts += other._correct_pixel_counts
        self._object_counts += other._object_counts
        self._depth_pixel_counts += other._depth_pixel_counts
        self._relative_error_sums += other._relative_error_sums

    def compute(self, conf: float) -> list[dict[str, Any]]:
        """Return one row for each bin that has pixels or objects. Recall is at the score threshold `conf`."""
        labeled_counts = self._target_pixel_counts[:, :-1].sum(1)
        pixel_counts = labeled_counts if labeled_counts.any() else self._depth_pixel_counts
        upper_edges_m = (*BIN_EDGES_M[1:], None)
        first_recalled_column = round(100 * conf) + 1
        rows = []
        for index in np.flatnonzero(pixel_counts + self._object_counts.sum(1)).tolist():
            object_counts = self._object_counts[index]
            rows.append(
                {
                    "from_m": BIN_EDGES_M[index],
                    "to_m": upper_edges_m[index],
                    "pixel_share": _compute_ratio(pixel_counts[index], pixel_counts.sum()),
                    **self._compute_mask_metrics(index),
                    "objects": int(object_counts.sum()),
                    "recall": _compute_ratio(object_counts[first_recalled_column:].sum(), object_counts.sum()),
                    "rel": _compute_ratio(self._relative_error_sums[index], self._depth_pixel_counts[index]),
                }
            )
        return rows

    def _compute_mask_metrics(self, bin_index: int) -> dict[str, float | None]:
        """Return the mIoU and the pixel accuracy of one bin. Both are None if it has no labeled pixel."""
        target_counts = self._target_pixel_counts[bin_index, :-1]
        predicted_counts = self._predicted_pixel_counts[bin_index, :-1]
        correct_counts = self._correct_pixel_counts[bin_index, :-1]
        unions = np.maximum(target_counts + predicted_counts - correct_counts, 1)
        ious = (correct_counts / unions)[target_counts > 0]
        return {
            "miou": _compute_ratio(ious.sum(), ious.size),
            "pixel_accuracy": _compute_ratio(correct_counts.sum(), target_counts.sum()),
        }


def _get_bin_indices(depth_m: NDArray | Sequence[float]) -> NDArray[np.intp]:
    return np.searchsorted(BIN_EDGES_M, depth_m, "right") - 1


def _increment_counts(counts: NDArray, flat_indices: NDArray) -> None:
    """Add 1 to `counts` at each of `flat_indices`, in place. An index may repeat."""
    counts += np.bincount(flat_indices, minlength=counts.size).reshape(counts.shape)


def _compute_ratio(numerator: float, denominator: float) -> float | None:
    """Return the ratio rounded to 4 decimals, or None if `denominator` is 0."""
    return round(float(numerator / denominator), 4) if denominator else None
