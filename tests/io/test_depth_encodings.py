"""Where a depth file's unit comes from, and stored values that are not distances in that unit."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from scenes import save_image

from depthfuse import DepthfuseError, read_depth
from depthfuse.io.depth import write_depth
from depthfuse.io.depth_statistics import has_depth_readings
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.frames import FrameReadOptions, read_frame

RGB = np.zeros((48, 64, 3), np.uint8)
RAMP_M = np.linspace(1.5, 3, 48 * 64, dtype=np.float32).reshape(48, 64)
CAMERA = {"fx": 50, "fy": 50, "cx": 31.5, "cy": 23.5, "width": 64, "height": 48}


def save_depth(values, name="depth.npy"):
    Path(name).parent.mkdir(exist_ok=True)
    np.save(name, values)
    return name


@pytest.mark.parametrize(
    ("unit", "expected_m"),
    [(0.001, 2), (0.0001, 0.2), (np.float32(0.00025), 0.5), ("0.001", 2), ("1e-4m", 0.2), ("0.01ft", 6.096)],
)
def test_unit_may_be_a_number_or_imperial(unit, expected_m):
    assert read_depth(save_depth(np.full((2, 2), 2000, np.uint16)), unit)[0, 0] == pytest.approx(expected_m)


def test_steps_per_meter_are_not_taken_for_meters_per_step():
    with pytest.raises(DepthfuseError, match="1/5000m"):
        read_depth(save_depth(np.full((2, 2), 2000, np.uint16)), 5000)


def test_float_meters_are_rejected_in_millimeters():
    with pytest.raises(DepthfuseError, match="probably meters already"):
        read_depth(save_depth(RAMP_M), "mm")


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_millimeters_are_rejected_in_meters(dtype):
    with pytest.raises(DepthfuseError, match="whole numbers"):
        read_depth(save_depth(np.rint(1000 * RAMP_M).astype(dtype)), "m")


@pytest.mark.parametrize("scale", [0.005, 200])
def test_stated_meters_may_be_very_near_or_far(scale):
    np.testing.assert_array_equal(read_depth(save_depth(scale * RAMP_M), "m"), scale * RAMP_M)


@pytest.mark.parametrize("unit", [None, "m"])
def test_min_max_normalization_is_named(unit):
    with pytest.raises(DepthfuseError, match="min-max normalized"):
        read_depth(save_depth((RAMP_M - 1.5) / 1.5), unit)


def test_meters_that_are_clipped_at_1_are_read():
    depth_m = np.minimum(RAMP_M / 2, 1)
    np.testing.assert_array_equal(read_depth(save_depth(depth_m), "m"), depth_m)


def test_opengl_depth_buffer_is_named():
    near_m, far_m = 0.1, 10
    with pytest.raises(DepthfuseError, match="depth buffer"):
        read_depth(save_depth((1 / near_m - 1 / RAMP_M) / (1 / near_m - 1 / far_m)))


@pytest.mark.parametrize("far_plane_m", [1e10, 65504, 1000, 100, 25, 10])
def test_far_plane_is_invalid(far_plane_m):
    stored_m = RAMP_M.copy()
    stored_m[:30] = far_plane_m
    np.testing.assert_array_equal(read_depth(save_depth(stored_m)), np.where(stored_m <= 3, RAMP_M, 0))


@pytest.mark.parametrize("sentinel", [32001, 32767, 65534, 2**32 - 1])
def test_integer_sentinel_is_invalid(sentinel):
    depth_mm = np.rint(1000 * RAMP_M).astype(np.uint32)
    depth_mm[:10] = sentinel
    assert read_depth(save_depth(depth_mm), "mm").max() == 3


def test_saturated_frame_is_invalid_in_any_unit():
    assert not read_depth(save_depth(np.full((4, 4), 65534, np.uint16)), "0.25mm").any()


def test_wall_that_other_surfaces_approach_is_valid():
    assert read_depth(save_depth(np.minimum(5 * RAMP_M, 12))).all()


def test_distant_surface_is_valid():
    assert read_depth(save_depth(40 * RAMP_M)).all()


@pytest.mark.parametrize("name", ["distance_to_camera_0.npy", "distance_to_camera/0.npy"])
def test_radial_distance_is_converted_with_a_camera(name):
    rows, columns = np.indices(RAMP_M.shape)
    distance_m = RAMP_M * np.sqrt(1 + ((columns - 31.5) / 50) ** 2 + ((rows - 23.5) / 50) ** 2)
    np.testing.assert_allclose(read_depth(save_depth(distance_m, name), "m", camera=CAMERA), RAMP_M, rtol=1e-5)


def test_radial_distance_is_named_without_a_camera():
    with pytest.raises(DepthfuseError, match="radial distance"):
        read_depth(save_depth(RAMP_M, "distance_to_camera_0.npy"), "m")


@pytest.mark.parametrize(("values", "expected_m"), [(np.uint16(4000), 1), (np.float32(1.5), 1.5)])
def test_depth_scale_of_the_camera_applies_only_to_integers(values, expected_m):
    Path("camera.json").write_text(json.dumps(CAMERA | {"depth_scale": 0.00025}))
    frame = read_frame(RGB, np.full((48, 64), values), FrameReadOptions("camera.json"))
    assert frame.depth_m[0, 0] == expected_m


def test_unit_of_the_camera_is_not_assumed():
    frame = read_frame(RGB, np.full((48, 64), 4000, np.uint16), FrameReadOptions(CAMERA | {"depth_unit": "0.1mm"}))
    assert not frame.is_unit_assumed


@pytest.mark.parametrize("origin", ["measured", "estimated"])
@pytest.mark.parametrize("scale", [1, 40])  # a PNG and a TIFF
def test_written_file_states_its_origin_and_unit(origin, scale):
    path, _ = write_depth(Path("depth"), scale * RAMP_M, origin)
    frame = read_frame(RGB, path)
    assert frame.depth_origin == origin
    assert not frame.is_unit_assumed


def test_written_file_is_not_oriented_again():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    path, _ = write_depth(Path("depth"), RAMP_M)
    frame = read_frame(save_image(Path("rgb.jpg"), RGB, exif=exif), path)
    np.testing.assert_allclose(frame.depth_m, RAMP_M, atol=0.001)


def test_written_file_is_rejected_in_another_unit():
    path, _ = write_depth(Path("depth"), RAMP_M)
    with pytest.raises(DepthfuseError, match="written by depthfuse in mm"):
        read_depth(path, "1/5000m")


def test_written_relative_depth_is_not_read_as_meters():
    path, _ = write_depth(Path("depth"), RAMP_M, "relative")
    with pytest.raises(DepthfuseError, match="relative depth"):
        read_depth(path)


def test_another_tools_description_states_no_unit():
    path = save_image(Path("depth.tiff"), RAMP_M, description="depth of frame 7")
    assert read_frame(RGB, path).is_unit_assumed


def test_frame_outside_the_limits_has_readings():
    frame = read_frame(RGB, RAMP_M, FrameReadOptions(depth_format=DepthFormat(max_m=0.6)))
    assert not frame.depth_m.any()
    assert has_depth_readings(frame)


@pytest.mark.parametrize(("valid_count", "expected"), [(0, False), (1, False), (15, True)])
def test_a_few_valid_pixels_are_no_readings(valid_count, expected):
    depth_m = np.zeros_like(RAMP_M)
    depth_m[7, :valid_count] = 2
    assert has_depth_readings(read_frame(RGB, depth_m)) == expected
