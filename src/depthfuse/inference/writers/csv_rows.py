"""Converts a frame's result to the rows of objects.csv."""

import re
from itertools import chain
from typing import Any


def _name_box_3d_columns(prefix: str) -> list[str]:
    """Return the columns of a `Box3D`, in the order of its fields."""
    names = [f"{axis}_m" for axis in "xyz"]
    names += [f"extent_{number}_m" for number in "123"]
    names += [f"r{row}{column}" for row in "123" for column in "123"]
    names.append("is_upright")
    return [f"{prefix}_{name}" for name in names]


_FRAME_COLUMNS = ("image", "frame", "time_s", "depth_source", "sensor_dropout")
# The columns of each field of an object. New ones are appended, because users' scripts may read them by index.
_OBJECT_COLUMNS = {
    "label": ["label"],
    "class_id": ["class_id"],
    "score": ["score"],
    "box": ["x1", "y1", "x2", "y2"],
    "distance_m": ["distance_m"],
    "valid_share": ["valid_share"],
    "position_m": ["x_m", "y_m", "z_m"],
    "size_m": ["width_m", "height_m"],
    "robot_position_m": ["robot_x_m", "robot_y_m", "robot_z_m"],
    "class_index": ["class_index"],
    "has_instance_mask": ["has_instance_mask"],
    "track_id": ["track_id"],
    "track_position_m": ["track_x_m", "track_y_m", "track_z_m"],
    "velocity_mps": ["velocity_x_mps", "velocity_y_mps", "velocity_z_mps"],
    "box_3d": _name_box_3d_columns("box"),
    "robot_box_3d": _name_box_3d_columns("robot_box"),
}
# A position at which a spreadsheet may start a formula. One that splits at semicolons ignores the CSV's quotes.
_FORMULA_START = re.compile(r'(^|[;\t\r\n])(?=[\s"]*[=+\-@])')

CSV_HEADER = (*_FRAME_COLUMNS, *chain.from_iterable(_OBJECT_COLUMNS.values()), "color_dropout")


def build_csv_rows(result: dict[str, Any]) -> list[list[object]]:
    """Return one row for each object in a frame's result. A field that is None leaves all its columns empty."""
    rows = []
    for detection in result["objects"]:
        row = [result.get(key) for key in _FRAME_COLUMNS]
        for key, columns in _OBJECT_COLUMNS.items():
            value = detection.get(key)
            row += [None] * len(columns) if value is None else _flatten_value(value)
        row.append(result.get("color_dropout"))
        rows.append([_escape_formula(cell) for cell in row])
    return rows


def _flatten_value(value: object) -> list[object]:
    """Return the scalars in nested lists and dicts, in order."""
    if isinstance(value, dict):
        value = list(value.values())
    return list(chain.from_iterable(map(_flatten_value, value))) if isinstance(value, list) else [value]


def _escape_formula(cell: object) -> object:
    """Return text with an apostrophe wherever a spreadsheet would start a formula, and other values unchanged."""
    return _FORMULA_START.sub(r"\1'", cell) if isinstance(cell, str) else cell
