"""Conversions between the shapes of annotation tools, boxes and polygons. Coordinates are x, y with y downward."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from depthfuse.datasets.annotations.base import Annotation, Polygon, compute_bounding_box
from depthfuse.structures import Box

_ELLIPSE_VERTEX_COUNT = 64
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")


def parse_rotation(value: object) -> float:
    """Return CVAT's attribute `rotation` in degrees. Raise ValueError for a decimal comma or an infinite number.

    Any other text, such as "upright" or "0-90", is a user's own attribute of the same name, and gives 0.
    """
    text = str(value).strip() if isinstance(value, int | float | str) else ""
    if not _NUMBER_PATTERN.fullmatch(text):
        return 0.0
    try:
        degrees = float(text)
    except ValueError:
        degrees = math.nan
    if not math.isfinite(degrees):
        raise ValueError(f"the rotation {text[:20]!r} is not a number of degrees")
    return degrees


def enclose_rotated_box(box: Box, degrees: float) -> Box:
    """Return the axis-aligned xyxy box that encloses `box` after a rotation about its center."""
    if not degrees:
        return box
    x1, y1, x2, y2 = box
    center_x = (x1 + x2) / 2
    center_y = (y1 + y2) / 2
    half_width = abs(x2 - center_x)
    half_height = abs(y2 - center_y)
    cosine = abs(math.cos(math.radians(degrees)))
    sine = abs(math.sin(math.radians(degrees)))
    extent_x = half_width * cosine + half_height * sine
    extent_y = half_width * sine + half_height * cosine
    return center_x - extent_x, center_y - extent_y, center_x + extent_x, center_y + extent_y


def convert_ellipse_to_polygon(center: tuple[float, float], radii: tuple[float, float], degrees: float = 0) -> Polygon:
    """Return a polygon that approximates an ellipse with the x and y `radii`, rotated clockwise by `degrees`."""
    cosine = math.cos(math.radians(degrees))
    sine = math.sin(math.radians(degrees))
    polygon = []
    for index in range(_ELLIPSE_VERTEX_COUNT):
        angle = math.tau * index / _ELLIPSE_VERTEX_COUNT
        x = radii[0] * math.cos(angle)
        y = radii[1] * math.sin(angle)
        polygon += [center[0] + x * cosine - y * sine, center[1] + x * sine + y * cosine]
    return polygon


def merge_grouped_parts(annotations: Sequence[Annotation], group_ids: Sequence[Hashable | None]) -> list[Annotation]:
    """Return `annotations` with one box for the parts that share a group id and a class, and so are one object.

    The first part with a segmentation, or else the first part, gets the box that encloses all parts. The other
    segmentations stay at their index, because it is their z-order. The other boxes are removed.
    """
    boxes_by_object: defaultdict[Hashable, dict[int, Box]] = defaultdict(dict)
    for index, (part, group_id) in enumerate(zip(annotations, group_ids, strict=True)):
        if group_id is not None and part.box is not None:
            boxes_by_object[group_id, part.class_name][index] = part.box

    merged: dict[int, Annotation] = dict(enumerate(annotations))
    for group_key, box_by_index in boxes_by_object.items():
        if len(box_by_index) == 1:
            continue
        main_index = max(box_by_index, key=lambda index: bool(annotations[index].segmentation))
        for index in box_by_index:
            if index == main_index:
                box = compute_bounding_box(list(box_by_index.values()))
                merged[index] = replace(merged[index], box=box, group_key=group_key)
            elif merged[index].segmentation:
                merged[index] = replace(merged[index], box=None, group_key=group_key)
            else:
                del merged[index]
    return list(merged.values())
