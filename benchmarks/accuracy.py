"""Scores a model on NYUv2 with measured depth, with real sensors' invalid pixels applied to it, and with RGB only.

With --card, it prints the table of a model card instead, with one row for each lighting, on any dataset.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image
from tables import format_percent, print_header, print_row

import depthfuse

# Maps each sensor to a depth file in the --holes directory, and to its unit. Only the invalid pixels are used.
SENSOR_FRAMES = {
    "TUM RGB-D": ("tum/depth.png", "1/5000m"),
    "Kinect": ("kinect_pgm/depth.pgm", "mm"),
    "SUN RGB-D": ("sunrgbd/img_0063/depth/img_0063_abs.png", "sunrgbd"),
}
METRIC_TITLES = {"miou": "mIoU", "pixel_accuracy": "Pixel accuracy", "ap50": "AP50", "ap": "AP"}
CARD_METRIC_TITLES = {"miou": "mIoU", "ap50": "AP50", "mask_ap50": "Mask AP50", "delta1": "delta1"}
DARK_LIGHTING_TITLES = {"low": "Low light", "black": "Black image"}
DEPTH_METRICS = ("delta1", "delta2", "delta3", "rel", "log10", "rmse")


def write_masked_dataset(data_directory: Path, output_directory: Path, split: str, is_valid: np.ndarray) -> None:
    """Copy the dataset, with each depth map of `split` set to 0 where the resized mask `is_valid` is false."""
    depth_directory = output_directory / "depth" / split
    depth_directory.mkdir(parents=True)
    for name in ("images", "masks", "annotations", "classes.txt"):
        (output_directory / name).symlink_to(data_directory.resolve() / name)
    for path in (data_directory / "depth" / split).glob("*.png"):
        depth = np.asarray(Image.open(path))
        valid_mask = cv2.resize(is_valid.astype(np.uint8), depth.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        cv2.imwrite(str(depth_directory / path.name), depth * valid_mask)


def print_scores_row(label: str, scores: dict[str, Any]) -> None:
    """Print the segmentation and detection metrics. The cell of a metric that the model lacks is empty."""
    print_row(label, *(format_percent(scores[key]) for key in METRIC_TITLES))


def format_score(key: str, value: float | None) -> str:
    """Return delta1 as a fraction, any other metric in percent, and an empty string for None."""
    return f"{value:.3f}" if key == "delta1" and value is not None else format_percent(value)


def print_card_table(evaluate: Callable[..., dict[str, Any]]) -> None:
    """Print one row for each lighting, with the metrics that both the model and the dataset have."""
    original_scores = evaluate()
    # In the dark, scoring the depth estimate would take a second pass.
    tasks = [task for task, key in (("segment", "miou"), ("detect", "ap50")) if original_scores[key] is not None]
    scores_by_lighting = {"Good light": original_scores}
    scores_by_lighting |= {title: evaluate(lighting=name, task=tasks) for name, title in DARK_LIGHTING_TITLES.items()}
    metrics = [key for key in CARD_METRIC_TITLES if original_scores[key] is not None]
    print_header("Lighting", *(CARD_METRIC_TITLES[key] for key in metrics))
    for title, scores in scores_by_lighting.items():
        print_row(title, *(format_score(key, scores[key]) for key in metrics))
    warn_about_training_frames(original_scores)


def warn_about_training_frames(scores: dict[str, Any]) -> None:
    """Print a warning unless the scored frames are held out."""
    if not scores["held_out"]:
        print(f"\nThe model was trained on the split {scores['split']}, so these scores are optimistic.")


def print_depth_table(scores_by_region: dict[str, dict[str, Any]]) -> None:
    """Print the metrics of the estimated depth, with one row for each image region."""
    print_header("Estimated depth", *DEPTH_METRICS)
    for region, scores in scores_by_region.items():
        print_row(region, *(f"{scores[key]:.3f}" for key in DEPTH_METRICS))


def print_class_scores(scores_by_class: dict[str, dict[str, Any]], metric: str) -> None:
    """Print each class's `metric` in percent, in ascending order."""
    ranking = sorted((scores[metric], name) for name, scores in scores_by_class.items() if scores[metric] is not None)
    entries = ", ".join(f"{name} {100 * value:.0f}" for value, name in ranking)
    print(f"\n{metric}, measured depth: {entries}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--holes", type=Path, help="a directory with depth maps from real sensors")
    parser.add_argument("--card", action="store_true", help="print the scores in good light, in low light and in black")
    parser.add_argument("--model", default="indoor")
    parser.add_argument("--split", default="val")
    parser.add_argument("--depth-unit", default="mm")
    options = parser.parse_args()

    evaluate = partial(depthfuse.evaluate, options.model, split=options.split, depth_unit=options.depth_unit)
    if options.card:
        print_card_table(partial(evaluate, options.data, depth_region="nyu"))
        return

    rgbd_scores = evaluate(options.data, depth_region="nyu")
    rgb_scores = evaluate(options.data, depth_source="estimated")
    warn_about_training_frames(rgbd_scores)

    print_header("Depth input", *METRIC_TITLES.values())
    print_scores_row("Measured", rgbd_scores)
    if options.holes:
        for sensor, (relative_path, depth_unit) in SENSOR_FRAMES.items():
            is_valid = depthfuse.read_depth(options.holes / relative_path, depth_unit) > 0
            label = f"Measured, with the invalid pixels of a {sensor} frame ({1 - is_valid.mean():.0%})"
            with tempfile.TemporaryDirectory() as directory:
                write_masked_dataset(options.data, Path(directory), options.split, is_valid)
                print_scores_row(label, evaluate(directory))
    print_scores_row("None: RGB only", rgb_scores)

    if rgbd_scores["delta1"] is not None:
        print_depth_table({"NYUv2's standard crop": rgbd_scores, "Full frame": rgb_scores})
    print_class_scores(rgbd_scores["mask_classes"], "iou")
    print_class_scores(rgbd_scores["box_classes"], "ap50")


if __name__ == "__main__":
    main()
