"""`--backend`: its combinations with a device and a precision, and the GPU providers, which mocks replace."""

import sys
from pathlib import Path
from unittest.mock import Mock

import onnxruntime
import pytest

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.config.model_store import find_model
from depthfuse.inference.backends import resolve_precision, select_backend

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"


@pytest.fixture
def create_session(monkeypatch):
    """Return the mocked session constructor of a GPU build. A graph's content is the model's name and the precision."""
    constructor = Mock()
    constructor.return_value.get_providers.return_value = [TENSORRT, CUDA, CPU]
    monkeypatch.setattr(onnxruntime, "InferenceSession", constructor)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", Mock())
    for module in ("onnx_runtime", "tensorrt"):
        monkeypatch.setattr(
            f"depthfuse.inference.backends.{module}.read_portable_graph",
            lambda saved, precision, _: f"{saved.name} {precision}".encode(),
        )
    monkeypatch.setenv("DEPTHFUSE_CACHE", "cache")
    return constructor


@pytest.mark.parametrize(("device", "expected"), [("auto", "onnxruntime"), ("cpu", "onnxruntime"), ("cuda", "pytorch")])
def test_default_backend_depends_on_the_device(device, expected):
    assert select_backend(find_model("indoor"), device, None) == expected


@pytest.mark.parametrize(
    ("backend", "device", "expected"),
    [
        ("onnxruntime", "cpu", "int8"),
        ("onnxruntime", "cuda", "fp16"),
        ("openvino", "auto", "fp32"),
        ("tensorrt", "cuda", "fp32"),
        ("pytorch", "cpu", "fp32"),
        (None, "cuda", "fp16"),
    ],
)
def test_int8_is_replaced_where_it_is_not_faster(backend, device, expected):
    assert resolve_precision(find_model("indoor"), device, backend, "int8") == expected


@pytest.mark.parametrize(
    ("backend", "device", "message"),
    [("openvino", "cuda", "runs on the CPU"), ("tensorrt", "cpu", "runs on a GPU"), ("tflite", "cpu", "tensorrt")],
)
def test_invalid_backend_is_rejected(backend, device, message):
    with pytest.raises(DepthfuseError, match=message):
        depthfuse.load(backend=backend, device=device)


@pytest.mark.parametrize(("backend", "provider"), [("onnxruntime", CUDA), ("tensorrt", TENSORRT)])
def test_missing_provider_names_the_package(monkeypatch, backend, provider):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    with pytest.raises(DepthfuseError, match=f"has no {provider}.*onnxruntime-gpu"):
        depthfuse.load(backend=backend, device="cuda")


@pytest.mark.parametrize(
    ("backend", "package", "message"),
    [("openvino", "openvino", "pip install openvino"), ("pytorch", "lightning", r"depthfuse\[train\]")],
)
def test_missing_runtime_names_the_package(monkeypatch, backend, package, message):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(DepthfuseError, match=message):
        depthfuse.load(backend=backend)


def test_cuda_session_has_the_device_and_no_fallback(create_session):
    depthfuse.load("indoor", backend="onnxruntime", device="cuda:1", precision="int8")
    content, _, providers = create_session.call_args.args
    assert content == b"indoor fp16"
    assert providers == [(CUDA, {"device_id": 1})]
    assert create_session.call_args.kwargs == {"enable_fallback": False}


def test_each_model_has_its_own_tensorrt_engine_directory(create_session):
    for name in ("indoor", "indoor-realtime", "indoor"):
        depthfuse.load(name, backend="tensorrt")
    directories = {
        Path(dict(call.args[2])[TENSORRT]["trt_engine_cache_path"]) for call in create_session.mock_calls if call.args
    }
    assert directories == set(Path("cache/tensorrt").iterdir())
    assert len(directories) == 2


@pytest.mark.parametrize(("backend", "started"), [("onnxruntime", [CPU]), ("tensorrt", [CUDA, CPU])])
def test_provider_that_the_session_omits_is_an_error(create_session, backend, started):
    create_session.return_value.get_providers.return_value = started
    with pytest.raises(DepthfuseError, match="cannot load the libraries"):
        depthfuse.load(backend=backend, device="cuda")


def test_provider_that_fails_to_start_is_an_error(create_session):
    create_session.side_effect = RuntimeError("CUDA failure 100")
    with pytest.raises(DepthfuseError, match=r"CUDA failure 100.*NVIDIA driver"):
        depthfuse.load(backend="onnxruntime", device="cuda")
