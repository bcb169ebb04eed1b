"""Trains under a time limit, from an empty cache, and prints the duration, the peak memory and the mIoU.

Run it on an idle machine. `--busy` adds a process that keeps one core busy during training.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from tables import format_percent, print_header, print_row
from timing import run_command


@contextmanager
def occupy_one_core() -> Iterator[None]:
    """Run a single-threaded busy loop within the block. It also ends if this process is killed."""
    code = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(1_000_000))"
    with subprocess.Popen([sys.executable, "-c", code, str(os.getpid())]) as process:
        try:
            yield
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--train-split", default="train")
    parser.add_argument("--split", default="val", help="the split to evaluate on")
    parser.add_argument("--busy", action="store_true", help="keep one core busy with another process")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        model_directory = Path(directory, "model")
        cache_directory = Path(directory, "cache")
        flags = ["--task", "segment", "--train-split", options.train_split, "--minutes", options.minutes]
        flags += ["--threads", 2, "--out", model_directory]
        with occupy_one_core() if options.busy else nullcontext():
            training = run_command("train", options.data, *flags, cache_directory=cache_directory, show_stderr=True)
        evaluation = run_command(
            "eval", model_directory, options.data, "--split", options.split, cache_directory=cache_directory
        )
    print_header("Time", "Peak memory", "Cached views", "Steps", "Precision", "mIoU")
    print_row(
        f"{training.duration_s:.0f} s",
        f"{training.peak_memory_mb / 1000:.1f} GB",
        training.report["training"]["views"],
        training.report["training"]["steps_done"],
        evaluation.report["precision"],
        format_percent(evaluation.report["miou"]),
    )


if __name__ == "__main__":
    main()
