"""Depth file formats and depth units."""

from pathlib import Path

import cv2
import numpy as np
import OpenEXR
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scenes import save_image

from depthfuse import DepthfuseError, read_depth
from depthfuse.io.depth import write_depth
from depthfuse.io.depth_units import parse_depth_unit

EXR_VALUES = np.random.default_rng(0).uniform(1, 5, (64, 64)).astype(np.float32)
DISPARITY_BY_UNIT = {  # 10 pixels, 50 pixels, and two invalid values
    "disparity": np.array([[10, 50, 0, -1]], np.float32),
    "1/16px": np.array([[160, 800, 0, -16]], np.int16),
    "cityscapes": np.array([[2561, 12801, 0, 1]], np.uint16),
}

depth_maps = st.lists(st.floats(0.1, 140), min_size=1, max_size=5).map(lambda row: np.float32([[0, *row]]))


def save_array(name, values):
    if name.endswith(".npy"):
        np.save(name, values)
    else:
        cv2.imwrite(name, values)


@pytest.mark.parametrize(("name", "channel_count"), [("d.png", 1), ("d.png", 3), ("d.tiff", 1), ("d.pgm", 1)])
def test_integers_are_millimeters_and_0_and_65535_are_invalid(name, channel_count):
    depth_mm = np.array([[1000, 1020], [40000, 0], [65535, 2000]], np.uint16)
    save_array(name, np.dstack([depth_mm] * channel_count))
    depth_m = read_depth(name)
    assert depth_m.dtype == np.float32
    np.testing.assert_allclose(depth_m, [[1.0, 1.02], [40.0, 0], [0, 2.0]])


@pytest.mark.parametrize("name", ["d.npy", "d.tiff", "d.pfm"])
def test_floats_are_meters_and_negative_or_non_finite_are_invalid(name):
    save_array(name, np.array([[1.5, np.nan, np.inf], [-np.inf, -1, 80]], np.float32)[..., None])
    assert read_depth(name).tolist() == [[1.5, 0, 0], [0, 0, 80]]


def test_png_transparency_chunk_is_ignored():
    path = save_image(Path("d.png"), np.array([[0, 1000, 2000]], np.uint16), transparency=0)
    assert read_depth(path).tolist() == [[0, 1, 2]]


@pytest.mark.parametrize(("unit", "step_m"), [("mm", 0.001), ("m", 1), ("0.25mm", 0.00025), ("1/5000m", 0.0002)])
def test_unit_is_the_length_of_one_step(unit, step_m):
    assert parse_depth_unit(unit) == pytest.approx(step_m)


@pytest.mark.parametrize("unit", ["1000", "0.001", "0mm", "1/0m", "feet", ""])
def test_invalid_unit_is_rejected(unit):
    with pytest.raises(DepthfuseError, match="length of one stored step"):
        parse_depth_unit(unit)


def test_sunrgbd_bit_rotation_is_reversed():
    values = np.array([[1000 << 3, ((9000 << 3) & 0xFFFF) | (9000 >> 13)]], np.uint16)
    assert read_depth(save_image(Path("d.png"), values), "sunrgbd").tolist() == [[1.0, 9.0]]


def test_depth_outside_the_range_is_invalid_before_the_unit_check():
    np.save("d.npy", np.array([[0.1, 2, 400, 400, 400]], np.float32))
    assert read_depth("d.npy", min_depth=0.2, max_depth=80).tolist() == [[0, 2, 0, 0, 0]]


def test_min_depth_above_max_depth_is_rejected():
    np.save("d.npy", np.ones((2, 2)))
    with pytest.raises(DepthfuseError, match="min_depth=5 and max_depth=1"):
        read_depth("d.npy", min_depth=5, max_depth=1)


@pytest.mark.parametrize("unit", DISPARITY_BY_UNIT)
def test_disparity_is_in_pixels_of_the_map_resolution(unit):
    np.save("d.npy", DISPARITY_BY_UNIT[unit])
    Path("c.json").write_text('{"fx": 400, "fy": 400, "cx": 4, "cy": 1, "width": 8, "height": 2, "baseline_m": 0.1}')
    assert read_depth("d.npy", unit, camera="c.json")[0].tolist() == pytest.approx([2, 0.4, 0, 0])


@pytest.mark.parametrize("unit", DISPARITY_BY_UNIT)
def test_disparity_requires_a_baseline(unit):
    np.save("d.npy", DISPARITY_BY_UNIT[unit])
    with pytest.raises(DepthfuseError, match="baseline"):
        read_depth("d.npy", unit, camera=60)


