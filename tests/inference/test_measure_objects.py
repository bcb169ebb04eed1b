"""`measure_objects`, on another detector's boxes and masks."""

import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from depthfuse import Camera, DepthfuseError, measure_objects

CAMERA = Camera(100, 100, 59.5, 44.5, 120, 90)
BOXES = [[70, 50, 100, 70], [10, 20, 50, 40]]
MASKS = np.zeros((2, 90, 120), bool)
MASKS[0, 50:70, 70:100] = True
MASKS[1, 20:40, 10:50] = True
DEPTH_MM = np.select(list(MASKS), [2000, 1000], 4000).astype(np.uint16)


def get_distances_m(objects):
    return [item.distance_m for item in objects]


@pytest.mark.parametrize(
    "values",
    [
        BOXES,
        np.float32(BOXES),
        torch.tensor(BOXES),
        MASKS,
        list(MASKS),
        MASKS * np.uint8(255),
        0.3 + torch.tensor(MASKS) * 0.6,
        MASKS[:, None],
    ],
    ids=["box list", "box array", "box tensor", "bool", "mask list", "uint8", "float tensor", "channel axis"],
)
def test_each_input_form_gives_the_meters(values):
    first, second = measure_objects(values, DEPTH_MM, camera=CAMERA)
    assert first.position_m == pytest.approx((0.5, 0.3, 2))
    assert second.size_m == pytest.approx((0.4, 0.2))
    assert second.box_3d.extent_m == pytest.approx((0.4, 0.2, 0), abs=0.015)
    assert second.box == (10, 20, 50, 40)


def test_empty_and_outside_boxes_preserve_the_order():
    boxes = [[5.5, 5, 5.5, 20], BOXES[0], [130, 0, 150, 20], [-40, -40, -10, -10], BOXES[1]]
    assert get_distances_m(measure_objects(boxes, DEPTH_MM)) == [None, 2, None, None, 1]


def test_box_beyond_the_image_bounds_is_clipped():
    assert get_distances_m(measure_objects([[-15, 20, 30, 40]], DEPTH_MM[:, 20:])) == [1]


@pytest.mark.parametrize(("scale", "is_warned"), [(1, False), (2, True)])
def test_boxes_of_a_larger_image_log_a_warning(caplog, scale, is_warned):
    measure_objects(np.multiply(BOXES, scale), DEPTH_MM)
    assert ("outside the 120x90 `depth`" in caplog.text) == is_warned


def test_overlapping_masks_are_used_as_given():
    _, both = measure_objects([MASKS[0], MASKS[0] | MASKS[1]], DEPTH_MM)
    np.testing.assert_array_equal(both.mask.expand_to(DEPTH_MM.shape), MASKS[0] | MASKS[1])


@pytest.mark.parametrize("valid_rows", [np.s_[:], np.s_[1::2]], ids=["dense", "odd rows"])
def test_large_mask_gives_the_median_of_a_slope(valid_rows):
    depth_m = np.zeros((900, 900), np.float32)
    depth_m[valid_rows] = np.linspace(1, 1.2, 900)
    (item,) = measure_objects(np.ones((1, 900, 900)), depth_m)
    assert item.distance_m == pytest.approx(1.1, abs=0.005)


def test_empty_mask_preserves_the_order():
    assert get_distances_m(measure_objects([np.zeros((90, 120)), MASKS[1]], DEPTH_MM, camera=CAMERA)) == [None, 1]


@pytest.mark.parametrize("values", [[], np.zeros((0, 4)), np.zeros((0, 64, 64))], ids=["list", "boxes", "masks"])
def test_no_input_gives_no_objects(values):
    assert measure_objects(values, DEPTH_MM) == []


def test_depth_file_is_read_in_the_stated_unit(tmp_path):
    cv2.imwrite(tmp_path / "depth.png", DEPTH_MM)
    assert get_distances_m(measure_objects(BOXES, tmp_path / "depth.png", depth_unit="0.25mm")) == [0.5, 0.25]


def test_object_outside_the_depth_limits_has_no_distance():
    assert get_distances_m(measure_objects(BOXES, DEPTH_MM, max_depth=1.5)) == [None, 1]


