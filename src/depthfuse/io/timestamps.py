"""Parses timestamps in file names, and matches two sequences of frames by time."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray

_MAX_TIME_DIFFERENCE_S = 0.02
_MIN_FRAME_PERIOD_S = 0.004  # numbers that are closer together than any camera's frames are a counter

_DATE_TIME_PATTERN = re.compile(
    r"(?<!\d)(20\d\d)-?(\d\d)-?(\d\d)[-_T ]?(\d\d)[-:._]?(\d\d)[-:._]?(\d\d)[-._]?(?P<fraction>\d{3,9})"
)
# Unix time (1305031102.175304, or 1305031102175.304 in milliseconds), or a name whose only number is a decimal.
_SECONDS_PATTERN = re.compile(
    r"(?<!\d)([12]\d{9})[-._]?(?P<fraction>\d+)(?:\.(?P<more_digits>\d+))?|^\D*(\d{1,9})\.(\d{2,})\D*$"
)
# The Orbbec SDK's names: the resolution, the stream's own frame index, and the device's clock in milliseconds.
_DEVICE_TIME_PATTERN = re.compile(r"\d+x\d+_\d+_(?P<time_ms>\d+)(?:ms)?$")


def parse_timestamps(stems: Sequence[str]) -> NDArray[np.float64] | None:
    """Return the time in seconds in each file stem, or None unless all stems have one."""
    fraction_width = _detect_fraction_width(stems)
    times_s = np.array([_parse_timestamp(stem, fraction_width) for stem in stems])
    return None if np.isnan(times_s).any() else times_s


def parse_frame_times(stems: Sequence[str]) -> NDArray[np.float64] | None:
    """Return the result of `parse_timestamps`, or None if the numbers are too close together to be capture times."""
    times_s = parse_timestamps(stems)
    if times_s is None:
        return None
    # Two intervals, because the frames of two cameras may be almost simultaneous.
    sorted_times_s = np.unique(times_s)
    intervals_s = sorted_times_s[2:] - sorted_times_s[:-2]
    return None if intervals_s.size and np.median(intervals_s) < _MIN_FRAME_PERIOD_S else times_s


def remove_timestamp(stem: str) -> str:
    """Return `stem` without the number that `parse_timestamps` reads."""
    if _DATE_TIME_PATTERN.search(stem):
        return _DATE_TIME_PATTERN.sub("", stem)
    if match := _SECONDS_PATTERN.search(stem):
        return stem.replace(match[0], re.sub(r"[\d.]", "", match[0]).rstrip("-_"))
    return _DEVICE_TIME_PATTERN.sub("", stem)


def match_by_timestamp(first_stems: Sequence[str], second_stems: Sequence[str]) -> list[tuple[int, int]] | None:
    """Return the index pairs of the stems that are each other's nearest in time, or None if they are not timestamps.

    A pair differs by at most 20 ms, and by at most half of the shorter frame period.
    """
    times_s = parse_timestamps([*first_stems, *second_stems])
    if times_s is None:
        return None
    first_s, second_s = np.split(times_s, [len(first_stems)])
    periods_s = [np.median(np.diff(np.sort(sequence))) for sequence in (first_s, second_s) if len(sequence) > 1]
    period_s = float(min(periods_s, default=np.inf))
    if period_s < _MIN_FRAME_PERIOD_S:
        return None
    nearest_second = _find_nearest(first_s, second_s)
    nearest_first = _find_nearest(second_s, first_s)
    tolerance_s = min(_MAX_TIME_DIFFERENCE_S, period_s / 2) + 1e-6
    is_close = np.abs(second_s[nearest_second] - first_s) <= tolerance_s
    is_mutual = nearest_first[nearest_second] == np.arange(len(first_s))
    return [(index, int(nearest_second[index])) for index in np.flatnonzero(is_close & is_mutual).tolist()]


def _find_nearest(queries: NDArray, candidates: NDArray) -> NDArray[np.intp]:
    """Return the index of the nearest candidate for each query."""
    order = np.argsort(candidates)
    sorted_candidates = candidates[order]
    midpoints = (sorted_candidates[1:] + sorted_candidates[:-1]) / 2
    return order[np.searchsorted(midpoints, queries)]


def _parse_timestamp(stem: str, fraction_width: int) -> float:
    """Return the time in seconds in `stem`, or NaN. Its fraction is left-padded with zeros to `fraction_width`."""
    if match := _DATE_TIME_PATTERN.search(stem):
        with suppress(ValueError):
            year, month, day, hour, minute, second = map(int, match.groups()[:6])
            time = datetime(year, month, day, hour, minute, second, tzinfo=UTC)
            return time.timestamp() + float(f"0.{match['fraction']}")
    if match := _SECONDS_PATTERN.search(stem):
        seconds, *fraction_parts = (group for group in match.groups() if group)
        return float(f"{seconds}.{''.join(fraction_parts).zfill(fraction_width)}")
    if match := _DEVICE_TIME_PATTERN.search(stem):
        return float(match["time_ms"]) / 1000
    return np.nan


def _detect_fraction_width(stems: Iterable[str]) -> int:
    """Return the digit count of fractions that omit leading zeros, such as 9 for ROS's f"{secs}_{nsecs}".

    The result is 0 for decimal fractions, which keep their leading zeros and may omit trailing ones.
    """
    matches = map(_SECONDS_PATTERN.search, stems)
    fractions = [match["fraction"] for match in matches if match and match["fraction"] and not match["more_digits"]]
    if any(re.match(r"0\d", fraction) for fraction in fractions):
        return 0
    width = max(map(len, fractions), default=0)
    if width == 9:
        return width
    if width in (3, 6) and any(re.search(r"\d0$", fraction) for fraction in fractions):
        return width
    return 0
