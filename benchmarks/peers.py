"""The networks with whose latency depthfuse is compared. They take a 640x480 input with 4 channels.

Their weights are random, which does not affect their latency.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
import torch
from esanet import Esanet
from onnxruntime.quantization import QuantType, quantize_static
from timing import Workload
from torch import nn

INPUT_SHAPE = (1, 4, 480, 640)
BASELINE = "Baseline"  # an FPN on ResNet-18
ESANET = "ESANet-R34-NBt1D"
YOLO_SEGMENTERS = ("yolo26n-sem", "yolo26s-sem")
YOLO_INSTANCE_SEGMENTERS = ("yolo26n-seg", "yolo26s-seg")
YOLO_NAMES = ("yolo26n", "yolo26s", *YOLO_SEGMENTERS, *YOLO_INSTANCE_SEGMENTERS)
PEER_NAMES = (*YOLO_NAMES, BASELINE, ESANET)

_MASK_CLASS_COUNT = 40
_BOX_CLASS_COUNT = 19


def build_network(name: str) -> nn.Module:
    """Return the network for one of `PEER_NAMES`."""
    if name == BASELINE:
        import segmentation_models_pytorch as smp  # type: ignore[import-untyped]

        return smp.FPN("tu-resnet18", encoder_weights=None, in_channels=INPUT_SHAPE[1], classes=_MASK_CLASS_COUNT)
    if name == ESANET:
        return Esanet(_MASK_CLASS_COUNT)
    with _open_yolo(name) as yolo:
        return yolo.model


def build_onnx_workload(name: str, thread_count: int) -> Workload:
    """Return a workload that runs the network `name` once in ONNX Runtime, in fp32."""
    with _export_network(name) as graph_path:
        return _build_session_workload(graph_path, thread_count)


def build_peer_workloads(name: str, thread_count: int) -> dict[str, Workload]:
    """Return workloads by label: the network `name` in fp32 and in int8, and for instance masks the whole `predict`."""
    with _export_network(name) as fp32_path:
        int8_path = _quantize_graph(fp32_path)
        workloads = {
            name: _build_session_workload(fp32_path, thread_count),
            f"{name}, int8": _build_session_workload(int8_path, thread_count),
        }
        if name in YOLO_INSTANCE_SEGMENTERS:
            from ultralytics import YOLO

            for label, path in (("fp32", fp32_path), ("int8", int8_path)):
                predict = partial(YOLO(path, task="segment").predict, _generate_image(), verbose=False)
                # The first call opens the file. Its session must have the options of the other workloads.
                with patch("onnxruntime.InferenceSession", return_value=_open_session(path, thread_count)):
                    predict()
                workloads[f"{name}, predict, {label}"] = predict
    return workloads


@contextmanager
def _export_network(name: str) -> Iterator[Path]:
    """Yield a temporary ONNX file. A YOLO graph includes its argmax or its top-k selection of boxes."""
    if name in YOLO_NAMES:
        with _open_yolo(name) as yolo:
            yield Path(yolo.export(format="onnx", imgsz=INPUT_SHAPE[2:], simplify=False, device="cpu"))
        return
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "network.onnx")
        network = build_network(name).eval()
        torch.onnx.export(network, (torch.zeros(INPUT_SHAPE),), path, external_data=False, verbose=False)
        yield path


def _quantize_graph(fp32_path: Path) -> Path:
    """Return a statically quantized copy. Only its time is meaningful, so one random input calibrates it."""
    (graph_input,) = onnx.load(fp32_path).graph.input
    inputs = iter([{graph_input.name: _generate_input()}])
    reader: Any = SimpleNamespace(get_next=lambda: next(inputs, None))
    int8_path = fp32_path.with_stem("int8")
    quantize_static(fp32_path, int8_path, reader, per_channel=True, activation_type=QuantType.QUInt8)
    return int8_path


def _generate_input() -> np.ndarray:
    return np.random.default_rng(0).random(INPUT_SHAPE, np.float32)


def _generate_image() -> np.ndarray:
    """Return `_generate_input` as a (480, 640, 4) uint8 image."""
    return np.ascontiguousarray((255 * _generate_input()[0]).astype(np.uint8).transpose(1, 2, 0))


def build_yolo_predict_workload(name: str, rgbd: np.ndarray, **options: object) -> Workload:
    """Return a workload that calls Ultralytics' `predict`, with `options`, on the (480, 640, 4) uint8 image `rgbd`.

    Random weights detect nothing, so the time for the masks of detections is not included.
    """
    with _open_yolo(name) as yolo:
        return partial(yolo.predict, rgbd, imgsz=INPUT_SHAPE[2:], verbose=False, **options)


@contextmanager
def _open_yolo(name: str) -> Iterator[Any]:
    """Yield an `ultralytics.YOLO` with 4 input channels. It exports into a directory that is deleted afterward."""
    with tempfile.TemporaryDirectory() as directory:
        # Without these variables, Ultralytics probes the network on import, sends telemetry and installs packages.
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0", YOLO_CONFIG_DIR=directory)
        from ultralytics import YOLO

        config_name = f"{name}.yaml"
        class_count = _MASK_CLASS_COUNT if name in YOLO_SEGMENTERS else _BOX_CLASS_COUNT
        yolo: Any = YOLO(config_name)
        network = type(yolo.model)(config_name, ch=INPUT_SHAPE[1], nc=class_count)
        network.args = yolo.model.args
        network.task = yolo.task
        network.pt_path = str(Path(directory, "yolo.pt"))
        yolo.model = network
        yield yolo


def _open_session(graph_path: Path, thread_count: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # Otherwise the session's idle threads keep spinning while the next workload is measured.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(graph_path, options, ["CPUExecutionProvider"])


def _build_session_workload(graph_path: Path, thread_count: int) -> Workload:
    """Return a workload that runs the ONNX file on a random input."""
    session = _open_session(graph_path, thread_count)
    return partial(session.run, None, {session.get_inputs()[0].name: _generate_input()})
