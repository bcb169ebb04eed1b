"""Measures the size, the mIoU and the time of each variant of `export`, beside `predict`, on NYUv2.

Each file runs as the documented example runs it: in ONNX Runtime with its default options, apart from the thread count.
All variants process each frame in turn, so that a change in the machine's speed affects them equally.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
from inputs import open_split
from tables import format_milliseconds, print_header, print_row

import depthfuse
from depthfuse.metrics.segmentation import ConfusionMatrix
from depthfuse.structures import Frame

VARIANTS = {
    "`--precision int8`": {"precision": "int8"},
    "`--precision int8 --static`": {"precision": "int8", "static": True},
    "`--precision fp16`": {"precision": "fp16"},
    "`--precision fp32`": {"precision": "fp32"},
}
CAMERA = depthfuse.Camera(fx=518.9, fy=519.5, cx=325.6, cy=253.7, width=640, height=480)

Segmenter = Callable[[Frame], np.ndarray]  # computes all outputs, and returns the mask


def open_file(path: Path, thread_count: int) -> Segmenter:
    """Return a function that runs the exported file at `path`."""
    import onnxruntime  # after depthfuse, which disables its telemetry

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 3  # errors
    # Otherwise the idle threads of one variant would slow down the next one.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    input_names = {entry.name for entry in session.get_inputs() + session.get_overridable_initializers()}
    intrinsics = np.array([CAMERA.fx, CAMERA.fy, CAMERA.cx, CAMERA.cy], np.float32)

    def segment(frame: Frame) -> np.ndarray:
        values = {"colour": frame.rgb, "depth_m": frame.depth_m, "intrinsics": intrinsics}
        return session.run(None, {name: values[name] for name in input_names & values.keys()})[0]

    return segment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nyuv2", type=Path)
    parser.add_argument("--model", default="indoor")
    parser.add_argument("--split", default="test")
    parser.add_argument("--frames", type=int, default=100, help="the most frames, evenly spaced in the split")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    model = depthfuse.load(options.model, threads=options.threads)
    baseline = f"`predict`, {model.precision}"
    segmenters: dict[str, Segmenter] = {
        baseline: lambda frame: model.predict(frame.rgb, frame.depth_m, depth_unit="m", camera=CAMERA).mask
    }
    sizes = {baseline: ""}
    for title, variant in VARIANTS.items():
        with tempfile.TemporaryDirectory() as directory:
            path = Path(depthfuse.export(options.model, out=directory, **variant)["file"])
            sizes[title] = f"{path.stat().st_size / 1e6:.1f} MB"
            segmenters[title] = open_file(path, options.threads)

    dataset = open_split(options.nyuv2, options.split)
    samples = dataset.samples[:: math.ceil(len(dataset.samples) / options.frames)]
    matrices = {title: ConfusionMatrix(model.mask_classes) for title in segmenters}
    durations_s: dict[str, list[float]] = {title: [] for title in segmenters}
    cpu_times_s: dict[str, list[float]] = {title: [] for title in segmenters}
    for frame in map(dataset.read, samples):
        for title, segment in segmenters.items():
            start_time, start_cpu_time = time.perf_counter(), time.process_time()
            mask = segment(frame)
            durations_s[title].append(time.perf_counter() - start_time)
            cpu_times_s[title].append(time.process_time() - start_cpu_time)
            matrices[title].update(mask, frame.mask)

    print_header(f"`{options.model}`, {len(samples)} frames", "Size", "mIoU", "Time", "Time / `predict`", "CPU time")
    for title, matrix in matrices.items():
        duration_s = median(durations_s[title])
        ratio = duration_s / median(durations_s[baseline])
        miou = f"{100 * matrix.compute()['miou']:.2f}"
        cpu_time = format_milliseconds(median(cpu_times_s[title]))
        print_row(title, sizes[title], miou, format_milliseconds(duration_s), f"{ratio:.2f}", cpu_time)


if __name__ == "__main__":
    main()
