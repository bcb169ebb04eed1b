"""The coverage of the confidence interval, by simulation with a true difference of 0."""

import numpy as np
import pytest

from depthfuse.metrics.confidence_interval import compute_half_width

GROUP_COUNT = 25


def simulate_coverage(seed_count, seed_std, group_std, interaction_std):
    """Return the fraction of 95% intervals that include 0, for noise per seed, per group and per pair of both."""
    rng = np.random.default_rng(0)
    includes_zero = []
    for _ in range(600):
        differences = (
            rng.normal(0, seed_std, (seed_count, 1))
            + rng.normal(0, group_std, GROUP_COUNT)
            + rng.normal(0, interaction_std, (seed_count, GROUP_COUNT))
        )
        leave_one_out = (differences.sum(1, keepdims=True) - differences) / (GROUP_COUNT - 1)
        half_width = compute_half_width(differences.mean(1), leave_one_out, GROUP_COUNT, 0.95)
        includes_zero.append(abs(differences.mean()) <= half_width)
    return np.mean(includes_zero)


@pytest.mark.parametrize("seed_count", [2, 5])
@pytest.mark.parametrize(("seed_std", "group_std"), [(1, 0), (0, 5)])
def test_coverage_is_nominal_with_one_source_of_noise(seed_count, seed_std, group_std):
    assert 0.93 < simulate_coverage(seed_count, seed_std, group_std, interaction_std=0) < 0.97


@pytest.mark.parametrize("seed_count", [2, 5])
@pytest.mark.parametrize("noise_stds", [(1, 5, 5), (0.3, 5, 0), (0, 0, 5)])
def test_coverage_is_at_least_nominal_with_mixed_noise(seed_count, noise_stds):
    assert simulate_coverage(seed_count, *noise_stds) > 0.93
