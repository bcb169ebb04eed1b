"""Converts a frame to the inputs of a model's graph, and the graph's outputs to a result."""

from dataclasses import dataclass, replace
from functools import cache, partial

from depthfuse.config.input_grid import Grid, fit_grid_to_aspect, parse_size
from depthfuse.config.model_store import SavedModel
from depthfuse.errors import DepthfuseError
from depthfuse.inference.backends import EMPTY_DEPTH, GraphValues, InferenceBackend, build_graph_inputs
from depthfuse.inference.depth_estimators import DepthEstimator
from depthfuse.inference.depth_selection import select_measured_depth, select_second_input, validate_depth_source
from depthfuse.inference.inference_result import InferenceResult, read_graph_outputs
from depthfuse.io.exposure import classify_exposure
from depthfuse.options.choices import DepthSource, InputSize
from depthfuse.structures import DepthMap, Frame, ProposalSource


@dataclass(frozen=True)
class GraphRequest:
    """The graph's inputs for one frame, and what is required to interpret its outputs."""

    saved: SavedModel
    frame: Frame
    inputs: GraphValues
    depth_source: DepthSource
    measured_depth_m: DepthMap | None

    def read_result(self, outputs: GraphValues, backend: InferenceBackend) -> InferenceResult:
        """Return the result for `outputs`. If measured depth has affected the estimate, a deferred one replaces it."""
        config = self.saved.config
        second_input_name = config.architecture.second_input_name
        takes_measured_depth = self.inputs[second_input_name] is self.measured_depth_m
        read_outputs = partial(read_graph_outputs, config=config, camera=self.frame.camera)
        run_without_depth = None
        if takes_measured_depth and outputs.get("restored", False) and "estimated_m" in outputs:
            del outputs["estimated_m"]
            rgb_inputs = self.inputs | {second_input_name: EMPTY_DEPTH}
            run_without_depth = cache(lambda: read_outputs(backend(rgb_inputs)))
        expects_depth = self.depth_source == "auto" and self.frame.depth_m is not None
        is_color_dropout = classify_exposure(self.frame.rgb) == "unusable"
        return replace(
            read_outputs(outputs),
            run_without_depth=run_without_depth,
            measured_depth_m=self.measured_depth_m,
            is_sensor_dropout=expects_depth and self.measured_depth_m is None,
            is_color_dropout=is_color_dropout,
            has_usable_input=not is_color_dropout or takes_measured_depth or config.architecture.modality != "depth",
        )


@dataclass(frozen=True)
class RequestBuilder:
    """A model, and the sources of its depth estimates and region proposals, if it takes them."""

    saved: SavedModel
    estimator: DepthEstimator | None
    proposal_source: ProposalSource | None

    def build_request(
        self,
        frame: Frame,
        size: InputSize | None,
        depth_source: DepthSource,
        nms_iou: float | None,
        min_mask_score: float,
    ) -> GraphRequest:
        """Return the request for `frame`. Raise DepthfuseError if the model does not support one of the arguments."""
        architecture = self.saved.config.architecture
        validate_depth_source(architecture, depth_source)
        measured_depth_m = select_measured_depth(frame, depth_source)
        if self.saved.export_path and nms_iou is not None and nms_iou > architecture.nms_iou:
            raise DepthfuseError(
                f"--nms-iou {nms_iou} exceeds {architecture.nms_iou}, which is fixed in an exported file. "
                "Give a lower value, or predict with the model's directory."
            )
        grid = self._select_grid(frame, size)
        second_input = select_second_input(architecture, frame, measured_depth_m, self.estimator)
        inputs = build_graph_inputs(architecture, frame.rgb, second_input, grid, nms_iou, min_mask_score)
        if self.proposal_source is not None:
            inputs["proposals"] = self.proposal_source(frame) / frame.box_scale
        return GraphRequest(self.saved, frame, inputs, depth_source, measured_depth_m)

    def _select_grid(self, frame: Frame, size: InputSize | None) -> Grid:
        """Return the grid of `size`, or else the saved grid, fitted to the aspect ratio of `frame`."""
        config = self.saved.config
        if size is None:
            return fit_grid_to_aspect(config.grid, frame.aspect_ratio)
        if self.saved.export_path:
            raise DepthfuseError("An exported file selects its own input size. Omit --size, or give it to `export`.")
        return fit_grid_to_aspect(parse_size(size, config.architecture.grid_spec), frame.aspect_ratio)
