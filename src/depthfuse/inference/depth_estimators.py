"""External depth estimates as a network's input: from a model with a depth output, or from precomputed maps."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import get_args

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.config.depth_input import ExternalEstimate
from depthfuse.config.model_store import ESTIMATOR_DIRECTORY, SavedModel, find_model, get_bundled_names, read_model_copy
from depthfuse.errors import DepthfuseError
from depthfuse.inference.backends import InferenceBackend, open_backend, resolve_precision
from depthfuse.inference.depth_estimate import estimate_depth
from depthfuse.io.depth_files import DEPTH_SUFFIXES
from depthfuse.io.disk_cache import DiskCache, get_or_compute
from depthfuse.io.files import PathLike, read_bytes
from depthfuse.io.hub import CONFIG_FILE
from depthfuse.io.precomputed import DepthMapKind, PrecomputedFiles, read_precomputed_depth
from depthfuse.options.choices import BackendName, EstimatorKind
from depthfuse.structures import DepthMap, Frame, RgbImage

MISSING_MAPS_MESSAGE = (
    "This model was trained on precomputed depth maps, and requires them. Give their directory with --estimator "
    "(or one map as `estimate` of `Model.predict`)."
)

_MAX_ESTIMATE_PIXELS = 640 * 480  # a larger estimate has no additional detail


class DepthEstimator(ABC):
    """Supplies relative depth as a network's input. Its values are never reported as meters."""

    kind: EstimatorKind
    name: str  # as the user gave it

    @abstractmethod
    def __call__(self, frame: Frame) -> DepthMap:
        """Return the estimate for `frame` at any resolution, with 0 at invalid pixels."""

    @property
    def reads_files(self) -> bool:
        """Whether the estimates come from the user's files."""
        return False

    @property
    def frame_digests(self) -> list[str]:
        """The digests of the frames on which the estimator is known to have been trained."""
        return []


class ModelDepthEstimator(DepthEstimator):
    """Estimates depth with a saved model. With `use_cache`, the estimates are stored on disk."""

    kind = "model"

    def __init__(
        self,
        model: SavedModel,
        name: str,
        device: str,
        threads: int | None,
        backend: BackendName | None = None,
        *,
        use_cache: bool,
    ) -> None:
        if "depth" not in model.config.tasks:
            raise DepthfuseError(f"--estimator {name} has no depth output. Give a model that has one, such as indoor.")
        self.model = model
        self.name = name
        self._device = device
        self._threads = threads
        self._backend_name = backend
        self._precision = resolve_precision(model, device, backend)
        self._cache = DiskCache("estimates") if use_cache else None

    def __call__(self, frame: Frame) -> DepthMap:
        log_depth = get_or_compute(self._cache, self._cache_key_prefix, self._compute_log_depth, frame.rgb)
        return np.exp(log_depth, dtype=np.float32)

    @property
    def frame_digests(self) -> list[str]:
        return self.model.config.frame_digests

    @cached_property
    def _backend(self) -> InferenceBackend:
        """Opened on the first cache miss."""
        return open_backend(self.model, self._device, self._threads, self._precision, self._backend_name)

    @cached_property
    def _cache_key_prefix(self) -> str:
        """Identifies everything except the image that an estimate depends on."""
        if self._cache is None:
            return ""
        weights_digest = hashlib.sha256(read_bytes(self.model.export_path or self.model.weights_path)).hexdigest()
        config_json = self.model.config.model_dump_json(include={"backbone_sha256", "architecture", "grid"})
        return f"{weights_digest} {self._precision} {config_json}"

    def _compute_log_depth(self, rgb: RgbImage) -> NDArray[np.float16]:
        """Return the estimate in the form in which it is cached: float16 logarithms, at a limited resolution."""
        depth_m: NDArray = estimate_depth(self._backend, self.model, rgb).depth_m
        scale = math.sqrt(_MAX_ESTIMATE_PIXELS / depth_m.size)
        if scale < 1:
            height, width = (math.ceil(scale * length) for length in depth_m.shape)
            depth_m = cv2.resize(depth_m, (width, height), interpolation=cv2.INTER_AREA)
        return np.log(depth_m).astype(np.float16)


