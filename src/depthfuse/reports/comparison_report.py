"""The HTML report of `compare`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from depthfuse.options.choices import LIGHTING_TITLES, METRIC_TITLES
from depthfuse.reports.evaluation_report import (
    EvaluationDetails,
    build_box_confusion_table,
    build_confusion_table,
    build_precision_charts,
)
from depthfuse.reports.html import get_css_colors, write_html
from depthfuse.reports.svg_charts import build_chart

_DISTANCE_METRIC_TITLES = {"miou": "mIoU", "recall": "Recall of objects", "rel": "Relative error of estimated depth"}
_MIN_AXIS_LIMIT = 0.01
_MAX_PLOTTED_MARGIN = 0.1


def write_comparison_report(
    path: Path,
    report: Mapping[str, Any],
    details: Mapping[str, EvaluationDetails],
    histories: Mapping[str, Sequence[Sequence[float]]],
) -> None:
    """Write the result of `compare` as HTML. `details` and `histories` are of each model's first seed, by name."""
    losses = {name: ([row[0] for row in rows], [row[1] for row in rows]) for name, rows in histories.items()}
    first_details = next(iter(details.values()))
    distance_bins = {(row["from_m"], row["to_m"]) for model in report["models"] for row in model["by_distance"]}
    distance_tables = {title: _build_distance_table(report, key) for key, title in _DISTANCE_METRIC_TITLES.items()}
    write_html(
        path,
        "compare.html",
        report=report,
        titles=METRIC_TITLES,
        lighting_titles=LIGHTING_TITLES,
        axis_limit=_compute_axis_limit(report),
        charts=[build_chart("Loss, smoothed. Different loss functions are not comparable.", "Step", losses)],
        curves=build_precision_charts({name: model_details.curves for name, model_details in details.items()}),
        distance_bins=sorted(distance_bins),
        distance_tables={title: table for title, table in distance_tables.items() if any(table.values())},
        colors=get_css_colors(first_details.mask_classes, first_details.box_classes),
        model_sections={
            name: {
                "confusion": build_confusion_table(model_details),
                "box_confusion": build_box_confusion_table(model_details),
                "worst_frames": model_details.worst_frames,
            }
            for name, model_details in details.items()
        },
    )


def _compute_axis_limit(report: Mapping[str, Any]) -> float:
    """Return the half-width of the axis on which all gains and their intervals are plotted."""
    records = [record for model in report["models"] for record in (model, *model["by_lighting"].values())]
    overall_gains = [gain for record in records for gain in record["gains"].values()]
    class_gains = [gain for overall_gain in overall_gains for gain in overall_gain["classes"].values()]
    extents = [
        abs(gain["gain"]) + min(gain["margin"] or 0, _MAX_PLOTTED_MARGIN)
        for gain in overall_gains + class_gains
        if gain["gain"] is not None
    ]
    return max([_MIN_AXIS_LIMIT, *extents])


def _build_distance_table(report: Mapping[str, Any], metric: str) -> dict[str, dict[float, float]]:
    """Return `metric` by model name, and then by the lower edge of the distance bin."""
    return {
        model["name"]: {row["from_m"]: row[metric] for row in model["by_distance"] if row[metric] is not None}
        for model in report["models"]
    }
