"""Depth metrics, compared with scikit-learn."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import mean_absolute_error, mean_absolute_percentage_error, root_mean_squared_error

from depthfuse.metrics.depth import DepthMetrics


def compute_reference_metrics(estimated_m, target_m):
    """Return one frame's metrics over its valid pixels, in float64."""
    target = target_m[target_m > 0].astype(float)
    estimate = estimated_m[target_m > 0].astype(float)
    log_ratios = np.array([abs(math.log(ratio, 1.25)) for ratio in target / estimate])
    return {
        **{f"delta{power}": np.mean(log_ratios < power) for power in (1, 2, 3)},
        "rel": mean_absolute_percentage_error(target, estimate),
        "log10": mean_absolute_error(np.log10(target), np.log10(estimate)),
        "rmse": root_mean_squared_error(target, estimate),
    }


@given(st.integers(0, 10_000))
def test_metrics_are_means_over_the_frames_with_valid_depth(seed):
    rng = np.random.default_rng(seed)
    metrics = DepthMetrics()
    references = []
    for invalid_fraction in (0.0, 0.7):
        target_m = (rng.uniform(0.5, 10, (8, 8)) * (rng.random((8, 8)) >= invalid_fraction)).astype(np.float32)
        estimated_m = rng.uniform(0.5, 10, (8, 8)).astype(np.float32)
        metrics.update(estimated_m, target_m)
        references.append(compute_reference_metrics(estimated_m, target_m))
    metrics.update(estimated_m, np.zeros_like(target_m))
    expected = {key: np.mean([reference[key] for reference in references]) for key in references[0]}
    assert metrics.compute() == pytest.approx(expected, rel=1e-4)
