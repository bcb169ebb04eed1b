"""The CNN backbones and their pretrained weights, against torchvision and timm."""

import json

import pytest
import timm
import torch
from safetensors.torch import load, save_file
from torchvision.models import GoogLeNet, GoogLeNet_Weights
from torchvision.transforms.functional import normalize

from depthfuse import DepthfuseError
from depthfuse.nn.backbones.cnn import build_feature_extractor
from depthfuse.nn.backbones.pretrained import load_pretrained_weights


@pytest.fixture
def rgb():
    """Return a random (1, 3, H, W) image in 0..1."""
    return torch.rand(1, 3, 96, 128, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def offline_googlenet(monkeypatch):
    def raise_connection_error(*arguments, **options):
        raise OSError

    monkeypatch.setattr(GoogLeNet_Weights, "get_state_dict", raise_connection_error)


@pytest.mark.parametrize("name", ["test_vit", "hf-hub:someone/model", "no_such_net"])
def test_backbone_without_feature_stages_is_rejected(name):
    with pytest.raises(DepthfuseError, match="feature stages"):
        build_feature_extractor(name)


def test_googlenet_features_equal_torchvisions(monkeypatch, tmp_path, rgb):
    reference = GoogLeNet(transform_input=True, init_weights=False).eval()
    checkpoint_path = tmp_path / "hub/checkpoints" / GoogLeNet_Weights.DEFAULT.url.split("/")[-1]
    checkpoint_path.parent.mkdir(parents=True)
    torch.save(reference.state_dict(), checkpoint_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    expected = []
    for layer in (reference.conv1, reference.inception5b):
        layer.register_forward_hook(lambda module, inputs, output: expected.append(output))
    reference_transforms = GoogLeNet_Weights.DEFAULT.transforms()
    reference(normalize(rgb, reference_transforms.mean, reference_transforms.std))

    backbone = load_pretrained_weights("googlenet", pretrained=True)
    features = backbone.build_feature_extractor(32).eval()(normalize(rgb, backbone.mean, backbone.std))
    torch.testing.assert_close([features[2], features[32]], expected, atol=1e-5, rtol=1e-4)


def test_failed_download_names_the_file_and_the_alternative(offline_googlenet):
    with pytest.raises(DepthfuseError, match=r"googlenet-1378be20\.pth.*pretrained=false"):
        load_pretrained_weights("googlenet", pretrained=True)


def test_random_initialization_requires_no_download(offline_googlenet):
    assert load_pretrained_weights("googlenet", pretrained=False).state_dict is None


def test_timm_directory_features_equal_timms(tiny_timm_backbone, rgb):
    reference = timm.create_model(f"local-dir:{tiny_timm_backbone}", pretrained=True).eval()
    extractor = load_pretrained_weights(str(tiny_timm_backbone), pretrained=True).build_feature_extractor(32)
    torch.testing.assert_close(extractor.eval()(rgb)[32], reference.forward_features(rgb))


def test_timm_directory_provides_the_rgb_mean(tiny_timm_backbone):
    expected = json.loads((tiny_timm_backbone / "config.json").read_text())["pretrained_cfg"]["mean"]
    assert load_pretrained_weights(str(tiny_timm_backbone), pretrained=True).mean == tuple(expected)


def test_timm_weights_that_lack_a_layer_are_rejected(tmp_path):
    directory = tmp_path / "backbone"
    timm.models.save_for_hf(timm.create_model("test_efficientnet"), directory, safe_serialization=True)
    load_pretrained_weights(str(directory), pretrained=True).build_feature_extractor(32)

    state_dict = load((directory / "model.safetensors").read_bytes())
    del state_dict["conv_stem.weight"]
    save_file(state_dict, directory / "model.safetensors")
    with pytest.raises(DepthfuseError, match="lacks some weights"):
        load_pretrained_weights(str(directory), pretrained=True).build_feature_extractor(32)
