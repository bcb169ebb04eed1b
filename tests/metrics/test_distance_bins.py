"""Metrics by distance, compared with a hand calculation."""

import numpy as np

from depthfuse.metrics.distance_bins import DistanceBinnedMetrics


def test_each_distance_bin_is_evaluated_separately():
    # Three vertical stripes: invalid depth, 1.2 m and 5 m. Class 1 is missed in the last stripe.
    depth_m = np.tile(np.float32([0, 1.2, 5]).repeat(30), (30, 1))
    target = np.zeros((30, 90), np.int32)
    target[15:] = 1
    predicted = np.zeros_like(target)
    predicted[15:, :60] = 1

    metrics = DistanceBinnedMetrics(class_count=2)
    metrics.update_mask(predicted, target, depth_m)
    metrics.update_depth(depth_m + 0.6, depth_m)
    metrics.update_objects([1.2, 1.4, 5, 99], np.float32([0.3, 0.29, -1, 1]))

    keys = ("from_m", "to_m", "pixel_share", "miou", "pixel_accuracy", "objects", "recall", "rel")
    assert [[row[key] for key in keys] for row in metrics.compute(conf=0.3)] == [
        [1, 1.5, 0.5, 1, 1, 2, 0.5, 0.5],
        [4, 6, 0.5, 0.25, 0.5, 1, 0, 0.12],
        [80, None, 0, None, None, 1, 1, None],
    ]
