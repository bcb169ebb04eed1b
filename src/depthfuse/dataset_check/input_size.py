"""Selects the network's input size for a dataset, and reports how many objects are too small at that size."""

import math
from dataclasses import dataclass

from depthfuse.config.input_grid import Grid, GridChoice, fit_grid_to_aspect
from depthfuse.config.recipe import InputSizeOptions, Recipe
from depthfuse.datasets.validation.object_sizes import MIN_OBJECT_SIDE
from depthfuse.datasets.validation.statistics import DatasetStatistics

_OBJECT_DESCRIPTIONS = {"boxes": "boxes", "regions": "mask regions"}


@dataclass(frozen=True)
class InputSizeReport:
    """The selected input grid and its effect on small objects."""

    grid: Grid
    small_fractions: dict[str, float | None]  # from `ObjectSizes.compute_small_fractions`
    summary: str  # for the log


def select_input_size(statistics: DatasetStatistics, recipe: Recipe, options: InputSizeOptions) -> InputSizeReport:
    """Select `options.grid`, fitted to the images' aspect ratio, or else the grid that `recipe` selects."""
    if options.grid is None:
        choice = recipe.select_input_grid(statistics, options)
    else:
        choice = GridChoice(fit_grid_to_aspect(options.grid, statistics.aspect_ratio), "from --size")
    width, height = recipe.grid_spec.get_input_size(choice.grid)
    small_fractions = statistics.object_sizes.compute_small_fractions(math.sqrt(width * height))

    summary = f"Input size: {width}x{height} ({choice.reason}; change it with --size)."
    phrases = [
        f"{fraction:.0%} of the {_OBJECT_DESCRIPTIONS[name]}"
        for name, fraction in small_fractions.items()
        if fraction is not None
    ]
    if phrases:
        summary += f" Too small at that size, under {MIN_OBJECT_SIDE} pixels: {' and '.join(phrases)}."
    return InputSizeReport(choice.grid, small_fractions, summary)
