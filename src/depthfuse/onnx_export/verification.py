"""Compares the results of an exported file with those of PyTorch."""

from collections.abc import Callable, Mapping

import cv2
import numpy as np
import onnx
from numpy.typing import NDArray

from depthfuse.config.architecture import Architecture
from depthfuse.config.depth_input import AuxiliaryModality, ExternalEstimate
from depthfuse.config.model_store import SavedModel
from depthfuse.errors import DepthfuseError
from depthfuse.inference.backends import InferenceBackend, build_graph_inputs
from depthfuse.inference.backends.pytorch import PytorchBackend
from depthfuse.inference.demo import load_sample_pair
from depthfuse.io.precomputed import read_precomputed_depth
from depthfuse.onnx_export.output_differences import TOLERANCES, compute_differences
from depthfuse.onnx_export.standalone_model import ExportVariant
from depthfuse.onnx_graph.standalone import INTERNAL_ESTIMATE, MAP_INPUT_NAMES, add_outputs, remove_input_defaults
from depthfuse.options.choices import GraphPrecision
from depthfuse.structures import Frame

BackendLoader = Callable[[bytes], InferenceBackend]  # takes a serialized ONNX model

_IMAGE_SIZES = ((640, 480), (848, 480), (1242, 375))  # width and height
_INTRINSICS = (520.0, 530.0, 310.0, 250.0)  # fx, fy, cx and cy; all differ, so that a confusion shows
_DARK_DIVISOR = 8  # of the pixel values, so that the color restorer replaces the image
_MAX_QUOTED_ERROR_LENGTH = 300


def verify_export(
    content: bytes, model: SavedModel, variant: ExportVariant, backend_loaders: Mapping[str, BackendLoader]
) -> dict[str, dict[str, float]]:
    """Return each backend's largest differences from PyTorch over the variant's image sizes, by output name.

    A model with a color restorer also gets a dark image, which takes the other branch of its graph.
    Raise DepthfuseError if a backend cannot run the serialized ONNX model `content`, or exceeds TOLERANCES.
    """
    reference_backend = PytorchBackend.from_saved(model, "cpu")
    image_sizes = _IMAGE_SIZES if variant.image_size is None else [variant.image_size]
    sample_inputs = [_build_sample_inputs(model.config.architecture, variant, size) for size in image_sizes]
    if model.config.architecture.restores_color:
        sample_inputs.append(sample_inputs[0] | {"colour": sample_inputs[0]["colour"] // _DARK_DIVISOR})
    expected_outputs = [reference_backend(inputs) for inputs in sample_inputs]
    file_inputs = [_convert_to_file_inputs(inputs, model.config.architecture) for inputs in sample_inputs]
    # The sample is outside most models' domain, where `estimated_m` alone would verify only zeros.
    onnx_model = onnx.load_from_string(content)
    add_outputs(onnx_model.graph, [INTERNAL_ESTIMATE, "domain_distance"])
    remove_input_defaults(onnx_model.graph)
    content = onnx_model.SerializeToString()
    differences_by_backend = {}
    for backend_name, load_backend in backend_loaders.items():
        try:
            backend = load_backend(content)
            actual_outputs = [backend(inputs) for inputs in file_inputs]
        except RuntimeError as error:
            reason = " ".join(str(error).split())[-_MAX_QUOTED_ERROR_LENGTH:]
            raise DepthfuseError(f"{backend_name} cannot run this model, so nothing was written: {reason}") from None
        by_sample = [
            compute_differences(actual, expected, inputs, variant.precision)
            for actual, expected, inputs in zip(actual_outputs, expected_outputs, sample_inputs, strict=True)
        ]
        # `np.max` propagates NaN, unlike `max`.
        differences = {name: float(np.max([entry[name] for entry in by_sample])) for name in by_sample[0]}
        _require_within_tolerances(backend_name, differences, variant.precision)
        differences_by_backend[backend_name] = differences
    return differences_by_backend


def _require_within_tolerances(backend_name: str, differences: dict[str, float], precision: GraphPrecision) -> None:
    """Raise DepthfuseError if one of `differences` is NaN or exceeds its entry in TOLERANCES."""
    fix = f"Try another version of {backend_name} or of torch." if precision == "fp32" else "Omit --precision."
    for output_name, difference in differences.items():
        tolerance = TOLERANCES[output_name][precision]
        if not difference <= tolerance:  # also true for NaN
            raise DepthfuseError(
                f"In {backend_name}, the output {output_name} differs from PyTorch's by {difference:.3g}, more than "
                f"{tolerance}, so nothing was written. {fix}"
            )


def _build_sample_inputs(
    architecture: Architecture, variant: ExportVariant, size: tuple[int, int]
) -> dict[str, NDArray]:
    """Return the graph's inputs for the demo image, resized to `size` (width, height)."""
    rgb, depth_m = (cv2.resize(values, size, interpolation=cv2.INTER_NEAREST) for values in load_sample_pair())
    second_input = depth_m
    if isinstance(architecture.depth_input, AuxiliaryModality):
        second_input = np.dstack([depth_m] * architecture.depth_input.channel_count)
    elif architecture.uses_precomputed_depth:
        second_input = read_precomputed_depth(depth_m, "depth", Frame(np.asarray(rgb, np.uint8)))
    inputs = build_graph_inputs(architecture, rgb, second_input, variant.select_grid(architecture, size))
    return inputs | {"intrinsics": np.array(_INTRINSICS, np.float32)}


def _convert_to_file_inputs(inputs: dict[str, NDArray], architecture: Architecture) -> dict[str, NDArray]:
    """Return `inputs` with a normalized depth map replaced by a precomputed map of another scale that yields it."""
    match architecture.depth_input:
        case ExternalEstimate("depth" | "inverse" as kind):
            depth = np.where(inputs["depth_m"] > 0, 10 * inputs["depth_m"], np.float32(np.nan))
            return inputs | {MAP_INPUT_NAMES[kind]: 1 / depth if kind == "inverse" else depth}
    return inputs
