"""The steps of building a training stage that the detectors and segmenters share."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from depthfuse.config.architecture import Architecture
from depthfuse.errors import DepthfuseError
from depthfuse.models.cao.architecture import CaoTwoStreamArchitecture, Layer, get_layers_through
from depthfuse.models.cao.backbones import has_pretrained_fc_layers
from depthfuse.models.cao.optimization import create_optimizer, create_scheduler
from depthfuse.models.cao.recipe import CaoTwoStreamRecipe
from depthfuse.models.cao.two_stream import StreamWeights, TwoStreamNetwork
from depthfuse.nn.backbones.cnn import requires_fixed_grid
from depthfuse.training.init_sources import InitSource
from depthfuse.training.objective import Objective
from depthfuse.training.setup import TrainingSetup
from depthfuse.training.stage import StageConfig, StageContext
from depthfuse.training.torch_datasets import OnlineDataset
from depthfuse.training.weight_init import WeightOrigin, initialize_streams, resolve_backbone

StreamOrigins = dict[str, WeightOrigin]  # by part

_MIN_BATCH_NORM_BATCH_SIZE = 4
_MAX_MUON_PARAMETER_SIZE = 2**21  # orthogonalizing a larger matrix takes as long as the rest of the step


class TwoStreamObjective[NetworkT: TwoStreamNetwork, RecipeT: CaoTwoStreamRecipe](Objective):
    """The base class of the detectors' and segmenters' objectives."""

    def __init__(self, network: NetworkT, recipe: RecipeT, stage: StageConfig) -> None:
        super().__init__(stage)
        self.network = network
        self.recipe = recipe

    def get_output_layers(self) -> list[nn.Module]:
        """Return the layers that compute logits or regression outputs."""
        return self.network.get_output_layers()

    def build_parameter_groups(self, pretrained_parts: Collection[str]) -> list[dict[str, Any]]:
        """Return the optimizer's groups: new hidden layers, new output or very large layers, and pretrained layers.

        Muon orthogonalizes only the updates of the first group.
        """
        pretrained_parameters = _get_parameters(self.network.get_pretrained_modules(pretrained_parts))
        output_parameters = _get_parameters(self.get_output_layers())
        hidden_group = []
        output_group = []
        pretrained_group = []
        for parameter in self.parameters():
            if not parameter.requires_grad:
                continue
            if parameter in pretrained_parameters:
                pretrained_group.append(parameter)
            elif parameter in output_parameters or parameter.numel() > _MAX_MUON_PARAMETER_SIZE:
                output_group.append(parameter)
            else:
                hidden_group.append(parameter)
        return [
            {"params": hidden_group, "peak_lr": self.recipe.learning_rate},
            {"params": output_group, "peak_lr": self.recipe.learning_rate, "orthogonal": False},
            {"params": pretrained_group, "peak_lr": self.recipe.backbone_learning_rate, "orthogonal": False},
        ]


def _get_parameters(modules: Sequence[nn.Module]) -> set[nn.Parameter]:
    return {parameter for module in modules for parameter in module.parameters()}


def resolve_stream_weights(
    recipe: CaoTwoStreamRecipe, init_sources: Sequence[InitSource], last_layer: Layer
) -> StreamWeights:
    """Return each stream's ImageNet weights. They are not loaded if `init_sources` provide it up to `last_layer`."""
    if "none" in recipe.backbone_names.values():
        raise DepthfuseError("A backbone cannot be none. To omit a stream, pass --set streams=colour or streams=depth.")
    weights = {}
    for part, name in recipe.backbone_names.items():
        complete_sources = [
            source
            for source in init_sources
            if not _lacks_fc_layers(source.model.config.architecture, part, last_layer)
        ]
        weights[part] = resolve_backbone(part, name, _requests_pretrained_weights(recipe, part), complete_sources)
    return weights