def test_to_robot_transforms_the_position():
    pose = [[0, 0, 1, 0.1], [-1, 0, 0, 0], [0, -1, 0, 0.5], [0, 0, 0, 1]]
    item, _ = measure_objects(BOXES, DEPTH_MM, camera=CAMERA, to_robot=pose)
    assert item.robot_position_m == pytest.approx((2.1, -0.5, 0.2))


def test_depth_is_registered_to_the_color_camera():
    intrinsics = {"fx": 100, "fy": 100, "cx": 59.5, "cy": 44.5, "width": 120, "height": 90}
    depth_to_color = [[1, 0, 0, 0.3], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]  # 30 pixels at 1 m
    camera = {"color": intrinsics, "depth": intrinsics, "depth_to_color": depth_to_color, "aligned": False}
    (item,) = measure_objects([np.roll(MASKS[1], 30, axis=1)], DEPTH_MM, camera=camera)
    assert item.distance_m == 1


def test_background_at_the_outline_does_not_move_the_median():
    depth_m = np.full((90, 120), 4, np.float32)
    depth_m[20:40, 10:50] = np.linspace(1, 1.2, 40)
    mask = cv2.dilate(MASKS[1].view(np.uint8), np.ones((5, 5), np.uint8))  # a quarter of it is background
    (item,) = measure_objects([mask], depth_m)
    assert item.distance_m == pytest.approx(1.1, abs=0.006)
    assert item.depth_range_m == pytest.approx((1, 1.2), abs=0.006)


@pytest.mark.parametrize(("valid_row_count", "expected_m"), [(0, None), (5, 1)])
def test_mask_is_measured_from_its_valid_pixels(valid_row_count, expected_m):
    depth_mm = DEPTH_MM.copy()
    depth_mm[20 + valid_row_count : 40] = 0
    (item,) = measure_objects(MASKS[1:], depth_mm)
    assert item.distance_m == expected_m
    assert item.valid_share == valid_row_count / 20


@settings(max_examples=40)
@given(st.integers(0, 999), st.sampled_from([1, 2, 5, 40]), st.sampled_from([1, 3, 40]))
def test_any_mask_gives_a_rotation_or_no_box(seed, height, width):
    rng = np.random.default_rng(seed)
    mask = np.zeros((90, 120), bool)
    mask[:height, -width:] = rng.random((height, width)) < 0.8
    depth_m = rng.choice(np.float32([0, 1, 1.01, 60]), mask.shape, p=rng.dirichlet(np.ones(4)))
    (item,) = measure_objects([mask], depth_m, camera=CAMERA, depth_unit="m")
    assert item.box_3d is None or np.linalg.det(item.box_3d.rotation) == pytest.approx(1)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (np.zeros((1, 96, 128)), {}, "masks of 128x96, but `depth` is 120x90"),
        (MASKS[0], {}, r"shape \(90, 120\)"),
        ([[10, 20, 50, 40, 0.9, 3]], {}, r"shape \(1, 6\)"),
        ([BOXES[0], [70, 50, 30, 20]], {}, r"\[1\]` is \[70, 50, 30, 20\]"),
        ([[0, 0, np.nan, 5]], {}, "finite"),
        ([[0.1, 0.2, 0.5, 0.6]], {}, "normalized"),
        ([[-0.01, 0.2, 1.02, 0.6]], {}, "normalized"),
        (BOXES, {"camera": CAMERA.scale_to(240, 180)}, "`camera` is 240x180 and `depth` is 120x90"),
        (BOXES, {"to_robot": np.eye(4)}, "require `camera`"),
    ],
)
def test_invalid_input_is_rejected(values, options, message):
    with pytest.raises(DepthfuseError, match=message):
        measure_objects(values, DEPTH_MM, **options)


def test_implausible_assumed_unit_is_rejected():
    with pytest.raises(DepthfuseError, match="depth_unit"):
        measure_objects(BOXES, DEPTH_MM.astype(np.float32))


def test_no_runtime_is_imported():
    code = (
        "import sys, depthfuse; depthfuse.measure_objects([[0, 0, 2, 2]], [[900, 901], [902, 903]], camera=60); "
        "print(sorted({'torch', 'onnxruntime'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
