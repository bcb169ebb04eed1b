"""The streams' backbones, and the preprocessing of their inputs."""

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.models import AlexNet, AlexNet_Weights
from torchvision.ops import roi_align

from depthfuse import DepthfuseError
from depthfuse.models.cao.backbones import FullyConnectedLayers, build_backbone
from depthfuse.models.cao.rcnn.network import warp_regions
from depthfuse.models.cao.two_stream import encode_log_depth
from depthfuse.nn.backbones.pretrained import PretrainedWeights, load_pretrained_weights


@pytest.mark.parametrize("kernel_size", [3, 6])
def test_fc_layers_on_a_map_are_equal_in_train_and_eval_mode(kernel_size):
    torch.manual_seed(0)
    layers = FullyConnectedLayers({"fc6": nn.Linear(4 * kernel_size**2, 5), "fc7": nn.Linear(5, 3)}, dropout=0)
    feature_map = torch.randn(2, 4, 7, 9)
    torch.testing.assert_close(layers.train()(feature_map), layers.eval()(feature_map))


def test_alexnet_fc7_matches_torchvision(monkeypatch):
    reference = AlexNet().eval()
    monkeypatch.setattr(AlexNet_Weights, "get_state_dict", lambda *_, **__: reference.state_dict())
    backbone = build_backbone(load_pretrained_weights("alexnet", pretrained=True), "fc7", "crops", 1).eval()
    crops = torch.randint(256, (2, 3, 224, 224), dtype=torch.uint8)
    reference.classifier[-1] = nn.Identity()
    expected = reference(AlexNet_Weights.IMAGENET1K_V1.transforms(resize_size=224)(crops))
    torch.testing.assert_close(backbone.compute_crop_features(crops, "fc7"), expected, atol=1e-6, rtol=1e-3)


def test_failed_alexnet_download_is_an_error(monkeypatch):
    def fail_download(*_, **__):
        raise OSError

    monkeypatch.setattr(AlexNet_Weights, "get_state_dict", fail_download)
    with pytest.raises(DepthfuseError, match=r"AlexNet's ImageNet weights.*alexnet-owt"):
        load_pretrained_weights("alexnet", pretrained=True)


def test_missing_alexnet_weights_are_an_error():
    with pytest.raises(DepthfuseError, match=r"lacks the weights features\.0\.weight"):
        build_backbone(PretrainedWeights("custom", "alexnet", {}), "pool5", "crops", 1)


class TestVgg16:
    """The tests share one VGG-16, which is released after them."""

    @pytest.fixture(scope="class")
    @classmethod
    def reference(cls):
        return timm.create_model("vgg16").eval().requires_grad_(False)

    @pytest.fixture(scope="class")
    @classmethod
    def backbone(cls, reference):
        weights = PretrainedWeights("vgg", "vgg16", reference.state_dict())
        return build_backbone(weights, "fc7", "dense", 1).eval().requires_grad_(False)

    @pytest.fixture(scope="class")
    @classmethod
    def crop(cls):
        return 255 * torch.rand(1, 3, 224, 224)

    @pytest.fixture(scope="class")
    @classmethod
    def reference_fc7(cls, reference, crop):
        fc7 = reference.forward_head(reference.forward_features(crop / 127.5 - 1), pre_logits=True)
        assert fc7.max() > 1e-3  # well above the tests' absolute tolerance
        return fc7

    def test_fc7_of_a_crop_matches_timm(self, backbone, crop, reference_fc7):
        torch.testing.assert_close(backbone.compute_crop_features(crop, "fc7"), reference_fc7, atol=1e-5, rtol=1e-3)

    def test_center_of_the_dense_fc7_map_matches_timm(self, backbone, crop, reference_fc7):
        fc7_map = backbone.connected(backbone.compute_pool5(backbone(crop)))
        torch.testing.assert_close(fc7_map[..., 3, 3], reference_fc7, atol=1e-5, rtol=1e-3)

    def test_layers_below_stride_4_are_conv1_1_to_conv2_2(self, backbone):
        assert len(backbone.get_early_parameters(4)) == 2 * 4  # a weight and a bias each


@given(st.floats(1e-3, 1e3))
def test_depth_encoding_is_logarithmic_and_scale_invariant(scale):
    encoded = encode_log_depth(scale * torch.tensor([1.0, 2, 4, 8, 0]).view(1, 1, 1, 5))
    np.testing.assert_allclose(encoded[0, :, 0], [[0, 85, 170, 255, 0]] * 3, atol=0.01)


@pytest.mark.parametrize("depth_m", [0.0, 2.0])
def test_constant_or_invalid_depth_is_encoded_as_zero(depth_m):
    assert encode_log_depth(torch.full((1, 1, 2, 2), depth_m)).unique().tolist() == [0]


@pytest.fixture(scope="module")
def image():
    return np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)


@pytest.fixture(scope="module")
def alexnet():
    return build_backbone(PretrainedWeights("alexnet", "alexnet"), "pool5", "crops", 1)


def test_crop_has_a_context_margin_of_16_of_224_pixels(image, alexnet):
    (crop,) = warp_regions(image, np.array([[16 / 80, 12 / 60, 64 / 80, 36 / 60]]), 224, alexnet)
    box_with_context = torch.tensor([[12.0, 10, 68, 38]])
    image_tensor = torch.from_numpy(image).permute(2, 0, 1)[None].float()
    (expected,) = roi_align(image_tensor, [box_with_context], 224, 1, 1, aligned=True)
    assert (crop - expected).abs().max() < 6  # OpenCV quantizes coordinates to 1/32 pixel


def test_crop_is_padded_with_the_mean_color(image, alexnet):
    (crop,) = warp_regions(image, np.array([[0.0, 0, 1, 1]]), 224, alexnet)
    assert crop[:, :12].unique().tolist() == [128]
