"""The `Recipe` interface: the settings of a model and of its training."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar, NoReturn, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from depthfuse.config.input_grid import CNN_GRID, Grid, GridChoice, GridSpec
from depthfuse.errors import DepthfuseError
from depthfuse.io.files import PathLike
from depthfuse.options.choices import DepthSource, Modality, Task
from depthfuse.structures import Frame, ProposalSource

if TYPE_CHECKING:
    from numpy.random import Generator

    from depthfuse.datasets.validation.statistics import DatasetStatistics
    from depthfuse.training.augmentation import AugmentationParams, TrainingSample
    from depthfuse.training.config import TrainConfig
    from depthfuse.training.init_sources import InitSource
    from depthfuse.training.setup import TrainingSetup
    from depthfuse.training.stage import PretrainingStage, StageConfig, StageContext

Probability = Annotated[float, Field(ge=0, lt=1)]
CnnPixelCount = Annotated[int, Field(ge=4 * CNN_GRID.rgb_pixels**2, le=CNN_GRID.max_cells * CNN_GRID.rgb_pixels**2)]


@dataclass(frozen=True, kw_only=True)
class DataRequirements:
    """What a recipe reads from a dataset, beside RGB images and annotations."""

    modality: Modality | None = None
    requires_depth: bool = False  # whether every frame must have depth, measured or estimated
    depth_is_input: bool = False  # if false, depth is at most a training target
    # Whether the network replaces missing depth by its own estimate. Without depth to train on, it borrows a head.
    estimates_missing_depth: bool = False
    uses_proposals: bool = False  # whether `--proposals` applies
    merge_cityscapes_boxes: bool = False  # whether Cityscapes' box classes are merged into categories


@dataclass(frozen=True)
class InputSizeOptions:
    """The user's constraints on the input size."""

    grid: Grid | None = None  # from `--size`
    overridden_keys: frozenset[str] = frozenset()  # from `--set`
    minutes: float | None = None


class Recipe(BaseModel, ABC):
    """The settings that `--set` overrides, and the hooks through which shared code trains a model family.

    A family subclasses it without importing PyTorch; the hooks that need PyTorch import it when they are called.
    docs/training.md describes the keys.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    grid_spec: ClassVar[GridSpec]
    # Settings that `compare` enforces so that all variants train for the same number of steps.
    comparison_settings: ClassVar[Mapping[str, object]] = {}

    name: str
    description: str

    backbone: str
    classes: str = "all"
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    batch_size: PositiveInt
    learning_rate: PositiveFloat
    weight_decay: Annotated[float, Field(ge=0)]
    dropout: Probability
    max_zoom: Annotated[float, Field(ge=1)]
    paste_probability: Annotated[float, Field(ge=0, le=1)] = 0  # of a random view getting other frames' objects

    @property
    @abstractmethod
    def data_requirements(self) -> DataRequirements:
        """What the recipe reads from a dataset."""

    @abstractmethod
    def select_input_grid(self, statistics: DatasetStatistics, options: InputSizeOptions) -> GridChoice:
        """Return the input grid for the training frames that `statistics` describes, when `--size` is not given."""

    @abstractmethod
    def build_stage(self, stage: StageConfig, context: StageContext) -> TrainingSetup:
        """Return the network, objective, dataset, optimizer and scheduler for one training stage."""

    @property
    def default_tasks(self) -> tuple[Task, ...]:
        """The tasks to train without `--task`. An empty tuple means all tasks that the dataset has annotations for."""
        return ()

    def apply_options(self, tasks: Collection[Task], depth_source: DepthSource) -> Self:
        """Return the recipe as `depth_source` modifies it. Raise DepthfuseError for unsupported options."""
        return self

    def adopt_backbone(self, init_sources: Sequence[InitSource]) -> Self:
        """Return the recipe with the backbone that `init_sources` require. `--set` has not named a backbone."""
        return self

    def create_proposal_source(self, directory: PathLike | None) -> ProposalSource | None:
        """Return the source of region proposals for training, or None. `directory` holds precomputed ones."""
        return None

    def find_borrowed_source(self, stage: StageConfig, config: TrainConfig) -> InitSource | None:
        """Return the model from which `build_stage` copies frozen weights, even without `--init`, or None."""
        return None

    def augment_sample(
        self, stage: StageConfig, sample: TrainingSample, frame: Frame, view: AugmentationParams, rng: Generator
    ) -> None:
        """Apply the family's own augmentation to `sample`, which shows `view` of `frame`, in place."""
        return

    def plan_pretraining(self, stage: StageConfig, config: TrainConfig, deadline: float) -> list[PretrainingStage]:
        """Return the stages to train before `stage`, in order. `deadline` limits reading their data."""
        return []

    def estimate_validation_cost(self, grid: Grid) -> float | None:
        """Return the time to validate one frame, as a multiple of the time budget's reference, or None if unknown."""
        return None

    def estimate_export_cost(self) -> float:
        """Return the time to build the model's ONNX graphs, as a multiple of the time budget's reference."""
        return 1

    def reject_options(self, reason: str) -> NoReturn:
        """Raise DepthfuseError with the sentence "The recipe NAME `reason`."."""
        raise DepthfuseError(f"The recipe {self.name} {reason}.")


class DepthAugmentationRecipe(Recipe):
    """A recipe that augments measured depth with noise, invalid regions and dropped frames."""

    max_holes: Probability  # the largest fraction of a frame's depth that is invalidated
    no_depth_share: Probability  # the fraction of frames whose depth is removed
