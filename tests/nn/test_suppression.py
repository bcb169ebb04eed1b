"""Tests of the suppression of duplicate boxes and masks, and of the instance map."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torchvision.ops import batched_nms

from depthfuse.inference.graph_detections import add_alternatives, read_detections, split_instance_map
from depthfuse.nn.network import BoxCandidates
from depthfuse.nn.postprocessing import compute_mask_confidence, decode_instance_map
from depthfuse.nn.suppression import find_distinct_masks, suppress_boxes


def build_logits(*column_ranges):
    """Return (N, 4, 10) logits that are 5 within each (start, stop) range of columns, and otherwise -5."""
    logits = torch.full((len(column_ranges), 4, 10), -5.0)
    for index, (start, stop) in enumerate(column_ranges):
        logits[index, :, start:stop] = 5
    return logits


@pytest.mark.parametrize("iou_threshold", [0.1, 0.4, 0.9])
def test_box_suppression_matches_torchvision(iou_threshold):
    generator = torch.Generator().manual_seed(0)
    corners = 0.5 * torch.rand(30, 2, generator=generator)
    boxes = torch.cat([corners, corners + 0.2 + 0.3 * torch.rand(30, 2, generator=generator)], dim=1)
    scores = 0.1 + 0.9 * torch.rand(3, 30, generator=generator)
    expected = batched_nms(boxes.repeat(3, 1), scores.flatten(), torch.arange(90) // 30, iou_threshold)
    selected = suppress_boxes(BoxCandidates(scores, boxes), torch.tensor([iou_threshold]))
    assert (30 * selected.class_indices + selected.candidate_indices).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("column_ranges", "expected"),
    [
        ([(0, 5), (0, 4), (5, 10)], [0, 2]),
        ([(0, 5), (4, 10)], [0, 1]),
        ([(0, 4), (4, 8), (0, 9)], [0, 1]),
        ([(0, 6), (0, 10), (6, 10), (6, 9)], [0, 2]),
        ([(0, 0), (2, 3)], [1]),
        ([], []),
    ],
    ids=["duplicate", "small overlap", "union of two objects", "under a suppressed mask", "empty mask", "no masks"],
)
def test_mask_that_earlier_masks_mostly_cover_is_suppressed(column_ranges, expected):
    assert find_distinct_masks(build_logits(*column_ranges)).nonzero()[:, 0].tolist() == expected


def test_contested_pixels_belong_to_the_object_with_the_higher_score():
    instance_map = decode_instance_map(build_logits((0, 5), (3, 8)), torch.tensor([0.9, 0.6]), 4, 10)
    assert instance_map[0].tolist() == [0, 0, 0, 0, 0, 1, 1, 1, -1, -1]


def test_objects_below_the_default_confidence_do_not_change_the_masks_of_the_others():
    logits = 5 * torch.randn(6, 9, 12, generator=torch.Generator().manual_seed(0))
    scores = torch.tensor([0.9, 0.6, 0.5, 0.49, 0.3, 0.1])
    instance_map = decode_instance_map(logits, scores, 90, 120)
    expected = decode_instance_map(logits[:3], scores[:3], 90, 120)
    assert torch.equal(instance_map.where(instance_map < 3, -1), expected)
    assert instance_map.max() >= 3


def test_instance_map_without_objects_is_background():
    assert decode_instance_map(build_logits(), torch.zeros(0), 8, 20).unique().tolist() == [-1]


def test_mask_confidence_is_the_largest_softmax_probability():
    logits = 50 * torch.randn(1, 5, 3, 4, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(compute_mask_confidence(logits), logits.softmax(1).amax(1)[0])


@given(arrays(np.int32, st.tuples(st.integers(1, 6), st.integers(1, 6)), elements=st.integers(-1, 3)))
def test_split_masks_equal_the_pixels_of_each_index(instance_map):
    masks = [mask.expand_to(instance_map.shape) for mask in split_instance_map(instance_map, 4)]
    np.testing.assert_array_equal(masks, instance_map == np.arange(4)[:, None, None])


def read_outputs(instance_map, classes, is_box_only=(False, False)):
    """Return the detections of a graph whose regressed boxes are all equal."""
    outputs = {
        "corners": np.tile([0, 0, 9, 9], (len(classes), 1)),
        "classes": np.array(classes),
        "scores": np.linspace(0.9, 0.5, len(classes)),
        "instances": np.array(instance_map),
    }
    return read_detections(outputs, is_box_only)


def test_box_of_an_instance_is_the_mean_of_the_regressed_box_and_the_mask_bounds():
    assert read_outputs([[-1, -1, -1], [-1, 0, 0]], [0]).boxes_xyxy.tolist() == [[0.5, 0.5, 6, 5.5]]


def test_detection_without_any_pixel_is_omitted():
    assert read_outputs([[-1, 1]], [0, 1]).class_indices.tolist() == [1]


def test_box_only_class_keeps_its_regressed_box_without_duplicates():
    detections = read_outputs([[-1, 1]], [1, 0, 1], is_box_only=(False, True))
    assert detections.boxes_xyxy.tolist() == [[0, 0, 9, 9], [0.5, 0, 5.5, 5]]
    assert detections.masks[0] is None


def test_add_alternatives_excludes_same_class_duplicates():
    detections = read_outputs(np.zeros((9, 9), int), [0])
    top_boxes = [
        [0, 0, 9, 9, 0, 0.9],  # the detection itself
        [0, 0, 9, 9, 1, 0.6],  # its second-best class
        [0, 0, 9, 8, 1, 0.5],  # a duplicate of that
        [20, 0, 29, 9, 0, 0.01],
        [40, 0, 49, 9, 0, 0],  # padding
    ]
    complete = add_alternatives(detections, np.array(top_boxes, np.float32))
    assert complete.scores.tolist() == pytest.approx([0.9, 0.6, 0.01])
    assert [mask is not None for mask in complete.masks] == [True, False, False]


def test_alternatives_never_displace_a_detection_from_a_full_list():
    detections = read_outputs([[0]], [0])
    top_boxes = np.array([[10 * index, 0, 10 * index + 9, 9, 1, 0.95] for index in range(200)], np.float32)
    complete = add_alternatives(detections, top_boxes)
    assert complete.class_indices.tolist() == [1] * 99 + [0]
