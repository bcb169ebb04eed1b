"""Converts linear layers to int8, with dynamic activation scales. It needs no PyTorch."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import onnx
from numpy.typing import NDArray

from depthfuse.onnx_graph.standalone import parse_nodes

# The activations that share one int8 scale: the whole input of a layer, or one token of it.
Granularity = Literal["tensor", "token"]

MIN_TOKEN_SCALE = 1.0  # a smaller one would magnify GELU's negative values, which would extend the int8 range

_MAX_WEIGHT = 127

# ONNX Runtime fuses these nodes, and a following bias, into one operator. `Cast<to = 1>` converts to float32.
_MULTIPLY = """
    values, value_scale, zero_point = DynamicQuantizeLinear({input})
    int_product = MatMulInteger(values, weight, zero_point)
    float_product = Cast<to = 1>(int_product)
    product_scale = Mul(value_scale, weight_scale)
    {result} = Mul(float_product, product_scale)"""
_LINEAR = {
    "tensor": f"""
linear (float[B, T, K] input) => (float[B, T, N] result) {{
    {_MULTIPLY.format(input="input", result="result")}
}}""",
    "token": f"""
linear (float[B, T, K] input) => (float[B, T, N] result) {{
    axes = Constant<value_ints = [-1]>()
    min_scale = Constant<value_float = {MIN_TOKEN_SCALE}>()
    maximum = ReduceMax(input, axes)
    scale = Max(maximum, min_scale)
    rescaled = Div(input, scale)
    {_MULTIPLY.format(input="rescaled", result="product")}
    result = Mul(product, scale)
}}""",
}


def quantize_nodes(
    nodes: Sequence[onnx.NodeProto], granularities: Sequence[Granularity | None], weights: Mapping[str, NDArray]
) -> tuple[list[onnx.NodeProto], dict[str, NDArray]]:
    """Return `nodes` and their `weights`, with int8 operators for each MatMul that has a granularity.

    GELU gets its tanh approximation, which takes half as long and whose error is far below that of int8.
    """
    int8_nodes = []
    int8_weights = dict(weights)
    for node, granularity in zip(nodes, granularities, strict=True):
        if node.op_type == "Gelu":
            node = onnx.helper.make_node("Gelu", node.input, node.output, node.name, approximate="tanh")
        if granularity is None:
            int8_nodes.append(node)
            continue
        prefix = f"{node.name}.int8"
        weight, weight_scale = quantize_weight(int8_weights.pop(node.input[1]))
        int8_weights |= {f"{prefix}.weight": weight, f"{prefix}.weight_scale": weight_scale}
        int8_nodes += parse_nodes(_LINEAR[granularity], prefix, {"input": node.input[0], "result": node.output[0]})
    return int8_nodes, int8_weights


def quantize_weight(weight: NDArray[np.float32]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Return the (inputs, outputs) `weight` as integers, and the (outputs,) scales that multiply them.

    CPUs without VNNI add the products of inputs `2 * i` and `2 * i + 1` in 16 bits. That sum cannot saturate if the
    sum of the two weights is within the limit too, which preserves more precision than 7-bit weights do.
    """
    pair_sums = weight[:-1:2] + weight[1::2]
    scale = np.maximum(np.abs(weight).max(axis=0), np.abs(pair_sums).max(axis=0)) / _MAX_WEIGHT
    scale[scale == 0] = 1
    return np.rint(weight / scale).astype(np.int8), scale
