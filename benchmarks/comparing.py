"""Runs `compare` on NYUv2's masks, and compares its duration with that of `train`. Each starts with an empty cache."""

import argparse
import random
import shutil
from pathlib import Path
from typing import Any

from tables import format_percent, print_header, print_row
from timing import CommandResult, run_command

TRAINING_FLAGS = ("--task", "segment", "--set", "views=2", "--set", "sharpen=false", "--depth-unit", "mm")


def write_shuffled_dataset(data_directory: Path, output_directory: Path) -> None:
    """Copy the dataset as symbolic links, with the depth maps permuted within each split."""
    shutil.copytree(
        data_directory.resolve(), output_directory, copy_function=lambda target, link: Path(link).symlink_to(target)
    )
    for split_directory in (output_directory / "depth").iterdir():
        links = sorted(split_directory.iterdir())
        targets = random.Random(0).sample([link.readlink() for link in links], len(links))
        for link, target in zip(links, targets, strict=True):
            link.unlink()
            link.symlink_to(target)


def run_with_empty_cache(command: str, runs_directory: Path, *arguments: object) -> CommandResult:
    """Run `command` into a subdirectory of `runs_directory`, with a cache that is deleted afterward."""
    cache_directory = runs_directory / "cache"
    result = run_command(
        command, *arguments, "--out", runs_directory / command, cache_directory=cache_directory, show_stderr=True
    )
    shutil.rmtree(cache_directory)
    return result


def print_comparison(report: dict[str, Any]) -> None:
    """Print the variants and the summary in the JSON output of `compare`."""
    print_header("Model", "mIoU", "Gain", "Interval", "Training", "`predict`, fp32")
    for variant in report["models"]:
        gain_cells = ["", ""]
        if variant["gains"]:
            gain, low, high = (f"{100 * variant['gains']['miou'][key]:+.1f}" for key in ("gain", "low", "high"))
            gain_cells = [gain, f"{low} to {high}"]
        time_cells = [f"{variant['train_s']:.0f} s", f"{variant['predict_ms']:.0f} ms"]
        print_row(variant["name"], format_percent(variant["scores"]["miou"]), *gain_cells, *time_cells)
    print("", *report["verdict"], sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nyuv2", type=Path)
    parser.add_argument("runs", type=Path, help="a new output directory")
    parser.add_argument("--shuffled", action="store_true", help="give each image another frame's depth; skip `train`")
    parser.add_argument("--size")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    data_directory = options.nyuv2
    if options.shuffled:
        data_directory = options.runs / "shuffled"
        write_shuffled_dataset(options.nyuv2, data_directory)
    arguments = [data_directory, *TRAINING_FLAGS, "--epochs", options.epochs, "--threads", options.threads]
    if options.size:
        arguments += ["--size", options.size]

    comparison = run_with_empty_cache("compare", options.runs, *arguments, "--seeds", options.seeds)
    print_comparison(comparison.report)
    if not options.shuffled:
        train_s = run_with_empty_cache("train", options.runs, *arguments).duration_s
        ratio = comparison.duration_s / options.seeds / train_s
        print(f"\ncompare: {comparison.duration_s:.0f} s, train: {train_s:.0f} s. Ratio per seed: {ratio:.2f}.")


if __name__ == "__main__":
    main()
