"""Plots precision-recall curves as a PNG file."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.io.images import encode_image
from depthfuse.metrics.detection import PrecisionRecallCurves
from depthfuse.progress import escape_control_characters
from depthfuse.visualization.drawing import BACKGROUND_COLOR, TEXT_HEIGHT, paste_image, render_text

_MAX_COLUMNS = 5
_MAX_PANELS = 100
_MAX_TITLE_LENGTH = 26
_PANEL_WIDTH = 236
_PANEL_HEIGHT = 210
_PLOT_ORIGIN = np.array([36, 184])  # the pixel of a panel at which recall and precision are 0
_PLOT_SCALE = np.array([184, -156])  # pixels per unit of recall and of precision
_TICKS = (0, 0.5, 1)
_MARGIN = 28  # around the panels, for the legend and the names of the axes
_GRID_COLOR = (215, 215, 215)
_CURVE_COLORS = ((31, 119, 180), (255, 127, 14), (44, 160, 44), (214, 39, 40), (148, 103, 189), (140, 86, 75))


def plot_precision_recall(path: Path, curves_by_model: Mapping[str, PrecisionRecallCurves]) -> None:
    """Write a figure with one panel for the mean and one per class. All models must have the same classes."""
    all_curves = list(curves_by_model.values())
    recall = all_curves[0]["recall"]
    panels = [_draw_panel("Mean of all classes", recall, [curves["mean"] for curves in all_curves])]
    for name in list(all_curves[0]["classes"])[: _MAX_PANELS - 1]:
        title = escape_control_characters(name)[:_MAX_TITLE_LENGTH]
        panels.append(_draw_panel(title, recall, [curves["classes"][name] for curves in all_curves]))

    width = min(len(panels), _MAX_COLUMNS) * _PANEL_WIDTH + _MARGIN
    height = math.ceil(len(panels) / _MAX_COLUMNS) * _PANEL_HEIGHT + 2 * _MARGIN
    figure = np.full((height, width, 3), BACKGROUND_COLOR, np.uint8)
    for index, panel in enumerate(panels):
        row, column = divmod(index, _MAX_COLUMNS)
        paste_image(figure, panel, _MARGIN + column * _PANEL_WIDTH, _MARGIN + row * _PANEL_HEIGHT)
    _paste_centered(figure, render_text("Recall"), (width + _MARGIN) // 2, height - _MARGIN // 2)
    _paste_centered(figure, np.rot90(render_text("Precision at IoU 0.5")), _MARGIN // 2, height // 2)
    if len(curves_by_model) > 1:
        entries = [render_text(f" ■ {name}  ", color) for name, color in zip(curves_by_model, cycle(_CURVE_COLORS))]
        _paste_centered(figure, np.hstack(entries), (width + _MARGIN) // 2, _MARGIN // 2)
    path.write_bytes(encode_image(figure, "PNG"))


def _draw_panel(title: str, recall: Sequence[float], precision_curves: Sequence[Sequence[float]]) -> NDArray:
    """Return the image of one plot. Each precision holds from the previous level of `recall` up to its own."""
    panel = np.full((_PANEL_HEIGHT, _PANEL_WIDTH, 3), BACKGROUND_COLOR, np.uint8)

    def convert_to_pixels(points: Sequence | NDArray) -> NDArray:
        return np.rint(_PLOT_ORIGIN + _PLOT_SCALE * points).astype(np.int32)

    left, bottom = _PLOT_ORIGIN.tolist()
    for tick in _TICKS:
        grid_lines = convert_to_pixels([[(tick, 0), (tick, 1)], [(0, tick), (1, tick)]])
        cv2.polylines(panel, list(grid_lines), False, _GRID_COLOR)
        x, y = convert_to_pixels((tick, tick)).tolist()
        _paste_centered(panel, render_text(f"{tick:.1f}"), x, bottom + TEXT_HEIGHT - 4)
        _paste_centered(panel, render_text(f"{tick:.1f}"), left - TEXT_HEIGHT, y)
    _paste_centered(panel, render_text(title), convert_to_pixels((0.5, 1))[0], TEXT_HEIGHT - 4)
    for precision, color in zip(precision_curves, cycle(_CURVE_COLORS)):
        steps = np.column_stack([np.repeat(recall, 2)[:-1], np.repeat(precision, 2)[1:]])
        cv2.polylines(panel, [convert_to_pixels(steps)], False, color, lineType=cv2.LINE_AA)
    return panel


def _paste_centered(canvas: NDArray, image: NDArray, x: int, y: int) -> None:
    """Copy `image` into `canvas` with its center at (x, y), or as near to it as the top and left edges allow."""
    paste_image(canvas, image, max(x - image.shape[1] // 2, 0), y - image.shape[0] // 2)
