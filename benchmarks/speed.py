"""Measures start-up, `predict`, `eval`, `export`, `label`, `check` and `compare`, as commands and in Python.

Run it on an idle machine.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path

from inputs import (
    BUNDLED_MODELS,
    FRAME_DIRECTORIES,
    Size,
    build_predict_arguments,
    format_size,
    load_demo_pair,
    write_demo_pair,
)
from peers import BASELINE, build_onnx_workload
from PIL import Image
from tables import format_milliseconds, print_header, print_row
from timing import (
    Workload,
    build_command,
    measure_interfaces,
    measure_median_durations_s,
)

import depthfuse

VGA_SIZE = (640, 480)
KITTI_SIZE = (1242, 375)
CITYSCAPES_SIZE = (2048, 1024)
PHONE_SIZE = (4032, 3024)
LARGE_FRAME_COUNT = 30  # in each of train and val
STARTUP_REPEAT_COUNT = 5
PREDICT_REPEAT_COUNT = 5
SLOW_REPEAT_COUNT = 3
MOTORCYCLE_ANNOTATION = "0 0.54 0.52 0.78 0.74"  # in the demo's image, in YOLO's format
TABLE_PARTS = ("arrays", "startup", "predict", "eval", "export", "label", "check", "compare")


def benchmark_arrays(thread_count: int, round_count: int) -> None:
    """Print the latency of `Model.predict` on decoded arrays, for each input and each bundled model."""
    inputs: dict[str, tuple] = {}
    for size in (VGA_SIZE, KITTI_SIZE, CITYSCAPES_SIZE, PHONE_SIZE):
        inputs[f"{format_size(size)} pair"] = load_demo_pair(size)
    for size in (VGA_SIZE, PHONE_SIZE):
        rgb, _ = load_demo_pair(size)
        inputs[f"{format_size(size)} RGB only"] = (rgb,)
    models = {name: depthfuse.load(name, threads=thread_count) for name in BUNDLED_MODELS}
    models["indoor, fp32"] = depthfuse.load("indoor", threads=thread_count, precision="fp32")

    workloads: dict[object, Workload] = {BASELINE: build_onnx_workload(BASELINE, thread_count)}
    for label, name in product(inputs, models):
        workloads[label, name] = partial(models[name].predict, *inputs[label], depth_unit="mm")
    durations_s = measure_median_durations_s(workloads, round_count)
    print(f"{BASELINE}: {format_milliseconds(durations_s[BASELINE])}")
    print_header("Input", *models)
    for label in inputs:
        print_row(label, *(format_milliseconds(durations_s[label, name]) for name in models))


def write_large_dataset(nyuv2_directory: Path, output_directory: Path) -> None:
    """Write the first `LARGE_FRAME_COUNT` frames of train and of val, resized to `CITYSCAPES_SIZE`."""
    for name, split in product(FRAME_DIRECTORIES, ("train", "val")):
        (output_directory / name / split).mkdir(parents=True)
        resampling = Image.Resampling.BICUBIC if name == "images" else Image.Resampling.NEAREST
        for path in sorted(nyuv2_directory.glob(f"{name}/{split}/*"))[:LARGE_FRAME_COUNT]:
            Image.open(path).resize(CITYSCAPES_SIZE, resampling).save(output_directory / name / split / path.name)
    shutil.copy(nyuv2_directory / "classes.txt", output_directory)


def write_box_dataset(output_directory: Path, size: Size) -> None:
    """Write the demo's frame at `size` as a dataset, with the box of its motorcycle."""
    image_path, depth_path = write_demo_pair(output_directory, size)
    annotation_path = output_directory / "0.txt"
    annotation_path.write_text(MOTORCYCLE_ANNOTATION)
    for name, path in (("images", image_path), ("depth", depth_path), ("labels", annotation_path)):
        (output_directory / name / "train").mkdir(parents=True)
        path.rename(output_directory / name / "train" / f"0{path.suffix}")
    (output_directory / "classes.txt").write_text("motorcycle")


