"""Instance maps, and the pasting of objects in depth order."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from depthfuse.models.vit.config import VIT_GRID
from depthfuse.structures import Bitmap, BoxAnnotations, Frame
from depthfuse.training.augmentation import CLASS_COLUMN, add_instance_map, build_sample, sample_random_view
from depthfuse.training.instance_maps import UNKNOWN_INSTANCE, render_instance_map
from depthfuse.training.object_pasting import paste_objects

SEEDS = st.integers(0, 1000)
SHAPE = (120, 160)
COLORS = ((200, 0, 0), (0, 200, 0), (0, 0, 200))  # by class index
FLOOR_DEPTH_M = np.linspace(4, 1, SHAPE[0], dtype=np.float32)  # by row


def build_frame(*objects):
    """Return a floor with upright rectangles, each given as (class index, x1, y1, x2, y2) from far to near."""
    rgb = np.zeros((*SHAPE, 3), np.uint8)
    depth_m = np.repeat(FLOOR_DEPTH_M[:, None], SHAPE[1], axis=1)
    mask = np.zeros(SHAPE, np.int16)
    masks = []
    for class_index, x1, y1, x2, y2 in objects:
        rgb[y1:y2, x1:x2] = COLORS[class_index]
        depth_m[y1:y2, x1:x2] = FLOOR_DEPTH_M[y2 - 1]
        mask[y1:y2, x1:x2] = class_index + 1
        masks.append(Bitmap(np.ones((y2 - y1, x2 - x1), bool), x1, y1))
    values = np.array(objects)
    boxes = BoxAnnotations(values[:, 1:].astype(np.float32), values[:, 0], np.zeros(len(objects), bool), tuple(masks))
    return Frame(rgb, depth_m, mask=mask, boxes=boxes)


FRAME = build_frame((0, 60, 40, 100, 80))
SOURCE = build_frame((1, 10, 10, 50, 50), (2, 100, 60, 130, 110))


def paste_random_objects(seed):
    return paste_objects(FRAME, [SOURCE], np.random.default_rng(seed))


@given(SEEDS)
def test_each_mask_covers_its_own_color_and_semantic_class(seed):
    frame = paste_random_objects(seed)
    for mask, class_index in zip(frame.boxes.masks, frame.boxes.class_indices, strict=True):
        assert (frame.rgb[mask.window][mask.pixels].argmax(1) == class_index).all()
        assert (frame.mask[mask.window][mask.pixels] == class_index + 1).all()


@given(SEEDS)
def test_masks_are_disjoint_and_cover_all_objects(seed):
    frame = paste_random_objects(seed)
    mask_counts = np.sum([mask.expand_to(SHAPE) for mask in frame.boxes.masks], axis=0)
    np.testing.assert_array_equal(mask_counts, frame.rgb.any(axis=2))


@given(SEEDS)
def test_boxes_bound_the_visible_masks(seed):
    frame = paste_random_objects(seed)
    for mask, box in zip(frame.boxes.masks, frame.boxes.boxes_xyxy, strict=True):
        rows, columns = mask.expand_to(SHAPE).nonzero()
        assert box.tolist() == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def test_objects_are_pasted_both_behind_and_in_front_but_never_over_a_nearer_object():
    original_pixels = FRAME.mask == 1
    frames = [paste_random_objects(seed) for seed in range(30)]
    depth_ratios = np.concatenate([frame.depth_m[original_pixels] / FLOOR_DEPTH_M[79] for frame in frames])
    assert depth_ratios.min() < 0.9
    assert depth_ratios.max() == pytest.approx(1, abs=0.05)
    assert any((frame.depth_m[frame.mask > 1] > 1.2 * FLOOR_DEPTH_M[79]).any() for frame in frames)


def test_pasting_changes_neither_the_frame_nor_its_sources():
    paste_random_objects(0)
    np.testing.assert_array_equal(FRAME.rgb, build_frame((0, 60, 40, 100, 80)).rgb)


def test_frames_without_depth_or_semantic_masks_get_objects():
    frame, source = (replace(frame, depth_m=None, mask=None) for frame in (FRAME, SOURCE))
    result = paste_objects(frame, [source], np.random.default_rng(0))
    assert len(result.boxes.masks) > 1
    assert result.depth_m is None


def test_frame_with_an_object_that_has_no_mask_is_unchanged():
    frame = replace(FRAME, boxes=replace(FRAME.boxes, masks=(None,)))
    assert paste_objects(frame, [SOURCE], np.random.default_rng(0)) is frame


def test_smaller_mask_covers_a_larger_one():
    boxes = build_frame((0, 70, 50, 80, 60), (1, 60, 40, 100, 80)).boxes
    assert render_instance_map(boxes, SHAPE)[55, [10, 65, 75]].tolist() == [-1, 1, 0]


def test_crowds_and_boxes_without_masks_are_unknown():
    boxes = replace(SOURCE.boxes, masks=(None, SOURCE.boxes.masks[1]), is_crowd=np.array([False, True]))
    np.testing.assert_array_equal(render_instance_map(boxes, SHAPE) == UNKNOWN_INSTANCE, SOURCE.mask > 0)


@given(SEEDS)
def test_instance_map_indexes_the_boxes_that_remain_in_a_crop(seed):
    view = sample_random_view(SHAPE, (6, 8), 3, np.random.default_rng(seed))
    sample = build_sample(SOURCE, view, (6, 8), VIT_GRID)
    add_instance_map(sample, SOURCE, view)
    mask_values = np.append(sample["boxes"][:, CLASS_COLUMN] + 1, 0)  # NO_INSTANCE selects the last one
    agreement = mask_values[sample["instance_map"][::2, ::2]] == sample["mask"].numpy()
    assert agreement.mean() > 0.93  # the two resolutions sample different pixels at an edge
