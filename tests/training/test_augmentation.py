"""The views of a frame, and the augmentation of measured depth."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scenes import generate_scene

from depthfuse.config.input_grid import CNN_GRID
from depthfuse.models.vit.config import VIT_GRID
from depthfuse.structures import IGNORE_INDEX, BoxAnnotations, Frame
from depthfuse.training.augmentation import build_sample, get_full_view, sample_random_view, unpack_boxes
from depthfuse.training.depth_augmentation import augment_depth

GRID = (12, 16)
SEEDS = st.integers(0, 1000)
IMAGE_SIZES = st.sampled_from([(224, 168), (300, 120), (150, 240)])


def generate_frame(seed, width, height):
    rgb, depth_mm, mask, coco_boxes = generate_scene(seed, width, height)
    boxes_xyxy = np.array([box["bbox"] for box in coco_boxes], np.float32)
    boxes_xyxy[:, 2:] += boxes_xyxy[:, :2]
    boxes = BoxAnnotations(boxes_xyxy, class_indices=np.array([0, 1]), is_crowd=np.zeros(2, bool))
    return Frame(rgb, (depth_mm / 1000).astype(np.float32), mask=mask.astype(np.int16), boxes=boxes)


def generate_random_sample(seed, image_size):
    """Return a random view of a scene, and its sample."""
    frame = generate_frame(seed, *image_size)
    view = sample_random_view(frame.rgb.shape, GRID, 1.3, np.random.default_rng(seed))
    return view, build_sample(frame, view, GRID, VIT_GRID)


def compute_bounding_box(mask):
    """Return the normalized xyxy box of an (H, W) boolean `mask`."""
    rows, columns = mask.nonzero().T.tolist()
    height, width = mask.shape
    return [min(columns) / width, min(rows) / height, (max(columns) + 1) / width, (max(rows) + 1) / height]


@given(SEEDS, IMAGE_SIZES)
def test_depth_stays_aligned_with_the_mask(seed, image_size):
    view, sample = generate_random_sample(seed, image_size)
    class_depths_m = torch.tensor([4.0, 2.5, 1.0, 0.0])  # IGNORE_INDEX selects the last one
    torch.testing.assert_close(sample["depth_m"][0] * view.zoom, class_depths_m[sample["mask"].long()])


@given(SEEDS, IMAGE_SIZES)
def test_boxes_stay_aligned_with_the_mask_and_the_image(seed, image_size):
    _, sample = generate_random_sample(seed, image_size)
    targets = unpack_boxes(sample["boxes"])
    for box_xyxy, class_index in zip(targets.boxes_xyxy.tolist(), targets.class_indices.tolist(), strict=True):
        assert compute_bounding_box(sample["mask"] == class_index + 1) == pytest.approx(box_xyxy, abs=1 / 48)
        if class_index == 0:
            is_red = sample["rgb"][0].int() - sample["rgb"][1] > 60
            assert compute_bounding_box(is_red) == pytest.approx(box_xyxy, abs=1.5 / 168)


def test_unpack_boxes_separates_ignored_regions():
    targets = unpack_boxes(torch.tensor([[0, 0, 0.5, 0.5, 3, 1], [0.25, 0.25, 1, 1, 2, 0]]))
    assert targets.boxes_xyxy.tolist() == [[0.25, 0.25, 1, 1]]
    assert targets.class_indices.tolist() == [2]
    assert targets.ignored_xyxy.tolist() == [[0, 0, 0.5, 0.5]]


def test_padding_is_ignored_and_has_invalid_depth():
    frame = generate_frame(0, 300, 100)
    sample = build_sample(frame, get_full_view(frame.rgb.shape, GRID), GRID, VIT_GRID)
    assert (sample["mask"][[0, -1]] == IGNORE_INDEX).all()
    assert not sample["depth_m"][0, [0, -1]].any()
    assert (sample["mask"][24] != IGNORE_INDEX).all()


@given(SEEDS)
def test_crop_without_zoom_copies_the_frames_pixels(seed):
    frame = generate_frame(seed, 256, 128)
    view = sample_random_view(frame.rgb.shape, (4, 8), 1, np.random.default_rng(seed), crop=(2, 3))
    expected = frame.depth_m[view.top : view.top + 64, view.left : view.left + 96]
    if view.flip:
        expected = expected[:, ::-1]
    np.testing.assert_array_equal(build_sample(frame, view, (2, 3), CNN_GRID)["depth_m"][0], expected)


@pytest.fixture(scope="module")
def depth_ratios():
    """Return (400, H, W) ratios of augmented to original depth, which are 0 at invalid pixels."""
    torch.manual_seed(0)
    depth_m = 1 + torch.rand(400, 1, 24, 32)
    return (augment_depth(depth_m, max_invalid_fraction=0.8, drop_probability=0.25) / depth_m)[:, 0]


@pytest.fixture(scope="module")
def invalid_fractions(depth_ratios):
    return (depth_ratios == 0).float().mean((1, 2))


def test_depth_maps_are_dropped_with_the_given_probability(invalid_fractions):
    assert (invalid_fractions == 1).float().mean() == pytest.approx(0.25, abs=0.07)


def test_invalid_fractions_range_from_zero_to_the_maximum(invalid_fractions):
    assert invalid_fractions.min() == 0
    assert 0.7 < invalid_fractions[invalid_fractions < 1].max() <= 0.8


def test_depth_noise_is_below_20_percent(depth_ratios):
    assert (depth_ratios[depth_ratios > 0] - 1).abs().max() < 0.2
