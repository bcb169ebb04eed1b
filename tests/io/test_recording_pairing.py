"""The pairing of a recording's color and depth images by time."""

from pathlib import Path

import pytest
from bag_writers import ALIGNED_DEPTH_TOPIC, COLOR_TOPIC, START_NS, create_image, write_bag
from recording_support import create_frame, list_equal_pairs, read_index_pairs, read_inputs

TIMES_MS = [33 * index for index in range(100)]


def write_timed_bag(color_times_ms, depth_times_ms, color_delays_ms=None, depth_delays_ms=None):
    """Write numbered images with the given stamps. The delays, by index, are added to their log times."""
    entries = []
    topics = [(COLOR_TOPIC, color_times_ms, color_delays_ms), (ALIGNED_DEPTH_TOPIC, depth_times_ms, depth_delays_ms)]
    for position, (topic, times_ms, delays_ms) in enumerate(topics):
        for index, time_ms in enumerate(times_ms):
            if time_ms is not None:
                entry = create_image(topic, create_frame(index)[position], START_NS + time_ms * 10**6)
                entries.append(entry._replace(log_time_ns=entry.log_time_ns + (delays_ms or {}).get(index, 0) * 10**6))
    return write_bag(Path("a.mcap"), sorted(entries, key=lambda entry: entry.log_time_ns))


@pytest.mark.parametrize("delay_ms", [-1500, -50, 50, 1500])
def test_latency_does_not_change_the_pairs(delay_ms):
    path = write_timed_bag(TIMES_MS, TIMES_MS, depth_delays_ms=dict.fromkeys(range(100), delay_ms))
    assert read_index_pairs(path) == list_equal_pairs(100)


def test_images_that_arrive_out_of_order_are_sorted():
    path = write_timed_bag(TIMES_MS[:20], TIMES_MS[:20], {3: 70, 11: 40}, {7: 70, 11: 40})
    assert read_index_pairs(path) == list_equal_pairs(20)


def test_dropped_depth_is_not_replaced_by_its_neighbor():
    path = write_timed_bag(TIMES_MS[:6], [0, 33, None, 99, 132, 165])
    assert read_index_pairs(path) == [(0, 0), (1, 1), (2, None), (3, 3), (4, 4), (5, 5)]


def test_pairing_resumes_after_a_long_gap_in_depth():
    path = write_timed_bag(TIMES_MS, TIMES_MS[:5] + [None] * 85 + TIMES_MS[90:])
    assert read_index_pairs(path) == [(index, None if 5 <= index < 90 else index) for index in range(100)]


def test_pairing_resumes_after_a_long_gap_in_color():
    path = write_timed_bag(TIMES_MS[:5] + [None] * 85 + TIMES_MS[90:], TIMES_MS)
    assert read_index_pairs(path) == [(index, index) for index in [*range(5), *range(90, 100)]]


@pytest.mark.parametrize(("color_period_ms", "depth_period_ms"), [(33, 100), (100, 33), (1000, 20)])
def test_different_rates_pair_the_nearest_images(color_period_ms, depth_period_ms):
    color_times_ms = range(0, 3001, color_period_ms)
    depth_times_ms = range(4, 3020, depth_period_ms)
    nearest_times_ms = [min(depth_times_ms, key=lambda time_ms: abs(time_ms - item)) for item in color_times_ms]
    pairs = read_index_pairs(write_timed_bag(color_times_ms, depth_times_ms))
    assert [abs(depth_times_ms[depth] - color_times_ms[color]) for color, depth in pairs] == [
        abs(depth_ms - color_ms) for depth_ms, color_ms in zip(nearest_times_ms, color_times_ms, strict=True)
    ]


@pytest.fixture
def restarted_path():
    """Return a recording of 10 Hz whose clock goes back by 10 s after the frame 14."""
    times_ms = [100 * index - (10_000 if index >= 15 else 0) for index in range(30)]
    delays_ms = dict.fromkeys(range(15, 30), 10_000)
    return write_timed_bag(times_ms, times_ms, delays_ms, delays_ms)


def test_pairing_continues_after_the_clock_restarts(restarted_path):
    assert read_index_pairs(restarted_path) == list_equal_pairs(30)


def test_time_continues_after_the_clock_restarts(restarted_path):
    assert [item.time_s for item in read_inputs(restarted_path)] == pytest.approx([index / 10 for index in range(30)])


@pytest.mark.parametrize("depth_times_ms", [[0] * 20, [time_ms - 10**9 for time_ms in TIMES_MS[:20]]])
def test_unusable_stamps_are_replaced_by_log_times(depth_times_ms):
    delays_ms = {index: TIMES_MS[index] - time_ms + 3 for index, time_ms in enumerate(depth_times_ms)}
    path = write_timed_bag(TIMES_MS[:20], depth_times_ms, depth_delays_ms=delays_ms)
    assert read_index_pairs(path) == list_equal_pairs(20)


def test_depth_that_never_matches_is_an_error():
    path = write_timed_bag([0, 33, 66], [1000, 1033, 1066])
    assert "no depth image within 25 ms" in read_inputs(path)[-1].error_message
