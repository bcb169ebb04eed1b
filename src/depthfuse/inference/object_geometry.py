"""Computes an object's distance, position, size and oriented box from the depth under its mask."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.inference.geometry.bitmap_storage import BitmapStorage
from depthfuse.inference.geometry.box_segmentation import Segment, segment_box
from depthfuse.inference.geometry.depth_clusters import MIN_VALID_FRACTION
from depthfuse.inference.geometry.oriented_box import fit_oriented_boxes, unproject_surfaces
from depthfuse.inference.geometry.sample_statistics import compute_depth_ranges, compute_medians
from depthfuse.inference.geometry.surface_samples import SurfaceSamples, convert_bounds_to_meters, sample_surfaces
from depthfuse.structures import Bitmap, Box, Box3D, Camera, DepthMap, Mask, Point

_CONFIDENCE_EXPONENT = 2
_OUTLINE_WEIGHT = 0.3
_SIDE_WEIGHT = 0.3
_BATCH_SIZE = 16  # objects that are processed at once, which bounds the memory
_MAX_OUTLINE_POINT_COUNT = 64


@dataclass(frozen=True)
class ObjectGeometry:
    """The fields of `DetectedObject` that are computed from the depth."""

    valid_share: float | None = None
    distance_m: float | None = None
    depth_range_m: tuple[float, float] | None = None
    position_m: Point | None = None
    size_m: tuple[float, float] | None = None
    box_3d: Box3D | None = None


def measure_segments(
    segments: Sequence[Segment],
    depth_m: DepthMap,
    camera: Camera | None = None,
    up: NDArray | None = None,
    mask_confidence: NDArray | None = None,
) -> list[ObjectGeometry]:
    """Return the geometry of each of `segments`, which does not depend on the others.

    The position, the size and the box require `camera`. `up` is the unit vertical in the camera frame, if it is known.
    `mask_confidence` is the coarse (h, w) probability of the semantic mask's class.
    """
    depth_m = np.ascontiguousarray(depth_m)
    batches = batched(segments, _BATCH_SIZE, strict=False)
    return [geometry for batch in batches for geometry in _measure_batch(batch, depth_m, camera, up, mask_confidence)]


def measure_object(
    box: Box,
    depth_m: DepthMap,
    mask: Mask | None = None,
    mask_class: int | None = None,
    camera: Camera | None = None,
) -> ObjectGeometry:
    """Return the geometry of the object in `box`, regardless of other objects. `segment_box` has the arguments."""
    return measure_segments([segment_box(box, depth_m, mask, mask_class)], depth_m, camera)[0]


def _measure_batch(
    segments: Sequence[Segment],
    depth_m: DepthMap,
    camera: Camera | None,
    up: NDArray | None,
    mask_confidence: NDArray | None,
) -> list[ObjectGeometry]:
    """Return the geometry of each of `segments`. One with too few valid pixels has only its `valid_share`."""
    geometries = []
    masks: dict[int, Bitmap] = {}
    valid_pixels = []
    for index, segment in enumerate(segments):
        valid_share = segment.valid_share
        if segment.mask is not None and segment.is_measurable:
            is_valid = segment.mask.pixels & (depth_m[segment.mask.window] > 0)
            valid_fraction = int(np.count_nonzero(is_valid)) / max(int(np.count_nonzero(segment.mask.pixels)), 1)
            valid_share = segment.valid_share if segment.is_from_box else valid_fraction
            if valid_fraction >= MIN_VALID_FRACTION:
                masks[index] = segment.mask
                valid_pixels.append(is_valid)
        geometries.append(ObjectGeometry(valid_share))
    if not masks:
        return geometries

    samples = sample_surfaces(BitmapStorage(list(masks.values()), valid_pixels, depth_m))
    weights = _compute_sample_weights(samples, [segments[index] for index in masks], mask_confidence, depth_m.shape)
    distances_m = compute_medians(samples.depth_m, samples.is_inlier * weights).tolist()
    depth_ranges_m = compute_depth_ranges(samples.depth_m, samples.is_inlier).tolist()
    boxes_3d = [None] * len(masks) if camera is None else _fit_boxes(samples, depth_m, camera, up)
    bounds = _unproject_bounds(list(masks.values()), distances_m, camera)
    rows = zip(masks, distances_m, depth_ranges_m, bounds, boxes_3d, strict=True)
    for index, distance_m, range_m, (position_m, size_m), box_3d in rows:
        valid_share = geometries[index].valid_share
        geometries[index] = ObjectGeometry(valid_share, distance_m, tuple(range_m), position_m, size_m, box_3d)
    return geometries


def _compute_sample_weights(
    samples: SurfaceSamples, segments: Sequence[Segment], mask_confidence: NDArray | None, shape: tuple[int, ...]
) -> NDArray:
    """Return (N, S) weights that are lower where a pixel from a box is less likely to be its object's."""
    weights = np.ones(samples.depth_m.shape, np.float32)
    is_from_box = np.array([segment.is_from_box for segment in segments])
    has_confidence = np.array([segment.in_mask and mask_confidence is not None for segment in segments])
    if (is_from_box & ~has_confidence).any():
        weights[is_from_box] = _compute_box_weights(samples)[is_from_box]
    if mask_confidence is not None:
        rows = samples.rows[has_confidence] * mask_confidence.shape[0] // shape[0]
        columns = samples.columns[has_confidence] * mask_confidence.shape[1] // shape[1]
        weights[has_confidence] = mask_confidence[rows, columns] ** _CONFIDENCE_EXPONENT
    return weights


