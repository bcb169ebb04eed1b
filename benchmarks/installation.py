"""Installs the package without extras into a new environment, and measures its size and its `predict` command.

Run it on an idle machine. The backbone is downloaded before the measurements.
"""

import argparse
import os
import subprocess
import tempfile
import venv
from importlib.metadata import distributions
from pathlib import Path
from statistics import median

from inputs import build_predict_arguments, write_demo_pair
from tables import print_header, print_row
from timing import CommandResult, run_command

PROJECT_DIRECTORY = Path(__file__).parents[1]
IMAGE_SIZE = (640, 480)
LISTED_DISTRIBUTION_COUNT = 12


def install_package(environment_directory: Path) -> Path:
    """Create a virtual environment with the package as pip installs it by default, and return its command."""
    venv.create(environment_directory, symlinks=True, with_pip=True)
    subprocess.run([environment_directory / "bin/pip", "install", "--quiet", PROJECT_DIRECTORY], check=True)
    return environment_directory / "bin/depthfuse"


def print_sizes(environment_directory: Path) -> None:
    """Print the size of the largest distributions and of all except pip, with the bytecode that pip compiles."""
    (site_directory,) = environment_directory.glob("lib/*/site-packages")
    size_by_name = {
        distribution.name: sum(Path(file.locate()).stat().st_size for file in distribution.files or ())
        for distribution in distributions(path=[str(site_directory)])
        if distribution.name != "pip"
    }
    print_header("Distribution", "Installed size")
    for name in sorted(size_by_name, key=size_by_name.__getitem__, reverse=True)[:LISTED_DISTRIBUTION_COUNT]:
        print_row(name, f"{size_by_name[name] / 1e6:.0f} MB")
    print_row(f"All {len(size_by_name)}", f"{sum(size_by_name.values()) / 1e6:.0f} MB")


def print_predict_times(executable: Path, work_directory: Path, options: argparse.Namespace) -> None:
    """Print the medians of `predict` on one RGB-D pair, with an empty graph cache and with a filled one."""
    paths = write_demo_pair(work_directory / "pair", IMAGE_SIZE)
    arguments = [*build_predict_arguments(paths, options.threads), "--model", options.model]

    def run_predict(cache_name: str) -> CommandResult:
        output_flags = ["--out", tempfile.mkdtemp(dir=work_directory)]
        cache_directory = work_directory / cache_name
        return run_command(*arguments, *output_flags, cache_directory=cache_directory, executable=executable)

    run_predict("filled")
    results_by_title = {
        "Empty graph cache": [run_predict(f"empty-{index}") for index in range(options.repeats)],
        "Cached graph": [run_predict("filled") for _ in range(options.repeats)],
    }
    print_header("`predict`", "Time", "CPU time", "Peak memory")
    for title, results in results_by_title.items():
        duration_s = median(result.duration_s for result in results)
        cpu_time_s = median(result.cpu_time_s for result in results)
        peak_memory_mb = max(result.peak_memory_mb for result in results)
        print_row(title, f"{duration_s:.2f} s", f"{cpu_time_s:.2f} s", f"{peak_memory_mb:.0f} MB")


def main() -> None:
    """Install the package and print both tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="indoor")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    os.environ.pop("PYTHONPATH", None)  # the commands must import the installed copy
    with tempfile.TemporaryDirectory() as directory:
        executable = install_package(Path(directory, "environment"))
        print_sizes(Path(directory, "environment"))
        print_predict_times(executable, Path(directory), options)


if __name__ == "__main__":
    main()
