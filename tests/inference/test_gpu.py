"""Prediction on a CUDA GPU, compared with prediction on the CPU."""

import numpy as np
import onnxruntime
import pytest
import torch

import depthfuse
from depthfuse.config.model_store import find_model
from depthfuse.inference.backends.pytorch import PytorchBackend
from depthfuse.inference.demo import load_sample_pair

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
    pytest.mark.usefixtures("real_backbone"),
]

MODEL_NAME = "indoor-realtime"


def generate_frames():
    """Yield frames that reuse one CUDA graph, that need another one, and that need the color restorer."""
    rgb, depth_m = load_sample_pair()
    yield rgb, depth_m
    yield rgb[:, ::-1].copy(), depth_m[:, ::-1].copy()
    yield rgb[:, :300].copy(), depth_m[:, :300].copy()
    yield rgb // 8, depth_m


@pytest.mark.parametrize(("precision", "min_agreement"), [("fp32", 0.995), ("int8", 0.98)])
@pytest.mark.parametrize("backend", ["pytorch", "onnxruntime"])
def test_gpu_masks_match_cpu_masks(backend, precision, min_agreement):
    if backend == "onnxruntime" and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    saved = find_model(MODEL_NAME)
    cpu_model = depthfuse.Model(saved, backend=PytorchBackend.from_saved(saved))
    gpu_model = depthfuse.load(MODEL_NAME, device="cuda", backend=backend, precision=precision)
    # All are predicted first, so that a result that shares memory with the graph would be overwritten.
    predictions = [gpu_model.predict(*frame, depth_unit="m") for frame in generate_frames()]
    for prediction, frame in zip(predictions, generate_frames(), strict=True):
        expected = cpu_model.predict(*frame, depth_unit="m")
        assert np.mean(prediction.mask == expected.mask) > min_agreement


def test_gpu_batch_matches_separate_frames():
    model = depthfuse.load(MODEL_NAME, device="cuda")
    images, depths = zip(*generate_frames(), strict=True)
    for prediction, frame in zip(model.predict_batch(images, depths, depth_unit="m"), generate_frames(), strict=True):
        assert np.mean(prediction.mask == model.predict(*frame, depth_unit="m").mask) > 0.98


def test_gpu_replaces_int8_by_fp16():
    assert depthfuse.load(MODEL_NAME, device="cuda", precision="int8").precision == "fp16"
