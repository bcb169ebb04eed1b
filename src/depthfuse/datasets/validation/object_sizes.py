"""Measures the sizes of annotated objects, to determine how many are too small at a given input size.

An object's "side" is a fraction of the square root of the image's area, so it does not depend on the resolution.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.structures import Mask

MIN_OBJECT_SIDE = 10  # in input pixels; docs/benchmarks.md shows how the metrics drop below it

_MAX_REGIONS_PER_FRAME = 2000
# A region below this fraction of its class's largest region in the frame is an artifact along an edge.
_MIN_REGION_FRACTION = 0.02


def compute_box_sides(boxes_xyxy: NDArray, image_shape: tuple[int, ...]) -> NDArray:
    """Return the (N,) sides of (N, 4) boxes, which are in pixels of an image of `image_shape`."""
    widths, heights = (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]).T
    lengths = np.maximum(np.maximum(widths, heights), 1e-6)
    return _compute_sides(widths * heights, lengths, image_shape)


def compute_region_sides(mask: Mask) -> tuple[NDArray, NDArray, NDArray]:
    """Return the mask value, the side and the fraction of the image's area of each connected region, each as (N,)."""
    # Eroding the right and bottom borders separates the regions of all classes, so one labeling pass finds them.
    cropped_mask = mask[:-1, :-1]
    is_interior = (cropped_mask == mask[1:, :-1]) & (cropped_mask == mask[:-1, 1:])
    if not is_interior.any():
        return np.zeros(0), np.zeros(0), np.zeros(0)
    component_count, components, stats, _ = cv2.connectedComponentsWithStats(is_interior.view(np.uint8), connectivity=4)
    value_by_component = np.zeros(component_count, mask.dtype)
    value_by_component[components] = cropped_mask

    # Component 0 consists of the eroded pixels.
    values = value_by_component[1:]
    widths, heights, eroded_areas = stats[1:, cv2.CC_STAT_WIDTH :].T
    areas = eroded_areas + widths + heights + 1
    sides = _compute_sides(areas, np.maximum(widths, heights) + 1, mask.shape)

    max_area_by_value = np.zeros(int(values.max()) + 1, areas.dtype)
    np.maximum.at(max_area_by_value, values, areas)
    keep_indices = np.flatnonzero(areas >= _MIN_REGION_FRACTION * max_area_by_value[values])
    keep_indices = keep_indices[:: len(keep_indices) // _MAX_REGIONS_PER_FRAME + 1]
    return values[keep_indices], sides[keep_indices], areas[keep_indices] / mask.size


def _compute_sides(areas: NDArray, lengths: NDArray, image_shape: tuple[int, ...]) -> NDArray:
    """Return the side of a square of equal area or, for an elongated object, twice its thickness."""
    return np.minimum(np.sqrt(areas), 2 * areas / lengths) / math.sqrt(image_shape[0] * image_shape[1])


@dataclass(frozen=True)
class ObjectSizes:
    """A dataset's boxes and mask regions, as tables of `statistics.OBJECT_DTYPE`.

    An object is small if its side is below MIN_OBJECT_SIDE pixels in the network's input. The parameter `input_side`
    is the square root of that input's area in pixels.
    """

    boxes: NDArray
    regions: NDArray

    def compute_small_fractions(self, input_side: float) -> dict[str, float | None]:
        """Return the fraction of the "boxes" and of the "regions" that are small, or None where there are none."""
        tables = {"boxes": self.boxes, "regions": self.regions}
        return {
            name: float(_is_small(table, input_side).mean()) if len(table) else None for name, table in tables.items()
        }

    def compute_weighted_small_fraction(self, input_side: float) -> float:
        """Return the fraction of small boxes or of small regions, whichever is larger, weighted as in the metrics.

        The fraction is averaged over the classes, and within a class each region is weighted by its area.
        """
        fractions = [0.0]
        for table in (self.boxes, self.regions):
            if len(table):
                _, class_indices = np.unique(table["label"], return_inverse=True)
                small_weights = np.bincount(class_indices, table["weight"] * _is_small(table, input_side))
                total_weights = np.bincount(class_indices, table["weight"])
                fractions.append(float((small_weights / total_weights).mean()))
        return max(fractions)


def _is_small(table: NDArray, input_side: float) -> NDArray[np.bool_]:
    return table["side"] * input_side < MIN_OBJECT_SIDE
