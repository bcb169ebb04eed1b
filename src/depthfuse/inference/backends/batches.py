"""Runs several frames in the way that is fastest for a backend."""

from collections.abc import Callable, Generator, Iterable, Iterator
from functools import cached_property
from typing import Protocol, runtime_checkable

from depthfuse.concurrency import map_ordered
from depthfuse.inference.backends import GraphValues, InferenceBackend, ThreadAllocation


@runtime_checkable
class BatchBackend(Protocol):
    """A backend that takes less time for several frames than for one call with each."""

    def run_batch(self, frames: Iterable[GraphValues], frame_count: int) -> Iterator[GraphValues]:
        """Yield the outputs for the inputs of each of `frame_count` frames, in order."""


def run_frames(backend: InferenceBackend, frames: Iterable[GraphValues], frame_count: int) -> Generator[GraphValues]:
    """Yield the outputs of any backend for each of `frames`. Only the calling thread advances `frames`."""
    yield from backend.run_batch(frames, frame_count) if isinstance(backend, BatchBackend) else map(backend, frames)


class ConcurrentBackend:
    """Runs a single frame on all `threads`, and the frames of a batch concurrently, as `allocation` divides them.

    On a CPU, that is faster than a tensor of several frames, which in int8 would also share its activation scales.
    """

    def __init__(
        self, open_backend: Callable[[int | None], InferenceBackend], threads: int | None, allocation: ThreadAllocation
    ) -> None:
        self._open_backend = open_backend
        self._allocation = allocation
        self._frame_backend = open_backend(threads)

    def __call__(self, inputs: GraphValues) -> GraphValues:
        return self._frame_backend(inputs)

    def run_batch(self, frames: Iterable[GraphValues], frame_count: int) -> Iterator[GraphValues]:
        worker_count = self._allocation.worker_count
        if not 1 < worker_count <= frame_count:
            return map(self._frame_backend, frames)
        return map_ordered(self._batch_backend, frames, worker_count, buffer_size=2 * worker_count)

    @cached_property
    def _batch_backend(self) -> InferenceBackend:
        return self._open_backend(self._allocation.backend_threads)
