"""Selects the runtime that executes a model's graph. Each backend is a module that is imported on demand."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol, get_args

import numpy as np
from numpy.typing import NDArray

from depthfuse.concurrency import get_cpu_count
from depthfuse.config.architecture import MIN_MASK_SCORE, Architecture
from depthfuse.config.input_grid import Grid
from depthfuse.config.model_store import SavedModel
from depthfuse.errors import DepthfuseError, require_choice
from depthfuse.extras import require_train_extra
from depthfuse.io.disk_cache import DiskCache
from depthfuse.options.choices import BackendName, GraphPrecision, Precision, parse_gpu_index

type GraphValues = dict[str, NDArray]  # the inputs or the outputs of a graph, by name

# The value of the graph input `depth_m` when there is no depth: a map in which every pixel is invalid.
EMPTY_DEPTH = np.zeros((2, 2), np.float32)

_MAX_WORKER_COUNT = 4


class InferenceBackend(Protocol):
    """Executes a model's graph on one frame. Several threads may call it concurrently."""

    def __call__(self, inputs: dict[str, NDArray], /) -> dict[str, NDArray]:
        """Return the graph's outputs by name. `InferenceModule.forward` documents the inputs and the outputs."""


def build_graph_inputs(
    architecture: Architecture,
    rgb: NDArray,
    second_input: NDArray,
    grid: Grid,
    nms_iou: float | None = None,
    min_mask_score: float = MIN_MASK_SCORE,
) -> dict[str, NDArray]:
    """Return the arguments of `InferenceModule.forward` by graph input name. `nms_iou` defaults to the model's."""
    return {
        "colour": rgb,
        architecture.second_input_name: second_input,
        "grid": np.zeros(grid, np.float32),
        "nms_iou": np.array([architecture.nms_iou if nms_iou is None else nms_iou], np.float32),
        "min_mask_score": np.nextafter(np.array([min_mask_score], np.float32), 0),  # the graph's limit is exclusive
    }


class ThreadAllocation(NamedTuple):
    """The division of CPU threads between concurrent frames and the backend."""

    worker_count: int  # the number of frames that are processed concurrently
    backend_threads: int | None  # None for the backend's default


def get_default_backend(saved: SavedModel, device: str) -> BackendName:
    """Return ONNX Runtime, the fastest backend on a CPU, unless `device` is a GPU or the network has no graph."""
    has_graph = saved.config.architecture.export_blocker is None
    return "onnxruntime" if has_graph and parse_gpu_index(device) is None else "pytorch"


def select_backend(saved: SavedModel, device: str, requested: BackendName | None) -> BackendName:
    """Return `requested`, or else the default. Raise DepthfuseError if it does not support `saved` or `device`."""
    if requested is None:
        return get_default_backend(saved, device)
    require_choice("--backend", requested, get_args(BackendName))
    if requested != "pytorch" and saved.config.architecture.export_blocker is not None:
        raise DepthfuseError(f"--backend {requested} requires an ONNX graph, which {saved.name} lacks. Omit it.")
    if requested == "openvino" and parse_gpu_index(device) is not None:
        raise DepthfuseError(f"--backend openvino runs on the CPU. Omit it or --device {device}.")
    if requested == "tensorrt" and device == "cpu":
        raise DepthfuseError("--backend tensorrt runs on a GPU. Omit it or --device cpu.")
    return requested


def resolve_precision(
    saved: SavedModel, device: str, backend: BackendName | None = None, requested: Precision | None = None
) -> GraphPrecision:
    """Return the precision in which `saved` runs. `requested` defaults to the model's.

    Only ONNX Runtime on a CPU gains from int8. Elsewhere, a more accurate precision replaces it.
    """
    precision = requested or saved.config.precision
    if saved.export_path:
        if precision != saved.config.precision:
            raise DepthfuseError(
                f"{saved.export_path} is an exported graph, whose precision is fixed. Omit `precision`."
            )
        return precision
    if precision == "fp32" or backend in ("openvino", "tensorrt"):
        return "fp32"
    if parse_gpu_index(device) is not None:
        return "fp16"
    return "fp32" if backend == "pytorch" else "int8"


def allocate_threads(
    saved: SavedModel, device: str, threads: int | None, frame_count: int | None, backend: BackendName | None = None
) -> ThreadAllocation:
    """Divide `threads` between frame workers and the backend. `frame_count` is None if it is unknown.

    One frame per thread utilizes the CPUs better than one frame on all threads.
    """
    thread_count = threads or get_cpu_count()
    worker_count = min(thread_count, _MAX_WORKER_COUNT, frame_count or _MAX_WORKER_COUNT)
    if select_backend(saved, device, backend) == "onnxruntime" and worker_count > 1:
        # ONNX Runtime counts the calling thread as one of its own.
        return ThreadAllocation(worker_count, thread_count - worker_count + 1)
    return ThreadAllocation(worker_count, threads)


def open_backend(
    saved: SavedModel,
    device: str,
    threads: int | None,
    precision: GraphPrecision,
    backend: BackendName | None = None,
    *,
    use_cache: bool = False,
) -> InferenceBackend:
    """Return the backend of `select_backend`, for a result of `resolve_precision`. No other backend replaces it.

    `use_cache` stores the features of a network that cannot be exported on disk, where models with the same backbone
    share them.
    """
    from depthfuse.inference.backends.batches import ConcurrentBackend
    from depthfuse.inference.backends.saved_graph import SavedGraphBackend

    gpu_index = parse_gpu_index(device)
    load_graph: Callable[[Grid | None], InferenceBackend]
    match select_backend(saved, device, backend):
        case "onnxruntime" if gpu_index is None:
            from depthfuse.inference.backends.onnx_runtime import load_cpu_graph

            def open_cpu_backend(thread_count: int | None) -> InferenceBackend:
                return SavedGraphBackend(saved, partial(load_cpu_graph, saved, precision, thread_count))

            return ConcurrentBackend(open_cpu_backend, threads, allocate_threads(saved, device, threads, None))
        case "onnxruntime":
            from depthfuse.inference.backends.onnx_runtime import load_cuda_graph

            load_graph = partial(load_cuda_graph, saved, precision, threads, gpu_index or 0)
        case "openvino":
            from depthfuse.inference.backends.openvino import load_openvino_graph

            load_graph = partial(load_openvino_graph, saved, threads)
        case "tensorrt":
            from depthfuse.inference.backends.tensorrt import load_tensorrt_graph

            load_graph = partial(load_tensorrt_graph, saved, threads, gpu_index or 0)
        case "pytorch":
            return _open_pytorch_backend(saved, device, threads, precision, use_cache=use_cache)
    return SavedGraphBackend(saved, load_graph)


def _open_pytorch_backend(
    saved: SavedModel, device: str, threads: int | None, precision: GraphPrecision, *, use_cache: bool
) -> InferenceBackend:
    is_gpu = parse_gpu_index(device) is not None
    is_exportable = saved.config.architecture.export_blocker is None
    option = f"--device {device}" if is_gpu else "--backend pytorch"
    require_train_extra(option if is_exportable else f"The model {saved.name}, which has no ONNX graph,")
    from depthfuse.inference.backends.pytorch import PytorchBackend

    feature_cache = DiskCache("streams") if use_cache and not is_exportable else None
    # For PyTorch, "auto" would select a GPU.
    return PytorchBackend.from_saved(saved, device if is_gpu else "cpu", threads, feature_cache, precision == "fp16")
