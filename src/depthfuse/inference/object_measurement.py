"""Converts a frame's detections to objects with masks and metric geometry."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthfuse.inference.geometry.box_segmentation import Segment, segment_box
from depthfuse.inference.geometry.oriented_box import transform_box
from depthfuse.inference.geometry.ownership import Candidate, resolve_overlaps
from depthfuse.inference.geometry.planes import find_up_direction
from depthfuse.inference.object_geometry import ObjectGeometry, measure_segments
from depthfuse.inference.prediction import Prediction
from depthfuse.io.extrinsics import Pose
from depthfuse.options.choices import DEFAULT_CONF
from depthfuse.structures import Bitmap, Camera, Category, DepthMap, DetectedObject, Detections, Frame, Mask

_MIN_RETAINED_FRACTION = 0.25  # of a box's selected pixels, for its meters to come from those that it retains


@dataclass(frozen=True)
class Scene:
    """The inputs from which a frame's objects are measured. An absent one is None."""

    shape: tuple[int, ...]  # of the image: (H, W)
    depth_m: DepthMap | None  # before `depth_limits_m`
    camera: Camera | None = None
    to_robot: Pose | None = None
    depth_limits_m: tuple[float, float] = (0, math.inf)
    mask: Mask | None = None
    mask_classes: Sequence[str] = ()
    mask_confidence: NDArray | None = None  # (h, w) the probability of the class in `mask`


def create_objects(
    detections: Detections,
    categories: Sequence[Category],
    prediction: Prediction,
    frame: Frame,
    to_robot: Pose | None,
    mask_confidence: NDArray | None = None,
) -> list[DetectedObject]:
    """Return one object for each of `detections`, measured in the depth and the semantic mask of `prediction`."""
    objects = []
    for index, class_index in enumerate(detections.class_indices.tolist()):
        mask = None if detections.masks is None else detections.masks[index]
        item = DetectedObject(
            label=categories[class_index].name,
            class_id=categories[class_index].id,
            class_index=class_index,
            score=float(detections.scores[index]),
            box=tuple(detections.boxes_xyxy[index].tolist()),
            depth_source=prediction.depth_source,
            mask=mask,
            has_instance_mask=mask is not None,
        )
        objects.append(item)
    scene = Scene(
        shape=frame.rgb.shape[:2],
        depth_m=_select_metric_depth(prediction, frame),
        camera=frame.camera,
        to_robot=to_robot,
        depth_limits_m=frame.depth_limits_m,
        mask=prediction.mask,
        mask_classes=prediction.mask_classes or (),
        mask_confidence=mask_confidence,
    )
    return add_geometry(objects, scene)


def add_geometry(objects: Sequence[DetectedObject], scene: Scene) -> list[DetectedObject]:
    """Return `objects` with their values in meters, and with a mask for each one that has only a box."""
    if not objects:
        return []
    segments = _segment_objects(objects, scene)
    own_masks = _assign_shared_pixels(objects, segments)
    geometries = [ObjectGeometry()] * len(objects)
    if scene.depth_m is not None:
        measured_segments = list(map(_select_measured_pixels, segments, own_masks, strict=True))
        up = find_up_direction(scene.to_robot, scene.mask, scene.mask_classes, scene.depth_m, scene.camera)
        geometries = measure_segments(measured_segments, scene.depth_m, scene.camera, up, scene.mask_confidence)
    return [
        replace(item, mask=mask, in_mask=segment.in_mask, **_create_metric_fields(geometry, scene))
        for item, segment, mask, geometry in zip(objects, segments, own_masks, geometries, strict=True)
    ]


def _select_metric_depth(prediction: Prediction, frame: Frame) -> DepthMap | None:
    """Return the depth in which objects are measured, or None if the prediction has no depth in meters."""
    if prediction.depth_source == "relative":
        return None
    # A depth limit removes an object's own pixels, after which an occluder or its nearest part would be measured.
    is_frame_depth = prediction.depth_source == "measured" or prediction.depth is frame.depth_m
    if is_frame_depth and frame.unlimited_depth_m is not None:
        return frame.unlimited_depth_m
    return prediction.depth


