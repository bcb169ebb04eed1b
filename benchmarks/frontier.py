"""Plots the bundled models' mIoU on NYUv2's test set against their latency, with the peers for comparison.

Run it on an idle machine.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from inputs import BUNDLED_MODELS, build_predict_workload
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from peers import BASELINE, ESANET, PEER_NAMES, YOLO_SEGMENTERS, build_peer_workloads
from result_cache import get_or_compute_result
from tables import format_milliseconds, format_percent, print_header, print_row
from timing import measure_median_durations_s

import depthfuse

DFORMER = "DFormerv2-S"
# In percent, on the same test set, from Seichter et al. (2021) and Yin et al. (2025).
PUBLISHED_MIOU = {ESANET: 50.3, DFORMER: 56.0}
BUNDLED_COLOR = "#1764ab"
PEER_COLOR = "#666666"
X_TICKS = (0.2, 0.4, 1, 2, 4)
X_LIMITS = (0.1, 8)
Y_LIMITS = (48, 65)


def evaluate_model(name: str, nyuv2_directory: Path, runs_directory: Path) -> dict[str, Any]:
    """Return a bundled model's test scores. Those in `runs_directory` are reused if they are current."""
    output_directory = runs_directory / name
    options: dict[str, Any] = {"split": "test", "depth_unit": "mm", "depth_region": "nyu"}
    evaluate = partial(depthfuse.evaluate, name, nyuv2_directory, **options, out=output_directory)
    return get_or_compute_result(output_directory, (name, options), [nyuv2_directory], evaluate)


def measure_latencies_s(nyuv2_directory: Path, thread_count: int, round_count: int) -> dict[str, float]:
    """Return the median latency of each bundled model's `predict`, and of each peer in each precision."""
    models = {name: depthfuse.load(name, threads=thread_count) for name in (*BUNDLED_MODELS, "objects")}
    models["indoor, fp32"] = depthfuse.load("indoor", threads=thread_count, precision="fp32")
    workloads = {name: build_predict_workload(model, nyuv2_directory, round_count) for name, model in models.items()}
    for name in PEER_NAMES:
        workloads |= build_peer_workloads(name, thread_count)
    return measure_median_durations_s(workloads, round_count)


def annotate_point(axes: Axes, text: str, point: tuple[float, float], color: str, alignment: str) -> None:
    """Draw `text` on a white background below `point`, with the horizontal `alignment`."""
    background = {"color": "white", "pad": 1}
    axes.annotate(text, point, (0, -15), textcoords="offset points", bbox=background, color=color, ha=alignment)


def plot_bundled_models(axes: Axes, miou_percent: dict[str, float], latency_ratios: dict[str, float]) -> None:
    """Draw one labeled point for each bundled model, and a line through the points."""
    points = {name: (latency_ratios[name], miou_percent[name]) for name in BUNDLED_MODELS}
    x, y = zip(*points.values(), strict=True)
    axes.plot(x, y, "o-", color=BUNDLED_COLOR, label="measured (int8, entire predict call)")
    for name, point in points.items():
        annotate_point(axes, name, point, BUNDLED_COLOR, "center" if name == BUNDLED_MODELS[0] else "left")


def plot_peers(axes: Axes, latency_ratios: dict[str, float]) -> None:
    """Draw ESANet as a point, and as lines the peers of which only the mIoU or only the latency is known.

    Each peer has the time of its faster precision.
    """
    best_ratios = {name: min(latency_ratios[name], latency_ratios[f"{name}, int8"]) for name in PEER_NAMES}
    esanet_point = (best_ratios[ESANET], PUBLISHED_MIOU[ESANET])
    axes.plot(*esanet_point, "o", color=PEER_COLOR, mfc="white", label="published mIoU, measured time")
    annotate_point(axes, ESANET, esanet_point, PEER_COLOR, "center")

    axes.axhline(PUBLISHED_MIOU[DFORMER], color=PEER_COLOR, ls="--", lw=1, label="published mIoU, not timed")
    label_point = (0.95 * X_LIMITS[1], PUBLISHED_MIOU[DFORMER] - 0.2)
    axes.text(*label_point, f"{DFORMER}, ten passes", color=PEER_COLOR, ha="right", va="top")

    for index, name in enumerate(YOLO_SEGMENTERS):
        label = "no published mIoU, measured time" if index == 0 else None
        axes.axvline(best_ratios[name], color=PEER_COLOR, ls=":", lw=1, label=label)
        label_point = (1.02 * best_ratios[name], Y_LIMITS[1] - 0.6)
        axes.text(*label_point, name.replace("yolo", "YOLO"), color=PEER_COLOR, fontsize=9)


def write_plot(path: Path, miou_percent: dict[str, float], latency_ratios: dict[str, float]) -> None:
    """Write the figure to `path`. `latency_ratios` are relative to the baseline."""
    figure = Figure((7.5, 4.4), dpi=120, layout="constrained")
    axes = figure.add_subplot()
    plot_bundled_models(axes, miou_percent, latency_ratios)
    plot_peers(axes, latency_ratios)
    axes.set(xscale="log", xlim=X_LIMITS, ylim=Y_LIMITS, ylabel="mIoU on NYUv2's test set")
    axes.set_xlabel("Time for a 640x480 pair on two CPU cores, relative to a ResNet-18 FPN")
    axes.set_xticks(X_TICKS, map(str, X_TICKS))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nyuv2", type=Path)
    parser.add_argument("runs", type=Path, help="the output directory for frontier.png and the scores")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()

    scores_by_model = {name: evaluate_model(name, options.nyuv2, options.runs) for name in BUNDLED_MODELS}
    latencies_s = measure_latencies_s(options.nyuv2, options.threads, options.rounds)
    latency_ratios = {name: latency_s / latencies_s[BASELINE] for name, latency_s in latencies_s.items()}
    print_header("Model", "mIoU", "AP50", "delta1", "Time", "Time / baseline")
    for name, latency_s in latencies_s.items():
        if scores := scores_by_model.get(name):
            score_cells = [format_percent(scores["miou"]), format_percent(scores["ap50"]), f"{scores['delta1']:.3f}"]
        else:
            score_cells = [str(PUBLISHED_MIOU.get(name, "")), "", ""]
        print_row(name, *score_cells, format_milliseconds(latency_s), f"{latency_ratios[name]:.2f}")
    miou_percent = {name: 100 * scores["miou"] for name, scores in scores_by_model.items()}
    write_plot(options.runs / "frontier.png", miou_percent, latency_ratios)


if __name__ == "__main__":
    main()
