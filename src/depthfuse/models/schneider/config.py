"""The recipe and the saved architecture of Schneider et al.'s networks. Importing it does not import PyTorch."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from depthfuse.config.architecture import Architecture
from depthfuse.config.depth_input import AuxiliaryModality
from depthfuse.config.families import ModelFamily
from depthfuse.config.input_grid import CNN_GRID, Grid, GridChoice, parse_size, select_native_grid
from depthfuse.config.recipe import CnnPixelCount, DataRequirements, DepthAugmentationRecipe, InputSizeOptions
from depthfuse.options.choices import DepthSource, Modality, Task

if TYPE_CHECKING:
    from depthfuse.config.model_store import SavedModel
    from depthfuse.datasets.validation.statistics import DatasetStatistics
    from depthfuse.nn.network import Network
    from depthfuse.training.config import TrainConfig
    from depthfuse.training.setup import TrainingSetup
    from depthfuse.training.stage import PretrainingStage, StageConfig, StageContext

# Where the streams are fused: at the input, at the class logits, or at the feature map of that stride.
FusionLevel = Literal["early", "late"] | int


def _parse_stride(value: object) -> object:
    """Convert a decimal string, as `--set` passes it, to int. Return any other value unchanged."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value


class SchneiderRecipe(DepthAugmentationRecipe):
    """The settings of a network with a color stream, a depth stream or both. docs/schneider.md describes the keys."""

    grid_spec = CNN_GRID
    # The plateau schedule would end each variant at a different step, which is selected on the val split.
    comparison_settings: ClassVar[Mapping[str, object]] = {"schedule": "linear"}

    task: Literal["segment", "detect"]
    pretrained: bool
    depth_network: str
    fusion: Annotated[Literal["early", "late", 2, 4, 8, 16, 32], BeforeValidator(_parse_stride)]
    modality: Modality
    pretrain: bool
    coarse_split: str
    max_pixels: CnnPixelCount
    crop: str
    anchor_size: PositiveFloat
    cityscapes_boxes: Literal["paper", "all"]
    loss: Literal["plain", "balanced"]
    schedule: Literal["plateau", "linear"]
    patience: PositiveInt  # validations without improvement, as in PyTorch's ReduceLROnPlateau
    backbone_learning_rate: PositiveFloat

    @property
    def has_color_input(self) -> bool:
        """Whether the network takes the RGB image."""
        return self.backbone != "none"

    @property
    def has_second_input(self) -> bool:
        """Whether the network takes `modality`."""
        return self.depth_network != "none"

    @property
    def fusion_level(self) -> FusionLevel | None:
        """Where the two inputs are fused, or None if the network takes only one."""
        return self.fusion if self.has_color_input and self.has_second_input else None

    @property
    def backbone_names(self) -> dict[str, str]:
        """The name of each stream's CNN, by part. With early fusion, the second input has no CNN of its own."""
        names = {}
        if self.has_color_input:
            names["colour"] = self.backbone
        if self.has_second_input and self.fusion_level != "early":
            names["depth"] = self.depth_network
        return names

    @property
    def default_tasks(self) -> tuple[Task, ...]:
        return (self.task,)

    @property
    def data_requirements(self) -> DataRequirements:
        modality = self.modality if self.has_second_input else None
        return DataRequirements(
            modality=modality,
            requires_depth=modality == "depth",
            depth_is_input=modality == "depth",
            merge_cityscapes_boxes=self.cityscapes_boxes == "paper",
        )

    def parse_crop(self) -> Grid | None:
        """Return the grid of the training crops, or None if `crop` is "none"."""
        return None if self.crop == "none" else parse_size(self.crop, CNN_GRID, "--set crop")

    def apply_options(self, tasks: Collection[Task], depth_source: DepthSource) -> Self:
        recipe = self.model_copy(update={"depth_network": "none"}) if depth_source == "none" else self
        recipe.parse_crop()  # rejects an invalid value before the dataset is read
        if "depth" in tasks:
            self.reject_options("cannot be trained to estimate depth. Omit depth from --task")
        if "instance" in tasks:
            self.reject_options("has no instance head. Omit instance from --task, or use the recipe fast")
        if depth_source in ("measured", "estimated") and not recipe.data_requirements.depth_is_input:
            self.reject_options("takes no depth input. Omit --depth-source and --estimator")
        if not (recipe.has_color_input or recipe.has_second_input):
            self.reject_options("has no stream with these options. Keep its backbone or its depth_network")
        if recipe.fusion_level == "late" and "detect" in tasks:
            self.reject_options("uses late fusion, which supports only the task segment. Pass another --set fusion=...")
        return recipe

    def select_input_grid(self, statistics: DatasetStatistics, options: InputSizeOptions) -> GridChoice:
        return select_native_grid(statistics.aspect_ratio, statistics.image_side**2, self.max_pixels)

    def plan_pretraining(self, stage: StageConfig, config: TrainConfig, deadline: float) -> list[PretrainingStage]:
        from depthfuse.models.schneider.stages import plan_depth_pretraining

        return plan_depth_pretraining(self, stage, config, deadline)

    def build_stage(self, stage: StageConfig, context: StageContext) -> TrainingSetup:
        from depthfuse.models.schneider.training import build_schneider_stage

        return build_schneider_stage(self, stage, context)


class SchneiderArchitecture(Architecture):
    """One or two convolutional streams. Each network name is one that `build_feature_extractor` accepts."""

    grid_spec = CNN_GRID

    color_network: str | None = Field(validation_alias="colour_network", serialization_alias="colour_network")
    depth_network: str | None
    fusion: FusionLevel | None
    anchor_size: PositiveFloat  # the side of the smallest SSD anchor, in pixels

    @property
    def nms_iou(self) -> float:
        return 0.45

    def build_network(self, model: SavedModel) -> Network:
        from depthfuse.models.schneider.network import SchneiderNetwork

        return SchneiderNetwork(self)

    def get_backbone_name(self, part: str) -> str | None:
        return {"colour": self.color_network, "depth": self.depth_network}.get(part)

    def is_part_compatible(self, part: str, other: Architecture) -> bool:
        if not isinstance(other, SchneiderArchitecture):
            return False
        return self._get_part_signature(part) == other._get_part_signature(part)

    def _get_part_signature(self, part: str) -> object:
        """Return the fields that determine the meaning of the weights of `part`."""
        auxiliary_modality = self.depth_input if isinstance(self.depth_input, AuxiliaryModality) else None
        depth_stream = (self.depth_network, auxiliary_modality)
        main_stream = self.color_network or depth_stream
        match part:
            case "colour":
                # With early fusion, the first convolution also takes the second input.
                early_input = depth_stream if self.fusion == "early" else None
                return self.color_network, early_input
            case "depth":
                return depth_stream
            case "fusion":
                return self.color_network, depth_stream, self.fusion
            case "detection":
                return main_stream, self.anchor_size
            case _:
                return main_stream


def _find_architecture_type(saved_keys: Mapping[str, Any]) -> type[Architecture] | None:
    """Return the type of the `architecture` entry of config.json, or None if it is another family's."""
    return SchneiderArchitecture if "fusion" in saved_keys else None


FAMILY = ModelFamily(recipe_types={None: SchneiderRecipe}, find_architecture_type=_find_architecture_type)
