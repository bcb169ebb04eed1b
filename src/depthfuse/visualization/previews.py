"""Previews of a frame's annotations and depth, for the HTML reports."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from depthfuse.io.images import Rgb
from depthfuse.structures import DepthMap, Frame
from depthfuse.visualization.colors import colorize_depth, compute_depth_range, get_object_color
from depthfuse.visualization.drawing import CaptionedBox, blend_mask, draw_boxes, resize_for_display, scale_image
from depthfuse.visualization.objects import draw_instance_mask

_LONG_SIDE = 640  # of a preview, in pixels
_MIN_EDGE_RATIO = 1.08  # the maximum depth over the minimum in a 3x3 window
_EDGE_COLOR = (255, 30, 30)
_VALID_DEPTH_COLOR = (128, 128, 128)
_INVALID_DEPTH_COLOR = (0, 40, 255)


def draw_annotations(frame: Frame, colors: dict[str, Rgb], box_classes: Sequence[str]) -> Image.Image:
    """Return the frame's image with its mask, instance masks and boxes. Unlabeled pixels are darkened."""
    scale = _compute_scale(frame.rgb.shape)
    scaled_rgb = scale_image(frame.rgb, scale)
    image = scaled_rgb.copy() if frame.mask is None else blend_mask(scaled_rgb, frame.mask, list(colors.values()))
    if frame.boxes is not None:
        masks = sorted(filter(None, frame.boxes.masks or ()), key=lambda mask: -mask.pixels.size)  # small ones on top
        for number, mask in enumerate(masks, 1):
            draw_instance_mask(image, scaled_rgb, mask, get_object_color(number), scale)
        captioned_boxes = []
        for box, class_index, is_crowd in zip(
            frame.boxes.boxes_xyxy.tolist(), frame.boxes.class_indices, frame.boxes.is_crowd, strict=True
        ):
            name = box_classes[class_index]
            captioned_boxes.append(CaptionedBox(box, colors[name], f"{name} (ignored)" if is_crowd else name))
        draw_boxes(image, captioned_boxes, scale)
    return Image.fromarray(image)


def draw_depth_edges(frame: Frame) -> Image.Image:
    """Return the frame's image with depth discontinuities in red and invalid depth in blue.

    The red lines follow the contours in the image if the depth is registered to it.
    """
    assert frame.depth_m is not None
    image = scale_image(frame.rgb, _compute_scale(frame.rgb.shape))
    depth_m = resize_for_display(frame.depth_m, image.shape)
    kernel = np.ones((3, 3), np.uint8)
    max_depth_m = cv2.dilate(depth_m, kernel)
    min_depth_m = cv2.erode(np.where(depth_m > 0, depth_m, np.float32(np.inf)), kernel)
    is_invalid = (depth_m == 0).view(np.uint8)
    image = blend_mask(image, is_invalid, [_VALID_DEPTH_COLOR, _INVALID_DEPTH_COLOR], alpha=0.35)
    image[max_depth_m / _MIN_EDGE_RATIO > min_depth_m] = _EDGE_COLOR
    return Image.fromarray(image)


def draw_depth_maps(depth_maps: Sequence[DepthMap]) -> list[Image.Image]:
    """Return a colorized image of each depth map, all with the size and the depth range of the first."""
    reference = depth_maps[0]
    scale = _compute_scale(reference.shape)
    shape = [max(1, round(scale * length)) for length in reference.shape]
    depth_range = compute_depth_range(reference)
    return [Image.fromarray(colorize_depth(resize_for_display(depth_m, shape), depth_range)) for depth_m in depth_maps]


def _compute_scale(shape: Sequence[int]) -> float:
    """Return the factor that resizes an image of `shape` to a preview."""
    return _LONG_SIDE / max(shape[:2])
