"""The nodes by which an exported file does what depthfuse otherwise does around the graph, and their removal.

The names with these prefixes are a saved format.
"""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from pathlib import Path

import onnx

from depthfuse.errors import DepthfuseError
from depthfuse.io.files import read_bytes
from depthfuse.io.precomputed import MAX_DEPTH_RATIO, DepthMapKind

INTERNAL_ESTIMATE = "internal.estimated_m"  # the estimate, also outside the model's domain
# An exported file computes these without declaring them.
INTERNAL_OUTPUTS = ("domain_distance", "mask_confidence", "top_boxes")
MAP_INPUT_NAMES: dict[DepthMapKind, str] = {"depth": "depth_m", "inverse": "inverse_depth"}

_INTERNAL_DEPTH = "internal.depth_m"
_NODE_PREFIX = "standalone."

# In the text syntax, `Cast<to = 7>` converts to int64.

_INVALIDATE_ESTIMATE = """
invalidate_estimate (float[H, W] estimate, float[1] distance) => (float[H, W] result) {
    zero = Constant<value_float = 0.0>()
    one = Constant<value_float = 1.0>()
    is_in_domain = LessOrEqual(distance, one)
    result = Where(is_in_domain, estimate, zero)
}"""

# ROS marks invalid depth with NaN or infinity, for which subtracting a value from itself gives NaN.
_CLEAN_DEPTH = """
clean_depth (float[H, W] depth) => (float[H, W] result) {
    zero = Constant<value_float = 0.0>()
    differences = Sub(depth, depth)
    is_valid = Greater(depth, differences)
    result = Where(is_valid, depth, zero)
}"""

# It computes the same as `read_precomputed_depth`. A value is finite if subtracting it from itself gives 0.
_NORMALIZE_MAP = """
normalize_map (float[H, W] values) => (float[H, W] result) {{
    zero = Constant<value_float = 0.0>()
    differences = Sub(values, values)
    is_finite = Equal(differences, zero)
    finite_values = Where(is_finite, values, zero)
    {convert_to_depth}
    is_valid = Greater(depth, zero)
    valid_flags = Cast<to = 7>(is_valid)
    flat_shape = Constant<value_ints = [-1]>()
    flat_flags = Reshape(valid_flags, flat_shape)
    valid_count = ReduceSum(flat_flags)
    two = Constant<value_int = 2>()
    padded_count = Add(valid_count, two)
    upper_count = Div(padded_count, two)
    flat_depth = Reshape(depth, flat_shape)
    upper_half, upper_indices = TopK(flat_depth, upper_count)
    median = ReduceMin(upper_half)
    normalized = Div(depth, median)
    result = Where(is_valid, normalized, zero)
}}"""
_CONVERT_TO_DEPTH: dict[DepthMapKind, str] = {
    "depth": "depth = Relu(finite_values)",
    "inverse": f"""
    maximum = ReduceMax<keepdims = 0>(finite_values)
    max_ratio = Constant<value_float = {MAX_DEPTH_RATIO}.0>()
    minimum = Div(maximum, max_ratio)
    clipped_values = Max(finite_values, minimum)
    reciprocals = Reciprocal(clipped_values)
    depth = Where(is_finite, reciprocals, zero)""",
}


def invalidate_estimate_outside_domain(graph: onnx.GraphProto) -> None:
    """Make the output `estimated_m` 0 wherever `domain_distance` exceeds 1."""
    rename_values(graph.node, {"estimated_m": INTERNAL_ESTIMATE})
    bindings = {"estimate": INTERNAL_ESTIMATE, "distance": "domain_distance", "result": "estimated_m"}
    graph.node.extend(parse_nodes(_INVALIDATE_ESTIMATE, f"{_NODE_PREFIX}estimate", bindings))


def clean_depth_input(graph: onnx.GraphProto) -> None:
    """Replace the negative and the non-finite values of the input `depth_m` by 0."""
    rename_values(graph.node, {"depth_m": _INTERNAL_DEPTH})
    nodes = parse_nodes(_CLEAN_DEPTH, f"{_NODE_PREFIX}depth", {"depth": "depth_m", "result": _INTERNAL_DEPTH})
    set_nodes(graph, [*nodes, *graph.node])


