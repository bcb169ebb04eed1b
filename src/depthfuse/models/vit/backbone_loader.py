"""Builds a `VitBackbone` from a pretrained DINOv2 checkpoint."""

import torch

from depthfuse.config.model_store import SavedModel
from depthfuse.models.vit.backbone import VitBackbone
from depthfuse.models.vit.pretrained_weights import PretrainedWeights, find_model_weights, find_pretrained_weights


def load_backbone(name: str) -> tuple[VitBackbone, str]:
    """Return the frozen backbone and the SHA-256 of its weights file. `name` is a directory or a hub reference."""
    weights = find_pretrained_weights(name)
    return _build_backbone(weights), weights.compute_sha256()


def compute_backbone_sha256(name: str) -> str:
    """Return the SHA-256 that `load_backbone` returns for `name`, without building the backbone."""
    return find_pretrained_weights(name).compute_sha256()


def load_model_backbone(model: SavedModel) -> VitBackbone:
    """Return the frozen backbone that `model` was trained with."""
    return _build_backbone(find_model_weights(model))


def _build_backbone(weights: PretrainedWeights) -> VitBackbone:
    config = weights.config
    backbone = VitBackbone(
        channels=config.hidden_size,
        block_count=config.num_hidden_layers,
        head_count=config.num_attention_heads,
        mlp_ratio=config.mlp_ratio,
        patch_count=(config.image_size // config.patch_size) ** 2,
    )
    state = weights.read_embeddings()
    for index in range(backbone.block_count):
        state |= {f"blocks.{index}.{key}": value for key, value in weights.read_block(index).items()}
    try:
        backbone.load_state_dict({key: torch.from_numpy(value) for key, value in state.items()})
    except RuntimeError:
        raise weights.create_mismatch_error() from None
    return backbone.requires_grad_(False)
