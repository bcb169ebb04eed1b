"""`export`: writes a model as one ONNX file that runs without this package."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from depthfuse.config.depth_input import ExternalEstimate
from depthfuse.config.input_grid import GridSpec, parse_size
from depthfuse.config.input_paths import find_input_paths
from depthfuse.config.model_config import ModelConfig
from depthfuse.config.model_store import EXPORT_FILE, find_model
from depthfuse.errors import DepthfuseError
from depthfuse.inference.backends.onnx_runtime import load_onnx_runtime_graph
from depthfuse.inference.backends.openvino import OpenVinoBackend, import_openvino
from depthfuse.io.files import create_output_directory, write_atomically
from depthfuse.onnx_export.standalone_model import ExportVariant, build_standalone_model
from depthfuse.onnx_export.verification import BackendLoader, verify_export
from depthfuse.options.commands import ExportOptions
from depthfuse.options.declaration import expand_options
from depthfuse.progress import log

_DEFAULT_IMAGE_SIZE = (640, 480)
_PIXEL_GRID = GridSpec(rgb_pixels=1, depth_pixels=1, mask_pixels=1, max_cells=7680 * 4320)  # for --image-size


@expand_options(ExportOptions)
def export(options: ExportOptions) -> dict[str, Any]:
    """Write a model as a standalone ONNX file, after verifying its results against PyTorch's.

    Returns:
        A dict with the path of the `file`, the names of its `inputs`, `optional_inputs` and `outputs`, and the largest
        difference from PyTorch by output name, as `differences` for ONNX Runtime and as `openvino_differences`, which
        may be None.
    """
    model = find_model(options.model)
    variant = _select_variant(options, model.config)
    if model.config.architecture.depth_input == ExternalEstimate("model"):
        log.warning("The estimator is not part of the file. Pass its estimate as the input depth_m.")
    backend_loaders: dict[str, BackendLoader] = {"ONNX Runtime": load_onnx_runtime_graph}
    if options.openvino:
        import_openvino()  # fails before the slow steps if the package is missing
        backend_loaders["OpenVINO"] = OpenVinoBackend
    with _prepare_output_path(options) as path, write_atomically(path) as temporary_path:
        onnx_model = build_standalone_model(model, variant)
        content = onnx_model.SerializeToString()
        differences = verify_export(content, model, variant, backend_loaders)
        temporary_path.write_bytes(content)
    input_names = [entry.name for entry in onnx_model.graph.input]
    default_names = {entry.name for entry in onnx_model.graph.initializer}
    return {
        "file": str(path),
        "inputs": [name for name in input_names if name not in default_names],
        "optional_inputs": [name for name in input_names if name in default_names],
        "outputs": [entry.name for entry in onnx_model.graph.output],
        "differences": differences["ONNX Runtime"],
        "openvino_differences": differences.get("OpenVINO"),
    }


def _select_variant(options: ExportOptions, config: ModelConfig) -> ExportVariant:
    """Return the variant that `options` describe. Raise DepthfuseError if the model has no such variant."""
    architecture = config.architecture
    if architecture.export_blocker:
        raise DepthfuseError(
            f"{options.model} cannot be exported: ONNX has no {architecture.export_blocker}. "
            "Predict from its run directory."
        )
    if architecture.fixed_grid and options.size is None:
        width, height = architecture.grid_spec.get_input_size(config.grid)
        raise DepthfuseError(
            "With this backbone, the file resizes every image to one size, which must have the images' aspect ratio. "
            f"Give --size, such as {width}x{height} for images like those of the training data."
        )
    if options.precision == "int8" and "int8" not in architecture.precisions:
        raise DepthfuseError("--precision int8 requires a DINOv2 backbone. Choose fp32 or fp16.")
    if options.precision == "int8" and config.precision != "int8":
        log.warning("This model predicts in fp32, so int8 may lower its accuracy. Score the file with `eval`.")
    if options.image_size is not None and not options.static:
        raise DepthfuseError("Without --static, the file takes images of any size. Add --static, or omit --image-size.")
    grid = config.grid if options.size is None else parse_size(options.size, architecture.grid_spec)
    height, width = parse_size(options.image_size or _DEFAULT_IMAGE_SIZE, _PIXEL_GRID, "--image-size")
    return ExportVariant(grid, options.precision, (width, height) if options.static else None)


@contextmanager
def _prepare_output_path(options: ExportOptions) -> Iterator[Path]:
    """Yield the path of the new file, in a directory that exists. --out is that path if it ends with .onnx."""
    path = Path(options.out or "")
    if path.suffix.lower() != ".onnx" or path.is_dir():
        with create_output_directory(options.out, "export", find_input_paths(options)) as output_directory:
            yield output_directory / EXPORT_FILE
        return
    if os.path.lexists(path):
        raise DepthfuseError(f"{path} exists already. Delete it, or give --out another name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    yield path
