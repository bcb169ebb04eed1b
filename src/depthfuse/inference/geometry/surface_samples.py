"""Samples the depth under objects' masks, and converts the bounds of the masks to meters.

Every object has the same number of samples, so that one array operation processes all objects of a frame. Like
`sample_statistics`, this module runs in NumPy for `predict`, and is recorded as ONNX nodes by `export`.
"""

from typing import NamedTuple, Protocol

from depthfuse.inference.geometry.sample_statistics import (
    SAMPLE_FRACTIONS,
    Array,
    compute_outline_widths,
    find_inliers,
)


class MaskStorage(Protocol):
    """The pixels of N masks and the depth under them: bitmaps in `predict`, and a label image in an exported file."""

    areas: Array  # (N, 1) float32, in pixels
    valid_counts: Array  # (N, 1) float32, the pixels that have depth
    image_side: Array  # the longer one, in pixels

    def find_valid_pixels(self, ranks: Array) -> tuple[Array, Array]:
        """Return the rows and columns of the pixels with (N, S) `ranks` among a mask's valid ones, row by row."""

    def contains_pixels(self, rows: Array, columns: Array) -> Array:
        """Return (K, N, S) whether each position, which may be outside of the image, is in its mask."""

    def read_depth(self, rows: Array, columns: Array) -> Array:
        """Return the float32 depth in meters at positions inside the image."""


class SurfaceSamples(NamedTuple):
    """(N, S) pixels with valid depth that are evenly distributed over each of N objects, sorted by depth."""

    rows: Array
    columns: Array
    depth_m: Array
    is_interior: Array  # whether a sample is far from the mask's outline
    is_inlier: Array  # whether its depth is consistent with the interior's


def sample_surfaces(masks: MaskStorage) -> SurfaceSamples:
    """Return the samples of `masks`. Those of a mask without valid depth are meaningless."""
    xp = masks.areas.__array_namespace__()
    rows, columns = masks.find_valid_pixels(xp.astype(xp.asarray(SAMPLE_FRACTIONS) * masks.valid_counts, xp.int64))
    depth_m = masks.read_depth(rows, columns)
    order = xp.argsort(depth_m)
    rows, columns, depth_m = (xp.take_along_axis(values, order, axis=1) for values in (rows, columns, depth_m))

    outline_widths = xp.astype(compute_outline_widths(masks.areas), xp.int64)
    neighbor_rows = rows + xp.asarray([-1, 1, 0, 0])[:, None, None] * outline_widths
    neighbor_columns = columns + xp.asarray([0, 0, -1, 1])[:, None, None] * outline_widths
    is_in_mask = masks.contains_pixels(neighbor_rows, neighbor_columns)
    is_interior = is_in_mask[0, ...] & is_in_mask[1, ...] & is_in_mask[2, ...] & is_in_mask[3, ...]
    is_inlier = find_inliers(depth_m, is_interior, masks.areas, estimate_pixel_angle(masks.image_side))
    return SurfaceSamples(rows, columns, depth_m, is_interior, is_inlier)


def estimate_pixel_angle(image_side: Array) -> Array:
    """Return the angle in radians between a typical camera's pixels, so that distances do not depend on --camera."""
    return 1 / image_side


def convert_bounds_to_meters(start_rays: Array, stop_rays: Array, distances_m: Array) -> tuple[Array, Array]:
    """Return the (N, 3) centers and the (N, 2) sizes of rectangles at the (N, 1) `distances_m`.

    The (N, 2) rays are x / z and y / z of the top-left and the bottom-right corner. Both are unprojected at one
    distance, because with each pixel's own depth a blurred edge would inflate the size.
    """
    xp = distances_m.__array_namespace__()
    centers_m = xp.concat([(start_rays + stop_rays) / 2 * distances_m, distances_m], axis=1)
    return centers_m, (stop_rays - start_rays) * distances_m
