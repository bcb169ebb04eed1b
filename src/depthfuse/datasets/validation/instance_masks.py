"""Detects masks without a class list whose values are instance ids, and would be trained as classes."""

import numpy as np
from numpy.typing import NDArray

from depthfuse.datasets.annotations.base import IGNORE_VALUE
from depthfuse.datasets.dataset import Dataset
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.validation.statistics import DatasetStatistics

# Two distinct counts also result from nested classes, such as an organ and its tumor.
_MIN_DISTINCT_COUNTS = 3
# Occluded instances leave gaps in the numbering. Classes that are sorted by frequency also have few gaps, so gaps are
# tolerated only if the counts vary more.
_MIN_DISTINCT_COUNTS_WITH_GAPS = 6
_MIN_CONSECUTIVE_FRACTION = 0.8
_MIN_CONNECTED_FRACTION = 0.7  # of the pairs of a frame and a value that form a single region
_CLASS_MULTIPLIER = 1000  # Cityscapes and KITTI store class id * 1000 + instance index

_FIX = (
    "If they are, write in dataset.yaml `instances: DIRECTORY` and {}. If they are classes, list them in classes.txt."
)


def check_instance_ids(dataset: Dataset, statistics: DatasetStatistics, diagnostics: Diagnostics) -> None:
    """Add an error if the mask values number the objects of each image."""
    non_object_values = [0, IGNORE_VALUE, dataset.void or 0]
    pixels = statistics.pixels[~np.isin(statistics.pixels["value"], non_object_values)]
    regions = statistics.regions[~np.isin(statistics.regions["label"], non_object_values)]
    if not len(pixels) or not _are_values_connected(regions):
        return
    if _are_numbered_per_frame(pixels):
        evidence = "each mask has the values from 1 to a varying maximum"
        class_line = "their class, as in `classes: [apple]`"
    elif _are_numbered_per_class(np.unique(pixels["value"])):
        evidence = f"they have the form class id * {_CLASS_MULTIPLIER} + index"
        class_line = f"`instance_divisor: {_CLASS_MULTIPLIER}`"
    else:
        return
    sample = dataset.samples[pixels["frame"][pixels["value"].argmax()]]
    problem = f"has values that may be instance ids, not class ids: {evidence}, and there is no class list."
    diagnostics.add_error(sample.mask, problem, _FIX.format(class_line))


def _are_values_connected(regions: NDArray) -> bool:
    """Return whether a value usually covers one connected region of a frame, as a single object does."""
    _, region_counts = np.unique(regions[["frame", "label"]], return_counts=True)
    return len(region_counts) > 0 and bool((region_counts == 1).mean() >= _MIN_CONNECTED_FRACTION)


def _are_numbered_per_frame(pixels: NDArray) -> bool:
    """Return whether each frame has exactly the values 1 to N, for an N that varies between frames."""
    value_counts = np.bincount(pixels["frame"])
    max_values = np.zeros_like(value_counts)
    np.maximum.at(max_values, pixels["frame"], pixels["value"])
    counts = value_counts[value_counts > 0]
    is_consecutive = counts == max_values[value_counts > 0]
    distinct_count = len(np.unique(counts[is_consecutive]))
    if is_consecutive.all():
        return distinct_count >= _MIN_DISTINCT_COUNTS
    return distinct_count >= _MIN_DISTINCT_COUNTS_WITH_GAPS and bool(is_consecutive.mean() >= _MIN_CONSECUTIVE_FRACTION)


def _are_numbered_per_class(sorted_values: NDArray) -> bool:
    """Return whether the values from 1000 up are runs of consecutive numbers that start at multiples of 1000."""
    values = sorted_values[sorted_values >= _CLASS_MULTIPLIER]
    has_predecessor = np.isin(values - 1, values)
    return bool(has_predecessor.any() and (values[~has_predecessor] % _CLASS_MULTIPLIER <= 1).all())
