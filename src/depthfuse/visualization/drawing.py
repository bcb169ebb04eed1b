"""Drawing operations on (H, W, 3) uint8 RGB arrays."""

import math
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from depthfuse.io.images import Rgb
from depthfuse.structures import Mask, RgbImage

TEXT_HEIGHT = 18
TEXT_COLOR = (20, 20, 20)
BACKGROUND_COLOR = (255, 255, 255)

_FONT_PATH = Path(__file__).parents[1] / "assets" / "DejaVuSans.ttf"
_FONT_SIZE = 13
_MAX_TEXT_LENGTH = 200
_UNLABELED_COLOR = (0, 0, 0)


class CaptionedBox(NamedTuple):
    """A box to draw."""

    box: Sequence[float]  # xyxy in pixels of the unscaled image
    color: Rgb
    caption: str


@cache
def load_font() -> ImageFont.FreeTypeFont:
    """Return DejaVu Sans. Pillow's default font has no accented letters, and OpenCV's has no Greek ones."""
    return ImageFont.truetype(_FONT_PATH, _FONT_SIZE)


@lru_cache(maxsize=1024)
def render_text(text: str, text_color: Rgb = TEXT_COLOR, background_color: Rgb = BACKGROUND_COLOR) -> NDArray:
    """Return `text` as a one-line image. It is cached, because text would dominate the time to draw an overlay."""
    text = re.sub(r"\s", " ", text[:_MAX_TEXT_LENGTH])
    width = max(1, math.ceil(load_font().getlength(text)))
    image = Image.new("RGB", (width, TEXT_HEIGHT), background_color)
    ImageDraw.Draw(image).text((0, 0), text, text_color, load_font())
    return np.asarray(image)


def scale_image(rgb: RgbImage, scale: float) -> NDArray:
    """Return a copy of `rgb` that is resized by the factor `scale`."""
    height, width = (max(1, round(length * scale)) for length in rgb.shape[:2])
    return cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)


def resize_for_display(values: NDArray, shape: Sequence[int]) -> NDArray:
    """Resize a mask or a depth map to the height and the width in `shape`, by nearest neighbor.

    Unlike `io.orientation.resize_nearest`, it does not align pixel centers, so use it only for drawing.
    """
    height, width = shape[:2]
    return cv2.resize(values, (width, height), interpolation=cv2.INTER_NEAREST)


def paste_image(canvas: NDArray, image: NDArray, x: int, y: int) -> None:
    """Copy `image` into `canvas` with its top-left corner at (x, y), cropped to fit. A negative `y` counts as 0."""
    top = max(y, 0)
    target = canvas[top : top + image.shape[0], x : x + image.shape[1]]
    target[:] = image[: target.shape[0], : target.shape[1]]


def blend_mask(image: NDArray, mask: Mask, palette: Sequence[Rgb], alpha: float = 0.5) -> NDArray:
    """Return `image` blended with the color `palette[index]` of each index in `mask`, and with black at index -1."""
    # NumPy copies elements of four bytes several times faster than those of three.
    colors = np.array([(*color, 0) for color in (*palette, _UNLABELED_COLOR)], np.uint8)
    color_mask = cv2.cvtColor(colors.take(resize_for_display(mask, image.shape), axis=0), cv2.COLOR_RGBA2RGB)
    return cv2.addWeighted(image, 1 - alpha, color_mask, alpha, 0)


def draw_boxes(image: NDArray, boxes: Sequence[CaptionedBox], scale: float) -> None:
    """Draw `boxes` in order on `image`, which was resized by `scale`. All captions are above all outlines."""
    for box, color, _ in boxes:
        draw_box_outline(image, box, color, scale)
    for box, color, caption in boxes:
        draw_caption(image, box, color, caption, scale)


def draw_box_outline(image: NDArray, box: Sequence[float], color: Rgb, scale: float) -> None:
    """Draw an xyxy `box` on `image`, which was resized by `scale`."""
    x1, y1, x2, y2 = (round(coordinate * scale) for coordinate in box)
    for inset in (0, 1):
        cv2.rectangle(image, (x1 + inset, y1 + inset), (x2 - 1 - inset, y2 - 1 - inset), color)


def draw_caption(image: NDArray, box: Sequence[float], color: Rgb, caption: str, scale: float) -> None:
    """Draw `caption`, with a border of `color`, above an xyxy `box` on `image`, which was resized by `scale`."""
    # Rendered word by word, because words repeat between frames more often than captions do.
    words = [*caption.split(), ""]
    text_image = np.hstack([render_text(f" {word}", BACKGROUND_COLOR, TEXT_COLOR) for word in words])
    text_width = text_image.shape[1]
    x = max(0, min(round(box[0] * scale), image.shape[1] - text_width))
    y = max(0, round(box[1] * scale) - TEXT_HEIGHT + 1)
    paste_image(image, text_image, x, y)
    cv2.rectangle(image, (x, y), (x + text_width - 1, y + TEXT_HEIGHT - 1), color)
