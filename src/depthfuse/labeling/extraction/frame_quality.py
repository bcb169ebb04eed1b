"""Measures a frame's sharpness, exposure and depth coverage, and compares them with those of other frames."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.io.exposure import classify_exposure
from depthfuse.io.image_similarity import create_thumbnail
from depthfuse.structures import Frame

THUMBNAIL_SIZE = (126, 98)  # width and height: 9 x 7 patches

_ANALYSIS_SIZE = (320, 240)  # it removes most of a sensor's noise, and is about the network's input size
_DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))
_COARSE_OFFSET = 4
_MARGIN = 12  # it excludes the blank border that rectification leaves
_EXPOSED_RANGE = (16, 245)  # of gray levels

# A frame is usable if it reaches these fractions of the source's values at `_REFERENCE_PERCENTILE`.
_REFERENCE_PERCENTILE = 90
_MIN_EXPOSED_FRACTION = 0.5
_MIN_CONTRAST_FRACTION = 0.25
_MIN_DEPTH_FRACTION = 0.3
# It is sharp if it reaches these fractions of the median of the most similar frames, and of that percentile of all.
_NEIGHBOR_COUNT = 8
_MIN_LOCAL_SHARPNESS = 0.75
_MIN_GLOBAL_SHARPNESS = 0.6
_STEP_EDGE_SHARPNESS = 1 / _COARSE_OFFSET  # only noise and fine texture exceed it


class FrameQuality(NamedTuple):
    """The measurements of one frame."""

    sharpness: float  # the result of `compute_sharpness`
    exposed_fraction: float  # of the pixels that are neither black nor saturated
    contrast: float  # the standard deviation of the gray levels, or 0 for an image without usable color
    depth_fraction: float  # of the pixels with valid depth


def measure_frame(frame: Frame) -> tuple[FrameQuality, NDArray[np.uint8]]:
    """Return the quality of `frame`, and its RGB thumbnail of THUMBNAIL_SIZE."""
    rgb = create_thumbnail(np.ascontiguousarray(frame.rgb), _ANALYSIS_SIZE)
    gray = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    exposed_fraction = cv2.countNonZero(cv2.inRange(gray, *_EXPOSED_RANGE)) / gray.size
    depth_fraction = 0.0 if frame.depth_m is None else float(np.mean(frame.depth_m[::8, ::8] > 0))
    contrast = 0.0 if classify_exposure(rgb) == "unusable" else float(gray[::4, ::4].std())
    quality = FrameQuality(compute_sharpness(gray), exposed_fraction, contrast, depth_fraction)
    return quality, create_thumbnail(rgb, THUMBNAIL_SIZE)


def compute_sharpness(gray: NDArray) -> float:
    """Return the energy of the differences at 1 pixel divided by that at 4 pixels, in the most blurred direction.

    The ratio is 1/4 for step edges and 1/16 for smooth gradients, regardless of their number and their contrast.
    """
    ratios = []
    for row_step, column_step in _DIRECTIONS:
        fine, coarse = (
            _compute_difference_energy(gray, offset * row_step, offset * column_step) for offset in (1, _COARSE_OFFSET)
        )
        ratios.append(fine / coarse if coarse else 1.0)
    return min(ratios)


def find_usable_frames(qualities: list[FrameQuality]) -> NDArray[np.bool_]:
    """Return the (N,) mask of the frames that are not much darker, flatter or lower in depth than the source's best."""
    values = np.array([(item.exposed_fraction, item.contrast, item.depth_fraction) for item in qualities])
    fractions = (_MIN_EXPOSED_FRACTION, _MIN_CONTRAST_FRACTION, _MIN_DEPTH_FRACTION)
    is_blank = values[:, 1] < 1
    references = np.percentile(values if is_blank.all() else values[~is_blank], _REFERENCE_PERCENTILE, axis=0)
    return (values >= fractions * references).all(axis=1) & ~is_blank


def find_sharp_frames(sharpness: NDArray, similarities: NDArray) -> NDArray[np.bool_]:
    """Return the (N,) mask of the frames that are not blurred, given their (N, N) similarities."""
    neighbor_count = min(_NEIGHBOR_COUNT + 1, len(sharpness))  # including the frame itself
    neighbor_indices = np.argpartition(-similarities, neighbor_count - 1, axis=1)[:, :neighbor_count]
    local_limits = _MIN_LOCAL_SHARPNESS * np.median(sharpness[neighbor_indices], axis=1)
    reference = min(np.percentile(sharpness, _REFERENCE_PERCENTILE), _STEP_EDGE_SHARPNESS)
    return sharpness >= np.maximum(local_limits, _MIN_GLOBAL_SHARPNESS * reference)


def _compute_difference_energy(gray: NDArray[np.uint8], row_offset: int, column_offset: int) -> float:
    """Return the sum of squared differences between the interior of `gray` and its shifted copy."""
    shifted = gray[_MARGIN + row_offset : row_offset - _MARGIN, _MARGIN + column_offset : column_offset - _MARGIN]
    return cv2.norm(gray[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN], shifted, cv2.NORM_L2SQR)
