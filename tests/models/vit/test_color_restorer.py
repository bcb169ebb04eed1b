"""Tests of the fusion of depth into the backbone's input, and of the color failures that training simulates."""

import numpy as np
import pytest
import skimage.data
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from depthfuse.evaluation.lighting import simulate_low_light
from depthfuse.models.vit.backbone_loader import load_backbone
from depthfuse.models.vit.color_restorer import PRETRAINED_WEIGHTS_PATH, ColorRestorer, detect_color_failure
from depthfuse.training.color_degradation import degrade_color

SIZE = (168, 252)


def resize_image(rgb):
    return F.interpolate(torch.from_numpy(rgb).permute(2, 0, 1)[None].float(), SIZE, mode="bilinear", antialias=True)


def correlate_images(first, second):
    return np.corrcoef(first.mean(1).flatten(), second.mean(1).flatten())[0, 1]


@pytest.fixture(scope="module")
def restorer():
    module = ColorRestorer().eval().requires_grad_(False)
    module.load_state_dict(load_file(PRETRAINED_WEIGHTS_PATH))
    return module


@pytest.fixture(scope="module")
def photo():
    """Return a real photo, on which the restorer was not trained, its simulated low light, and its depth."""
    rgb, _, disparity = skimage.data.stereo_motorcycle()
    depth_m = torch.from_numpy(np.nan_to_num(192 / (disparity + 31)))[None, None]
    return resize_image(rgb), resize_image(simulate_low_light(rgb)), F.interpolate(depth_m, SIZE)


@pytest.mark.parametrize(
    ("background", "object_width", "depth_m", "expected"),
    [
        pytest.param(0, 0, 1, True, id="black"),
        pytest.param(50, 0, 0, True, id="dark without depth"),
        pytest.param(0, 28, 1, False, id="lit object on a black belt"),
        pytest.param(255, 28, 1, True, id="glare"),
        pytest.param(255, 28, 0, False, id="photo with a white background"),
    ],
)
def test_color_failure_detection(background, object_width, depth_m, expected):
    rgb = torch.full((1, 3, *SIZE), float(background))
    rgb[..., :object_width] = 150
    assert detect_color_failure(rgb, torch.full((1, 1, *SIZE), depth_m)).item() == expected


def test_only_the_dark_image_of_a_batch_changes(restorer, photo):
    rgb, dark_rgb, depth_m = photo
    batch = torch.cat([rgb, dark_rgb])
    restored, is_restored = restorer(batch, depth_m.repeat(2, 1, 1, 1))
    assert is_restored.tolist() == [False, True]
    assert (restored != batch).flatten(1).any(1).tolist() == [False, True]


@pytest.mark.parametrize("is_black", [False, True], ids=["low light", "black"])
def test_restoration_brings_the_tokens_closer_to_those_of_the_photo(restorer, photo, real_backbone, is_black):
    rgb, dark_rgb, depth_m = photo
    failed_rgb = 0 * dark_rgb if is_black else dark_rgb
    backbone, _ = load_backbone(str(real_backbone))
    images = torch.cat([rgb, failed_rgb, restorer(failed_rgb, depth_m)[0]])
    expected, failed, restored = backbone.forward_frozen(images, backbone.block_count)[:, -1, 1:]
    assert F.cosine_similarity(restored, expected).mean() > F.cosine_similarity(failed, expected).mean()


def test_black_image_shows_an_object_that_only_depth_has(restorer):
    depth_m = torch.full((1, 1, *SIZE), 3.0)
    depth_m[..., 60:110, 100:150] = 2
    restored, _ = restorer(torch.zeros(1, 3, *SIZE), depth_m)
    row_gradients = restored[0, :, 85, 20:-20].mean(0).diff().abs()
    assert min(abs(20 + row_gradients.argmax() - edge) for edge in (100, 150)) <= 5


def test_restoration_does_not_depend_on_the_depth_unit(restorer, photo):
    _, dark_rgb, depth_m = photo
    torch.testing.assert_close(restorer(dark_rgb, 1000 * depth_m)[0], restorer(dark_rgb, depth_m)[0], atol=0.1, rtol=0)


@pytest.mark.parametrize(("has_depth", "expected_range"), [(True, (0.15, 0.45)), (False, (0, 0))])
def test_color_is_removed_only_from_frames_with_depth(photo, has_depth, expected_range):
    rgb = photo[0][0, :, ::3, ::3].byte()
    degraded = [degrade_color(rgb, has_depth, np.random.default_rng(seed)) for seed in range(60)]
    is_black = [
        not image.any() or abs(correlate_images(image[None].float(), rgb[None].float())) < 0.1 for image in degraded
    ]
    assert expected_range[0] <= np.mean(is_black) <= expected_range[1]
