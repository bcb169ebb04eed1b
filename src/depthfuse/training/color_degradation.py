"""Simulates color that fails: darkness, a black image and glare.

All effects apply to display values at the network's input size. The low light that `eval` scores is another model,
of photon counts at the sensor's resolution.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as transforms

_BLACK_PROBABILITY = 0.3  # if the frame has depth
_GLARE_PROBABILITY = 0.1
_BLUR_PROBABILITY = 0.2
_UNEVEN_LIGHT_PROBABILITY = 0.3


def degrade_color(rgb: Tensor, has_depth: bool, rng: np.random.Generator) -> Tensor:
    """Return the (3, H, W) uint8 image `rgb` after a random failure. It becomes black only if it `has_depth`."""
    image = rgb / 255
    if has_depth and rng.random() < _BLACK_PROBABILITY:
        image = _add_noise(torch.zeros_like(image), rng.choice([0, 0.03]) * rng.random(), rng)
    elif rng.random() < _GLARE_PROBABILITY:
        image = image * rng.uniform(1.5, 4) + rng.uniform(0, 0.7) * _sample_illumination(image, rng)
    else:
        image = _darken_image(image, rng)
    return (255 * image).round().clamp(0, 255).to(torch.uint8)


def _darken_image(image: Tensor, rng: np.random.Generator) -> Tensor:
    """Return `image`, in 0..1, with a low gain, another tone curve, a color cast, a raised black level and noise."""
    if rng.random() < _BLUR_PROBABILITY:
        image = transforms.gaussian_blur(image, [5, 5], rng.uniform(0.3, 1.5, 2).tolist())
    if rng.random() < _UNEVEN_LIGHT_PROBABILITY:
        image = image * _sample_illumination(image, rng)
    gain = _sample_log_uniform(0.04, 0.35, rng)
    color_cast = torch.from_numpy(rng.uniform(0.9, 1.1, (3, 1, 1))).float()
    black_level = rng.uniform(0, 0.06)
    image = gain * color_cast * image ** _sample_log_uniform(0.8, 2, rng) + black_level
    return _add_noise(image, gain * _sample_log_uniform(0.03, 0.35, rng), rng)


def _add_noise(image: Tensor, std: float, rng: np.random.Generator) -> Tensor:
    """Return `image` with Gaussian noise, part of which neighboring pixels share, as after demosaicing."""
    noise = torch.from_numpy(rng.standard_normal(image.shape, np.float32))
    correlated = 3 * F.avg_pool2d(noise, 3, 1, 1)
    return image + std * torch.lerp(noise, correlated, rng.random() ** 2)


def _sample_illumination(image: Tensor, rng: np.random.Generator) -> Tensor:
    """Return a smooth (1, H, W) field in 0..1."""
    control_points = torch.from_numpy(rng.random((1, 1, 3, 3), np.float32)).square()
    field = F.interpolate(control_points, image.shape[1:], mode="bilinear", align_corners=True)[0]
    return field / field.max()


def _sample_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
