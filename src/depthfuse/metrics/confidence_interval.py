"""The confidence interval of a difference between two models' scores, over both seeds and evaluation frames."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

MIN_GROUP_COUNT = 3


def compute_half_width(
    differences: NDArray, jackknife_differences: NDArray, labeled_group_count: int, confidence: float
) -> float | None:
    """Return the half-width of the interval around the mean of `differences`, or None for too few labeled groups.

    `differences` is (seeds,). `jackknife_differences` is (seeds, groups), each computed without one group of frames.
    The variance over seeds and the jackknife variance each get their own t quantile (Banerjee, 1961), which is
    conservative for any number of seeds.
    """
    if labeled_group_count < MIN_GROUP_COUNT:
        return None
    seed_count, group_count = jackknife_differences.shape
    seed_variance = differences.var(ddof=1) / seed_count
    jackknife_variance = (group_count - 1) * jackknife_differences.mean(0).var()
    degrees_of_freedom = np.array([seed_count - 1, labeled_group_count - 1])
    quantiles = stdtrit(degrees_of_freedom, (1 + confidence) / 2)
    return math.sqrt(quantiles**2 @ np.array([seed_variance, jackknife_variance]))
