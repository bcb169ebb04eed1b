"""The DCNF's superpixels: their similarities, their pooling weights and their depth targets."""

import cv2
import numpy as np
import skimage  # its submodules are loaded on first use
from numpy.typing import NDArray

from depthfuse.models.cao.region_statistics import (
    RegionLabels,
    compute_color_histograms,
    compute_histograms,
    compute_region_means,
)
from depthfuse.structures import DepthMap, RgbImage

# From Liu et al., for the mean color, the color histogram and the local binary pattern (LBP) histogram.
SIMILARITY_GAMMAS = (0.1, 25.0, 50.0)

_COLOR_BIN_COUNT = 11
_LBP_BIN_COUNT = 59  # the 58 uniform patterns of 8 neighbors, and one bin for all others
_SLIC_COMPACTNESS = 0.1
_SLIC_ITERATIONS = 5


def compute_superpixels(rgb: RgbImage, count: int) -> RegionLabels:
    """Segment `rgb` into approximately `count` superpixels with SLIC."""
    lab = cv2.cvtColor(rgb.astype(np.float32) / 255, cv2.COLOR_RGB2Lab)
    return skimage.segmentation.slic(lab, count, _SLIC_COMPACTNESS, _SLIC_ITERATIONS, convert2lab=False, start_label=0)


def compute_similarities(rgb: RgbImage, labels: RegionLabels, edges: NDArray) -> NDArray[np.float32]:
    """Return the (E, 3) similarities of the superpixel pairs `edges` in color, histogram and texture (equation 6)."""
    luv = cv2.cvtColor(rgb.astype(np.float32) / 255, cv2.COLOR_RGB2Luv)
    gray = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    patterns = skimage.feature.local_binary_pattern(gray, 8, 1, "nri_uniform").astype(np.uint8)
    descriptors = (
        compute_region_means(labels, *luv.transpose(2, 0, 1)),
        compute_color_histograms(labels, rgb, _COLOR_BIN_COUNT),
        compute_histograms(labels, patterns, _LBP_BIN_COUNT),
    )
    rms_distances = [np.sqrt(np.square(values[edges[:, 0]] - values[edges[:, 1]]).mean(1)) for values in descriptors]
    return np.exp(-np.column_stack(rms_distances) * SIMILARITY_GAMMAS).astype(np.float32)


def compute_pooling_weights(
    labels: RegionLabels, rows: int, columns: int
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Return the sparse matrix that averages a `rows` x `columns` feature map over each superpixel.

    Each pixel takes its nearest cell. The results are the (K, 2) sorted pairs of a superpixel and a flat cell index,
    and the (K,) fractions of that superpixel's pixels that are in that cell.
    """
    height, width = labels.shape
    cell_count = rows * columns
    cell_y = (2 * np.arange(height) + 1) * rows // (2 * height)
    cell_x = (2 * np.arange(width) + 1) * columns // (2 * width)
    pixel_keys = (labels.astype(np.int64) * cell_count + cell_y[:, None] * columns + cell_x).ravel()
    # Run-length encoding leaves far fewer keys to sort.
    run_starts = np.flatnonzero(np.diff(pixel_keys, prepend=-1))
    run_lengths = np.diff(run_starts, append=pixel_keys.size)
    pair_keys, pair_indices = np.unique(pixel_keys[run_starts], return_inverse=True)
    pixel_counts = np.bincount(pair_indices, run_lengths)
    superpixel_indices, cell_indices = np.divmod(pair_keys, cell_count)
    superpixel_areas = np.bincount(superpixel_indices, pixel_counts)
    fractions = pixel_counts / superpixel_areas[superpixel_indices]
    return np.column_stack([superpixel_indices, cell_indices]), fractions.astype(np.float32)


def compute_log_depth_targets(labels: RegionLabels, depth_m: DepthMap) -> NDArray[np.float32]:
    """Return each superpixel's log depth at its centroid.

    If that pixel is invalid, the result is the mean over the superpixel's valid pixels, or NaN if it has none.
    """
    is_valid = depth_m > 0
    log_depth = np.log(depth_m, where=is_valid, out=np.zeros_like(depth_m))
    y, x, valid_fractions, zero_filled_means = compute_region_means(
        labels, *np.indices(labels.shape), is_valid, log_depth
    ).T
    centroids = np.rint(y).astype(int), np.rint(x).astype(int)
    valid_means = np.full_like(zero_filled_means, np.nan)
    np.divide(zero_filled_means, valid_fractions, where=valid_fractions > 0, out=valid_means)
    return np.where(is_valid[centroids], log_depth[centroids], valid_means).astype(np.float32)
