"""The ONNX Runtime backend: the default on a CPU, and the CUDA execution provider on a GPU."""

import os
import platform
import sys
import zlib
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import cv2
import onnxruntime
from numpy.typing import NDArray
from onnxruntime.capi.onnxruntime_pybind11_state import EPFail, Fail, InvalidArgument, InvalidGraph, InvalidProtobuf

from depthfuse.concurrency import get_cpu_count
from depthfuse.config.input_grid import Grid
from depthfuse.config.model_store import SavedModel
from depthfuse.errors import DepthfuseError
from depthfuse.inference.backends import InferenceBackend
from depthfuse.inference.backends.saved_graph import read_portable_graph
from depthfuse.onnx_graph.cache import get_compiled_graph_path
from depthfuse.options.choices import GraphPrecision

type Providers = Mapping[str, Mapping[str, object]]  # the options of each execution provider, by descending priority

CUDA_PROVIDER = "CUDAExecutionProvider"

_CPU_PROVIDERS: Providers = {"CPUExecutionProvider": {}}
_LOG_LEVEL_ERROR = 3
_RUNTIME_ERRORS = (EPFail, Fail, InvalidArgument, InvalidGraph, InvalidProtobuf)  # they have no common base class
_CPU_FEATURE_COUNT = 512  # OpenCV's CV_HARDWARE_MAX_FEATURE


def load_cpu_graph(
    saved: SavedModel, precision: GraphPrecision, threads: int | None, grid: Grid | None
) -> InferenceBackend:
    """Return a CPU backend for the exported file or the cached graph of `saved`."""
    if saved.export_path:
        return load_onnx_runtime_graph(read_portable_graph(saved, precision, grid), threads)
    options = _create_session_options(threads)
    # The cached graph is optimized already, which saves two thirds of the time to open a session.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Mapping the file saves another third, because the weights are neither parsed nor copied.
    options.add_session_config_entry("session.load_model_format", "ORT")
    options.add_session_config_entry("session.use_memory_mapped_ort_model", "1")
    options.add_session_config_entry("session.use_ort_model_bytes_for_initializers", "1")
    path = get_compiled_graph_path(saved, precision, grid, _describe_cpu(), partial(_optimize_graph, saved))
    return partial(_run_session, _open_session(path, options))


def load_cuda_graph(
    saved: SavedModel, precision: GraphPrecision, threads: int | None, gpu_index: int, grid: Grid | None
) -> InferenceBackend:
    """Return a backend that executes the graph of `saved` with the CUDA provider."""
    require_gpu_provider(CUDA_PROVIDER)
    content = read_portable_graph(saved, precision, grid)
    return load_gpu_graph(content, threads, {CUDA_PROVIDER: {"device_id": gpu_index}})


def require_gpu_provider(name: str) -> None:
    """Raise DepthfuseError unless the installed build of ONNX Runtime has the execution provider `name`."""
    if name not in onnxruntime.get_available_providers():
        raise DepthfuseError(
            f"The installed ONNX Runtime has no {name}. Replace it with `pip uninstall onnxruntime` and "
            '`pip install --force-reinstall "onnxruntime-gpu[cuda,cudnn]"`, or omit --backend.'
        )


def load_gpu_graph(content: bytes, threads: int | None, providers: Providers) -> InferenceBackend:
    """Return a backend for the serialized model `content`. Raise DepthfuseError unless all `providers` start."""
    with redirect_stdout(sys.stderr):  # its messages would corrupt the output of --json
        onnxruntime.preload_dlls()
    fix = (
        "Check --device and the NVIDIA driver, and install the versions of CUDA, cuDNN and, for --backend tensorrt, "
        f"TensorRT that ONNX Runtime {onnxruntime.__version__} requires."
    )
    try:
        session = _open_session(content, _create_session_options(threads), providers)
    except (RuntimeError, *_RUNTIME_ERRORS) as error:
        raise DepthfuseError(f"ONNX Runtime cannot start {next(iter(providers))} ({error}). {fix}") from None
    for name in providers:
        if name not in session.get_providers():  # even without the fallback, it omits one whose libraries are missing
            raise DepthfuseError(f"ONNX Runtime cannot load the libraries of {name}. {fix}")
    return partial(_run_session, session)


def load_onnx_runtime_graph(content: bytes, threads: int | None = None) -> InferenceBackend:
    """Return a CPU backend for the serialized ONNX model `content`, by default with a thread for each core."""
    return partial(_run_session, _open_session(content, _create_session_options(threads)))


def _run_session(session: onnxruntime.InferenceSession, inputs: dict[str, NDArray]) -> dict[str, NDArray]:
    """Return all outputs of `session` by name. Entries of `inputs` that the graph does not take are ignored."""
    output_names = [output.name for output in session.get_outputs()]
    feeds = {graph_input.name: inputs[graph_input.name] for graph_input in session.get_inputs()}
    optional_names = [entry.name for entry in session.get_overridable_initializers()]
    feeds |= {name: inputs[name] for name in optional_names if name in inputs}
    return dict(zip(output_names, session.run(output_names, feeds), strict=True))


def _create_session_options(threads: int | None) -> onnxruntime.SessionOptions:
    """Return session options with `threads` intra-op threads, or for None with one for each usable core."""
    options = onnxruntime.SessionOptions()
    # The default, 0, starts one thread on each physical core of the machine, regardless of the CPU affinity.
    has_all_cpus = get_cpu_count() == os.cpu_count()
    options.intra_op_num_threads = threads or (0 if has_all_cpus else get_cpu_count())
    options.log_severity_level = _LOG_LEVEL_ERROR
    # Idle threads would otherwise keep spinning, and compete with the decoding and encoding of images.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # On a CPU, the fused operator takes five times as long as the addition and the layer normalization.
    options.add_session_config_entry("optimization.disable_specified_optimizers", "SkipLayerNormFusion")
    return options


def _describe_cpu() -> str:
    """Return a checksum of the CPU's instruction sets, on which the weight layout of an optimized graph depends."""
    features = bytes(map(cv2.checkHardwareSupport, range(_CPU_FEATURE_COUNT)))
    return f"{zlib.crc32(platform.machine().encode() + features):08x}"


def _optimize_graph(saved: SavedModel, source_path: Path, output_path: Path) -> None:
    """Write the graph of `saved` at `source_path` as ONNX Runtime optimizes it for this CPU, in its own format."""
    options = _create_session_options(threads=1)
    options.optimized_model_filepath = str(output_path)
    options.add_session_config_entry("session.save_model_format", "ORT")
    options.add_session_config_entry("session.disable_prepacking", "1")  # this session never runs
    try:
        _open_session(source_path, options)
    except _RUNTIME_ERRORS as error:
        raise DepthfuseError(
            f"ONNX Runtime cannot write the graph of {saved.directory} to the cache ({error}). Check the free disk "
            f"space, or delete the model's {saved.template_path.name} and run `depthfuse trace`."
        ) from None


def _open_session(
    graph: Path | bytes, options: onnxruntime.SessionOptions, providers: Providers = _CPU_PROVIDERS
) -> onnxruntime.InferenceSession:
    """Return a session for the ONNX file or serialized model `graph`, without telemetry and without CPU fallback."""
    # ORT_DISABLE_TELEMETRY has no effect if the program imported ONNX Runtime before depthfuse.
    onnxruntime.disable_telemetry_events()
    return onnxruntime.InferenceSession(graph, options, list(providers.items()), enable_fallback=False)