def _compute_box_weights(samples: SurfaceSamples) -> NDArray:
    """Return weights that are lower where a mask from a box is least reliable: at its outline and its sides."""
    weights = np.where(samples.is_interior, np.float32(1), np.float32(_OUTLINE_WEIGHT))
    for coordinates in (samples.rows.astype(np.float32), samples.columns.astype(np.float32)):
        lower = coordinates.min(axis=1, keepdims=True) - 0.5
        upper = coordinates.max(axis=1, keepdims=True) + 0.5
        offsets = (2 * coordinates - (lower + upper)) / (upper - lower)  # from -1 to 1
        weights *= 1 - (1 - _SIDE_WEIGHT) * np.square(np.square(offsets))
    return weights


def _fit_boxes(samples: SurfaceSamples, depth_m: DepthMap, camera: Camera, up: NDArray | None) -> list[Box3D | None]:
    """Return each object's box, or None for one that is outside the valid range of the lens model."""
    points_m = unproject_surfaces(samples, depth_m, camera)
    is_finite = np.isfinite(points_m).all(axis=(1, 2))
    points_m[~is_finite] = 0
    boxes = fit_oriented_boxes(points_m, up)
    return [box if has_box else None for box, has_box in zip(boxes, is_finite, strict=True)]


def _unproject_bounds(
    masks: Sequence[Bitmap], distances_m: Sequence[float], camera: Camera | None
) -> list[tuple[Point, tuple[float, float]] | tuple[None, None]]:
    """Return the center and the size of the rectangle that bounds each mask at its distance, if `camera` gives them."""
    if camera is None:
        return [(None, None)] * len(masks)
    outlines = [_find_bounding_points(mask, camera) for mask in masks]
    counts = [len(outline) for outline in outlines]
    columns, rows = np.concatenate(outlines).T
    rays = camera.unproject(rows, columns, np.ones(len(rows)))[:, :2]
    offsets = np.cumsum(counts) - counts
    positions_m, sizes_m = convert_bounds_to_meters(
        np.minimum.reduceat(rays, offsets), np.maximum.reduceat(rays, offsets), np.array(distances_m)[:, None]
    )
    return [
        # NaN marks an object outside the valid range of the lens model.
        (None, None) if math.isnan(position_m[0]) else (tuple(position_m), tuple(size_m))
        for position_m, size_m in zip(positions_m.tolist(), sizes_m.tolist(), strict=True)
    ]


def _find_bounding_points(mask: Bitmap, camera: Camera) -> NDArray:
    """Return the (N, 2) x, y in the image of points whose viewing rays bound those of the pixels of `mask`."""
    if not camera.is_distorted:
        return np.reshape(mask.box, (2, 2)) - 0.5
    # Lens distortion bends the bounding rectangle, so its corners do not bound the unprojected pixels.
    contours, _ = cv2.findContours(mask.pixels.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    outline = np.concatenate(contours)[:, 0]
    # The corners of the hull are kept, because a regular subsampling can miss the extreme points.
    outline = np.concatenate([outline[:: len(outline) // _MAX_OUTLINE_POINT_COUNT + 1], cv2.convexHull(outline)[:, 0]])
    return np.concatenate([outline - 0.5, outline + 0.5]) + np.array([mask.left, mask.top])
