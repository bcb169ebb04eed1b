"""The `check` command: validates a dataset as `train` would, and reports its contents."""

from pathlib import Path
from typing import Any, get_args

import numpy as np

from depthfuse.config.input_grid import parse_size
from depthfuse.config.input_paths import find_input_paths
from depthfuse.config.recipe import InputSizeOptions, Recipe
from depthfuse.config.recipe_loader import load_recipe
from depthfuse.dataset_check.depth_unit import validate_depth_unit
from depthfuse.dataset_check.input_size import select_input_size
from depthfuse.datasets.config import DatasetReadOptions
from depthfuse.datasets.diagnostics import Diagnostics, format_count
from depthfuse.datasets.provenance import count_model_labels
from depthfuse.datasets.splits import SPLIT_DIRECTORY, save_split
from depthfuse.datasets.validation.checks import DatasetValidation, validate_dataset
from depthfuse.datasets.validation.mask_values import format_void_summary
from depthfuse.datasets.validation.statistics import DatasetStatistics
from depthfuse.errors import require_positive
from depthfuse.io.depth_units import DepthFormat, format_unit_report
from depthfuse.io.files import create_output_directory
from depthfuse.options.choices import Task, parse_tasks
from depthfuse.options.commands import CheckOptions
from depthfuse.options.declaration import expand_options
from depthfuse.reports.dataset_report import write_dataset_report
from depthfuse.reports.label_counts import format_label_counts

_REPORT_FILE = "check.html"
# For each frame count in the report, a column of `DatasetStatistics.frames` that is NaN for the other frames.
_PRESENCE_COLUMNS = {"with_depth": "invalid_fraction", "with_masks": "has_mask", "with_boxes": "dropped_box_count"}


@expand_options(CheckOptions)
def check(options: CheckOptions) -> dict[str, Any]:
    """Read every file of a dataset, validate it for training, and write an HTML report.

    Returns:
        The report as a JSON-serializable dict. `ok` is false if the dataset has errors, `problems` lists each error
        and warning with its `file` and `fix`, and `page` is the path of the HTML report. The other entries describe
        the dataset's splits, classes, depth and duplicates, and the input size that training would use.
    """
    require_positive("--threads", options.threads)
    recipe = load_recipe(options.recipe)
    size_options = InputSizeOptions(grid=None if options.size is None else parse_size(options.size, recipe.grid_spec))
    read_options = DatasetReadOptions(
        depth_format=DepthFormat.from_options(options),
        tasks=parse_tasks(options.task),
        void=options.void,
        camera=options.camera,
        extra_split_names=tuple(options.train_split.split("+")),
        modality="any",
        allows_no_targets=True,
    )
    diagnostics = Diagnostics()
    with create_output_directory(options.out, "check", find_input_paths(options)) as output_directory:
        validation = None
        with diagnostics.capture_errors():
            validation = validate_dataset(options.data, options.train_split, read_options, diagnostics, options.threads)
            validate_depth_unit(validation, diagnostics, options.threads, use_pytorch=False)
        page_path = output_directory / _REPORT_FILE
        next_step = "train"
        if validation and validation.dataset.is_partially_annotated and set(validation.tasks) <= {"depth"}:
            next_step = "train" if read_options.tasks else "annotate"
        report = _describe_diagnostics(diagnostics, Path(options.data), page_path, next_step)
        if validation is None:
            report |= _describe_unreadable_dataset()
        else:
            if validation.is_auto_split:
                save_split(validation.dataset, output_directory)
            report |= _describe_dataset(validation, recipe, size_options, output_directory)
            if report["ok"]:
                report["verdict"] += f" {_describe_labels(validation, read_options.tasks)}"
        write_dataset_report(page_path, report, validation)
    return report


def _describe_diagnostics(diagnostics: Diagnostics, data_path: Path, page_path: Path, next_step: str) -> dict[str, Any]:
    """Return the report's entries for the overall result."""
    error_count = diagnostics.count("error")
    warning_count = diagnostics.count("warning")
    status = "Not ready to train" if error_count else f"Ready to {next_step}"
    return {
        "ok": not error_count,
        "verdict": f"{status}: {format_count(error_count, 'error')}, {format_count(warning_count, 'warning')}.",
        "data": str(data_path),
        "page": str(page_path),
        "errors": error_count,
        "warnings": warning_count,
        "problems": diagnostics.to_records(),
    }


def _describe_labels(validation: DatasetValidation, requested_tasks: tuple[Task, ...]) -> str:
    """Return the sentences that name the tasks with labels, and those of `requested_tasks`, or of all, without."""
    train_tasks = validation.select_frames(validation.is_train).annotated_tasks
    labeled_tasks = [task for task in validation.tasks if task in train_tasks]
    unlabeled_tasks = [task for task in requested_tasks or get_args(Task) if task not in labeled_tasks]
    text = f"Tasks with labels: {', '.join(labeled_tasks) or 'none'}."
    return f"{text} Tasks without labels: {', '.join(unlabeled_tasks)}." if unlabeled_tasks else text


def _describe_unreadable_dataset() -> dict[str, Any]:
    """Return the entries of `_describe_dataset` with empty values."""
    return {
        "layout": None,
        "depth": None,
        "void": None,
        "input_size": None,
        "frames": 0,
        "splits": {},
        "made_split": False,
        "tasks": [],
        "mask_classes": [],
        "box_classes": [],
        "instance_masks": None,
        "model_labelled": None,
        "duplicates": [],
        "summary": [],
    }


