"""Converts the connected regions of a semantic mask to instances, from depth edges that SAM confirms."""

from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from depthfuse.labeling.box_segmenter import BoxSegmenter, Prompt
from depthfuse.labeling.coco_records import LabeledObject
from depthfuse.labeling.proposals import sample_interior_points
from depthfuse.metrics.overlap import compute_mask_overlaps
from depthfuse.structures import Bitmap, DepthMap, Frame, RgbImage

MIN_OBJECT_AREA = 400  # in pixels, as for NYUv2's boxes

# In other classes, depth edges mostly separate the parts of one object, such as a lamp's shade and its base.
_GROUPED_CLASSES = {"box", "chair", "person", "pillow"}
_EDGE_KERNEL = np.ones((7, 7), np.uint8)  # inpainted depth spreads an edge over several pixels
_MIN_EDGE_M = 0.1  # more than two of the depth's steps of 3.9 cm
_MIN_EDGE_FRACTION = 0.04  # of the depth
_MIN_PART_FRACTION = 0.15  # of the region that is split
_MIN_OWN_COVERAGE = 0.7  # of a part, by SAM's mask for that part
_MAX_OTHER_COVERAGE = 0.1  # of a part, by SAM's mask for another part
_SAM_SCALE = 0.8  # 640 pixels become 512, at which SAM is five times as fast


def find_regions(pixels: NDArray[np.bool_]) -> list[Bitmap]:
    """Return the 8-connected regions of the (H, W) `pixels`, the largest first."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(pixels.view(np.uint8))
    regions = [
        Bitmap(labels[top : top + height, left : left + width] == label, left, top)
        for label, (left, top, width, height, _) in enumerate(statistics.tolist())
        if label
    ]
    return sorted(regions, key=count_pixels, reverse=True)


def count_pixels(region: Bitmap) -> int:
    return int(np.count_nonzero(region.pixels))


def split_at_depth_edges(region: Bitmap, depth_m: DepthMap) -> list[Bitmap]:
    """Return the parts of `region` that depth edges separate, or an empty list if there are fewer than two."""
    depth_m = depth_m[region.window]
    # Only the region's own pixels count, so that its outline is not an edge.
    farthest_m = cv2.dilate(np.where(region.pixels, depth_m, 0), _EDGE_KERNEL)
    nearest_m = cv2.erode(np.where(region.pixels, depth_m, depth_m.max()), _EDGE_KERNEL)
    is_smooth = farthest_m - nearest_m < np.maximum(_MIN_EDGE_FRACTION * depth_m, _MIN_EDGE_M)
    min_area = max(_MIN_PART_FRACTION * count_pixels(region), MIN_OBJECT_AREA)
    cores = [core for core in find_regions(region.pixels & is_smooth) if count_pixels(core) >= min_area]
    if len(cores) < 2:
        return []
    distances = [ndimage.distance_transform_edt(~core.expand_to(depth_m.shape)) for core in cores]
    core_indices = np.argmin(distances, axis=0)
    return [replace(region, pixels=region.pixels & (core_indices == i)).trim_margins() for i in range(len(cores))]


def predict_masks(segmenter: BoxSegmenter, rgb: RgbImage, regions: list[Bitmap]) -> list[Bitmap]:
    """Return SAM's mask for points on each region. A box would make SAM confirm any part of an object."""
    frame = Frame(cv2.resize(rgb, None, fx=_SAM_SCALE, fy=_SAM_SCALE, interpolation=cv2.INTER_AREA))
    window = (0, 0, *frame.rgb.shape[1::-1])
    prompts = [Prompt(window, window, sample_interior_points(region) * _SAM_SCALE) for region in regions]
    return [Bitmap(cv2.resize(item.logits, rgb.shape[1::-1]) > 0) for item in segmenter.predict_logits(frame, prompts)]


def are_separate_objects(parts: list[Bitmap], masks: list[Bitmap]) -> bool:
    """Return whether each part's mask covers that part and no other."""
    coverage = compute_mask_overlaps(parts, masks).compute_iou(is_crowd=True)  # fractions of each part
    is_own = np.eye(len(parts), dtype=bool)
    return coverage[is_own].min() >= _MIN_OWN_COVERAGE and coverage[~is_own].max() <= _MAX_OTHER_COVERAGE


def split_touching_objects(segmenter: BoxSegmenter, frame: Frame, objects: list[LabeledObject]) -> list[LabeledObject]:
    """Return `objects`, with each region that holds several objects replaced by them."""
    parts_by_object = [
        split_at_depth_edges(item.mask, frame.depth_m) if item.class_name in _GROUPED_CLASSES else []
        for item in objects
    ]
    masks = iter(predict_masks(segmenter, frame.rgb, [part for parts in parts_by_object for part in parts]))
    results = []
    for item, parts in zip(objects, parts_by_object, strict=True):
        if parts and are_separate_objects(parts, [next(masks) for _ in parts]):
            results += [replace(item, box=part.box, mask=part, model_labelled="object") for part in parts]
        else:
            results.append(item)
    return results
