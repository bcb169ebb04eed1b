"""Lays out line charts, which the templates draw as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Series = tuple[Sequence[float], Sequence[float]]  # x values and y values

_MARGIN_LEFT = 42
_MARGIN_TOP = 8
_MARGIN_RIGHT = 14
_MARGIN_BOTTOM = 38


@dataclass(frozen=True)
class Chart:
    """A line chart, with all positions in SVG units."""

    title: str
    x_label: str
    size: tuple[int, int]  # width and height
    plot_area: tuple[int, int, int, int]  # left, top, right and bottom
    x_ticks: list[tuple[float, str]]  # position and label
    y_ticks: list[tuple[float, str]]
    lines: dict[str, list[tuple[float, float]]]  # the points of each series, by its name


def build_chart(
    title: str, x_label: str, series: Mapping[str, Series], y_max: float | None = None, is_small: bool = False
) -> Chart:
    """Return the layout of `series`, on axes that include 0. The y axis ends at `y_max` if it is given."""
    width, height = (210, 170) if is_small else (520, 240)
    right = width - _MARGIN_RIGHT
    bottom = height - _MARGIN_BOTTOM
    all_x = np.concatenate([[0], *(x for x, _ in series.values())])
    all_y = np.concatenate([[0], *(y for _, y in series.values())])
    x_ticks = _compute_ticks(0, all_x.max(), max_intervals=2 if is_small else 6)
    y_ticks = _compute_ticks(all_y.min(), y_max or all_y.max(), max_intervals=2 if is_small else 5)

    def scale_x(values: Sequence[float]) -> list[float]:
        return np.interp(values, (x_ticks[0], x_ticks[-1]), (_MARGIN_LEFT, right)).round(1).tolist()

    def scale_y(values: Sequence[float]) -> list[float]:
        return np.interp(values, (y_ticks[0], y_ticks[-1]), (bottom, _MARGIN_TOP)).round(1).tolist()

    return Chart(
        title=title,
        x_label=x_label,
        size=(width, height),
        plot_area=(_MARGIN_LEFT, _MARGIN_TOP, right, bottom),
        x_ticks=list(zip(scale_x(x_ticks), (f"{value:g}" for value in x_ticks), strict=True)),
        y_ticks=list(zip(scale_y(y_ticks), (f"{value:g}" for value in y_ticks), strict=True)),
        lines={name: list(zip(scale_x(x), scale_y(y), strict=True)) for name, (x, y) in series.items()},
    )


def _compute_ticks(low: float, high: float, max_intervals: int) -> list[float]:
    """Return round values that span `low` to `high`."""
    min_step = (high - low or 1) / max_intervals
    magnitude = 10 ** math.floor(math.log10(min_step))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= min_step)
    first_index = math.floor(low / step)
    last_index = max(math.ceil(high / step - 1e-9), first_index + 1)
    return [index * step for index in range(first_index, last_index + 1)]
