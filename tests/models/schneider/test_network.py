"""The paper's networks: their layer sizes, their input encodings, and where the streams are fused."""

import math
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.models import GoogLeNet

from depthfuse import DepthfuseError
from depthfuse.config.recipe import InputSizeOptions
from depthfuse.config.recipe_loader import get_recipe_names, load_recipe
from depthfuse.models.schneider.encodings import AuxiliaryEncoding, DisparityEncoding
from depthfuse.models.schneider.fcn import BilinearConvTranspose

RECIPE_NAMES = [name for name in get_recipe_names() if name.startswith("schneider-")]


def get_nin_shapes(first, second, third):
    """Return the weight shapes of a Network-in-Network on disparity, from its three modules' channel counts."""
    return [
        *((first, 1, 11, 11), (first, first, 1, 1), (first, first, 1, 1)),
        *((second, first, 5, 5), (second, second, 1, 1), (second, second, 1, 1)),
        *((third, second, 3, 3), (third, third, 1, 1), (third, third, 1, 1)),
    ]


class ExpectedLayers(NamedTuple):
    depth_shapes: list
    fusion_shapes: list
    color_input_channels: int | None  # None without a color stream
    head_channels: list  # of the feature maps that the head classifies


NIN_THIRD = get_nin_shapes(32, 85, 128)
FCN_CHANNELS = [1024, 832, 480]
SSD_CHANNELS = [480, 832, 1024, 512, 256, 256]
EXPECTED_LAYERS = {
    "schneider-depth": ExpectedLayers(NIN_THIRD, [], None, [128, 128, 85]),
    "schneider-depth-full": ExpectedLayers(get_nin_shapes(96, 256, 384), [], None, [384, 384, 256]),
    "schneider-rgb": ExpectedLayers([], [], 3, FCN_CHANNELS),
    "schneider-early": ExpectedLayers([], [], 4, FCN_CHANNELS),
    "schneider-nin1": ExpectedLayers(NIN_THIRD[:3], [(192, 192 + 32, 1, 1)], 3, FCN_CHANNELS),
    "schneider-nin2": ExpectedLayers(NIN_THIRD[:6], [(480, 480 + 85, 1, 1)], 3, FCN_CHANNELS),
    "schneider-nin3": ExpectedLayers(NIN_THIRD, [(832, 832 + 128, 1, 1)], 3, FCN_CHANNELS),
    "schneider-late": ExpectedLayers(NIN_THIRD, [(19, 38, 1, 1)], 3, FCN_CHANNELS),
    "schneider-ssd": ExpectedLayers(NIN_THIRD[:6], [(480, 480 + 85, 1, 1)], 3, SSD_CHANNELS),
    "schneider-ssd-rgb": ExpectedLayers([], [], 3, SSD_CHANNELS),
}


def get_weight_shapes(module, layer_type=nn.Conv2d):
    if module is None:
        return []
    return [tuple(layer.weight.shape) for layer in module.modules() if isinstance(layer, layer_type)]


def generate_inputs(height=96, width=128):
    """Return a random RGB image in 0..255, and random depth from 1 to 2 meters."""
    generator = torch.Generator().manual_seed(0)
    rgb = 255 * torch.rand(1, 3, height, width, generator=generator)
    return rgb, 1 + torch.rand(1, 1, height, width, generator=generator)


@pytest.fixture(scope="module", params=RECIPE_NAMES)
def recipe_name(request):
    return request.param


@pytest.fixture(scope="module")
def network(build_network, recipe_name):
    return build_network(recipe_name)


@pytest.fixture(scope="module")
def googlenet_shapes():
    return get_weight_shapes(GoogLeNet(aux_logits=False, init_weights=False))


def test_depth_stream_has_the_papers_layers(network, recipe_name):
    stages = None if network.depth is None else network.depth.stages
    assert get_weight_shapes(stages) == EXPECTED_LAYERS[recipe_name].depth_shapes


def test_color_stream_has_googlenets_layers(network, recipe_name, googlenet_shapes):
    input_channels = EXPECTED_LAYERS[recipe_name].color_input_channels
    stages = None if network.colour is None else network.colour.stages
    expected = [] if input_channels is None else [(64, input_channels, 7, 7), *googlenet_shapes[1:]]
    assert get_weight_shapes(stages) == expected


def test_fusion_layer_has_the_papers_shape(network, recipe_name):
    assert get_weight_shapes(network.fusion) == EXPECTED_LAYERS[recipe_name].fusion_shapes


def test_head_has_the_papers_layers(network, recipe_name):
    expected_channels = EXPECTED_LAYERS[recipe_name].head_channels
    if "ssd" in recipe_name:
        assert [shape[1] for shape in get_weight_shapes(network.detection.classes)] == expected_channels
    else:
        decoder = (network.colour or network.depth).decoder
        assert get_weight_shapes(decoder) == [(19, channel_count, 1, 1) for channel_count in expected_channels]
        assert get_weight_shapes(decoder, nn.ConvTranspose2d) == [(19, 19, 4, 4)] * 3


