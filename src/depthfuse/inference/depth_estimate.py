"""A model's depth estimate for one image, and whether it holds in meters."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from depthfuse.config.input_grid import fit_grid_to_aspect
from depthfuse.config.model_config import ModelConfig
from depthfuse.config.model_store import SavedModel
from depthfuse.inference.backends import EMPTY_DEPTH, InferenceBackend, build_graph_inputs
from depthfuse.io.depth_statistics import compute_median_depth
from depthfuse.structures import Camera, DepthMap, RgbImage, compute_relative_focal_length


@dataclass(frozen=True)
class DepthEstimate:
    """Depth that a model has estimated from RGB alone."""

    depth_m: DepthMap
    # The result of `nn.domain.DomainDistance`, or None for a model without a description of its training images.
    domain_distance: float | None

    @classmethod
    def from_graph_outputs(cls, outputs: dict[str, NDArray], config: ModelConfig, camera: Camera | None) -> Self | None:
        """Return the estimate among a graph's `outputs`, for the focal length of `camera`, or None if there is none."""
        if "estimated_m" not in outputs:
            return None
        depth_m = outputs["estimated_m"]
        training_focal_length = config.data.get("focal_length")
        if camera is not None and training_focal_length:
            # A network infers distance from apparent size, which is proportional to the focal length.
            depth_m = depth_m * np.float32(compute_relative_focal_length(camera) / training_focal_length)
        return cls(depth_m, outputs["domain_distance"].item() if "domain_distance" in outputs else None)

    @property
    def is_in_domain(self) -> bool:
        """Whether the image resembles the training images, so that the estimate's scale is reliable."""
        return self.domain_distance is None or self.domain_distance <= 1

    def to_relative_depth(self) -> DepthMap:
        """Return the estimate divided by its median."""
        return self.depth_m / np.float32(compute_median_depth(self.depth_m) or 1)


def estimate_depth(
    backend: InferenceBackend, saved: SavedModel, rgb: RgbImage, camera: Camera | None = None
) -> DepthEstimate:
    """Return the depth that the model `saved`, which has a depth output and runs in `backend`, estimates from `rgb`."""
    height, width = rgb.shape[:2]
    grid = fit_grid_to_aspect(saved.config.grid, width / height)
    outputs = backend(build_graph_inputs(saved.config.architecture, rgb, EMPTY_DEPTH, grid, min_mask_score=1))
    estimate = DepthEstimate.from_graph_outputs(outputs, saved.config, camera)
    assert estimate is not None
    return estimate
