"""Converts boxes to instance masks with SAM 2.1, from color and, where it is reliable, from depth."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import compress
from typing import Self

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from depthfuse.errors import DepthfuseError
from depthfuse.io.hub import DEFAULT_SEGMENTER, SEGMENTER_FIX, find_model_directory
from depthfuse.io.orientation import resize_nearest
from depthfuse.labeling.depth_shading import DepthShading
from depthfuse.labeling.mask_logits import MaskLogits, ScoredMask, resolve_overlaps
from depthfuse.structures import Box, Frame, RgbImage, get_box_slices

_NATIVE_SIZE = 1024  # of SAM's input
_FAST_SIZE = 512  # takes a fifth of the time
_MEDIUM_SIZE = 672  # takes a third; SAM's attention windows divide it without padding
_MIN_FAST_BOX_SIZE = 32  # in pixels of the fast input, as the square root of the area
_MAX_SHADING_SIZE = 640  # the longest side at which normals are computed
_MIN_CROP_SIZE = 256
_CROP_SCALE = 1.2  # relative to the bounds of all boxes
_DEFAULT_FOCAL_LENGTH = 0.82  # relative to the image's longer side
# The shaded image alone is more accurate, but then depth that is misaligned by a few pixels shifts the masks.
_SHADING_WEIGHT = 2 / 3
_LOGIT_BIAS = 1  # SAM's outlines are slightly inside those that people draw, on photos too
# These move only uncertain pixels: out of the sensor's shadow beside an object, and onto its measured edge.
_VALID_DEPTH_BIAS = 1
_INVALID_DEPTH_BIAS = -5


@dataclass(frozen=True)
class Prompt:
    """Identifies one object to SAM, in pixels of the image."""

    box: Box
    window: Box  # the mask is clipped to it
    points_xy: NDArray | None = None  # (K, 2) points on the object, which SAM gets instead of `box`


@dataclass(frozen=True)
class _Crop:
    """The rectangle of the image that SAM sees."""

    window: tuple[slice, slice]
    origin_xy: NDArray
    size_xy: NDArray

    @classmethod
    def around_boxes(cls, boxes_xyxy: ArrayLike, frame: Frame) -> Self:
        """Return a square around all boxes, clipped to the image, so that SAM's pixels are spent on the objects."""
        corners_xy = np.clip(boxes_xyxy, 0, frame.box_scale).reshape(-1, 2)
        center = (corners_xy.min(axis=0) + corners_xy.max(axis=0)) / 2
        radius = max(np.ptp(corners_xy, axis=0).max() * _CROP_SCALE, _MIN_CROP_SIZE) / 2
        rows, columns = get_box_slices(np.clip([*(center - radius), *(center + radius)], 0, frame.box_scale).tolist())
        origin_xy = np.array([columns.start, rows.start])
        return cls((rows, columns), origin_xy, np.array([columns.stop, rows.stop]) - origin_xy)

    def normalize_points(self, coordinates: ArrayLike) -> NDArray:
        """Return the image's xy points or xyxy boxes as fractions of the crop, from 0 to 1."""
        points_xy = (np.reshape(coordinates, (-1, 2)) - self.origin_xy) / self.size_xy
        return points_xy.clip(0, 1).reshape(np.shape(coordinates))


