"""The HTML report of `label`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from depthfuse.datasets.dataset import Dataset, Sample
from depthfuse.reports.html import encode_data_url, get_css_colors, write_html
from depthfuse.reports.label_counts import format_label_counts
from depthfuse.visualization.colors import get_class_colors, select_legend_classes
from depthfuse.visualization.previews import draw_annotations

MAX_PREVIEW_COUNT = 60


class LabeledFrame(NamedTuple):
    """A frame of the labeled dataset, with the numbers of the labels that were added to it."""

    sample: Sample
    uncertainty: float
    added_counts: Mapping[str, int]


def write_labeling_report(path: Path, counts: dict[str, Any], dataset: Dataset, frames: Iterable[LabeledFrame]) -> None:
    """Write the overlays of `frames`, which `dataset` reads, in their order. `counts` are those of `label`."""
    mask_classes = tuple(category.name for category in dataset.mask_classes or ())
    box_classes = tuple(category.name for category in dataset.box_classes)
    colors = get_class_colors(mask_classes, box_classes)
    previews = []
    for sample, uncertainty, added_counts in frames:
        frame = dataset.read(sample)
        legend_indices = [] if frame.mask is None else select_legend_classes(frame.mask)
        preview = {
            "name": dataset.get_relative_name(sample),
            "uncertainty": uncertainty,
            "added": format_label_counts(added_counts),
            "boxes_without_mask": added_counts["boxes_without_mask"],
            "overlay": encode_data_url(draw_annotations(frame, colors, box_classes)),
            "legend": [mask_classes[index] for index in legend_indices],
        }
        previews.append(preview)
    write_html(
        path,
        "label.html",
        name=dataset.root.resolve().name,
        counts=counts,
        added=format_label_counts(counts["added"]),
        previews=previews,
        colors=get_css_colors(mask_classes, box_classes),
    )
