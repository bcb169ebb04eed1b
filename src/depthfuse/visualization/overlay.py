"""The overlay of a prediction: the image with its mask and boxes, the depth map beside it, and their legends."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from depthfuse.io.images import Rgb
from depthfuse.structures import IGNORE_INDEX, DepthMap, DetectedObject, Mask, RgbImage
from depthfuse.visualization.colors import (
    DepthRange,
    colorize_depth,
    compute_depth_range,
    get_class_colors,
    get_depth_colormap,
    get_object_color,
    select_legend_classes,
)
from depthfuse.visualization.drawing import (
    BACKGROUND_COLOR,
    TEXT_HEIGHT,
    blend_mask,
    draw_box_outline,
    draw_caption,
    paste_image,
    render_text,
    resize_for_display,
    scale_image,
)
from depthfuse.visualization.objects import draw_instance_mask, draw_wireframe

if TYPE_CHECKING:
    from depthfuse.inference.prediction import Prediction

JPEG_QUALITY = 90

# Lengths are in pixels.
_MIN_LONG_SIDE = 480  # of the image
_MAX_LONG_SIDE = 1280
_MIN_PANEL_WIDTH = 320
_MARGIN = 8
_LINE_HEIGHT = 22
_SWATCH_SIZE = 14  # also the height of the colorbar
_SWATCH_OFFSET = 2  # from the top of its line
_LEGEND_TEXT_OFFSET = 18  # from the left of the swatch
_LEGEND_ENTRY_PADDING = 32  # the width of a legend entry without its text

_MIN_LEGEND_LINES = 2
_VIDEO_LEGEND_LINES = 3
_VIDEO_RANGE_FACTOR = 1.5
_WARNING_COLOR = (198, 40, 40)


@dataclass
class OverlayStyle:
    """The layout and the depth range, which must be equal in all frames of a video."""

    has_depth_panel: bool = False
    near_m: float | None = None
    far_m: float | None = None

    def resolve_depth_range(self, depth_m: DepthMap) -> DepthRange:
        """Return the depth range. The first call sets a missing limit from `depth_m`, widened for later frames."""
        if not (self.near_m and self.far_m):
            near_m, far_m = compute_depth_range(depth_m)
            self.near_m = self.near_m or min(near_m, self.far_m or near_m) / _VIDEO_RANGE_FACTOR
            self.far_m = self.far_m or max(far_m, self.near_m) * _VIDEO_RANGE_FACTOR
        return self.near_m, self.far_m


@dataclass(frozen=True)
class _LegendEntry:
    """A class name and its position in the legend, in pixels."""

    name: str
    x: int
    y: int  # relative to the top of the legend


def draw_overlay(prediction: Prediction, style: OverlayStyle | None = None, *, boxes_3d: bool = False) -> RgbImage:
    """Return the overlay of `prediction` on its image. With `style`, its size does not depend on the results."""
    colors = get_class_colors(tuple(prediction.mask_classes or ()), tuple(prediction.box_classes or ()))
    image = _draw_prediction(prediction, colors, boxes_3d)
    height, width = image.shape[:2]
    panel_width = max(width, _MIN_PANEL_WIDTH)
    legend = _arrange_legend(_get_legend_names(prediction, list(colors)), panel_width)

    has_depth_panel = prediction.depth is not None
    if style is None:
        last_line_y = legend[-1].y if legend else 0
        legend_height = max(last_line_y + _LINE_HEIGHT, _MIN_LEGEND_LINES * _LINE_HEIGHT)
    else:
        legend_height = _VIDEO_LEGEND_LINES * _LINE_HEIGHT
        has_depth_panel |= style.has_depth_panel
    canvas_width = 2 * panel_width if has_depth_panel else panel_width
    canvas = np.full((height + legend_height + 2 * _MARGIN, canvas_width, 3), BACKGROUND_COLOR[0], np.uint8)

    paste_image(canvas, image, 0, 0)
    _draw_legend(canvas, [entry for entry in legend if entry.y < legend_height], colors, top=height + _MARGIN)
    if prediction.depth is not None:
        depth_m = resize_for_display(prediction.depth, image.shape)
        is_metric = prediction.depth_source != "relative"
        depth_range = style.resolve_depth_range(depth_m) if style and is_metric else compute_depth_range(depth_m)
        paste_image(canvas, colorize_depth(depth_m, depth_range), panel_width, 0)
        near_text, far_text = [f"{limit_m:.2f} m" for limit_m in depth_range] if is_metric else ["near", "far"]
        labels = (near_text, f"{prediction.depth_source} depth", far_text)
        _draw_colorbar(canvas, labels, left=panel_width + _MARGIN, top=height + _MARGIN)
    return canvas


def _draw_prediction(prediction: Prediction, colors: dict[str, Rgb], boxes_3d: bool) -> NDArray:
    """Return a resized copy of the image with the semantic mask, the objects and any sensor warning."""
    long_side = max(prediction.rgb.shape[:2])
    scale = min(max(long_side, _MIN_LONG_SIDE), _MAX_LONG_SIDE) / long_side
    image = scale_image(prediction.rgb, scale)
    canvas = image.copy() if prediction.mask is None else blend_mask(image, prediction.mask, list(colors.values()))

    # Reversed, so that the highest score is drawn on top.
    objects = [(item, select_object_color(item, index, colors)) for index, item in enumerate(prediction.objects or ())][
        ::-1
    ]
    for item, color in objects:
        if item.has_instance_mask and item.mask is not None:
            draw_instance_mask(canvas, image, item.mask, color, scale)
    for item, color in objects:
        if boxes_3d and item.box_3d is not None and prediction.camera is not None:
            draw_wireframe(canvas, item.box_3d, prediction.camera, color, scale)
        else:
            draw_box_outline(canvas, item.box, color, scale)
    for item, color in objects:
        draw_caption(canvas, item.box, color, format_caption(item, prediction.depth_source == "estimated"), scale)

    dropouts = {"No depth from the sensor": prediction.sensor_dropout, "No usable color": prediction.color_dropout}
    if text := ". ".join(message for message, is_dropout in dropouts.items() if is_dropout):
        warning = render_text(f" {text} ", BACKGROUND_COLOR, _WARNING_COLOR)
        paste_image(canvas, warning, 0, canvas.shape[0] - TEXT_HEIGHT)
    return canvas


def _has_class_color(detection: DetectedObject) -> bool:
    return detection.track_id is None and not detection.has_instance_mask


def select_object_color(detection: DetectedObject, index: int, class_colors: dict[str, Rgb]) -> Rgb:
    """Return the color of the object's track, else of its `index` if it has an instance mask, else of its class."""
    if _has_class_color(detection):
        return class_colors[detection.label]
    return get_object_color(index if detection.track_id is None else detection.track_id)


