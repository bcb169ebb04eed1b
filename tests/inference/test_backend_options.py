"""The thread counts and the telemetry of the runtimes."""

import sys
from unittest.mock import Mock

import onnxruntime
import pytest

from depthfuse.inference.backends.onnx_runtime import load_onnx_runtime_graph
from depthfuse.inference.backends.openvino import import_openvino


@pytest.fixture
def runtime(monkeypatch):
    """Return a mock that records the calls of ONNX Runtime's session constructor and telemetry switch."""
    mock = Mock()
    for name in ("InferenceSession", "disable_telemetry_events"):
        monkeypatch.setattr(onnxruntime, name, getattr(mock, name))
    return mock


@pytest.mark.parametrize(("usable_count", "expected"), [(1, 1), (3, 3), (64, 0)])
def test_onnx_runtime_threads_follow_the_cpu_affinity(runtime, monkeypatch, usable_count, expected):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.process_cpu_count", lambda: usable_count)
    load_onnx_runtime_graph(b"")
    _, options, _ = runtime.InferenceSession.call_args.args
    assert options.intra_op_num_threads == expected


def test_onnx_runtime_telemetry_is_disabled_before_a_session_starts(runtime):
    load_onnx_runtime_graph(b"")
    assert [name for name, _, _ in runtime.method_calls] == ["disable_telemetry_events", "InferenceSession"]


def test_openvino_telemetry_is_disabled_after_an_earlier_import(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # restored after the test
    del sys.modules["openvino_telemetry"]
    telemetry = pytest.importorskip("openvino_telemetry")
    monkeypatch.setenv("OPENVINO_TELEMETRY_OPTOUT", "0")
    monkeypatch.setitem(sys.modules, "openvino", Mock())  # importing the real package would send an event
    import_openvino()
    assert telemetry.Telemetry.opted_out_by_env()
