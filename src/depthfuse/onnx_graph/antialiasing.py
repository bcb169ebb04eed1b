"""Expresses an antialiased resize in operators that every runtime implements."""

import onnx

from depthfuse.onnx_graph.standalone import parse_nodes, set_nodes

# In the text syntax, `Cast<to = 1>` converts to float32, and `Cast<to = 7>` to int64.

# One pass of PyTorch's antialiased bilinear resize: a triangle filter with a radius of one output pixel, truncated
# at the borders. It resizes axis 2 to `size[axis]` and swaps the spatial axes, so that two passes resize both.
_RESIZE_AXIS = """
resize_axis (float[1, C, H, W] image, int64[4] size) => (float[1, C, W, R] result) {{
    axis = Constant<value_int = {axis}>()
    int_output_length = Gather(size, axis)
    shape = Shape(image)
    two = Constant<value_int = 2>()
    int_input_length = Gather(shape, two)
    output_length = Cast<to = 1>(int_output_length)
    input_length = Cast<to = 1>(int_input_length)
    zero = Constant<value_float = 0.0>()
    half = Constant<value_float = 0.5>()
    one = Constant<value_float = 1.0>()
    axis_1 = Constant<value_ints = [1]>()
    scale = Div(input_length, output_length)
    radius = Max(scale, one)
    output_centers = Range(half, output_length, one)
    output_centers_column = Unsqueeze(output_centers, axis_1)
    filter_centers = Mul(output_centers_column, scale)
    filter_starts = Sub(filter_centers, radius)
    shifted_starts = Add(filter_starts, half)
    first_taps = Floor(shifted_starts)
    diameter = Add(radius, radius)
    tap_offsets = Range(zero, diameter, one)
    taps = Add(first_taps, tap_offsets)
    last_index = Sub(input_length, one)
    clipped_taps = Clip(taps, zero, last_index)
    is_inside = Equal(taps, clipped_taps)
    tap_centers = Add(taps, half)
    signed_distances = Sub(tap_centers, filter_centers)
    distances = Abs(signed_distances)
    linear_weights = Sub(radius, distances)
    triangle_weights = Relu(linear_weights)
    truncated_weights = Where(is_inside, triangle_weights, zero)
    weight_sums = ReduceSum(truncated_weights, axis_1)
    normalized_weights = Div(truncated_weights, weight_sums)
    weights = Unsqueeze(normalized_weights, axis_1)
    indices = Cast<to = 7>(clipped_taps)
    tap_values = Gather<axis = 2>(image, indices)
    weighted_sums = MatMul(weights, tap_values)
    axis_3 = Constant<value_ints = [3]>()
    resized = Squeeze(weighted_sums, axis_3)
    result = Transpose<perm = [0, 1, 3, 2]>(resized)
}}"""


def decompose_antialiased_resize(graph: onnx.GraphProto) -> None:
    """Replace each Resize with `antialias` by basic operators.

    OpenVINO ignores that attribute, which changes several percent of a mask's pixels.
    """
    nodes = []
    for node in graph.node:
        is_antialiased = any(attribute.name == "antialias" and attribute.i for attribute in node.attribute)
        if node.op_type != "Resize" or not is_antialiased:
            nodes.append(node)
            continue
        image, _, _, size = node.input
        intermediate = f"{node.name}.intermediate"
        for axis, source, result in ((2, image, intermediate), (3, intermediate, node.output[0])):
            bindings = {"image": source, "size": size, "result": result}
            nodes += parse_nodes(_RESIZE_AXIS.format(axis=axis), f"{node.name}.{axis}", bindings)
    set_nodes(graph, nodes)
