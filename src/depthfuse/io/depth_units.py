"""Parses depth units, and holds what the user has stated about stored depth values."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import DepthfuseError
from depthfuse.options.groups import DepthFileOptions
from depthfuse.structures import DepthMap

SPECIFY_UNIT_HINT = "Specify the unit with --depth-unit (in dataset.yaml, depth_unit:)"
_BASE_UNITS = {"m": 1.0, "cm": 1e-2, "mm": 1e-3, "um": 1e-6, "ft": 0.3048, "in": 0.0254, "px": 1.0}
_UNIT_ALIASES = {"sunrgbd": "mm", "disparity": "px", "cityscapes": "1/256px"}
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e-?\d{1,2})?"
_UNIT_PATTERN = re.compile(
    rf"(?:(?P<numerator>{_NUMBER})(?:/(?P<denominator>{_NUMBER}))?)?\s*(?P<base>{'|'.join(_BASE_UNITS)})"
)
_STEP_RANGE = (1e-12, 1e6)  # in meters or pixels; float32 represents every product with a stored value
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def parse_depth_unit(unit: str) -> float:
    """Return the size of one stored step: in meters for a unit such as `1/5000m`, or in pixels as for `1/16px`."""
    match = _UNIT_PATTERN.fullmatch(_UNIT_ALIASES.get(unit, unit.strip()))
    if match and (denominator := float(match["denominator"] or 1)):
        step = float(match["numerator"] or 1) / denominator * _BASE_UNITS[match["base"]]
        if _STEP_RANGE[0] <= step <= _STEP_RANGE[1]:
            return step
    raise DepthfuseError(
        f"{unit!r} is not a depth unit. Give the length of one stored step (mm, m, 0.25mm, 1/5000m), "
        "a step of disparity (disparity, 1/16px), sunrgbd or cityscapes."
    )


def normalize_depth_unit(unit: str | float) -> str:
    """Return `unit` as text that `parse_depth_unit` accepts. A bare number is the meters per step."""
    text = unit.strip() if isinstance(unit, str) else f"{unit:.7g}".replace("e+", "e")
    if re.fullmatch(_NUMBER, text):
        if float(text) > 1:
            raise DepthfuseError(
                f"--depth-unit {text} is ambiguous. Give 1/{text}m if it is the number of steps per meter, and "
                "otherwise the length of one step with its unit, such as 2mm."
            )
        text = {1.0: "m", 0.001: "mm"}.get(float(text), f"{text}m")
    parse_depth_unit(text)
    return text


def is_disparity_unit(unit: str | None) -> bool:
    """Return whether values in `unit` are stereo disparity."""
    return unit is not None and _UNIT_ALIASES.get(unit, unit).endswith("px")


@dataclass(frozen=True)
class DepthFormat:
    """What the user has stated about the stored depth values."""

    unit: str | None = None  # a number is accepted too, and is converted by `normalize_depth_unit`
    min_m: float | None = None  # depth outside the range is invalid
    max_m: float | None = None
    is_aligned: bool = False  # whether depth is known to be in the color camera's view
    integer_unit: str = "mm"  # assumed for integers whose unit nothing states

    def __post_init__(self) -> None:
        if self.unit is not None:
            object.__setattr__(self, "unit", normalize_depth_unit(self.unit))
        min_m, max_m = self.limits_m
        if not 0 <= min_m < max_m:
            raise DepthfuseError(
                f"--min-depth {min_m} and --max-depth {max_m} are not a valid range. "
                "Give meters, with 0 <= minimum < maximum."
            )

    @classmethod
    def from_options(cls, options: DepthFileOptions) -> Self:
        """Return the format that --depth-unit, --min-depth and --max-depth describe."""
        unit = None if options.depth_unit is None else normalize_depth_unit(options.depth_unit)
        return cls(unit, options.min_depth, options.max_depth)

    @property
    def is_disparity(self) -> bool:
        """Whether the stored values are stated to be stereo disparity."""
        return is_disparity_unit(self.unit)

    @property
    def limits_m(self) -> tuple[float, float]:
        """The smallest and the largest valid depth."""
        return self.min_m or 0, math.inf if self.max_m is None else self.max_m

    def apply_limits(self, depth_m: DepthMap) -> DepthMap:
        """Return `depth_m` with 0 outside `limits_m`. Without limits, the result is `depth_m` itself."""
        if not (self.min_m or self.max_m):
            return depth_m
        min_m, max_m = (min(limit_m, _MAX_FLOAT32) for limit_m in self.limits_m)
        return np.where((depth_m < min_m) | (depth_m > max_m), np.float32(0), depth_m)


def get_default_unit(values: NDArray, integer_unit: str = "mm") -> str:
    """Return the unit of the ROS convention: meters for floats, and millimeters or `integer_unit` for integers."""
    return "m" if values.dtype.kind == "f" else integer_unit


def format_unit_report(units: Iterable[str], is_explicit: bool, median_m: float | None) -> str:
    """Return the line with the unit and the median depth that every run logs, so that a wrong unit is noticed."""
    unit_text = " and ".join(sorted(set(units)))
    origin_text = "as stated" if is_explicit else "assumed; state it with --depth-unit"
    median_text = "no valid depth" if median_m is None else f"median {median_m:.3f} m"
    return f"Depth unit: {unit_text} ({origin_text}), {median_text}."
