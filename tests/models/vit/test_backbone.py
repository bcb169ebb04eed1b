"""Tests of the DINOv2 backbone, its adapters and its loader."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from depthfuse import DepthfuseError
from depthfuse.inference.backends.onnx_runtime import load_onnx_runtime_graph
from depthfuse.inference.demo import load_sample_pair
from depthfuse.models.vit.backbone_loader import load_backbone
from depthfuse.models.vit.config import VIT_GRID
from depthfuse.models.vit.embedding_graph import build_embedding_graph
from depthfuse.models.vit.lora import get_adapter_state, merge_adapters
from depthfuse.models.vit.pretrained_weights import find_pretrained_weights
from depthfuse.nn.preprocessing import resize_rgb_input


@pytest.fixture
def backbone(tiny_backbone):
    """Return a backbone with four blocks."""
    return load_backbone(str(tiny_backbone))[0]


@pytest.mark.parametrize(
    ("fixture_name", "block_indices"), [("tiny_backbone", [1, 2, 3]), ("real_backbone", [5, 8, 11])]
)
def test_features_equal_transformers(request, fixture_name, block_indices):
    from transformers import Dinov2Model

    directory = request.getfixturevalue(fixture_name)
    backbone, _ = load_backbone(str(directory))
    rgb = torch.rand(2, 3, 56, 84, generator=torch.Generator().manual_seed(0))
    mean = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
    std = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
    reference = Dinov2Model.from_pretrained(directory)
    block_outputs = []

    def record_output(module, inputs, output):
        block_outputs.append(output[0] if isinstance(output, tuple) else output)

    for block in reference.encoder.layer:
        block.register_forward_hook(record_output)
    with torch.no_grad():
        reference((rgb - mean) / std)
    expected = torch.stack([block_outputs[index] for index in block_indices], dim=1)
    actual = backbone.forward_frozen(255 * rgb, backbone.block_count)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("fixture_name", ["tiny_backbone", "real_backbone"])
def test_embedding_graph_equals_the_class_token_of_transformers(request, fixture_name):
    from transformers import Dinov2Model

    directory = request.getfixturevalue(fixture_name)
    image = load_sample_pair()[0][None, 100:198, 200:326]
    reference = Dinov2Model.from_pretrained(directory)
    reference.layernorm = torch.nn.Identity()
    pixels = (torch.tensor(image) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    with torch.no_grad():
        class_token = reference(pixels.permute(0, 3, 1, 2)).pooler_output
    run_graph = load_onnx_runtime_graph(build_embedding_graph(find_pretrained_weights(str(directory))), 1)
    actual = torch.tensor(run_graph({"image": image})["embedding"])
    torch.testing.assert_close(actual, F.normalize(class_token - class_token.mean()), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_checkpoint_in_half_precision_is_loaded(tiny_backbone, tmp_path, dtype):
    weights_path = shutil.copytree(tiny_backbone, tmp_path / "copy") / "model.safetensors"
    state = {key: value.to(dtype) for key, value in load_file(tiny_backbone / "model.safetensors").items()}
    save_file(state, weights_path)
    backbone, _ = load_backbone(str(weights_path.parent))
    assert torch.equal(backbone.positions, state["embeddings.position_embeddings"].float())


def test_bfloat16_features_are_close_to_float32(real_backbone):
    backbone, _ = load_backbone(str(real_backbone))
    rgb = resize_rgb_input(torch.tensor(load_sample_pair()[0]), (6, 8), VIT_GRID)
    rgb = torch.cat([rgb, rgb.flip(2)])
    with torch.autocast("cpu", torch.bfloat16):
        actual = F.layer_norm(backbone.forward_frozen(rgb, 12).float(), (384,))
    expected = F.layer_norm(backbone.forward_frozen(rgb, 12), (384,))
    assert F.mse_loss(actual, expected).sqrt() < 0.03


@pytest.mark.parametrize("frozen_block_count", range(5))
def test_split_forward_pass_equals_the_full_pass(backbone, frozen_block_count):
    rgb = 255 * torch.rand(1, 3, 28, 42)
    frozen_features = backbone.forward_frozen(rgb, frozen_block_count)
    actual = backbone.forward_trainable(frozen_features, frozen_block_count)
    torch.testing.assert_close(actual, backbone.forward_frozen(rgb, 4))


def test_merging_adapters_preserves_the_features(backbone):
    rgb = 255 * torch.rand(1, 3, 28, 42)
    pretrained_features = backbone.forward_frozen(rgb, 4)
    backbone.add_adapters(2, rank=2)
    for parameter in backbone.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.2)
    adapted_features = backbone.forward_frozen(rgb, 4)
    assert F.l1_loss(adapted_features, pretrained_features) > 0.01
    merge_adapters(backbone)
    torch.testing.assert_close(backbone.forward_frozen(rgb, 4), adapted_features, atol=1e-4, rtol=1e-4)


def test_adapter_state_is_exactly_the_trainable_parameters(backbone):
    backbone.add_adapters(2, rank=2)
    expected = [name for name, parameter in backbone.named_parameters() if parameter.requires_grad]
    assert list(get_adapter_state(backbone)) == expected


def test_truncated_weights_are_rejected(tiny_backbone, tmp_path):
    weights_path = shutil.copytree(tiny_backbone, tmp_path / "copy") / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:5000])
    with pytest.raises(DepthfuseError, match=r"model\.safetensors is truncated"):
        load_backbone(str(weights_path.parent))
