"""Extracts numbers, flags and matrices from the parsed content of calibration and pose files.

Malformed content raises KeyError or ValueError, which `translate_parse_errors` converts.
"""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import FileError

Fields = dict[str, Any]  # a parsed mapping with lowercase keys

CAMERA_FORMAT_FIX = 'Write it as {"fx": 525, "fy": 525, "cx": 319.5, "cy": 239.5, "width": 640, "height": 480}.'

_MAX_MATRIX_LENGTH = 16  # of a matrix's outer list, and of each of its rows
_FLAG_VALUES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@contextmanager
def translate_parse_errors(name: object, fix: str) -> Iterator[None]:
    """Convert the exceptions that malformed content causes in the block to a FileError."""
    try:
        yield
    except KeyError as error:
        raise FileError(name, f"has no {error.args[0]}.", fix) from None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise FileError(name, f"is invalid ({error}).", fix) from None


def normalize_keys(mapping: object) -> Fields:
    """Return a dict with stripped lowercase keys, or raise ValueError if `mapping` is not a mapping."""
    if not isinstance(mapping, Mapping):
        raise ValueError("it is not a mapping of keys to values")
    return {str(key).strip().lower(): value for key, value in mapping.items()}


def find_value(fields: Fields, key_pattern: str, value_type: type = object) -> Any:
    """Return the first value of `value_type`, other than None, whose key matches `key_pattern`; or else None."""
    match_key = re.compile(key_pattern).fullmatch
    for key, value in fields.items():
        if match_key(key) and value is not None and isinstance(value, value_type):
            return value
    return None


def find_number(fields: Fields, key_pattern: str) -> float | None:
    """Return the number whose key matches `key_pattern`, or None. Raise ValueError unless it is finite."""
    value = find_value(fields, key_pattern)
    if value is None:
        return None
    number = float(value)
    if not math.isfinite(number):
        key = next(key for key in fields if fields[key] is value)
        raise ValueError(f"{key} is {number}, not a finite number")
    return number


def find_flag(fields: Fields, key_pattern: str) -> bool | None:
    """Return the boolean whose key matches `key_pattern`, or None. Raise ValueError for any other value."""
    value = find_value(fields, key_pattern)
    if value is None:
        return None
    flag = None if isinstance(value, list | dict) else _FLAG_VALUES.get(str(value).strip().lower())
    if flag is None:
        key = next(key for key in fields if fields[key] is value)
        raise ValueError(f"{key} must be true or false")
    return flag


def find_numbers(fields: Fields, key_pattern: str) -> NDArray[np.float64]:
    """Return the flattened matrix whose key matches `key_pattern`, or an empty array."""
    value = find_value(fields, key_pattern)
    return np.empty(0) if value is None else flatten_numbers(value)


def flatten_numbers(value: Any) -> NDArray[np.float64]:
    """Return a matrix, or the "data" of a ROS or OpenCV matrix, as a 1-D array of finite numbers."""
    if isinstance(value, dict):
        value = value["data"]
    if isinstance(value, list):
        # The shape is validated before conversion, because YAML aliases can expand a short file to a huge list.
        for row in value:
            if isinstance(row, list) and max(len(value), len(row)) > _MAX_MATRIX_LENGTH:
                raise ValueError(f"a matrix has more than {_MAX_MATRIX_LENGTH} rows or columns")
            if isinstance(row, list) and any(isinstance(item, list) for item in row):
                raise ValueError("a matrix is nested too deeply")
    numbers = np.array(value, np.float64).ravel()
    if not np.isfinite(numbers).all():
        raise ValueError("a matrix or a vector has a value that is not a finite number")
    return numbers


def split_numbers(text: str) -> list[str]:
    """Split the text of a matrix at whitespace, commas, semicolons, quotes and brackets."""
    return re.findall(r'[^\s,;"\[\]()]+', text)
