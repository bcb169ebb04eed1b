"""The colors of classes, of objects and of depth values."""

import colorsys
import math
from functools import cache, lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.io.depth_statistics import sample_valid_depth
from depthfuse.io.images import Rgb
from depthfuse.io.masks import compute_class_fractions
from depthfuse.structures import DepthMap, Mask, RgbImage

DepthRange = tuple[float, float]  # the depths in meters at the two ends of the colormap

_FIRST_HUE = 0.58
_HUE_STEP = 0.618034  # the golden angle, as a fraction of the hue circle
_SATURATIONS_AND_VALUES = ((0.85, 1.0), (0.45, 1.0), (0.9, 0.7))
_MAX_LEGEND_CLASSES = 30
_MIN_LEGEND_FRACTION = 0.001
_DEPTH_SAMPLE_COUNT = 5000


def get_class_color(index: int) -> Rgb:
    """Return the color of a class index. Nearby indices differ in both hue and shade."""
    saturation, value = _SATURATIONS_AND_VALUES[index % len(_SATURATIONS_AND_VALUES)]
    return _convert_hsv(_FIRST_HUE + index * _HUE_STEP, saturation, value)


def get_object_color(number: int) -> Rgb:
    """Return the color of an object's index or track id. It is fully saturated, unlike those of the classes."""
    return _convert_hsv(number * _HUE_STEP, 1, 1)


def _convert_hsv(hue: float, saturation: float, value: float) -> Rgb:
    red, green, blue = colorsys.hsv_to_rgb(hue % 1, saturation, value)
    return round(255 * red), round(255 * green), round(255 * blue)


@lru_cache(maxsize=8)
def get_class_colors(mask_classes: tuple[str, ...], box_classes: tuple[str, ...]) -> dict[str, Rgb]:
    """Return the color of each class name, with the mask classes first and in the order of their indices."""
    names = dict.fromkeys([*mask_classes, *box_classes])
    return {name: get_class_color(index) for index, name in enumerate(names)}


def select_legend_classes(mask: Mask) -> list[int]:
    """Return the indices of the classes that cover enough of `mask` to be listed, by descending area."""
    fractions = compute_class_fractions(mask)
    largest_classes = np.argsort(-fractions)[:_MAX_LEGEND_CLASSES].tolist()
    return [index for index in largest_classes if fractions[index] >= _MIN_LEGEND_FRACTION]


def compute_depth_range(depth_m: DepthMap) -> DepthRange:
    """Return the 1st and the 99th percentile of the valid depth. The second is at least 1% above the first."""
    sorted_depth_m = sample_valid_depth(depth_m, _DEPTH_SAMPLE_COUNT)
    if sorted_depth_m.size:
        tail_count = sorted_depth_m.size // 100
        near_m, far_m = sorted_depth_m[[tail_count, -1 - tail_count]].tolist()
    else:
        near_m = far_m = 1.0
    return near_m, max(far_m, near_m * 1.01)


def colorize_depth(depth_m: DepthMap, depth_range: DepthRange) -> RgbImage:
    """Return `depth_m` on a logarithmic color scale from red (near) to blue (far). Invalid pixels are black."""
    near_m, far_m = depth_range
    scale = 254 / math.log(far_m / near_m)
    log_depth = np.log(depth_m.clip(near_m, far_m))
    color_indices = cv2.convertScaleAbs(log_depth, alpha=-scale, beta=1 + scale * math.log(far_m))
    colorized: NDArray = cv2.applyColorMap(color_indices * (depth_m > 0), get_depth_colormap())
    return colorized


@cache
def get_depth_colormap() -> NDArray:
    """Return the (256, 1, 3) RGB lookup table for depth: black at 0, then Turbo from 1 (far) to 255 (near)."""
    bgr_colormap = cv2.applyColorMap(np.arange(256, dtype=np.uint8)[:, None], cv2.COLORMAP_TURBO)
    colormap = bgr_colormap[..., ::-1].copy()
    colormap[0] = 0
    return colormap
