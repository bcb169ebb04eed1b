"""Selects PyTorch's device, thread count and precision, and tunes the memory allocator for training."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from depthfuse.errors import DepthfuseError
from depthfuse.options.choices import parse_gpu_index

# Parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# glibc's dynamic mmap threshold converges to this value, and its trim threshold to twice this value.
_MAX_MMAP_THRESHOLD_BYTES = 32 * 2**20


def select_device(name: str) -> torch.device:
    """Return the device for a value of `--device`. "auto" selects a GPU if there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    gpu_index = parse_gpu_index(name)
    if gpu_index is not None and gpu_index >= torch.cuda.device_count():
        raise DepthfuseError(
            f"--device {name} is unavailable: PyTorch detects {torch.cuda.device_count()} GPUs. Use --device cpu."
        )
    return torch.device(name)


@contextmanager
def use_thread_count(thread_count: int | None) -> Iterator[None]:
    """Set PyTorch's number of intra-op threads within the block. None keeps the current number."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count or previous_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def disable_malloc_trim() -> Iterator[None]:
    """Stop glibc from returning freed memory to the operating system within the block.

    Otherwise each training step faults its tensors' pages in again, which takes up to a third of its time.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MAX_MMAP_THRESHOLD_BYTES)
        libc.malloc_trim(0)


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16 instructions. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
