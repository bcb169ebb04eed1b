"""The layers of the networks that the recipes `cao-*` build, compared with the paper's."""

import numpy as np
import pytest
import torch
from torch import nn

from depthfuse.config.depth_input import MeasuredDepth, NoDepth
from depthfuse.config.recipe_loader import load_recipe
from depthfuse.models.cao.architecture import (
    DcnfArchitecture,
    FastRcnnArchitecture,
    RcnnArchitecture,
    SegmentationArchitecture,
)
from depthfuse.models.cao.dcnf.network import DcnfNetwork
from depthfuse.models.cao.fast_rcnn.network import FastRcnnNetwork
from depthfuse.models.cao.fast_rcnn.rpn import RpnOutput, select_proposals
from depthfuse.models.cao.rcnn.network import RcnnNetwork
from depthfuse.models.cao.segmentation.network import SegmentationNetwork
from depthfuse.models.cao.training import build_architecture
from depthfuse.nn.backbones.pretrained import PretrainedWeights
from depthfuse.structures import Category

CLASSES = tuple(Category(index, str(index)) for index in range(20))
# Layer sizes, as (outputs, inputs).
VGG = [(64, 3), (64, 64), (128, 64), (128, 128), (256, 128), *[(256, 256)] * 2, (512, 256), *[(512, 512)] * 5]
ALEXNET = [(64, 3), (192, 64), (384, 192), (256, 384), (256, 256)]
VGG_FC6 = (4096, 512 * 7 * 7)
ALEXNET_FC6 = (4096, 256 * 6 * 6)
FC7 = (4096, 4096)

TIMM_ARCHITECTURES = {"timm/vgg16.tv_in1k": "vgg16"}
SYSTEM_TYPES = {
    "rcnn": (RcnnArchitecture, RcnnNetwork),
    "fast-rcnn": (FastRcnnArchitecture, FastRcnnNetwork),
    "faster-rcnn": (FastRcnnArchitecture, FastRcnnNetwork),
    "concat": (SegmentationArchitecture, SegmentationNetwork),
    "multitask": (SegmentationArchitecture, SegmentationNetwork),
}


def get_layer_sizes(module):
    """Return (outputs, inputs) for each convolution and linear layer in `module`."""
    return [tuple(layer.weight.shape[:2]) for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]


def build_network(system, device="meta", **settings):
    """Return the network of the recipe cao-`system` for 20 classes, without pretrained weights."""
    recipe = load_recipe(f"cao-{system}", settings)
    weights = {
        part: PretrainedWeights(name, TIMM_ARCHITECTURES.get(name, name))
        for part, name in recipe.backbone_names.items()
    }
    depth_input = MeasuredDepth() if recipe.has_depth_input else NoDepth()
    fields = {"mask_classes": CLASSES, "box_classes": CLASSES, "depth_input": depth_input}
    if system == "fast-rcnn":
        fields["proposal_network"] = weights["colour"].architecture
    architecture_type, network_type = SYSTEM_TYPES[system]
    architecture = build_architecture(architecture_type, recipe, weights, fields)
    with torch.device(device):
        return network_type(architecture).eval()


def build_dcnf(recipe_name):
    recipe = load_recipe(recipe_name)
    architecture = DcnfArchitecture(
        **recipe.model_dump(),
        mask_classes=(),
        box_classes=(),
        depth_input=NoDepth(),
        depth_head="trained",
        median_depth_m=1,
        color_network=TIMM_ARCHITECTURES[recipe.backbone],
    )
    with torch.device("meta"):
        return DcnfNetwork(architecture)


def test_dcnf_has_the_convolutions_of_vgg16():
    assert get_layer_sizes(build_dcnf("cao-dcnf").colour) == VGG


def test_dcnf_has_three_fully_connected_layers():
    assert [output_count for output_count, _ in get_layer_sizes(build_dcnf("cao-dcnf").unary)] == [128, 16, 1]


def test_dcnf_has_one_weight_per_similarity():
    assert build_dcnf("cao-dcnf").log_beta.shape == (3,)


def test_unary_dcnf_has_no_pairwise_weights():
    assert build_dcnf("cao-dcnf-unary").log_beta is None


@pytest.mark.parametrize(("layer", "feature_count"), [("pool5", 2 * 9216), ("fc6", 8192), ("fc7", 8192)])
def test_rcnn_has_two_alexnets_and_one_svm_per_class(layer, feature_count):
    network = build_network("rcnn", layer=layer)
    assert get_layer_sizes(network.colour) == [*ALEXNET, ALEXNET_FC6, FC7]
    assert get_layer_sizes(network.depth) == [*ALEXNET, ALEXNET_FC6, FC7]
    assert get_layer_sizes(network.detection) == [(20, feature_count)]


