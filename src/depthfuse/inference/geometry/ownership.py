"""Assigns each pixel that several objects have selected to one of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from depthfuse.metrics.overlap import compute_box_overlaps
from depthfuse.structures import Bitmap, Box

Window = tuple[slice, slice]

_BOX_SIGMA = 0.25  # of the box's side: the standard deviation of an object's pixels around its center


@dataclass(frozen=True)
class Candidate:
    """An object's pixels, regardless of other objects."""

    mask: Bitmap
    box: Box | None  # from which the pixels were selected, or None for a given mask
    priority: tuple[float, ...]


def resolve_overlaps(candidates: Sequence[Candidate]) -> list[Bitmap]:
    """Return subsets of the candidates' masks, without empty margins. A subset may be empty.

    A shared pixel goes to the highest priority, then to the highest density of a Gaussian that fills the box, and then
    to the first candidate. The density favors a small box over a large one that contains it. Given masks of equal
    priority both keep it.
    """
    reduced_masks: dict[int, Bitmap] = {}
    bounds = np.reshape([candidate.mask.box for candidate in candidates], (-1, 4))
    intersections = compute_box_overlaps(bounds, bounds).intersections
    for first_index, second_index in np.argwhere(np.triu(intersections, 1)).tolist():
        first = candidates[first_index]
        second = candidates[second_index]
        if first.priority == second.priority and None in (first.box, second.box):
            continue
        window = _intersect_windows(first.mask.window, second.mask.window)
        is_shared = first.mask.crop_pixels(window) & second.mask.crop_pixels(window)
        if not is_shared.any():
            continue
        is_won = _select_won_pixels(first, second, window, is_shared)
        for index, is_lost in ((first_index, is_shared ^ is_won), (second_index, is_won)):
            if not is_lost.any():
                continue
            if index not in reduced_masks:
                mask = candidates[index].mask
                reduced_masks[index] = replace(mask, pixels=mask.pixels.copy())
            pixels = reduced_masks[index].crop_pixels(window)
            pixels &= ~is_lost
    return [
        reduced_masks[index].trim_margins() if index in reduced_masks else candidate.mask
        for index, candidate in enumerate(candidates)
    ]


def _intersect_windows(first: Window, second: Window) -> Window:
    """Return the rows and the columns that both windows contain."""
    rows = slice(max(first[0].start, second[0].start), min(first[0].stop, second[0].stop))
    columns = slice(max(first[1].start, second[1].start), min(first[1].stop, second[1].stop))
    return rows, columns


def _select_won_pixels(first: Candidate, second: Candidate, window: Window, is_shared: NDArray) -> NDArray[np.bool_]:
    """Return those of the pixels `is_shared` in `window` that belong to `first`."""
    if first.priority != second.priority or first.box is None or second.box is None:
        return is_shared if first.priority > second.priority else np.zeros_like(is_shared)
    rows, columns = window
    row_costs = _compute_costs(first.box[1::2], rows) - _compute_costs(second.box[1::2], rows)
    column_costs = _compute_costs(first.box[::2], columns) - _compute_costs(second.box[::2], columns)
    return is_shared & (row_costs[:, None] <= -column_costs)


def _compute_costs(box_range: tuple[float, ...], pixel_range: slice) -> NDArray:
    """Return the negative log density of a box's Gaussian along one axis, at each pixel of `pixel_range`."""
    start, stop = box_range
    sigma = _BOX_SIGMA * max(stop - start, 1)
    offsets = np.arange(pixel_range.start, pixel_range.stop, dtype=np.float32) - (start + stop - 1) / 2
    return offsets * offsets / (2 * sigma**2) + math.log(sigma)
