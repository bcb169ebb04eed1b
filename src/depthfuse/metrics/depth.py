"""The standard depth estimation metrics."""

from typing import Any

import numpy as np

from depthfuse.structures import DepthMap

DEPTH_KEYS = ("delta1", "delta2", "delta3", "rel", "log10", "rmse")


class DepthMetrics:
    """Computes each metric per frame, without scale alignment, and averages it over the frames."""

    def __init__(self) -> None:
        self._sums = np.zeros(len(DEPTH_KEYS))
        self.frame_count = 0

    def update(self, estimated_m: DepthMap, target_m: DepthMap) -> float | None:
        """Add a frame and return its delta1. A frame without a valid target pixel is skipped, and gives None."""
        is_valid = target_m > 0
        if not is_valid.any():
            return None
        estimate = estimated_m[is_valid]
        target = target_m[is_valid]
        ratio = np.maximum(estimate / target, target / estimate)
        error = np.abs(estimate - target)
        deltas = [np.count_nonzero(ratio < 1.25**power) / ratio.size for power in (1, 2, 3)]
        relative_error = (error / target).mean()
        log10_error = np.log10(ratio).mean()
        rmse = np.sqrt(np.square(error).mean())
        self._sums += [*deltas, relative_error, log10_error, rmse]
        self.frame_count += 1
        return float(deltas[0])

    def merge(self, other: DepthMetrics) -> None:
        """Add the frames of `other`."""
        self._sums += other._sums
        self.frame_count += other.frame_count

    def compute(self) -> dict[str, Any]:
        """Return the mean of each of DEPTH_KEYS, or None for each if there is no frame."""
        if not self.frame_count:
            return dict.fromkeys(DEPTH_KEYS)
        return dict(zip(DEPTH_KEYS, (self._sums / self.frame_count).tolist(), strict=True))
