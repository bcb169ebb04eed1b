"""Measures latency and training throughput on a CUDA GPU, beside the peers."""

import argparse
import tempfile
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from inputs import BUNDLED_MODELS, build_predict_workload, load_demo_pair
from peers import (
    BASELINE,
    ESANET,
    INPUT_SHAPE,
    YOLO_INSTANCE_SEGMENTERS,
    YOLO_SEGMENTERS,
    build_network,
    build_yolo_predict_workload,
)
from tables import format_milliseconds, print_header, print_row
from timing import Workload, measure_median_durations_s
from torch import nn
from torch.nn import functional as F

import depthfuse
from depthfuse.options.choices import BackendName

BATCH_SIZE = 8
STEPS_PER_ROUND = 10
TRAINING_ROUND_COUNT = 5
OWN_STEP_COUNT = 200


def run_and_synchronize(workload: Workload) -> None:
    """Call `workload`, and wait for its CUDA kernels to finish."""
    workload()
    torch.cuda.synchronize()


def build_forward_workload(name: str) -> Workload:
    """Return a peer's forward pass in fp16, as a CUDA graph. Its input and outputs stay on the GPU."""
    network = build_network(name)
    if fuse_batch_norms := getattr(network, "fuse", None):  # a method of Ultralytics' networks
        network = fuse_batch_norms(verbose=False)
    network = network.cuda().half().eval().requires_grad_(False)
    forward = partial(network, torch.rand(INPUT_SHAPE, device="cuda").half())
    graph = torch.cuda.CUDAGraph()
    forward()  # a warmup must precede the capture
    with torch.cuda.graph(graph):
        forward()

    def replay_graph(_: Workload = forward) -> None:  # the default keeps the graph's weights and input allocated
        graph.replay()

    return partial(run_and_synchronize, replay_graph)


def build_training_workload(network: nn.Module) -> Workload:
    """Return `STEPS_PER_ROUND` steps of AdamW on cross-entropy in bfloat16, on one batch that stays on the GPU."""
    network = network.cuda().to(memory_format=torch.channels_last).train()
    batch = torch.rand(BATCH_SIZE, *INPUT_SHAPE[1:], device="cuda")
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)

    def run_steps() -> None:
        for _ in range(STEPS_PER_ROUND):
            with torch.autocast("cuda", torch.bfloat16):
                outputs = network(batch)
                logits = outputs if isinstance(outputs, torch.Tensor) else outputs[0]
                loss = F.cross_entropy(logits, torch.zeros_like(logits[:, 0], dtype=torch.long))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return partial(run_and_synchronize, run_steps)


def benchmark_inference(
    nyuv2_directory: Path, model_names: Sequence[str], backends: Sequence[BackendName], round_count: int
) -> None:
    """Print the latency of `predict` for each model and for YOLO, and that of the peers' forward passes."""
    workloads = {}
    for name, backend in product(model_names, backends):
        model = depthfuse.load(name, device="cuda", backend=backend, precision="int8")
        label = f"{name}, predict, {backend}, {model.precision}"
        workloads[label] = build_predict_workload(model, nyuv2_directory, round_count)
    rgb, depth_mm = load_demo_pair((640, 480))
    rgbd = np.dstack([rgb, (depth_mm >> 6).astype(np.uint8)])
    for name in YOLO_INSTANCE_SEGMENTERS:
        predict = build_yolo_predict_workload(name, rgbd, device=0, half=True)
        workloads[f"{name}, predict, fp16"] = partial(run_and_synchronize, predict)
    for name in (*YOLO_INSTANCE_SEGMENTERS, BASELINE, ESANET):
        workloads[f"{name}, network alone, fp16"] = build_forward_workload(name)
    print_header("Inference", "Time")
    for label, duration_s in measure_median_durations_s(workloads, round_count).items():
        print_row(label, format_milliseconds(duration_s, decimals=1))


def benchmark_training(nyuv2_directory: Path) -> None:
    """Print the throughput of the peers' training steps, and that of `train` with its data loading."""
    workloads = {name: build_training_workload(build_network(name)) for name in (*YOLO_SEGMENTERS, BASELINE)}
    print_header("Training", "Frames/s")
    for name, duration_s in measure_median_durations_s(workloads, TRAINING_ROUND_COUNT).items():
        print_row(name, f"{BATCH_SIZE * STEPS_PER_ROUND / duration_s:.0f}")
    settings = {"steps": OWN_STEP_COUNT, "batch_size": BATCH_SIZE}
    with (
        tempfile.TemporaryDirectory() as directory,
        patch("depthfuse.training.validation.validate_model", return_value=None),
    ):
        report = depthfuse.train(nyuv2_directory, task="segment", out=directory, settings=settings, depth_unit="mm")
    print_row("train --task segment", f"{BATCH_SIZE * OWN_STEP_COUNT / report['training']['seconds']:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nyuv2", type=Path)
    parser.add_argument("--models", nargs="+", default=BUNDLED_MODELS)
    parser.add_argument("--backends", nargs="+", default=["pytorch"])
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--only", choices=("inference", "training"))
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    if options.only != "training":
        benchmark_inference(options.nyuv2, options.models, options.backends, options.rounds)
    if options.only != "inference":
        benchmark_training(options.nyuv2)


if __name__ == "__main__":
    main()
