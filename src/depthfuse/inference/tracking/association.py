"""Assigns a frame's detections to tracks, by the log-likelihood ratio of each pair against a new object.

The box's center and the distance are the object's 3D position in the coordinates in which a camera's errors are
independent. A pair that lacks a distance on either side is thus scored by the same model, without that term.
"""

import numpy as np
from numpy.typing import NDArray

from depthfuse.inference.tracking.kalman import VALUE, VARIANCE
from depthfuse.inference.tracking.records import CENTER, LOG_DISTANCE, LOG_SIZE, Measurements

_MAX_BOX_SCORE = 14.0  # of a box that equals an exact prediction
_DEGREES_OF_FREEDOM = 4.0  # of the Student's t distribution of the center's residual
_PARTIAL_LOG_RATIO_THRESHOLD = 0.3  # two sides that differ by more are a part and a whole
_PART_PENALTY = 5.0  # for each unit of the log ratio of the sides
_OUTLIER_PROBABILITY = 0.08  # of a distance, which then belongs to an occluder or to the background
_LOG_DISTANCE_PRIOR_STD = 0.6  # of unrelated objects
_LABEL_MISMATCH_PENALTY = 3.0
_MAX_LABEL_VOTE_COUNT = 10  # so that this many detections of another class replace a track's class
_TENTATIVE_PENALTY = 5.0  # it is divided by the track's number of detections
_DUPLICATE_WEIGHT = 0.01  # of a duplicate's scores, so that its parent chooses first
_MIN_DUPLICATE_OVERLAP = 0.5  # of the smaller box


def align_partial_boxes(predicted: NDArray, measured: NDArray) -> tuple[NDArray, NDArray]:
    """Return where a box shows only a part of the other, and the offsets of the centers that this explains.

    An occluder or the image border moves one side of a box and keeps the other, so such boxes are aligned at their
    nearer sides. The arguments are (C, ...) channel values, and both results are (2, ...), for x and y.
    """
    is_partial = np.abs(measured[LOG_SIZE] - predicted[LOG_SIZE]) > _PARTIAL_LOG_RATIO_THRESHOLD
    size_differences = np.exp(measured[LOG_SIZE]) - np.exp(predicted[LOG_SIZE])
    offsets = np.copysign(size_differences / 2, measured[CENTER] - predicted[CENTER])
    return is_partial, np.where(is_partial, offsets, 0)


def compute_pair_scores(tracks: NDArray, states: NDArray, measurements: Measurements, time_s: float) -> NDArray:
    """Return the (tracks, detections) log-likelihood ratios, given the tracks' predicted `states`."""
    # The shapes are (C, tracks, detections), because NumPy is slow along a short last axis.
    predicted = states[:, VALUE, :, None].swapaxes(0, 1).copy()
    measured = measurements.values.T[:, None].copy()
    noise_variances = measurements.variances.T[:, None].copy()
    residuals = measured - predicted
    variances = states[:, VARIANCE].T[..., None] + noise_variances
    _, offsets = align_partial_boxes(predicted, measured)
    squared_errors = (residuals[CENTER] - offsets) ** 2 / variances[CENTER]
    box_costs = (_DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(squared_errors / _DEGREES_OF_FREEDOM)
    box_costs += np.log(variances[CENTER] / noise_variances[CENTER]) / 2
    box_costs += _PART_PENALTY * np.abs(residuals[LOG_SIZE])
    scores = _MAX_BOX_SCORE - box_costs[0] - box_costs[1]

    distance_std = np.sqrt(variances[LOG_DISTANCE])
    ratios = np.exp(-0.5 * (residuals[LOG_DISTANCE] / distance_std) ** 2) * _LOG_DISTANCE_PRIOR_STD / distance_std
    # An estimate and a measurement differ by an unknown scale.
    is_comparable = (tracks["depth_rank"][:, None] == measurements.depth_rank) & np.isfinite(ratios)
    scores += np.where(is_comparable, np.log(ratios + _OUTLIER_PROBABILITY), 0)

    # A class flickers between adjacent frames. After a long absence, another class is another object.
    label_penalties = _LABEL_MISMATCH_PENALTY * (1 + time_s - tracks["time_s"][:, None])
    scores -= label_penalties * (tracks["label_hash"][:, None] != measurements.label_hash)
    return scores - _TENTATIVE_PENALTY / tracks["hit_count"][:, None]


def assign_detections(tracks: NDArray, scores: NDArray) -> tuple[NDArray, NDArray]:
    """Return the indices of the matched tracks and of their detections, which maximize the sum of positive `scores`."""
    import lap  # `predict` imports this module without --track too

    gains = np.fmax(scores, 0) * np.where(tracks["parent_id"] > 0, _DUPLICATE_WEIGHT, 1)[:, None]
    # The solver pads its input to a square, so tracks and detections without any gain are removed first.
    rows, columns = (np.flatnonzero(gains.any(axis=axis)) for axis in (1, 0))
    if rows.size:
        _, column_indices, _ = lap.lapjv(-gains[np.ix_(rows, columns)], extend_cost=True)
        rows = rows[column_indices >= 0]
        columns = columns[column_indices[column_indices >= 0]]
    is_matched = gains[rows, columns] > 0
    return rows[is_matched], columns[is_matched]


def update_labels(tracks: NDArray, measurements: Measurements) -> None:
    """Update the class of the `tracks` of `measurements`, by a Boyer-Moore majority vote.

    An object is often misclassified as it leaves the view, and the class of its last detection would be wrong.
    """
    np.copyto(tracks["label_hash"], measurements.label_hash, where=tracks["label_vote_count"] == 0)
    votes = np.where(tracks["label_hash"] == measurements.label_hash, 1, -1)
    tracks["label_vote_count"] = np.minimum(tracks["label_vote_count"] + votes, _MAX_LABEL_VOTE_COUNT)


def update_parents(tracks: NDArray, measurements: Measurements, is_young: NDArray) -> None:
    """Set `parent_id` in the `tracks` of `measurements`.

    A detector may report one object twice, such as a chair and its backrest. A young track that lies on an older one of
    its class, in the image and in depth, has that parent until they separate. The older id then outlives the duplicate.
    """
    parent_ids = tracks["parent_id"]
    if not (is_young.any() or parent_ids.any()):
        return
    top_left, bottom_right = measurements.corners.transpose(1, 2, 0)  # (2, N)
    sides = np.minimum(bottom_right[:, None], bottom_right[..., None]) - np.maximum(
        top_left[:, None], top_left[..., None]
    )
    areas = (bottom_right - top_left).prod(axis=0)
    overlaps = np.maximum(sides, 0).prod(axis=0) / np.minimum(areas[:, None], areas)
    is_parent = is_young[:, None] & (tracks["id"][:, None] > tracks["id"]) & (overlaps > _MIN_DUPLICATE_OVERLAP)
    is_parent &= measurements.label_hash[:, None] == measurements.label_hash
    is_parent |= (parent_ids[:, None] == tracks["id"]) & (overlaps > 0)
    min_depth_m, max_depth_m = measurements.depth_range_m.T
    is_parent &= (min_depth_m[:, None] < max_depth_m) & (max_depth_m[:, None] > min_depth_m)
    parent_ids[:] = (tracks["id"] * is_parent).max(axis=1)
