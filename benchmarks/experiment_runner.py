"""Trains and evaluates the runs of a paper's experiments."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from result_cache import get_or_compute_result, read_result
from tables import format_header, format_percent, format_row
from timing import Workload, build_set_flags, run_command

Settings = Mapping[str, object]  # recipe keys and their values
RunLabels = dict[str, str]  # maps each run's name to the label of its table row

_COMMON_FLAGS = ("--depth-unit", "mm", "--threads", 1)
_INIT_PREFIX = "--init="


@dataclass(frozen=True)
class ExperimentRunner:
    """Runs commands on one dataset, with one thread each. Results in `runs_directory` are reused if current."""

    data_directory: Path
    runs_directory: Path

    def train_model(self, name: str, recipe: str, settings: Settings, *flags: object) -> None:
        """Train the run `name` on the CPU, unless it is complete and current."""
        output_directory = self.runs_directory / name
        recipe_flags = ["--recipe", recipe, *build_set_flags(settings)]
        arguments = [self.data_directory, *_COMMON_FLAGS, "--device", "cpu", *recipe_flags, *flags]

        def run_training() -> dict[str, Any]:
            result = run_command("train", *arguments, "--out", output_directory)
            return {**result.report, "cpu_minutes": result.cpu_time_s / 60}

        input_directories = [self.data_directory, *_list_init_directories(flags)]
        get_or_compute_result(output_directory, arguments, input_directories, run_training)

    def evaluate_model(self, name: str, split: str, *flags: object) -> dict[str, Any]:
        """Return the scores of the run `name` on `split`."""
        output_directory = self.get_evaluation_directory(name, split)
        input_directories = [self.runs_directory / name, self.data_directory]
        arguments = [*input_directories, "--split", split, *_COMMON_FLAGS, *flags]

        def run_evaluation() -> dict[str, Any]:
            return run_command("eval", *arguments, "--out", output_directory).report

        return get_or_compute_result(output_directory, arguments, input_directories, run_evaluation)

    def get_evaluation_directory(self, name: str, split: str) -> Path:
        """Return the output directory of `evaluate_model`."""
        return self.runs_directory / f"{name}-{split}"

    def build_init_flag(self, name: str, part: str) -> str:
        """Return the flag that initializes a network's `part` from the run `name`."""
        return f"{_INIT_PREFIX}{self.runs_directory / name}:{part}"

    def read_report(self, name: str) -> dict[str, Any]:
        """Return the JSON output of `train` for the run `name`, with `cpu_minutes` added."""
        return read_result(self.runs_directory / name)

    def print_table(
        self, title: str, labels: RunLabels, metrics: Sequence[str], splits: Sequence[str] = ("val",)
    ) -> None:
        """Print each run's `metrics` on `splits`, and its training cost. The val scores come from `train`."""
        metric_titles = [f"{metric}, {split}" for split in splits for metric in metrics]
        lines = [format_header(title, *metric_titles, "Steps", "CPU minutes")]
        for name, label in labels.items():
            report = self.read_report(name)
            cells = []
            for split in splits:
                scores = report["scores"] if split == "val" else self.evaluate_model(name, split)
                cells += [format_percent(scores[metric]) for metric in metrics]
            lines.append(format_row(label, *cells, report["training"]["steps_done"], f"{report['cpu_minutes']:.1f}"))
        print("\n".join(lines), flush=True)  # in one call, because other threads print tables too


def _list_init_directories(flags: Iterable[object]) -> list[Path]:
    """Return the runs that the results of `build_init_flag` among `flags` name."""
    sources = [text.removeprefix(_INIT_PREFIX) for text in map(str, flags) if text.startswith(_INIT_PREFIX)]
    return [Path(source.rpartition(":")[0]) for source in sources]


def run_concurrently(workloads: Iterable[Workload], job_count: int) -> None:
    """Call all `workloads`, at most `job_count` at a time. An exception cancels those that have not started."""
    with ThreadPoolExecutor(job_count) as executor:
        list(executor.map(lambda workload: workload(), workloads))
