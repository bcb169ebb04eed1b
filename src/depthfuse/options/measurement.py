"""The options of `measure_objects`."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from depthfuse.options.groups import DepthFileOptions
from depthfuse.options.lazy_types import Array, PathLike, PoseLike
from depthfuse.options.option import Option


@dataclass(frozen=True)
class MeasureOptions(DepthFileOptions):
    """The arguments of `measure_objects`."""

    boxes_or_masks: Annotated[
        Array,
        Option("(N, 4) xyxy boxes in the depth's pixels, or (N, H, W) masks of its size: an array, a tensor or lists."),
    ]
    depth: Annotated[Array | PathLike, Option("The depth map, as an array or a file.")]
    _: KW_ONLY
    to_robot: Annotated[
        PoseLike | None,
        Option("A file with the transform from the camera frame to the robot frame.", python_help="Or a 4x4 matrix."),
    ] = None
