"""Compares `check` with decoding only, and measures how `check`, `train` and `eval` scale with the frame count.

Run it on an idle machine.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import cv2
import numpy as np
from imagecodecs import png_decode
from inputs import FRAME_DIRECTORIES, create_tiny_model_settings
from tables import print_header, print_row
from timing import CommandResult, build_set_flags, measure_duration_s, run_command

import depthfuse

SCALE_FACTOR = 10
REFERENCE_LABEL = "Decoding only, with OpenCV"


def decode_with_opencv(content: bytes) -> object:
    """Return the pixels of the image file `content`, in their stored data type."""
    return cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)


def measure_decoding_s(data_directory: Path, thread_count: int, decode_png: Callable[[bytes], object]) -> float:
    """Return the time to read and decode every image, depth map and mask. OpenCV decodes the JPEG files."""
    paths = [path for name in FRAME_DIRECTORIES for path in sorted(data_directory.glob(f"{name}/*/*"))]
    decoders = {".jpg": decode_with_opencv, ".png": decode_png}

    def decode_shard(shard_index: int) -> None:
        for path in paths[shard_index::thread_count]:
            decoders[path.suffix](path.read_bytes())

    def decode_all_shards() -> None:
        with ThreadPoolExecutor(thread_count) as executor:
            list(executor.map(decode_shard, range(thread_count)))

    return measure_duration_s(decode_all_shards)


def benchmark_check(data_directory: Path, work_directory: Path, thread_count: int, round_count: int) -> None:
    """Print the median duration of `check`, and its median ratio to the decoding time in the same round."""

    def measure_command_s(*flags: str) -> float:
        output_directory = tempfile.mkdtemp(dir=work_directory)
        result = run_command("check", data_directory, *flags, "--threads", thread_count, "--out", output_directory)
        return result.duration_s

    def measure_function_s() -> float:
        output_directory = tempfile.mkdtemp(dir=work_directory)
        return measure_duration_s(lambda: depthfuse.check(data_directory, threads=thread_count, out=output_directory))

    measure_decoder_s = partial(measure_decoding_s, data_directory, thread_count)
    measurements: dict[str, Callable[[], float]] = {
        REFERENCE_LABEL: partial(measure_decoder_s, decode_with_opencv),
        "Decoding only, with imagecodecs for PNG": partial(measure_decoder_s, png_decode),
        "`depthfuse check`, with start-up and depth unit validation": measure_command_s,
        "`depthfuse check --depth-unit mm`": partial(measure_command_s, "--depth-unit", "mm"),
        "`depthfuse.check` in Python": measure_function_s,
    }
    rounds = [{label: measure() for label, measure in measurements.items()} for _ in range(1 + round_count)]
    del rounds[0]  # the warmup
    print_header("", "Time", "Time / decoding")
    for label in measurements:
        duration_s = median(durations_s[label] for durations_s in rounds)
        ratio = median(durations_s[label] / durations_s[REFERENCE_LABEL] for durations_s in rounds)
        print_row(label, f"{duration_s:.2f} s", f"{ratio:.2f}")


def replicate_annotations(coco: dict[str, Any], copy_count: int) -> dict[str, Any]:
    """Return the COCO document with `copy_count` copies of each image and its annotations."""
    images = []
    annotations = []
    for copy_index in range(copy_count):
        for image in coco["images"]:
            image_id = image["id"] * copy_count + copy_index
            images.append({**image, "id": image_id, "file_name": f"{copy_index}-{image['file_name']}"})
        for annotation in coco["annotations"]:
            annotations.append({**annotation, "image_id": annotation["image_id"] * copy_count + copy_index})
    return {**coco, "images": images, "annotations": annotations}


def write_replicated_dataset(data_directory: Path, output_directory: Path, copy_count: int) -> None:
    """Write a dataset with `copy_count` symbolic links to each frame."""
    for name in FRAME_DIRECTORIES:
        for path in data_directory.resolve().glob(f"{name}/*/*"):
            split_directory = output_directory / name / path.parent.name
            split_directory.mkdir(parents=True, exist_ok=True)
            for copy_index in range(copy_count):
                (split_directory / f"{copy_index}-{path.name}").symlink_to(path)
    (output_directory / "annotations").mkdir()
    for path in data_directory.glob("annotations/*.json"):
        coco = replicate_annotations(json.loads(path.read_text()), copy_count)
        (output_directory / "annotations" / path.name).write_text(json.dumps(coco))
    shutil.copyfile(data_directory / "classes.txt", output_directory / "classes.txt")


def benchmark_scaling(data_directory: Path, work_directory: Path, thread_count: int) -> None:
    """Print each command's duration and peak memory on the dataset, and on `SCALE_FACTOR` times as many frames."""
    # With a tiny model, reading the data takes most of the time.
    model_flags = build_set_flags(create_tiny_model_settings(work_directory / "backbone"))
    train_flags = ["--train-split", "train+val+test", "--epochs", 1, *model_flags]

    def run_commands(copy_count: int) -> dict[str, CommandResult]:
        directory = work_directory / f"copies-{copy_count}"
        write_replicated_dataset(data_directory, directory / "data", copy_count)
        arguments = [directory / "data", "--depth-unit", "mm", "--threads", thread_count]
        run_with_cache = partial(run_command, cache_directory=directory / "cache")
        return {
            "`check`": run_command("check", *arguments, "--out", directory / "check"),
            "`train`, one epoch": run_with_cache("train", *arguments, *train_flags, "--out", directory / "model"),
            "`eval`": run_with_cache("eval", directory / "model", *arguments, "--split", "all"),
        }

    results_by_size = [run_commands(1), run_commands(SCALE_FACTOR)]
    frame_counts = [results["`check`"].report["frames"] for results in results_by_size]
    print_header(
        "",
        *(f"Time, {frame_count:,} frames" for frame_count in frame_counts),
        *(f"Peak memory, {frame_count:,} frames" for frame_count in frame_counts),
    )
    for label in results_by_size[0]:
        print_row(
            label,
            *(f"{results[label].duration_s:.1f} s" for results in results_by_size),
            *(f"{results[label].peak_memory_mb:.0f} MB" for results in results_by_size),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="NYUv2, in the layout images/, depth/, masks/ and annotations/")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["check", "growth"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if options.only != "growth":
            benchmark_check(options.data, Path(directory), options.threads, options.rounds)
        if options.only != "check":
            benchmark_scaling(options.data, Path(directory), options.threads)


if __name__ == "__main__":
    main()
