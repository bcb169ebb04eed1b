"""Coordination of the processes that `torchrun` or `srun` launched. A single process does not import PyTorch here.

All ranks must call the same collective functions in the same order. Therefore rank 0 makes every decision that
depends on a clock or on a disk, and broadcasts it.

These functions are needed before there is a Fabric, which requires a device, and whose SLURM detection rejects
`srun -n N` without `--ntasks-per-node`.
"""

import os
import socket
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from depthfuse.concurrency import get_cpu_count
from depthfuse.errors import DepthfuseError
from depthfuse.progress import log, suppress_logging

if TYPE_CHECKING:
    from torch import Tensor

_PROCESS_GROUP_TIMEOUT = timedelta(hours=24)  # rank 0 may run a stage's `after_fit` alone for hours
_RENDEZVOUS_TIMEOUT = timedelta(minutes=5)  # for all processes to start and to connect
_SLURM_PORTS = range(15000, 25000)


class _RankInfo(NamedTuple):
    """This process's position in the launch."""

    rank: int
    world_size: int
    local_rank: int


def _get_rank_info() -> _RankInfo:
    """Read the variables of `torchrun`, or else those of `srun`."""
    variable_sets = [("RANK", "WORLD_SIZE", "LOCAL_RANK")]
    # Only srun sets SLURM_STEP_NUM_TASKS. A batch script or an interactive shell with several tasks is one process.
    if "SLURM_PTY_PORT" not in os.environ:
        variable_sets.append(("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"))
    for names in variable_sets:
        if all(name in os.environ for name in names):
            return _RankInfo(*(int(os.environ[name]) for name in names))
    return _RankInfo(rank=0, world_size=1, local_rank=0)


def get_rank() -> int:
    """Return this process's global rank."""
    return _get_rank_info().rank


def get_world_size() -> int:
    """Return the number of processes in the launch."""
    return _get_rank_info().world_size


def is_rank_zero() -> bool:
    """Return whether this process writes files and logs."""
    return get_rank() == 0


def select_thread_count(requested: int | None) -> int | None:
    """Return `requested`, or in a launch this process's part of the CPUs. `torchrun` alone would allow one thread.

    All ranks must call this.
    """
    if get_world_size() == 1:
        return requested
    process_count = _count_processes_on_same_cpus()  # a collective, so it must not depend on `requested`
    return requested or max(1, get_cpu_count() // process_count)


def _count_processes_on_same_cpus() -> int:
    """Return the number of ranks on this machine, including this one, whose CPU affinity overlaps this rank's."""
    host_name = socket.gethostname()
    cpu_ids = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(get_cpu_count()))
    return sum(
        other_host_name == host_name and not cpu_ids.isdisjoint(other_cpu_ids)
        for other_host_name, other_cpu_ids in all_gather_objects((host_name, cpu_ids))
    )


def select_local_device(requested: str) -> str:
    """Return `requested`, or in a launch with GPUs the GPU of this process's local rank."""
    if get_world_size() == 1 or requested == "cpu":
        return requested
    import torch

    if requested not in ("auto", "cuda"):
        raise DepthfuseError(
            f"--device {requested} is invalid with several processes, which each select their own GPU. "
            "Omit --device, and set CUDA_VISIBLE_DEVICES."
        )
    if not torch.cuda.is_available():
        return requested
    return f"cuda:{_get_rank_info().local_rank % torch.cuda.device_count()}"


@contextmanager
def init_process_group() -> Iterator[None]:
    """Join the launch's process group within the block, and suppress logging on all ranks but 0."""
    if get_world_size() == 1:
        yield
        return
    import torch

    owns_group = not torch.distributed.is_initialized()
    if owns_group:
        _join_process_group()
    try:
        with nullcontext() if is_rank_zero() else suppress_logging():
            yield
    finally:
        if owns_group and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def _join_process_group() -> None:
    """Connect to the other processes. Raise DepthfuseError if that fails or exceeds _RENDEZVOUS_TIMEOUT."""
    import torch

    if "RANK" not in os.environ:
        _set_slurm_rendezvous_address()
    if is_rank_zero():
        log.info("Waiting for all %d processes of this launch.", get_world_size())
    try:
        torch.distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo",
            timeout=_RENDEZVOUS_TIMEOUT,
            world_size=get_world_size(),
            rank=get_rank(),
        )
    except (RuntimeError, ValueError) as error:  # ValueError is for a missing MASTER_ADDR or MASTER_PORT
        reason = str(error).partition("\n")[0]
        raise DepthfuseError(
            f"Rank {get_rank()} could not connect to all {get_world_size()} processes at "
            f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}, with a timeout of "
            f"{_RENDEZVOUS_TIMEOUT.total_seconds():g} s ({reason}). Check that each process started, or set "
            "MASTER_ADDR and MASTER_PORT to an address of rank 0 that all machines can reach, and to a free port."
        ) from None
    torch.distributed.set_timeout(_PROCESS_GROUP_TIMEOUT)
    # NCCL connects through the store at its first collective, which rank 0 may reach late.
    assert torch.distributed.group.WORLD is not None
    torch.distributed.group.WORLD.get_group_store().set_timeout(_PROCESS_GROUP_TIMEOUT)


def _set_slurm_rendezvous_address() -> None:
    """Set MASTER_ADDR to the first node of this job step, and MASTER_PORT from the step's id, unless they are set."""
    from lightning.fabric.plugins.environments import SLURMEnvironment

    node_list = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "127.0.0.1")
    os.environ.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(node_list))
    step_name = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
    port = _SLURM_PORTS[zlib.crc32(step_name.encode()) % len(_SLURM_PORTS)]
    os.environ.setdefault("MASTER_PORT", str(port))


def all_gather_objects[T](value: T) -> list[T]:
    """Return the `value` of each process, ordered by rank."""
    if get_world_size() == 1:
        return [value]
    import torch

    values: list[Any] = [None] * get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def broadcast_object[T](value: T) -> T:
    """Return the `value` of rank 0."""
    return all_gather_objects(value)[0]


def wait_for_all_ranks() -> None:
    """Block until every process has called this function."""
    all_gather_objects(None)


def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    """Overwrite `tensors` in place with the values of rank 0."""
    if get_world_size() == 1:
        return
    import torch

    for tensor in tensors:
        torch.distributed.broadcast(tensor, 0)


def run_on_rank_zero[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0 and broadcast its return value. DepthfuseError and OSError are raised on all ranks."""
    result: Any = None
    local_error = None
    if is_rank_zero():
        try:
            result = function()
        except (DepthfuseError, OSError) as error:
            local_error = error
    result, broadcast_error = broadcast_object((result, local_error))
    if broadcast_error is not None:
        raise local_error or broadcast_error  # the local exception has the traceback
    return result


def shard_items[T](items: Sequence[T]) -> Sequence[T]:
    """Return this rank's contiguous shard of `items`. The shards, concatenated by rank, equal `items`."""
    rank, world_size, _ = _get_rank_info()
    return items[len(items) * rank // world_size : len(items) * (rank + 1) // world_size]