@dataclass(frozen=True)
class CommandBenchmark:
    """Prints a table that compares each command with its API function."""

    nyuv2_directory: Path
    work_directory: Path
    thread_count: int

    def print_table(self, parts: Collection[str]) -> None:
        """Measure the commands that are among `parts`."""
        methods = {
            "startup": self._measure_startup,
            "predict": self._measure_predict,
            "eval": self._measure_eval,
            "export": self._measure_export,
            "label": self._measure_label,
            "check": self._measure_check,
            "compare": self._measure_compare,
        }
        print_header("", "Command", "Peak memory", "Python function")
        for part, measure in methods.items():
            if part in parts:
                measure()

    @cached_property
    def _large_dataset(self) -> Path:
        data_directory = self.work_directory / "large"
        write_large_dataset(self.nyuv2_directory, data_directory)
        return data_directory

    def _measure_startup(self) -> None:
        run_help = partial(subprocess.run, build_command("--help"), capture_output=True, check=True)
        durations_s = measure_median_durations_s({"help": run_help}, STARTUP_REPEAT_COUNT)
        print_row("`--help`", f"{durations_s['help']:.2f} s", "", "")

    def _measure_predict(self) -> None:
        for size in (VGA_SIZE, CITYSCAPES_SIZE, PHONE_SIZE):
            paths = write_demo_pair(self.work_directory / format_size(size), size)
            arguments = build_predict_arguments(paths, self.thread_count)
            predict = partial(depthfuse.predict_files, *paths, depth_unit="mm", threads=self.thread_count)
            self._measure_row(f"`predict`, {format_size(size)} pair", arguments, predict, PREDICT_REPEAT_COUNT)

    def _measure_eval(self) -> None:
        self._measure_row(
            "`eval`, 100 frames, with the HTML report",
            ["eval", "indoor", self.nyuv2_directory, "--threads", self.thread_count],
            partial(depthfuse.evaluate, "indoor", self.nyuv2_directory, threads=self.thread_count),
        )

    def _measure_export(self) -> None:
        self._measure_row("`export`, with verification", ["export", "indoor"], partial(depthfuse.export, "indoor"))

    def _measure_label(self) -> None:
        for size in (VGA_SIZE, PHONE_SIZE):
            data_directory = self.work_directory / f"boxes-{format_size(size)}"
            write_box_dataset(data_directory, size)
            self._measure_row(
                f"`label`, one box in a {format_size(size)} pair",
                ["label", data_directory, "--depth-unit", "mm", "--threads", self.thread_count],
                partial(depthfuse.label, data_directory, depth_unit="mm", threads=self.thread_count),
                SLOW_REPEAT_COUNT,
            )

    def _measure_check(self) -> None:
        self._measure_row(
            f"`check`, {2 * LARGE_FRAME_COUNT} frames of {format_size(CITYSCAPES_SIZE)}",
            ["check", self._large_dataset, "--depth-unit", "mm", "--threads", self.thread_count],
            partial(depthfuse.check, self._large_dataset, depth_unit="mm", threads=self.thread_count),
            SLOW_REPEAT_COUNT,
        )

    def _measure_compare(self) -> None:
        flags = ["--depth-unit", "mm", "--threads", self.thread_count, "--set", "tokens=391"]
        compare = partial(depthfuse.compare, depth_unit="mm", threads=self.thread_count, settings={"tokens": 391})
        # Like the command, the function must start without cached features.
        os.environ["DEPTHFUSE_CACHE"] = str(self.work_directory / "function-cache")
        self._measure_row(
            "`compare`, the same frames, 2 seeds of 2 epochs",
            ["compare", self._large_dataset, *flags, "--seeds", 2, "--epochs", 2],
            partial(compare, self._large_dataset, seeds=2, epochs=2),
            uses_private_cache=True,
        )

    def _measure_row(
        self,
        label: str,
        arguments: list[object],
        function: Callable[..., object] | None = None,
        repeat_count: int = 1,
        uses_private_cache: bool = False,
    ) -> None:
        """With `uses_private_cache`, the command uses a cache in `work_directory` instead of the user's."""
        cache_directory = self.work_directory / "cache" if uses_private_cache else None
        print_row(label, *measure_interfaces(arguments, function, repeat_count, cache_directory))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nyuv2", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--only", nargs="+", choices=TABLE_PARTS, default=TABLE_PARTS)
    options = parser.parse_args()
    if "arrays" in options.only:
        benchmark_arrays(options.threads, options.rounds)
    with tempfile.TemporaryDirectory() as directory:
        CommandBenchmark(options.nyuv2, Path(directory), options.threads).print_table(options.only)


if __name__ == "__main__":
    main()
