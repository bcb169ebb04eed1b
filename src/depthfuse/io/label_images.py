"""Operations on (H, W) images of integer labels, in which 0 is the background."""

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.io.masks import encode_runs

type Window = tuple[slice, slice]  # rows and columns


def find_label_windows(labels: NDArray) -> dict[int, Window]:
    """Return the bounding window of each label above 0, in ascending order of the labels."""
    # A column of background ends each row, so that no run of a label continues in the next one.
    run_labels, run_lengths = encode_runs(np.pad(labels, ((0, 0), (0, 1))))
    rows, columns = np.divmod(run_lengths.cumsum() - run_lengths, labels.shape[1] + 1)

    order = run_labels.argsort(kind="stable")
    values, offsets = np.unique(run_labels[order], return_index=True)
    starts = np.minimum.reduceat(np.column_stack([rows, columns])[order], offsets).tolist()
    stops = np.maximum.reduceat(np.column_stack([rows + 1, columns + run_lengths])[order], offsets).tolist()
    return {
        label: (slice(top, bottom), slice(left, right))
        for label, (top, left), (bottom, right) in zip(values.tolist(), starts, stops, strict=True)
        if label > 0
    }


def merge_labels(labels: NDArray, *pair_arrays: NDArray) -> NDArray[np.int32]:
    """Return `labels` with the two labels in each column of the (2, N) `pair_arrays` merged, and renumbered from 0."""
    pairs = np.hstack(pair_arrays)
    roots = np.arange(labels.max() + 1)
    while pairs.size:
        np.minimum.at(roots, pairs.max(axis=0), pairs.min(axis=0))
        while not np.array_equal(roots, next_roots := roots[roots]):
            roots = next_roots
        pairs = roots[pairs]
        pairs = pairs[:, pairs[0] != pairs[1]]
    is_root = roots == np.arange(len(roots))
    return (is_root.cumsum(dtype=np.int32) - 1)[roots][labels]


def find_nearest_pixels(pixels: NDArray[np.bool_]) -> tuple[NDArray, ...]:
    """Return the (H, W) rows and columns of the true value of `pixels` that is nearest to each pixel, within 4%."""
    _, pixel_labels = cv2.distanceTransformWithLabels(
        np.logical_not(pixels).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5, labelType=cv2.DIST_LABEL_PIXEL
    )
    # OpenCV numbers the true values from 1, in row-major order.
    indices = pixel_labels.astype(np.intp) - 1
    return tuple(coordinates[indices] for coordinates in np.nonzero(pixels))
