"""Traces an `InferenceModule` to a float32 ONNX graph that holds none of its weights."""

import gc
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from onnxscript import ir, opset20
from torch import Tensor

from depthfuse.config.architecture import Architecture
from depthfuse.config.depth_input import AuxiliaryModality
from depthfuse.config.input_grid import Grid
from depthfuse.nn.inference_module import InferenceModule
from depthfuse.onnx_graph.subgraphs import OPSET_VERSION
from depthfuse.onnx_graph.template import iterate_messages
from depthfuse.onnx_graph.tool_logging import suppress_tool_logging


def trace_module(module: InferenceModule, grid: Grid | None) -> onnx.ModelProto:
    """Return the graph of `module`. Without `grid`, it supports any grid.

    Each entry of the state dict that the graph reads is an input, whose `doc_string` is the entry's key.
    """
    dynamic_size = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    state_keys = module.state_dict().keys()
    with suppress_tool_logging(), _disable_garbage_collection():
        program = torch.onnx.export(
            module,
            _create_example_inputs(module.architecture, grid),
            input_names=module.input_names,
            output_names=module.output_names,
            dynamic_shapes=[dynamic_size, dynamic_size, None if grid else dynamic_size, None, None],
            custom_translation_table={
                torch.ops.depthfuse.nms.default: _translate_nms,
                torch.ops.torchvision.roi_pool.default: _translate_roi_pool,
            },
            opset_version=OPSET_VERSION,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        # Before the optimization, which would fold the weights into other constants.
        _convert_to_inputs(program.model.graph, state_keys)
        program.optimize()
    proto = program.model_proto
    # The exporter's metadata has stack traces with local paths.
    for message in list(iterate_messages(proto)):
        if hasattr(message, "metadata_props"):
            message.ClearField("metadata_props")
    return proto


def _convert_to_inputs(graph: ir.Graph, keys: Collection[str]) -> None:
    """Remove the initializers of `graph` whose names are in `keys`, and declare those that it reads as inputs."""
    for key in sorted(graph.initializers.keys() & keys):
        value = graph.initializers.pop(key)
        value.const_value = None
        value.doc_string = key
        if value.uses():
            graph.inputs.append(value)


def _create_example_inputs(architecture: Architecture, grid: Grid | None) -> tuple[Tensor, ...]:
    """Return the graph's inputs. All dimensions differ, so that the tracer does not assume that two are equal."""
    second_input_shape = [29, 31]
    if isinstance(architecture.depth_input, AuxiliaryModality):
        second_input_shape.append(architecture.depth_input.channel_count)
    rgb = torch.zeros(41, 53, 3, dtype=torch.uint8)
    return rgb, torch.zeros(second_input_shape), torch.zeros(grid or (17, 23)), torch.zeros(1), torch.zeros(1)


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector, which takes a fifth of the time to trace a graph."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _translate_nms(boxes_xyxy: Any, scores: Any, iou_threshold: Any, score_threshold: Any) -> Any:
    """Translate `depthfuse::nms` to NonMaxSuppression on one image and one class."""
    operators: Any = opset20  # its annotations reject the Python constants that it accepts
    batch_boxes = operators.Unsqueeze(boxes_xyxy, [0])
    batch_scores = operators.Unsqueeze(scores, [0, 1])
    max_count = operators.Shape(scores)
    selected = operators.NonMaxSuppression(batch_boxes, batch_scores, max_count, iou_threshold, score_threshold)
    return operators.Gather(selected, 2, axis=1)  # the columns are the image, the class and the box


def _translate_roi_pool(features: Any, rois: Any, scale: float, rows: int, columns: int) -> tuple[Any, Any]:
    """Translate `torchvision::roi_pool`, on whose arguments the exporter's own translation fails.

    The second result is a placeholder for the argmax, which only the backward pass reads.
    """
    pooled = opset20.MaxRoiPool(features, rois, pooled_shape=(rows, columns), spatial_scale=scale)
    return pooled, opset20.Cast(pooled, to=onnx.TensorProto.INT32)