def append_graph(graph: onnx.GraphProto, addition: onnx.GraphProto) -> None:
    """Append the nodes and the outputs of `addition`. Its inputs are values of `graph`, or else become its inputs."""
    existing_names = {entry.name for entry in (*graph.input, *graph.output)}
    bindings = {entry.name: entry.name for entry in (*addition.input, *addition.output)}
    graph.node.extend(bind_nodes(deepcopy(addition).node, f"{_NODE_PREFIX}{addition.name}", bindings))
    graph.input.extend(entry for entry in addition.input if entry.name not in existing_names)
    graph.output.extend(addition.output)


def normalize_map_input(graph: onnx.GraphProto, kind: DepthMapKind) -> None:
    """Replace the input `depth_m` by one that takes a precomputed map of `kind` at any scale."""
    rename_values(graph.node, {"depth_m": _INTERNAL_DEPTH})
    _rename_input(graph, "depth_m", MAP_INPUT_NAMES[kind])
    text = _NORMALIZE_MAP.format(convert_to_depth=_CONVERT_TO_DEPTH[kind])
    nodes = parse_nodes(text, f"{_NODE_PREFIX}map", {"values": MAP_INPUT_NAMES[kind], "result": _INTERNAL_DEPTH})
    set_nodes(graph, [*nodes, *graph.node])


def read_exported_graph(path: Path) -> bytes:
    """Return the serialized model at `path` with the inputs and outputs of a cached graph, except for fixed inputs."""
    model = onnx.load_from_string(read_bytes(path))
    graph = model.graph
    if graph.input[0].type.tensor_type.shape.dim[0].dim_value:
        raise DepthfuseError(
            f"{path} was exported with --static, and takes only one image size. "
            "Give the model's directory, or a file that was exported without --static."
        )
    optional_names = remove_input_defaults(graph)
    set_nodes(graph, [node for node in graph.node if not node.name.startswith(_NODE_PREFIX)])
    rename_values(graph.node, {INTERNAL_ESTIMATE: "estimated_m"})
    rename_values(graph.node, {_INTERNAL_DEPTH: "depth_m"})
    _rename_input(graph, MAP_INPUT_NAMES["inverse"], "depth_m")
    add_outputs(graph, ["estimated_m", *INTERNAL_OUTPUTS])
    used_names = {name for node in graph.node for name in (*node.input, *node.output)}
    for entry in [entry for entry in graph.input if entry.name in optional_names - used_names]:
        graph.input.remove(entry)
    for entry in [entry for entry in graph.output if entry.name not in used_names]:
        graph.output.remove(entry)
    return model.SerializeToString()


def remove_input_defaults(graph: onnx.GraphProto) -> set[str]:
    """Make the optional inputs of `graph` required, and return their names."""
    input_names = {entry.name for entry in graph.input}
    indices = [index for index, entry in enumerate(graph.initializer) if entry.name in input_names]
    return {graph.initializer.pop(index).name for index in reversed(indices)}


def add_outputs(graph: onnx.GraphProto, names: list[str]) -> None:
    """Declare those of the float values `names` that `graph` computes as its outputs."""
    hidden_names = {name for node in graph.node for name in node.output} - {entry.name for entry in graph.output}
    for name in names:
        if name in hidden_names:
            graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))


def parse_nodes(text: str, prefix: str, bindings: Mapping[str, str]) -> list[onnx.NodeProto]:
    """Parse a graph in ONNX's text syntax. Its values are renamed by `bindings`, or else to "prefix.name"."""
    return bind_nodes(onnx.parser.parse_graph(text).node, prefix, bindings)


def bind_nodes(nodes: Iterable[onnx.NodeProto], prefix: str, bindings: Mapping[str, str]) -> list[onnx.NodeProto]:
    """Return `nodes` with their values renamed by `bindings`, or else to "prefix.name"."""
    nodes = list(nodes)
    bindings = {"": "", **bindings}  # "" omits an optional input
    for node in nodes:
        node.name = f"{prefix}.{node.output[0]}"
        for names in (node.input, node.output):
            names[:] = [bindings.get(name, f"{prefix}.{name}") for name in names]
    return nodes


def set_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    """Replace the nodes of `graph`."""
    del graph.node[:]
    graph.node.extend(nodes)


def rename_values(nodes: Iterable[onnx.NodeProto], new_names: Mapping[str, str]) -> None:
    """Rename values among the inputs and outputs of `nodes`, but not among those of their graph."""
    for node in nodes:
        for names in (node.input, node.output):
            names[:] = [new_names.get(name, name) for name in names]


def _rename_input(graph: onnx.GraphProto, old_name: str, new_name: str) -> None:
    for entry in graph.input:
        if entry.name == old_name:
            entry.name = new_name
