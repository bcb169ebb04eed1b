"""Writes a network's weights to a safetensors file, and loads a saved model's network."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from depthfuse.config.model_store import SavedModel
from depthfuse.errors import DepthfuseError
from depthfuse.io.files import write_atomically
from depthfuse.nn.domain import DOMAIN_KEY
from depthfuse.nn.network import Network


def convert_to_saved_dtypes(network: Network) -> dict[str, Tensor]:
    """Return the saved state of `network`, with matrices and convolution kernels in float16.

    Vectors keep their dtype, because normalization statistics can exceed the range of float16.
    """
    return {name: value.half() if value.ndim > 1 else value for name, value in network.get_saved_state().items()}


def require_finite_weights(network: Network) -> None:
    """Raise DepthfuseError if a weight of `network` would be saved as NaN or infinity."""
    if not all(value.isfinite().all() for value in convert_to_saved_dtypes(network).values()):
        raise DepthfuseError(
            "Training diverged, so no model was saved. Lower the learning rate with --set learning_rate=..."
        )


def save_weights(network: Network, path: Path) -> None:
    """Write the weights of `network` to `path` atomically. Raise DepthfuseError if any is not finite."""
    require_finite_weights(network)
    weights = {name: value.cpu().contiguous() for name, value in convert_to_saved_dtypes(network).items()}
    with write_atomically(path, fsync=True) as temporary_path:
        temporary_path.write_bytes(save(weights))


def read_weights(model: SavedModel) -> dict[str, Tensor]:
    """Return the tensors in the safetensors file of `model`, by name."""
    try:
        return load_file(model.weights_path)
    except SafetensorError:
        raise model.create_weights_error() from None


def load_network(model: SavedModel) -> Network:
    """Return the network of `model` for inference: in eval mode, and with frozen parameters."""
    weights = read_weights(model)
    with torch.random.fork_rng(devices=[]):  # a seeded run loads its estimator only if an estimate is not cached
        network = model.config.architecture.build_network(model)
    if DOMAIN_KEY not in weights:
        network.domain = None
    if _get_shapes(weights) != _get_shapes(network.get_saved_state()):
        raise model.create_weights_error()
    network.load_state_dict(weights, strict=False)  # a pretrained backbone's weights may not be in the file
    network.prepare_for_inference()
    return network.eval().requires_grad_(False)


def _get_shapes(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in weights.items()}
