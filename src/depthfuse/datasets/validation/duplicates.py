"""Finds images that are in two splits, even under another name, resolution or compression."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from depthfuse.datasets.dataset import Dataset
from depthfuse.datasets.validation.statistics import THUMBNAIL_PIXEL_COUNT, DatasetStatistics
from depthfuse.io.image_similarity import is_same_image

_NEIGHBOR_COUNT = 24  # the frames that follow a frame in the sort order and are compared with it
_MAX_THUMBNAIL_DIFFERENCE = 8  # in gray levels, at any pixel
# Per frame. Without a limit, the similar frames of a fixed camera would all be decoded and compared with each other.
_MAX_FAILED_COMPARISONS = 2
# These bound the size of temporary arrays.
_PROJECTION_CHUNK_SIZE = 512
_COMPARISON_CHUNK_SIZE = 2048


class _Candidate(NamedTuple):
    """Two frames of different splits whose thumbnails are similar."""

    difference: int
    first_index: int
    second_index: int


def find_duplicates(dataset: Dataset, statistics: DatasetStatistics) -> list[tuple[int, int]]:
    """Return sorted pairs of sample indices. A frame with several duplicates is in at least one pair."""
    split_id_by_name = {split: split_id for split_id, split in enumerate(dataset.splits)}
    if len(split_id_by_name) < 2:
        return []
    split_ids = np.array([split_id_by_name[sample.split] for sample in dataset.samples])
    pairs: list[tuple[int, int]] = []
    failure_counts = np.zeros(len(split_ids), int)
    known_matches: set[tuple[int, int]] = set()  # a sample index, and the id of a split in which it has a duplicate
    for _, first, second in sorted(_find_candidates(statistics, split_ids)):
        matches = {(first, split_ids[second]), (second, split_ids[first])}
        if matches <= known_matches or min(failure_counts[first], failure_counts[second]) >= _MAX_FAILED_COMPARISONS:
            continue
        if is_same_image(dataset.samples[first].rgb, dataset.samples[second].rgb):
            pairs.append((min(first, second), max(first, second)))
            known_matches |= matches
        else:
            failure_counts[[first, second]] += 1
    return sorted(pairs)


def _find_candidates(statistics: DatasetStatistics, split_ids: NDArray) -> list[_Candidate]:
    """Compare each frame's thumbnail with those of its neighbors in the sort order that are in another split."""
    order = _sort_by_projection(statistics)
    thumbnails = statistics.thumbnails[order]
    candidates: list[_Candidate] = []
    for offset in range(1, min(_NEIGHBOR_COUNT, len(order) - 1) + 1):
        all_positions = np.flatnonzero(split_ids[order[:-offset]] != split_ids[order[offset:]])
        for positions in _split_into_chunks(all_positions, _COMPARISON_CHUNK_SIZE):
            first = thumbnails[positions]
            second = thumbnails[positions + offset]
            differences = (np.maximum(first, second) - np.minimum(first, second)).max(1)  # `first - second` would wrap
            is_similar = differences <= _MAX_THUMBNAIL_DIFFERENCE
            first_indices = order[positions[is_similar]].tolist()
            second_indices = order[positions[is_similar] + offset].tolist()
            candidates += map(_Candidate, differences[is_similar].tolist(), first_indices, second_indices, strict=True)
    return candidates


def _sort_by_projection(statistics: DatasetStatistics) -> NDArray:
    """Return the indices of the readable frames, sorted by a random projection that puts duplicates close together."""
    # The weights sum to zero, so a uniform change of brightness does not affect the projection.
    weights = np.random.default_rng(0).permutation(np.linspace(-1, 1, THUMBNAIL_PIXEL_COUNT, dtype=np.float32))
    readable_indices = np.flatnonzero(~np.isnan(statistics.frames["width"]))
    chunks = _split_into_chunks(readable_indices, _PROJECTION_CHUNK_SIZE)
    projections = np.concatenate([statistics.thumbnails[indices] @ weights for indices in chunks])
    return readable_indices[np.argsort(projections, kind="stable")]


def _split_into_chunks(indices: NDArray, max_size: int) -> list[NDArray]:
    return np.array_split(indices, len(indices) // max_size + 1)
