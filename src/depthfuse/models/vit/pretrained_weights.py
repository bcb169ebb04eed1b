"""Finds a pretrained DINOv2 checkpoint in the Transformers format, and reads its weights without PyTorch."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import ml_dtypes  # noqa: F401 (it registers bfloat16 with NumPy, in which a fine-tuned checkpoint may be stored)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from depthfuse.config.model_config import ModelConfig
from depthfuse.config.model_store import SavedModel
from depthfuse.errors import DepthfuseError, FileError
from depthfuse.io.files import read_json, require_file
from depthfuse.io.hub import (
    CONFIG_FILE,
    DEFAULT_BACKBONE,
    DEFAULT_BACKBONE_SHA256,
    HUB_PREFIX,
    WEIGHTS_FILE,
    find_model_directory,
    is_hub_reference,
    is_repository_id,
)

IMAGENET_MEAN = (123.675, 116.28, 103.53)  # in 0..255
IMAGENET_STD = (58.395, 57.12, 57.375)
LAYER_NORM_EPSILON = 1e-6

# Maps the name of a layer in timm's block to its name in Transformers.
_TRANSFORMERS_LAYER_NAMES = {
    "norm1": "norm1",
    "norm2": "norm2",
    "attn.proj": "attention.output.dense",
    "mlp.fc1": "mlp.fc1",
    "mlp.fc2": "mlp.fc2",
}


@dataclass(frozen=True)
class TransformersConfig:
    """The keys that are read from a backbone's config.json."""

    model_type: Literal["dinov2"]
    patch_size: Literal[14]
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    image_size: int
    mlp_ratio: float
    use_swiglu_ffn: bool = False


@dataclass(frozen=True)
class PretrainedWeights:
    """The checkpoint of Transformers' `Dinov2Model`. Tensors are returned in float32, under `VitBackbone`'s keys."""

    path: Path
    config: TransformersConfig

    def read_embeddings(self) -> dict[str, NDArray]:
        """Return the entries of the backbone's state dict that belong to no block."""
        with self._open_file() as read_tensor:
            patch_weight = read_tensor("embeddings.patch_embeddings.projection.weight")
            return {
                "patches.weight": patch_weight.reshape(len(patch_weight), -1),
                "patches.bias": read_tensor("embeddings.patch_embeddings.projection.bias"),
                "class_token": read_tensor("embeddings.cls_token"),
                "positions": read_tensor("embeddings.position_embeddings"),
            }

    def read_block(self, index: int) -> dict[str, NDArray]:
        """Return the state dict of the block `index`."""
        block = f"encoder.layer.{index}"
        with self._open_file() as read_tensor:
            state = {f"ls{number}.gamma": read_tensor(f"{block}.layer_scale{number}.lambda1") for number in (1, 2)}
            for parameter in ("weight", "bias"):
                qkv_names = [f"{block}.attention.attention.{name}.{parameter}" for name in ("query", "key", "value")]
                state[f"attn.qkv.{parameter}"] = np.concatenate([read_tensor(name) for name in qkv_names])
                for layer, source_layer in _TRANSFORMERS_LAYER_NAMES.items():
                    state[f"{layer}.{parameter}"] = read_tensor(f"{block}.{source_layer}.{parameter}")
            return state

    def compute_sha256(self) -> str:
        """Return the SHA-256 of the weights file. Raise DepthfuseError if that is truncated."""
        with self._open_file(), self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def create_mismatch_error(self) -> DepthfuseError:
        """Return the error for a file that lacks the tensors that the config describes."""
        return DepthfuseError(f"{self.path} is truncated, or does not match config.json. Download it again.")

    @contextmanager
    def _open_file(self) -> Iterator[Callable[[str], NDArray]]:
        """Map the file only within the block, so that the pages of the tensors read earlier do not stay resident."""
        try:
            with safe_open(self.path, "numpy") as file:
                yield lambda name: file.get_tensor(name).astype(np.float32, copy=False)
        except SafetensorError, ValueError:
            raise self.create_mismatch_error() from None


def find_pretrained_weights(name: str) -> PretrainedWeights:
    """Return the checkpoint `name`, a directory or a hub reference. Raise DepthfuseError if it is not supported."""
    directory = find_model_directory(
        name,
        "The backbone",
        "Check the name. To work offline, copy its config.json and model.safetensors into a directory, and set "
        "DEPTHFUSE_BACKBONE (to predict) or --set backbone=DIRECTORY (to train).",
    )
    fix = (
        "The backbone must be dinov2-small, dinov2-base or dinov2-large, or a fine-tuned one, in Transformers' format."
    )
    config = read_json(directory / CONFIG_FILE, TransformersConfig, fix)
    if config.use_swiglu_ffn:
        problem = "sets use_swiglu_ffn, as dinov2-giant does, and SwiGLU layers are not supported."
        raise FileError(directory / CONFIG_FILE, problem, fix)
    require_file(directory / WEIGHTS_FILE)
    return PretrainedWeights(directory / WEIGHTS_FILE, config)


def find_model_weights(model: SavedModel) -> PretrainedWeights:
    """Return the checkpoint that `model` was trained with, from DEPTHFUSE_BACKBONE or else by its saved name."""
    config = model.config
    override = os.environ.get("DEPTHFUSE_BACKBONE")
    if override and not (Path(override).is_dir() or is_hub_reference(override)):
        raise DepthfuseError(f"DEPTHFUSE_BACKBONE is {override}, which is not a directory. Correct it, or unset it.")
    # The variable applies to all models, so it is skipped for one that was trained with other weights.
    saved_name = _resolve_saved_name(config)
    for name in filter(None, (override, saved_name)):
        weights = find_pretrained_weights(name)
        if weights.compute_sha256() == config.backbone_sha256:
            return weights
    if saved_name is None:
        problem = f"{model.directory} was trained with the local backbone {config.backbone}, which was not found."
    else:
        problem = f"The weights of {config.backbone} differ from those that {model.directory} was trained with."
    raise DepthfuseError(
        f"{problem} Set DEPTHFUSE_BACKBONE to a directory whose model.safetensors has the SHA-256 "
        f"{config.backbone_sha256}."
    )


def _resolve_saved_name(config: ModelConfig) -> str | None:
    """Return the directory or the hub reference of a model's backbone, or None if it is a missing directory."""
    name = config.backbone or ""
    if is_hub_reference(name) or (Path(name).is_absolute() and Path(name).is_dir()):
        return name
    if config.backbone_sha256 == DEFAULT_BACKBONE_SHA256:  # the model was trained with an offline copy
        return DEFAULT_BACKBONE
    if is_repository_id(name):  # as releases up to 0.7.0 recorded it; the path of a directory is absolute
        return HUB_PREFIX + name
    return None