class BoxSegmenter:
    """SAM 2.1, from the hub or from a directory. Raises DepthfuseError if the extra `label` is not installed."""

    def __init__(self, name: str = DEFAULT_SEGMENTER, device: str = "auto", threads: int | None = None) -> None:
        if not (find_spec("transformers") and find_spec("torch")):
            raise DepthfuseError(
                'Masks from boxes require Transformers. Run pip install "depthfuse[label]", or give --segmenter none.'
            )
        directory = find_model_directory(name, "The segmenter", SEGMENTER_FIX)
        from depthfuse.labeling.sam import Sam

        self._sam = Sam(directory, device, threads, _FAST_SIZE)

    def segment_boxes(self, frame: Frame, boxes_xyxy: NDArray) -> list[ScoredMask | None]:
        """Return the mask of each of the (N, 4) boxes, or None for a box in which no object is found."""
        return resolve_overlaps(self.predict_logits(frame, [Prompt(box, box) for box in boxes_xyxy]))

    def predict_logits(self, frame: Frame, prompts: list[Prompt]) -> list[MaskLogits]:
        """Return the logits of each prompt's mask within its window."""
        if not prompts:
            return []
        crop = _Crop.around_boxes([prompt.window for prompt in prompts], frame)
        normalized_boxes = crop.normalize_points([prompt.box for prompt in prompts])
        shaded_rgb, is_shaded = _shade_crop(frame, crop.window, normalized_boxes)
        size = _select_color_size(frame, normalized_boxes, has_reliable_depth=bool(is_shaded.all()))
        masks = list(self._run_sam(frame.rgb[crop.window], crop, prompts, size))
        if shaded_rgb is not None and (depth_m := frame.sensor_depth_m) is not None:
            shaded_masks = self._run_sam(shaded_rgb, crop, list(compress(prompts, is_shaded)), _FAST_SIZE)
            for mask, shaded_mask in zip(compress(masks, is_shaded), shaded_masks, strict=True):
                mask.logits += _SHADING_WEIGHT * (shaded_mask.logits - mask.logits)
                mask.score += _SHADING_WEIGHT * (shaded_mask.score - mask.score)
                mask.logits += np.where(depth_m[mask.to_bitmap().window] > 0, _VALID_DEPTH_BIAS, _INVALID_DEPTH_BIAS)
        return masks

    def _run_sam(self, image: RgbImage, crop: _Crop, prompts: list[Prompt], size: int) -> Iterator[MaskLogits]:
        """Yield the logits of each prompt. `image` shows `crop` at any resolution."""
        inputs = [crop.normalize_points(item.box if item.points_xy is None else item.points_xy) for item in prompts]
        left, top = crop.origin_xy.tolist()
        for prompt, (logits, score) in zip(prompts, self._sam.predict_masks(image, inputs, size), strict=True):
            rows, columns = get_box_slices(
                np.clip(prompt.window - np.tile(crop.origin_xy, 2), 0, np.tile(crop.size_xy, 2))
            )
            window_logits = cv2.resize(logits, crop.size_xy.tolist())[rows, columns].astype(np.float32)
            yield MaskLogits(window_logits + _LOGIT_BIAS, left + columns.start, top + rows.start, score)


def _select_color_size(frame: Frame, normalized_boxes: NDArray, *, has_reliable_depth: bool) -> int:
    """Return SAM's input size for the color image.

    Except for small boxes, the fast size suffices if depth compensates for it, or if the image is no larger.
    """
    is_small_image = max(frame.rgb.shape[:2]) <= _FAST_SIZE
    box_sizes = np.sqrt(np.prod(normalized_boxes[:, 2:] - normalized_boxes[:, :2], axis=1)) * _FAST_SIZE
    if (has_reliable_depth or is_small_image) and box_sizes.min() >= _MIN_FAST_BOX_SIZE:
        return _FAST_SIZE
    return _MEDIUM_SIZE if is_small_image else _NATIVE_SIZE


def _shade_crop(
    frame: Frame, crop: tuple[slice, slice], normalized_boxes: NDArray
) -> tuple[RgbImage | None, NDArray[np.bool_]]:
    """Return the crop with its normals drawn in, and which boxes have reliable depth. Without any, it is None."""
    depth_m = frame.sensor_depth_m
    no_shading = None, np.zeros(len(normalized_boxes), bool)
    if depth_m is None or frame.depth_origin != "measured":
        return no_shading
    rgb = frame.rgb[crop]
    scale = min(_MAX_SHADING_SIZE / max(rgb.shape[:2]), 1)
    height, width = (max(round(side * scale), 1) for side in rgb.shape[:2])
    depth_m = resize_nearest(depth_m[crop], (height, width))
    if not depth_m.any():
        return no_shading
    focal_length = frame.camera.fx if frame.camera else _DEFAULT_FOCAL_LENGTH * max(frame.rgb.shape[:2])
    shading = DepthShading(depth_m, focal_length * scale)
    is_reliable = np.array([shading.is_reliable(box) for box in normalized_boxes * [width, height, width, height]])
    if not is_reliable.any():
        return no_shading
    return shading.blend_with(cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA)), is_reliable
