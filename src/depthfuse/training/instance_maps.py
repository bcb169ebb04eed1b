"""Instance maps: for each pixel, the index of the box whose object covers it."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from depthfuse.nn.preprocessing import resize_nearest
from depthfuse.structures import BoxAnnotations, get_box_slices

NO_INSTANCE = -1
UNKNOWN_INSTANCE = -2  # in a crowd, in the box of an object without a mask, and in a frame without annotations


def render_instance_map(boxes: BoxAnnotations | None, shape: tuple[int, ...]) -> NDArray[np.int16]:
    """Return the instance map of an image of `shape`. Where masks overlap, the smaller one covers the larger one."""
    if boxes is None or boxes.masks is None:
        return np.full(shape[:2], UNKNOWN_INSTANCE, np.int16)
    instance_map = np.full(shape[:2], NO_INSTANCE, np.int16)
    object_masks = []
    for index, mask in enumerate(boxes.masks):
        if mask is None:
            instance_map[get_box_slices(boxes.boxes_xyxy[index])] = UNKNOWN_INSTANCE
        elif boxes.is_crowd[index]:
            instance_map[mask.window][mask.pixels] = UNKNOWN_INSTANCE
        else:
            object_masks.append((index, mask))
    for index, mask in sorted(object_masks, key=lambda entry: -np.count_nonzero(entry[1].pixels)):
        instance_map[mask.window][mask.pixels] = index
    return instance_map


def resize_instance_map(instance_map: Tensor, feature_map: Tensor) -> Tensor:
    """Return a batch's (B, H, W) `instance_map` at the resolution of the (B, C, h, w) `feature_map`."""
    rows, columns = feature_map.shape[2:]
    return resize_nearest(instance_map.permute(1, 2, 0), rows, columns, rows_first=True).permute(2, 0, 1)
