"""The normalization of a precomputed map inside an exported file."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from depthfuse.inference.backends.onnx_runtime import load_onnx_runtime_graph
from depthfuse.io.precomputed import read_precomputed_depth
from depthfuse.onnx_graph.standalone import MAP_INPUT_NAMES, normalize_map_input, read_exported_graph
from depthfuse.structures import Frame

IDENTITY_MODEL = """
<ir_version: 10, opset_import: ["" : 20]>
identity (float[H, W] depth_m) => (float[H, W] result) { result = Identity(depth_m) }"""

for_each_kind = pytest.mark.parametrize("kind", ["depth", "inverse"])


def build_normalizing_model(kind):
    model = onnx.parser.parse_model(IDENTITY_MODEL)
    normalize_map_input(model.graph, kind)
    return model.SerializeToString()


@pytest.fixture
def map_values():
    values = np.random.default_rng(0).uniform(0, 700, (60, 80)).astype(np.float32)
    values[:8, :4] = [0, np.nan, np.inf, -1]
    return values


@for_each_kind
def test_graph_normalizes_a_map_as_predict_does(kind, map_values):
    outputs = load_onnx_runtime_graph(build_normalizing_model(kind))({MAP_INPUT_NAMES[kind]: map_values})
    expected = read_precomputed_depth(map_values, kind, Frame(np.zeros((60, 80, 3), np.uint8)))
    np.testing.assert_allclose(outputs["result"], expected, rtol=1e-3)


@for_each_kind
def test_loading_an_export_removes_the_normalization(kind, map_values):
    Path("model.onnx").write_bytes(build_normalizing_model(kind))
    outputs = load_onnx_runtime_graph(read_exported_graph(Path("model.onnx")))({"depth_m": map_values})
    np.testing.assert_array_equal(outputs["result"], map_values)
