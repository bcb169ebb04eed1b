"""Builds a model's graph template from the trace of its modules, which models of equal structure share."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from torch import Tensor

from depthfuse.config.input_grid import Grid
from depthfuse.config.model_store import SavedModel
from depthfuse.io.disk_cache import compute_digest
from depthfuse.nn.inference_module import InferenceModule
from depthfuse.onnx_graph import tracing
from depthfuse.onnx_graph.cache import TRACE_CACHE, find_library_versions, get_cached_file
from depthfuse.onnx_graph.source_digest import compute_source_digest
from depthfuse.onnx_graph.template import TemplateHeader, compute_model_digest, describe_structure, read_saved_state
from depthfuse.progress import log

_SCALAR_TYPES = (bool, int, float, str)


def build_template(model: SavedModel, grid: Grid | None) -> onnx.ModelProto:
    """Return the template of `model`. Without `grid`, the graph supports any grid."""
    module = InferenceModule.from_saved(model)
    module.network.prepare_for_export()
    class_modules = {base.__module__ for item in (module.architecture, *module.modules()) for base in type(item).mro()}
    root_modules = sorted(name for name in {*class_modules, tracing.__name__} if name.startswith("depthfuse."))
    source_digest = compute_source_digest(root_modules)

    trace_key = _compute_trace_key(module, f"{source_digest} {grid} {find_library_versions()}")
    proto = onnx.load(get_cached_file(TRACE_CACHE, f"{trace_key}-trace", partial(_write_trace, module, grid)))
    own_state = _bind_weights(proto.graph, module, model)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(value, key) for key, value in own_state.items())
    proto.doc_string = TemplateHeader(
        model_digest=compute_model_digest(model),
        grid=grid,
        root_modules=root_modules,
        source_digest=source_digest,
        state_keys=list(own_state),
    ).model_dump_json()
    return proto


def _write_trace(module: InferenceModule, grid: Grid | None, path: Path) -> None:
    log.info("Tracing the graph. This happens once for each %s.", "network and input size" if grid else "network")
    onnx.save(tracing.trace_module(module, grid), path)


def _compute_trace_key(module: InferenceModule, key_prefix: str) -> str:
    """Return a digest of all that a trace can hold of `module`: everything but the values in its state dict."""
    state = module.state_dict()
    description = [key_prefix, describe_structure(module.architecture)]
    description += [f"{key} {value.dtype} {value.shape}" for key, value in state.items()]
    constants = {key: value for key, value in module.named_buffers() if key not in state}
    for path, submodule in module.named_modules():
        description.append(f"{path} {type(submodule).__qualname__}")
        for name, value in vars(submodule).items():
            items = value if isinstance(value, list | tuple) else [value]
            if isinstance(value, Tensor):
                constants[f"{path}.{name}"] = value
            elif all(isinstance(item, _SCALAR_TYPES) for item in items):
                description.append(f"{name} {value}")
    return compute_digest(constants, repr(description))


def _bind_weights(graph: onnx.GraphProto, module: InferenceModule, model: SavedModel) -> dict[str, NDArray]:
    """Point the weight inputs of `graph` to the files of `model`, and return the state that no such file has."""
    saved_state = read_saved_state(model)
    pretrained_layers = model.config.architecture.open_pretrained_layers(model)
    pretrained_keys = () if pretrained_layers is None else pretrained_layers.read_tensors().keys()
    weight_inputs = {entry.doc_string: entry for entry in graph.input}
    own_state = {}
    for key, tensor in module.state_dict().items():
        if key in pretrained_keys:
            continue
        saved_key = _find_saved_key(key, tensor.numpy(), saved_state)
        if saved_key is None:
            own_state[key] = tensor.numpy()
        elif key in weight_inputs:
            weight_inputs[key].doc_string = saved_key
    return own_state


def _find_saved_key(key: str, value: NDArray, saved_state: Mapping[str, NDArray]) -> str | None:
    """Return the key of a saved tensor that equals `value`, preferably `key`, or None if there is none."""
    candidates = [key] if key in saved_state else saved_state
    return next((name for name in candidates if np.array_equal(saved_state[name], value)), None)
