"""Runs Cao et al.'s experiments on NYUv2 and PASCAL VOC 2012, and prints the tables of docs/cao.md.

Each run uses one thread and is saved in RUNS. A restart trains only the runs that are missing.
"""

import argparse
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from experiment_runner import ExperimentRunner, RunLabels, Settings, run_concurrently
from inputs import open_test_split
from tables import print_header, print_row
from torchvision.ops import box_iou

from depthfuse.models.cao.proposals import RcnnProposalSource

BACKBONE = "timm/resnet18.tv_in1k"
SECOND_RGB_BACKBONE = "timm/resnet18.a1_in1k"
PROPOSAL_COUNT = 200

TWO_STREAM_SETTINGS: dict[str, object] = {
    "optimiser": "muon",
    "schedule": "linear",
    "learning_rate": 2e-3,
    "backbone_learning_rate": 4e-4,
    "weight_decay": 0.05,
    "dropout": 0.1,
    "max_zoom": 1.4,
    "batch_size": 8,
    "width": 256,
    "backbone": BACKBONE,
    "tune_from": 8,
}
SEGMENTATION_SETTINGS = TWO_STREAM_SETTINGS | {
    "max_pixels": 320 * 256,
    "steps": 600,
    "loss": "balanced",
    "upsampling": "bilinear",
    "kernel": 1,
}
FAST_RCNN_SETTINGS = TWO_STREAM_SETTINGS | {
    "max_pixels": 320 * 256,
    "steps": 500,
    "training_proposals": 150,
    "anchor_size": 32,
}
RCNN_SETTINGS = TWO_STREAM_SETTINGS | {
    "steps": 400,
    "batch_size": 4,
    "regions": 32,
    "layer": "pool5",
    "proposals": PROPOSAL_COUNT,
    "crop": 112,
}
DCNF_SETTINGS = {"views": 2, "steps": 1000}
VIT_SETTINGS: dict[str, object] = {"views": 2, "steps": 400, "sharpen": False}

DEPTH_SOURCE_LABELS = {"none": "RGB", "estimated": "RGB and estimated depth", "measured": "RGB and measured depth"}
VOC_SUBSET_LABELS = {"all": "All 20 classes", "voc-indoor": "The 6 indoor classes"}
SIZE_FLAG = "--size=320x256"
SPLITS = ("val", "test")


def train_per_depth_source(
    runner: ExperimentRunner,
    recipe: str,
    settings: Settings,
    depth_sources: Iterable[str],
    *flags: object,
    name_prefix: str | None = None,
) -> RunLabels:
    """Train and evaluate one run for each of `depth_sources`. `name_prefix` defaults to `recipe`."""
    labels = {}
    for depth_source in depth_sources:
        name = f"{name_prefix or recipe}-{depth_source}"
        runner.train_model(name, recipe, settings, "--depth-source", depth_source, *flags)
        runner.evaluate_model(name, "test")
        labels[name] = DEPTH_SOURCE_LABELS[depth_source]
    return labels


def compute_proposal_recall(data_directory: Path) -> float:
    """Return the fraction of the test set's objects that have a selective search proposal with IoU >= 0.5."""
    find_proposals = RcnnProposalSource(PROPOSAL_COUNT, use_cache=True)
    dataset = open_test_split(data_directory).select_tasks(["detect"]).without_depth()
    best_ious = []
    for frame in map(dataset.read, dataset.samples):
        assert frame.boxes is not None
        ious = box_iou(torch.tensor(frame.boxes.boxes_xyxy), torch.tensor(find_proposals(frame)))
        best_ious += ious.amax(1).tolist()
    return float(np.mean(np.array(best_ious) >= 0.5))


def run_dcnf_experiment(nyuv2: ExperimentRunner) -> None:
    """Compare the DCNF's depth estimates with those of its unary term."""
    scores_by_label = {}
    for recipe, label in (("cao-dcnf", "DCNF"), ("cao-dcnf-unary", "Unary only")):
        nyuv2.train_model(recipe, recipe, DCNF_SETTINGS)
        scores_by_label[label] = nyuv2.evaluate_model(recipe, "test", "--depth-region", "nyu")
    print_header("Depth on NYUv2's test set", "rel", "delta1", "delta2", "log10", "RMSE (m)")
    for label, scores in scores_by_label.items():
        print_row(label, *(f"{scores[key]:.3f}" for key in ("rel", "delta1", "delta2", "log10", "rmse")))


def run_rcnn_experiment(nyuv2: ExperimentRunner) -> None:
    """Compare R-CNN on RGB, on depth and on both. Each run reuses a stream of an earlier one."""
    depth_sources = ("estimated", "measured")
    labels = train_per_depth_source(nyuv2, "cao-rcnn", RCNN_SETTINGS | {"tune": "colour"}, ["none"])
    rgb_init_flag = nyuv2.build_init_flag("cao-rcnn-none", "colour")
    labels |= train_per_depth_source(nyuv2, "cao-rcnn", RCNN_SETTINGS, depth_sources, rgb_init_flag)
    depth_only_settings = RCNN_SETTINGS | {"streams": "depth", "tune": "none"}
    for depth_source in depth_sources:
        name = f"cao-rcnn-{depth_source}-alone"
        depth_init_flag = nyuv2.build_init_flag(f"cao-rcnn-{depth_source}", "depth")
        nyuv2.train_model(name, "cao-rcnn", depth_only_settings, "--depth-source", depth_source, depth_init_flag)
        labels[name] = f"{depth_source.capitalize()} depth only"
    nyuv2.print_table("R-CNN", labels, ["ap50"], SPLITS)
    print(f"\nRecall of selective search on NYUv2's test set: {compute_proposal_recall(nyuv2.data_directory):.3f}")