def _describe_dataset(
    validation: DatasetValidation, recipe: Recipe, size_options: InputSizeOptions, output_directory: Path
) -> dict[str, Any]:
    """Return the report's entries for the dataset's contents."""
    dataset = validation.dataset
    statistics = validation.statistics
    statistics_by_split = {
        split: statistics.select(np.array([sample.split == split for sample in dataset.samples]))
        for split in dataset.splits
    }
    train_statistics = statistics.select(validation.is_train) if validation.is_train.any() else statistics
    input_size = select_input_size(train_statistics, recipe, size_options)
    width, height = recipe.grid_spec.get_input_size(input_size.grid)
    depth, depth_summary = _describe_depth(validation)
    has_masks = "segment" in validation.tasks

    summary = [input_size.summary]
    if validation.is_auto_split:
        split_directory = output_directory / SPLIT_DIRECTORY
        summary.append(f"The dataset has no split. `train` generates the one above, as listed in {split_directory}.")
    if has_masks:
        summary.append(format_void_summary(dataset))
    instance_mask_counts = None
    if "instance" in validation.tasks:
        instance_mask_counts = {split: part.instance_mask_count for split, part in statistics_by_split.items()}
        object_count = statistics.box_counts.total()
        summary.append(f"Instance masks: {statistics.instance_mask_count} of the {object_count} objects have one.")
    model_label_counts = {split: count_model_labels(dataset.select_splits([split]).samples) for split in dataset.splits}
    for split, counts in model_label_counts.items():
        if counts["frames"]:
            frames = format_count(counts["frames"], "frame")
            summary.append(f"Model-labelled in {split}: {format_label_counts(counts)}, in {frames}.")
    if depth_summary is not None:
        summary.append(depth_summary)
    return {
        "layout": dataset.layout,
        "tasks": list(validation.tasks),
        "frames": len(dataset.samples),
        "splits": {split: _count_frames(statistics_by_split[split]) for split in statistics_by_split},
        "made_split": validation.is_auto_split,
        "depth": depth,
        "void": dataset.void if has_masks else None,
        "mask_classes": _describe_mask_classes(validation, statistics_by_split),
        "box_classes": _describe_box_classes(validation, statistics_by_split),
        "instance_masks": instance_mask_counts,
        "model_labelled": model_label_counts,
        "input_size": {"width": width, "height": height, "too_small": input_size.small_fractions},
        "duplicates": [
            [{"file": str(dataset.samples[index].rgb), "split": dataset.samples[index].split} for index in pair]
            for pair in validation.duplicates
        ],
        "summary": summary,
    }


def _count_frames(statistics: DatasetStatistics) -> dict[str, int]:
    """Return the number of all frames, and of those with readable depth, masks and boxes."""
    counts = {"frames": statistics.frame_count}
    for key, column in _PRESENCE_COLUMNS.items():
        counts[key] = int(np.count_nonzero(~np.isnan(statistics.frames[column])))
    return counts


def _describe_depth(validation: DatasetValidation) -> tuple[dict[str, Any], str] | tuple[None, None]:
    """Return the report's entry `depth` and its summary line. Both are None if no depth is valid."""
    statistics = validation.statistics
    if statistics.depth_summary is None:
        return None, None
    min_m, median_m, max_m = statistics.depth_summary
    is_unit_explicit = not statistics.is_unit_assumed
    invalid_fraction = float(np.nanmean(statistics.frames["invalid_fraction"]))
    entry = {
        "unit": " and ".join(statistics.depth_units),
        "assumed": not is_unit_explicit,
        "min_m": round(min_m, 4),
        "median_m": round(median_m, 4),
        "max_m": round(max_m, 4),
        "holes": round(invalid_fraction, 4),
    }
    unit_summary = format_unit_report(statistics.depth_units, is_unit_explicit, median_m)
    return entry, f"{unit_summary} From {min_m:.2f} to {max_m:.2f} m, with {invalid_fraction:.1%} invalid pixels."


def _describe_mask_classes(
    validation: DatasetValidation, statistics_by_split: dict[str, DatasetStatistics]
) -> list[dict[str, Any]]:
    """Return each mask class with its number of pixels in each split."""
    if "segment" not in validation.tasks:
        return []
    counts_by_split = {split: statistics.mask_pixels for split, statistics in statistics_by_split.items()}
    return [
        {
            "id": category.id,
            "name": category.name,
            "pixels": {split: counts[category.id] for split, counts in counts_by_split.items()},
        }
        for category in validation.dataset.mask_classes or ()
    ]


def _describe_box_classes(
    validation: DatasetValidation, statistics_by_split: dict[str, DatasetStatistics]
) -> list[dict[str, Any]]:
    """Return each box class with its number of boxes in each split."""
    if "detect" not in validation.tasks:
        return []
    counts_by_split = {split: statistics.box_counts for split, statistics in statistics_by_split.items()}
    return [
        {
            "id": category.id,
            "name": category.name,
            "boxes": {split: counts[class_index] for split, counts in counts_by_split.items()},
        }
        for class_index, category in enumerate(validation.dataset.box_classes)
    ]
