"""Segmentation, object detection and positions in meters, from color + depth or from an RGB image alone."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# Both libraries send telemetry unless these variables are set before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

__version__ = "0.8.0"
__all__ = [
    "Bitmap",
    "Box3D",
    "Camera",
    "DepthfuseError",
    "DetectedObject",
    "Model",
    "PointCloud",
    "Prediction",
    "Tracker",
    "check",
    "compare",
    "decode_ros_messages",
    "evaluate",
    "export",
    "extract",
    "label",
    "load",
    "measure_objects",
    "predict_files",
    "read_depth",
    "train",
    "write_submission",
]

if TYPE_CHECKING:
    from depthfuse.comparison.compare import compare
    from depthfuse.dataset_check.check import check
    from depthfuse.errors import DepthfuseError
    from depthfuse.evaluation.cityscapes_submission import write_submission
    from depthfuse.evaluation.evaluate import evaluate
    from depthfuse.inference.external_detections import measure_objects
    from depthfuse.inference.pipeline import predict_files
    from depthfuse.inference.prediction import Prediction
    from depthfuse.inference.predictor import Model, load
    from depthfuse.inference.tracking.tracker import Tracker
    from depthfuse.io.depth import read_depth
    from depthfuse.io.ros.predict_arguments import decode_ros_messages
    from depthfuse.labeling.extraction.extract import extract
    from depthfuse.labeling.label import label
    from depthfuse.onnx_export.export import export
    from depthfuse.structures import Bitmap, Box3D, Camera, DetectedObject, PointCloud
    from depthfuse.training.train import train

_MODULE_BY_NAME = {
    "Bitmap": "structures",
    "Box3D": "structures",
    "Camera": "structures",
    "DepthfuseError": "errors",
    "DetectedObject": "structures",
    "Model": "inference.predictor",
    "PointCloud": "structures",
    "Prediction": "inference.prediction",
    "Tracker": "inference.tracking.tracker",
    "check": "dataset_check.check",
    "compare": "comparison.compare",
    "decode_ros_messages": "io.ros.predict_arguments",
    "evaluate": "evaluation.evaluate",
    "export": "onnx_export.export",
    "extract": "labeling.extraction.extract",
    "label": "labeling.label",
    "load": "inference.predictor",
    "measure_objects": "inference.external_detections",
    "predict_files": "inference.pipeline",
    "read_depth": "io.depth",
    "train": "training.train",
    "write_submission": "evaluation.cityscapes_submission",
}
_TRAIN_EXTRA_NAMES = ("compare", "export", "train")


def _import_public_name(name: str) -> object:
    """Import a public name on first use, so that each command loads only the libraries that it needs."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'depthfuse' has no attribute {name!r}")
    if name in _TRAIN_EXTRA_NAMES:
        from depthfuse.extras import has_train_extra, require_train_extra

        if not has_train_extra():  # the call fails, and not the import, so that `from depthfuse import *` works
            return lambda *_, **__: require_train_extra(f"`{name}`")
    return getattr(import_module(f"depthfuse.{_MODULE_BY_NAME[name]}"), name)


if not TYPE_CHECKING:  # a type checker would accept any misspelled name
    __getattr__ = _import_public_name


def __dir__() -> list[str]:
    return __all__
