"""Objects from the regions of a semantic class, on synthetic masks and depth maps."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from depthfuse.inference.region_objects import find_region_objects

SHAPE = (240, 320)
LEFT = np.s_[40:200, 60:150]
RIGHT = np.s_[40:200, 150:240]
BOTH = np.s_[40:200, 60:240]
BOTH_BOX = [60, 40, 240, 200]


def create_scene(left_m=2.0, right_m=2.0):
    """Return the class pixels and the depth of two adjacent rectangles, in front of a wall at 5 m."""
    is_class = np.zeros(SHAPE, bool)
    is_class[BOTH] = True
    depth_m = np.full(SHAPE, 5, np.float32)
    depth_m[LEFT] = left_m
    depth_m[RIGHT] = right_m
    return is_class, depth_m


def find_objects(is_class, depth_m, confidence=None, is_measured=True):
    return find_region_objects(is_class, 0, depth_m, confidence, is_measured=is_measured)


def find_boxes(is_class, depth_m, **options):
    return sorted(find_objects(is_class, depth_m, **options).boxes_xyxy.tolist())


def test_depth_edge_splits_a_region():
    assert find_boxes(*create_scene(2, 2.2)) == [[60, 40, 150, 200], [150, 40, 240, 200]]


@pytest.mark.parametrize(("is_measured", "expected_count"), [(True, 1), (False, 2)])
def test_smaller_step_is_an_edge_in_estimated_depth(is_measured, expected_count):
    assert len(find_boxes(*create_scene(2, 2.06), is_measured=is_measured)) == expected_count


@pytest.mark.parametrize("depth_m", [None, np.zeros(SHAPE, np.float32)])
def test_objects_without_depth_are_connected_regions(depth_m):
    is_class, _ = create_scene()
    is_class[:, 148:152] = False
    assert find_boxes(is_class, depth_m) == [[60, 40, 148, 200], [152, 40, 240, 200]]


def test_hole_does_not_split_an_object():
    is_class, depth_m = create_scene()
    depth_m[:, 120:180] = 0
    (mask,) = find_objects(is_class, depth_m).masks
    np.testing.assert_array_equal(mask.expand_to(SHAPE), is_class)


def test_hole_does_not_bridge_two_objects():
    is_class, depth_m = create_scene(2, 2.2)
    depth_m[:, 120:180] = 0
    assert find_boxes(is_class, depth_m) == [[60, 40, 150, 200], [150, 40, 240, 200]]


def test_sparse_depth_splits_a_region_at_its_edge_only():
    is_class, depth_m = create_scene(2, 3)
    depth_m *= np.random.default_rng(0).random(SHAPE) < 0.2
    assert len(find_boxes(is_class, depth_m)) == 2


def test_hole_does_not_split_a_slanted_plane():
    is_class, depth_m = create_scene()
    depth_m[BOTH] = 1 / np.linspace(1, 0.25, 180)
    depth_m[:, 120:180] = 0
    assert find_boxes(is_class, depth_m) == [BOTH_BOX]


def test_plane_at_a_grazing_angle_is_one_object():
    is_class, depth_m = create_scene()
    # A floor near the horizon, whose depth changes by 10% between its first two rows.
    depth_m[BOTH] = 100 / np.arange(10, 170)[:, None]
    assert find_boxes(is_class, depth_m) == [BOTH_BOX]


@pytest.mark.parametrize("occluder", [np.s_[:, 148:153], np.s_[118:123]], ids=["vertical", "horizontal"])
@pytest.mark.parametrize("has_object_class", [False, True])
def test_thin_occluder_does_not_split_an_object(occluder, has_object_class):
    is_class, depth_m = create_scene()
    depth_m[occluder] = 1
    is_class[occluder] &= has_object_class
    assert find_boxes(is_class, depth_m) == [BOTH_BOX]


@pytest.mark.parametrize(
    ("gap_width", "gap_depth_m", "right_m"),
    [(6, 5, 2), (6, 2, 2), (6, 0, 2), (6, 1, 3), (40, 1, 2)],
    ids=["background", "same depth", "hole", "different depths", "wide occluder"],
)
def test_other_gaps_separate_two_objects(gap_width, gap_depth_m, right_m):
    is_class, depth_m = create_scene(2, right_m)
    is_class[:, 150 : 150 + gap_width] = False
    depth_m[:, 150 : 150 + gap_width] = gap_depth_m
    assert len(find_boxes(is_class, depth_m)) == 2


def test_background_under_the_mask_is_not_an_object():
    is_class, depth_m = create_scene()
    is_class[36:204, 56:244] = True
    assert find_boxes(is_class, depth_m) == [BOTH_BOX]


def test_speck_is_not_an_object():
    is_class, depth_m = create_scene()
    is_class[10:18, 10:18] = True
    assert find_boxes(is_class, depth_m) == [BOTH_BOX]


def test_score_is_the_squared_mean_confidence():
    confidence = np.full((24, 32), 0.9, np.float32)
    confidence[:12] = 0.7
    assert find_objects(*create_scene(), confidence).scores == pytest.approx([0.64])


def test_score_without_confidence_is_half_at_half_a_percent_of_the_image():
    is_class = np.zeros(SHAPE, bool)
    is_class[:16, :24] = True
    assert find_objects(is_class, None).scores == pytest.approx([0.5])


def test_mask_of_a_large_image_has_its_resolution():
    rows, columns = np.ogrid[:1001, :1333]
    is_class = (rows - 900) ** 2 + (columns - 1200) ** 2 < 300**2
    (mask,) = find_objects(is_class, np.ones(is_class.shape, np.float32)).masks
    np.testing.assert_array_equal(mask.expand_to(is_class.shape), is_class)


def test_noisy_12_megapixel_mask_takes_linear_memory():
    rng = np.random.default_rng(0)
    is_class = rng.integers(100, size=(3000, 4000), dtype=np.uint8) < 59  # the percolation threshold
    depth_m = rng.random(is_class.shape, np.float32)
    tracemalloc.start()
    find_objects(is_class, depth_m)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 8 * is_class.size


@seed(0)
@settings(max_examples=40, deadline=None, database=None)
@given(st.integers(1, 6), st.integers(1, 6), st.integers(1, 20), st.integers(0, 1000))
def test_masks_are_disjoint_subsets_of_the_class(row_count, column_count, block_size, rng_seed):
    rng = np.random.default_rng(rng_seed)
    blocks = rng.integers((2, 4), size=(row_count, column_count, 2)).repeat(block_size, 0).repeat(block_size, 1)
    is_class = blocks[..., 0] > 0
    masks = find_objects(is_class, blocks[..., 1].astype(np.float32)).masks
    assert np.all(sum(mask.expand_to(is_class.shape).astype(int) for mask in masks) <= is_class)
