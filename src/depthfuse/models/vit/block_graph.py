"""The ONNX nodes of a backbone block, with its weights. Building them needs neither PyTorch nor tracing."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from numpy.typing import NDArray

from depthfuse.models.vit.block_weights import Affine, BlockCalibration, BlockWeights
from depthfuse.models.vit.pretrained_weights import LAYER_NORM_EPSILON, PretrainedWeights
from depthfuse.onnx_graph.subgraphs import Subgraph

# The inputs after the first are the tensors of `BlockWeights`. Each attention head has its own nodes, because ONNX
# Runtime would transpose a batch of heads on a single thread, and their logits would not fit in the CPU cache.
# It would fuse an Add and a layer normalization into an operator that is five times as slow, hence Sum.
_BLOCK = """
block (
    float[B, T, C] tokens, norm1_weight, norm1_bias, qkv_weight, qkv_bias, proj_weight, proj_bias,
    norm2_weight, norm2_bias, fc1_weight, fc1_bias, fc2_weight, fc2_bias
) => (float[B, T, C] result) {{
    norm1 = LayerNormalization<axis = -1, epsilon = {epsilon:f}>(tokens, norm1_weight, norm1_bias)
    qkv = MatMul(norm1, qkv_weight)
    projections = Add(qkv, qkv_bias)
    {head_inputs} = Split<axis = 2, num_outputs = {head_input_count}>(projections)
    {heads}
    attended = Concat<axis = 2>({head_outputs})
    proj = MatMul(attended, proj_weight)
    attention_output = Add(proj, proj_bias)
    residual = Sum(tokens, attention_output)
    norm2 = LayerNormalization<axis = -1, epsilon = {epsilon:f}>(residual, norm2_weight, norm2_bias)
    fc1 = MatMul(norm2, fc1_weight)
    preactivation = Add(fc1, fc1_bias)
    hidden = Gelu(preactivation)
    fc2 = MatMul(hidden, fc2_weight)
    mlp_output = Add(fc2, fc2_bias)
    result = Sum(residual, mlp_output)
}}"""
_HEAD = """
    transposed_key{index} = Transpose<perm = [0, 2, 1]>(key{index})
    logits{index} = MatMul(query{index}, transposed_key{index})
    probabilities{index} = Softmax(logits{index})
    head{index} = MatMul(probabilities{index}, value{index})"""
_BACKBONE_PREFIX = "network.backbone."  # of the keys in the state dict of an `InferenceModule`


def build_block(weights: BlockWeights, head_count: int, calibration: BlockCalibration | None = None) -> Subgraph:
    """Return the subgraph of a block. Without `calibration`, it runs in fp32 under any precision."""
    if calibration is not None:
        weights = weights.smooth_inputs(calibration)
    head_indices = range(head_count)
    text = _BLOCK.format(
        epsilon=LAYER_NORM_EPSILON,
        head_inputs=", ".join(f"{name}{index}" for name in ("query", "key", "value") for index in head_indices),
        head_input_count=3 * head_count,
        heads="".join(_HEAD.format(index=index) for index in head_indices),
        head_outputs=", ".join(f"head{index}" for index in head_indices),
    )
    return Subgraph(
        text=text,
        weights=[array for layer in _scale_queries(weights, head_count) for array in layer],
        granularities={} if calibration is None else calibration.granularities,
    )


def _scale_queries(weights: BlockWeights, head_count: int) -> BlockWeights:
    """Return `weights` with the queries divided by the square root of a head's channel count."""
    channel_count = len(weights.qkv.weight)
    scales = np.ones(3 * channel_count, np.float32)
    scales[:channel_count] = (channel_count / head_count) ** -0.5
    return weights._replace(qkv=Affine(weights.qkv.weight * scales, weights.qkv.bias * scales))


@dataclass(frozen=True)
class BackboneLayers:
    """The `PretrainedLayers` of a `VitNetwork`."""

    weights: PretrainedWeights

    def read_tensors(self) -> dict[str, NDArray]:
        return {_BACKBONE_PREFIX + key: value for key, value in self.weights.read_embeddings().items()}

    def build_subgraph(self, index: int, state: Mapping[str, NDArray]) -> Subgraph:
        prefix = f"{_BACKBONE_PREFIX}blocks.{index}."
        block_state = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        adapter_state = {key: value.astype(np.float32) for key, value in block_state.items()}
        weights = BlockWeights.from_state(adapter_state | self.weights.read_block(index))
        return build_block(weights, self.weights.config.num_attention_heads, BlockCalibration.from_state(block_state))


def describe_tokens(name: str) -> onnx.ValueInfoProto:
    """Return the declaration of a graph's input or output that holds tokens."""
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", "tokens", "channels"])
