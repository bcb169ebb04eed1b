"""Measures a backbone's activations on a few photos, to decide how each linear layer runs in int8.

Outlier channels are rescaled, as in SmoothQuant (Xiao et al., 2023), which the adjacent weights absorb. Outlier tokens
require a scale for each token, or else fp32. Both take time, so they are used only where the error requires them.
"""

from functools import cache
from typing import cast

import torch
from timm.layers import Attention
from torch import Tensor, nn
from torch.nn import functional as F

from depthfuse.models.vit.backbone import VitBackbone
from depthfuse.models.vit.block_weights import Affine, BlockCalibration, BlockWeights, ChannelSmoothing
from depthfuse.models.vit.config import VIT_GRID
from depthfuse.models.vit.pretrained_weights import LAYER_NORM_EPSILON
from depthfuse.nn.preprocessing import resize_rgb_input
from depthfuse.onnx_graph.quantization import MIN_TOKEN_SCALE, Granularity

_GRID = (14, 18)
_DARK_GAIN = 0.05
_MIN_RELATIVE_RANGE = 0.25  # of the median channel, because a channel may vary more in other images
_MAX_SMOOTHING = 2**14  # offsets and scales are stored in float16
# The rounding error that a layer may add to a typical token, as `_estimate_error` defines it.
_MAX_TENSOR_ERROR = 0.04  # with one scale for all tokens
_MAX_INT8_ERROR = 0.06


def calibrate_blocks(backbone: VitBackbone, block_count: int) -> list[BlockCalibration]:
    """Return the calibration of the first `block_count` blocks of `backbone`, which must be on the CPU."""
    calibrations = []
    with torch.no_grad():
        tokens = backbone.embed_patches(_load_images())
        for block in backbone.blocks[:block_count]:
            calibration, tokens = _calibrate_block(read_block_weights(block), get_head_count(block), tokens)
            calibrations.append(calibration)
    return calibrations


def read_block_weights(block: nn.Module) -> BlockWeights:
    """Return the weights of timm's `block`, with its adapters merged. `block` is not modified."""
    # A `LoRALinear` holds its frozen layer as `base`.
    state = {key.replace(".base.", "."): value.numpy() for key, value in block.state_dict().items()}
    return BlockWeights.from_state(state)


def get_head_count(block: nn.Module) -> int:
    """Return the number of attention heads of timm's `block`."""
    return cast(Attention, block.attn).num_heads


@cache
def _load_images() -> Tensor:
    """Return (5, 3, H, W) in 0..255: three photos from scikit-image's wheel, a very dark image and a black one."""
    from skimage import data

    photos = (data.stereo_motorcycle()[0], data.astronaut(), data.coffee())
    images = [resize_rgb_input(torch.from_numpy(photo), _GRID, VIT_GRID) for photo in photos]
    return torch.cat([*images, (_DARK_GAIN * images[0]).round(), torch.zeros_like(images[0])])


def _calibrate_block(weights: BlockWeights, head_count: int, tokens: Tensor) -> tuple[BlockCalibration, Tensor]:
    """Run a block on the (images, tokens, channels) `tokens`. Return its calibration and its output."""
    # Layer normalization bounds each token, so that smoothing suffices for the layers that follow it.
    granularities: dict[str, Granularity] = {"qkv": "tensor", "fc1": "tensor"}

    qkv_input = _apply_norm(weights.norm1, tokens)
    qkv_output = _apply_linear(weights.qkv, qkv_input)
    query, key, value = qkv_output.unflatten(2, (3, head_count, -1)).permute(2, 0, 3, 1, 4)
    proj_input = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
    tokens = tokens + _apply_linear(weights.proj, proj_input)
    proj = _compute_smoothing(proj_input, weights.proj)
    smoothed_input = (proj_input - torch.from_numpy(proj.offset)) / torch.from_numpy(proj.scale)
    if _estimate_error(smoothed_input, weights.proj.denormalize_inputs(*proj), tokens) <= _MAX_INT8_ERROR:
        granularities["proj"] = "tensor"

    fc1_input = _apply_norm(weights.norm2, tokens)
    fc2_input = F.gelu(_apply_linear(weights.fc1, fc1_input))
    tokens = tokens + _apply_linear(weights.fc2, fc2_input)
    token_scales = fc2_input.amax(2, keepdim=True).clamp(min=MIN_TOKEN_SCALE)
    if _estimate_error(fc2_input, weights.fc2, tokens) <= _MAX_TENSOR_ERROR:
        granularities["fc2"] = "tensor"
    elif _estimate_error(fc2_input, weights.fc2, tokens, token_scales) <= _MAX_INT8_ERROR:
        granularities["fc2"] = "token"
    else:
        del granularities["fc1"]  # `fc2` would amplify its error as much

    qkv = _compute_smoothing(qkv_input, weights.qkv)
    fc1 = _compute_smoothing(fc1_input, weights.fc1)
    return BlockCalibration(qkv, proj, fc1, granularities), tokens


def _apply_norm(layer: Affine, tokens: Tensor) -> Tensor:
    weight, bias = map(torch.from_numpy, layer)
    return F.layer_norm(tokens, tokens.shape[2:], weight, bias, LAYER_NORM_EPSILON)


def _apply_linear(layer: Affine, inputs: Tensor) -> Tensor:
    weight, bias = map(torch.from_numpy, layer)
    return inputs @ weight + bias


def _compute_smoothing(inputs: Tensor, layer: Affine) -> ChannelSmoothing:
    """Return the smoothing that centers each channel, and balances its range with the magnitude of its weights."""
    offset = inputs.mean((0, 1))
    input_range = _clamp_to_median((inputs - offset).abs().amax((0, 1)))
    # Each output has its own int8 scale, so only the weights' magnitudes within an output matter.
    weight_norm = _clamp_to_median(F.normalize(torch.from_numpy(layer.weight), dim=0).norm(dim=1))
    scale = (input_range / weight_norm).sqrt()
    scale = (scale / scale.median()).clamp(1 / _MAX_SMOOTHING, _MAX_SMOOTHING)
    return ChannelSmoothing(offset.clamp(-_MAX_SMOOTHING, _MAX_SMOOTHING).numpy(), scale.numpy())


def _clamp_to_median(magnitudes: Tensor) -> Tensor:
    """Return `magnitudes`, raised to a positive fraction of their median."""
    return magnitudes.clamp(min=_MIN_RELATIVE_RANGE * magnitudes.median() + 1e-12)


def _estimate_error(inputs: Tensor, layer: Affine, tokens: Tensor, token_scales: Tensor | float = 1.0) -> float:
    """Return the error from rounding `inputs / token_scales` to 8 bits, for the median token of the worst image.

    It is relative to the differences between an image's `tokens`, which include the output of `layer`. In a dark image,
    these differences are much smaller than the tokens themselves.
    """
    minimum, maximum = (inputs / token_scales).flatten(1).aminmax(dim=1)
    step = ((maximum - minimum) / 255)[:, None, None] * token_scales
    error_norm = step / 12**0.5 * torch.from_numpy(layer.weight).norm()  # rounding errors are uniform and independent
    deviations = tokens - tokens.median(dim=1, keepdim=True).values
    return float((error_norm / deviations.norm(dim=2, keepdim=True)).median(dim=1).values.max())
