"""The architectures of Cao et al.'s systems. A field's alias, or else its name, is its key in config.json."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, get_args

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_serializer

from depthfuse.config.architecture import Architecture
from depthfuse.config.depth_input import NoDepth
from depthfuse.config.input_grid import CNN_GRID
from depthfuse.io.files import PathLike
from depthfuse.structures import ProposalSource

if TYPE_CHECKING:
    from depthfuse.config.model_store import SavedModel
    from depthfuse.nn.network import Network

System = Literal["rcnn", "fast-rcnn", "faster-rcnn", "concat", "multitask"]  # those with up to two streams
Layer = Literal["pool5", "fc6", "fc7"]  # the layers at which a stream can end, named as in AlexNet
Upsampling = Literal["nearest", "bilinear"]

LAYERS: tuple[Layer, ...] = get_args(Layer)

# Every two-stream architecture is saved with all of these keys last, in this order, because checkpoints hash its JSON.
# A system that has no such field saves the value given here.
_SYSTEM_KEY_DEFAULTS = {
    "proposals": 1,
    "crop": 224,
    "proposal_network": None,
    "anchor_size": 64.0,
    "kernel": 3,
    "upsampling": "nearest",
    "depth_layers": 0,
}


def get_layers_through(last_layer: Layer) -> tuple[Layer, ...]:
    """Return the layers from pool5 to `last_layer`, inclusive."""
    return LAYERS[: LAYERS.index(last_layer) + 1]


class DcnfArchitecture(Architecture):
    """The deep convolutional neural field."""

    grid_spec = CNN_GRID

    color_network: str = Field(validation_alias="colour_network", serialization_alias="colour_network")
    superpixels: PositiveInt  # the approximate number per image
    width: PositiveInt  # channels of the context module
    dilations: tuple[PositiveInt, ...]
    context: bool  # whether the context module also takes each cell's position and the image's mean features
    pairwise: bool  # whether the CRF has a pairwise term
    median_depth_m: PositiveFloat

    def build_network(self, model: SavedModel) -> Network:
        from depthfuse.models.cao.dcnf.network import DcnfNetwork

        return DcnfNetwork(self)

    @property
    def export_blocker(self) -> str:
        return "superpixels"

    def get_backbone_name(self, part: str) -> str | None:
        return self.color_network if part == "colour" else None


class CaoTwoStreamArchitecture(Architecture):
    """A detector or a segmenter with a color stream, a depth stream, or both.

    Without a depth input, the stream "depth" takes the RGB image too.
    """

    grid_spec = CNN_GRID

    system: System
    color_network: str | None = Field(validation_alias="colour_network", serialization_alias="colour_network")
    depth_network: str | None
    layer: Layer  # whose outputs are concatenated
    width: PositiveInt  # of fc6 and fc7, for a backbone that has none of its own

    @property
    def nms_iou(self) -> float:
        return 0.3

    @property
    def last_stream_layer(self) -> Layer:
        """The last layer whose weights each stream saves."""
        return self.layer

    @property
    def has_depth_input(self) -> bool:
        """Whether the stream "depth" takes depth, and not the RGB image."""
        return not isinstance(self.depth_input, NoDepth)

    def get_backbone_name(self, part: str) -> str | None:
        return {"colour": self.color_network, "depth": self.depth_network}.get(part)

    def is_same_kind(self, other: Architecture) -> bool:
        return isinstance(other, CaoTwoStreamArchitecture)

    def is_part_compatible(self, part: str, other: Architecture) -> bool:
        if not isinstance(other, CaoTwoStreamArchitecture):
            return False
        return self._get_part_signature(part) == other._get_part_signature(part)

    def _get_part_signature(self, part: str) -> tuple[object, ...]:
        """Return the settings on which the meaning of the weights of `part` depends."""
        if part == "colour":
            return (self.color_network,)
        if part == "depth":
            return self.depth_network, self.has_depth_input
        return self._get_head_signature()

    def _get_head_signature(self) -> tuple[object, ...]:
        """Return the signature of all parts that follow the streams."""
        depth_signature = self._get_part_signature("depth") if self.depth_network else None
        return self.color_network, depth_signature, self.layer

    @model_serializer(mode="wrap")
    def _serialize_saved_keys(self, serialize: Callable[[Architecture], dict[str, Any]]) -> dict[str, Any]:
        values = super()._serialize_saved_keys(serialize)
        system_values = {key: values.pop(key, default) for key, default in _SYSTEM_KEY_DEFAULTS.items()}
        return values | system_values


class RcnnArchitecture(CaoTwoStreamArchitecture):
    """RGB-D R-CNN."""

    system: Literal["rcnn"]
    proposals: PositiveInt  # the maximum number per image
    crop: PositiveInt  # the side in pixels to which a proposal is warped

    def build_network(self, model: SavedModel) -> Network:
        from depthfuse.models.cao.rcnn.network import RcnnNetwork

        return RcnnNetwork(self)

    @property
    def export_blocker(self) -> str:
        return "selective search"

    @property
    def last_stream_layer(self) -> Layer:
        """Always fc7, so that one fine-tuned stream can initialize a model with any `layer`."""
        return "fc7"

    def create_proposal_source(
        self, directory: PathLike | None, *, use_cache: bool, trained_on_files: bool
    ) -> ProposalSource:
        from depthfuse.models.cao.proposals import RcnnProposalSource

        return RcnnProposalSource(self.proposals, directory, use_cache=use_cache, trained_on_files=trained_on_files)


class FastRcnnArchitecture(CaoTwoStreamArchitecture):
    """RGB-D Fast R-CNN or Faster R-CNN."""

    system: Literal["fast-rcnn", "faster-rcnn"]
    proposals: PositiveInt  # per image, in inference
    proposal_network: str | None = None  # the backbone of Fast R-CNN's frozen proposal network
    anchor_size: PositiveFloat  # of the smallest anchors, in input pixels

    def build_network(self, model: SavedModel) -> Network:
        from depthfuse.models.cao.fast_rcnn.network import FastRcnnNetwork

        return FastRcnnNetwork(self)

    @property
    def rgb_proposal_backbone(self) -> str | None:
        """The name of the backbone that computes proposals from RGB alone, or None if they use a second stream."""
        if self.proposal_network:
            return self.proposal_network
        return None if self.depth_network else self.color_network

    def _get_head_signature(self) -> tuple[object, ...]:
        return *super()._get_head_signature(), self.anchor_size


class SegmentationArchitecture(CaoTwoStreamArchitecture):
    """Segmentation by feature concatenation or by multi-task training."""

    system: Literal["concat", "multitask"]
    kernel: PositiveInt  # the kernel size of the heads' hidden convolutions
    upsampling: Upsampling
    depth_layers: NonNegativeInt = 0  # the number of convolutions in the depth regression head; 0 if there is none

    def build_network(self, model: SavedModel) -> Network:
        from depthfuse.models.cao.segmentation.network import SegmentationNetwork

        return SegmentationNetwork(self)
