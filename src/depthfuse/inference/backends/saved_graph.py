"""What the backends that execute a saved model's ONNX graph share."""

from collections.abc import Callable
from functools import lru_cache
from threading import Lock

from numpy.typing import NDArray

from depthfuse.config.input_grid import Grid
from depthfuse.config.model_store import SavedModel
from depthfuse.inference.backends import InferenceBackend
from depthfuse.onnx_graph.cache import get_graph_path
from depthfuse.options.choices import GraphPrecision

_MAX_LOADED_GRAPHS = 4


class SavedGraphBackend:
    """Executes the graph that `load_graph(grid)` returns. Only an architecture with `fixed_grid` has one per grid."""

    def __init__(self, saved: SavedModel, load_graph: Callable[[Grid | None], InferenceBackend]) -> None:
        self._has_graph_per_grid = saved.config.architecture.fixed_grid and saved.export_path is None
        self._lock = Lock()
        self._get_graph = lru_cache(_MAX_LOADED_GRAPHS)(load_graph)
        # Loaded now, so that an invalid model fails on loading and not on the first frame.
        self._get_graph(saved.fixed_grid if self._has_graph_per_grid else None)

    def __call__(self, inputs: dict[str, NDArray]) -> dict[str, NDArray]:
        with self._lock:
            run_graph = self._get_graph(inputs["grid"].shape if self._has_graph_per_grid else None)
        return run_graph(inputs)


def read_portable_graph(saved: SavedModel, precision: GraphPrecision, grid: Grid | None) -> bytes:
    """Return the serialized graph of `saved` for any runtime. An exported file has its own precision and grid."""
    # ONNX Runtime on a CPU needs none of these imports while its graph is cached.
    import onnx

    from depthfuse.onnx_graph.antialiasing import decompose_antialiased_resize
    from depthfuse.onnx_graph.standalone import read_exported_graph

    if saved.export_path:
        return read_exported_graph(saved.export_path)
    model = onnx.load(get_graph_path(saved, precision, grid))
    decompose_antialiased_resize(model.graph)
    return model.SerializeToString()
