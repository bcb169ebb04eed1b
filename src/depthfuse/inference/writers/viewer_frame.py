"""Reduces a prediction to what the 3D view shows: a JPEG, label images and a subsampled point cloud."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from depthfuse.inference.geometry.planes import find_up_direction
from depthfuse.inference.writers.point_cloud import compute_object_indices, unproject_depth
from depthfuse.io.extrinsics import Pose
from depthfuse.io.images import Rgb, encode_image
from depthfuse.structures import Camera, DetectedObject
from depthfuse.visualization.colors import get_class_colors
from depthfuse.visualization.drawing import resize_for_display, scale_image
from depthfuse.visualization.overlay import format_caption, select_object_color

if TYPE_CHECKING:
    from depthfuse.inference.prediction import Prediction

MAX_POINT_COUNT = 12_500
MAX_LONG_SIDE = 1280  # of the image, in pixels

_JPEG_QUALITY = 80
_IDENTITY = Pose(np.eye(3), np.zeros(3))


@dataclass(frozen=True)
class TrackingContext:
    """The time and the camera's pose with which a frame was tracked."""

    time_s: float | None = None  # None unless all frames have real times on one clock
    has_poses: bool = False  # whether the tracks are in the world frame
    pose: Pose | None = None  # None if it is unknown


@dataclass(frozen=True)
class ViewerCloud:
    """N points in the camera frame."""

    points_m: NDArray  # (N, 3)
    colors: NDArray[np.uint8]  # (N, 3) the image's color, blended with that of the object or the class
    class_numbers: NDArray  # (N,)
    radius_m: float


@dataclass(frozen=True)
class ViewerFrame:
    """One frame of the 3D view. A class number is an index plus 1, or 0 for none."""

    jpeg: bytes
    shape: tuple[int, ...]  # the height and the width of `jpeg`
    scale: float  # of `jpeg`, relative to the input image
    camera: Camera | None  # at the size of `jpeg`
    class_colors: dict[str, Rgb]  # in the order of the class numbers
    class_numbers: NDArray | None  # (H, W) the semantic mask
    instances_png: bytes | None  # the instance masks in their objects' colors, on a transparent background
    objects: list[DetectedObject]
    object_colors: list[Rgb]
    captions: list[str]
    cloud: ViewerCloud | None
    depth: NDArray | None  # subsampled, and only without `cloud`
    tracking: TrackingContext
    camera_to_world: Pose | None  # the pose or, in a run without poses, `to_robot` or the identity
    up_direction: NDArray | None  # in the camera frame


def build_viewer_frame(prediction: Prediction, tracking: TrackingContext) -> ViewerFrame:
    """Return the frame of `prediction`. Its size is bounded, whatever the image's resolution."""
    height, width = prediction.rgb.shape[:2]
    scale = min(MAX_LONG_SIDE / max(height, width), 1)
    stride = math.ceil(math.sqrt(height * width / MAX_POINT_COUNT))
    image = scale_image(prediction.rgb, scale)
    camera = prediction.camera
    camera_to_world = tracking.pose if tracking.has_poses else prediction.to_robot or _IDENTITY
    depth_m = None if prediction.depth_source == "relative" else prediction.depth

    objects = prediction.objects or []
    class_colors = get_class_colors(tuple(prediction.mask_classes or ()), tuple(prediction.box_classes or ()))
    object_colors = [select_object_color(item, index, class_colors) for index, item in enumerate(objects)]
    object_indices = compute_object_indices(prediction, (height, width))
    number_by_name = {name: number for number, name in enumerate(class_colors, 1)}
    label_indices: NDArray
    if prediction.mask is None:
        label_names, label_indices = [item.label for item in objects], object_indices
    else:
        label_names, label_indices = prediction.mask_classes, prediction.mask
    numbers = [number_by_name[name] for name in label_names]
    # The index -1 selects the appended 0.
    class_numbers = np.array([*numbers, 0], np.min_scalar_type(len(class_colors))).take(label_indices)
    instances_png = None
    if any(item.has_instance_mask for item in objects):
        instances_png = _encode_instances(objects, object_colors, resize_for_display(object_indices, image.shape))

    cloud = depth = None
    if camera is not None and depth_m is not None and camera_to_world is not None:
        points_m, is_valid = unproject_depth(depth_m, camera, stride)
        rgb, point_classes, point_objects = (
            values[::stride, ::stride][is_valid] for values in (prediction.rgb, class_numbers, object_indices)
        )
        colors = _blend_colors(rgb, point_classes, list(class_colors.values()), point_objects, object_colors)
        mean_depth_m = float(points_m[:, 2].sum()) / max(len(points_m), 1)
        cloud = ViewerCloud(points_m, colors, point_classes, radius_m=mean_depth_m * stride / camera.fx / 2)
    elif prediction.depth is not None:
        depth = prediction.depth[::stride, ::stride].copy()

    return ViewerFrame(
        jpeg=encode_image(image, "JPEG", quality=_JPEG_QUALITY),
        shape=image.shape[:2],
        scale=scale,
        camera=None if camera is None else camera.scale_to(image.shape[1], image.shape[0]),
        class_colors=class_colors,
        class_numbers=None if prediction.mask is None else resize_for_display(class_numbers, image.shape),
        instances_png=instances_png,
        objects=objects,
        object_colors=object_colors,
        captions=[format_caption(item, prediction.depth_source == "estimated") for item in objects],
        cloud=cloud,
        depth=depth,
        tracking=tracking,
        camera_to_world=camera_to_world,
        up_direction=find_up_direction(prediction.to_robot, prediction.mask, prediction.mask_classes, depth_m, camera),
    )


def _encode_instances(objects: list[DetectedObject], colors: list[Rgb], object_indices: NDArray) -> bytes:
    """Return an RGBA PNG of the instance masks. The viewer would draw a label image in the colors of the classes."""
    palette = np.zeros((len(objects) + 1, 4), np.uint8)  # the index -1 selects the last, transparent entry
    for index, item in enumerate(objects):
        if item.has_instance_mask:
            palette[index] = (*colors[index], 255)
    return encode_image(palette.take(object_indices, axis=0), "PNG", compress_level=1)


def _blend_colors(
    rgb: NDArray, class_numbers: NDArray, class_colors: list[Rgb], object_indices: NDArray, object_colors: list[Rgb]
) -> NDArray[np.uint8]:
    """Return the mean of each point's (N, 3) `rgb` and the color of its object, or else of its class."""
    palette = np.array([(0, 0, 0), *class_colors, *object_colors], np.uint8)
    color_indices = np.where(object_indices >= 0, 1 + len(class_colors) + object_indices, class_numbers)
    return np.where(color_indices[:, None] > 0, rgb // 2 + palette[color_indices] // 2, rgb)
