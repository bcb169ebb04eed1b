"""Converts a model's cached graph to the content of an exported file."""

import json
import math
from dataclasses import dataclass

import numpy as np
import onnx

from depthfuse.config.architecture import MIN_MASK_SCORE, Architecture
from depthfuse.config.depth_input import ExternalEstimate, MeasuredDepth
from depthfuse.config.input_grid import Grid, fit_grid_to_aspect
from depthfuse.config.model_config import FORMAT_VERSION, METADATA_KEY, ModelConfig
from depthfuse.config.model_store import SavedModel
from depthfuse.errors import DepthfuseError
from depthfuse.extras import TRAIN_EXTRA_FIX
from depthfuse.onnx_export.graph_rewrites import (
    embed_grid_selection,
    fix_input_value,
    remove_unused_initializers,
    set_input_default,
    store_weights_in_float16,
)
from depthfuse.onnx_export.static_shapes import MAX_FOLDED_SIZE, make_static
from depthfuse.onnx_graph.antialiasing import decompose_antialiased_resize
from depthfuse.onnx_graph.cache import get_graph_path
from depthfuse.onnx_graph.standalone import (
    INTERNAL_OUTPUTS,
    MAP_INPUT_NAMES,
    append_graph,
    clean_depth_input,
    invalidate_estimate_outside_domain,
    normalize_map_input,
)
from depthfuse.options.choices import DEFAULT_CONF, GraphPrecision, Task


@dataclass(frozen=True)
class ExportVariant:
    """How a model is exported."""

    grid: Grid  # for the aspect ratio of the training images, unless the architecture has a fixed grid
    precision: GraphPrecision = "fp32"
    image_size: tuple[int, int] | None = None  # the width and the height for static shapes, or None for any size

    def select_grid(self, architecture: Architecture, image_size: tuple[int, int]) -> Grid:
        """Return the grid on which the file processes an image of `image_size`."""
        width, height = image_size
        return self.grid if architecture.fixed_grid else fit_grid_to_aspect(self.grid, width / height)


def build_standalone_model(model: SavedModel, variant: ExportVariant) -> onnx.ModelProto:
    """Return the cached graph of `model`, rewritten so that it needs neither this package nor config.json."""
    architecture = model.config.architecture
    onnx_model = onnx.load(get_graph_path(model, variant.precision, variant.grid if architecture.fixed_grid else None))
    graph = onnx_model.graph
    fix_input_value(graph, "nms_iou", [architecture.nms_iou])
    if variant.image_size is not None:
        fix_input_value(graph, "grid", np.zeros(variant.select_grid(architecture, variant.image_size)))
    elif not architecture.fixed_grid:
        embed_grid_selection(graph, variant.grid)
    decompose_antialiased_resize(graph)
    _add_metric_nodes(graph, model.config)
    _remove_internal_inputs_and_outputs(graph, model.config.tasks)
    remove_unused_initializers(graph)
    if variant.precision != "fp32":
        store_weights_in_float16(graph, min_size=MAX_FOLDED_SIZE + 1)
    if variant.image_size is None:
        _set_optional_inputs(graph, architecture)
    else:
        onnx_model = _fix_shapes(onnx_model, variant.image_size)
    onnx.helper.set_model_props(onnx_model, _build_metadata(model.config, variant))
    return onnx_model


def _add_metric_nodes(graph: onnx.GraphProto, config: ModelConfig) -> None:
    """Add what `predict` does with depth before and after the graph."""
    architecture = config.architecture
    takes_meters = isinstance(architecture.depth_input, MeasuredDepth)
    if "instance" in config.tasks and architecture.modality == "depth" and not architecture.uses_external_estimate:
        takes_meters = True
        try:
            from depthfuse.onnx_export.object_distances import build_distance_graph
        except ModuleNotFoundError as error:
            raise DepthfuseError(f"Exporting instance masks requires {error.name}. {TRAIN_EXTRA_FIX}") from None
        append_graph(graph, build_distance_graph())
    if takes_meters:
        clean_depth_input(graph)
    match architecture.depth_input:
        case ExternalEstimate("depth" | "inverse" as kind):
            normalize_map_input(graph, kind)
    if "depth" in config.tasks and any(entry.name == "domain_distance" for entry in graph.output):
        invalidate_estimate_outside_domain(graph)


def _remove_internal_inputs_and_outputs(graph: onnx.GraphProto, tasks: tuple[Task, ...]) -> None:
    """Remove the input `grid`, the inputs that no node reads, and the outputs that belong to none of `tasks`."""
    required_inputs = {name for node in graph.node for name in node.input} - {"grid"}
    for entry in list(graph.input):
        if entry.name not in required_inputs:
            graph.input.remove(entry)
    for entry in list(graph.output):
        if entry.name in INTERNAL_OUTPUTS or (entry.name == "estimated_m" and "depth" not in tasks):
            graph.output.remove(entry)


def _set_optional_inputs(graph: onnx.GraphProto, architecture: Architecture) -> None:
    """Give a default value to each input that the network itself does not need."""
    set_input_default(graph, "min_mask_score", [DEFAULT_CONF])
    set_input_default(graph, "intrinsics", [math.nan] * 4)
    if not (isinstance(architecture.depth_input, MeasuredDepth) or architecture.uses_external_estimate):
        set_input_default(graph, "depth_m", [[0]])


def _fix_shapes(onnx_model: onnx.ModelProto, image_size: tuple[int, int]) -> onnx.ModelProto:
    """Return `onnx_model` with static shapes. All of its inputs are required, as in the runtimes that need them."""
    if sum(node.op_type == "NonMaxSuppression" for node in onnx_model.graph.node) > 1:
        raise DepthfuseError("The number of a Faster R-CNN's proposals varies between images. Omit --static.")
    fix_input_value(onnx_model.graph, "min_mask_score", [MIN_MASK_SCORE])
    width, height = image_size
    return make_static(onnx_model, dict.fromkeys(["colour", "extra", *MAP_INPUT_NAMES.values()], (height, width)))


def _build_metadata(config: ModelConfig, variant: ExportVariant) -> dict[str, str]:
    """Return the file's metadata: the class names, and the config without the records that contain local paths."""
    exported_config = config.remove_paths().model_copy(
        update={
            "format_version": FORMAT_VERSION,
            "backbone": None,
            "grid": variant.grid,
            "precision": "int8" if variant.precision == "int8" else "fp32",  # a CPU computes fp16 layers in fp32
            "recipe": {},
            "training": {},
            "scores": None,
        }
    )
    return {
        "mask_classes": json.dumps([category.name for category in config.architecture.mask_classes]),
        "box_classes": json.dumps([category.name for category in config.architecture.box_classes]),
        METADATA_KEY: exported_config.model_dump_json(),
    }
