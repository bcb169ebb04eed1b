"""Prints the API's results on stdout, as text or as JSON."""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from depthfuse.options.choices import LIGHTING_TITLES, METRIC_TITLES, split_metrics
from depthfuse.progress import escape_control_characters

Report = dict[str, Any]

_MAX_BUFFER_BYTES = 2**20  # of JSON results in memory; more go to a temporary file


def print_report(report: Any, as_json: bool, print_text: Callable[[Any], None]) -> None:
    """Print `report` as JSON, or else with `print_text`."""
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_text(report)


class PredictionPrinter:
    """Prints the results of `predict_files` as they arrive, so that memory does not grow with the frame count."""

    def __init__(self, as_json: bool) -> None:
        self._json_buffer = tempfile.SpooledTemporaryFile(_MAX_BUFFER_BYTES, "w+") if as_json else None  # noqa: SIM115
        self._last_result: Report | None = None
        self._relative_count = 0

    def add_result(self, result: Report) -> None:
        """Buffer one frame's result for the JSON document, or print one line for an image file."""
        if self._json_buffer is not None:
            separator = "," if self._last_result else ""
            self._json_buffer.write(f"{separator}\n    {json.dumps(result)}")
        elif "frame" not in result:
            depth = f"{result['depth_source']} depth" if result["depth_source"] else "no depth"
            objects = "" if result["objects"] is None else f", objects: {len(result['objects'])}"
            _print_line(f"{result['image']}: {depth}{objects}")
        self._last_result = result
        if result["depth_source"] == "relative":
            self._relative_count += 1

    def print_summary(self, report: Report) -> None:
        """Print the JSON document with the buffered results, or the output location and a single frame's objects."""
        if self._json_buffer is not None:
            head, tail = json.dumps({**report, "results": []}, indent=2).split('\n  "results": [', 1)
            with self._json_buffer as buffer:
                buffer.seek(0)
                print(head, '  "results": [', sep="\n", end="")
                shutil.copyfileobj(buffer, sys.stdout)
            print(f"\n  {tail}")
            return
        if report["frames"] == 1 and self._last_result:
            _print_frame_result(self._last_result, Path(report["out"]))
        if self._relative_count:
            subject = "The image is" if report["frames"] == 1 else f"{self._relative_count} of the frames are"
            _print_line(
                f"{subject} unlike the model's training images, so the estimated depth is relative and gives no "
                "meters. Give measured depth with --depth."
            )
        counts = {
            "images skipped": len(report["errors"]),
            "frames without valid depth": report["sensor_dropouts"],
            "frames without usable color": report["color_dropouts"],
        }
        notes = ", ".join(f"{name}: {count}" for name, count in counts.items() if count)
        suffix = f" ({notes})" if notes else ""
        _print_line(f"Results are in {report['out']}{suffix}")


def _print_frame_result(result: Report, output_directory: Path) -> None:
    """Print a table of one frame's objects, and the path of its overlay."""
    if result["objects"]:
        _print_objects(result)
    if "overlay" in result["files"]:
        _print_line(f"Overlay: {output_directory / result['files']['overlay']}")


def _print_objects(result: Report) -> None:
    """Print a table of one frame's objects. A column other than the distance is omitted if no object has a value."""
    objects = result["objects"]
    columns = {
        "object": [item["label"] for item in objects],
        "score": [item["score"] for item in objects],
        f"{result['depth_source'] or 'no'} distance (m)": [item["distance_m"] for item in objects],
    }
    optional_columns = {
        "3D box (m)": [_format_extent(item["box_3d"]) for item in objects],
        "track": [item["track_id"] for item in objects],
    }
    columns |= {title: cells for title, cells in optional_columns.items() if any(cell is not None for cell in cells)}
    _print_table(list(columns), zip(*columns.values(), strict=True), decimals=2)


def _format_extent(box_3d: Report | None) -> str | None:
    return None if box_3d is None else " x ".join(f"{length_m:.2f}" for length_m in box_3d["extent_m"])


def print_evaluation(scores: Report) -> None:
    """Print the per-class tables and the overall metrics of `evaluate`."""
    if scores["instance_classes"]:
        instance_rows = [
            (name, row["mask_ap50"], row["mask_ap"], row["objects"]) for name, row in scores["instance_classes"].items()
        ]
        _print_table(("instance class", "mask AP50", "mask AP", "objects"), instance_rows)
    if scores["box_classes"]:
        box_rows = [(name, row["ap50"], row["ap"], row["objects"]) for name, row in scores["box_classes"].items()]
        _print_table(("box class", "AP50", "AP", "objects"), box_rows)
    if scores["mask_classes"]:
        mask_rows = [(name, row["iou"], row["pixels"]) for name, row in scores["mask_classes"].items()]
        _print_table(("mask class", "IoU", "pixels"), mask_rows)
    if scores["mask_categories"]:
        _print_table(("category", "IoU"), scores["mask_categories"].items())
    _print_overall_metrics(scores)