def run_fast_rcnn_experiment(nyuv2: ExperimentRunner) -> None:
    """Compare the depth sources for Faster R-CNN, and for Fast R-CNN with the RGB Faster R-CNN's proposals."""
    labels = train_per_depth_source(nyuv2, "cao-faster-rcnn", FAST_RCNN_SETTINGS, ("none", "measured"), SIZE_FLAG)
    nyuv2.print_table("Faster R-CNN", labels, ["ap50"], SPLITS)
    flags = [SIZE_FLAG, nyuv2.build_init_flag("cao-faster-rcnn-none", "proposals")]
    labels = train_per_depth_source(nyuv2, "cao-fast-rcnn", FAST_RCNN_SETTINGS, DEPTH_SOURCE_LABELS, *flags)
    nyuv2.print_table("Fast R-CNN", labels, ["ap50"], SPLITS)


def run_concatenation_experiment(nyuv2: ExperimentRunner) -> None:
    """Compare the second stream's inputs and the fusion layers, for segmentation by feature concatenation."""
    labels = train_per_depth_source(nyuv2, "cao-concat", SEGMENTATION_SETTINGS, DEPTH_SOURCE_LABELS, SIZE_FLAG)
    two_rgb_settings = SEGMENTATION_SETTINGS | {"streams": "two-colour", "depth_network": SECOND_RGB_BACKBONE}
    nyuv2.train_model("cao-concat-two-colour", "cao-concat", two_rgb_settings, SIZE_FLAG)
    labels["cao-concat-two-colour"] = "Two RGB streams"
    for layer in ("pool5", "fc7"):
        settings = SEGMENTATION_SETTINGS | {"layer": layer}
        prefix = f"cao-concat-{layer}"
        layer_labels = train_per_depth_source(
            nyuv2, "cao-concat", settings, ["estimated"], SIZE_FLAG, name_prefix=prefix
        )
        labels |= {name: f"{label}, {layer}" for name, label in layer_labels.items()}
    nyuv2.print_table("Feature concatenation", labels, ["miou"], SPLITS)


def run_multitask_experiment(nyuv2: ExperimentRunner) -> None:
    """Compare segmentation without and with estimated depth as a second training target."""
    names = train_per_depth_source(nyuv2, "cao-multitask", SEGMENTATION_SETTINGS, ("none", "estimated"), SIZE_FLAG)
    labels = dict(zip(names, ("lambda 0", "lambda 1"), strict=True))
    nyuv2.print_table("Multi-task training", labels, ["miou"], SPLITS)


def run_voc_rcnn_experiment(voc: ExperimentRunner) -> None:
    """Compare R-CNN without and with estimated depth, on a dataset that has only RGB images."""
    for subset, subset_label in VOC_SUBSET_LABELS.items():
        settings = RCNN_SETTINGS | {"classes": subset}
        prefix = f"cao-rcnn-{subset}"
        labels = train_per_depth_source(voc, "cao-rcnn", settings, ("none", "estimated"), name_prefix=prefix)
        voc.print_table(f"R-CNN. {subset_label}", labels, ["ap50"], SPLITS)
    print(f"\nRecall of selective search on VOC's test set: {compute_proposal_recall(voc.data_directory):.3f}")


def run_voc_vit_experiment(voc: ExperimentRunner) -> None:
    """Compare the recipe `fast` without and with estimated depth, on a dataset that has only RGB images."""
    size_flag = "--size=350x266"
    # Without an explicit estimator, the run would also start from the adapters of `indoor`, unlike the RGB-only run.
    estimator_flag = "--estimator=indoor"
    for subset, subset_label in VOC_SUBSET_LABELS.items():
        train = partial(
            train_per_depth_source, voc, "fast", VIT_SETTINGS | {"classes": subset}, name_prefix=f"fast-{subset}"
        )
        labels = train(["none"], size_flag)
        labels |= train(["estimated"], size_flag, estimator_flag)
        voc.print_table(f"`fast`. {subset_label}", labels, ["ap50"], SPLITS)


# Maps each value of --only to its function and its dataset.
EXPERIMENTS = {
    "field": (run_dcnf_experiment, "nyuv2"),
    "concatenation": (run_concatenation_experiment, "nyuv2"),
    "rcnn": (run_rcnn_experiment, "nyuv2"),
    "detectors": (run_fast_rcnn_experiment, "nyuv2"),
    "multitask": (run_multitask_experiment, "nyuv2"),
    "photos_rcnn": (run_voc_rcnn_experiment, "voc"),
    "photos_fast": (run_voc_vit_experiment, "voc"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nyuv2", type=Path)
    parser.add_argument("voc2012", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=EXPERIMENTS, help="the experiments to run")
    parser.add_argument("--jobs", type=int, default=2, help="the number of concurrent runs")
    options = parser.parse_args()
    runners = {
        "nyuv2": ExperimentRunner(options.nyuv2, options.runs / "nyuv2"),
        "voc": ExperimentRunner(options.voc2012, options.runs / "voc"),
    }
    workloads = []
    for name in options.only:
        run_experiment, dataset_name = EXPERIMENTS[name]
        workloads.append(partial(run_experiment, runners[dataset_name]))
    run_concurrently(workloads, options.jobs)


if __name__ == "__main__":
    main()
