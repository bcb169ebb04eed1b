"""Static graphs, against ONNX Runtime's results for the operators that they replace."""

import numpy as np
import onnx
import pytest

from depthfuse.inference.backends.onnx_runtime import load_onnx_runtime_graph
from depthfuse.onnx_export.static_shapes import make_static

HEADER = '<ir_version: 10, opset_import: ["" : 20]>'
SUPPRESSION = """
g (float[1, 300, 4] boxes, float[1, 1, 300] box_scores, float[1] min_score) => (float[N] scores) {
    max_count = Constant<value_ints = [300]>()
    max_iou = Constant<value_floats = [0.4]>()
    two = Constant<value_int = 2>()
    [nms] selected = NonMaxSuppression(boxes, box_scores, max_count, max_iou, min_score)
    indices = Gather<axis = 1>(selected, two)
    flat_scores = Squeeze(box_scores)
    [select] scores = Gather(flat_scores, indices)
}"""
BRANCHES = """
g (float[2] values, bool[1] is_negated) => (float[2] result) {
    [branch] result = If(is_negated) <
        then_branch = negate () => (float[2] output) <float factor = {-1}> { output = Mul(values, factor) },
        else_branch = keep () => (float[2] output) { output = Identity(values) }
    >
}"""


def parse_model(text):
    """Return the model of `text`, with the image input that every exported file has."""
    return onnx.parser.parse_model(HEADER + text.replace("g (", "g (uint8[H, W, 3] colour, "))


def run_model(model, **inputs):
    return load_onnx_runtime_graph(model.SerializeToString(), 1)(inputs | {"colour": np.zeros((2, 2, 3), np.uint8)})


@pytest.fixture(scope="module")
def static_suppression():
    return make_static(parse_model(SUPPRESSION), {"colour": (2, 2)})


@pytest.mark.parametrize("min_score", [0, 0.5, 1])
def test_static_suppression_pads_the_greedy_result(static_suppression, min_score):
    random = np.random.default_rng(0)
    top_left = random.random((1, 300, 2), np.float32)
    inputs = {
        "boxes": np.concatenate([top_left, top_left + random.uniform(0.2, 0.4, top_left.shape)], 2, dtype=np.float32),
        "box_scores": np.linspace(0.99, 0.01, 300, dtype=np.float32)[None, None],
        "min_score": np.float32([min_score]),
    }
    expected = run_model(parse_model(SUPPRESSION), **inputs)["scores"]
    outputs = run_model(static_suppression, **inputs)
    np.testing.assert_array_equal(outputs["scores"], np.pad(expected, (0, 300 - len(expected))))
    assert outputs["count"] == len(expected)


@pytest.mark.parametrize(("is_negated", "expected"), [(True, [-1, -2]), (False, [1, 2])])
def test_both_branches_are_inlined(is_negated, expected):
    model = make_static(parse_model(BRANCHES), {"colour": (2, 2)})
    assert "If" not in {node.op_type for node in model.graph.node}
    assert run_model(model, values=np.float32([1, 2]), is_negated=np.array([is_negated]))["result"].tolist() == expected