def print_training(report: Report) -> None:
    """Print the validation metrics and the location of a trained model."""
    if report["scores"]:
        _print_overall_metrics(report["scores"])
    _print_line(f"The model is in {report['model']}. Report: {report['page']}")
    if directory := report.get("shareable_model"):
        _print_line(f"To share the model, copy {directory}. The run's other files contain your images and paths.")


def print_comparison(report: Report) -> None:
    """Print one table per metric, with each model's gain over the first and its confidence interval."""
    for metric in report["metrics"]:
        rows = []
        for model in report["models"]:
            rows.append((model["name"], *_format_score_cells(model, metric), model["train_s"], model["predict_ms"]))
            for lighting, record in model.get("by_lighting", {}).items():  # absent from the results of 0.7.0
                rows.append((f"  {LIGHTING_TITLES[lighting]}", *_format_score_cells(record, metric), "", ""))
        header = ("model", METRIC_TITLES[metric], "gain", "from", "to", "training (s)", "predict (ms)")
        _print_table(header, rows, decimals=1)
    for sentence in report["verdict"]:
        _print_line(sentence)
    _print_line(f"Report, with each class: {report['page']}")


def _format_score_cells(record: Report, metric: str) -> list[object]:
    """Return the score in percent, the gain and the limits of its interval."""
    gain = record["gains"].get(metric, {})
    return [100 * record["scores"][metric], *(_format_points(gain.get(key)) for key in ("gain", "low", "high"))]


def print_dataset_check(report: Report) -> None:
    """Print a dataset's splits, classes and problems."""
    from depthfuse.datasets.diagnostics import format_records

    splits = report["splits"]
    if splits:
        _print_line(f"{report['data']}: {report['frames']} frames; {report['layout']}.")
        keys = ("frames", "with_depth", "with_masks", "with_boxes")
        header = ("split", *(key.replace("_", " ") for key in keys))
        _print_table(header, [(name, *map(row.get, keys)) for name, row in splits.items()])
    for key, title, unit in (("mask_classes", "mask class", "pixels"), ("box_classes", "box class", "boxes")):
        if report[key]:
            rows = [(row["name"], row["id"], *row[unit].values()) for row in report[key]]
            _print_table((title, "id", *(f"{name} {unit}" for name in splits)), rows)
    for line in report["summary"]:
        _print_line(line)
    for severity in ("warning", "error"):  # errors are last, so that they remain on the screen
        for text in format_records([problem for problem in report["problems"] if problem["severity"] == severity]):
            _print_line(f"\n{severity.capitalize()}: {text}")
    _print_line(f"\n{report['verdict']} Report, with overlays: {report['page']}")


def print_extraction(report: Report) -> None:
    """Print the contents and the location of an extracted dataset."""
    depth_count = report["with_depth"]
    depth = f"{depth_count} with depth in {report['depth_unit']}" if depth_count else "none with depth"
    camera = "with the camera" if report["has_camera"] else "without a camera, which --camera gives"
    _print_line(f"Frames: {report['frames']}, {depth}, {camera}.")
    if report["errors"]:
        _print_line(f"Errors: {len(report['errors'])}, which are listed above.")
    _print_line(f"The dataset is in {report['out']}")


def print_labeling(report: Report) -> None:
    """Print what `label` has added, which frames it has left, and the location of the dataset."""
    from depthfuse.reports.label_counts import format_label_counts

    added = format_label_counts(report["added"])
    if report["labeled_frames"]:
        _print_line(f"Added to {report['labeled_frames']} of {report['frames']} frames, as model-labelled: {added}.")
    else:
        _print_line("Nothing was labeled with these options, so the frames were only copied.")
    if box_count := report["added"]["boxes_without_mask"]:
        _print_line(f"Boxes that have no mask, because the segmenter found no object in them: {box_count}.")
    if frame_count := report["added"]["frames_without_objects"]:
        _print_line(
            f"Frames in which the model found no object, and which `train` learns as background: {frame_count}. "
            "If they have objects, correct them or lower --conf."
        )
    if frame_count := report["background_frames"]:
        _print_line(f"Frames that are annotated as having no object, and remain background: {frame_count}.")
    if frame_count := report["unlabeled_frames"]:
        _print_line(f"Frames that remain unlabeled: {frame_count}. `label --model` proposes a trained model's labels.")
    _print_line(f"Frames: {report['frames']}, {report['with_depth']} with depth. The dataset is in {report['out']}")
    if report["labeled_frames"]:
        _print_line(f"Report, with the least certain frames first: {report['page']}")


