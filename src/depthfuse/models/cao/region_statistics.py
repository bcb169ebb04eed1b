"""The adjacency, histograms and means of an image's regions, for selective search and for the DCNF's superpixels."""

import numpy as np
from numpy.typing import NDArray

RegionLabels = NDArray[np.integer]  # (H, W) consecutive region indices, starting at 0


def find_adjacent_regions(labels: RegionLabels) -> NDArray[np.int64]:
    """Return the (E, 2) sorted pairs of 4-connected regions, each pair once and with the smaller index first."""
    region_count = int(labels.max()) + 1
    pair_keys = []
    for first_labels, second_labels in ((labels[:, :-1], labels[:, 1:]), (labels[:-1], labels[1:])):
        is_boundary = first_labels != second_labels
        first = first_labels[is_boundary].astype(np.int64)
        second = second_labels[is_boundary]
        pair_keys.append(np.minimum(first, second) * region_count + np.maximum(first, second))
    return np.column_stack(np.divmod(np.unique(np.concatenate(pair_keys)), region_count))


def compute_histograms(labels: RegionLabels, bin_indices: NDArray[np.integer], bin_count: int) -> NDArray[np.float32]:
    """Return the (regions, C * bin_count) histograms of (H, W, C) `bin_indices`. Each row sums to 1."""
    region_count = int(labels.max()) + 1
    region_offsets = labels.ravel().astype(np.intp) * bin_count
    channel_counts = [
        np.bincount(region_offsets + channel, minlength=region_count * bin_count).reshape(region_count, bin_count)
        for channel in bin_indices.reshape(labels.size, -1).T
    ]
    counts = np.hstack(channel_counts).astype(np.float32)
    return counts / counts.sum(1, keepdims=True)


def compute_color_histograms(labels: RegionLabels, image: NDArray, bin_count: int) -> NDArray[np.float32]:
    """Return the regions' histograms of the (H, W, 3) 8-bit `image`, with `bin_count` equal bins per channel."""
    return compute_histograms(labels, (image.astype(np.uint16) * bin_count) >> 8, bin_count)


def compute_region_means(labels: RegionLabels, *channels: NDArray) -> NDArray[np.float64]:
    """Return the (regions, len(channels)) means of the (H, W) arrays `channels`."""
    sums = [np.bincount(labels.ravel(), channel.ravel()) for channel in channels]
    return np.column_stack(sums) / np.bincount(labels.ravel())[:, None]
