"""The backends against PyTorch, and the cached graphs that ONNX Runtime executes."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from threading import Barrier

import numpy as np
import onnx
import pytest
from scenes import generate_scene, save_image

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.config.model_store import find_model
from depthfuse.inference.backends import EMPTY_DEPTH, ThreadAllocation, allocate_threads, open_backend
from depthfuse.inference.backends.batches import ConcurrentBackend, run_frames
from depthfuse.inference.backends.pytorch import PytorchBackend
from depthfuse.models.vit.network import VitNetwork
from depthfuse.onnx_graph.cache import get_graph_path

CPU_GRAPH_BACKENDS = ("onnxruntime", "openvino")  # they are compared with PyTorch

# Runs the command line, and then writes the names of the imported modules to modules.json.
RECORD_MODULES_SCRIPT = """
import atexit, json, pathlib, runpy, sys

atexit.register(lambda: pathlib.Path("modules.json").write_text(json.dumps(list(sys.modules))))
runpy.run_module("depthfuse", run_name="__main__")
"""


@pytest.fixture(scope="module")
def tiny_model(trained_model_directory):
    return find_model(trained_model_directory)


@pytest.fixture(scope="module")
def reference_backend(tiny_model):
    return PytorchBackend.from_saved(tiny_model)


@pytest.fixture(scope="module", params=CPU_GRAPH_BACKENDS)
def backend(request, tiny_model):
    return open_backend(tiny_model, "cpu", None, "fp32", request.param)


def build_inputs(scene, grid, has_depth):
    depth_m = (scene.depth_mm / 1000).astype(np.float32) if has_depth else EMPTY_DEPTH
    thresholds = {"nms_iou": np.float32([0.4]), "min_mask_score": np.float32([0.1])}
    return {"colour": scene.rgb, "depth_m": depth_m, "grid": np.zeros(grid, np.float32)} | thresholds


@pytest.mark.parametrize(
    ("size", "grid"), [((112, 84), (6, 8)), ((848, 480), (5, 9)), ((45, 131), (12, 4)), ((30, 30), (2, 2))]
)
@pytest.mark.parametrize("has_depth", [True, False])
def test_backend_matches_pytorch_at_any_size(backend, reference_backend, size, grid, has_depth):
    inputs = build_inputs(generate_scene(5, *size), grid, has_depth)
    outputs = backend(inputs)
    expected = reference_backend(inputs)
    assert np.mean(outputs["mask"] == expected["mask"]) > 0.999
    np.testing.assert_allclose(outputs["estimated_m"], expected["estimated_m"], rtol=0.002)
    np.testing.assert_array_equal(outputs["classes"][:2], expected["classes"][:2])
    np.testing.assert_allclose(outputs["scores"][:2], expected["scores"][:2], atol=0.002)
    np.testing.assert_allclose(outputs["corners"][:2], expected["corners"][:2], atol=0.5)


def generate_batch_frames():
    """Return images and depths with two aspect ratios, a dark image and an image without depth."""
    scenes = [generate_scene(seed, *size) for seed, size in enumerate([(112, 84)] * 3 + [(60, 120)] * 2)]
    images = [scene.rgb for scene in scenes]
    images[1] = images[1] // 16
    return images, [None, *(scene.depth_mm for scene in scenes[1:])]


@pytest.mark.parametrize(("backend_name", "tolerance"), [("onnxruntime", 0), ("pytorch", 1e-3)])
def test_batch_matches_separate_frames(trained_model_directory, backend_name, tolerance):
    model = depthfuse.load(trained_model_directory, backend=backend_name, threads=2)
    images, depths = generate_batch_frames()
    predictions = model.predict_batch(images, depths, depth_unit="mm", conf=0.05)
    for prediction, image, depth in zip(predictions, images, depths, strict=True):
        expected = model.predict(image, depth, depth_unit="mm", conf=0.05)
        assert np.mean(prediction.mask != expected.mask) <= tolerance
        np.testing.assert_allclose(prediction.depth, expected.depth, rtol=tolerance)
        boxes, expected_boxes = ([item.box for item in result.objects] for result in (prediction, expected))
        np.testing.assert_allclose(boxes, expected_boxes, atol=100 * tolerance)


def test_cpu_batch_runs_frames_concurrently_on_divided_threads():
    barrier = Barrier(2, timeout=30)

    def open_stub_backend(threads):
        return lambda inputs: (barrier.wait(), inputs, threads)[1:]

    backend = ConcurrentBackend(open_stub_backend, 2, ThreadAllocation(worker_count=2, backend_threads=1))
    assert list(run_frames(backend, "abcd", 4)) == [("a", 1), ("b", 1), ("c", 1), ("d", 1)]


def test_pytorch_runs_consecutive_frames_of_one_grid_as_one_tensor(trained_model_directory, monkeypatch):
    batch_sizes = []
    infer = VitNetwork.infer

    def record_batch_size(network, rgb, *arguments):
        batch_sizes.append(len(rgb))
        return infer(network, rgb, *arguments)

    monkeypatch.setattr(VitNetwork, "infer", record_batch_size)
    depthfuse.load(trained_model_directory, backend="pytorch").predict_batch(*generate_batch_frames(), depth_unit="mm")
    assert batch_sizes == [3, 2]


def test_estimate_is_independent_of_measured_depth(backend):
    inputs = build_inputs(generate_scene(1003), (6, 8), has_depth=True)
    inputs_without_depth = inputs | {"depth_m": np.zeros_like(inputs["depth_m"])}
    np.testing.assert_array_equal(backend(inputs)["estimated_m"], backend(inputs_without_depth)["estimated_m"])


def test_int8_graph_has_quantized_operators(tiny_model):
    operator_counts = Counter(node.op_type for node in onnx.load(get_graph_path(tiny_model, "int8")).graph.node)
    assert operator_counts["MatMulInteger"] == 4 * 4  # each of the 4 blocks has 4 linear layers


def test_int8_mask_matches_fp32(trained_model_directory):
    scene = generate_scene(1000)
    fp32_mask, int8_mask = (
        depthfuse.load(trained_model_directory, precision=precision).predict(scene.rgb, scene.depth_mm).mask
        for precision in ("fp32", "int8")
    )
    assert np.mean(int8_mask == fp32_mask) > 0.99


def test_corrupt_cached_graph_is_rebuilt(tiny_model, monkeypatch):
    monkeypatch.setenv("DEPTHFUSE_CACHE", "cache")
    depthfuse.load(tiny_model.directory, precision="int8")
    (graph_path,) = Path("cache/graphs").glob("*.onnx")
    graph_path.write_bytes(graph_path.read_bytes()[:1000])
    model = depthfuse.load(tiny_model.directory, precision="int8")
    assert model.predict(generate_scene(0).rgb).mask.shape == (84, 112)


def test_a_cpu_with_other_instructions_gets_its_own_graph(tiny_model, monkeypatch):
    monkeypatch.setenv("DEPTHFUSE_CACHE", "cache")
    depthfuse.load(tiny_model.directory)
    monkeypatch.setattr("cv2.checkHardwareSupport", lambda _: False)
    depthfuse.load(tiny_model.directory)
    assert len(list(Path("cache/graphs").glob("*.onnx"))) == 2


def test_changed_weights_do_not_reuse_the_cached_graph(tiny_model):
    depthfuse.load(tiny_model.directory)
    model_directory = shutil.copytree(tiny_model.directory, Path("copy"))
    (model_directory / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(DepthfuseError, match=r"model\.safetensors is truncated"):
        depthfuse.load(model_directory)


@pytest.mark.parametrize(
    ("device", "threads", "frame_count", "expected"),
    [
        ("cpu", 8, 1, (1, 8)),
        ("cpu", 8, 2, (2, 7)),
        ("cpu", 8, None, (4, 5)),
        ("cpu", 2, 100, (2, 1)),
        ("cuda", 8, 100, (4, 8)),
    ],
)
def test_threads_are_divided_between_workers_and_backend(device, threads, frame_count, expected):
    assert allocate_threads(find_model("indoor"), device, threads, frame_count) == expected


@pytest.mark.parametrize("is_exported", [False, True], ids=["model directory", "exported file"])
def test_predict_command_does_not_import_pytorch(tiny_model, is_exported):
    model_path = depthfuse.export(tiny_model.directory)["file"] if is_exported else tiny_model.directory
    image_path = save_image(Path("image.png"), generate_scene(1000).rgb)
    arguments = ["predict", image_path, "--model", model_path, "--out", "results"]
    subprocess.run([sys.executable, "-c", RECORD_MODULES_SCRIPT, *arguments], check=True)
    module_names = json.loads(Path("modules.json").read_text())
    assert Path("results/image_mask.png").is_file()
    assert "torch" not in module_names
    assert "depthfuse.datasets" not in module_names
