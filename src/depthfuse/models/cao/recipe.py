"""The recipes of Cao et al.'s systems. The field names are the keys of `--set`, which docs/cao.md describes."""

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt

from depthfuse.config.input_grid import CNN_GRID, GridChoice, select_native_grid
from depthfuse.config.recipe import CnnPixelCount, DataRequirements, DepthAugmentationRecipe, InputSizeOptions, Recipe
from depthfuse.io.files import PathLike
from depthfuse.models.cao.architecture import Layer, System, Upsampling
from depthfuse.options.choices import DepthSource, Task
from depthfuse.structures import ProposalSource

if TYPE_CHECKING:
    from depthfuse.datasets.validation.statistics import DatasetStatistics
    from depthfuse.training.config import TrainConfig
    from depthfuse.training.setup import TrainingSetup
    from depthfuse.training.stage import PretrainingStage, StageConfig, StageContext

RegionCount = Annotated[int, Field(ge=1, le=10_000)]


def _split_commas(value: object) -> object:
    return value.split(",") if isinstance(value, str) else value


def _require_odd(value: int) -> int:
    if value % 2 == 0:
        raise ValueError("it must be odd")
    return value


class CaoRecipe(Recipe):
    """The settings that all of the paper's systems have. Each system trains exactly one task."""

    grid_spec = CNN_GRID

    pretrained: bool
    max_pixels: CnnPixelCount
    optimiser: Literal["sgd", "muon"]
    backbone_learning_rate: PositiveFloat
    schedule: Literal["drops", "linear"]
    drop_every: PositiveFloat  # in epochs
    drop_factor: Annotated[float, Field(gt=0, le=1)]

    def select_input_grid(self, statistics: DatasetStatistics, options: InputSizeOptions) -> GridChoice:
        return select_native_grid(statistics.aspect_ratio, statistics.image_side**2, self.max_pixels)

    def _require_default_tasks(self, tasks: Collection[Task]) -> None:
        """Raise DepthfuseError unless `tasks` are exactly the system's task."""
        if set(tasks) != set(self.default_tasks):
            self.reject_options(f"trains only the task {self.default_tasks[0]}. Omit --task")


class DcnfRecipe(CaoRecipe):
    """Depth estimation by the deep convolutional neural field (section III)."""

    system: Literal["dcnf"]
    superpixels: Annotated[int, Field(ge=4, le=4000)]  # the size of the CRF's precision matrix is its square
    width: PositiveInt
    dilations: Annotated[tuple[PositiveInt, ...], BeforeValidator(_split_commas)]
    context: bool
    pairwise: bool
    pairwise_learning_rate: PositiveFloat
    mode: Literal["auto", "cached", "live"]
    views: PositiveInt  # the number of cached augmentations per frame
    cache_gb: PositiveFloat

    @property
    def default_tasks(self) -> tuple[Task, ...]:
        return ("depth",)

    @property
    def data_requirements(self) -> DataRequirements:
        return DataRequirements(modality="depth")  # frames without depth are skipped

    def apply_options(self, tasks: Collection[Task], depth_source: DepthSource) -> Self:
        self._require_default_tasks(tasks)
        if depth_source in ("none", "estimated"):
            self.reject_options("trains on measured depth. Omit --depth-source and --estimator")
        if self.classes != "all":
            self.reject_options("has no classes. Omit --set classes")
        return self

    def build_stage(self, stage: StageConfig, context: StageContext) -> TrainingSetup:
        from depthfuse.models.cao.dcnf.training import build_dcnf_stage

        return build_dcnf_stage(self, stage, context)


class CaoTwoStreamRecipe(CaoRecipe, DepthAugmentationRecipe):
    """The settings that the detectors and the segmenters share."""

    system: System
    streams: Literal["both", "colour", "depth", "two-colour"]
    depth_network: str
    depth_pretrained: bool
    layer: Layer
    width: Annotated[int, Field(ge=4)]
    tune_from: PositiveInt  # pretrained layers whose outputs have a smaller stride are frozen

    @property
    def backbone_names(self) -> dict[str, str]:
        """The backbone of each stream that the network has, by part ("colour" or "depth")."""
        depth_backbone = self.backbone if self.depth_network == "same" else self.depth_network
        names = {"colour": self.backbone, "depth": depth_backbone}
        return {self.streams: names[self.streams]} if self.streams in names else names

    @property
    def has_depth_input(self) -> bool:
        """Whether a stream takes depth."""
        return self.streams in ("both", "depth")

    @property
    def data_requirements(self) -> DataRequirements:
        if self.has_depth_input:
            return DataRequirements(modality="depth", requires_depth=True, depth_is_input=True)
        return DataRequirements()

    def apply_options(self, tasks: Collection[Task], depth_source: DepthSource) -> Self:
        self._require_default_tasks(tasks)
        if depth_source == "none":
            if self.streams == "depth":
                self.reject_options("has no stream with both --set streams=depth and --depth-source none. Omit one")
            return self._copy_without_depth()
        if depth_source in ("measured", "estimated") and self.data_requirements.modality is None:
            self.reject_options("takes no depth with these settings. Omit --depth-source and --estimator")
        return self

    def _copy_without_depth(self) -> Self:
        """Return the recipe for `--depth-source none`."""
        return self.model_copy(update={"streams": "colour"}) if self.has_depth_input else self


