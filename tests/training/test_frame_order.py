"""The order of the frames in an incomplete feature cache."""

from types import SimpleNamespace

import numpy as np

from depthfuse.datasets.validation.statistics import OBJECT_DTYPE, PIXEL_COUNT_DTYPE
from depthfuse.training.frame_order import order_frames_by_coverage

FRAME_COUNT = 200


def order_frames(pixel_rows=(), box_rows=()):
    """Return the order for rows of (frame, mask value, pixel count) and of (frame, label). 255 is not a class."""
    boxes = np.array([(*row, 1, 1) for row in box_rows], OBJECT_DTYPE)
    statistics = SimpleNamespace(
        pixels=np.array(list(pixel_rows), PIXEL_COUNT_DTYPE), object_sizes=SimpleNamespace(boxes=boxes)
    )
    classes = [SimpleNamespace(id=value) for value in range(3)]
    data = SimpleNamespace(frame_count=FRAME_COUNT, statistics=statistics, mask_classes=classes, box_classes=classes)
    return order_frames_by_coverage(data)


def test_frames_with_rare_mask_classes_come_first():
    common_rows = [(frame, 0, 10_000) for frame in range(FRAME_COUNT)]
    assert set(order_frames([*common_rows, (17, 1, 50), (123, 2, 50), (5, 255, 50)])[:2]) == {17, 123}


def test_the_first_frames_have_all_box_classes():
    order = order_frames(box_rows=[(frame, frame // 90) for frame in range(FRAME_COUNT)])
    assert {frame // 90 for frame in order[:3]} == {0, 1, 2}


def test_every_frame_occurs_once():
    assert sorted(order_frames([(3, 0, 10)], [(4, 0), (4, 0)])) == list(range(FRAME_COUNT))


def test_frames_without_classes_come_from_all_parts_of_the_sequence():
    assert {frame // 50 for frame in order_frames()[:30]} == {0, 1, 2, 3}
