"""The distance, position and size of objects, in scenes with known geometry."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from depthfuse import Camera, Prediction
from depthfuse.inference.object_geometry import measure_object
from depthfuse.inference.object_measurement import create_objects
from depthfuse.structures import Category, Detections, Frame

CAMERA = Camera(fx=500, fy=500, cx=319.5, cy=239.5, width=640, height=480)
BOX = (200, 140, 400, 340)
ROWS, COLUMNS = np.mgrid[:480, :640]
RADIUS = np.hypot(ROWS - 239.5, COLUMNS - 299.5)  # from the center of BOX
DISC = RADIUS < 100
RING = DISC & (RADIUS > 85)

with_and_without_mask = pytest.mark.parametrize("has_mask", [False, True])


def render_depth(*surfaces, background_m=4.0):
    """Return a depth map with 0.4% noise. Each surface is (pixels, meters), and covers those before it."""
    depth_m = np.full((480, 640), background_m, np.float32)
    for pixels, distance_m in surfaces:
        depth_m[pixels] = distance_m
    return depth_m * np.random.default_rng(0).normal(1, 0.004, depth_m.shape).astype(np.float32)


def measure_with_mask(box, depth_m, mask):
    """Return the object of class 1 in `box`, and its pixels."""
    prediction = Prediction(mask, ["wall", "thing"], None, ["thing"], depth_m, "measured")
    detections = Detections(np.float32([box]), np.int64([0]), np.float32([1]))
    frame = Frame(np.empty((*depth_m.shape, 3), np.uint8), depth_m, CAMERA)
    (detection,) = create_objects(detections, [Category(1, "thing")], prediction, frame, None)
    return detection, prediction.pixels(detection)


def measure_scene(depth_m, has_mask=False, class_pixels=DISC, box=BOX):
    """Return the object in `box` and its pixels. The mask is `class_pixels` dilated, to be as coarse as a model's."""
    mask = cv2.dilate(class_pixels.view(np.uint8), np.ones((9, 9), np.uint8)).astype(np.int32) if has_mask else None
    return measure_with_mask(box, depth_m, mask)


def compute_iou(first_mask, second_mask):
    return (first_mask & second_mask).sum() / (first_mask | second_mask).sum()


@with_and_without_mask
@pytest.mark.parametrize("background_m", [4.0, 1.3, 0.0])
def test_ring_is_separated_from_the_background(has_mask, background_m):
    detection, pixels = measure_scene(render_depth((RING, 1), background_m=background_m), has_mask)
    assert detection.distance_m == pytest.approx(1, abs=0.005)
    assert detection.position_m == pytest.approx((-0.04, 0, 1), abs=0.01)
    assert detection.size_m == pytest.approx((0.4, 0.4), abs=0.02)
    assert compute_iou(pixels, RING) > 0.98


@pytest.mark.parametrize("offsets", [COLUMNS - 300, 240 - ROWS], ids=["wall", "floor"])
@pytest.mark.parametrize("degrees", [15, 45, 60])
def test_thin_ring_is_separated_from_a_slanted_background(offsets, degrees):
    background_m = np.float32(4 / (1 - np.tan(np.radians(degrees)) * offsets.clip(-200, 200) / 500))
    detection, _ = measure_scene(render_depth((DISC & (RADIUS > 95), 1), background_m=background_m))
    assert detection.distance_m == pytest.approx(1, abs=0.01)


def test_ring_with_invalid_depth_has_no_distance():
    detection, _ = measure_scene(render_depth((DISC & (RADIUS > 90), 0)))
    assert detection.distance_m is None


@with_and_without_mask
@pytest.mark.parametrize(
    "occluder",
    [abs(ROWS - 240) < 30, abs(ROWS - COLUMNS + 60) < 25, DISC & (abs(ROWS - COLUMNS + 60) < 15)],
    ids=["horizontal", "diagonal", "inside the box"],
)
def test_thin_occluder_is_excluded(has_mask, occluder):
    unoccluded, _ = measure_scene(render_depth((DISC, 0.8)), has_mask)
    occluded, pixels = measure_scene(render_depth((DISC, 0.8), (occluder, 0.6)), has_mask)
    assert occluded.position_m == pytest.approx(unoccluded.position_m, abs=0.01)
    assert occluded.distance_m == pytest.approx(0.8, abs=0.002)
    assert compute_iou(pixels, DISC & ~occluder) > 0.98


@with_and_without_mask
def test_overlapping_objects_of_one_class_are_separated(has_mask):
    front, back = np.zeros((2, 480, 640), bool)
    front[180:400, 250:480] = True  # covers most of the other object's box
    back[140:340, 200:400] = True
    depth_m = render_depth((back, 2), (front, 1.5))
    for box, expected_pixels, expected_m in ((BOX, back & ~front, 2), ((250, 180, 480, 400), front, 1.5)):
        detection, pixels = measure_scene(depth_m, has_mask, front | back, box)
        assert detection.distance_m == pytest.approx(expected_m, abs=0.02)
        assert compute_iou(pixels, expected_pixels) >= 0.98


