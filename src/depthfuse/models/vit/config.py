"""The recipe and the saved architecture of the ViT family. Importing this module does not import PyTorch."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from depthfuse.config.architecture import Architecture
from depthfuse.config.families import ModelFamily
from depthfuse.config.input_grid import Grid, GridChoice, GridSpec, compute_grid
from depthfuse.config.recipe import DataRequirements, DepthAugmentationRecipe, InputSizeOptions, Probability
from depthfuse.io.hub import DEFAULT_BACKBONE
from depthfuse.progress import log

if TYPE_CHECKING:
    from numpy.random import Generator

    from depthfuse.config.model_store import SavedModel
    from depthfuse.datasets.validation.object_sizes import ObjectSizes
    from depthfuse.datasets.validation.statistics import DatasetStatistics
    from depthfuse.nn.network import Network
    from depthfuse.onnx_graph.subgraphs import PretrainedLayers
    from depthfuse.structures import Frame
    from depthfuse.training.augmentation import AugmentationParams, TrainingSample
    from depthfuse.training.config import TrainConfig
    from depthfuse.training.init_sources import InitSource
    from depthfuse.training.setup import TrainingSetup
    from depthfuse.training.stage import StageConfig, StageContext

PATCH_SIZE = 14  # input pixels along one side of a token
UPSAMPLE_FACTOR = 4  # depth and mask pixels along one side of a token
MAX_TOKENS = 6400  # attention requires 2 GB at this count, and grows quadratically

VIT_GRID = GridSpec(
    rgb_pixels=PATCH_SIZE, depth_pixels=UPSAMPLE_FACTOR, mask_pixels=UPSAMPLE_FACTOR, max_cells=MAX_TOKENS
)

_GROWTH_FACTORS = (1.5, 2, 3, 4, 5)  # the candidate multiples of the recipe's token count
_MAX_SMALL_FRACTION = 0.1  # the accepted fraction of objects that are too small at the input size
_MAX_UPSCALE = 2.0  # the largest ratio of the input's side to the images' side
_CACHED_TOKENS_PER_MINUTE = 142_500  # per minute of `--minutes`, in the fraction of it that two cores spend caching
_BASE_BACKBONE = "facebook/dinov2-base"
_LARGE_BACKBONE = "facebook/dinov2-large"
_BACKBONE_COSTS = {_BASE_BACKBONE: 3, _LARGE_BACKBONE: 10}  # the time of a frame, relative to small
_CALIBRATION_COST = 0.1  # the export cost of calibrating and writing DINOv2-small; tracing is the same for any size
_RESTORER_COST = 0.35  # the export cost of tracing the color restorer
_REFERENCE_TOKEN_COUNT = 475  # at which the time budget's validation cost was measured


class VitArchitecture(Architecture):
    """The hyperparameters of the layers that are added to a pretrained backbone."""

    grid_spec = VIT_GRID
    precisions = ("fp32", "int8")

    width: PositiveInt  # the channel count of the fused features
    adapted_blocks: NonNegativeInt  # the number of final backbone blocks with LoRA adapters
    adapter_rank: PositiveInt
    median_depth_m: PositiveFloat  # of the training data; the network works with depth relative to it
    # Whether an `OffsetUpsampler` upsamples the mask logits.
    # Checkpoints hash this class's JSON, in which this key and those after it are omitted when they are false.
    sharpen: Annotated[bool, Field(exclude_if=operator.not_)] = False
    instances: Annotated[bool, Field(exclude_if=operator.not_)] = False  # whether there is an `InstanceHead`
    restorer: Annotated[bool, Field(exclude_if=operator.not_)] = False  # whether there is a `ColorRestorer`

    @property
    def restores_color(self) -> bool:
        return self.restorer

    @property
    def has_instance_head(self) -> bool:
        return self.instances

    @property
    def nms_iou(self) -> float:
        # Overlapping masks identify duplicates better than boxes do, so more boxes may pass.
        return 0.7 if self.instances else 0.4

    def build_network(self, model: SavedModel) -> Network:
        from depthfuse.models.vit.backbone_loader import load_model_backbone
        from depthfuse.models.vit.network import VitNetwork

        return VitNetwork(load_model_backbone(model), self)

    def open_pretrained_layers(self, model: SavedModel) -> PretrainedLayers:
        from depthfuse.models.vit.block_graph import BackboneLayers
        from depthfuse.models.vit.pretrained_weights import find_model_weights

        return BackboneLayers(find_model_weights(model))

    def build_embedding_graph(self, model: SavedModel) -> bytes:
        from depthfuse.models.vit.embedding_graph import build_embedding_graph
        from depthfuse.models.vit.pretrained_weights import find_model_weights

        return build_embedding_graph(find_model_weights(model))


class VitRecipe(DepthAugmentationRecipe):
    """The settings of the ViT recipes. `dropout` is the drop path rate of the residual blocks."""

    grid_spec = VIT_GRID

    tokens: Annotated[int, Field(ge=4, le=MAX_TOKENS)]  # the input size, as a number of patches
    max_growth: Annotated[float, Field(ge=1)]  # the largest multiple of `tokens` that small objects may select
    width: Annotated[int, Field(ge=12, multiple_of=12)]
    adapter_rank: PositiveInt
    sharpen: bool  # whether an `OffsetUpsampler` upsamples the mask logits
    mode: Literal["auto", "cached", "live"]
    tuned_blocks: NonNegativeInt | Literal["auto"]
    views: PositiveInt  # the number of cached augmentations per frame
    min_pasted_views: NonNegativeInt = 0  # the minimum total of cached views if objects are pasted
    cache_gb: PositiveFloat
    cache_int8: bool = False  # whether a CPU without bfloat16 computes the cached features in int8
    adapter_learning_rate: PositiveFloat
    restore_color: bool = False  # whether the pretrained `ColorRestorer` precedes the backbone
    color_failure_probability: Probability = 0  # of a random view becoming dark, black or overexposed

    @property
    def data_requirements(self) -> DataRequirements:
        # Depth is optional, because the depth head estimates what is missing.
        return DataRequirements(modality="depth", depth_is_input=True, estimates_missing_depth=True)

    def adopt_backbone(self, init_sources: Sequence[InitSource]) -> Self:
        # A recipe that names another backbone than the default one is selected for that backbone.
        if self.backbone != DEFAULT_BACKBONE:
            return self
        for source in init_sources:
            name = source.model.config.backbone
            if source.provides_adapters and name in (_BASE_BACKBONE, _LARGE_BACKBONE):
                log.info("Using the backbone of `%s`, %s.", source.name, name)
                return self.model_copy(update={"backbone": name})
        return self

    def select_input_grid(self, statistics: DatasetStatistics, options: InputSizeOptions) -> GridChoice:
        max_growth = self.max_growth
        if "tokens" in options.overridden_keys:
            max_growth = 1
        elif options.minutes is not None:
            cacheable_token_count = _CACHED_TOKENS_PER_MINUTE * options.minutes / statistics.frame_count
            max_growth = min(cacheable_token_count / self.tokens / self._backbone_cost, max_growth)
        aspect_ratio = statistics.aspect_ratio
        grid = select_token_grid(statistics.object_sizes, aspect_ratio, statistics.image_side, self.tokens, max_growth)
        if grid == compute_grid(aspect_ratio, self.tokens):
            return GridChoice(grid, "for the images' aspect ratio")
        return GridChoice(grid, "increased for small objects")

    def build_stage(self, stage: StageConfig, context: StageContext) -> TrainingSetup:
        from depthfuse.models.vit.training import build_vit_stage

        return build_vit_stage(self, stage, context)

    def augment_sample(
        self, stage: StageConfig, sample: TrainingSample, frame: Frame, view: AugmentationParams, rng: Generator
    ) -> None:
        from depthfuse.models.vit.color_failure import simulate_color_failure

        simulate_color_failure(self, stage, sample, frame, view, rng)

    def find_borrowed_source(self, stage: StageConfig, config: TrainConfig) -> InitSource | None:
        from depthfuse.models.vit.initialization import find_depth_head_source

        return find_depth_head_source(self, stage, config)

    def estimate_validation_cost(self, grid: Grid) -> float:
        return max(1, math.prod(grid) / _REFERENCE_TOKEN_COUNT) * self._backbone_cost

    def estimate_export_cost(self) -> float:
        return 1 + _CALIBRATION_COST * self._backbone_cost + (_RESTORER_COST if self.restore_color else 0)

    @property
    def _backbone_cost(self) -> int:
        return _BACKBONE_COSTS.get(self.backbone, 1)


def select_token_grid(
    objects: ObjectSizes, aspect_ratio: float, image_side: float, token_count: int, max_growth: float
) -> Grid:
    """Return the smallest candidate grid at which few objects are too small to detect, or else the largest.

    The candidates have from 1 to `max_growth` times `token_count` tokens. `image_side` is the square root of the
    images' area in pixels.
    """
    # `compute_grid` may exceed the requested count by 10%.
    max_token_count = min(max_growth * token_count, (_MAX_UPSCALE * image_side / PATCH_SIZE) ** 2, MAX_TOKENS / 1.1)
    larger_counts = [factor * token_count for factor in _GROWTH_FACTORS if factor * token_count <= max_token_count]
    grids = [compute_grid(aspect_ratio, round(count)) for count in (token_count, *larger_counts)]
    for grid in grids:
        input_side = PATCH_SIZE * math.sqrt(math.prod(grid))
        if objects.compute_weighted_small_fraction(input_side) <= _MAX_SMALL_FRACTION:
            return grid
    return grids[-1]


def _find_architecture_type(saved_keys: Mapping[str, Any]) -> type[Architecture] | None:
    """Return the type of the `architecture` entry of config.json, or None if it is another family's."""
    return VitArchitecture if "adapted_blocks" in saved_keys else None


FAMILY = ModelFamily(recipe_types={None: VitRecipe}, find_architecture_type=_find_architecture_type)