def test_logits_cover_each_anchor_or_stride_4_cell(network, recipe_name):
    outputs = network(*generate_inputs())
    if "ssd" in recipe_name:
        anchor_count = math.sumprod((12 * 16, 6 * 8, 3 * 4, 2 * 2, 1, 1), (4, 6, 6, 6, 4, 4))
        assert outputs["detect"].class_logits.shape == (1, anchor_count, 6)
    else:
        assert outputs["segment"].shape == (1, 19, 24, 32)


@pytest.mark.parametrize(
    ("name", "batch_size"),
    [
        ("schneider-depth", 10),  # section 4.1: "We opt for a batch size of ten"
        ("schneider-nin2", 2),  # section 4.2: "A batch-size of two"
    ],
)
def test_batch_size_is_the_papers(name, batch_size):
    assert load_recipe(name).batch_size == batch_size


def test_only_the_depth_network_trains_on_crops():
    # Section 4.1 uses "random crops during training", and section 4.2 trains on whole images.
    assert load_recipe("schneider-depth").parse_crop() is not None
    assert load_recipe("schneider-nin2").parse_crop() is None


@pytest.mark.parametrize("scale", [1, 2])
def test_input_size_is_limited_to_the_papers_resolution(scale):
    # The paper uses "input resolutions up to 2048x1024 px during both: training and testing".
    recipe = load_recipe("schneider-nin2")
    statistics = SimpleNamespace(aspect_ratio=2.0, image_side=scale * math.sqrt(2048 * 1024))
    grid = recipe.select_input_grid(statistics, InputSizeOptions()).grid
    assert recipe.grid_spec.get_input_size(grid) == (2048, 1024)


@pytest.mark.parametrize(
    ("backbone", "fusion_stride"),
    [
        *(("googlenet", stride) for stride in (2, 4, 8, 16, 32)),
        *((name, 8) for name in ("test_resnet", "test_efficientnet", "test_convnext", "test_byobnet", "test_mambaout")),
        ("inception_v3", 16),  # has convolutions without padding
        ("legacy_xception", 8),  # its feature_info names layers that do not exist
        ("ghostnet_050", 8),  # passes a stage's features through an identity layer of the next stage
        ("twins_svt_small", 8),  # has the layout NLC
        ("swin_tiny_patch4_window7_224", 8),  # has a fixed input size
    ],
)
def test_depth_affects_only_the_strides_from_the_fusion_point(build_network, backbone, fusion_stride):
    network = build_network("schneider-nin2", backbone=backbone, fusion=fusion_stride).train()
    nn.init.normal_(network.fusion.change.weight)
    recorded_features = []
    network.colour.stages.register_forward_hook(lambda module, inputs, features: recorded_features.append(features))
    rgb, depth_m = generate_inputs(160, 192)
    torch.manual_seed(0)
    network(rgb, depth_m)
    network(rgb, depth_m.flip(3))

    original, flipped = recorded_features
    changed_strides = [stride for stride in original if not torch.equal(original[stride], flipped[stride])]
    assert changed_strides == [stride for stride in original if stride >= fusion_stride]
    sizes = {stride: features.shape[2:] for stride, features in original.items()}
    assert sizes == {stride: (160 // stride, 192 // stride) for stride in original}


@pytest.mark.parametrize("name", ["schneider-early", "schneider-nin2"])
def test_untrained_fused_network_ignores_depth(build_network, name):
    network = build_network(name, backbone="test_resnet")
    rgb, depth_m = generate_inputs()
    assert torch.equal(network(rgb, depth_m)["segment"], network(rgb, 3 * depth_m)["segment"])


def test_missing_fusion_point_is_rejected_with_the_valid_ones(build_network):
    with pytest.raises(DepthfuseError, match="4, 8, 16, 32, late"):
        build_network("schneider-nin2", backbone="test_convnext", fusion=2)


def test_transposed_convolution_is_initialized_as_bilinear():
    logits = torch.randn(2, 3, 4, 5)
    torch.testing.assert_close(BilinearConvTranspose(3)(logits), F.interpolate(logits, scale_factor=2, mode="bilinear"))


def test_disparity_is_minus_one_where_invalid_and_then_centered():
    depth_m = torch.tensor([1.0, 2, 4, 0]).view(1, 1, 1, 4)
    encoding = DisparityEncoding()
    encoding.fit_statistics(depth_m)
    disparity_px = torch.tensor([64.0, 32, 16, -1])
    torch.testing.assert_close(encoding(depth_m).flatten() * encoding.spread, disparity_px - disparity_px.mean())


def test_auxiliary_encoding_appends_an_invalid_pixel_channel():
    values = torch.tensor([[-1.0, 3, torch.nan], [5, 5, 5]]).view(1, 2, 1, 3)
    encoding = AuxiliaryEncoding(2)
    encoding.fit_statistics(values)
    assert encoding(values)[0, :, 0].tolist() == [[-1, 1, 0], [0, 0, 0], [0, 0, 1]]
