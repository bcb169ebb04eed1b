"""Runs Schneider et al.'s experiments on NYUv2, and produces the tables and the plot of docs/schneider.md.

Each run uses one thread and is saved in RUNS. A restart trains only the runs that are missing.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import NamedTuple

from experiment_runner import ExperimentRunner, RunLabels, Settings, run_concurrently

from depthfuse.reports.precision_recall_plot import plot_precision_recall

BACKBONE = "timm/resnet18.tv_in1k"
COMMON_SETTINGS: dict[str, object] = {"batch_size": 8, "schedule": "linear", "loss": "balanced", "pretrain": "false"}
DEPTH_ONLY_SETTINGS = COMMON_SETTINGS | {"steps": 2000, "dropout": 0}
RGB_STREAM_SETTINGS = COMMON_SETTINGS | {"steps": 800, "backbone": BACKBONE}
SIZE_FLAG = "--size=320x256"
SEGMENTATION_METRICS = ("miou", "pixel_accuracy")
SPLITS = ("val", "test")


class Variant(NamedTuple):
    """A segmentation network. The variants differ in where they fuse RGB and depth."""

    label: str
    recipe: str
    settings: Settings
    has_depth_branch: bool = True


VARIANTS = {
    "rgb": Variant("RGB only", "schneider-rgb", {}, has_depth_branch=False),
    "early": Variant("Early", "schneider-early", {}, has_depth_branch=False),
    "stride2": Variant("Stride 2", "schneider-nin2", {"fusion": 2}),
    "nin1": Variant("Stride 4, NiN-1", "schneider-nin1", {}),
    "nin2": Variant("Stride 8, NiN-2", "schneider-nin2", {}),
    "nin3": Variant("Stride 16, NiN-3", "schneider-nin3", {}),
    "stride32": Variant("Stride 32", "schneider-nin2", {"fusion": 32}),
    "late": Variant("Late", "schneider-late", {}),
}
DETECTOR_LABELS = {"ssd-rgb": "RGB only", "ssd": "RGB and depth"}


def train_variant(
    runner: ExperimentRunner,
    name: str,
    variant_name: str,
    seed: int = 0,
    uses_depth_run: bool = True,
    **overrides: object,
) -> None:
    """Train one of `VARIANTS` as the run `name`. With `uses_depth_run`, the run "depth" initializes its branch."""
    variant = VARIANTS[variant_name]
    flags = [SIZE_FLAG, f"--seed={seed}"]
    if uses_depth_run and variant.has_depth_branch:
        flags.append(runner.build_init_flag("depth", "depth"))
    runner.train_model(name, variant.recipe, {**RGB_STREAM_SETTINGS, **variant.settings, **overrides}, *flags)


def train_main_runs(runner: ExperimentRunner, job_count: int) -> None:
    """Train the depth-only networks, the detectors and all `VARIANTS`."""
    # Most other runs are initialized from the run "depth", so they wait for it.
    first_workloads = [
        partial(runner.train_model, "depth", "schneider-depth", DEPTH_ONLY_SETTINGS, SIZE_FLAG),
        partial(train_variant, runner, "early", "early"),
    ]
    run_concurrently(first_workloads, job_count)
    init_flag = runner.build_init_flag("depth", "depth")
    remaining_workloads = [
        partial(runner.train_model, "depth-full", "schneider-depth-full", DEPTH_ONLY_SETTINGS, SIZE_FLAG),
        partial(runner.train_model, "ssd", "schneider-ssd", RGB_STREAM_SETTINGS, SIZE_FLAG, init_flag),
        partial(runner.train_model, "ssd-rgb", "schneider-ssd-rgb", RGB_STREAM_SETTINGS, SIZE_FLAG),
        *(partial(train_variant, runner, name, name) for name in VARIANTS),
    ]
    run_concurrently(remaining_workloads, job_count)


def select_best_variant(runner: ExperimentRunner) -> str:
    """Return the name of the RGB-D variant with the highest mIoU on val."""
    names = [name for name in VARIANTS if name != "rgb"]
    return max(names, key=lambda name: runner.read_report(name)["scores"]["miou"])


def get_ablation_variant(best_variant: str) -> str:
    """Return the name of the variant on which the initializations of the depth branch are compared."""
    return best_variant if VARIANTS[best_variant].has_depth_branch else "nin2"


def train_ablation_runs(runner: ExperimentRunner, best_variant: str, job_count: int) -> None:
    """Train the other initializations of the depth branch, and a second seed of "rgb" and of `best_variant`."""
    train = partial(train_variant, runner)
    ablation_variant = get_ablation_variant(best_variant)
    workloads = [
        partial(train, "branch-imagenet", ablation_variant, uses_depth_run=False, depth_network=BACKBONE),
        partial(train, "rgb-again", "rgb", seed=1),
        partial(train, "branch-random", ablation_variant, uses_depth_run=False),
        partial(train, f"{best_variant}-again", best_variant, seed=1),
    ]
    run_concurrently(workloads, job_count)


def print_tables(runner: ExperimentRunner, best_variant: str, job_count: int) -> None:
    """Evaluate "rgb", `best_variant` and the detectors on the test set, and print all tables."""
    seed_labels: RunLabels = {}
    for name in ("rgb", best_variant):
        seed_labels[name] = VARIANTS[name].label
        seed_labels[f"{name}-again"] = f"{VARIANTS[name].label}, seed 1"
    evaluations = [partial(runner.evaluate_model, name, "test") for name in seed_labels | DETECTOR_LABELS]
    run_concurrently(evaluations, job_count)

    depth_only_labels = {"depth": "One third of the channels", "depth-full": "All channels"}
    initialization_labels = {
        get_ablation_variant(best_variant): "Pretrained on depth",
        "branch-random": "Random",
        "branch-imagenet": "ImageNet",
    }
    runner.print_table("Depth only", depth_only_labels, SEGMENTATION_METRICS)
    runner.print_table("Fusion", {name: variant.label for name, variant in VARIANTS.items()}, SEGMENTATION_METRICS)
    runner.print_table("Model", seed_labels, ["miou"], SPLITS)
    runner.print_table("Depth branch", initialization_labels, SEGMENTATION_METRICS)
    runner.print_table("SSD", DETECTOR_LABELS, ["ap50", "voc_ap_area"], SPLITS)


def plot_detectors(runner: ExperimentRunner) -> None:
    """Write the detectors' precision-recall curves on the test set to ssd.png."""
    curves_by_label = {}
    for name, label in DETECTOR_LABELS.items():
        path = runner.get_evaluation_directory(name, "test") / "precision_recall.json"
        curves_by_label[label] = json.loads(path.read_text())
    plot_precision_recall(runner.runs_directory / "ssd.png", curves_by_label)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--jobs", type=int, default=2, help="the number of concurrent runs")
    options = parser.parse_args()
    runner = ExperimentRunner(options.data, options.runs)
    train_main_runs(runner, options.jobs)
    best_variant = select_best_variant(runner)
    train_ablation_runs(runner, best_variant, options.jobs)
    print_tables(runner, best_variant, options.jobs)
    plot_detectors(runner)


if __name__ == "__main__":
    main()
