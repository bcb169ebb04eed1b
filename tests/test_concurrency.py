"""The ordered map over a thread pool."""

import time

import pytest

from depthfuse.concurrency import map_ordered

ITEM_COUNT = 50
BUFFER_SIZE = 6

for_each_worker_count = pytest.mark.parametrize("worker_count", [1, 3])


def delay_item(item):
    """Return `item` after a time that varies, so that concurrent calls finish out of order."""
    time.sleep(item % 3 / 1000)
    return item


@for_each_worker_count
def test_results_have_the_order_of_the_items(worker_count):
    assert list(map_ordered(delay_item, range(ITEM_COUNT), worker_count, BUFFER_SIZE)) == list(range(ITEM_COUNT))


@for_each_worker_count
def test_items_in_progress_do_not_exceed_the_buffer_size(worker_count):
    consumed_items = []

    def generate_items():
        for item in range(ITEM_COUNT):
            consumed_items.append(item)
            yield item

    for index in map_ordered(delay_item, generate_items(), worker_count, BUFFER_SIZE):
        assert len(consumed_items) <= index + BUFFER_SIZE
