"""The weights of a transformer block and their int8 calibration, in NumPy. Training and prediction share them."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from depthfuse.onnx_graph.quantization import Granularity

# A stored calibration has an index into _STORED_GRANULARITIES for each of _LINEAR_LAYERS.
_LINEAR_LAYERS = ("qkv", "proj", "fc1", "fc2")
_STORED_GRANULARITIES: tuple[Granularity | None, ...] = (None, "tensor", "token")


class Affine(NamedTuple):
    """The weight and the bias of a layer. A linear layer's weight is (inputs, outputs)."""

    weight: NDArray
    bias: NDArray

    def normalize_outputs(self, offset: NDArray, scale: NDArray) -> Affine:
        """Return the layer whose outputs are `(outputs - offset) / scale`."""
        return Affine(self.weight / scale, (self.bias - offset) / scale)

    def denormalize_inputs(self, offset: NDArray, scale: NDArray) -> Affine:
        """Return the linear layer that computes the same outputs from `(inputs - offset) / scale`."""
        return Affine(self.weight * scale[:, None], offset @ self.weight + self.bias)


class ChannelSmoothing(NamedTuple):
    """A linear layer takes `(inputs - offset) / scale`. Both are (channels,)."""

    offset: NDArray
    scale: NDArray


class BlockCalibration(NamedTuple):
    """How one block runs in int8. GELU precedes `fc2`, so no weight could absorb a smoothing of its input."""

    qkv: ChannelSmoothing
    proj: ChannelSmoothing
    fc1: ChannelSmoothing
    granularities: dict[str, Granularity]  # by linear layer; one that is absent stays in fp32

    def to_state(self) -> dict[str, NDArray]:
        """Return the arrays that a graph template stores. Rounding is safe, because any smoothing is exact."""
        indices = [_STORED_GRANULARITIES.index(self.granularities.get(layer)) for layer in _LINEAR_LAYERS]
        return {
            "smoothing": np.array([self.qkv, self.proj, self.fc1], np.float16),
            "granularities": np.array(indices, np.uint8),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, NDArray]) -> Self:
        """Return the calibration for which `to_state` returned `state`."""
        qkv, proj, fc1 = (ChannelSmoothing(*pair) for pair in state["smoothing"].astype(np.float32))
        stored = zip(_LINEAR_LAYERS, (_STORED_GRANULARITIES[index] for index in state["granularities"]), strict=True)
        return cls(qkv, proj, fc1, {layer: granularity for layer, granularity in stored if granularity})


class BlockWeights(NamedTuple):
    """A block's layers, with its adapters and its LayerScale folded into the linear layers."""

    norm1: Affine
    qkv: Affine
    proj: Affine
    norm2: Affine
    fc1: Affine
    fc2: Affine

    @classmethod
    def from_state(cls, state: Mapping[str, NDArray]) -> Self:
        """Read the float32 state dict of timm's block. A linear layer may have the `up` and `down` of an adapter."""

        def read_linear(layer: str, gain_key: str | None = None) -> Affine:
            weight = state[f"{layer}.weight"]
            bias = state[f"{layer}.bias"]
            if f"{layer}.up.weight" in state:
                weight = weight + state[f"{layer}.up.weight"] @ state[f"{layer}.down.weight"]
            if gain_key is None:
                return Affine(weight.T, bias)
            return Affine(weight.T * state[gain_key], bias * state[gain_key])

        return cls(
            norm1=Affine(state["norm1.weight"], state["norm1.bias"]),
            qkv=read_linear("attn.qkv"),
            proj=read_linear("attn.proj", "ls1.gamma"),
            norm2=Affine(state["norm2.weight"], state["norm2.bias"]),
            fc1=read_linear("mlp.fc1"),
            fc2=read_linear("mlp.fc2", "ls2.gamma"),
        )

    def smooth_inputs(self, calibration: BlockCalibration) -> BlockWeights:
        """Return weights that compute the same block, and whose linear layers take smoothed inputs."""
        # Each row of the attention matrix sums to 1, so the values' offset and scale are those of the input of `proj`.
        query_key_padding = (2 * len(calibration.proj.offset), 0)
        qkv_offset = np.pad(calibration.proj.offset, query_key_padding)
        qkv_scale = np.pad(calibration.proj.scale, query_key_padding, constant_values=1)
        return self._replace(
            norm1=self.norm1.normalize_outputs(*calibration.qkv),
            qkv=self.qkv.denormalize_inputs(*calibration.qkv).normalize_outputs(qkv_offset, qkv_scale),
            proj=self.proj.denormalize_inputs(*calibration.proj),
            norm2=self.norm2.normalize_outputs(*calibration.fc1),
            fc1=self.fc1.denormalize_inputs(*calibration.fc1),
        )
