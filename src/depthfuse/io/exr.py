"""Reads OpenEXR files. The library's exceptions for a corrupt file are left to the caller."""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import FileError
from depthfuse.io.files import require_file
from depthfuse.io.images import require_valid_size

_STDOUT_LOCK = Lock()
_CHANNEL_ORDER = {"r": 0, "g": 1, "b": 2}
_MAX_LISTED_CHANNEL_COUNT = 12


@dataclass(frozen=True)
class _Channel:
    """One channel of an EXR file. Its `name` is LAYER.CHANNEL, or only CHANNEL."""

    name: str
    pixels: NDArray  # of the data window
    header: Mapping[str, Any]

    @property
    def layer(self) -> str:
        return self.name.rpartition(".")[0].lower()

    @property
    def base_name(self) -> str:
        return self.name.rpartition(".")[2].lower()

    def expand_to_display_window(self, fill_value: float) -> NDArray:
        """Return the pixels at their position in the display window, with `fill_value` where none are stored."""
        data_start, data_end = _get_window(self.header, "dataWindow")
        display_start, display_end = _get_window(self.header, "displayWindow")
        if (data_start == display_start).all() and (data_end == display_end).all():
            return self.pixels
        values = np.full(display_end - display_start, fill_value, self.pixels.dtype)
        start = np.maximum(data_start, display_start)
        end = np.minimum(data_end, display_end)
        if (start < end).all():
            visible_pixels = _crop(self.pixels, start - data_start, end - data_start)
            _crop(values, start - display_start, end - display_start)[:] = visible_pixels
        return values


def read_exr_depth(path: str) -> NDArray:
    """Return the (H, W) depth channel, with 0 outside the data window. Raise FileError if the channel is ambiguous."""
    channels = _read_channels(path)
    candidates = _select_depth_candidates(channels)
    # Renderers fill the unused channels of an RGB image with zeros, or repeat the depth in each.
    depth, *others = [channel for channel in candidates if channel.pixels.any()] or candidates
    if not all(np.array_equal(depth.pixels, other.pixels, equal_nan=True) for other in others):
        names = ", ".join(channel.name for channel in candidates[:_MAX_LISTED_CHANNEL_COUNT])
        problem = f"has several different channels ({names}), and their names do not determine which is depth."
        raise FileError(path, problem, "Export the depth pass alone, or as the channel Z.")
    return depth.expand_to_display_window(0)


def read_exr_image(path: str) -> NDArray:
    """Return (H, W, C) float32 values without alpha, with NaN outside the data window.

    Each layer's channels are in the order R, G, B, and then in alphabetical order.
    """
    channels = _read_channels(path)
    channels.sort(key=lambda channel: (channel.layer, _CHANNEL_ORDER.get(channel.base_name, 3), channel.name))
    planes = [replace(channel, pixels=channel.pixels.astype(np.float32)) for channel in channels]
    return np.dstack([plane.expand_to_display_window(np.nan) for plane in planes])


def _select_depth_candidates(channels: list[_Channel]) -> list[_Channel]:
    """Return the channels whose names most specifically indicate depth, or all of them if none does."""
    # Z within a layer is insufficient, because Normal.Z and Mist.Z are not depth.
    exact_matches = [
        channel
        for channel in channels
        if "depth" in channel.name.lower().split(".") or "z" in (channel.name.lower(), channel.layer)
    ]
    return exact_matches or [channel for channel in channels if "depth" in channel.name.lower()] or channels


def _read_channels(path: str) -> list[_Channel]:
    """Return the channels of all parts, except alpha. The sizes are validated before the pixels are decoded."""
    import OpenEXR

    require_file(path)
    # OpenEXR prints its errors to stdout, which may carry JSON output.
    with _STDOUT_LOCK, redirect_stdout(sys.stderr):
        header_file = OpenEXR.File(path, header_only=True)
        for part in header_file.parts:
            for window_name in ("dataWindow", "displayWindow"):
                start, end = _get_window(part.header, window_name)
                height, width = (end - start).tolist()
                require_valid_size(path, width, height)
        file = OpenEXR.File(path, separate_channels=True)
    if not file.parts or len(file.parts) != len(header_file.parts):  # the library skips a part that it cannot decode
        raise ValueError("A part cannot be decoded.")
    channels = []
    for part in file.parts:
        for name, channel in part.channels.items():
            has_implicit_layer = len(file.parts) > 1 and "." not in name and name != "Z"
            full_name = f"{part.name()}.{name}" if has_implicit_layer else name
            channels.append(_Channel(full_name, channel.pixels, dict(part.header)))
    channels = [channel for channel in channels if channel.base_name not in ("a", "alpha")]
    if not channels:
        raise FileError(path, "has only an alpha channel.", "Export the values as the channel Z.")
    return channels


def _crop(values: NDArray, start: NDArray, end: NDArray) -> NDArray:
    """Return the view from the (row, column) `start` up to `end`."""
    return values[start[0] : end[0], start[1] : end[1]]


def _get_window(header: Mapping[str, Any], name: str) -> tuple[NDArray, NDArray]:
    """Return a window's first (row, column), and the (row, column) after its last."""
    first_xy, last_xy = np.array(header[name], np.int64)
    return first_xy[::-1], last_xy[::-1] + 1