class PrecomputedDepthEstimator(DepthEstimator):
    """Supplies another tool's depth maps: the frame's own `precomputed_depth`, or else its file under `path`."""

    kind: DepthMapKind

    def __init__(self, path: PathLike | None, kind: DepthMapKind) -> None:
        self.name = str(path)
        self.kind = kind
        self._files = None if path is None else PrecomputedFiles(path, DEPTH_SUFFIXES)

    def __call__(self, frame: Frame) -> DepthMap:
        if frame.precomputed_depth is not None:
            return frame.precomputed_depth
        if self._files is None:
            raise DepthfuseError(MISSING_MAPS_MESSAGE)
        return read_precomputed_depth(self._files.find_file(frame.name), self.kind, frame)

    @property
    def reads_files(self) -> bool:
        return self._files is not None


def open_depth_estimator(
    text: PathLike,
    device: str,
    threads: int | None,
    *,
    use_cache: bool,
    find_model: Callable[[PathLike], SavedModel] = find_model,
) -> DepthEstimator:
    """Return the estimator that `text` names: MODEL, DIRECTORY:depth or DIRECTORY:inverse."""
    if (estimator := _parse_precomputed_estimator(text)) is not None:
        return estimator
    directory = Path(text)
    if not directory.exists():
        # The suffix after the colon may be mistyped.
        directory = Path(str(text).rpartition(":")[0] or text)
    if directory.is_dir() and not (directory / CONFIG_FILE).exists() and text not in get_bundled_names():
        raise DepthfuseError(
            f"--estimator {text} is not a model. If it contains depth maps, specify their kind: {directory}:depth if "
            f"values increase with distance, or {directory}:inverse if they decrease, as in MiDaS and Depth Anything."
        )
    return ModelDepthEstimator(find_model(text), str(text), device, threads, use_cache=use_cache)


def resolve_depth_estimator(
    saved: SavedModel,
    override: DepthEstimator | PathLike | None,
    device: str,
    threads: int | None,
    backend: BackendName | None = None,
    *,
    use_cache: bool,
) -> DepthEstimator | None:
    """Return the estimator that `saved` was trained with, or `override`, which must be of the same kind.

    The result is None for a model that takes no external estimate.
    """
    depth_input = saved.config.architecture.depth_input
    if not isinstance(depth_input, ExternalEstimate):
        if override is not None:
            raise DepthfuseError("This model takes no external depth estimate. Omit --estimator.")
        return None
    if isinstance(override, DepthEstimator):
        return override

    precomputed_estimator = None if override is None else _parse_precomputed_estimator(override)
    if depth_input.kind != "model":
        if override in get_bundled_names():
            raise DepthfuseError(
                "This model was trained on precomputed depth maps. Give --estimator their directory, not a model."
            )
        return precomputed_estimator or PrecomputedDepthEstimator(override, depth_input.kind)
    if precomputed_estimator is not None:
        raise DepthfuseError("This model was trained on a model's estimate. Give --estimator a model, not depth maps.")
    if override:
        return ModelDepthEstimator(find_model(override), str(override), device, threads, backend, use_cache=use_cache)

    directory = saved.directory / ESTIMATOR_DIRECTORY
    if saved.export_path or not directory.is_dir():
        raise DepthfuseError(
            f"{saved.export_path or saved.directory} does not include the model that estimates its depth. Give "
            f"--estimator the directory `{ESTIMATOR_DIRECTORY}` of its run, or another model with a depth output."
        )
    return ModelDepthEstimator(
        read_model_copy(directory), str(directory), device, threads, backend, use_cache=use_cache
    )


def _parse_precomputed_estimator(text: PathLike) -> PrecomputedDepthEstimator | None:
    """Return the estimator for PATH:depth or PATH:inverse, or None if `text` has neither form."""
    path, _, suffix = str(text).rpartition(":")
    for kind in get_args(DepthMapKind):
        if path and suffix == kind:
            return PrecomputedDepthEstimator(path, kind)
    return None
