"""Trains instance masks under a time limit, with depth and from RGB alone, and prints their accuracy and their cost.

The dataset has OSD's layout: outlines, depth in millimeters, and camera.json. Run it on an idle machine. Models that
exist in the output directory are reused.
"""

import argparse
import json
import shutil
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save_file
from tables import format_milliseconds, format_percent, print_header, print_row
from timing import build_set_flags, measure_median_durations_s, run_command

import depthfuse

_COMMON_FLAGS = ("--depth-unit", "mm", "--threads", 2)
_TIMED_OBJECT_COUNT = 10
_TIMED_FRAME_COUNT = 5
_ROUND_COUNT = 30


def train_model(data: Path, run_directory: Path, *flags: object) -> dict:
    """Train into `run_directory` unless it has a model, and return that model's training record."""
    config_path = run_directory / "model/config.json"
    if not config_path.exists():
        cache_directory = run_directory.parent / "cache"
        arguments = (data, *_COMMON_FLAGS, *flags, "--out", run_directory)
        result = run_command("train", *arguments, cache_directory=cache_directory, show_stderr=True)
        print(f"{run_directory.name}: {result.duration_s:.0f} s, {result.peak_memory_mb / 1000:.1f} GB")
    return json.loads(config_path.read_text())["training"]


def print_accuracy(data: Path, split: str, runs: dict[str, Path]) -> None:
    """Print each run's scores, and the accuracy of the distances of its reported objects."""
    print_header("Model", "Mask AP", "Mask AP50", "Box AP50", "Recall", "Distances", "Within 2%", "Within 5%")
    for label, run_directory in runs.items():
        scores = depthfuse.evaluate(run_directory, data, split=split, depth_unit="mm")
        distances = scores["object_meters"]["distance"]
        true_count = sum(cell["count"] for cell in scores["box_confusion"] if cell["annotated"] is not None)
        print_row(
            label,
            *(format_percent(scores[key]) for key in ("mask_ap", "mask_ap50", "ap50")),
            format_percent(distances["objects"] / true_count),
            distances["objects"],
            *(format_percent(distances[key]) for key in ("within_2_percent", "within_5_percent")),
        )


def copy_without_instance_head(model_directory: Path, output_directory: Path) -> Path:
    """Write the same model without its instance head to `output_directory`, and return that path."""
    shutil.copytree(model_directory, output_directory, dirs_exist_ok=True)
    config = json.loads((model_directory / "config.json").read_text())
    config["tasks"].remove("instance")
    del config["architecture"]["instances"]
    (output_directory / "config.json").write_text(json.dumps(config))
    weights = load_file(model_directory / "model.safetensors")
    weights = {key: value for key, value in weights.items() if not key.startswith("instances.")}
    save_file(weights, output_directory / "model.safetensors")
    return output_directory


def print_cost(data: Path, split: str, run_directory: Path) -> None:
    """Print the time of `predict` for ten objects, with and without the instance head and the camera."""
    model = depthfuse.load(run_directory, precision="int8")
    baseline_directory = copy_without_instance_head(run_directory / "model", run_directory.parent / "without-head")
    camera = json.loads((data / "camera.json").read_text())
    predictors = {
        "Boxes and distances": depthfuse.load(baseline_directory, precision="int8").predict,
        "With instance masks": model.predict,
        "With instance masks and 3D boxes": partial(model.predict, camera=camera),
    }
    frames = []
    for path in sorted((data / "images" / split).iterdir()):
        rgb = np.array(Image.open(path))
        depth_mm = np.array(Image.open(data / "depth" / split / f"{path.stem}.png"))
        if len(model.predict(rgb, depth_mm, depth_unit="mm", conf=0.3).objects) >= _TIMED_OBJECT_COUNT:
            frames.append((rgb, depth_mm))

    workloads = {}
    for index, frame in enumerate(frames[:_TIMED_FRAME_COUNT]):
        for label, predict in predictors.items():
            conf = predict(*frame, depth_unit="mm", conf=0.001).objects[_TIMED_OBJECT_COUNT - 1].score
            workloads[index, label] = partial(predict, *frame, depth_unit="mm", conf=conf)
    durations_s = measure_median_durations_s(workloads, _ROUND_COUNT)
    medians_s = {label: median(value for key, value in durations_s.items() if key[1] == label) for label in predictors}
    print_header("`predict` with ten objects", "Time", "Ratio")
    for label, duration_s in medians_s.items():
        print_row(label, format_milliseconds(duration_s, 1), f"{duration_s / medians_s['Boxes and distances']:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--split", default="val", help="the split to evaluate on")
    options = parser.parse_args()
    runs = {"With depth": options.out / "depth", "RGB only": options.out / "rgb"}
    training = train_model(options.data, runs["With depth"], "--minutes", options.minutes)
    print(f"{training['steps_done']} steps on {training['views']} views of each frame")
    settings = {"steps": training["steps_done"], "views": round(training["views"]), "min_pasted_views": 0}
    train_model(options.data, runs["RGB only"], "--depth-source", "none", *build_set_flags(settings))
    print_accuracy(options.data, options.split, runs)
    print_cost(options.data, options.split, runs["With depth"])


if __name__ == "__main__":
    main()