class RcnnRecipe(CaoTwoStreamRecipe):
    """RGB-D R-CNN (section IV-B)."""

    system: Literal["rcnn"]
    proposals: RegionCount
    regions: RegionCount
    crop: Annotated[int, Field(ge=64, le=512)]  # the side in pixels to which a proposal is warped
    tune: Literal["depth", "colour", "both", "none"]  # the streams to fine-tune
    svm_c: PositiveFloat
    svm_bias: PositiveFloat
    svm_positive_weight: PositiveFloat

    @property
    def default_tasks(self) -> tuple[Task, ...]:
        return ("detect",)

    @property
    def tuned_parts(self) -> list[str]:
        """The streams that are fine-tuned. The others are frozen."""
        return [part for part in self.backbone_names if self.tune in (part, "both")]

    @property
    def data_requirements(self) -> DataRequirements:
        return replace(super().data_requirements, uses_proposals=True)

    def create_proposal_source(self, directory: PathLike | None) -> ProposalSource:
        from depthfuse.models.cao.proposals import RcnnProposalSource

        return RcnnProposalSource(self.proposals, directory, use_cache=True)

    def build_stage(self, stage: StageConfig, context: StageContext) -> TrainingSetup:
        from depthfuse.models.cao.rcnn.training import build_rcnn_stage

        return build_rcnn_stage(self, stage, context)


class FastRcnnRecipe(CaoTwoStreamRecipe):
    """RGB-D Fast R-CNN (section IV-C), and Faster R-CNN (section VI-A2), which trains its own proposal network."""

    system: Literal["fast-rcnn", "faster-rcnn"]
    proposals: RegionCount
    training_proposals: RegionCount
    regions: RegionCount
    anchor_size: PositiveFloat

    @property
    def default_tasks(self) -> tuple[Task, ...]:
        return ("detect",)

    @property
    def uses_frozen_proposal_network(self) -> bool:
        """Whether the proposals come from a frozen RGB network, and not from an RPN on the detector's streams."""
        return self.system == "fast-rcnn"

    def plan_pretraining(self, stage: StageConfig, config: TrainConfig, deadline: float) -> list[PretrainingStage]:
        from depthfuse.models.cao.fast_rcnn.training import plan_proposal_pretraining

        return plan_proposal_pretraining(self, stage)

    def build_stage(self, stage: StageConfig, context: StageContext) -> TrainingSetup:
        from depthfuse.models.cao.fast_rcnn.training import build_fast_rcnn_stage

        return build_fast_rcnn_stage(self, stage, context)


class SegmentationRecipe(CaoTwoStreamRecipe):
    """The settings that both segmenters have."""

    kernel: Annotated[int, Field(ge=1, le=7), AfterValidator(_require_odd)]
    upsampling: Upsampling
    loss: Literal["plain", "balanced"]

    @property
    def default_tasks(self) -> tuple[Task, ...]:
        return ("segment",)

    @property
    def depth_loss_weight(self) -> float:
        """The factor of the depth regression loss: lambda in equation 14."""
        return 0.0

    def build_stage(self, stage: StageConfig, context: StageContext) -> TrainingSetup:
        from depthfuse.models.cao.segmentation.training import build_segmentation_stage

        return build_segmentation_stage(self, stage, context)


class ConcatRecipe(SegmentationRecipe):
    """Segmentation by feature concatenation (section V-A)."""

    system: Literal["concat"]


class MultitaskRecipe(SegmentationRecipe):
    """Segmentation by multi-task training (section V-B), in which depth is a target and not an input."""

    system: Literal["multitask"]
    streams: Literal["colour"]
    depth_weight: Annotated[float, Field(ge=0)]
    depth_layers: Annotated[int, Field(ge=1, le=5)]

    @property
    def depth_loss_weight(self) -> float:
        return self.depth_weight

    @property
    def data_requirements(self) -> DataRequirements:
        return DataRequirements(modality="depth", requires_depth=True) if self.depth_weight else DataRequirements()

    def _copy_without_depth(self) -> Self:
        return self.model_copy(update={"depth_weight": 0})