def print_export(report: Report) -> None:
    """Print an exported graph's inputs and outputs, and its differences from PyTorch."""
    _print_line(f"Inputs: {', '.join(report['inputs'])}. Outputs: {', '.join(report['outputs'])}.")
    if report["optional_inputs"]:
        _print_line(f"Optional inputs: {', '.join(report['optional_inputs'])}.")
    for runtime, key in (("ONNX Runtime", "differences"), ("OpenVINO", "openvino_differences")):
        if report[key]:
            differences = ", ".join(f"{name} {value:.2g}" for name, value in report[key].items())
            _print_line(f"{runtime} against the model, on a sample image: {differences}.")
    _print_line(f"The model is in {report['file']}")


def print_tracing(report: Report) -> None:
    """Print the graph templates that were written."""
    for path in report["files"]:
        _print_line(f"The graph is in {path}")
    if not report["files"]:
        _print_line("All graphs are up to date.")


def print_submission(report: Report) -> None:
    """Print the location of a Cityscapes submission."""
    _print_line(f"The masks of {report['frames']} frames of {report['split']} are in {report['file']}")


def print_recipes(recipes: list[Report]) -> None:
    """Print each recipe's description, and the settings if there is only one recipe."""
    for recipe in recipes:
        _print_line(f"{recipe['name']}: {recipe['description']}")
    if len(recipes) > 1:
        _print_line("\n`depthfuse recipes NAME` prints a recipe's settings.")
        return
    for key, value in recipes[0].items():
        if key not in ("name", "description"):
            _print_line(f"  {key} = {value}")


def _print_overall_metrics(scores: Report) -> None:
    """Print the available metrics, the conditions of the evaluation, and the suggested `--conf`."""
    from depthfuse.reports.label_counts import format_model_label_warning

    primary_metrics, auxiliary_metrics = split_metrics(scores)
    lighting_title = LIGHTING_TITLES.get(scores.get("lighting", "original"))  # absent from the scores of `train`
    column_title = f"{scores['split']}, {lighting_title}" if lighting_title else scores["split"]
    _print_table(("score", column_title), primary_metrics.items())
    if scores.get("object_meters"):
        _print_object_meters(scores)
    if auxiliary_metrics:
        values = ", ".join(f"{title} {value:.3f}" for title, value in auxiliary_metrics.items())
        _print_line(f"Depth estimated from RGB alone: {values}")
    miou_union = scores.get("miou_union")  # absent from the scores that 0.7.0 saved
    if miou_union is not None and miou_union != scores["miou"]:
        _print_line(
            f"mIoU excludes classes that are predicted but absent. With their IoU of 0, it is {miou_union:.3f}."
        )
    _print_line(
        f"{scores['frames']} frames, {scores['frames_with_measured_depth']} with measured depth; {scores['precision']}"
    )
    if scores.get("suggested_conf") is not None:
        _print_line(
            f"Suggested: --conf {scores['suggested_conf']:g}, which gives a recall of {scores['recall_at_conf']:.0%} "
            f"and a precision of {scores['precision_at_conf']:.0%}."
        )
    if not scores["held_out"]:
        _print_line("The model was trained on these frames, so it will score lower on new ones.")
    if warning := format_model_label_warning(scores.get("model_labelled")):  # absent from the scores of 0.7.0
        _print_line(warning)


def _print_object_meters(scores: Report) -> None:
    """Print the errors of the distances, positions and sizes of the reported objects."""
    header = (f"conf {scores['conf']:g}", "objects", "with value", "median error (m)", "within 2%", "within 5%")
    keys = ("objects", "with_value", "median_error_m", "within_2_percent", "within_5_percent")
    _print_table(header, [(name, *(row[key] for key in keys)) for name, row in scores["object_meters"].items()])


def _format_points(fraction: float | None) -> str | None:
    """Return a difference of fractions as signed percentage points."""
    return None if fraction is None else f"{100 * fraction:+.1f}"


def _format_cell(value: object, decimals: int) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.{decimals}f}"
    return escape_control_characters(str(value))


def _print_line(text: str) -> None:
    print(escape_control_characters(text))


def _print_table(header: Sequence[str], rows: Iterable[Sequence[object]], decimals: int = 3) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD)
    for column_index, title in enumerate(header):
        table.add_column(escape_control_characters(title), justify="right" if column_index else "left")
    for row in rows:
        table.add_row(*(_format_cell(value, decimals) for value in row))
    Console(markup=False, emoji=False, highlight=False).print(table)