@pytest.mark.parametrize("name", ["d.png", "d.tiff", "d.npy"])
def test_depth_over_100_megapixels_is_rejected(name):
    if name == "d.npy":
        np.lib.format.open_memmap(name, "w+", np.uint8, (10000, 11000))
    else:
        Image.new("1", (11000, 10000)).save(name)
    with pytest.raises(DepthfuseError, match="100 megapixels"):
        read_depth(name, "mm")


def test_float_millimeters_are_rejected_without_a_unit():
    np.save("d.npy", np.full((4, 4), 750.0))
    with pytest.raises(DepthfuseError, match=r"d\.npy.*`unit`"):
        read_depth("d.npy")


def test_float_millimeters_are_read_with_a_unit():
    np.save("d.npy", np.full((4, 4), 750.0))
    assert read_depth("d.npy", "mm")[0, 0] == 0.75


@pytest.mark.parametrize("name", ["gray.png", "gray.jpg"])
def test_8bit_depth_is_rejected_without_a_unit(name):
    path = save_image(Path(name), np.full((4, 4), 90, np.uint8))
    with pytest.raises(DepthfuseError, match="8 bits"):
        read_depth(path)


def test_colorized_depth_is_rejected():
    path = save_image(Path("jet.png"), np.full((4, 4, 3), (0, 90, 255), np.uint8))
    with pytest.raises(DepthfuseError, match="color image of depth"):
        read_depth(path, "mm")


@pytest.mark.parametrize("name", ["d.png", "d.pgm", "d.tiff", "d.npy"])
@pytest.mark.parametrize("fraction", [0, 0.5, 0.98])
def test_truncated_file_is_rejected(name, fraction):
    save_array(name, np.random.default_rng(0).integers(500, 5000, (64, 64), dtype=np.uint16))
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(DepthfuseError, match=f"{name} is truncated"):
        read_depth(name)


def test_exr_is_read_without_output_on_stdout(capfd):
    OpenEXR.File({}, {"Z": EXR_VALUES}).write("d.exr")
    np.testing.assert_array_equal(read_depth("d.exr"), EXR_VALUES)
    assert capfd.readouterr().out == ""


def test_truncated_exr_is_rejected_without_output_on_stdout(capfd):
    OpenEXR.File({}, {"Z": EXR_VALUES}).write("d.exr")
    Path("d.exr").write_bytes(Path("d.exr").read_bytes()[:5000])
    with pytest.raises(DepthfuseError, match=r"d\.exr is truncated"):
        read_depth("d.exr")
    assert capfd.readouterr().out == ""


def test_pickle_in_an_npy_file_is_not_loaded():
    np.save("d.npy", np.array([{"depth": 1}]), allow_pickle=True)
    with pytest.raises(DepthfuseError, match="not a depth file"):
        read_depth("d.npy")


@given(depth_maps)
def test_written_depth_round_trips_without_overflow(tmp_path_factory, depth_m):
    path, _ = write_depth(tmp_path_factory.mktemp("depth") / "d", depth_m)
    np.testing.assert_allclose(read_depth(path), depth_m, atol=0.00051)


@given(depth_maps)
def test_written_depth_is_in_the_default_unit(tmp_path_factory, depth_m):
    path, unit = write_depth(tmp_path_factory.mktemp("depth") / "d", depth_m)
    np.testing.assert_array_equal(read_depth(path, unit), read_depth(path))


@pytest.mark.parametrize(
    ("file_name", "unit", "median_m", "invalid_fraction"),
    [
        ("tum/depth.png", "1/5000m", 1.502, 0.333),
        ("kinect_pgm/depth.pgm", None, 2.915, 0.319),
        ("nyu_raw/sync_depth_00050.png", None, 3.208, 0.249),
        ("kitti/depth.png", "1/256m", 13.844, 0.805),
        ("sunrgbd/img_0063/depth/img_0063_abs.png", "sunrgbd", 1.963, 0.323),
        ("realsense_exr/depth.exr", None, 0.619, 0.136),
    ],
)
def test_real_sensor_files_have_the_expected_statistics(real_data, file_name, unit, median_m, invalid_fraction):
    depth_m = read_depth(real_data / "formats" / file_name, unit)
    assert np.median(depth_m[depth_m > 0]) == pytest.approx(median_m, abs=0.001)
    assert (depth_m == 0).mean() == pytest.approx(invalid_fraction, abs=0.001)


def test_real_colorized_disparity_is_rejected(real_data):
    with pytest.raises(DepthfuseError, match="color image of depth"):
        read_depth(real_data / "formats/colourised/disparity.png", "disparity")
