"""Detects whether two files contain the same image, even after resizing or recompression."""

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import FileError
from depthfuse.io.images import read_image
from depthfuse.io.matlab import ArraySource
from depthfuse.io.orientation import ImageOrientation

_DEFAULT_SIZE = (128, 96)
_LUMA_WEIGHTS = (0.3, 0.59, 0.11)
_MAX_LUMA_DIFFERENCE = 14  # of 255, at any pixel; a small object that has moved exceeds it
_MAX_CHANNEL_DIFFERENCE = 4 * _MAX_LUMA_DIFFERENCE  # compression alters chroma far more than luma


def create_thumbnail(pixels: NDArray, size: tuple[int, int]) -> NDArray:
    """Resize an image to `size`, as (width, height), by area averaging."""
    # OpenCV's area resize is far faster for a factor of exactly 2 than for any other.
    while pixels.shape[0] >= 16 * size[1] and pixels.shape[0] % 2 == pixels.shape[1] % 2 == 0:
        pixels = cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2), interpolation=cv2.INTER_AREA)
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def is_same_image(first: ArraySource, second: ArraySource, size: tuple[int, int] = _DEFAULT_SIZE) -> bool:
    """Return whether two images' thumbnails of `size` are almost equal. An unreadable file equals only itself."""
    if str(first) == str(second):
        return True
    try:
        difference = _read_thumbnail(first, size) - _read_thumbnail(second, size)
    except FileError:
        return False
    luma_difference = np.abs(difference @ _LUMA_WEIGHTS).max()
    channel_difference = np.abs(difference).max()
    return bool(luma_difference <= _MAX_LUMA_DIFFERENCE and channel_difference <= _MAX_CHANNEL_DIFFERENCE)


def _read_thumbnail(source: ArraySource, size: tuple[int, int]) -> NDArray[np.int16]:
    image = read_image(source, allow_gray16=True)
    pixels = ImageOrientation.from_image(image, str(source)).apply(image.pixels)
    return create_thumbnail(pixels, size).astype(np.int16)