@with_and_without_mask
@pytest.mark.parametrize("occluders", [[], [(abs(ROWS - 240) < 3, 0.6)]], ids=["unoccluded", "occluded"])
@pytest.mark.parametrize("slant", [1, np.float32(200 / (ROWS + 50))], ids=["wall", "floor"])
def test_object_with_invalid_depth_has_no_geometry(has_mask, occluders, slant):
    detection, _ = measure_scene(render_depth((DISC, 0), *occluders) * slant, has_mask)
    assert detection.distance_m is None
    assert detection.position_m is None
    assert detection.size_m is None
    assert detection.valid_share < 0.05


@with_and_without_mask
@pytest.mark.parametrize(
    ("invalid_pixels", "expected_fraction"),
    [(DISC & (COLUMNS < 300), 0.5), (np.random.default_rng(1).random(DISC.shape) > 0.12, 0.12)],
    ids=["left half", "scattered"],
)
def test_invalid_pixels_change_only_the_valid_fraction(has_mask, invalid_pixels, expected_fraction):
    detection, _ = measure_scene(render_depth((DISC, 2), (invalid_pixels, 0)), has_mask)
    assert detection.valid_share == pytest.approx(expected_fraction, rel=0.25)
    assert detection.position_m == pytest.approx((-0.08, 0, 2), abs=0.05)


@with_and_without_mask
def test_object_coplanar_with_the_wall_has_its_distance(has_mask):
    occluder = (ROWS > 280) & (COLUMNS > 340)
    detection, _ = measure_scene(render_depth((occluder, 1)), has_mask)
    assert detection.distance_m == pytest.approx(4, abs=0.02)


@with_and_without_mask
def test_few_valid_pixels_in_an_invalid_box_give_no_distance(has_mask):
    depth_m = render_depth(((ROWS == 240) & (abs(COLUMNS - 300) < 4), 0.72), background_m=0)
    detection, _ = measure_scene(depth_m, has_mask, box=(254, 198, 346, 281))
    assert detection.distance_m is None
    assert detection.valid_share == pytest.approx(7 / 7636, abs=0.002)


def test_position_and_size_are_undistorted():
    camera = Camera(500, 500, 319.5, 239.5, 640, 480, distortion=(-0.35, 0.14, 0, 0, 0))
    corners_m = np.array([[1.0, -0.4, 3], [1.8, -0.4, 3], [1.8, 0.6, 3], [1.0, 0.6, 3]])
    outline_m = np.linspace(corners_m, np.roll(corners_m, -1, axis=0), 20, axis=1).reshape(-1, 3)
    matrix = np.array([[500, 0, 319.5], [0, 500, 239.5], [0, 0, 1]])
    outline = cv2.projectPoints(outline_m, np.zeros(3), np.zeros(3), matrix, np.array(camera.distortion))[0]
    depth_m = cv2.fillPoly(render_depth(background_m=6), [np.rint(outline).astype(np.int32)], 3)
    x, y, width, height = cv2.boundingRect((depth_m == 3).view(np.uint8))
    geometry = measure_object((x, y, x + width, y + height), depth_m, camera=camera)
    assert geometry.position_m == pytest.approx((1.4, 0.1, 3), abs=0.02)
    assert geometry.size_m == pytest.approx((0.8, 1.0), abs=0.04)


def test_oversized_box_does_not_change_the_geometry():
    detection, _ = measure_scene(render_depth((DISC, 2)), box=(170, 130, 410, 380))
    assert detection.position_m == pytest.approx((-0.08, 0, 2), abs=0.03)
    assert detection.size_m == pytest.approx((0.8, 0.8), abs=0.03)


@given(st.lists(st.floats(0, 1), min_size=4, max_size=4), st.integers(0, 99), st.booleans())
def test_distance_is_none_or_the_depth_of_an_object_pixel(coordinates, seed, has_mask):
    rng = np.random.default_rng(seed)
    blocks_m = rng.choice(np.float32([0, 0.3, 1, 1.01, 90]), (7, 9), p=rng.dirichlet(np.ones(5)))
    depth_m = blocks_m.repeat(9, 0).repeat(9, 1)
    corners = np.sort(np.reshape(coordinates, (2, 2)), axis=0) * (81, 63)
    mask = rng.integers(0, 2, depth_m.shape) if has_mask else None
    detection, pixels = measure_with_mask(tuple(corners.ravel().tolist()), depth_m, mask)
    assert 0 <= detection.valid_share <= 1
    if detection.distance_m is not None:
        assert detection.distance_m > 0
        assert detection.distance_m in depth_m[pixels]
