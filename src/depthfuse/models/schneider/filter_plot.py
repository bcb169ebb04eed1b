"""Plots the filters of each stream's first convolution, as the paper does."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from depthfuse.models.schneider.network import SchneiderNetwork
from depthfuse.visualization.drawing import load_font

FILTER_PLOT_FILE = "filters.png"

_COLUMN_COUNT = 8
_TILE_PX = 55
_GAP_PX = 4
_TITLE_HEIGHT_PX = 28
_PANEL_MARGIN_PX = 3 * _GAP_PX


def write_filter_plot(network: SchneiderNetwork, directory: Path) -> None:
    """Write FILTER_PLOT_FILE into `directory`."""
    draw_filter_panels(get_input_filters(network)).save(directory / FILTER_PLOT_FILE)


def get_input_filters(network: SchneiderNetwork) -> dict[str, NDArray]:
    """Return (filters, channels, h, w) weights by title: those for RGB, and for each channel of the second input."""
    weights = {
        part: stream.stages.first_conv.weight.detach().float().cpu().numpy()
        for part, stream in network.streams.items()
        if stream.stages is not None
    }
    panels = {}
    if "colour" in weights:
        panels["Color"] = weights["colour"][:, :3]
    if network.depth is None:
        return panels
    second_filters = weights["colour"][:, 3:] if network.architecture.fusion == "early" else weights["depth"]
    if network.architecture.modality == "depth":
        return panels | {"Depth": second_filters}
    for index in range(second_filters.shape[1] - 1):  # the last channel marks invalid pixels
        panels[f"Channel {index + 1}"] = second_filters[:, index : index + 1]
    return panels


def draw_filter_panels(panels: Mapping[str, NDArray]) -> Image.Image:
    """Return an image with a titled grid of tiles for each (filters, channels, h, w) array of `panels`."""
    pitch = _TILE_PX + _GAP_PX
    panel_width = _GAP_PX + _COLUMN_COUNT * pitch + _PANEL_MARGIN_PX
    row_count = max(math.ceil(len(filters) / _COLUMN_COUNT) for filters in panels.values())
    image_size = (len(panels) * panel_width - _PANEL_MARGIN_PX, _TITLE_HEIGHT_PX + row_count * pitch)
    image = Image.new("RGB", image_size, "white")
    for panel_index, (title, filters) in enumerate(panels.items()):
        left = panel_index * panel_width + _GAP_PX
        filter_count, _, height, width = filters.shape
        caption = f"{title}: {filter_count} filters of {width}x{height}"
        ImageDraw.Draw(image).text((left, _GAP_PX), caption, "black", load_font())
        for filter_index, tile in enumerate(_render_tiles(filters)):
            row, column = divmod(filter_index, _COLUMN_COUNT)
            image.paste(tile, (left + column * pitch, _TITLE_HEIGHT_PX + row * pitch))
    return image


def _render_tiles(filters: NDArray) -> list[Image.Image]:
    """Return an RGB or grayscale tile for each filter. It is scaled by its largest magnitude, with 0 as mid-gray."""
    normalized = filters / np.abs(filters).max((1, 2, 3), keepdims=True).clip(1e-12)
    pixels = np.rint(127.5 * (1 + normalized)).astype(np.uint8).transpose(0, 2, 3, 1)
    if pixels.shape[3] == 1:
        pixels = pixels[..., 0]
    return [Image.fromarray(tile).resize((_TILE_PX, _TILE_PX), Image.Resampling.NEAREST) for tile in pixels]
