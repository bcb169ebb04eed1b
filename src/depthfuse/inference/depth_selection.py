"""Applies --depth-source: selects the depth that the network takes, and the depth that a prediction reports."""

from typing import get_args

from numpy.typing import NDArray

from depthfuse.config.architecture import Architecture
from depthfuse.config.depth_input import AuxiliaryModality, ExternalEstimate, MeasuredDepth, NoDepth
from depthfuse.errors import DepthfuseError, require_choice
from depthfuse.inference.backends import EMPTY_DEPTH
from depthfuse.inference.depth_estimators import DepthEstimator
from depthfuse.inference.inference_result import InferenceResult
from depthfuse.io.auxiliary import require_auxiliary_input
from depthfuse.io.depth_statistics import has_depth_readings
from depthfuse.options.choices import DepthSource
from depthfuse.progress import log
from depthfuse.structures import DepthMap, DepthOrigin, Frame

MEASURED_DEPTH_SOURCES = ("auto", "measured")  # the values of --depth-source under which a frame's depth is used


def validate_depth_source(architecture: Architecture, depth_source: str) -> None:
    """Raise DepthfuseError unless `architecture` supports this value of --depth-source."""
    require_choice("--depth-source", depth_source, get_args(DepthSource))
    if architecture.requires_measured_depth and depth_source not in MEASURED_DEPTH_SOURCES:
        raise DepthfuseError(f"This model requires measured depth. Omit --depth-source {depth_source}.")
    if depth_source == "measured" and architecture.uses_external_estimate:
        raise DepthfuseError(
            "This model's network takes estimated depth. Omit --depth-source: distances still come from measured "
            "depth. Or train a model with --depth-source measured."
        )
    if depth_source == "none" and not isinstance(architecture.depth_input, NoDepth | AuxiliaryModality):
        raise DepthfuseError(
            "This model was trained with a depth input. Use --depth-source estimated to predict from RGB alone, "
            "or train an RGB-only model with --depth-source none."
        )
    can_estimate_depth = architecture.depth_head != "none" or architecture.uses_external_estimate
    if depth_source == "estimated" and not can_estimate_depth:
        raise DepthfuseError("This model cannot estimate depth. Use --depth-source auto or none.")


def select_measured_depth(frame: Frame, depth_source: DepthSource) -> DepthMap | None:
    """Return the frame's depth if `depth_source` allows it and the sensor has delivered any."""
    if depth_source == "measured" and frame.depth_origin != "measured":
        raise DepthfuseError(
            f"The depth file of {frame.name} contains an estimate, which --depth-source measured excludes. "
            "Give measured depth, or use --depth-source auto."
        )
    if depth_source in MEASURED_DEPTH_SOURCES and has_depth_readings(frame):
        return frame.depth_m
    if depth_source == "measured":
        raise DepthfuseError(
            f"{frame.name} has no valid depth, which --depth-source measured requires. "
            "Give its depth, or use --depth-source auto."
        )
    return None


def select_second_input(
    architecture: Architecture, frame: Frame, measured_depth_m: DepthMap | None, estimator: DepthEstimator | None
) -> NDArray:
    """Return the array that the network takes beside the RGB image."""
    match architecture.depth_input:
        case AuxiliaryModality(modality, channel_count):
            return require_auxiliary_input(frame, modality, channel_count)
        case ExternalEstimate():
            assert estimator is not None
            return estimator(frame)
        case MeasuredDepth() if measured_depth_m is not None:
            return measured_depth_m
        case MeasuredDepth() if architecture.requires_measured_depth:
            if frame.depth_m is None:
                raise DepthfuseError(f"{frame.name} has no depth, which this model requires. Give its depth file.")
            log.warning("%s has no valid depth, which this model relies on. Check the sensor.", frame.name)
            return EMPTY_DEPTH
        case _:
            return EMPTY_DEPTH


def select_reported_depth(frame: Frame, result: InferenceResult) -> tuple[DepthMap | None, DepthOrigin | None]:
    """Return the depth map of a prediction and its origin.

    An estimate has meters only within the model's domain, and none is reported for an image without usable color.
    """
    if result.measured_depth_m is not None:
        return result.measured_depth_m, frame.depth_origin
    if result.estimate is None or "depth" not in result.outputs or result.is_color_dropout:
        return None, None
    if result.estimate.is_in_domain:
        return result.estimate.depth_m, "estimated"
    return result.estimate.to_relative_depth(), "relative"
