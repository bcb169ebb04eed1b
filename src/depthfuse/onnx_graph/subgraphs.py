"""Subgraphs in ONNX's text syntax, which replace the placeholders that a module emits instead of its operators."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import onnx
from numpy.typing import NDArray

from depthfuse.onnx_graph.quantization import Granularity, quantize_nodes
from depthfuse.onnx_graph.standalone import parse_nodes, rename_values
from depthfuse.options.choices import GraphPrecision

OPSET_VERSION = 20
PLACEHOLDER_DOMAIN = "depthfuse"
PLACEHOLDER_OPERATOR = f"{PLACEHOLDER_DOMAIN}::Subgraph"  # it has one input, one output and the attribute `index`


@dataclass(frozen=True)
class Subgraph:
    """A graph with one input and one output, and its weights."""

    text: str
    weights: Sequence[NDArray] = ()  # the values of the inputs of `text` after the first
    # The nodes that run in int8 under that precision, by the names of their outputs in `text`.
    granularities: Mapping[str, Granularity] = field(default_factory=dict)

    def build_graph(self, input_name: str, output_name: str, precision: GraphPrecision) -> onnx.GraphProto:
        """Return the nodes and the initializers that compute the value `output_name` from the value `input_name`."""
        signature = onnx.parser.parse_graph(self.text)
        bindings = {signature.input[0].name: input_name, signature.output[0].name: output_name}
        nodes = parse_nodes(self.text, output_name, bindings)
        weight_names = [f"{output_name}.{entry.name}" for entry in signature.input[1:]]
        weights = dict(zip(weight_names, self.weights, strict=True))
        if precision == "int8":
            granularities = [self.granularities.get(node.output[0]) for node in signature.node]
            nodes, weights = quantize_nodes(nodes, granularities, weights)
        elif precision == "fp16":
            nodes = _wrap_in_float16(nodes, input_name, output_name)
            weights = {name: array.astype(np.float16) for name, array in weights.items()}
        initializers = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
        return onnx.GraphProto(node=nodes, initializer=initializers)


def _wrap_in_float16(nodes: list[onnx.NodeProto], input_name: str, output_name: str) -> list[onnx.NodeProto]:
    """Return `nodes` between a cast of their float32 input to float16 and a cast of their output to float32."""
    half_input, half_output = f"{output_name}.fp16.input", f"{output_name}.fp16.output"
    rename_values(nodes, {input_name: half_input, output_name: half_output})
    return [
        onnx.helper.make_node("Cast", [input_name], [half_input], to=onnx.TensorProto.FLOAT16),
        *nodes,
        onnx.helper.make_node("Cast", [half_output], [output_name], to=onnx.TensorProto.FLOAT),
    ]


class PretrainedLayers(Protocol):
    """The part of a network that is read from a pretrained checkpoint. Keys are those of an `InferenceModule`."""

    def read_tensors(self) -> dict[str, NDArray]:
        """Return the pretrained tensors that traced operators take, by key."""

    def build_subgraph(self, index: int, state: Mapping[str, NDArray]) -> Subgraph:
        """Return the subgraph of the placeholder `index`. `state` has the tensors of the model's own files."""


def create_empty_model() -> onnx.ModelProto:
    """Return a model that imports the operators of any subgraph."""
    opsets = [onnx.helper.make_opsetid("", OPSET_VERSION)]
    return onnx.helper.make_model(onnx.GraphProto(name="subgraphs"), opset_imports=opsets, ir_version=10)
