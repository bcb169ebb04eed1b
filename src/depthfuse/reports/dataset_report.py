"""The HTML report of `check`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from depthfuse.datasets.diagnostics import group_records
from depthfuse.datasets.validation.checks import DatasetValidation
from depthfuse.datasets.validation.statistics import DEPTH_BIN_EDGES_M, sample_evenly
from depthfuse.errors import FileError
from depthfuse.io.images import Rgb
from depthfuse.reports.html import encode_data_url, get_css_colors, write_html
from depthfuse.visualization.colors import get_class_colors, select_legend_classes
from depthfuse.visualization.previews import draw_annotations, draw_depth_edges

_PREVIEW_COUNT = 6


def write_dataset_report(path: Path, report: dict[str, Any], validation: DatasetValidation | None) -> None:
    """Write the result of `check` as HTML. `validation` is None if the dataset could not be opened."""
    mask_classes = tuple(row["name"] for row in report["mask_classes"])
    box_classes = tuple(row["name"] for row in report["box_classes"])
    write_html(
        path,
        "check.html",
        report=report,
        problem_groups=group_records(report["problems"]),
        colors=get_css_colors(mask_classes, box_classes),
        previews=list(_build_previews(validation, get_class_colors(mask_classes, box_classes))) if validation else [],
        depth_bins=_build_depth_bins(validation) if validation and report["depth"] else [],
    )


def _build_previews(validation: DatasetValidation, colors: dict[str, Rgb]) -> Iterator[dict[str, Any]]:
    """Yield the annotation and depth edge overlays of a few frames, preferring annotated ones."""
    dataset = validation.dataset
    statistics = validation.statistics
    annotated_indices = np.union1d(statistics.pixels["frame"], statistics.boxes["frame"]).astype(np.intp).tolist()
    box_class_names = [category.name for category in dataset.box_classes]
    for frame_index in sample_evenly(annotated_indices or range(len(dataset.samples)), _PREVIEW_COUNT):
        sample = dataset.samples[frame_index]
        try:
            frame = dataset.read(sample)
        except FileError:
            continue  # the report lists it as a problem
        legend = []
        if frame.mask is not None and dataset.mask_classes:
            legend = [dataset.mask_classes[index].name for index in select_legend_classes(frame.mask)]
        yield {
            "name": dataset.get_relative_name(sample),
            "split": sample.split,
            "annotations": encode_data_url(draw_annotations(frame, colors, box_class_names)),
            "depth_edges": None if frame.depth_m is None else encode_data_url(draw_depth_edges(frame)),
            "legend": legend,
        }


def _build_depth_bins(validation: DatasetValidation) -> list[dict[str, float]]:
    """Return the depth histogram's bins, from the first to the last that is not empty."""
    counts = validation.statistics.depth_histogram
    nonempty_indices = np.flatnonzero(counts)
    if not nonempty_indices.size:
        return []
    return [
        {
            "min_m": DEPTH_BIN_EDGES_M[index],
            "max_m": DEPTH_BIN_EDGES_M[index + 1],
            "fraction": counts[index] / counts.sum(),
            "height": counts[index] / counts.max(),
        }
        for index in range(nonempty_indices[0], nonempty_indices[-1] + 1)
    ]
