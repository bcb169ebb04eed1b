"""Selective search."""

import numpy as np
import pytest
import torch
from skimage import data
from torchvision.ops import box_iou

from depthfuse.models.cao.selective_search import merge_regions, run_selective_search


@pytest.fixture(scope="module")
def proposals():
    """Return 100 proposals for an image of 600x400 pixels."""
    return run_selective_search(data.coffee(), 100)


def test_most_similar_neighbors_merge_first():
    labels = np.repeat([[0, 0, 1, 1, 2, 2, 3, 3]], 2, axis=0)
    histograms = np.array([[1, 0], [0.3, 0.7], [0.2, 0.8], [0, 1]], np.float32)
    assert merge_regions(labels, histograms)[4:].tolist() == [[2, 0, 6, 2], [2, 0, 8, 2], [0, 0, 8, 2]]


def test_two_color_object_and_its_parts_are_proposed():
    rgb = np.full((480, 640, 3), 128, np.uint8)
    rgb[100:300, 200:300] = 220, 30, 30
    rgb[100:300, 300:400] = 200, 60, 20
    rgb[350:450, 40:120] = 0, 0, 255
    objects = torch.tensor([[200, 100, 400, 300], [200, 100, 300, 300], [40, 350, 120, 450]])
    best_ious = box_iou(objects, torch.from_numpy(run_selective_search(rgb, 2000))).amax(1)
    assert best_ious.min() > 0.75


def test_requested_number_of_proposals_is_returned(proposals):
    assert proposals.shape == (100, 4)


def test_proposals_are_deterministic(proposals):
    np.testing.assert_array_equal(run_selective_search(data.coffee(), 100), proposals)


def test_proposals_are_inside_the_image(proposals):
    np.testing.assert_array_equal(proposals, proposals.clip(0, (600, 400, 600, 400)))


def test_proposals_have_positive_sides(proposals):
    np.testing.assert_array_less(proposals[:, :2], proposals[:, 2:])


@pytest.mark.parametrize(("height", "width"), [(1, 1), (2, 900), (50, 50)])
def test_uniform_image_is_one_region(height, width):
    assert run_selective_search(np.zeros((height, width, 3), np.uint8), 10).tolist() == [[0, 0, width, height]]
