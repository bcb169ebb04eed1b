"""The `Architecture` interface: the description of a network that is saved in config.json."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_serializer, model_validator

from depthfuse.config.depth_input import (
    AuxiliaryModality,
    DepthInput,
    ExternalEstimate,
    MeasuredDepth,
    parse_depth_input,
    serialize_depth_input,
)
from depthfuse.config.input_grid import GridSpec
from depthfuse.io.files import PathLike
from depthfuse.options.choices import Modality, Precision, Task
from depthfuse.structures import Category, ProposalSource

if TYPE_CHECKING:
    from depthfuse.config.model_store import SavedModel
    from depthfuse.nn.network import Network
    from depthfuse.onnx_graph.subgraphs import PretrainedLayers

MAX_DETECTIONS = 100  # per image
MIN_SCORE = 0.005  # of a detection
MIN_MASK_SCORE = 0.1  # of a detection with an instance mask

# "borrowed" is a frozen head from another model, whose output is a feature and is not reported as meters.
DepthHeadKind = Literal["trained", "borrowed", "none"]

# Checkpoints and graph caches hash an architecture's JSON, so these keys come first, in this order.
_LEADING_KEYS = (
    "mask_classes",
    "box_classes",
    "depth_input",
    "estimator",
    "modality",
    "extra_channels",
    "fixed_grid",
    "outside_estimator",
    "subset",
)


class Architecture(BaseModel, ABC):
    """A network's inputs, outputs and hyperparameters. Each model family subclasses it, without importing PyTorch.

    An alias is the field's key in config.json.
    """

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True, defer_build=True)

    grid_spec: ClassVar[GridSpec]
    precisions: ClassVar[tuple[Precision, ...]] = ("fp32",)

    mask_classes: tuple[Category, ...]
    box_classes: tuple[Category, ...]
    depth_input: DepthInput
    depth_head: DepthHeadKind = Field(validation_alias="estimator", serialization_alias="estimator")
    fixed_grid: bool = False  # whether each input size requires its own ONNX graph
    subset: bool = False  # whether the classes are a subset of the dataset's
    # The names of the box classes for which an instance head had no masks to train on.
    box_only_classes: Annotated[tuple[str, ...], Field(exclude_if=operator.not_)] = ()

    @abstractmethod
    def build_network(self, model: SavedModel) -> Network:
        """Return the network of `model`, before its saved weights are loaded."""

    def open_pretrained_layers(self, model: SavedModel) -> PretrainedLayers | None:
        """Return the layers whose weights are not in the model's safetensors file, or None if it has all."""
        return None

    def build_embedding_graph(self, model: SavedModel) -> bytes:
        """Return a serialized ONNX model of the pretrained backbone. The default model's family overrides it.

        It maps a (1, H, W, 3) uint8 `image` to a (1, channels) unit vector, `embedding`.
        """
        raise NotImplementedError

    @property
    def has_instance_head(self) -> bool:
        """Whether the network predicts a mask for each detection."""
        return False

    @property
    def restores_color(self) -> bool:
        """Whether depth enters the backbone for an image that is too dark or overexposed."""
        return False

    @property
    def is_box_only(self) -> list[bool]:
        """For each of `box_classes`, whether it is among `box_only_classes`."""
        return [category.name in self.box_only_classes for category in self.box_classes]

    @property
    def nms_iou(self) -> float:
        """The default IoU above which a box suppresses another one of its class."""
        return 0.5

    @property
    def export_blocker(self) -> str | None:
        """The name of an operation that ONNX cannot express, if there is one. Such a model predicts in PyTorch."""
        return None

    def create_proposal_source(
        self, directory: PathLike | None, *, use_cache: bool, trained_on_files: bool
    ) -> ProposalSource | None:
        """Return the source of region proposals, or None if the network takes none.

        `directory` holds precomputed proposals, and `trained_on_files` says that training used such files.
        """
        return None

    def get_backbone_name(self, part: str) -> str | None:
        """Return the name of the CNN that forms the stream `part` ("colour" or "depth"), if there is one."""
        return None

    def is_same_kind(self, other: Architecture) -> bool:
        """Return whether `--init` can copy any weights from a network with the architecture `other`."""
        return type(other) is type(self)

    def is_part_compatible(self, part: str, other: Architecture) -> bool:
        """Return whether weights of `part` that have equal shapes in both networks also have the same meaning."""
        return self.is_same_kind(other)

    @property
    def output_tasks(self) -> tuple[Task, ...]:
        """The tasks that inference computes. A trained depth head always runs, because it checks the depth unit."""
        has_head: dict[Task, bool] = {
            "segment": bool(self.mask_classes),
            "detect": bool(self.box_classes),
            "depth": self.depth_head == "trained",
            "instance": self.has_instance_head,
        }
        return tuple(task for task in has_head if has_head[task])

    @property
    def second_input_name(self) -> str:
        """The name of the graph input that takes depth or the auxiliary modality."""
        return "extra" if isinstance(self.depth_input, AuxiliaryModality) else "depth_m"

    @property
    def modality(self) -> Modality:
        """The kind of file that accompanies each RGB image."""
        return self.depth_input.modality if isinstance(self.depth_input, AuxiliaryModality) else "depth"

    @property
    def uses_precomputed_depth(self) -> bool:
        """Whether the depth input comes from another tool's depth maps."""
        return isinstance(self.depth_input, ExternalEstimate) and self.depth_input.kind != "model"

    @property
    def uses_external_estimate(self) -> bool:
        """Whether the depth input comes from another model or from precomputed maps."""
        return isinstance(self.depth_input, ExternalEstimate)

    @property
    def requires_measured_depth(self) -> bool:
        """Whether the network takes measured depth, and has no depth head to replace it."""
        return isinstance(self.depth_input, MeasuredDepth) and self.depth_head == "none"

    @model_validator(mode="before")
    @classmethod
    def _parse_saved_keys(cls, values: Any) -> Any:
        """Convert the keys by which config.json stores the second input to a `DepthInput`."""
        if isinstance(values, dict) and not isinstance(values.get("depth_input"), DepthInput):
            return values | {"depth_input": parse_depth_input(values)}
        return values

    @model_serializer(mode="wrap")
    def _serialize_saved_keys(self, serialize: Callable[[Architecture], dict[str, Any]]) -> dict[str, Any]:
        """Return the entry `architecture` of config.json, with _LEADING_KEYS first."""
        values = serialize(self) | serialize_depth_input(self.depth_input)
        return {key: values[key] for key in _LEADING_KEYS} | values
