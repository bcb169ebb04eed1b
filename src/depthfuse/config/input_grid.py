"""A network's input size, expressed as a grid of square cells."""

import math
import re
from dataclasses import dataclass

from depthfuse.errors import DepthfuseError
from depthfuse.options.choices import InputSize

Grid = tuple[int, int]  # rows and columns of cells

MAX_STRETCH = 1.1  # the largest change of aspect ratio that is accepted before another grid is chosen
LOG_ASPECT_STEP = math.log(16) / 4096  # the quantization step of log(aspect ratio)


@dataclass(frozen=True)
class GridSpec:
    """The resolution of a network's inputs and targets, in pixels along one side of a cell."""

    rgb_pixels: int
    depth_pixels: int  # also of an auxiliary input
    mask_pixels: int  # of the segmentation logits
    max_cells: int  # in a grid

    def get_input_size(self, grid: Grid) -> tuple[int, int]:
        """Return the width and height in pixels of the RGB input for `grid`."""
        rows, columns = grid
        return columns * self.rgb_pixels, rows * self.rgb_pixels


# A cell of a convolutional network is one position of its feature map at stride 32.
CNN_GRID = GridSpec(rgb_pixels=32, depth_pixels=32, mask_pixels=8, max_cells=8192)


@dataclass(frozen=True)
class GridChoice:
    """An input grid, with the reason for it as a phrase for the log."""

    grid: Grid
    reason: str


def compute_grid(aspect_ratio: float, cell_count: int) -> Grid:
    """Return a grid of about `cell_count` cells whose columns / rows is close to `aspect_ratio`."""
    elongation = max(aspect_ratio, 1 / aspect_ratio)
    short_side = max(2, round(math.sqrt(cell_count / elongation)))
    long_side = max(2, min(round(short_side * elongation), round(1.1 * cell_count / short_side)))
    return (short_side, long_side) if aspect_ratio >= 1 else (long_side, short_side)


def select_native_grid(aspect_ratio: float, pixel_count: float, max_pixels: int) -> GridChoice:
    """Return the CNN grid that matches images of `pixel_count` pixels, limited to `max_pixels`."""
    cell_count = min(pixel_count, max_pixels) / CNN_GRID.rgb_pixels**2
    return GridChoice(compute_grid(aspect_ratio, round(cell_count)), "the image size, up to max_pixels")


def fit_grid_to_aspect(grid: Grid, aspect_ratio: float) -> Grid:
    """Return `grid` if it is within MAX_STRETCH of `aspect_ratio`, else a grid of equal area with that ratio."""
    # Quantized, because an exported graph looks its grid up in a table and must round ties in the same way.
    aspect_ratio = math.exp(round(math.log(aspect_ratio) / LOG_ASPECT_STEP) * LOG_ASPECT_STEP)
    rows, columns = grid
    stretch = columns / rows / aspect_ratio
    if 1 / MAX_STRETCH <= stretch <= MAX_STRETCH:
        return grid
    return compute_grid(aspect_ratio, rows * columns)


def parse_size(size: InputSize, grid_spec: GridSpec, option: str = "--size") -> Grid:
    """Return the grid that is closest to `size`. `option` names the argument in the error message."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    if match := re.fullmatch(r"(?P<width>\d{1,6})\s*[xX]\s*(?P<height>\d{1,6})", text.strip()):
        rows = round(int(match["height"]) / grid_spec.rgb_pixels)
        columns = round(int(match["width"]) / grid_spec.rgb_pixels)
        if min(rows, columns) >= 2 and rows * columns <= grid_spec.max_cells:
            return rows, columns
    min_side = 2 * grid_spec.rgb_pixels
    max_megapixels = grid_spec.max_cells * grid_spec.rgb_pixels**2 // 10_000 / 100
    raise DepthfuseError(
        f"{option} {text} is invalid. Give WxH, such as 448x336, from {min_side}x{min_side} to {max_megapixels} "
        "megapixels."
    )
