"""Selective search (Uijlings et al., 2013): object proposals from greedily merging the most similar regions."""

import heapq
import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
import scipy
import skimage
from numpy.typing import NDArray

from depthfuse.models.cao.region_statistics import (
    RegionLabels,
    compute_color_histograms,
    compute_histograms,
    find_adjacent_regions,
)
from depthfuse.structures import RgbImage

_COLOR_CONVERSIONS = (cv2.COLOR_RGB2HSV_FULL, cv2.COLOR_RGB2Lab)
_COLOR_BIN_COUNT = 25
_TEXTURE_BIN_COUNT = 10
_ORIENTATION_COUNT = 8
_MIN_BOX_SIDE = 0.02  # normalized


class _SearchSettings(NamedTuple):
    """The parameters of selective search that depend on the number of requested proposals."""

    max_pixels: int  # the image is reduced to this area
    scales: tuple[int, int]  # of the initial segmentations; also their minimum region sizes in pixels
    duplicate_iou: float  # a box that overlaps a better one by more than this is dropped


# A few proposals have a higher recall if they come from larger regions and overlap less.
_COARSE_SETTINGS = _SearchSettings(max_pixels=320 * 240, scales=(100, 250), duplicate_iou=0.6)
_FINE_SETTINGS = _SearchSettings(max_pixels=560 * 420, scales=(50, 100), duplicate_iou=0.8)
_MAX_COARSE_PROPOSAL_COUNT = 500


def run_selective_search(rgb: RgbImage, max_count: int) -> NDArray[np.float32]:
    """Return up to `max_count` xyxy boxes in pixels, best first, from the eight hierarchies of the fast mode."""
    settings = _COARSE_SETTINGS if max_count <= _MAX_COARSE_PROPOSAL_COUNT else _FINE_SETTINGS
    height, width = rgb.shape[:2]
    scale = min(1, math.sqrt(settings.max_pixels / (height * width)))
    reduced_size = max(2, round(scale * width)), max(2, round(scale * height))
    reduced_rgb = cv2.resize(rgb, reduced_size, interpolation=cv2.INTER_AREA)
    hierarchies = list(_generate_hierarchies(reduced_rgb, settings.scales))

    # A box's rank is its distance from the top of its hierarchy times a random factor, so small boxes are included too.
    rng = np.random.default_rng(0)
    ranks = np.concatenate([np.arange(len(boxes), 0, -1) * rng.random(len(boxes)) for boxes in hierarchies])
    normalized_boxes = np.concatenate(hierarchies) / (*reduced_size, *reduced_size)
    ranked_boxes = normalized_boxes[np.argsort(ranks)]
    short_sides = (ranked_boxes[:, 2:] - ranked_boxes[:, :2]).min(1)
    distinct_boxes = _suppress_duplicates(ranked_boxes[short_sides >= _MIN_BOX_SIDE], settings.duplicate_iou)
    return (distinct_boxes[:max_count] * (width, height, width, height)).astype(np.float32)


def _generate_hierarchies(rgb: NDArray, scales: tuple[int, ...]) -> Iterator[NDArray[np.float64]]:
    """Yield the boxes of one hierarchy for each color space, each of `scales` and each of two similarity measures."""
    for conversion in _COLOR_CONVERSIONS:
        image = cv2.cvtColor(rgb, conversion)
        texture_bins = _compute_texture_bins(image)
        for scale in scales:
            labels = skimage.segmentation.felzenszwalb(image, scale, sigma=0.8, min_size=scale)
            color_histograms = compute_color_histograms(labels, image, _COLOR_BIN_COUNT)
            texture_histograms = compute_histograms(labels, texture_bins, _TEXTURE_BIN_COUNT)
            yield merge_regions(labels, np.hstack([color_histograms, texture_histograms]))
            yield merge_regions(labels, texture_histograms)


