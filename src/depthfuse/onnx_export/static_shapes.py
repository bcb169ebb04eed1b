"""Rewrites a graph so that every tensor has a constant shape, and no node is conditional.

A list of selected indices gets its maximum length, and is padded with -1. Each tensor that it indexes gets an
additional last row of zeros, so a padded object has a score of 0 and changes no other result.
"""

from collections.abc import Mapping, Sequence

import onnx
from onnxscript import ir, optimizer

from depthfuse.onnx_graph.standalone import bind_nodes, parse_nodes, rename_values, set_nodes
from depthfuse.onnx_graph.tool_logging import suppress_tool_logging

MAX_FOLDED_SIZE = 8192  # nodes with larger constant inputs are not folded, so that weights keep their precision

_NMS_PASS_COUNT = 15  # the longest chain of suppressions that is resolved; after an odd number, no duplicate remains

# In the text syntax, `Cast<to = 1>` converts to float32, and `Cast<to = 7>` to int64.

_LIST_INDICES = """
    zero_index = Constant<value_ints = [0]>()
    zero = Constant<value_float = 0.0>()
    one = Constant<value_float = 1.0>()
    no_index = Constant<value_float = -1.0>()
    length = Shape<start = -1>(flags)
    scalar_length = Squeeze(length)
    end = Cast<to = 1>(scalar_length)
    positions = Range(zero, end, one)
    keys = Where(flags, positions, end)
    sorted_keys, order = TopK<largest = 0>(keys, length)
    is_listed = Less(sorted_keys, end)
    float_indices = Where(is_listed, sorted_keys, no_index)
    indices = Cast<to = 7>(float_indices)"""
_NON_ZERO = f"""
non_zero (bool[N] flags) => (int64[1, N] result) {{
    {_LIST_INDICES}
    result = Unsqueeze(indices, zero_index)
}}"""
# Cluster-NMS, which converges to the greedy result. The scores are in descending order.
_NMS_PASS = """
    suppressions{next} = MatMul(kept{index}, suppresses)
    is_kept{next} = Less(suppressions{next}, candidates)
    kept{next} = Cast<to = 1>(is_kept{next})"""
_NMS = f"""
nms (float[1, N, 4] boxes, float[1, 1, N] scores, max_count, max_iou, min_score) => (int64[N, 3] result) {{
    flat_shape = Constant<value_ints = [-1]>()
    box_shape = Constant<value_ints = [-1, 4]>()
    corners = Reshape(boxes, box_shape)
    x1, y1, x2, y2 = Split<axis = 1, num_outputs = 4>(corners)
    {"".join(f"{name}_row = Transpose({name}) " for name in ("x1", "y1", "x2", "y2"))}
    left = Max(x1, x1_row)
    top = Max(y1, y1_row)
    right = Min(x2, x2_row)
    bottom = Min(y2, y2_row)
    signed_width = Sub(right, left)
    signed_height = Sub(bottom, top)
    width = Relu(signed_width)
    height = Relu(signed_height)
    intersections = Mul(width, height)
    box_widths = Sub(x2, x1)
    box_heights = Sub(y2, y1)
    areas = Mul(box_widths, box_heights)
    areas_row = Transpose(areas)
    area_sums = Add(areas, areas_row)
    unions = Sub(area_sums, intersections)
    max_intersections = Mul(unions, max_iou)
    is_overlapping = Greater(intersections, max_intersections)
    overlaps = Cast<to = 1>(is_overlapping)
    first_diagonal = Constant<value_int = 1>()
    suppresses = Trilu(overlaps, first_diagonal)
    row_shape = Constant<value_ints = [1, -1]>()
    scores_row = Reshape(scores, row_shape)
    is_candidate = Greater(scores_row, min_score)
    candidates = Cast<to = 1>(is_candidate)
    kept0 = Identity(candidates)
    {"".join(_NMS_PASS.format(index=index, next=index + 1) for index in range(_NMS_PASS_COUNT))}
    flags = Reshape(is_kept{_NMS_PASS_COUNT}, flat_shape)
    {_LIST_INDICES}
    column_shape = Constant<value_ints = [-1, 1]>()
    column = Reshape(indices, column_shape)
    result = Concat<axis = 1>(column, column, column)
}}"""
_SELECTIONS = {"NonZero": _NON_ZERO, "NonMaxSuppression": _NMS}
_APPEND_ROW = """
append_row (values) => (result) {{
    pads = Constant<value_ints = [0, 1]>()
    axes = Constant<value_ints = [{axis}]>()
    float_value = Constant<value_float = {value}.0>()
    value = CastLike(float_value, values)
    result = Pad(values, pads, value, axes)
}}"""
_COUNT_OBJECTS = """
count_objects (float[N] scores) => (int64[1] count) {
    signs = Sign(scores)
    float_count = ReduceSum(signs)
    count = Cast<to = 7>(float_count)
}"""


