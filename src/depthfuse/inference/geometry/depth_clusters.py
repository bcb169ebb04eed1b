"""Selects the depth cluster of a box that is its object.

A box also contains background and occluders. Both continue outside the box, and the object does not. The depth
values are therefore split into clusters, and the object is the cluster that spans the box and is most overrepresented
in it, relative to a margin around the box.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from depthfuse.inference.geometry.adjacent_surfaces import BooleanMask, compute_span
from depthfuse.structures import DepthMap

_LOG_DEPTH_BIN_WIDTH = 0.025
_SMOOTHING_KERNEL = np.ones(3)
_EMPTY_BIN_FRACTION = 0.004  # a bin with fewer pixels, such as those on a blurred edge, separates two clusters
_BACKGROUND_RATIO = 0.5  # a bin is background if its fraction of the box over that of the surroundings is lower
# A ring is a set of pixels that reaches all four sides of the box and may enclose others, as a window frame does.
# A cluster is enclosed if it ends at the box, and either is a ring or reaches both minimums.
_MAX_ENCLOSED_RATIO = 0.1  # its fraction of the surroundings over that of the box
_MIN_ENCLOSED_SPAN = 0.7
_MIN_ENCLOSED_FRACTION = 0.15  # of the box

# The excess fraction of a set of pixels is its fraction of the box minus its fraction of the surroundings.
_MIN_CLUSTER_EXCESS = 0.04
_MIN_INVALID_EXCESS = 0.25  # for the invalid pixels to be the object
_MIN_INVALID_EXCESS_IN_MASK = 0.5
_MIN_INVALID_RING_EXCESS = 0.1
_MIN_INVALID_PART_EXCESS_IN_MASK = 0.1  # for the invalid pixels to be a part of the object

# An object has a distance only if its fraction of valid pixels reaches both limits.
MIN_VALID_FRACTION = 0.05
_MIN_VALID_RATIO = 0.2  # relative to the valid fraction of the surroundings


@dataclass(frozen=True)
class _DepthHistogram:
    """Histograms of a patch's log depth, inside a region and in its surroundings. Bin 0 is always empty."""

    bin_indices: NDArray[np.intp]  # of each pixel, 0 where it is invalid
    inside: NDArray  # the fraction of pixels in each bin
    outside: NDArray
    invalid_excess: float  # the excess fraction of the invalid pixels
    valid_fraction_outside: float

    @classmethod
    def from_depth(cls, depth_m: DepthMap, region: BooleanMask) -> Self:
        """Return the histograms of a patch's (H, W) `depth_m` inside and outside the (H, W) mask `region`."""
        is_valid = depth_m > 0
        log_depth = np.log(depth_m, out=np.zeros(depth_m.shape, np.float32), where=is_valid)
        # Bin 1 and the last bin are padding for the smoothing in `label_clusters`.
        bin_indices = ((log_depth - log_depth.min()) / _LOG_DEPTH_BIN_WIDTH).astype(np.intp) + 2
        bin_indices *= is_valid
        bin_count = bin_indices.max() + 2
        inside, outside = (
            np.bincount(indices, minlength=bin_count) / max(indices.size, 1)
            for indices in (bin_indices[region], bin_indices[~region])
        )
        invalid_excess = inside[0] - outside[0]
        valid_fraction_outside = 1 - outside[0]
        # Normalized by the valid fraction, so that the same thresholds apply to a sparse sensor.
        valid_fraction = max(valid_fraction_outside, 1 - inside[0])
        inside[0] = outside[0] = 0
        return cls(
            bin_indices, inside / valid_fraction, outside / valid_fraction, invalid_excess, valid_fraction_outside
        )

    def label_clusters(self, *, exclude_background: bool) -> NDArray[np.intp]:
        """Return each bin's cluster label, from 1, or 0 between clusters. A cluster is a run of occupied bins."""
        smoothed_inside = np.convolve(self.inside, _SMOOTHING_KERNEL, "same")
        is_occupied = smoothed_inside > min(_EMPTY_BIN_FRACTION, smoothed_inside.max() / 10)
        if exclude_background:
            is_occupied &= smoothed_inside > _BACKGROUND_RATIO * np.convolve(self.outside, _SMOOTHING_KERNEL, "same")
        starts_run = is_occupied.copy()
        starts_run[1:] &= ~is_occupied[:-1]
        return starts_run.cumsum() * is_occupied


