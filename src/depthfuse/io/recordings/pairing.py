"""Pairs each color image with the depth image that is nearest in time, in one pass and with bounded memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

_MAX_PENDING_COUNT = 60  # the number of images by which one topic may lag the other
_REORDER_COUNT = 2  # the number of images of its own topic that may overtake an image
# A larger step back in time is a restart of the clock, and not a late message.
MAX_REORDER_NS = 2_000_000_000


@dataclass(frozen=True, slots=True, eq=False)
class StampedImage:
    """An image message that has not been decoded."""

    is_depth: bool
    stamp_ns: int  # the capture time
    log_time_ns: int
    fields: Any


def pair_images(
    images: Iterable[StampedImage], tolerance_ns: int | None
) -> Iterator[tuple[StampedImage, StampedImage | None]]:
    """Yield each color image in order of capture, with the nearest depth image within `tolerance_ns`, or None.

    `images` are in order of arrival. `tolerance_ns` is None if there are no depth images.
    """
    colors: list[StampedImage] = []
    depths: list[StampedImage] = []
    for image in images:
        (depths if image.is_depth else colors).append(image)
        while colors and _is_ready(color := _get_next_color(colors), colors, depths, tolerance_ns):
            colors.remove(color)
            yield color, _take_depth(color, depths, tolerance_ns or 0)
        del depths[:-_MAX_PENDING_COUNT]
    while colors:
        color = _get_next_color(colors)
        colors.remove(color)
        yield color, _take_depth(color, depths, tolerance_ns or 0)


def _get_next_color(colors: list[StampedImage]) -> StampedImage:
    """Return the earliest image among those that arrived first."""
    min_stamp_ns = colors[0].stamp_ns - MAX_REORDER_NS
    candidates = [color for color in colors[: _REORDER_COUNT + 1] if color.stamp_ns >= min_stamp_ns]
    return min(candidates, key=lambda color: color.stamp_ns)


def _is_ready(
    color: StampedImage, colors: list[StampedImage], depths: list[StampedImage], tolerance_ns: int | None
) -> bool:
    """Return whether `color` can be paired now, because a buffer is full, or later images would change nothing."""
    if tolerance_ns is None:
        return len(colors) > _REORDER_COUNT
    offsets_ns = [depth.stamp_ns - color.stamp_ns for depth in depths]
    is_match_expiring = len(depths) > _MAX_PENDING_COUNT and abs(offsets_ns[0]) <= tolerance_ns
    if is_match_expiring or len(colors) > _MAX_PENDING_COUNT:
        return True
    later_count = sum(offset_ns > 0 for offset_ns in offsets_ns[-_REORDER_COUNT - 1 :])
    return len(colors) > _REORDER_COUNT and (0 in offsets_ns or later_count > _REORDER_COUNT)


def _take_depth(color: StampedImage, depths: list[StampedImage], tolerance_ns: int) -> StampedImage | None:
    """Return the match of `color`, and remove from `depths` those that no later color image can match."""
    nearest = min(depths, key=lambda depth: abs(depth.stamp_ns - color.stamp_ns), default=None)
    if nearest is None or abs(nearest.stamp_ns - color.stamp_ns) > tolerance_ns:
        return None
    index = depths.index(nearest)
    depths[:index] = [depth for depth in depths[:index] if 0 < depth.stamp_ns - nearest.stamp_ns <= MAX_REORDER_NS]
    return nearest
