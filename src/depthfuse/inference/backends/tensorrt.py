"""The TensorRT backend, through ONNX Runtime's execution provider."""

import hashlib

from depthfuse.config.input_grid import Grid
from depthfuse.config.model_store import SavedModel
from depthfuse.inference.backends import InferenceBackend
from depthfuse.inference.backends.onnx_runtime import CUDA_PROVIDER, load_gpu_graph, require_gpu_provider
from depthfuse.inference.backends.saved_graph import read_portable_graph
from depthfuse.io.files import get_cache_directory

_PROVIDER = "TensorrtExecutionProvider"


def load_tensorrt_graph(saved: SavedModel, threads: int | None, gpu_index: int, grid: Grid | None) -> InferenceBackend:
    """Return a backend for the fp32 graph of `saved`. The CUDA provider executes the operators that TensorRT lacks."""
    require_gpu_provider(_PROVIDER)
    content = read_portable_graph(saved, "fp32", grid)
    # The provider identifies an engine by the names in its graph, which models with different weights share.
    engine_directory = get_cache_directory(f"tensorrt/{hashlib.sha256(content).hexdigest()[:32]}")
    options = {"device_id": gpu_index, "trt_engine_cache_enable": True, "trt_engine_cache_path": str(engine_directory)}
    return load_gpu_graph(content, threads, {_PROVIDER: options, CUDA_PROVIDER: {"device_id": gpu_index}})
