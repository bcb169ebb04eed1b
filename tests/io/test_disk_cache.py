"""The integrity of the disk cache's entries."""

import numpy as np
import pytest

from depthfuse.io import disk_cache
from depthfuse.io.disk_cache import DiskCache, get_or_compute

ARRAYS = {
    "features": np.arange(1, 7, dtype=np.float16).reshape(2, 3).T,
    "boxes": np.zeros((0, 6), np.float32),
    "has_boxes": np.array(True),
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DEPTHFUSE_CACHE", str(tmp_path))
    return DiskCache("test")


def test_an_intact_entry_is_read(cache):
    cache.write("key", ARRAYS)
    np.testing.assert_equal(cache.read("key"), ARRAYS)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content, index: content[:index],
        lambda content, index: content[:index] + bytes(len(content) - index),
        lambda content, index: content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :],
    ],
    ids=["truncated", "zeroed", "one bit"],
)
def test_corruption_at_any_offset_is_a_miss(cache, corrupt):
    cache.write("key", ARRAYS)
    (path,) = cache.directory.iterdir()
    content = path.read_bytes()
    for index in range(len(content)):
        path.write_bytes(corrupt(content, index))
        assert cache.read("key") is None, index


def test_a_corrupted_result_is_replaced(cache):
    values = np.arange(1.0, 101.0)
    get_or_compute(cache, "negative", np.negative, values)
    (path,) = cache.directory.iterdir()
    content = path.read_bytes()
    path.write_bytes(content.replace((-values).tobytes(), bytes(values.nbytes)))
    np.testing.assert_equal(get_or_compute(cache, "negative", np.negative, values), -values)
    assert path.read_bytes() == content


def test_another_cache_version_is_a_miss(cache, monkeypatch):
    cache.write("key", ARRAYS)
    monkeypatch.setattr(disk_cache, "_CACHE_VERSION", 1000)
    assert cache.read("key") is None
