"""The statistics of a dataset's frames, stored in structured arrays at about 500 bytes per frame."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from depthfuse.datasets.validation.object_sizes import ObjectSizes

THUMBNAIL_SIZE = (16, 12)  # width and height
THUMBNAIL_PIXEL_COUNT = THUMBNAIL_SIZE[0] * THUMBNAIL_SIZE[1]
DEPTH_BIN_EDGES_M = np.geomspace(0.01, 1000, 101, dtype=np.float32)

# One row per frame. A value is NaN if the file that it comes from is absent or unreadable.
FRAME_COLUMNS = (
    "width",
    "height",
    "is_color_dropout",  # 1 if the image has no usable color, and otherwise 0
    "min_depth_m",
    "median_depth_m",
    "max_depth_m",
    "invalid_fraction",  # of the depth map's pixels
    "is_unit_assumed",  # 1 if nothing states the depth map's unit, and otherwise 0
    "focal_length",  # sqrt(fx * fy) / sqrt(width * height)
    "has_mask",
    "dropped_box_count",
    "out_of_bounds_box_count",
    "auxiliary_channels",
)
FRAME_DTYPE = np.dtype([(name, "f4") for name in FRAME_COLUMNS])
# One row per frame and mask value, with the number of pixels that have the value.
PIXEL_COUNT_DTYPE = np.dtype([("frame", "i4"), ("value", "i4"), ("count", "i4")])
# One row per object. `label` is a box's class index or a region's mask value. `object_sizes` defines `side`.
OBJECT_DTYPE = np.dtype([("frame", "f4"), ("label", "f4"), ("side", "f4"), ("weight", "f4")])
# One row per box. `has_mask` is 1 for an object with an instance mask, and 0 for other objects and for crowds.
BOX_DTYPE = np.dtype([*OBJECT_DTYPE.descr, ("has_mask", "f4")])


class DepthSummary(NamedTuple):
    """The valid depth of a set of frames, in meters."""

    min_m: float
    median_m: float  # the median of the frames' medians
    max_m: float


@dataclass(frozen=True, kw_only=True)
class DatasetStatistics:
    """The contents of each frame. A frame's index is that of its sample in the dataset."""

    frames: NDArray  # (N,) of FRAME_DTYPE
    thumbnails: NDArray[np.uint8]  # (N, THUMBNAIL_PIXEL_COUNT), grayscale
    pixels: NDArray  # of PIXEL_COUNT_DTYPE
    boxes: NDArray  # of BOX_DTYPE; the weight is 0 for a crowd region and otherwise 1
    regions: NDArray  # of OBJECT_DTYPE, from a sample of the frames; the weight is the fraction of the image's area
    depth_units: list[str]
    depth_histogram: NDArray  # over DEPTH_BIN_EDGES_M; all frames have equal weight

    def select(self, is_selected: NDArray[np.bool_]) -> Self:
        """Return the statistics of the frames in the (N,) mask. `depth_units` and `depth_histogram` are unchanged."""
        new_indices = np.cumsum(is_selected) - 1

        def select_rows(table: NDArray) -> NDArray:
            rows = table[is_selected[table["frame"].astype(np.intp)]]
            rows["frame"] = new_indices[rows["frame"].astype(np.intp)]
            return rows

        return replace(
            self,
            frames=self.frames[is_selected],
            thumbnails=self.thumbnails[is_selected],
            pixels=select_rows(self.pixels),
            boxes=select_rows(self.boxes),
            regions=select_rows(self.regions),
        )

    @property
    def frame_count(self) -> int:
        """The number of frames, including unreadable ones."""
        return len(self.frames)

    @property
    def aspect_ratio(self) -> float:
        """The median of the images' width / height, or 4/3 if no image is readable."""
        return _compute_median(self.frames["width"] / self.frames["height"]) or 4 / 3

    @property
    def image_side(self) -> float:
        """The median of the square root of the images' area in pixels, or 1 if no image is readable."""
        return _compute_median(np.sqrt(self.frames["width"] * self.frames["height"])) or 1

    @property
    def focal_length(self) -> float | None:
        """The median of sqrt(fx * fy) / sqrt(width * height), or None if no frame has a valid camera."""
        return _compute_median(self.frames["focal_length"])

    @property
    def is_unit_assumed(self) -> bool:
        """Whether the unit of any frame's depth is assumed."""
        return bool((self.frames["is_unit_assumed"] == 1).any())

    @property
    def mask_pixels(self) -> Counter[int]:
        """The number of pixels with each stored mask value."""
        return _sum_by_key(self.pixels["value"], self.pixels["count"])

    @property
    def box_counts(self) -> Counter[int]:
        """The number of boxes with each class index, excluding crowd regions."""
        return _sum_by_key(self.boxes["label"].astype(np.intp), self.boxes["weight"])

    @property
    def instance_mask_count(self) -> int:
        """The number of objects with an instance mask, excluding crowd regions."""
        return int(np.count_nonzero(self.boxes["has_mask"]))

    @property
    def box_only_class_indices(self) -> tuple[int, ...]:
        """The indices of the classes that have boxes, but no instance mask."""
        masked_labels = self.boxes["label"][self.boxes["has_mask"] > 0]
        return tuple(sorted(self.box_counts.keys() - set(masked_labels.tolist())))

    @property
    def object_sizes(self) -> ObjectSizes:
        """The sizes of the mask regions and of the boxes, excluding crowd regions."""
        return ObjectSizes(self.boxes[self.boxes["weight"] > 0], self.regions)

    @property
    def depth_summary(self) -> DepthSummary | None:
        """The range and the median of valid depth, or None if no depth is valid."""
        median_m = _compute_median(self.frames["median_depth_m"])
        if median_m is None:
            return None
        min_m = float(np.nanmin(self.frames["min_depth_m"]))
        max_m = float(np.nanmax(self.frames["max_depth_m"]))
        return DepthSummary(min_m, median_m, max_m)


def sample_evenly[T](items: Sequence[T], count: int) -> list[T]:
    """Return the middle item of each of `count` equal intervals, or all items if there are no more than `count`."""
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def _compute_median(values: NDArray) -> float | None:
    """Return the median of the values that are not NaN, or None if there are none."""
    valid_values = values[~np.isnan(values)]
    return float(np.median(valid_values)) if valid_values.size else None


def _sum_by_key(keys: NDArray, weights: NDArray) -> Counter[int]:
    """Return the nonzero sums of `weights` for each of the non-negative integer `keys`."""
    sums = np.bincount(keys, weights)
    return Counter({key: int(sums[key]) for key in np.flatnonzero(sums).tolist()})
