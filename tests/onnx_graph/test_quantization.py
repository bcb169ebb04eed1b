"""Quantized linear layers, compared with exact arithmetic."""

import numpy as np
import onnx
import pytest

from depthfuse.inference.backends.onnx_runtime import load_onnx_runtime_graph
from depthfuse.onnx_graph.quantization import quantize_weight
from depthfuse.onnx_graph.subgraphs import Subgraph

LINEAR = "linear (float[B, T, K] x, weight) => (float[B, T, N] y) { y = MatMul(x, weight) }"
HEADER = '<ir_version: 10, opset_import: ["" : 20]>'


def build_quantized_model(weight, granularities):
    model = onnx.parser.parse_model(HEADER + "empty (float[B, T, K] x) => (float[B, T, N] y) {}")
    model.graph.MergeFrom(Subgraph(LINEAR, [weight], granularities).build_graph("x", "y", "int8"))
    return model


def generate_weight(input_count):
    return np.random.default_rng(0).standard_normal((input_count, 40), np.float32)


@pytest.mark.parametrize("input_count", [33, 1536])
def test_largest_activations_do_not_saturate(input_count):
    weight = generate_weight(input_count)
    run_graph = load_onnx_runtime_graph(build_quantized_model(weight, {"y": "tensor"}).SerializeToString(), 1)
    inputs = np.full((1, 7, input_count), 255, np.float32)
    integers, scale = quantize_weight(weight)
    np.testing.assert_allclose(run_graph({"x": inputs})["y"], inputs @ integers * scale, rtol=1e-5)


def test_weights_are_more_precise_than_7_bits():
    weight = generate_weight(384)
    integers, scale = quantize_weight(weight)
    error_of_7_bits = (np.abs(weight).max(axis=0) / 64).mean() / 4
    assert np.abs(integers * scale - weight).mean() < 0.8 * error_of_7_bits


def test_zero_weights_stay_zero():
    integers, scale = quantize_weight(np.zeros((4, 2), np.float32))
    np.testing.assert_array_equal(integers * scale, 0)


@pytest.mark.parametrize(("granularities", "expected_dtype"), [({"y": "token"}, np.int8), ({}, np.float32)])
def test_weight_is_stored_once_in_the_selected_precision(granularities, expected_dtype):
    initializers = build_quantized_model(generate_weight(8), granularities).graph.initializer
    assert [onnx.numpy_helper.to_array(entry).dtype for entry in initializers if len(entry.dims) == 2] == [
        expected_dtype
    ]