def merge_regions(labels: RegionLabels, histograms: NDArray[np.float32]) -> NDArray[np.float64]:
    """Merge adjacent regions, most similar first, until one remains. `histograms` has one row per region.

    Return the xyxy boxes in pixels of the initial regions, followed by that of each merged region.
    """
    region_count = len(histograms)
    region_slices = scipy.ndimage.find_objects(labels + 1)
    initial_boxes = np.array([(x.start, y.start, x.stop, y.stop) for y, x in region_slices], float)
    # The second half of each array is overwritten by the merged regions.
    boxes = np.tile(initial_boxes, (2, 1))
    histograms = np.tile(histograms, (2, 1))
    areas = np.tile(np.bincount(labels.ravel()), 2)

    def compute_costs(first: NDArray | int, second: NDArray) -> list[float]:
        """Return the negated similarities, up to a constant, of the regions `first` and `second`."""
        union_sides = np.maximum(boxes[first, 2:], boxes[second, 2:]) - np.minimum(boxes[first, :2], boxes[second, :2])
        # The size term and the fill term sum to the fraction of the image that the enclosing box covers.
        area_fractions = union_sides[:, 0] * union_sides[:, 1] / labels.size
        histogram_intersections = np.minimum(histograms[first], histograms[second]).sum(1)
        return (area_fractions - histogram_intersections).tolist()

    edges = find_adjacent_regions(labels)
    heap = sorted(zip(compute_costs(*edges.T), *edges.T.tolist(), strict=True))
    neighbors: dict[int, set[int]] = {region: set() for region in range(region_count)}  # of the unmerged regions
    for _, first, second in heap:
        neighbors[first].add(second)
        neighbors[second].add(first)

    while heap:
        _, first, second = heapq.heappop(heap)
        if first not in neighbors or second not in neighbors:
            continue
        merged = region_count
        region_count += 1
        areas[merged] = areas[first] + areas[second]
        histograms[merged] = (areas[first] * histograms[first] + areas[second] * histograms[second]) / areas[merged]
        boxes[merged, :2] = np.minimum(boxes[first, :2], boxes[second, :2])
        boxes[merged, 2:] = np.maximum(boxes[first, 2:], boxes[second, 2:])
        neighbors[merged] = (neighbors.pop(first) | neighbors.pop(second)) - {first, second}
        costs = compute_costs(merged, np.fromiter(neighbors[merged], int))
        for neighbor, cost in zip(neighbors[merged], costs, strict=True):
            neighbors[neighbor] -= {first, second}
            neighbors[neighbor].add(merged)
            heapq.heappush(heap, (cost, neighbor, merged))
    return boxes[:region_count]


def _compute_texture_bins(image: NDArray) -> NDArray[np.uint8]:
    """Return the (H, W, 3 * orientations) bin indices of each channel's Gaussian derivatives."""
    blurred = cv2.GaussianBlur(image.astype(np.float32), (0, 0), 1)
    gradient_x = cv2.Sobel(blurred, -1, 1, 0, ksize=1)
    gradient_y = cv2.Sobel(blurred, -1, 0, 1, ksize=1)
    angles = 2 * np.pi * np.arange(_ORIENTATION_COUNT, dtype=np.float32) / _ORIENTATION_COUNT
    derivatives = np.dstack([gradient_x * np.cos(angle) + gradient_y * np.sin(angle) for angle in angles]).clip(0)
    return np.minimum(np.sqrt(derivatives) * 2, _TEXTURE_BIN_COUNT - 1).astype(np.uint8)


def _suppress_duplicates(boxes_xyxy: NDArray, iou_threshold: float) -> NDArray:
    """Apply non-maximum suppression to boxes that are sorted best first."""
    boxes_xywh = np.column_stack([boxes_xyxy[:, :2], boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]])
    descending_scores = np.linspace(1, 0.5, len(boxes_xywh))
    keep_indices = cv2.dnn.NMSBoxes(boxes_xywh.tolist(), descending_scores.tolist(), 0, iou_threshold)
    return boxes_xyxy[np.asarray(keep_indices, int)]
