"""Measures the duration of Python calls, and the duration and peak memory of the `depthfuse` command."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

Workload = Callable[[], object]
Patch = Callable[[], None]

_WARMUP_ROUNDS = 2
_BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024

# On Linux, a child's peak memory includes its parent's memory, so this small intermediate process starts the command.
_LAUNCHER_CODE = """
import resource, subprocess, sys
exit_code = subprocess.call(sys.argv[1:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_maxrss, usage.ru_utime + usage.ru_stime)
sys.exit(exit_code)
"""


@dataclass(frozen=True, kw_only=True)
class CommandResult:
    """The output and the resource usage of one command."""

    report: Any  # the parsed output of `--json`
    duration_s: float  # wall-clock time, including the interpreter's start-up
    cpu_time_s: float
    peak_memory_mb: float


def run_command(
    *arguments: object,
    cache_directory: Path | None = None,
    show_stderr: bool = False,
    patch: Patch | None = None,
    executable: Path | None = None,
) -> CommandResult:
    """Run `depthfuse ARGUMENTS --json` in a new process. Raise CalledProcessError if it fails.

    `cache_directory` overrides DEPTHFUSE_CACHE. `patch` is a function of patched_command.py, which the process calls
    first. `executable` is the command of another installation.
    """
    program = build_command(patch=patch) if executable is None else [str(executable)]
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-c", _LAUNCHER_CODE, *program, *map(str, arguments), "--json"],
        env=build_environment(cache_directory),
        stdout=subprocess.PIPE,
        stderr=None if show_stderr else subprocess.DEVNULL,
        text=True,
        check=True,
    )
    duration_s = time.perf_counter() - start_time
    report_json, max_rss, cpu_time_s = process.stdout.rsplit(maxsplit=2)
    return CommandResult(
        report=json.loads(report_json),
        duration_s=duration_s,
        cpu_time_s=float(cpu_time_s),
        peak_memory_mb=int(max_rss) * _BYTES_PER_RSS_UNIT / 1e6,
    )


def build_command(*arguments: object, patch: Patch | None = None) -> list[str]:
    """Return the command line that runs `depthfuse ARGUMENTS`, after calling `patch` if it is not None."""
    program = ["-m", "depthfuse"]
    if patch is not None:
        program = ["-P", str(Path(__file__).with_name("patched_command.py")), patch.__name__]
    return [sys.executable, *program, *map(str, arguments)]


def build_environment(cache_directory: Path | None) -> dict[str, str]:
    """Return this process's environment variables, with DEPTHFUSE_CACHE set unless `cache_directory` is None."""
    environment = dict(os.environ)
    if cache_directory is not None:
        environment["DEPTHFUSE_CACHE"] = str(cache_directory)
    return environment


def build_set_flags(settings: Mapping[str, object]) -> list[str]:
    """Return one `--set` flag for each of the recipe `settings`."""
    return [f"--set={key}={value}" for key, value in settings.items()]


def measure_duration_s(workload: Workload) -> float:
    """Return the wall-clock duration of one call of `workload`."""
    start_time = time.perf_counter()
    workload()
    return time.perf_counter() - start_time


def measure_median_durations_s[Key](workloads: Mapping[Key, Workload], round_count: int) -> dict[Key, float]:
    """Return each workload's median duration over `round_count` rounds, after the warmup rounds.

    Each round calls every workload once, so that a change in the machine's speed affects all of them equally.
    """
    durations_s: dict[Key, list[float]] = {key: [] for key in workloads}
    for _ in range(_WARMUP_ROUNDS + round_count):
        for key, workload in workloads.items():
            durations_s[key].append(measure_duration_s(workload))
    return {key: median(values[_WARMUP_ROUNDS:]) for key, values in durations_s.items()}


def measure_interfaces(
    arguments: list[object],
    function: Callable[..., object] | None,
    repeat_count: int = 1,
    cache_directory: Path | None = None,
) -> list[str]:
    """Return table cells: the median time of `depthfuse ARGUMENTS`, its peak memory, and the time of `function`.

    Each run gets a new output directory.
    """
    with tempfile.TemporaryDirectory() as parent_directory:
        create_directory = partial(tempfile.mkdtemp, dir=parent_directory)
        results = [
            run_command(*arguments, "--out", create_directory(), cache_directory=cache_directory)
            for _ in range(repeat_count)
        ]
        function_cell = ""
        if function is not None:
            workloads = [partial(function, out=create_directory()) for _ in range(repeat_count)]
            function_cell = f"{median(map(measure_duration_s, workloads)):.2f} s"
    command_s = median(result.duration_s for result in results)
    return [f"{command_s:.2f} s", f"{max(result.peak_memory_mb for result in results):.0f} MB", function_cell]
