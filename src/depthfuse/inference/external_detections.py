"""`measure_objects`: distances and 3D boxes for the boxes or the masks of another detector."""

import os
from dataclasses import replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import DepthfuseError
from depthfuse.inference.object_measurement import Scene, add_geometry
from depthfuse.io.calibration import Calibration, read_calibration
from depthfuse.io.depth import convert_stored_depth
from depthfuse.io.depth_files import StoredDepth, read_stored_depth
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.extrinsics import read_pose, reject_pose_options
from depthfuse.io.files import PathLike
from depthfuse.io.frames import get_aligned_camera, read_aligned_depth
from depthfuse.io.orientation import ImageOrientation
from depthfuse.options.declaration import expand_options
from depthfuse.options.measurement import MeasureOptions
from depthfuse.progress import log
from depthfuse.structures import Bitmap, DepthMap, DepthOrigin, DetectedObject

_MASK_THRESHOLD = 0.5  # suits booleans, integers and probabilities
_MAX_NORMALIZED_COORDINATE = 1.5  # a detector that does not clip its boxes can exceed 1


@expand_options(MeasureOptions)
def measure_objects(options: MeasureOptions) -> list[DetectedObject]:
    """Measure another detector's boxes or masks, without a model.

    Without an image, it cannot confirm a depth unit that nothing states, and assumes mm (m for floats).

    Returns:
        One object for each box or mask, in the same order. Each has the label "object" and the score 1.
    """
    if options.camera is None:
        reject_pose_options({"--to-robot": options.to_robot})
    to_robot = None if options.to_robot is None else read_pose(options.to_robot)
    calibration = None if options.camera is None else read_calibration(options.camera)
    depth_format = DepthFormat.from_options(options)
    depth = cast("NDArray | PathLike", options.depth)  # the argument parser has converted any array
    depth_m, origin = _read_depth(depth, replace(depth_format, min_m=None, max_m=None), calibration)
    camera = None
    if calibration is not None:
        camera = get_aligned_camera(calibration, ImageOrientation("`depth`", depth_m.shape))

    values = cast(NDArray, options.boxes_or_masks)
    template = DetectedObject("object", class_id=0, score=1.0, box=(0.0, 0.0, 0.0, 0.0), depth_source=origin)
    if not len(values):
        return []
    if values.ndim == 4 and values.shape[1] == 1:  # as from torchvision's Mask R-CNN and from SAM
        values = values[:, 0]
    if values.ndim == 3:
        _validate_masks(values, depth_m.shape)
        objects = [_attach_mask(template, pixels > _MASK_THRESHOLD) for pixels in values]
    else:
        _validate_boxes(values)
        _require_camera_size(calibration, depth_m.shape)
        _warn_about_outside_boxes(values, depth_m.shape)
        objects = [replace(template, box=tuple(box)) for box in values.astype(float).tolist()]
    return add_geometry(objects, Scene(depth_m.shape, depth_m, camera, to_robot, depth_format.limits_m))


def _read_depth(
    source: NDArray | PathLike, depth_format: DepthFormat, calibration: Calibration | None
) -> tuple[DepthMap, DepthOrigin]:
    """Return the depth in meters and its origin. A calibration of both cameras registers it to the color camera."""
    if calibration and calibration.depth_camera and calibration.color_camera and calibration.color_camera.width:
        shape = (calibration.color_camera.height, calibration.color_camera.width)
        orientation = ImageOrientation("the color camera", shape)
        aligned = read_aligned_depth(source, orientation, depth_format, calibration)
        return orientation.resize_to_image(aligned.depth_m), aligned.origin
    if isinstance(source, str | os.PathLike):
        converted = convert_stored_depth(read_stored_depth(source), depth_format, str(source), calibration)
    else:
        converted = convert_stored_depth(StoredDepth(source), depth_format, "`depth`", calibration)
    return converted.depth_m, converted.origin


def _attach_mask(item: DetectedObject, pixels: NDArray[np.bool_]) -> DetectedObject:
    """Return `item` with the (H, W) mask `pixels` and its bounding box."""
    mask = Bitmap(pixels).trim_margins()
    x1, y1, x2, y2 = map(float, mask.box)
    return replace(item, box=(x1, y1, x2, y2), mask=mask, has_instance_mask=True)


def _validate_masks(masks: NDArray, depth_shape: tuple[int, ...]) -> None:
    """Raise DepthfuseError unless the (N, H, W) `masks` have the size of the depth."""
    if masks.shape[1:] != depth_shape:
        raise DepthfuseError(
            f"`boxes_or_masks` has masks of {masks.shape[2]}x{masks.shape[1]}, but `depth` is "
            f"{depth_shape[1]}x{depth_shape[0]}. Give (N, H, W) masks of the depth's size, without letterbox padding. "
            "In Ultralytics, predict with retina_masks=True."
        )


def _validate_boxes(boxes: NDArray) -> None:
    """Raise DepthfuseError unless `boxes` is (N, 4) finite xyxy coordinates in pixels."""
    if boxes.shape[1:] != (4,):
        raise DepthfuseError(
            f"`boxes_or_masks` has the shape {boxes.shape}. Give (N, 4) xyxy boxes or (N, H, W) masks, even for N = 1."
        )
    is_invalid = ~np.isfinite(boxes).all(axis=1) | (boxes[:, 2:] < boxes[:, :2]).any(axis=1)
    if is_invalid.any():
        index = is_invalid.argmax()
        raise DepthfuseError(
            f"`boxes_or_masks[{index}]` is {boxes[index].tolist()}. "
            "Give finite x1, y1, x2, y2 with x1 <= x2 and y1 <= y2, not a width and a height."
        )
    if np.abs(boxes).max() < _MAX_NORMALIZED_COORDINATE and (boxes % 1).any():
        raise DepthfuseError(
            f"`boxes_or_masks` has no coordinate above {boxes.max():.3g}, so it is probably normalized. "
            "Give the boxes in pixels."
        )


def _warn_about_outside_boxes(boxes: NDArray, depth_shape: tuple[int, ...]) -> None:
    """Log a warning if the center of a box is beyond the depth map, as for boxes from a larger image."""
    height, width = depth_shape
    is_outside = (boxes[:, :2] / 2 + boxes[:, 2:] / 2 > (width, height)).any(axis=1)
    if is_outside.any():
        index = is_outside.argmax()
        log.warning(
            f"`boxes_or_masks[{index}]` is {boxes[index].tolist()}, mostly outside the {width}x{height} `depth`. If "
            "the detector's image has another size, all results are wrong. Scale the boxes to the depth's pixels."
        )


def _require_camera_size(calibration: Calibration | None, depth_shape: tuple[int, ...]) -> None:
    """Raise DepthfuseError if the camera and the depth differ in size, because boxes may be in either's pixels."""
    camera = None if calibration is None else calibration.get_camera(depth_shape)
    if camera is not None and (camera.height, camera.width) != depth_shape:
        raise DepthfuseError(
            f"`camera` is {camera.width}x{camera.height} and `depth` is {depth_shape[1]}x{depth_shape[0]}, so the "
            "pixels of `boxes_or_masks` are ambiguous. Resize `depth` to the size of the detector's image by nearest "
            "neighbor, and give a camera of that size, which `Camera.scale_to` returns."
        )