def format_caption(detection: DetectedObject, is_estimated: bool) -> str:
    """Return the track id, the class, the score and the distance, which has a tilde if it is estimated."""
    caption = f"{detection.label} {detection.score:.0%}"
    if detection.track_id is not None:
        caption = f"#{detection.track_id} {caption}"
    if detection.distance_m is None:
        return caption
    prefix = "~" if is_estimated else ""
    return f"{caption} {prefix}{detection.distance_m:.2f} m"


def _get_legend_names(prediction: Prediction, class_names: list[str]) -> list[str]:
    """Return the names of the mask's largest classes, and then those of the objects that have their class's color."""
    mask_indices = [] if prediction.mask is None else select_legend_classes(_get_visible_mask(prediction))
    names = [class_names[index] for index in mask_indices]
    names += [detection.label for detection in prediction.objects or () if _has_class_color(detection)]
    return list(dict.fromkeys(names))


def _get_visible_mask(prediction: Prediction) -> Mask:
    """Return the semantic mask with IGNORE_INDEX at the pixels that instance masks cover."""
    bitmaps = [item.mask for item in prediction.objects or () if item.has_instance_mask and item.mask is not None]
    if not bitmaps:
        return prediction.mask
    mask = prediction.mask.astype(np.int32)
    for bitmap in bitmaps:
        mask[bitmap.window][bitmap.pixels] = IGNORE_INDEX
    return mask


def _arrange_legend(names: list[str], width: int) -> list[_LegendEntry]:
    """Return the position of each name, in lines that wrap at `width` pixels."""
    entries = []
    x, y = _MARGIN, 0
    for name in names:
        entry_width = render_text(name).shape[1] + _LEGEND_ENTRY_PADDING
        if x > _MARGIN and x + entry_width > width:
            x, y = _MARGIN, y + _LINE_HEIGHT
        entries.append(_LegendEntry(name, x, y))
        x += entry_width
    return entries


def _draw_legend(canvas: NDArray, entries: list[_LegendEntry], colors: dict[str, Rgb], top: int) -> None:
    """Draw a color swatch and the class name of each entry on `canvas`. The legend starts at row `top`."""
    for entry in entries:
        swatch_top = top + entry.y + _SWATCH_OFFSET
        canvas[swatch_top : swatch_top + _SWATCH_SIZE, entry.x : entry.x + _SWATCH_SIZE] = colors[entry.name]
        paste_image(canvas, render_text(entry.name), entry.x + _LEGEND_TEXT_OFFSET, top + entry.y)


def _draw_colorbar(canvas: NDArray, labels: tuple[str, str, str], left: int, top: int) -> None:
    """Draw the depth colormap, and below it `labels` at its near end, at its center and at its far end."""
    width = _MIN_PANEL_WIDTH - 2 * _MARGIN
    bar_top = top + _SWATCH_OFFSET
    color_indices = np.linspace(255, 1, width).astype(int)
    canvas[bar_top : bar_top + _SWATCH_SIZE, left : left + width] = get_depth_colormap()[color_indices, 0]
    for alignment, text in zip((0, 0.5, 1), labels, strict=True):
        text_image = render_text(text)
        paste_image(canvas, text_image, left + round(alignment * (width - text_image.shape[1])), top + _LINE_HEIGHT)
