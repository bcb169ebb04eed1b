"""Trains on the NYUv2 frames that `extract` selects and on random ones, and prints the mIoU of each.

`extract` reads only the images and the depth of the training split. Its selection is deterministic, whereas each seed
has its own random frames. All runs have the same settings. Results in the output directory are reused if current.
"""

import argparse
import json
import random
import shutil
from pathlib import Path
from statistics import mean

from result_cache import get_or_compute_result
from tables import format_percent, print_header, print_row
from timing import build_set_flags, run_command

_SETTINGS = {"tokens": 165, "mode": "cached", "tuned_blocks": 0, "views": 4}
_SUFFIX_BY_DIRECTORY = {"images": ".jpg", "depth": ".png", "masks": ".png"}


def run_cached_command(output_directory: Path, input_directories: list[Path], *arguments: object) -> dict:
    """Return the report of a command that writes to `output_directory`, with its `cpu_time_s`."""

    def compute_report() -> dict:
        result = run_command(*arguments, "--out", output_directory)
        return {**result.report, "cpu_time_s": result.cpu_time_s}

    return get_or_compute_result(output_directory, arguments, input_directories, compute_report)


def extract_frame_names(options: argparse.Namespace, flags: list[object]) -> list[str]:
    """Return the stems of the training images that `extract` selects."""
    directories = [options.data / name / "train" for name in ("images", "depth")]
    output_directory = options.out / "extracted"
    arguments = ["extract", directories[0], "--depth", directories[1], "--frames", options.frames, *flags]
    report = run_cached_command(output_directory, directories, *arguments)
    print(f"extract: {report['cpu_time_s']:.0f} s of CPU time")
    records = map(json.loads, (output_directory / "frames.jsonl").read_text().splitlines())
    return [Path(record["source"]).stem for record in records]


def link_training_frames(data: Path, stems: list[str], output_directory: Path) -> None:
    """Create a dataset of symbolic links to the training frames `stems` of `data`."""
    shutil.rmtree(output_directory, ignore_errors=True)
    for name, suffix in _SUFFIX_BY_DIRECTORY.items():
        (output_directory / name / "train").mkdir(parents=True)
        for stem in stems:
            path = Path(name, "train", f"{stem}{suffix}")
            (output_directory / path).symlink_to((data / path).resolve())
    (output_directory / "classes.txt").symlink_to((data / "classes.txt").resolve())


def measure_miou(options: argparse.Namespace, flags: list[object], name: str, stems: list[str], seed: int) -> float:
    """Train the run `name` on the frames `stems`, and return its mIoU on --split."""
    data_directory = options.out / f"{name}-data"
    run_directory = options.out / name
    link_training_frames(options.data, stems, data_directory)
    flags = [*flags, "--task", "segment"]
    settings = build_set_flags({**_SETTINGS, "steps": options.steps})
    run_cached_command(run_directory, [data_directory], "train", data_directory, *flags, *settings, "--seed", seed)
    directories = [run_directory, options.data]
    arguments = ["eval", *directories, *flags, "--split", options.split]
    return run_cached_command(options.out / f"{name}-{options.split}", directories, *arguments)["miou"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="NYUv2 in the native layout")
    parser.add_argument("out", type=Path)
    parser.add_argument("--split", default="val", help="the split to evaluate on")
    parser.add_argument("--frames", type=int, default=20)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    flags = ["--depth-unit", "mm", "--device", "cpu", "--threads", options.threads]

    selected_stems = extract_frame_names(options, flags)
    all_stems = sorted(path.stem for path in (options.data / "images/train").iterdir())
    print_header("Seed", f"`extract`, {options.split} mIoU", f"Random, {options.split} mIoU")
    rows = []
    for seed in range(options.seeds):
        random_stems = random.Random(seed).sample(all_stems, options.frames)
        stems_by_name = {f"selected-{seed}": selected_stems, f"random-{seed}": random_stems}
        rows.append([measure_miou(options, flags, name, stems, seed) for name, stems in stems_by_name.items()])
        print_row(seed, *map(format_percent, rows[-1]))
    print_row("Mean", *(format_percent(mean(column)) for column in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
