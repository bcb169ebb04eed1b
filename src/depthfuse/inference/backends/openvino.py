"""The OpenVINO backend, for a CPU. `export --openvino` also verifies an exported graph with it."""

import os
import sys
from threading import Lock
from types import ModuleType

from numpy.typing import NDArray

from depthfuse.config.input_grid import Grid
from depthfuse.config.model_store import SavedModel
from depthfuse.errors import DepthfuseError
from depthfuse.inference.backends.saved_graph import read_portable_graph


def import_openvino() -> ModuleType:
    """Return the optional package `openvino`, with telemetry disabled. Raise DepthfuseError if it is missing."""
    # Importing openvino sends usage statistics unless the import of openvino_telemetry fails.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    # If the program has already imported that package, it reads this variable before it sends each event.
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    try:
        import openvino
    except ModuleNotFoundError:
        raise DepthfuseError("OpenVINO is not installed. Run `pip install openvino`.") from None
    return openvino


def load_openvino_graph(saved: SavedModel, threads: int | None, grid: Grid | None) -> OpenVinoBackend:
    """Return a backend for the fp32 graph of `saved`. OpenVINO emulates the int8 operators, which is slower."""
    import_openvino()  # fails before the graph is built
    return OpenVinoBackend(read_portable_graph(saved, "fp32", grid), threads)


class OpenVinoBackend:
    """Executes the serialized ONNX model `content` in fp32 on the CPU, one frame at a time."""

    def __init__(self, content: bytes, threads: int | None = None) -> None:
        core = import_openvino().Core()
        config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads or 0}  # 0 uses all cores
        self._model = core.compile_model(core.read_model(content), "CPU", config)
        self._lock = Lock()  # a compiled model has one implicit inference request

    def __call__(self, inputs: dict[str, NDArray]) -> dict[str, NDArray]:
        with self._lock:
            outputs = self._model({port.any_name: inputs[port.any_name] for port in self._model.inputs})
        return {name: outputs[port] for port in self._model.outputs for name in port.names}
