"""Measures the latency of the models that cao.py trains, and of each step of the DCNF. Run it on an idle machine."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from inputs import format_size, load_demo_pair, write_demo_pair
from peers import BASELINE, build_onnx_workload
from tables import format_milliseconds, print_header, print_row
from timing import Workload, measure_median_durations_s, run_command

import depthfuse
from depthfuse.config.model_store import find_model
from depthfuse.models.cao.dcnf.crf import solve_map
from depthfuse.models.cao.dcnf.network import DcnfNetwork, SuperpixelGraph
from depthfuse.models.cao.dcnf.superpixels import compute_superpixels
from depthfuse.nn.serialization import load_network

MODEL_NAMES = (
    "dcnf",
    "rcnn-measured",
    "fast-rcnn-measured",
    "faster-rcnn-measured",
    "concat-measured",
    "concat-estimated",
)
SMALL_SIZE = (640, 480)
LARGE_SIZE = (4032, 3024)


def benchmark_dcnf_steps(model_directory: Path, round_count: int) -> None:
    """Print the duration of each step of the DCNF's inference."""
    network = load_network(find_model(model_directory))
    assert isinstance(network, DcnfNetwork)
    rgb, _ = load_demo_pair(SMALL_SIZE)
    batch = torch.from_numpy(rgb).permute(2, 0, 1)[None]
    superpixel_count = network.architecture.superpixels
    features = network.colour(batch)
    labels = compute_superpixels(rgb, superpixel_count)
    graph = SuperpixelGraph.from_labels(rgb, labels, features)
    ((unary, pairwise_weights),) = network(features, [graph])
    workloads: dict[str, Workload] = {
        "VGG-16": partial(network.colour, batch),
        "Superpixels": partial(compute_superpixels, rgb, superpixel_count),
        "Adjacency, similarities and pooling weights": partial(SuperpixelGraph.from_labels, rgb, labels, features),
        "Context module, pooling and fully connected layers": partial(network, features, [graph]),
        "MAP inference": partial(solve_map, unary, graph.edges, pairwise_weights),
    }
    print_header(f"DCNF, {len(unary)} superpixels", "Time")
    for label, duration_s in measure_median_durations_s(workloads, round_count).items():
        print_row(label, format_milliseconds(duration_s))


def benchmark_models(runs_directory: Path, work_directory: Path, thread_count: int, round_count: int) -> None:
    """Print each model's latency in Python at both sizes, and as a command at `SMALL_SIZE`."""
    workloads: dict[object, Workload] = {BASELINE: build_onnx_workload(BASELINE, thread_count)}
    pairs = {size: load_demo_pair(size) for size in (SMALL_SIZE, LARGE_SIZE)}
    for name in MODEL_NAMES:
        model = depthfuse.load(runs_directory / f"cao-{name}", threads=thread_count)
        for size, pair in pairs.items():
            workloads[name, size] = partial(model.predict, *pair, depth_unit="mm")
    durations_s = measure_median_durations_s(workloads, round_count)

    input_directory = work_directory / "input"
    write_demo_pair(input_directory, SMALL_SIZE)
    small_title = format_size(SMALL_SIZE)
    large_title = format_size(LARGE_SIZE)
    print(f"\n{BASELINE}: {format_milliseconds(durations_s[BASELINE])}")
    print_header(
        "Model", f"Python, {small_title}", "Time / baseline", f"Python, {large_title}", f"Command, {small_title}"
    )
    for name in MODEL_NAMES:
        flags = ["--model", runs_directory / f"cao-{name}", "--threads", thread_count, "--depth-unit", "mm"]
        result = run_command("predict", input_directory, *flags, "--out", work_directory / name)
        print_row(
            name,
            format_milliseconds(durations_s[name, SMALL_SIZE]),
            f"{durations_s[name, SMALL_SIZE] / durations_s[BASELINE]:.2f}",
            format_milliseconds(durations_s[name, LARGE_SIZE]),
            f"{result.duration_s:.1f} s",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="the output directory of cao.py")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    runs_directory = options.runs / "nyuv2"
    benchmark_dcnf_steps(runs_directory / "cao-dcnf", options.rounds)
    with tempfile.TemporaryDirectory() as directory:
        benchmark_models(runs_directory, Path(directory), options.threads, options.rounds)


if __name__ == "__main__":
    main()
