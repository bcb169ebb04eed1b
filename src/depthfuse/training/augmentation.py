"""Data augmentation. A view is one crop and flip of a frame, applied equally to its inputs and its annotations."""

import math
from dataclasses import dataclass
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from depthfuse.config.input_grid import MAX_STRETCH, Grid, GridSpec
from depthfuse.nn.preprocessing import resize_auxiliary_input, resize_map_input, resize_nearest, resize_rgb_input
from depthfuse.structures import IGNORE_INDEX, BoxAnnotations, Frame
from depthfuse.training.instance_maps import NO_INSTANCE, UNKNOWN_INSTANCE, render_instance_map

# The columns of a sample's `boxes`.
XYXY_COLUMNS = slice(0, 4)  # normalized to the view
CLASS_COLUMN = 4
IGNORE_COLUMN = 5  # 1 for a crowd or a mostly cropped object, and otherwise 0

_FULL_VIEW_COUNT = 2  # the whole frame, and its horizontal flip
_PADDING_GRAY = 114
_MIN_VISIBLE_FRACTION = 0.2  # of a box's area; a box with less inside the view becomes an ignored region


class TrainingSample(TypedDict):
    """The network's inputs and targets for one view."""

    rgb: Tensor  # (3, H, W) uint8
    depth_m: Tensor  # (1, h, w), 0 where invalid or absent
    mask: Tensor  # (h, w) int16 at the size of the logits, IGNORE_INDEX where unlabeled or absent
    boxes: Tensor  # (N, 6); see `unpack_boxes`
    has_boxes: Tensor  # () bool: whether the frame is annotated with boxes, even if it contains no object
    instance_map: NotRequired[Tensor]  # (2h, 2w) int16 row indices of `boxes`; see `instance_maps`
    is_degraded: NotRequired[Tensor]  # () bool: whether `rgb` has a simulated color failure
    restorer_depth_m: NotRequired[Tensor]  # (1, H, W), for the network's `restorer`
    auxiliary_input: NotRequired[Tensor]  # (C, H, W), NaN where invalid
    proposals: NotRequired[Tensor]  # (N, 4) xyxy, normalized to the view


class BoxTargets(NamedTuple):
    """The boxes of one sample, normalized to the view."""

    boxes_xyxy: Tensor  # (N, 4) objects
    class_indices: Tensor  # (N,) int64
    ignored_xyxy: Tensor  # (M, 4) regions that are neither an object nor background


class ColorJitter(NamedTuple):
    """Factors for brightness, contrast and saturation, where 1 is no change, and a hue shift, where 0 is none."""

    brightness: float
    contrast: float
    saturation: float
    hue: float


@dataclass(frozen=True)
class AugmentationParams:
    """The parameters of a view. The crop is in the frame's pixels, and is padded where it exceeds the frame."""

    left: int
    top: int
    width: int
    height: int
    flip: bool = False  # horizontally
    zoom: float = 1.0  # the magnification relative to the full view
    color_jitter: ColorJitter | None = None


def unpack_boxes(boxes: Tensor) -> BoxTargets:
    """Split a sample's (N, 6) `boxes` into objects and ignored regions."""
    is_ignored = boxes[:, IGNORE_COLUMN] != 0
    objects = boxes[~is_ignored]
    return BoxTargets(objects[:, XYXY_COLUMNS], objects[:, CLASS_COLUMN].long(), boxes[is_ignored, XYXY_COLUMNS])


