"""Replays a network's kernels as a CUDA graph. At batch size 1, launching them one by one takes most of the time."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from depthfuse.nn.network import Network, NetworkOutputs

_MAX_GRAPH_COUNT = 8  # each input size has its own graph, which keeps its activations allocated
_WARMUP_CALL_COUNT = 2  # cuDNN and cuBLAS allocate their workspaces before the capture


class CudaGraphRunner:
    """Replaces `Network.infer` of a network that `has_static_shapes`. Each call overwrites the previous outputs."""

    def __init__(self, network: Network, device: torch.device, uses_float16: bool) -> None:
        self._network = network
        self._device = device
        self._uses_float16 = uses_float16
        self._get_replay = lru_cache(_MAX_GRAPH_COUNT)(self._capture_graph)

    def __call__(self, rgb: Tensor, second_input: Tensor, proposals: Tensor | None = None) -> NetworkOutputs:
        with torch.cuda.device(self._device):
            return self._get_replay(rgb.shape, second_input.shape)(rgb, second_input)

    def _capture_graph(self, *input_shapes: torch.Size) -> Callable[..., NetworkOutputs]:
        """Return a function that copies its arguments into a new graph's inputs, and replays the graph."""
        graph_inputs = [torch.zeros(shape, device=self._device) for shape in input_shapes]
        for _ in range(_WARMUP_CALL_COUNT):
            self._run_network(*graph_inputs)
        graph = torch.cuda.CUDAGraph()
        # Other threads may use the GPU for other models during the capture.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            outputs = self._run_network(*graph_inputs)

        def replay_graph(*inputs: Tensor) -> NetworkOutputs:
            for graph_input, values in zip(graph_inputs, inputs, strict=True):
                graph_input.copy_(values)
            graph.replay()
            return outputs

        return replay_graph

    def _run_network(self, rgb: Tensor, second_input: Tensor) -> NetworkOutputs:
        # A graph must not read cached casts, which are freed at the end of the block.
        with torch.autocast("cuda", torch.float16, enabled=self._uses_float16, cache_enabled=False):
            outputs = self._network.infer(rgb, second_input)
        return tree_map_only(Tensor, Tensor.float, outputs)
