"""The PyTorch backend: for a GPU, for a network that cannot be exported, and for weights that are being trained."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import batched, groupby
from threading import Lock
from typing import Self

import numpy as np
import torch
from torch import Tensor

from depthfuse.config.model_store import SavedModel
from depthfuse.inference.backends import GraphValues
from depthfuse.io.disk_cache import DiskCache
from depthfuse.nn.cuda_graph import CudaGraphRunner
from depthfuse.nn.devices import select_device, use_thread_count
from depthfuse.nn.inference_module import InferenceModule

_MAX_BATCH_SIZE = 8
_MAX_BATCH_CELL_COUNT = 3200  # bounds the memory of a batch of large inputs


class PytorchBackend:
    """Executes an `InferenceModule` on one frame, or on a batch."""

    def __init__(self, module: InferenceModule, device: str, threads: int | None = None) -> None:
        self._device = select_device(device)
        self._threads = threads
        self._module = module.to(self._device)
        # The forward hooks that collect a CNN's feature maps are not thread-safe.
        self._lock = Lock()

    @classmethod
    def from_saved(
        cls,
        saved: SavedModel,
        device: str = "cpu",
        threads: int | None = None,
        feature_cache: DiskCache | None = None,
        uses_float16: bool = False,
    ) -> Self:
        """Return a backend with the weights of `saved`. `uses_float16` applies to the CUDA graph of a GPU."""
        module = InferenceModule.from_saved(saved, feature_cache)
        backend = cls(module, device, threads)
        if backend._device.type == "cuda" and module.network.has_static_shapes:
            module.run_network = CudaGraphRunner(module.network, backend._device, uses_float16)
        return backend

    def __call__(self, inputs: GraphValues) -> GraphValues:
        with self._acquire_module():
            return _convert_to_arrays(self._module(*self._convert_to_arguments(inputs)))

    def run_batch(self, frames: Iterable[GraphValues], frame_count: int) -> Iterator[GraphValues]:
        """Yield the outputs for each of `frames`. Consecutive ones with the same grid share a call of the network."""
        if not self._module.network.has_static_shapes:
            yield from map(self, frames)
            return
        for (rows, columns), group in groupby(frames, lambda inputs: inputs["grid"].shape):
            batch_size = min(math.ceil(_MAX_BATCH_CELL_COUNT / (rows * columns)), _MAX_BATCH_SIZE)
            for batch in batched(group, batch_size, strict=False):
                with self._acquire_module():
                    outputs = self._module.forward_batch(list(map(self._convert_to_arguments, batch)))
                    arrays = list(map(_convert_to_arrays, outputs))
                yield from arrays

    @contextmanager
    def _acquire_module(self) -> Iterator[None]:
        """Lock the module. Outputs must be copied within the block, because a CUDA graph's replay overwrites them."""
        # By default, cuDNN rounds the inputs of fp32 convolutions to 10 bits.
        cudnn_flags = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        with self._lock, use_thread_count(self._threads), cudnn_flags, torch.no_grad():
            yield

    def _convert_to_arguments(self, inputs: GraphValues) -> list[Tensor]:
        arrays = [inputs[name] for name in self._module.input_names]
        if "proposals" in inputs:
            arrays.append(inputs["proposals"])
        return [torch.tensor(array, device=self._device) for array in arrays]


def _convert_to_arrays(outputs: dict[str, Tensor]) -> GraphValues:
    return {name: np.asarray(output.cpu()) for name, output in outputs.items()}
