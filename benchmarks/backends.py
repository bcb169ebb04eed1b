"""Compares the backends on the CPU, and a batch of frames with single frames.

Run it on an idle machine. It requires the extra `train` and OpenVINO.
"""

import argparse
import math
from functools import partial
from pathlib import Path

import numpy as np
from inputs import build_predict_workload, list_path_pairs, read_pair
from tables import format_milliseconds, print_header, print_row
from timing import measure_median_durations_s

import depthfuse
from depthfuse.config.model_store import find_model
from depthfuse.inference.backends.onnx_runtime import load_onnx_runtime_graph
from depthfuse.models.vit.network import VitNetwork
from depthfuse.models.vit.onnx_blocks import INPUT_NAME, build_int8_blocks
from depthfuse.nn.serialization import load_network

VARIANTS = {
    "ONNX Runtime, int8": partial(depthfuse.load, backend="onnxruntime", precision="int8"),
    "ONNX Runtime, fp32": partial(depthfuse.load, backend="onnxruntime", precision="fp32"),
    "OpenVINO": partial(depthfuse.load, backend="openvino"),
    "PyTorch": partial(depthfuse.load, backend="pytorch"),
}
BATCH_SIZE = 8
BATCH_BACKENDS = ("onnxruntime", "pytorch")


def measure_backends(name: str, options: argparse.Namespace) -> list[float]:
    """Return the median duration of `predict` with the model `name`, for each of `VARIANTS`."""
    workloads = {
        title: build_predict_workload(load(name, threads=options.threads), options.nyuv2, options.rounds)
        for title, load in VARIANTS.items()
    }
    return list(measure_median_durations_s(workloads, options.rounds).values())


def measure_batch(name: str, backend: str, options: argparse.Namespace) -> list[float]:
    """Return the median duration per frame of BATCH_SIZE calls of `predict`, and of one call of `predict_batch`."""
    model = depthfuse.load(name, backend=backend, threads=options.threads)
    pairs = list(map(read_pair, list_path_pairs(options.nyuv2, "val")[:BATCH_SIZE]))
    workloads = {
        "predict": lambda: [model.predict(*pair, depth_unit="mm") for pair in pairs],
        "predict_batch": partial(model.predict_batch, *zip(*pairs, strict=True), depth_unit="mm"),
    }
    return [duration_s / BATCH_SIZE for duration_s in measure_median_durations_s(workloads, options.rounds).values()]


def measure_blocks(name: str, options: argparse.Namespace) -> list[float]:
    """Return the median duration per frame of the int8 blocks of the model `name`, for 1 and BATCH_SIZE frames."""
    saved = find_model(name)
    network = load_network(saved)
    assert isinstance(network, VitNetwork)
    backbone = network.backbone
    content = build_int8_blocks(backbone, backbone.block_count).SerializeToString()
    run_blocks = load_onnx_runtime_graph(content, options.threads)
    shape = (BATCH_SIZE, 1 + math.prod(saved.config.grid), backbone.channels)
    tokens = np.random.default_rng(0).standard_normal(shape, np.float32)
    workloads = {size: partial(run_blocks, {INPUT_NAME: tokens[:size]}) for size in (1, BATCH_SIZE)}
    return [duration_s / size for size, duration_s in measure_median_durations_s(workloads, options.rounds).items()]


def main() -> None:
    """Print both tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nyuv2", type=Path)
    parser.add_argument("--models", nargs="+", default=["indoor-realtime", "indoor"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    print_header("`predict`", *VARIANTS)
    for name in options.models:
        print_row(f"`{name}`", *map(format_milliseconds, measure_backends(name, options)))
    print_header("Per frame", "Single frames", f"Batch of {BATCH_SIZE}")
    for name in options.models:
        for backend in BATCH_BACKENDS:
            print_row(f"`{name}`, `{backend}`", *map(format_milliseconds, measure_batch(name, backend, options)))
        print_row(f"`{name}`, its int8 blocks on one tensor", *map(format_milliseconds, measure_blocks(name, options)))


if __name__ == "__main__":
    main()
