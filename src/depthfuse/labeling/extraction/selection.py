"""Selects the frames for `extract --frames`: usable, sharp and varied, and with --model, uncertain."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import DepthUnitError
from depthfuse.inference.depth_validation import UnitValidator
from depthfuse.inference.predictor import Model
from depthfuse.labeling.extraction.coverage import select_covering_indices
from depthfuse.labeling.extraction.embedding import ImageEmbedder
from depthfuse.labeling.extraction.frame_quality import (
    THUMBNAIL_SIZE,
    FrameQuality,
    find_sharp_frames,
    find_usable_frames,
    measure_frame,
)
from depthfuse.labeling.extraction.source import ExtractionSource
from depthfuse.labeling.uncertainty import compute_uncertainty
from depthfuse.options.commands import ExtractOptions
from depthfuse.progress import log

# The number of frames that are embedded: 40 for each selected frame within these limits, and at least 2 for each.
_CANDIDATES_PER_FRAME = 40
_CANDIDATE_COUNT_RANGE = (200, 800)
_WINDOW_SIZE = 3  # the measured frames for each candidate
# The number of frames that --model predicts.
_PREDICTIONS_PER_FRAME = 4
_MIN_PREDICTION_COUNT = 60


class _MeasuredFrame(NamedTuple):
    frame_index: int
    quality: FrameQuality
    thumbnail: NDArray[np.uint8]


def select_frames(
    source: ExtractionSource, options: ExtractOptions, model: Model | None, unit_validator: UnitValidator
) -> dict[int, dict[str, float]]:
    """Return the `rank` of each selected frame by its index, and with `model` also its `uncertainty`."""
    assert options.frames is not None
    count = options.frames
    embedder = ImageEmbedder(options.threads)  # first, so that a missing backbone fails early
    candidate_count = max(int(np.clip(_CANDIDATES_PER_FRAME * count, *_CANDIDATE_COUNT_RANGE)), 2 * count)
    frames = _measure_frames(source, _WINDOW_SIZE * candidate_count)
    if not frames:
        return {}
    candidates = _select_candidates(frames, candidate_count, count)
    embeddings = embedder.embed_images([candidate.thumbnail for candidate in candidates])
    is_sharp = _select_sharp_candidates(candidates, embeddings, count)
    frame_indices = np.array([candidate.frame_index for candidate in candidates])[is_sharp]
    embeddings = embeddings[is_sharp]

    if model is None:
        selected_indices = frame_indices[select_covering_indices(embeddings, count)].tolist()
        return {frame_index: {"rank": rank} for rank, frame_index in enumerate(selected_indices, 1)}
    prediction_count = max(_PREDICTIONS_PER_FRAME * count, _MIN_PREDICTION_COUNT)
    predicted_indices = set(frame_indices[select_covering_indices(embeddings, prediction_count)].tolist())
    uncertainty_by_index = _compute_uncertainties(source, predicted_indices, model, unit_validator)
    preferences = _compute_preferences(frame_indices, uncertainty_by_index)
    selected_indices = frame_indices[select_covering_indices(embeddings, count, preferences)].tolist()
    return {
        frame_index: {"rank": rank, "uncertainty": round(uncertainty_by_index[frame_index], 4)}
        for rank, frame_index in enumerate(selected_indices, 1)
    }


def _measure_frames(source: ExtractionSource, limit: int) -> list[_MeasuredFrame]:
    """Return about `limit` evenly spaced frames, or all. The stride doubles if the source is longer than it states."""
    stride = math.ceil((source.frame_count or 1) / limit)
    # One array, because separate thumbnails fragment the heap between the frames, which then grows by gigabytes.
    thumbnails = np.empty((2 * limit, *THUMBNAIL_SIZE[::-1], 3), np.uint8)
    quality_by_index: dict[int, FrameQuality] = {}

    def is_selected(frame_index: int) -> bool:
        return frame_index % stride == 0

    for frame_index, _, frame in source.read_frames("Measuring", is_selected):
        while frame_index // stride >= len(thumbnails):
            stride *= 2
            thumbnails[:limit] = thumbnails[::2]
            quality_by_index = {index: quality for index, quality in quality_by_index.items() if is_selected(index)}
        if is_selected(frame_index):  # the stride may have changed since the frame was read
            quality_by_index[frame_index], thumbnails[frame_index // stride] = measure_frame(frame)
    return [_MeasuredFrame(index, quality, thumbnails[index // stride]) for index, quality in quality_by_index.items()]


def _select_candidates(frames: list[_MeasuredFrame], candidate_count: int, min_count: int) -> list[_MeasuredFrame]:
    """Divide the usable frames into `candidate_count` consecutive windows, and return the sharpest of each.

    If fewer than `min_count` frames are usable, the others with the highest contrast are added.
    """
    is_usable = find_usable_frames([frame.quality for frame in frames])
    usable_indices = np.flatnonzero(is_usable)
    if len(usable_indices) < min_count:
        log.warning("Only %d frames are well exposed and have depth, for --frames %d.", len(usable_indices), min_count)
        order = np.lexsort((np.array([frame.quality.contrast for frame in frames]), is_usable))
        return [frames[index] for index in np.sort(order[-min_count:])]
    windows = np.array_split(usable_indices, min(candidate_count, len(usable_indices)))
    return [max((frames[index] for index in window), key=lambda frame: frame.quality.sharpness) for window in windows]


def _select_sharp_candidates(
    candidates: list[_MeasuredFrame], embeddings: NDArray, min_count: int
) -> NDArray[np.bool_]:
    """Return the (N,) mask of the sharp candidates, to which the least blurred are added up to `min_count`."""
    sharpness = np.array([candidate.quality.sharpness for candidate in candidates])
    is_sharp = find_sharp_frames(sharpness, embeddings @ embeddings.T)
    is_sharp[np.lexsort((sharpness, is_sharp))[-min_count:]] = True
    return is_sharp


def _compute_uncertainties(
    source: ExtractionSource, frame_indices: set[int], model: Model, unit_validator: UnitValidator
) -> dict[int, float]:
    """Return the model's uncertainty about each valid frame in `frame_indices`, by index."""
    uncertainty_by_index = {}
    for item in source.read_frames("Predicting", frame_indices.__contains__, max(frame_indices) + 1):
        try:
            result = model.run_inference(item.frame, unit_validator=unit_validator)
        except DepthUnitError as error:
            source.record_error(item.frame_index, item.frame_input, error)
        else:
            uncertainty_by_index[item.frame_index] = compute_uncertainty(result)
    return uncertainty_by_index


def _compute_preferences(frame_indices: NDArray, uncertainty_by_index: dict[int, float]) -> NDArray:
    """Return each frame's squared percentile of uncertainty, whose own scale depends on the model, or 0 without one."""
    uncertainties = np.array([uncertainty_by_index.get(index, -1) for index in frame_indices.tolist()])
    ranks = np.searchsorted(sorted(uncertainty_by_index.values()), uncertainties, side="right")
    return (ranks / len(frame_indices)) ** 2