def _lacks_fc_layers(architecture: Architecture, part: str, last_layer: Layer) -> bool:
    """Return whether the saved stream `part` ends before `last_layer`, and ImageNet weights exist for the rest."""
    if not has_pretrained_fc_layers(architecture.get_backbone_name(part)):
        return False
    last_saved_layer = architecture.last_stream_layer if isinstance(architecture, CaoTwoStreamArchitecture) else "pool5"
    return last_layer not in get_layers_through(last_saved_layer)


def _requests_pretrained_weights(recipe: CaoTwoStreamRecipe, part: str) -> bool:
    """Return whether `recipe` initializes the stream `part` from ImageNet weights."""
    return recipe.pretrained and (part == "colour" or recipe.depth_pretrained)


def build_architecture[ArchitectureT: CaoTwoStreamArchitecture](
    architecture_type: type[ArchitectureT],
    recipe: CaoTwoStreamRecipe,
    weights: StreamWeights,
    other_fields: Mapping[str, Any],
) -> ArchitectureT:
    """Return the architecture that `recipe` describes. `other_fields` has those that do not follow from the recipe."""
    names = {part: stream_weights.architecture for part, stream_weights in weights.items()}
    all_names = [*names.values(), other_fields.get("proposal_network")]
    return architecture_type.model_validate(
        {
            **recipe.model_dump(include=set(architecture_type.model_fields)),
            "color_network": names.get("colour"),
            "depth_network": names.get("depth"),
            "fixed_grid": any(requires_fixed_grid(name) for name in all_names if name),
            "depth_head": "none",
            **other_fields,
        }
    )


def apply_init_sources(
    network: TwoStreamNetwork, recipe: CaoTwoStreamRecipe, weights: StreamWeights, init_sources: Sequence[InitSource]
) -> StreamOrigins:
    """Copy the weights of `init_sources` into `network`, and return the origin of each stream's weights."""
    # A Network-in-Network has no ImageNet weights, so it may start at random.
    required_parts = [
        part for part in weights if _requests_pretrained_weights(recipe, part) and not weights[part].is_nin
    ]
    return initialize_streams(network, network.architecture, weights, required_parts, init_sources)


def get_pretrained_parts(origins: StreamOrigins) -> list[str]:
    """Return the streams that start from trained weights."""
    return [part for part, origin in origins.items() if origin != "random"]


def freeze_early_layers(network: TwoStreamNetwork, recipe: CaoTwoStreamRecipe, parts: Collection[str]) -> None:
    """Freeze the layers of the streams `parts` whose outputs have a stride below the recipe's `tune_from`."""
    for part in parts:
        for parameter in network.streams[part].get_early_parameters(recipe.tune_from):
            parameter.requires_grad_(False)


def freeze_batch_norm(network: TwoStreamNetwork, recipe: CaoTwoStreamRecipe, parts: Collection[str]) -> None:
    """Freeze the running statistics of the streams `parts` if the recipe's batches are too small to estimate them."""
    if recipe.batch_size < _MIN_BATCH_NORM_BATCH_SIZE:
        for part in parts:
            network.streams[part].body.eval()


def build_training_setup(
    objective: TwoStreamObjective,
    stage: StageConfig,
    context: StageContext,
    weights: StreamWeights,
    origins: StreamOrigins,
) -> TrainingSetup:
    """Return the setup that trains `objective` on online augmentation. Its network must be on `context.device`."""
    network = objective.network
    recipe = objective.recipe
    has_color_stream = "colour" in weights
    parameter_groups = objective.build_parameter_groups(get_pretrained_parts(origins))
    return TrainingSetup(
        network=network,
        architecture=network.architecture,
        objective=objective,
        dataset=OnlineDataset(stage, context.config.seed),
        optimizer=create_optimizer(recipe, parameter_groups, context.device),
        create_scheduler=partial(create_scheduler, recipe, stage, context.step_count),
        backbone=recipe.backbone if has_color_stream else None,
        backbone_sha256=weights["colour"].compute_sha256() if has_color_stream else None,
        record={"mode": "live", "started_from": origins, "tuned_streams": list(network.streams)},
    )
