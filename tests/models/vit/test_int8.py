"""Calibration keeps int8 accurate for a backbone with outliers, in a model's graph and in the feature cache."""

import numpy as np
import pytest
import torch
from scenes import generate_scene
from torch.nn import functional as F

from depthfuse.models.vit import frozen_encoder, onnx_blocks
from depthfuse.models.vit.backbone import VitBackbone
from depthfuse.models.vit.block_weights import BlockCalibration, ChannelSmoothing
from depthfuse.models.vit.frozen_encoder import FrozenBlockEncoder, Int8Blocks
from depthfuse.models.vit.int8_calibration import calibrate_blocks
from depthfuse.models.vit.lora import LoRALinear

BLOCK_COUNT = 4
CHANNELS = 32
OUTLIER_BLOCK = 2
MAX_ERROR = 0.02


@pytest.fixture
def backbone():
    torch.manual_seed(0)
    backbone = VitBackbone(CHANNELS, BLOCK_COUNT, head_count=2, mlp_ratio=4, patch_count=16).requires_grad_(False)
    backbone.positions.normal_()
    backbone.blocks[OUTLIER_BLOCK].attn.proj.weight *= 3  # random attention contributes little to the tokens
    for parameter in backbone.blocks.parameters():
        if parameter.ndim == 1:
            parameter += 0.1 * torch.randn_like(parameter)
    return backbone


@pytest.fixture(scope="module")
def rgb():
    return torch.stack([torch.from_numpy(generate_scene(seed).rgb) for seed in (0, 1)]).permute(0, 3, 1, 2).float()


def plant_outlier_channel(backbone, layer_name):
    """Multiply input channel 3 of one linear layer by 300, without changing the block's result."""
    block = backbone.blocks[OUTLIER_BLOCK]
    source, index = {
        "attn.qkv": (block.norm1, 3),
        "attn.proj": (block.attn.qkv, 2 * CHANNELS + 3),
        "mlp.fc1": (block.norm2, 3),
    }[layer_name]
    source.weight[index] *= 300
    source.bias[index] *= 300
    block.get_submodule(layer_name).weight[:, 3] /= 300


def plant_outlier_token(backbone):
    """Make one hidden unit exceed 1,000 for the class token, and be 0 for the other tokens."""
    backbone.class_token[0, 0, 5] = 1000
    block = backbone.blocks[OUTLIER_BLOCK]
    block.norm2.weight[5] = 1
    block.mlp.fc1.weight[0] = 0
    block.mlp.fc1.weight[0, 5] = 1000
    block.mlp.fc1.bias[0] = -4300


def plant_outliers(backbone, location):
    if location == "token":
        plant_outlier_token(backbone)
    else:
        plant_outlier_channel(backbone, location)


def compute_int8_error(backbone, rgb, block_count=BLOCK_COUNT):
    """Return the root mean square difference between the normalized patch tokens in int8 and in fp32."""
    actual = Int8Blocks(backbone, block_count)(rgb)[:, :, 1:]
    expected = backbone.forward_frozen(rgb, block_count)[:, :, 1:]
    assert actual.shape == expected.shape
    return F.mse_loss(F.layer_norm(actual, (CHANNELS,)), F.layer_norm(expected, (CHANNELS,))).sqrt()


@pytest.mark.parametrize("location", ["attn.qkv", "attn.proj", "mlp.fc1", "token"])
def test_outliers_stay_accurate_with_calibration(backbone, rgb, location):
    plant_outliers(backbone, location)
    assert compute_int8_error(backbone, rgb) < MAX_ERROR


@pytest.mark.parametrize("location", ["attn.qkv", "attn.proj", "mlp.fc1", "token"])
def test_outliers_are_inaccurate_without_calibration(backbone, rgb, location, monkeypatch):
    identity = ChannelSmoothing(np.zeros(CHANNELS, np.float32), np.ones(CHANNELS, np.float32))
    granularities = dict.fromkeys(["qkv", "proj", "fc1", "fc2"], "tensor")
    calibration = BlockCalibration(identity, identity, identity, granularities)
    monkeypatch.setattr(onnx_blocks, "calibrate_blocks", lambda _, block_count: [calibration] * block_count)
    plant_outliers(backbone, location)
    assert compute_int8_error(backbone, rgb) > 2 * MAX_ERROR


def test_only_the_block_with_an_outlier_token_gets_token_scales(backbone):
    plant_outlier_token(backbone)
    granularities = [calibration.granularities["fc2"] for calibration in calibrate_blocks(backbone, BLOCK_COUNT)]
    assert granularities == ["tensor", "tensor", "token", "tensor"]


def test_an_mlp_with_an_outlier_unit_in_all_tokens_stays_in_fp32(backbone):
    mlp = backbone.blocks[OUTLIER_BLOCK].mlp
    mlp.fc1.bias[0] = 1000
    mlp.fc2.weight[:, 0] = 0
    assert calibrate_blocks(backbone, BLOCK_COUNT)[OUTLIER_BLOCK].granularities.keys() == {"qkv", "proj"}


@pytest.mark.parametrize("block_count", [1, 2, 3])
def test_levels_of_fewer_blocks_match_fp32(backbone, rgb, block_count):
    assert compute_int8_error(backbone, rgb, block_count) < MAX_ERROR


def test_unmerged_adapters_are_applied(backbone, rgb):
    backbone.add_adapters(2, rank=2)
    backbone.requires_grad_(False)
    for module in backbone.modules():
        if isinstance(module, LoRALinear):
            module.up.weight.normal_(std=0.3)
    assert compute_int8_error(backbone, rgb) < MAX_ERROR


@pytest.mark.parametrize("granularities", [{"qkv": "tensor"}, {"qkv": "tensor", "fc1": "tensor", "fc2": "token"}])
def test_stored_calibration_keeps_the_granularities(backbone, granularities):
    calibration = calibrate_blocks(backbone, 1)[0]._replace(granularities=granularities)
    assert BlockCalibration.from_state(calibration.to_state()).granularities == granularities


def test_smoothing_of_constant_channels_fits_float16(backbone):
    backbone.blocks[0].norm1.weight[1:] = 0
    backbone.blocks[0].norm1.bias[1:] = 0
    stored = BlockCalibration.from_state(calibrate_blocks(backbone, 1)[0].to_state())
    assert np.isfinite(1 / stored.qkv.scale * stored.qkv.scale).all()


def test_black_image_stays_accurate(backbone, rgb):
    assert compute_int8_error(backbone, 0 * rgb) < MAX_ERROR


def test_features_do_not_depend_on_the_batch(backbone, rgb):
    blocks = Int8Blocks(backbone, BLOCK_COUNT)
    assert torch.equal(blocks(rgb)[1:], blocks(rgb[1:]))


@pytest.mark.parametrize(("has_bfloat16", "expected_key_count"), [(False, 2), (True, 1)])
def test_int8_has_its_own_cache_key_unless_bfloat16_is_used(backbone, monkeypatch, has_bfloat16, expected_key_count):
    monkeypatch.setattr(frozen_encoder, "supports_bfloat16", lambda _: has_bfloat16)
    encoders = [FrozenBlockEncoder(backbone, "", BLOCK_COUNT, (6, 8), allows_int8) for allows_int8 in (False, True)]
    assert len({encoder.key_prefix for encoder in encoders}) == expected_key_count
