"""Loads the ImageNet weights of AlexNet, of GoogLeNet and of timm's models."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torchvision.models import AlexNet_Weights, GoogLeNet_Weights, WeightsEnum

from depthfuse.errors import DepthfuseError
from depthfuse.io.files import read_json, require_file
from depthfuse.io.hub import CONFIG_FILE, WEIGHTS_FILE, find_model_directory
from depthfuse.nn.backbones.cnn import NIN_WIDTH_FRACTIONS, build_feature_extractor
from depthfuse.nn.backbones.feature_extractor import FeatureExtractor
from depthfuse.nn.normalization import RgbTriple

_INCEPTION_MEAN = _INCEPTION_STD = (0.5, 0.5, 0.5)


@dataclass(frozen=True)
class PretrainedWeights:
    """A backbone's architecture and ImageNet weights, with the statistics of RGB in 0..1 that it was trained with."""

    name: str  # as the recipe gives it
    architecture: str
    state_dict: dict[str, Tensor] | None = None  # None for a random initialization
    mean: RgbTriple = _INCEPTION_MEAN
    std: RgbTriple = _INCEPTION_STD

    @property
    def is_nin(self) -> bool:
        """Whether the architecture is a Network-in-Network, which has no ImageNet weights."""
        return self.architecture in NIN_WIDTH_FRACTIONS

    def compute_sha256(self) -> str | None:
        """Return the SHA-256 of the weights as float32 in the order of their keys, or None without weights."""
        if self.state_dict is None:
            return None
        digest = hashlib.sha256()
        for key in sorted(self.state_dict):
            digest.update(self.state_dict[key].float().numpy().tobytes())
        return digest.hexdigest()

    def build_feature_extractor(self, last_stride: int) -> FeatureExtractor:
        """Return the stages up to `last_stride`. Raise DepthfuseError if `state_dict` lacks one of their weights."""
        extractor = build_feature_extractor(self.architecture, last_stride, self.state_dict)
        if self.state_dict is None:
            return extractor
        # timm renames keys, and loads some families with strict=False, so only the values reveal a missing weight.
        loaded_fingerprints = {_compute_fingerprint(tensor) for tensor in self.state_dict.values()}
        if any(_compute_fingerprint(parameter) not in loaded_fingerprints for parameter in extractor.parameters()):
            raise DepthfuseError(
                f"{self.name} lacks some weights of the architecture {self.architecture}. Download it again."
            )
        return extractor


def _compute_fingerprint(tensor: Tensor) -> tuple[int, float]:
    """Return the element count and the maximum, which identify a weight even after it is reshaped."""
    return tensor.numel(), float(tensor.detach().max())


@dataclass(frozen=True)
class _TorchvisionModel:
    """A model whose weights torchvision downloads."""

    title: str
    weights: WeightsEnum
    mean: RgbTriple
    std: RgbTriple


_TORCHVISION_MODELS = {
    "alexnet": _TorchvisionModel(
        "AlexNet", AlexNet_Weights.IMAGENET1K_V1, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
    ),
    # Normalizing with ImageNet's statistics and then applying torchvision's `transform_input` is equivalent to this.
    "googlenet": _TorchvisionModel("GoogLeNet", GoogLeNet_Weights.IMAGENET1K_V1, _INCEPTION_MEAN, _INCEPTION_STD),
}


@dataclass(frozen=True)
class _TimmPretrainedConfig:
    """The keys that are read from `pretrained_cfg` in a timm model's config.json."""

    mean: RgbTriple
    std: RgbTriple


@dataclass(frozen=True)
class _TimmConfig:
    """The keys that are read from a timm model's config.json."""

    architecture: str
    pretrained_cfg: _TimmPretrainedConfig


def load_pretrained_weights(name: str, pretrained: bool) -> PretrainedWeights:
    """Return the backbone "alexnet", "googlenet", "nin" or "nin-full", or a timm model by directory or hub reference.

    Its weights are read only if `pretrained` is true.
    """
    if name in NIN_WIDTH_FRACTIONS:
        return PretrainedWeights(name, architecture=name)
    if model := _TORCHVISION_MODELS.get(name):
        state_dict = _load_torchvision_state_dict(model) if pretrained else None
        return PretrainedWeights(name, name, state_dict, model.mean, model.std)
    fix = "Give alexnet, googlenet, nin, nin-full, none, or a timm model as a directory or as hf:OWNER/NAME."
    directory = find_model_directory(name, "The backbone", fix)
    config = read_json(directory / CONFIG_FILE, _TimmConfig, "This recipe's backbone must be in timm's format.")
    state_dict = _read_state_dict(directory / WEIGHTS_FILE) if pretrained else None
    statistics = config.pretrained_cfg
    return PretrainedWeights(name, config.architecture, state_dict, statistics.mean, statistics.std)


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file. Raise DepthfuseError if it is missing or truncated."""
    require_file(path)
    try:
        return load_file(path)
    except SafetensorError:
        raise DepthfuseError(f"{path} is truncated. Download it again.") from None


def _load_torchvision_state_dict(model: _TorchvisionModel) -> dict[str, Tensor]:
    """Return the ImageNet weights of `model` from PyTorch's cache, after downloading them if necessary."""
    try:
        return dict(model.weights.get_state_dict(check_hash=True, weights_only=True, progress=False))
    except Exception as error:  # a failed connection, a hash mismatch, or a corrupt file in PyTorch's cache
        raise DepthfuseError(
            f"{model.title}'s ImageNet weights cannot be loaded ({type(error).__name__}). Download "
            f"{model.weights.url} into {Path(torch.hub.get_dir(), 'checkpoints')}, or choose another backbone, such as "
            "--set backbone=timm/resnet18.tv_in1k. To start from random weights, pass --set pretrained=false."
        ) from None