def make_static(model: onnx.ModelProto, input_shapes: Mapping[str, Sequence[int]]) -> onnx.ModelProto:
    """Return `model` for inputs whose leading dimensions are `input_shapes`. A detector gets the output `count`."""
    graph = model.graph
    _cast_image_first(graph)
    _inline_branches(graph)
    _pad_selections(graph)
    if any(entry.name == "scores" for entry in graph.output):
        graph.node.extend(parse_nodes(_COUNT_OBJECTS, "count", {"scores": "scores", "count": "count"}))
        graph.output.append(onnx.helper.make_tensor_value_info("count", onnx.TensorProto.INT64, None))
    graph.ClearField("value_info")
    for entry in graph.output:
        entry.type.tensor_type.ClearField("shape")
    for entry in graph.input:
        for dimension, length in zip(entry.type.tensor_type.shape.dim, input_shapes.get(entry.name, ()), strict=False):
            dimension.dim_value = length
    folded = ir.from_proto(model)
    with suppress_tool_logging():
        optimizer.remove_unused_nodes(folded)
        optimizer.fold_constants(folded, onnx_shape_inference=True, input_size_limit=MAX_FOLDED_SIZE)
        optimizer.remove_unused_nodes(folded)
    return ir.to_proto(folded)


def _cast_image_first(graph: onnx.GraphProto) -> None:
    """Convert the image to float32 before any other operator, because TensorRT can only cast uint8."""
    rename_values(graph.node, {"colour": "colour.float"})
    graph.node.insert(0, onnx.helper.make_node("Cast", ["colour"], ["colour.float"], to=onnx.TensorProto.FLOAT))


def _inline_branches(graph: onnx.GraphProto) -> None:
    """Replace each If by the nodes of both of its branches, and a Where that selects their one result."""
    nodes = []
    for node in graph.node:
        if node.op_type != "If":
            nodes.append(node)
            continue
        results = []
        for name in ("then_branch", "else_branch"):
            branch = onnx.helper.get_node_attr_value(node, name)
            prefix = f"{node.name}.{name}"
            own_names = {value for inner in branch.node for value in inner.output}
            own_names.update(entry.name for entry in branch.initializer)
            outer_names = {value: value for inner in branch.node for value in inner.input if value not in own_names}
            nodes += bind_nodes(branch.node, prefix, outer_names)
            for entry in branch.initializer:
                entry.name = f"{prefix}.{entry.name}"
                graph.initializer.append(entry)
            results.append(f"{prefix}.{branch.output[0].name}")
        nodes.append(onnx.helper.make_node("Where", [node.input[0], *results], node.output))
    set_nodes(graph, nodes)


def _pad_selections(graph: onnx.GraphProto) -> None:
    """Replace the operators of _SELECTIONS, and append a row to each tensor that their results index."""
    nodes = []
    index_lists: set[str] = set()
    for node in graph.node:
        if text := _SELECTIONS.get(node.op_type):
            names = [entry.name for entry in onnx.parser.parse_graph(text).input]
            bindings = dict(zip(names, node.input, strict=True)) | {"result": node.output[0]}
            nodes += parse_nodes(text, node.name, bindings)
            index_lists.add(node.output[0])
            continue
        # These lists are only reshaped, sliced and indexed.
        if node.op_type != "Shape" and not index_lists.isdisjoint(node.input[:1]):
            index_lists.update(node.output)
        if node.op_type in ("Gather", "GatherND") and node.input[1] in index_lists:
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
            text = _APPEND_ROW.format(axis=axis, value=-1 if node.input[0] in index_lists else 0)
            nodes += parse_nodes(text, f"{node.name}.padding", {"values": node.input[0]})
            node.input[0] = nodes[-1].output[0]
        nodes.append(node)
    set_nodes(graph, nodes)
