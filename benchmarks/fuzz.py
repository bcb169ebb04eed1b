"""Feeds seeded mutations of valid files to each parser. Anything but a result or a DepthfuseError is a fault.

The exit code is 1 if there is a fault. The limits on memory and time require Linux.
"""

import argparse
import logging
import multiprocessing
import os
import resource
import signal
import sys
import traceback
import warnings
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path

from fuzz_targets import TARGETS
from tables import print_header, print_row

import depthfuse

DEFAULT_INPUT_COUNT = 1000  # random inputs for each target
MAX_MEMORY_BYTES = 2 * 2**30  # of address space, beyond what the worker has at its start
MAX_CPU_TIME_S = 5
MAX_WALL_TIME_S = 120  # for a parser that blocks without using the CPU

RESULT = "result"
REFUSAL = "refusal"


def describe_fault(error: BaseException) -> str:
    """Return the exception's type and the innermost line of depthfuse in its traceback."""
    package_directory = Path(depthfuse.__file__).parent
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if Path(frame.filename).is_relative_to(package_directory)), None)
    location = f"{Path(frame.filename).relative_to(package_directory)}:{frame.lineno}" if frame else "a library"
    return f"{type(error).__name__} in {location}"


def serve_inputs(connection: Connection) -> None:
    """Run in the worker: parse each input that arrives, and reply with RESULT, REFUSAL or a fault's description."""
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + MAX_MEMORY_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with Path(os.devnull).open("wb") as null_file:  # native decoders print their own messages
        os.dup2(null_file.fileno(), sys.stdout.fileno())
        os.dup2(null_file.fileno(), sys.stderr.fileno())
    logging.disable()
    warnings.filterwarnings("error", category=RuntimeWarning, module="depthfuse")  # an overflow or a NaN
    while True:
        target_name, file_name, content = connection.recv()
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_TIME_S)  # SIGPROF terminates the process, even in native code
        try:
            outcome = RESULT if TARGETS[target_name].run_parser(file_name, content) else REFUSAL
        except Exception as error:
            outcome = describe_fault(error)
        connection.send(outcome)


class Worker:
    """A process that runs the parsers, and that is replaced if an input terminates it."""

    def __init__(self) -> None:
        self._start_process()

    def _start_process(self) -> None:
        context = multiprocessing.get_context("fork")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=serve_inputs, args=(child_connection,), daemon=True)
        self._process.start()
        child_connection.close()

    def run_input(self, target_name: str, file_name: str, content: bytes) -> str:
        """Return RESULT, REFUSAL or a fault's description."""
        self._connection.send((target_name, file_name, content))
        if not self._connection.poll(MAX_WALL_TIME_S):
            self._process.kill()
        try:
            return self._connection.recv()
        except EOFError, ConnectionResetError:
            self._process.join()
            exit_code = self._process.exitcode
            self._start_process()
        return "timeout" if exit_code == -signal.SIGPROF else f"exit code {exit_code}"


def fuzz_target(worker: Worker, name: str, input_count: int, seed: int, output_directory: Path) -> Counter[str]:
    """Return the number of inputs with each outcome. Write each input that causes a fault to `output_directory`."""
    outcome_counts: Counter[str] = Counter()
    for index, (file_name, content) in enumerate(TARGETS[name].generate_inputs(input_count, f"{seed} {name}")):
        outcome = worker.run_input(name, file_name, content)
        outcome_counts[outcome] += 1
        if outcome not in (RESULT, REFUSAL):
            path = output_directory / f"{name}-{seed}-{index}" / file_name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            print(f"{path}: {outcome}", file=sys.stderr)
    return outcome_counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", choices=list(TARGETS), help="all by default")
    parser.add_argument("--count", type=int, default=DEFAULT_INPUT_COUNT, help="random inputs for each target")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/fuzz"), help="the directory for failing inputs")
    arguments = parser.parse_args()

    worker = Worker()
    total_counts: Counter[str] = Counter()
    print_header("Parser", "Inputs", "Results", "Refusals", "Faults")
    for name in arguments.targets or TARGETS:
        outcome_counts = fuzz_target(worker, name, arguments.count, arguments.seed, arguments.out)
        print_counts(name, outcome_counts)
        total_counts += outcome_counts
    print_counts("all", total_counts)
    sys.exit(1 if count_faults(total_counts) else 0)


def count_faults(outcome_counts: Counter[str]) -> int:
    """Return the number of inputs that gave neither a result nor a DepthfuseError."""
    return outcome_counts.total() - outcome_counts[RESULT] - outcome_counts[REFUSAL]


def print_counts(name: str, counts: Counter[str]) -> None:
    """Print the table row of the outcome `counts`."""
    print_row(name, counts.total(), counts[RESULT], counts[REFUSAL], count_faults(counts))


if __name__ == "__main__":
    main()
