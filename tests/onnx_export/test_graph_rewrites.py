"""Tests of the rewrites that make a graph standalone."""

from itertools import product

import numpy as np
import onnx
import pytest

from depthfuse.config.input_grid import fit_grid_to_aspect
from depthfuse.inference.backends.onnx_runtime import load_onnx_runtime_graph
from depthfuse.onnx_export.graph_rewrites import embed_grid_selection


@pytest.mark.parametrize("grid", [(11, 15), (17, 23), (26, 35)])
def test_embedded_grid_selection_equals_that_of_predict(grid):
    header = '<ir_version: 10, opset_import: ["" : 20]>'
    model = onnx.parser.parse_model(f"{header} g (uint8[H, W, 3] colour) => (float[R, C] grid) {{}}")
    embed_grid_selection(model.graph, grid)
    backend = load_onnx_runtime_graph(model.SerializeToString())
    for width, height in product((320, 424, 640, 848, 1024, 1242, 1280), (240, 360, 375, 480, 720, 800, 1024)):
        outputs = backend({"colour": np.zeros((height, width, 3), np.uint8)})
        assert outputs["grid"].shape == fit_grid_to_aspect(grid, width / height)
