"""Simulates low light and a black image. It is only for scoring: an import contract keeps it from training code.

Low light is defined at the image's full resolution, with `rgb` in 0..255:

    electrons = rng.poisson((rgb / 255) ** 2.2 * 0.02 * 400) + 2 * rng.standard_normal(rgb.shape)
    dark_rgb = np.round(np.clip(electrons / 400, 0, 1) ** (1 / 2.2) * 255)

An output value depends only on its input value, so it is drawn from a table of that distribution's quantiles.
"""

import zlib
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import DepthfuseError
from depthfuse.options.choices import Lighting
from depthfuse.structures import Frame, RgbImage

_GAMMA = 2.2
_EXPOSURE = 0.02
_FULL_WELL_ELECTRONS = 400
_READ_NOISE_ELECTRONS = 2
_MAX_ELECTRON_COUNT = 50  # at the largest mean of 8, a higher count has a probability below 1e-20
_QUANTILE_BITS = 16


def apply_lighting(frame: Frame, lighting: Lighting) -> Frame:
    """Return `frame` with its image under `lighting`. Its depth and its annotations are unchanged."""
    if lighting == "original":
        return frame
    return replace(frame, rgb=simulate_low_light(frame.rgb) if lighting == "low" else np.zeros_like(frame.rgb))


def reject_precomputed_inputs(lightings: Collection[Lighting], *, has_precomputed_inputs: bool) -> None:
    """Raise DepthfuseError if a lighting is simulated for a model with inputs that other tools derived from RGB."""
    if has_precomputed_inputs and any(lighting != "original" for lighting in lightings):
        raise DepthfuseError(
            "--lighting cannot be applied to precomputed depth maps, proposals or optical flow, which were computed "
            "from the original images. Omit --lighting, or use a model without such inputs."
        )


def simulate_low_light(rgb: RgbImage) -> RgbImage:
    """Return `rgb` in low light. The pixels seed the noise, so an image always gives the same result."""
    rng = np.random.default_rng(zlib.crc32(np.ascontiguousarray(rgb).data))
    table_indices = rgb.astype(np.intp) << _QUANTILE_BITS
    table_indices |= rng.integers(2**_QUANTILE_BITS, size=rgb.shape, dtype=np.uint16)
    return _build_quantile_table().take(table_indices)


@cache
def _build_quantile_table() -> NDArray[np.uint8]:
    """Return the (256 input values, quantiles) output values of low light."""
    levels = np.arange(256)
    counts = np.arange(_MAX_ELECTRON_COUNT + 1)
    means = (levels[:, None] / 255) ** _GAMMA * _EXPOSURE * _FULL_WELL_ELECTRONS
    factorials = counts.clip(min=1).cumprod(dtype=float)
    count_probabilities = np.exp(-means) * means**counts / factorials  # (input value, count)
    upper_limits = ((levels + 0.5) / 255) ** _GAMMA * _FULL_WELL_ELECTRONS  # of each output value, in electrons
    compute_noise_cdf = np.vectorize(NormalDist(sigma=_READ_NOISE_ELECTRONS).cdf)
    cumulative = count_probabilities @ compute_noise_cdf(upper_limits - counts[:, None])
    quantile_counts = np.diff(np.round(cumulative * 2**_QUANTILE_BITS).astype(np.intp), prepend=0)
    return np.stack([levels.astype(np.uint8).repeat(row) for row in quantile_counts])
