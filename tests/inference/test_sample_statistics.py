"""The rule that separates an object's surface from other depths under its mask."""

import numpy as np
import pytest

from depthfuse.inference.geometry.sample_statistics import find_surface_ranges

MAX_RATIO = 1.1


def find_range(*segments, is_selected=True):
    """Return the range of 512 samples, which are `count` evenly spaced depths for each (near, far, count)."""
    depth_m = np.concatenate([np.linspace(*segment, dtype=np.float32) for segment in segments])[None]
    near_m, far_m = find_surface_ranges(depth_m, np.broadcast_to(is_selected, (1, 512)), np.float32([[MAX_RATIO]]))
    return near_m.item(), far_m.item()


def test_continuous_surface_loses_one_percent_at_each_end():
    assert find_range((1, 1.511, 512)) == pytest.approx((1.005, 1.506))


def test_gaps_on_both_sides_of_the_median_end_the_surface():
    assert find_range((0.5, 0.6, 150), (1, 1.1, 212), (3, 3.1, 150)) == pytest.approx((1, 1.1))


def test_unselected_samples_do_not_fill_a_gap():
    is_selected = (np.arange(512) < 300) | (np.arange(512) >= 362)
    assert find_range((1, 1, 300), (1, 2, 62), (2, 2, 150), is_selected=is_selected) == (1, 1)


def test_sparse_floor_that_adjoins_the_object_is_removed():
    _, far_m = find_range((1, 1.1, 462), (1.1, 2, 50))  # no two neighbors differ by MAX_RATIO
    assert far_m == pytest.approx(1.1, abs=0.01)


def test_sparse_part_loses_at_most_a_fifth_of_the_samples():
    _, far_m = find_range((1, 1.1, 312), (1.1, 5.08, 200))
    assert far_m >= 1.1 + 0.02 * (0.8 * 512 - 312)
