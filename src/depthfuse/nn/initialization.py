"""The random initializations of a layer that several model families share."""

from typing import cast

from torch import Tensor, nn


def init_kaiming[LayerT: nn.Conv2d | nn.Linear](layer: LayerT) -> LayerT:
    """Give `layer` Kaiming-normal weights for a ReLU and zero biases, and return it."""
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    nn.init.zeros_(cast(Tensor, layer.bias))
    return layer


def init_normal[LayerT: nn.Conv2d | nn.Linear](layer: LayerT, std: float) -> LayerT:
    """Give `layer` normally distributed weights and zero biases, and return it."""
    nn.init.normal_(layer.weight, std=std)
    nn.init.zeros_(cast(Tensor, layer.bias))
    return layer
