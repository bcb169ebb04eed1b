"""Kills and resumes `train` on a tiny model at random times, and compares the weights with an uninterrupted run's."""

import argparse
import filecmp
import math
import random
import subprocess
import tempfile
import time
from itertools import product
from pathlib import Path

from inputs import FRAME_DIRECTORIES, create_tiny_model_settings
from patched_command import print_step_numbers
from tables import print_header, print_row
from timing import build_command, build_environment, build_set_flags, run_command

KILL_COUNT = 20
FRAME_COUNT = 40
BATCH_SIZE = 8  # of the default recipe
STEP_COUNT = 600
# One kill in STARTUP_KILL_INTERVAL is timed from the process's start, so that it can interrupt reading or caching.
# The others are timed from the first training step.
STARTUP_KILL_INTERVAL = 4
MAX_DELAY_FROM_START_S = 10
MAX_DELAY_FROM_FIRST_STEP_S = 0.8


def write_subset(nyuv2_directory: Path, output_directory: Path) -> None:
    """Write symbolic links to the first `FRAME_COUNT` frames of train and of val."""
    for name, split in product(FRAME_DIRECTORIES, ("train", "val")):
        (output_directory / name / split).mkdir(parents=True)
        for path in sorted((nyuv2_directory.resolve() / name / split).iterdir())[:FRAME_COUNT]:
            (output_directory / name / split / path.name).symlink_to(path)


def kill_after_delay(process: subprocess.Popen[str], delay_s: float) -> None:
    """Send SIGKILL to `process` after `delay_s`. Raise RuntimeError if it has already exited."""
    time.sleep(delay_s)
    if process.poll() is not None:
        raise RuntimeError(f"`train` exited with code {process.returncode} before it could be killed.")
    process.kill()


def train_with_kills(arguments: list[object], cache_directory: Path) -> int:
    """Run `depthfuse ARGUMENTS --resume` until it finishes, and kill it `KILL_COUNT` times.

    Return the maximum number of steps that one restart repeated.
    """
    command = build_command(*arguments, "--resume", patch=print_step_numbers)
    environment = build_environment(cache_directory)
    rng = random.Random(0)
    last_step = 0
    repeated_step_counts = []
    for attempt_index in range(KILL_COUNT + 1):
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as process:
            assert process.stdout is not None
            lines = []
            max_delay_s: float = MAX_DELAY_FROM_START_S
            if attempt_index % STARTUP_KILL_INTERVAL != 0:
                lines.append(process.stdout.readline())  # blocks until the first step starts
                max_delay_s = MAX_DELAY_FROM_FIRST_STEP_S
            if attempt_index < KILL_COUNT:
                kill_after_delay(process, rng.uniform(0, max_delay_s))
            lines += process.stdout.readlines()
        started_steps = [int(line) for line in lines if line.strip().isdigit()]
        if started_steps:
            repeated_step_counts.append(last_step + 1 - started_steps[0])
            last_step = started_steps[-1]
    return max(repeated_step_counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nyuv2", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        data_directory = Path(directory, "data")
        resumed_directory = Path(directory, "resumed")
        reference_directory = Path(directory, "reference")
        write_subset(options.nyuv2, data_directory)
        settings = create_tiny_model_settings(Path(directory, "backbone")) | {"steps": STEP_COUNT}
        arguments = ["train", data_directory, *build_set_flags(settings), "--depth-unit=mm", "--threads=1"]
        max_repeated_steps = train_with_kills([*arguments, "--out", resumed_directory], Path(directory, "cache"))
        run_command(*arguments, "--out", reference_directory, cache_directory=Path(directory, "reference-cache"))
        is_identical = filecmp.cmp(
            resumed_directory / "model.safetensors", reference_directory / "model.safetensors", shallow=False
        )
    print_header("Kills", "Steps per epoch", "Maximum repeated steps", "Weights compared with an uninterrupted run")
    steps_per_epoch = math.ceil(FRAME_COUNT / BATCH_SIZE)
    print_row(KILL_COUNT, steps_per_epoch, max_repeated_steps, "bitwise identical" if is_identical else "different")


if __name__ == "__main__":
    main()
