"""Converts the overlapping mask logits of one frame to instance masks."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from depthfuse.structures import Bitmap, get_box_slices

MIN_NESTED_FRACTION = 0.8  # of a mask, at which it lies inside another


@dataclass
class MaskLogits:
    """The logits of one mask within a rectangle of the image, and the mask's estimated IoU."""

    logits: NDArray[np.float32]
    left: int
    top: int
    score: float

    def to_bitmap(self) -> Bitmap:
        """Return the pixels with a positive logit, in the same rectangle."""
        return Bitmap(self.logits > 0, self.left, self.top)


@dataclass(frozen=True)
class ScoredMask:
    """An instance mask, with its estimated IoU."""

    mask: Bitmap
    score: float


def resolve_overlaps(masks: list[MaskLogits]) -> list[ScoredMask | None]:
    """Return each mask without the pixels at which another has a higher logit, or None if no pixel remains.

    A mask that lies inside another keeps its pixels.
    """
    results: list[ScoredMask | None] = []
    boxes = np.array([mask.to_bitmap().box for mask in masks])
    for mask, box in zip(masks, boxes, strict=True):
        is_positive = mask.logits > 0
        pixels = is_positive.copy()
        minimum_xy = np.maximum(boxes[:, :2], box[:2])
        maximum_xy = np.minimum(boxes[:, 2:], box[2:])
        for index in np.flatnonzero((minimum_xy < maximum_xy).all(axis=1)):
            shared_box = np.concatenate([minimum_xy[index], maximum_xy[index]])
            window = get_box_slices(shared_box - np.tile(box[:2], 2))
            other_logits = masks[index].logits[get_box_slices(shared_box - np.tile(boxes[index, :2], 2))]
            shared_count = np.count_nonzero(is_positive[window] & (other_logits > 0))
            if shared_count < MIN_NESTED_FRACTION * np.count_nonzero(is_positive):
                pixels[window] &= other_logits <= mask.logits[window]
        bitmap = Bitmap(pixels, mask.left, mask.top).trim_margins()
        results.append(ScoredMask(bitmap, mask.score) if bitmap.pixels.size else None)
    return results
