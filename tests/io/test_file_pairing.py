"""Pairing of file stems by name and by timestamp."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from depthfuse import read_depth
from depthfuse.io.file_pairing import pair_files

FRAME_NUMBERS = st.sets(st.integers(0, 40), min_size=4)


def pair_stems(image_stems, counterpart_stems, by_time=True):
    """Return the counterpart of each paired image stem, and the unmatched counterparts."""
    pairing = pair_files(image_stems, counterpart_stems, by_time=by_time)
    matches = {image_stems[image]: counterpart_stems[counterpart] for image, counterpart in pairing.matches.items()}
    return matches, [counterpart_stems[index] for index in pairing.unmatched]


def test_stems_pair_by_name_and_not_by_position():
    matches, unmatched = pair_stems(["1", "10", "2", "3"], ["1", "10", "3", "4"])
    assert matches == {"1": "1", "10": "10", "3": "3"}
    assert unmatched == ["4"]


@pytest.mark.parametrize(
    ("image_stem", "counterpart_stem"),
    [
        ("f01_color", "f01_depth"),
        ("IMG_01", "01-Mask"),
        ("cb0618f6-f01", "f01"),
        ("f01_png.rf.0cc175b9c0f1b6a831c399e269772661", "f01"),
        ("f01", "f01.png"),
        ("cb0618f6-shot_1", "shot (1)"),
        ("f01_color", "f01_depth_mono16"),
        ("rgb8", "depth8"),
        ("frame000123", "depth000123"),
        ("caf\u00e9", "cafe\u0301"),
        ("1305031102.175304", "1305031102.167304"),
        ("_Color_1617181723123.45678", "_Depth_1617181723131.45678"),
        ("1617181723123456789", "1617181723131456789"),
        ("2027-01-02_12-00-59.996", "2027-01-02_12-01-00.004"),
    ],
)
def test_stems_of_one_frame_pair(image_stem, counterpart_stem):
    matches, unmatched = pair_stems([image_stem], [counterpart_stem])
    assert matches == {image_stem: counterpart_stem}
    assert unmatched == []


@pytest.mark.parametrize(
    ("image_stems", "counterpart_stems"),
    [
        (["20270101-a"], ["20270102-a"]),
        (["1305031102.175304"], ["1305031102.275304"]),
        (["1617181723_001", "1617181723_002"], ["1617181723_003", "1617181723_004"]),
        (["cat_1", "dog_2"], ["dog_1", "cat_2"]),
        (["a0", "a1", "a2"], ["b1", "b2", "b3"]),
    ],
)
def test_stems_of_different_frames_do_not_pair(image_stems, counterpart_stems):
    matches, unmatched = pair_stems(image_stems, counterpart_stems)
    assert matches == {}
    assert unmatched == counterpart_stems


@given(FRAME_NUMBERS, FRAME_NUMBERS, st.randoms())
def test_timestamps_pair_correctly_with_dropped_frames(rgb_numbers, depth_numbers, random):
    start_s = 1305031102
    rgb_stems = {number: f"{start_s + number / 30:.6f}" for number in rgb_numbers}
    depth_stems = {number: f"{start_s + number / 30 + random.uniform(-0.008, 0.008):.6f}" for number in depth_numbers}
    matches, _ = pair_stems(list(rgb_stems.values()), list(depth_stems.values()))
    assert matches == {rgb_stems[number]: depth_stems[number] for number in rgb_numbers & depth_numbers}


@pytest.mark.parametrize(
    "format_timestamp",
    [
        lambda time_ns: f"{time_ns // 10**9}_{time_ns % 10**9}",
        lambda time_ns: f"{time_ns // 10**9}.{time_ns % 10**9}",
        lambda time_ns: f"{time_ns // 10**9}_{time_ns % 10**9 // 1000}",
        lambda time_ns: f"{time_ns // 10**9}.{time_ns % 10**9:09d}".rstrip("0"),
        lambda time_ns: str(round(time_ns / 1e9, 6)).replace(".", "_"),
    ],
)
def test_timestamps_pair_without_leading_or_trailing_zeros(format_timestamp):
    times_ns = [1_700_000_000_123_456_789 + index * 33_366_667 for index in range(150)]
    expected = {format_timestamp(time_ns): format_timestamp(time_ns + 4_000_000) for time_ns in times_ns}
    matches, unmatched = pair_stems(list(expected), list(expected.values()))
    assert matches == expected
    assert unmatched == []


@pytest.mark.parametrize("unit", ["", "ms"])
def test_orbbec_names_pair_by_device_time_and_not_by_index(unit):
    times_ms = [81000, 81033, 81066]
    image_stems = [f"color_1280x720_{index}_{time_ms}{unit}" for index, time_ms in enumerate(times_ms)]
    depth_stems = [f"depth_640x360_{index}_{time_ms + 2}{unit}" for index, time_ms in enumerate(times_ms[1:])]
    matches, _ = pair_stems(image_stems, depth_stems)
    assert matches == dict(zip(image_stems[1:], depth_stems, strict=True))


def test_timestamps_do_not_pair_without_by_time():
    matches, _ = pair_stems(["1305031102.175304"], ["1305031102.167304"], by_time=False)
    assert matches == {}


@pytest.mark.parametrize("name", ["depth_euclidean/0.npy", "0_domain_depth_euclidean.npy", "DepthPerspective_0.npy"])
def test_radial_depth_of_taskonomy_and_airsim_is_converted(name):
    rows, columns = np.indices((48, 64))
    Path(name).parent.mkdir(exist_ok=True)
    np.save(name, 2 * np.sqrt(1 + ((columns - 31.5) / 50) ** 2 + ((rows - 23.5) / 50) ** 2))
    camera = {"fx": 50, "fy": 50, "cx": 31.5, "cy": 23.5, "width": 64, "height": 48}
    np.testing.assert_allclose(read_depth(name, "m", camera=camera), 2, rtol=1e-5)