@dataclass(frozen=True)
class ObjectSamples:
    """The pixels of a patch that belong to the object."""

    valid: BooleanMask
    includes_invalid: bool  # whether all invalid pixels belong to it, and not only small holes
    min_valid_fraction: float  # below it, the valid pixels are too few to give a distance


def select_object_samples(
    depth_m: DepthMap, region: BooleanMask, box: tuple[slice, slice], in_mask: bool
) -> ObjectSamples:
    """Return the object's pixels within `region`: the patch's box, restricted to the object's class if `in_mask`."""
    histogram = _DepthHistogram.from_depth(depth_m, region)
    is_valid = depth_m > 0
    invalid_pixels = region & ~is_valid
    min_invalid_excess = _MIN_INVALID_EXCESS_IN_MASK if in_mask else _MIN_INVALID_EXCESS
    has_invalid_excess = histogram.invalid_excess > min_invalid_excess

    bin_labels = histogram.label_clusters(exclude_background=not in_mask)
    valid_pixels = _select_object_cluster(histogram, bin_labels, region & is_valid, box)
    if valid_pixels is None:
        # Either the sensor cannot measure the object, or it is coplanar with its surroundings, like a poster.
        is_invalid_ring = (
            not in_mask
            and histogram.invalid_excess > _MIN_INVALID_RING_EXCESS
            and _touches_all_sides(invalid_pixels[box])
        )
        if has_invalid_excess or is_invalid_ring:
            return ObjectSamples(np.zeros_like(invalid_pixels), includes_invalid=True, min_valid_fraction=1)
        pixel_labels = histogram.label_clusters(exclude_background=False)[histogram.bin_indices] * is_valid
        valid_pixels = _select_central_cluster(pixel_labels, region, box)

    includes_invalid = histogram.invalid_excess > _MIN_INVALID_PART_EXCESS_IN_MASK if in_mask else has_invalid_excess
    min_valid_fraction = max(MIN_VALID_FRACTION, _MIN_VALID_RATIO * histogram.valid_fraction_outside)
    return ObjectSamples(valid_pixels, includes_invalid, min_valid_fraction)


def _select_object_cluster(
    histogram: _DepthHistogram, bin_labels: NDArray[np.intp], candidates: BooleanMask, box: tuple[slice, slice]
) -> BooleanMask | None:
    """Return the `candidates` in the cluster with the highest excess fraction times span, or None if all are low."""
    pixel_labels = bin_labels[histogram.bin_indices] * candidates
    fractions_inside = np.bincount(bin_labels, histogram.inside)
    fractions_outside = np.bincount(bin_labels, histogram.outside)
    excess_fractions = fractions_inside - fractions_outside
    best_pixels = None
    best_rank = (False, _MIN_CLUSTER_EXCESS)
    for label in np.flatnonzero(excess_fractions[1:] > _MIN_CLUSTER_EXCESS) + 1:
        pixels = pixel_labels == label
        ends_at_box = bool(fractions_outside[label] < _MAX_ENCLOSED_RATIO * fractions_inside[label])
        span = compute_span(pixels[box], candidates[box])
        spans_box = span >= _MIN_ENCLOSED_SPAN and fractions_inside[label] > _MIN_ENCLOSED_FRACTION
        # It takes precedence, because an occluder or a slanted wall behind a ring can have a larger excess.
        is_enclosed = ends_at_box and (spans_box or _touches_all_sides(pixels[box]))
        rank = (is_enclosed, excess_fractions[label] * span)
        if rank > best_rank:
            best_pixels = pixels
            best_rank = rank
    return best_pixels


def _select_central_cluster(pixel_labels: NDArray, region: BooleanMask, box: tuple[slice, slice]) -> BooleanMask:
    """Return the pixels of `region` in the largest cluster, weighted toward the center of the box."""
    box_labels = pixel_labels[box]
    row_weights, column_weights = (np.hanning(length + 2)[1:-1] for length in box_labels.shape)
    weights = np.outer(row_weights, column_weights) * region[box]
    cluster_weights = np.bincount(box_labels.ravel(), weights.ravel())
    return region & (pixel_labels == cluster_weights[1:].argmax() + 1)


def _touches_all_sides(pixels: BooleanMask) -> bool:
    """Return whether `pixels` has a true value near the midpoint of each of its four sides."""
    for oriented_pixels in (pixels, pixels.T):
        height, width = oriented_pixels.shape
        center_band = oriented_pixels[2 * height // 5 : 3 * height // 5 + 1].max(axis=0)
        end_length = width // 5 + 1
        if not (center_band[:end_length].any() and center_band[-end_length:].any()):
            return False
    return True
