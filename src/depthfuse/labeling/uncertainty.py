"""Estimates how uncertain a model is about a frame."""

import numpy as np
from numpy.typing import NDArray

from depthfuse.inference.inference_result import InferenceResult

_AMBIGUITY_EXPONENT = 4  # it suppresses the many detections with a low score that every frame has


def compute_uncertainty(result: InferenceResult) -> float:
    """Return a value from 0, for a certain model, to 1. It is the mean over the detector and the semantic mask.

    Only the values of one model are comparable.
    """
    values = []
    if result.mask_confidence is not None:
        values.append(1 - float(result.mask_confidence.mean()))
    if (detections := result.outputs.get("detect")) is not None:
        values.append(_compute_detection_uncertainty(detections.scores))
    return float(np.mean(values)) if values else 0.0


def _compute_detection_uncertainty(scores: NDArray) -> float:
    """Return `n / (n + 1)` for a soft count `n` of the scores near 0.5. Unlike their maximum, it does not saturate."""
    ambiguous_count = float(np.sum((2 * np.minimum(scores, 1 - scores)) ** _AMBIGUITY_EXPONENT))
    return ambiguous_count / (ambiguous_count + 1)
