"""The valid values and the defaults of options, and parsers for them. No slow library is imported, for `--help`."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args

from depthfuse.errors import DepthfuseError, require_choice

Task = Literal["segment", "detect", "instance", "depth"]
DepthSource = Literal["auto", "measured", "estimated", "none"]
DepthRegion = Literal["all", "nyu"]
Lighting = Literal["original", "low", "black"]
Precision = Literal["int8", "fp32"]
GraphPrecision = Literal["fp32", "fp16", "int8"]  # in which the backbone's blocks run
BackendName = Literal["onnxruntime", "openvino", "tensorrt", "pytorch"]
Modality = Literal["depth", "infrared", "flow"]
# The source of external depth estimates: a model, or precomputed maps of depth or of inverse depth.
EstimatorKind = Literal["model", "depth", "inverse"]
ConfidenceThreshold = float | Literal["auto"]
InputSize = str | tuple[int, int]  # "WxH" or (width, height), in pixels
# What `predict` can write. The first five are one file per frame, and the others one file per run.
OutputKind = Literal["overlay", "mask", "depth", "json", "ply", "video", "jsonl", "csv", "coco", "rerun"]

# The values of PART in `--init MODEL:PART`.
MODEL_PARTS = ("colour", "depth", "estimator", "fusion", "segmentation", "detection", "proposals")

DEFAULT_MODEL = "indoor"
DEFAULT_RECIPE = "fast"
DEFAULT_CONF = 0.5
REPORT_FILE = "report.html"

# Of the simulated lightings: for a table, and for a sentence.
LIGHTING_TITLES = {"low": "low light", "black": "black image"}
LIGHTING_DESCRIPTIONS = {"low": "in simulated low light", "black": "with black images"}

_DEPTH_METRIC_TITLES = {
    "delta1": "delta1",
    "delta2": "delta2",
    "delta3": "delta3",
    "rel": "rel",
    "log10": "log10",
    "rmse": "RMSE (m)",
}
METRIC_TITLES = {
    "mask_ap50": "mask AP50",
    "mask_ap": "mask AP",
    "ap50": "AP50",
    "ap": "AP",
    "class_agnostic_ap50": "class-agnostic AP50",
    "class_agnostic_ap": "class-agnostic AP",
    "voc_ap_11point": "VOC AP, 11-point",
    "voc_ap_area": "VOC AP, area",
    "miou": "mIoU",
    "iou_class": "Cityscapes IoU class",
    "iou_category": "Cityscapes IoU category",
    "pixel_accuracy": "pixel accuracy",
    **_DEPTH_METRIC_TITLES,
}


def split_metrics(scores: Mapping[str, Any]) -> tuple[dict[str, float], dict[str, float]]:
    """Return the primary and the auxiliary metrics of `scores`, by title. Beside another task, depth is auxiliary."""
    # Scores that an earlier release saved lack some keys.
    metrics = {title: scores[key] for key, title in METRIC_TITLES.items() if scores.get(key) is not None}
    depth_metrics = {title: metrics.pop(title) for title in _DEPTH_METRIC_TITLES.values() if title in metrics}
    return (metrics, depth_metrics) if metrics else (depth_metrics, {})


def parse_gpu_index(device: str) -> int | None:
    """Return the index of the GPU that `device` names, or None for "auto" and "cpu"."""
    match = re.fullmatch(r"auto|cpu|(?P<cuda>cuda)(?::(?P<index>\d+))?", str(device))
    if not match:
        raise DepthfuseError(f"--device {device} is unknown. Choose auto, cpu, cuda or cuda:N.")
    return int(match["index"] or 0) if match["cuda"] else None


def parse_list(names: str | Iterable[str] | None) -> list[str]:
    """Return the stripped names in a comma-separated string or in an iterable. None gives an empty list."""
    if isinstance(names, str):
        names = names.split(",")
    return [name.strip() for name in names or ()]


def parse_simulated_lightings(lightings: str | Iterable[str] | None) -> list[Lighting]:
    """Validate lighting names, given as for `parse_list`, and return all but "original" in the order of `Lighting`."""
    names = parse_list(",".join(parse_list(lightings)) or None)  # each item may be a comma-separated list
    for name in names:
        require_choice("--lighting", name, get_args(Lighting))
    return [lighting for lighting in get_args(Lighting) if lighting in names and lighting != "original"]


def parse_tasks(tasks: str | Iterable[str] | None) -> tuple[Task, ...]:
    """Validate task names, given as for `parse_list`, and return them in the order of `Task`.

    instance implies detect, because each of its masks belongs to a detection.
    """
    names = parse_list(tasks)
    if "instance" in names:
        names.append("detect")
    for name in names:
        require_choice("--task", name, get_args(Task))
    return tuple(task for task in get_args(Task) if task in names)
