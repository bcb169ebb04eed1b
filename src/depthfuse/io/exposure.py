"""Classifies an image's exposure from a sample of its pixels."""

from typing import Literal

import cv2
import numpy as np
from numpy.typing import NDArray

# A "poor" image still shows something, but too little to test depth against. An "unusable" one shows nothing.
Exposure = Literal["normal", "poor", "unusable"]

_SAMPLE_SIZE = (256, 192)
_CELL_GRID_SIZE = (32, 24)  # a cell averages 64 samples, which removes most of a sensor's noise
_OUTLIER_COUNT = 3  # the cells at each extreme that do not count as background

# In the 8-bit levels of the cells.
_BLACK_LEVEL = 12
_DARK_LEVEL = 64
_WHITE_LEVEL = 245
_MIN_DARK_CONTRAST = 7  # noise and a sensor's black level raise the cells of a covered lens equally
_MIN_OBJECT_CONTRAST = 12  # of one cell, in any channel


def classify_exposure(image: NDArray[np.uint8]) -> Exposure:
    """Return the exposure of an RGB or grayscale image.

    It is "unusable" if the image is black, dark without contrast, or white, and no cell differs from that background.
    """
    samples = cv2.resize(image, _SAMPLE_SIZE, interpolation=cv2.INTER_NEAREST)
    cells = cv2.resize(samples, _CELL_GRID_SIZE, interpolation=cv2.INTER_AREA)
    levels = np.sort(cv2.cvtColor(cells, cv2.COLOR_RGB2GRAY) if cells.ndim == 3 else cells, axis=None)
    darkest = levels[_OUTLIER_COUNT]
    brightest = levels[-1 - _OUTLIER_COUNT]
    is_white = darkest > _WHITE_LEVEL
    if brightest >= _DARK_LEVEL and not is_white:
        return "normal"
    has_plain_background = is_white or brightest < _BLACK_LEVEL or brightest - darkest < _MIN_DARK_CONTRAST
    has_object = np.abs(cells - np.median(cells, axis=(0, 1))).max() >= _MIN_OBJECT_CONTRAST
    return "unusable" if has_plain_background and not has_object else "poor"
