"""A disk cache with a size limit, for arrays that are expensive to compute."""

import hashlib
import os
import shutil
import time
from collections import OrderedDict
from collections.abc import Buffer, Callable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save
from zlib_ng import zlib_ng

from depthfuse.errors import DepthfuseError
from depthfuse.io.files import PARTIAL_PREFIX, get_cache_directory, write_atomically
from depthfuse.progress import log

_DEFAULT_BUDGET_GB = 10
_CACHE_VERSION = 2  # part of each entry's file name; increment it when the same inputs give different entries
_CHECKSUM_NAME = "__crc32__"  # of the array in each entry that holds the checksum of the other arrays
_RESERVED_DISK_BYTES = 2 * 2**30
_MAX_PARTIAL_AGE_S = 3600


def compute_digest(arrays: Mapping[str, ArrayLike], key_prefix: str = "") -> str:
    """Return 32 hex digits of the SHA-256 of `key_prefix` and of each array's name, shape and bytes."""
    sha256 = hashlib.sha256(key_prefix.encode())
    for name, value in arrays.items():
        sha256.update(f"{name}{np.shape(value)}".encode())
        sha256.update(np.asarray(value).tobytes())
    return sha256.hexdigest()[:32]


def compute_checksum(content: Buffer, previous_checksum: int = 0) -> int:
    """Return the value of `zlib.crc32`, which zlib-ng computes five times faster."""
    return zlib_ng.crc32(content, previous_checksum)


def _compute_entry_checksum(arrays: Mapping[str, NDArray]) -> int:
    """Return the checksum of the names, dtypes, shapes and bytes of the C-contiguous `arrays`."""
    checksum = 0
    for name, array in sorted(arrays.items()):
        checksum = compute_checksum(f"{name}{array.dtype.str}{array.shape}".encode(), checksum)
        checksum = compute_checksum(array.reshape(-1).view(np.uint8), checksum)
    return checksum


def list_cache_files(directory: Path, pattern: str) -> list[tuple[Path, int]]:
    """Return (path, size in bytes) of the files that match `pattern`, least recently used first.

    Partial files that killed processes have left behind are removed.
    """
    _remove_abandoned_partial_files(directory)
    entries = []
    for path in directory.glob(pattern):
        with suppress(FileNotFoundError):  # another process has removed it
            stat = path.stat()
            entries.append((stat.st_mtime, path, stat.st_size))
    return [(path, size) for _, path, size in sorted(entries)]


def _remove_abandoned_partial_files(directory: Path) -> None:
    """Remove the temporary directories of `write_atomically` that are older than `_MAX_PARTIAL_AGE_S`."""
    for path in list(directory.glob(f"{PARTIAL_PREFIX}*")):
        with suppress(FileNotFoundError):  # another process has finished writing it
            if time.time() - path.stat().st_mtime > _MAX_PARTIAL_AGE_S:
                shutil.rmtree(path, ignore_errors=True)


def _get_default_budget_gb() -> float:
    """Return the value of the environment variable DEPTHFUSE_CACHE_GB, or else `_DEFAULT_BUDGET_GB`."""
    value = os.environ.get("DEPTHFUSE_CACHE_GB") or _DEFAULT_BUDGET_GB
    try:
        return float(value)
    except ValueError:
        raise DepthfuseError(f"DEPTHFUSE_CACHE_GB={value} is not a number. Give gigabytes, such as 50.") from None


class DiskCache:
    """A directory of safetensors files, of which the least recently used are evicted when the budget is exceeded.

    A key is a digest of all of an entry's inputs, so entries are never invalidated. Each entry holds a checksum.
    """

    def __init__(self, name: str, budget_gb: float | None = None) -> None:
        budget_gb = budget_gb or _get_default_budget_gb()
        self.directory = get_cache_directory(name)
        files = list_cache_files(self.directory, "*.safetensors")
        self._entry_sizes = OrderedDict(files)
        self._total_bytes = sum(self._entry_sizes.values())
        available_bytes = shutil.disk_usage(self.directory).free - _RESERVED_DISK_BYTES
        self.budget_bytes = min(budget_gb * 2**30, self._total_bytes + available_bytes)
        self._written_paths: set[Path] = set()
        self._has_reported_eviction = False
        self._has_reported_corruption = False

    def touch_entry(self, key: str) -> bool:
        """Return whether the entry exists, and if so mark it as the most recently used."""
        path = self._get_path(key)
        self._total_bytes -= self._entry_sizes.pop(path, 0)
        # The disk is queried because another process may have added or removed the entry.
        with suppress(OSError):
            self._entry_sizes[path] = path.stat().st_size
            self._total_bytes += self._entry_sizes[path]
            os.utime(path)
        return path in self._entry_sizes

    def read(self, key: str) -> dict[str, NDArray] | None:
        """Return the entry's arrays, or None if it is missing or corrupt."""
        try:
            arrays = load(self._get_path(key).read_bytes())
        except FileNotFoundError:
            return None
        except SafetensorError:
            arrays = {}
        stored_checksum = arrays.pop(_CHECKSUM_NAME, None)
        if stored_checksum is not None and stored_checksum.tolist() == _compute_entry_checksum(arrays):
            return arrays
        if not self._has_reported_corruption:
            log.warning("%s has corrupted entries, which are computed again.", self.directory)
            self._has_reported_corruption = True
        return None

    def write(self, key: str, arrays: Mapping[str, ArrayLike]) -> None:
        """Store an entry, after evicting as many others as the budget requires."""
        entry = {name: np.asarray(value, order="C") for name, value in arrays.items()}
        entry[_CHECKSUM_NAME] = np.array(_compute_entry_checksum(entry), np.uint32)
        content = save(entry)
        path = self._get_path(key)
        self._total_bytes += len(content) - self._entry_sizes.pop(path, 0)
        while self._entry_sizes and self._total_bytes > self.budget_bytes:
            self._evict_oldest_entry()
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
        self._entry_sizes[path] = len(content)
        if not self._has_reported_eviction:
            self._written_paths.add(path)

    def _evict_oldest_entry(self) -> None:
        """Remove the least recently used entry, and warn once if this instance wrote it."""
        path, size = self._entry_sizes.popitem(last=False)
        path.unlink(missing_ok=True)
        self._total_bytes -= size
        if path in self._written_paths:
            log.warning(
                "%s is full, so some results will be computed again. DEPTHFUSE_CACHE_GB sets its size.", self.directory
            )
            self._has_reported_eviction = True
            self._written_paths.clear()

    def _get_path(self, key: str) -> Path:
        return self.directory / f"{key}-v{_CACHE_VERSION}.safetensors"


def get_or_compute(
    cache: DiskCache | None, key_prefix: str, compute: Callable[..., NDArray], *inputs: NDArray
) -> NDArray:
    """Return `compute(*inputs)`, from `cache` if possible. `key_prefix` identifies all else that affects the result."""
    if cache is None:
        return compute(*inputs)
    key = compute_digest({str(index): values for index, values in enumerate(inputs)}, key_prefix)
    cache.touch_entry(key)
    entry = cache.read(key)
    if entry is None:
        entry = {"result": compute(*inputs)}
        cache.write(key, entry)
    return entry["result"]
