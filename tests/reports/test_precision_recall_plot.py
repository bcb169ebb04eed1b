"""The positions of the curves in precision_recall.png."""

from pathlib import Path

import numpy as np
from scenes import load_image

from depthfuse.reports.precision_recall_plot import plot_precision_recall


def test_curve_steps_down_at_its_recall():
    curves = {"recall": [0, 0.25, 1], "mean": [1, 1, 0.5], "classes": {}}
    plot_precision_recall(Path("plot.png"), {"model": curves})
    red, _, blue = np.unstack(load_image("plot.png").astype(int), axis=2)
    rows, columns = np.nonzero(blue - red > 60)
    is_lower_step = rows > (rows.min() + rows.max()) / 2
    step_fraction = (columns[is_lower_step].min() - columns.min()) / np.ptp(columns)
    assert 0.23 < step_fraction < 0.27


def test_each_class_has_a_panel_with_its_own_curve():
    curves = {"recall": [0, 1], "mean": [0.5, 0.5], "classes": {"high": [0.9, 0.9], "low": [0.1, 0.1]}}
    plot_precision_recall(Path("plot.png"), {"model": curves})
    red, _, blue = np.unstack(load_image("plot.png").astype(int), axis=2)
    mean_row, high_row, low_row = (panel.sum(axis=1).argmax() for panel in np.array_split(blue - red, 3, axis=1))
    assert (mean_row - high_row) - (low_row - mean_row) in (-1, 0, 1)
    assert high_row < mean_row
