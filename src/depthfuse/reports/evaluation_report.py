"""The HTML reports of `eval` and `train`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthfuse.config.model_config import ModelConfig
from depthfuse.metrics.detection import PrecisionRecallCurves
from depthfuse.options.choices import LIGHTING_DESCRIPTIONS, split_metrics
from depthfuse.reports.html import encode_data_url, get_css_colors, write_html
from depthfuse.reports.label_counts import format_model_label_warning
from depthfuse.reports.svg_charts import Chart, build_chart
from depthfuse.structures import Frame
from depthfuse.visualization.colors import get_class_colors, select_legend_classes
from depthfuse.visualization.previews import draw_annotations, draw_depth_maps

_MAX_CONFUSION_CLASSES = 40
_MAX_CURVE_CLASSES = 60
_BACKGROUND_LABEL = "(background)"


@dataclass(frozen=True)
class FramePreview:
    """One frame's annotations and predictions, rendered for a report."""

    name: str
    score: float
    images: dict[str, str]  # data URLs by caption
    legend: list[str]  # class names


@dataclass(frozen=True)
class EvaluationDetails:
    """What a report shows in addition to the scores."""

    mask_classes: tuple[str, ...]
    box_classes: tuple[str, ...]
    confusion: NDArray  # pixel counts, indexed by [target class, predicted class]
    box_confusion: list[dict[str, Any]]  # as in the scores
    curves: PrecisionRecallCurves
    worst_frames: list[FramePreview]


def write_evaluation_report(path: Path, title: str, scores: Mapping[str, Any], details: EvaluationDetails) -> None:
    """Write the result of `evaluate` as HTML."""
    write_html(path, "scores.html", title=title, run_summary={}, charts=[], **_build_score_variables(scores, details))


def write_training_report(
    path: Path, config: ModelConfig, history: Sequence[Sequence[float]], details: EvaluationDetails | None
) -> None:
    """Write a run's training curves and validation scores as HTML. `history` has the rows of history.csv."""
    training = config.training
    charts = []
    if history:
        steps, losses, lr_factors = zip(*history, strict=True)
        charts.append(build_chart("Loss, smoothed", "Step", {"loss": (steps, losses)}))
        charts.append(build_chart("Learning rate, as a fraction of the peak", "Step", {"rate": (steps, lr_factors)}, 1))
    if validations := training.get("checks"):
        series = ([entry["step"] for entry in validations], [entry["score"] for entry in validations])
        charts.append(build_chart("Score on val", "Step", {"score": series}))
    width, height = config.architecture.grid_spec.get_input_size(config.grid)
    run_summary = {
        "Recipe": config.recipe["name"],
        "Tasks": ", ".join(config.tasks),
        "Training frames": config.data["frames"],
        "Input size": f"{width}x{height}",
        "Steps": training["steps_done"],
        "Minutes": training["minutes_taken"],
    }
    title = f"{path.parent.resolve().name}, trained on {config.data['name']}"
    score_variables = _build_score_variables(config.scores, details)
    write_html(path, "scores.html", title=title, run_summary=run_summary, charts=charts, **score_variables)


def build_frame_preview(
    target: Frame, predicted: Frame, score: float, mask_classes: tuple[str, ...], box_classes: tuple[str, ...]
) -> FramePreview:
    """Draw the annotations of `target` and of `predicted`. A task without classes is not drawn."""
    target = replace(target, mask=target.mask if mask_classes else None, boxes=target.boxes if box_classes else None)
    if target.boxes is not None and predicted.boxes is not None and predicted.boxes.masks is None:
        target = replace(target, boxes=replace(target.boxes, masks=None))
    images = {}
    if target.mask is not None or target.boxes is not None:
        colors = get_class_colors(mask_classes, box_classes)
        images["Annotations"] = draw_annotations(target, colors, box_classes)
        images["Predicted"] = draw_annotations(predicted, colors, box_classes)
    if target.depth_m is not None and predicted.depth_m is not None:
        measured_image, estimated_image = draw_depth_maps([target.depth_m, predicted.depth_m])
        images["Measured depth"] = measured_image
        images["Estimated depth, on the same color scale"] = estimated_image
    masks = [frame.mask for frame in (target, predicted) if frame.mask is not None]
    class_indices = [index for mask in masks for index in select_legend_classes(mask) if index < len(mask_classes)]
    return FramePreview(
        name=Path(target.name).name,
        score=score,
        images={caption: encode_data_url(image) for caption, image in images.items()},
        legend=list(dict.fromkeys(mask_classes[index] for index in class_indices)),
    )


