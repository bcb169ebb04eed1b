"""Loads one rank's training batches."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from depthfuse.training import distributed
from depthfuse.training.stop_signals import ignore_stop_signals
from depthfuse.training.torch_datasets import TrainingDataset

_MAX_WORKERS = 8


@contextmanager
def open_batches(
    dataset: TrainingDataset, batch_size: int, first_step: int, device: torch.device
) -> Iterator[Iterator[dict[str, Any]]]:
    """Yield this rank's batches from `first_step` on. `batch_size` counts the samples of all ranks."""
    world_size = distributed.get_world_size()
    worker_count = _select_worker_count(dataset, device)
    loader = DataLoader(
        dataset,
        batch_size // world_size,
        sampler=range(first_step * batch_size + distributed.get_rank(), len(dataset), world_size),
        collate_fn=dataset.collate,
        num_workers=worker_count,
        # Python's default start method would rerun a user's script that has no `__main__` guard.
        multiprocessing_context="fork" if worker_count and sys.platform == "linux" else None,
        worker_init_fn=ignore_stop_signals,
        pin_memory=device.type == "cuda",
    )
    batches: Any = iter(loader)
    try:
        yield batches
    finally:
        # A traceback would keep the iterator alive, and the interpreter would then wait forever for its workers.
        if worker_count:
            batches._shutdown_workers()


def _select_worker_count(dataset: TrainingDataset, device: torch.device) -> int:
    """Return the number of worker processes. On a CPU, they would compete with the network for cores."""
    if device.type != "cuda" or not dataset.supports_workers:
        return 0
    return min(_MAX_WORKERS, torch.get_num_threads() - 1)
