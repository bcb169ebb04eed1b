"""Decodes the pixel formats that Pillow and tifffile lack."""

import cv2
import numpy as np
from numpy.typing import NDArray


def decode_with_opencv(content: bytes) -> NDArray:
    """Decode an image at its stored bit depth: (H, W), or (H, W, 3) in RGB order. Raise ValueError if it is invalid."""
    values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("OpenCV cannot decode the file")
    return values[..., 2::-1] if values.ndim == 3 else values
