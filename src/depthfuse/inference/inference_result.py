"""A model's outputs for one frame, before any threshold."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from depthfuse.config.model_config import ModelConfig
from depthfuse.inference.depth_estimate import DepthEstimate
from depthfuse.inference.graph_detections import add_alternatives, read_detections
from depthfuse.structures import Camera, DepthMap, Detections, Mask


class RawOutputs(TypedDict, total=False):
    """A model's outputs at the image's resolution, before any threshold. The key of a task that it lacks is absent."""

    segment: Mask
    detect: Detections
    instance: Detections  # those of `detect`, which then have masks
    depth: DepthMap  # estimated from RGB alone


@dataclass(frozen=True)
class InferenceResult:
    """A model's outputs for one frame, and the measured depth that accompanies them."""

    outputs: RawOutputs
    measured_depth_m: DepthMap | None = None  # None if the sensor delivered none, or --depth-source excludes it
    is_sensor_dropout: bool = False
    is_color_dropout: bool = False
    has_usable_input: bool = True  # False for a color dropout in which the network has no other sensor's input
    estimate: DepthEstimate | None = None  # that of `outputs["depth"]`; without that task, it only validates units
    mask_confidence: NDArray[np.float32] | None = None  # (h, w) the probability of the class in `outputs["segment"]`
    top_boxes: NDArray[np.float32] | None = None  # from a model with an instance head; see `add_alternatives`
    # Set instead of `estimate` and `outputs["depth"]` if measured depth has entered the backbone.
    run_without_depth: Callable[[], InferenceResult] | None = None

    def complete_detections(self) -> Self:
        """Return the result with the detector's complete list, on which AP is defined, as `outputs["detect"]`."""
        if self.top_boxes is None:
            return self
        outputs = self.outputs.copy()
        outputs["detect"] = add_alternatives(outputs["detect"], self.top_boxes)
        return replace(self, outputs=outputs, top_boxes=None)

    def resolve_estimate(self) -> Self:
        """Return the result with the model's estimate from RGB alone, which may take a second pass of the network."""
        if self.run_without_depth is None:
            return self
        rgb_result = self.run_without_depth()
        return replace(
            self, outputs=rgb_result.outputs | self.outputs, estimate=rgb_result.estimate, run_without_depth=None
        )


def read_graph_outputs(
    graph_outputs: dict[str, NDArray], config: ModelConfig, camera: Camera | None
) -> InferenceResult:
    """Return the graph's outputs by task, without any measured depth."""
    estimate = DepthEstimate.from_graph_outputs(graph_outputs, config, camera)
    outputs = RawOutputs()
    if "mask" in graph_outputs:
        outputs["segment"] = graph_outputs["mask"]
    if "scores" in graph_outputs:
        outputs["detect"] = read_detections(graph_outputs, config.architecture.is_box_only)
    if "instances" in graph_outputs:
        outputs["instance"] = outputs["detect"]
    if estimate is not None and "depth" in config.tasks:
        outputs["depth"] = estimate.depth_m
    return InferenceResult(
        outputs,
        estimate=estimate,
        mask_confidence=graph_outputs.get("mask_confidence"),
        top_boxes=graph_outputs.get("top_boxes"),
    )
