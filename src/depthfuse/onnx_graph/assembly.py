"""Fills a graph template with a model's weights and its backbone's, in any precision. It needs no PyTorch."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path

import onnx
from numpy.typing import NDArray

from depthfuse.config.model_store import SavedModel
from depthfuse.errors import FileError
from depthfuse.onnx_graph.subgraphs import PLACEHOLDER_DOMAIN
from depthfuse.onnx_graph.template import GraphTemplate, read_saved_state
from depthfuse.options.choices import GraphPrecision


def write_graph(model: SavedModel, template: GraphTemplate, precision: GraphPrecision, path: Path) -> None:
    """Write the complete ONNX model to `path`. `template` is consumed."""
    # Parsing concatenated protobuf messages merges them, so only one part needs to be in memory at a time.
    with path.open("wb") as file:
        try:
            for part in _generate_parts(model, template, precision):
                file.write(part.SerializeToString())
        except (LookupError, ValueError) as error:
            problem = f"does not match the model's weights ({type(error).__name__}: {error})."
            raise FileError(model.template_path, problem, "Delete it, and run `depthfuse trace`.") from None


def _generate_parts(model: SavedModel, template: GraphTemplate, precision: GraphPrecision) -> Iterator[onnx.ModelProto]:
    """Yield the model without nodes, and then its nodes in order. Each placeholder's subgraph is one part."""
    proto = template.proto
    _require_unique_weights(proto.graph)
    state = read_saved_state(model) | _remove_initializers(proto.graph, set(template.header.state_keys))
    pretrained_layers = model.config.architecture.open_pretrained_layers(model)
    if pretrained_layers is not None:
        state |= pretrained_layers.read_tensors()
    _replace_weight_inputs(proto.graph, state)
    for opset in list(proto.opset_import):
        if opset.domain == PLACEHOLDER_DOMAIN:
            proto.opset_import.remove(opset)
    nodes = list(proto.graph.node)
    proto.graph.ClearField("node")
    proto.ClearField("doc_string")
    yield proto

    for is_placeholder, group in groupby(nodes, lambda node: node.domain == PLACEHOLDER_DOMAIN):
        if not is_placeholder:
            yield onnx.ModelProto(graph=onnx.GraphProto(node=group))
            continue
        if pretrained_layers is None:
            raise ValueError("the model has no pretrained layers")
        for node in group:
            subgraph = pretrained_layers.build_subgraph(_get_block_index(node), state)
            yield onnx.ModelProto(graph=subgraph.build_graph(node.input[0], node.output[0], precision))


def _require_unique_weights(graph: onnx.GraphProto) -> None:
    """Raise ValueError if `graph` takes a tensor or a block twice, by which a small template could fill the disk."""
    keys = [entry.doc_string for entry in graph.input if entry.doc_string]
    keys += [f"block {_get_block_index(node)}" for node in graph.node if node.domain == PLACEHOLDER_DOMAIN]
    for key, count in Counter(keys).items():
        if count > 1:
            raise ValueError(f"{key} occurs {count} times")


def _get_block_index(placeholder: onnx.NodeProto) -> int:
    return onnx.helper.get_node_attr_value(placeholder, "index")


def _remove_initializers(graph: onnx.GraphProto, names: set[str]) -> dict[str, NDArray]:
    """Remove the initializers `names` from `graph`, and return their values."""
    values = {}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in names:
            initializer = graph.initializer.pop(index)
            values[initializer.name] = onnx.numpy_helper.to_array(initializer)
    return values


def _replace_weight_inputs(graph: onnx.GraphProto, state: Mapping[str, NDArray]) -> None:
    """Replace each input of `graph` that names a key by an initializer with that entry of `state`."""
    for entry in [entry for entry in graph.input if entry.doc_string]:
        tensor_type = entry.type.tensor_type
        value = state[entry.doc_string].astype(onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))
        if value.shape != tuple(dimension.dim_value for dimension in tensor_type.shape.dim):
            raise ValueError(f"{entry.doc_string} has the shape {value.shape}")
        graph.initializer.append(onnx.numpy_helper.from_array(value, entry.name))
        graph.input.remove(entry)
