"""Which images have usable color."""

import numpy as np
import pytest

from depthfuse.evaluation.lighting import simulate_low_light
from depthfuse.inference.demo import load_sample_pair
from depthfuse.io.exposure import classify_exposure


@pytest.fixture(scope="module")
def photo():
    return load_sample_pair()[0]


def draw_square(background, foreground, side):
    image = np.full((480, 640, 3), background, np.uint8)
    image[200 : 200 + side, 300 : 300 + side] = foreground
    return image


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        pytest.param(lambda rgb: rgb, "normal", id="photo"),
        pytest.param(lambda rgb: rgb[..., 1], "normal", id="grayscale"),
        pytest.param(simulate_low_light, "poor", id="low light"),
        pytest.param(lambda rgb: rgb // 30, "unusable", id="nearly black"),
        pytest.param(np.zeros_like, "unusable", id="black"),
        pytest.param(lambda rgb: 255 - rgb // 40, "unusable", id="glare"),
    ],
)
def test_exposure_of_a_photo(photo, transform, expected):
    assert classify_exposure(transform(photo)) == expected


def test_noise_of_a_covered_lens_is_not_content():
    noise = np.random.default_rng(0).normal(20, 12, (480, 640, 3))
    assert classify_exposure(noise.clip(0, 255).astype(np.uint8)) == "unusable"


@pytest.mark.parametrize(("background", "foreground"), [(255, 100), (0, 200)])
def test_small_product_on_a_plain_background_is_usable(background, foreground):
    assert classify_exposure(draw_square(background, foreground, side=50)) == "normal"


@pytest.mark.parametrize(
    ("background", "foreground", "side"),
    [
        pytest.param(255, 100, 14, id="screw on a light table"),
        pytest.param(0, 200, 14, id="bright speck"),
        pytest.param(0, (0, 0, 90), 200, id="blue fluorescence"),
        pytest.param(255, (255, 255, 200), 200, id="pale yellow on white"),
    ],
)
def test_any_distinct_object_makes_a_plain_image_usable(background, foreground, side):
    assert classify_exposure(draw_square(background, foreground, side)) == "poor"


def test_hot_pixels_are_not_content():
    assert classify_exposure(draw_square(0, 255, side=2)) == "unusable"