def get_full_view(shape: tuple[int, ...], grid: Grid, flip: bool = False) -> AugmentationParams:
    """Return the view of a whole image of `shape`, padded so that `grid` stretches it by at most MAX_STRETCH."""
    image_height, image_width = shape[:2]
    rows, columns = grid
    aspect_ratio = columns / rows
    width = max(image_width, round(image_height * aspect_ratio / MAX_STRETCH))
    height = max(image_height, round(image_width / aspect_ratio / MAX_STRETCH))
    return AugmentationParams((image_width - width) // 2, (image_height - height) // 2, width, height, flip)


def sample_random_view(
    shape: tuple[int, ...], grid: Grid, max_zoom: float, rng: np.random.Generator, crop: Grid | None = None
) -> AugmentationParams:
    """Return a view of an image of `shape` with a random zoom, position, color jitter and flip.

    With `crop`, the view covers only that many rows and columns of `grid`.
    """
    image_height, image_width = shape[:2]
    rows, columns = grid
    crop_rows, crop_columns = crop or grid
    full_view = get_full_view(shape, grid)
    zoom = math.exp(rng.uniform(0, math.log(max_zoom)))
    width = max(1, round(full_view.width * crop_columns / columns / zoom))
    height = max(1, round(full_view.height * crop_rows / rows / zoom))
    left = round(rng.random() * (image_width - width))
    top = round(rng.random() * (image_height - height))
    brightness, contrast, saturation = rng.uniform(0.75, 1.25, 3)
    color_jitter = ColorJitter(brightness, contrast, saturation, hue=rng.uniform(-0.03, 0.03))
    flip = bool(rng.random() < 0.5)
    return AugmentationParams(left, top, width, height, flip, zoom, color_jitter)


def get_indexed_view(index: int, shape: tuple[int, ...], grid: Grid, max_zoom: float, seed: int) -> AugmentationParams:
    """Return view `index` of a deterministic sequence: the full view, its flip, and then random views."""
    if index < _FULL_VIEW_COUNT:
        return get_full_view(shape, grid, flip=index == 1)
    return sample_random_view(shape, grid, max_zoom, np.random.default_rng([seed, index]))


def build_sample(
    frame: Frame, view: AugmentationParams, grid: Grid, grid_spec: GridSpec, is_flow: bool = False
) -> TrainingSample:
    """Apply `view` to `frame`, and resize it to `grid`. `is_flow` says that the auxiliary input is optical flow."""
    rgb = resize_rgb_input(_crop_array(frame.rgb, view, _PADDING_GRAY), grid, grid_spec)[0] / 255
    if view.color_jitter is not None:
        rgb = _apply_color_jitter(rgb, view.color_jitter)
    mask = torch.full((1, 1), IGNORE_INDEX) if frame.mask is None else _crop_array(frame.mask, view, IGNORE_INDEX)
    sample = TrainingSample(
        rgb=(rgb * 255).round().to(torch.uint8).contiguous(),
        depth_m=crop_depth(frame, view, grid, grid_spec.depth_pixels),
        mask=resize_map_input(mask, grid, grid_spec.mask_pixels)[0, 0].to(torch.int16),
        boxes=torch.zeros(0, 6) if frame.boxes is None else _crop_boxes(frame.boxes, view),
        has_boxes=torch.tensor(frame.boxes is not None),
    )
    if frame.auxiliary_input is not None:
        auxiliary_input = _crop_array(frame.auxiliary_input, view, math.nan)
        sample["auxiliary_input"] = resize_auxiliary_input(auxiliary_input, grid, grid_spec, is_flow)[0]
        if is_flow and view.flip:
            sample["auxiliary_input"][0] *= -1  # the horizontal component
    if frame.proposals is not None:
        proposals_xyxy, visible_fractions = _transform_boxes(frame.proposals, view)
        sample["proposals"] = torch.from_numpy(proposals_xyxy[visible_fractions > 0]).float()
    return sample


def crop_depth(frame: Frame, view: AugmentationParams, grid: Grid, cell_pixels: int) -> Tensor:
    """Return the (1, h, w) depth of `view` with `cell_pixels` pixels along a cell's side, 0 where invalid or absent."""
    depth_m = torch.zeros(1, 1) if frame.depth_m is None else _crop_array(frame.depth_m, view, 0)
    # Zooming in resembles moving the camera closer, so depth decreases by the same factor.
    return resize_map_input(depth_m, grid, cell_pixels)[0] / view.zoom


def add_instance_map(sample: TrainingSample, frame: Frame, view: AugmentationParams) -> None:
    """Add the instance map of `frame` to the result of `build_sample` for the same `view`."""
    rows, columns = sample["mask"].shape
    instance_map = _crop_array(render_instance_map(frame.boxes, frame.rgb.shape), view, NO_INSTANCE)
    instance_map = resize_nearest(instance_map, 2 * rows, 2 * columns, rows_first=True)
    if frame.boxes is not None:
        # The sample omits the boxes outside the view. The two appended entries keep the negative values.
        is_visible = _transform_boxes(frame.boxes.boxes_xyxy, view)[1] > 0
        row_indices = np.r_[
            np.where(is_visible, is_visible.cumsum() - 1, UNKNOWN_INSTANCE), UNKNOWN_INSTANCE, NO_INSTANCE
        ]
        instance_map = torch.from_numpy(row_indices.astype(np.int16)[instance_map.numpy()])
    sample["instance_map"] = instance_map


def _apply_color_jitter(rgb: Tensor, jitter: ColorJitter) -> Tensor:
    """Return a (3, H, W) image in 0..1 with `jitter` applied. The hue shift is approximated by red and blue gains."""
    rgb = transforms.adjust_brightness(rgb.contiguous(), jitter.brightness)
    rgb = transforms.adjust_contrast(rgb, jitter.contrast)
    rgb = transforms.adjust_saturation(rgb, jitter.saturation)
    channel_gains = torch.tensor([1 + 2 * jitter.hue, 1, 1 - 2 * jitter.hue])
    return (rgb * channel_gains.view(3, 1, 1)).clamp(0, 1)


def _crop_array(values: NDArray, view: AugmentationParams, fill_value: float) -> Tensor:
    """Crop and flip (H, W, ...) `values`. Pixels outside the frame are `fill_value`."""
    visible = values[max(view.top, 0) : view.top + view.height, max(view.left, 0) : view.left + view.width]
    padding_top = max(-view.top, 0)
    padding_left = max(-view.left, 0)
    crop = np.full((view.height, view.width, *values.shape[2:]), fill_value, values.dtype)
    crop[padding_top : padding_top + visible.shape[0], padding_left : padding_left + visible.shape[1]] = visible
    return torch.from_numpy(crop).flip(1) if view.flip else torch.from_numpy(crop)


def _crop_boxes(boxes: BoxAnnotations, view: AugmentationParams) -> Tensor:
    """Return a sample's (N, 6) `boxes`: those of the frame that overlap `view`."""
    boxes_xyxy, visible_fractions = _transform_boxes(boxes.boxes_xyxy, view)
    is_ignored = boxes.is_crowd | (visible_fractions < _MIN_VISIBLE_FRACTION)
    rows = np.column_stack([boxes_xyxy, boxes.class_indices, is_ignored])
    return torch.from_numpy(rows[visible_fractions > 0]).float()


def _transform_boxes(boxes_xyxy: NDArray, view: AugmentationParams) -> tuple[NDArray, NDArray]:
    """Return (N, 4) pixel boxes normalized and clipped to `view`, and the (N,) fractions of their areas inside it."""
    corners = (boxes_xyxy.reshape(-1, 2, 2) - (view.left, view.top)) / (view.width, view.height)  # (N, corner, xy)
    if view.flip:
        corners[..., 0] = 1 - corners[:, ::-1, 0]
    clipped = corners.clip(0, 1)
    visible_fractions = (clipped[:, 1] - clipped[:, 0]).prod(1) / (corners[:, 1] - corners[:, 0]).prod(1)
    return clipped.reshape(-1, 4), visible_fractions