@pytest.mark.parametrize("system", ["fast-rcnn", "faster-rcnn"])
@pytest.mark.parametrize(
    ("layer", "stream_fc_layers", "fusion_layers", "head_input_count"),
    [("fc6", [VGG_FC6], [(4096, 8192)], 4096), ("fc7", [VGG_FC6, FC7], [], 8192)],
)
def test_fast_rcnn_concatenates_two_vggs_at_layer(system, layer, stream_fc_layers, fusion_layers, head_input_count):
    network = build_network(system, layer=layer)
    assert get_layer_sizes(network.colour) == VGG + stream_fc_layers
    assert get_layer_sizes(network.depth) == VGG + stream_fc_layers
    assert get_layer_sizes(network.fusion) == fusion_layers
    assert get_layer_sizes(network.detection) == [(21, head_input_count), (80, head_input_count)]


@pytest.mark.parametrize("layer", ["fc6", "fc7"])
def test_fast_rcnn_has_an_rpn_with_its_own_vgg(layer):
    network = build_network("fast-rcnn", layer=layer)
    assert get_layer_sizes(network.proposer) == [*VGG, (512, 512), (9, 512), (36, 512)]


@pytest.mark.parametrize("layer", ["fc6", "fc7"])
def test_faster_rcnn_has_an_rpn_on_both_streams(layer):
    assert get_layer_sizes(build_network("faster-rcnn", layer=layer).rpn) == [(512, 1024), (9, 512), (36, 512)]


@pytest.mark.parametrize(
    ("layer", "stream_fc_layers", "channel_count"),
    [("pool5", [], 1024), ("fc6", [VGG_FC6], 8192), ("fc7", [VGG_FC6, FC7], 8192)],
)
def test_concat_has_two_vggs_and_five_convolutions(layer, stream_fc_layers, channel_count):
    network = build_network("concat", layer=layer)
    assert get_layer_sizes(network.colour) == VGG + stream_fc_layers
    assert get_layer_sizes(network.depth) == VGG + stream_fc_layers
    expected_head = [(512, channel_count), (512, 512), (256, 512), (128, 256), (20, 128)]
    assert get_layer_sizes(network.segmentation) == expected_head


@pytest.mark.parametrize("layer", ["pool5", "fc6", "fc7"])
def test_concat_predicts_logits_at_stride_4(layer):
    rgb = torch.ones(1, 3, 96, 128, device="meta")
    depth_m = torch.ones(1, 1, 96, 128, device="meta")
    assert build_network("concat", layer=layer)(rgb, depth_m)["segment"].shape == (1, 20, 24, 32)


def test_multitask_has_one_vgg_up_to_fc6():
    network = build_network("multitask")
    assert {part: get_layer_sizes(backbone) for part, backbone in network.streams.items()} == {
        "colour": [*VGG, VGG_FC6]
    }


@pytest.mark.parametrize(
    ("depth_layers", "expected_sizes"),
    [
        (2, [(128, 256), (1, 128)]),
        (3, [(256, 512), (128, 256), (1, 128)]),
        (5, [(512, 4096), (512, 512), (256, 512), (128, 256), (1, 128)]),
    ],
)
def test_depth_layers_sets_only_the_regression_head(depth_layers, expected_sizes):
    network = build_network("multitask", depth_layers=depth_layers)
    assert get_layer_sizes(network.regression) == expected_sizes
    assert get_layer_sizes(network.segmentation) == [(512, 4096), (512, 512), (256, 512), (128, 256), (20, 128)]


@pytest.mark.parametrize("depth_layers", [2, 3, 5])
def test_multitask_predicts_depth_at_stride_4(depth_layers):
    network = build_network("multitask", depth_layers=depth_layers)
    assert network(torch.ones(1, 3, 64, 64, device="meta"), None)["depth"].shape == (1, 1, 16, 16)


@pytest.fixture(scope="module")
def classify_region():
    """Return a function from (2, 2, 8, 12) conv5 maps to the logits of rows 4..7 and columns 3..8 of the second."""
    network = build_network("faster-rcnn", "cpu", backbone="test_resnet", width=8, streams="colour")
    regions = [torch.zeros(0, 4), torch.tensor([[0.25, 0.5, 0.75, 1]])]
    return lambda conv5: network([conv5], regions)[0].tolist()


def test_roi_pooling_ignores_cells_outside_the_region(classify_region):
    conv5 = torch.rand(2, 2, 8, 12)
    modified = torch.full_like(conv5, 9)
    modified[1, :, 4:, 3:9] = conv5[1, :, 4:, 3:9]
    assert classify_region(modified) == classify_region(conv5)


def test_roi_pooling_includes_the_last_cell_of_the_region(classify_region):
    conv5 = torch.rand(2, 2, 8, 12)
    modified = conv5.clone()
    modified[1, :, 7, 8] = 9
    assert classify_region(modified) != classify_region(conv5)


def test_proposals_are_suppressed_clipped_and_padded_with_the_best():
    anchors = torch.tensor([[0.2, 0.2, 0.2, 0.2], [0.21, 0.2, 0.2, 0.2], [0.9, 0.5, 0.4, 0.2]])
    proposals = select_proposals(RpnOutput(torch.tensor([[2.0, 1, -1]]), torch.zeros(1, 3, 4), anchors), 0, 3)
    np.testing.assert_allclose(proposals, [[0.1, 0.1, 0.3, 0.3], [0.7, 0.4, 1, 0.6], [0.1, 0.1, 0.3, 0.3]], atol=1e-6)
