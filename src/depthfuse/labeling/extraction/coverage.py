"""Selects the embeddings that together represent all others: the greedy solution of facility location.

Each step takes the frame that most increases the sum, over all frames, of the similarity to the nearest selected one.
Such a frame differs from the selected ones, but unlike in farthest-point sampling, an outlier has no advantage.
"""

import heapq

import numpy as np
from numpy.typing import NDArray

_DUPLICATE_DISTANCE = 0.03  # the cosine distance within which frames share their weight


def select_covering_indices(embeddings: NDArray, count: int, preferences: NDArray | None = None) -> list[int]:
    """Return `count` indices, or all, into the (N, C) unit vectors `embeddings`, the most informative first.

    The (N,) `preferences` multiply each frame's gain. A frame with the preference 0 is never selected.
    """
    # A view weighs the same however long the camera has rested on it.
    weights = 1 / np.exp((embeddings @ embeddings.T - 1) / _DUPLICATE_DISTANCE).sum(axis=1)
    centered = embeddings - np.average(embeddings, axis=0, weights=weights)
    centered /= np.maximum(np.linalg.norm(centered, axis=1, keepdims=True), 1e-6)
    similarities = centered @ centered.T
    coverage = np.zeros(len(embeddings), similarities.dtype)
    factors = np.ones(len(embeddings)) if preferences is None else preferences

    def compute_gain(index: int) -> float:
        return float(factors[index] * (np.maximum(similarities[index] - coverage, 0) @ weights))

    # Gains only decrease, so an updated gain that exceeds all outdated ones is the largest.
    heap = [(-compute_gain(index), index) for index in np.flatnonzero(factors).tolist()]
    heapq.heapify(heap)
    selected_indices: list[int] = []
    while heap and len(selected_indices) < count:
        _, index = heapq.heappop(heap)
        entry = (-compute_gain(index), index)
        if heap and heap[0] < entry:
            heapq.heappush(heap, entry)
        else:
            selected_indices.append(index)
            np.maximum(coverage, similarities[index], out=coverage)
    return selected_indices
