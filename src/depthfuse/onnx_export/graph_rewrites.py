"""Rewrites of a cached graph that make it self-contained and portable across runtimes."""

import math

import numpy as np
import onnx
from numpy.typing import ArrayLike

from depthfuse.config.input_grid import LOG_ASPECT_STEP, Grid, fit_grid_to_aspect
from depthfuse.onnx_graph.standalone import parse_nodes, set_nodes
from depthfuse.onnx_graph.template import iterate_messages

_MAX_ASPECT_STEPS = 4096  # the number of LOG_ASPECT_STEP from a square to an aspect ratio of 16

# In the text syntax, `Cast<to = 1>` converts to float32, and `Cast<to = 7>` to int64.

# Quantizes log(width / height), and looks up the grid in the initializer `table`.
_SELECT_GRID = f"""
select_grid (uint8[H, W, 3] image) => (float[R, C] grid) {{
    size = Shape<end = 2>(image)
    float_size = Cast<to = 1>(size)
    log_size = Log(float_size)
    coefficients = Constant<value_floats = [{-1 / LOG_ASPECT_STEP}, {1 / LOG_ASPECT_STEP}]>()
    steps = MatMul(log_size, coefficients)
    rounded_steps = Round(steps)
    max_steps = Constant<value_float = {_MAX_ASPECT_STEPS}.0>()
    min_steps = Neg(max_steps)
    clipped_steps = Clip(rounded_steps, min_steps, max_steps)
    float_index = Add(clipped_steps, max_steps)
    index = Cast<to = 7>(float_index)
    grid_shape = Gather(table, index)
    grid = ConstantOfShape(grid_shape)
}}"""


def embed_grid_selection(graph: onnx.GraphProto, grid: Grid) -> None:
    """Prepend nodes that compute the input `grid` from the image's aspect ratio, as `fit_grid_to_aspect` does."""
    steps = range(-_MAX_ASPECT_STEPS, _MAX_ASPECT_STEPS + 1)
    table = np.array([fit_grid_to_aspect(grid, math.exp(step * LOG_ASPECT_STEP)) for step in steps], np.int64)
    graph.initializer.append(onnx.numpy_helper.from_array(table, "grid.table"))
    nodes = parse_nodes(_SELECT_GRID, prefix="grid", bindings={"image": "colour", "grid": "grid"})
    set_nodes(graph, [*nodes, *graph.node])


def set_input_default(graph: onnx.GraphProto, name: str, value: ArrayLike) -> None:
    """Make the float input `name` optional, if `graph` has that input."""
    if any(entry.name == name for entry in graph.input):
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(value, np.float32), name))


def fix_input_value(graph: onnx.GraphProto, name: str, value: ArrayLike) -> None:
    """Replace the float input `name` by a constant, if `graph` has that input."""
    set_input_default(graph, name, value)
    for entry in [entry for entry in graph.input if entry.name == name]:
        graph.input.remove(entry)


def remove_unused_initializers(graph: onnx.GraphProto) -> None:
    """Remove the initializers that no node reads, also from branches. ONNX Runtime would log a warning for each."""
    messages = list(iterate_messages(graph))
    used_names = {name for message in messages if isinstance(message, onnx.NodeProto) for name in message.input}
    for scope in (message for message in messages if isinstance(message, onnx.GraphProto)):
        for index in reversed(range(len(scope.initializer))):
            if scope.initializer[index].name not in used_names:
                del scope.initializer[index]


def store_weights_in_float16(graph: onnx.GraphProto, min_size: int) -> None:
    """Store the float32 initializers of at least `min_size` elements in float16. A runtime casts them back once."""
    casts = []
    for entry in graph.initializer:
        if entry.data_type != onnx.TensorProto.FLOAT or math.prod(entry.dims) < min_size:
            continue
        values = onnx.numpy_helper.to_array(entry)
        if np.abs(values).max() <= np.finfo(np.float16).max:
            casts.append(onnx.helper.make_node("Cast", [f"{entry.name}.fp16"], [entry.name], to=entry.data_type))
            entry.CopyFrom(onnx.numpy_helper.from_array(values.astype(np.float16), f"{entry.name}.fp16"))
    set_nodes(graph, [*casts, *graph.node])
