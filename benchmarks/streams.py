"""Measures the training memory and the latency of Schneider et al.'s networks at the paper's input size.

The weights are random, which affects neither. Run it on an idle machine.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from inputs import format_size, load_demo_pair, write_demo_pair
from patched_command import disable_bfloat16
from peers import BASELINE, build_onnx_workload
from PIL import Image
from tables import format_milliseconds, print_header, print_row
from timing import build_set_flags, measure_median_durations_s, run_command

import depthfuse

SMALL_SIZE = (640, 480)
PAPER_SIZE = (2048, 1024)
TRAINING_RECIPES = ("schneider-nin2", "schneider-late", "schneider-ssd")
PREDICTION_RECIPES = ("schneider-nin2", "schneider-ssd")
COMMAND_RECIPE = "schneider-nin2"
TRAINING_SETTINGS = {"pretrained": "false", "pretrain": "false", "steps": 3}
MASK_CLASS_COUNT = 19
BOX_CLASS_COUNT = 5
BOX_COUNT = 30
COMMAND_REPEAT_COUNT = 3


def write_dataset(output_directory: Path) -> None:
    """Write three shifted copies of the demo's frame at `PAPER_SIZE`, with masks of depth bins and a row of boxes."""
    rgb, depth_mm = load_demo_pair(PAPER_SIZE)
    mask = (depth_mm // 100 % MASK_CLASS_COUNT).astype(np.uint8)
    yolo_annotations = "".join(
        f"{index % BOX_CLASS_COUNT} {0.1 + index / 40} 0.5 {0.02 + index / 200} 0.2\n" for index in range(BOX_COUNT)
    )
    for frame_index, split in enumerate(("train", "train", "val")):
        for name in ("images", "depth", "masks", "labels"):
            (output_directory / name / split).mkdir(parents=True, exist_ok=True)
        for name, pixels in (("images", rgb), ("depth", depth_mm), ("masks", mask)):
            image = Image.fromarray(np.roll(pixels, 600 * frame_index, axis=1))
            image.save(output_directory / name / split / f"{frame_index}.png", compress_level=1)
        (output_directory / "labels" / split / f"{frame_index}.txt").write_text(yolo_annotations)


def benchmark_training(work_directory: Path, thread_count: int) -> None:
    """Train each recipe into `work_directory / recipe`, and print its peak memory, which is highest in float32."""
    data_directory = work_directory / "data"
    write_dataset(data_directory)
    flags = [*build_set_flags(TRAINING_SETTINGS), "--depth-unit", "mm", "--threads", thread_count]
    print_header(f"Training, {format_size(PAPER_SIZE)}, batch size 2", "Peak memory", "Peak memory in float32")
    for recipe in TRAINING_RECIPES:
        train = partial(run_command, "train", data_directory, "--recipe", recipe, *flags)
        results = [
            train("--out", work_directory / recipe),
            train("--out", work_directory / f"{recipe}-float32", patch=disable_bfloat16),
        ]
        print_row(f"`{recipe}`", *(f"{result.peak_memory_mb / 1000:.1f} GB" for result in results))


def benchmark_predict_method(work_directory: Path, thread_count: int, round_count: int) -> None:
    """Print the latency of `Model.predict` for the models that `benchmark_training` wrote."""
    baseline_label = f"{BASELINE}, 640x480"
    workloads = {baseline_label: build_onnx_workload(BASELINE, thread_count)}
    for recipe in PREDICTION_RECIPES:
        model = depthfuse.load(work_directory / recipe, threads=thread_count)
        for size in (SMALL_SIZE, PAPER_SIZE):
            predict = partial(model.predict, *load_demo_pair(size), size=size, depth_unit="mm")
            workloads[f"`{recipe}`, {format_size(size)}"] = predict
    durations_s = measure_median_durations_s(workloads, round_count)
    print_header("`predict` in Python", "Time", "Time / baseline")
    for label, duration_s in durations_s.items():
        print_row(label, format_milliseconds(duration_s), f"{duration_s / durations_s[baseline_label]:.2f}")


def benchmark_predict_command(work_directory: Path, thread_count: int) -> None:
    """Print the median duration of `depthfuse predict`, and the peak memory of its first run."""
    print_header(f"Command with `{COMMAND_RECIPE}`", "Time", "Peak memory")
    for size in (SMALL_SIZE, PAPER_SIZE):
        size_text = format_size(size)
        input_directory = work_directory / size_text
        write_demo_pair(input_directory, size)
        flags = ["--model", work_directory / COMMAND_RECIPE, "--size", size_text, "--threads", thread_count]
        flags += ["--depth-unit", "mm"]
        results = [
            run_command("predict", input_directory, *flags, "--out", work_directory / f"{size_text}-{index}")
            for index in range(COMMAND_REPEAT_COUNT)
        ]
        duration_s = median(result.duration_s for result in results)
        print_row(f"{size_text} pair", f"{duration_s:.2f} s", f"{results[0].peak_memory_mb:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmark_training(Path(directory), options.threads)
        benchmark_predict_method(Path(directory), options.threads, options.rounds)
        benchmark_predict_command(Path(directory), options.threads)


if __name__ == "__main__":
    main()