def _segment_objects(objects: Sequence[DetectedObject], scene: Scene) -> list[Segment]:
    """Return each object's given mask, or else the pixels that its box selects outside the confident given masks."""
    given_masks = [item.mask for item in objects if item.mask is not None and item.score >= DEFAULT_CONF]
    is_assigned = None
    if given_masks and any(item.mask is None for item in objects):
        is_assigned = np.zeros(scene.shape, bool)
        for mask in given_masks:
            is_assigned[mask.window] |= mask.pixels
    class_indices = {name: index for index, name in enumerate(scene.mask_classes)}
    height, width = scene.shape
    segments = []
    for item in objects:
        if item.mask is None:
            x1, x2 = (min(max(x, 0), width) for x in item.box[::2])
            y1, y2 = (min(max(y, 0), height) for y in item.box[1::2])
            box = (x1, y1, x2, y2)
            segments.append(segment_box(box, scene.depth_m, scene.mask, class_indices.get(item.label), is_assigned))
        else:
            segments.append(Segment(item.mask.trim_margins()))
    return segments


def _assign_shared_pixels(objects: Sequence[DetectedObject], segments: Sequence[Segment]) -> list[Bitmap | None]:
    """Return the masks of `segments` without the pixels that others win. None marks one that retains no pixel."""
    candidates = {
        index: Candidate(segment.mask, item.box if segment.is_from_box else None, _compute_priority(item))
        for index, (item, segment) in enumerate(zip(objects, segments, strict=True))
        if segment.mask is not None and segment.mask.pixels.size
    }
    masks = [segment.mask for segment in segments]
    for index, mask in zip(candidates, resolve_overlaps(list(candidates.values())), strict=True):
        masks[index] = mask if mask.pixels.size else None
    return masks


def _compute_priority(item: DetectedObject) -> tuple[bool, bool, float]:
    """Return the rank of an object's claim to a shared pixel.

    A lower --conf must not change the objects that the default reports. Their given masks are already disjoint.
    """
    has_given_mask = item.mask is not None
    return item.score >= DEFAULT_CONF, has_given_mask, min(item.score, DEFAULT_CONF) if has_given_mask else 0


def _select_measured_pixels(segment: Segment, own_mask: Bitmap | None) -> Segment:
    """Return `segment` restricted to `own_mask`, unless that remainder is too small to represent the object.

    A box loses most of its pixels if it is a duplicate, or has a low score and lies flat on another object.
    """
    if segment.mask is None or own_mask is None or own_mask is segment.mask:
        return segment
    retained_fraction = np.count_nonzero(own_mask.pixels) / np.count_nonzero(segment.mask.pixels)
    return segment if retained_fraction < _MIN_RETAINED_FRACTION else replace(segment, mask=own_mask)


def _create_metric_fields(geometry: ObjectGeometry, scene: Scene) -> dict[str, Any]:
    """Return the metric fields of `DetectedObject`. Those in meters are None outside the depth limits."""
    min_depth_m, max_depth_m = scene.depth_limits_m
    if geometry.distance_m is not None and not min_depth_m <= np.float32(geometry.distance_m) <= max_depth_m:
        geometry = ObjectGeometry(geometry.valid_share)
    robot_position_m = None
    if scene.to_robot is not None and geometry.position_m is not None:
        robot_position_m = tuple(scene.to_robot.transform_points(geometry.position_m).tolist())
    robot_box_3d = None
    if scene.to_robot is not None and geometry.box_3d is not None:
        robot_box_3d = transform_box(geometry.box_3d, scene.to_robot)
    return vars(geometry) | {"robot_position_m": robot_position_m, "robot_box_3d": robot_box_3d}