def build_precision_charts(curves_by_model: Mapping[str, PrecisionRecallCurves]) -> list[Chart]:
    """Return a precision-recall chart of the mean, and then one per class. Each has one line per model."""
    class_names = list(next(iter(curves_by_model.values()))["classes"])[:_MAX_CURVE_CLASSES]
    if not class_names:
        return []
    mean_series = {model: (curves["recall"], curves["mean"]) for model, curves in curves_by_model.items()}
    charts = [build_chart("Mean of all classes", "Recall", mean_series, y_max=1, is_small=True)]
    for name in class_names:
        series = {model: (curves["recall"], curves["classes"][name]) for model, curves in curves_by_model.items()}
        charts.append(build_chart(name, "Recall", series, y_max=1, is_small=True))
    return charts


def build_confusion_table(details: EvaluationDetails) -> dict[str, Any] | None:
    """Return the row-normalized confusion matrix of the classes with the most pixels, or None if it is empty."""
    counts = details.confusion[:-1]  # the last row is a background that the model lacks
    if not counts.any():
        return None
    pixel_counts = counts.sum(0) + counts.sum(1)
    present_count = np.count_nonzero(pixel_counts)
    indices = np.sort(np.argsort(-pixel_counts, kind="stable")[: min(present_count, _MAX_CONFUSION_CLASSES)])
    return {
        "names": [details.mask_classes[index] for index in indices],
        "rows": {
            details.mask_classes[index]: (counts[index, indices] / counts[index].sum()).tolist()
            for index in indices
            if counts[index].any()
        },
        "omitted_count": present_count - len(indices),
    }


def build_box_confusion_table(details: EvaluationDetails) -> dict[str, Any] | None:
    """Return the counts of the classes with the most objects and of the background, or None if there are none."""
    counts = Counter({(cell["annotated"], cell["predicted"]): cell["count"] for cell in details.box_confusion})
    if not counts:
        return None
    class_counts = Counter(name for pair in counts.elements() for name in pair if name is not None)
    frequent_classes = dict(class_counts.most_common(_MAX_CONFUSION_CLASSES))
    names = [*(name for name in details.box_classes if name in frequent_classes), None]
    return {
        "names": [name or _BACKGROUND_LABEL for name in names],
        "rows": {row or _BACKGROUND_LABEL: [counts[row, column] for column in names] for row in names},
        "omitted_count": len(class_counts) - len(frequent_classes),
    }


def _build_score_variables(scores: Mapping[str, Any] | None, details: EvaluationDetails | None) -> dict[str, Any]:
    """Return the template variables of the sections on scores."""
    if scores is None or details is None:
        return {"scores": None}
    primary_metrics, auxiliary_metrics = split_metrics(scores)
    return {
        "scores": scores,
        "lighting_description": LIGHTING_DESCRIPTIONS.get(scores.get("lighting", "original")),
        "model_label_warning": format_model_label_warning(scores.get("model_labelled")),
        "primary_metrics": primary_metrics,
        "auxiliary_metrics": auxiliary_metrics,
        "colors": get_css_colors(details.mask_classes, details.box_classes),
        "confusion": build_confusion_table(details),
        "box_confusion": build_box_confusion_table(details),
        "curves": build_precision_charts({"model": details.curves}),
        "worst_frames": details.worst_frames,
    }
