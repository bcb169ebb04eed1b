"""Initializes a new network from ImageNet weights and from the parts of the saved models that `--init` names."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

from depthfuse.config.architecture import Architecture
from depthfuse.errors import DepthfuseError
from depthfuse.nn.backbones.feature_extractor import FeatureExtractor
from depthfuse.nn.backbones.pretrained import PretrainedWeights, load_pretrained_weights
from depthfuse.nn.network import Network
from depthfuse.nn.serialization import read_weights
from depthfuse.options.choices import Task
from depthfuse.progress import log
from depthfuse.training.init_sources import InitSource

WeightOrigin = Literal["random", "imagenet", "init"]


def resolve_backbone(part: str, name: str, pretrained: bool, init_sources: Iterable[InitSource]) -> PretrainedWeights:
    """Return the backbone `name` for the stream `part`.

    Its ImageNet weights are loaded if `pretrained` is true and none of `init_sources` provides that stream.
    """
    backbone = load_pretrained_weights(name, pretrained=False)
    is_provided = any(
        source.provides_part(part) and source.model.config.architecture.get_backbone_name(part) == backbone.architecture
        for source in init_sources
    )
    return load_pretrained_weights(name, pretrained=True) if pretrained and not is_provided else backbone


def initialize_streams(
    network: Network,
    architecture: Architecture,
    backbones: Mapping[str, PretrainedWeights],
    required_parts: Collection[str],
    init_sources: Iterable[InitSource],
) -> dict[str, WeightOrigin]:
    """Copy the weights of `init_sources` into `network`, in order, and return the origin of each stream's weights.

    `backbones` are those that the streams were built from, by part. Raise DepthfuseError if one of
    `required_parts` would keep random weights.
    """
    origins: dict[str, WeightOrigin] = {
        part: "random" if backbone.state_dict is None else "imagenet" for part, backbone in backbones.items()
    }
    for source in init_sources:
        for part in transfer_weights(source, network, architecture):
            if part in origins:
                origins[part] = "init"
    random_parts = [part for part, origin in origins.items() if origin == "random"]
    for part in random_parts:
        if part in required_parts:
            raise DepthfuseError(
                f"--init has a {part} stream that does not fit this model's. Name the parts to copy, as in MODEL:depth."
            )
    if random_parts:
        log.info("Starting from random weights: the %s stream.", " and the ".join(random_parts))
    return origins


def transfer_weights(source: InitSource, network: Network, architecture: Architecture) -> list[str]:
    """Copy each compatible part that `source` provides into `network`, and return the names of those parts.

    A task's classifiers are copied only if both models have the same class names for that task.
    """
    source_architecture = source.model.config.architecture
    if not architecture.is_same_kind(source_architecture):
        raise DepthfuseError(f"--init {source} is another kind of network. Choose a recipe like the one it came from.")
    source_state = read_weights(source.model)
    target_state = network.get_saved_state()
    # Parts can overlap, so the keys of a copied part are removed from this set.
    pending_keys = target_state.keys() & source_state.keys()
    pending_keys -= _get_mismatched_classifier_keys(network, architecture, source_architecture)

    copied_parts = []
    incompatible_parts = []
    for part, paths in network.parts.items():
        keys = _select_keys(pending_keys, paths)
        if not (keys and source.provides_part(part)):
            continue
        has_equal_shapes = all(target_state[key].shape == source_state[key].shape for key in keys)
        if has_equal_shapes and architecture.is_part_compatible(part, source_architecture):
            network.load_state_dict({key: source_state[key] for key in keys}, strict=False)
            copied_parts.append(part)
            pending_keys -= keys
        else:
            incompatible_parts.append(part)

    if not copied_parts:
        reason = "the two have no such weights in common"
        if incompatible_parts:
            reason = f"its {incompatible_parts[0]} part is built differently"
        raise DepthfuseError(f"--init {source} gives this model nothing: {reason}. Check the part and the settings.")
    log.info("Starting from %s, with its parts: %s.", source.name, ", ".join(copied_parts))
    _warn_about_missing_stages(network, copied_parts, missing_keys=target_state.keys() - source_state.keys())
    if incompatible_parts:
        log.warning("These parts of it are built differently, and are not used: %s.", ", ".join(incompatible_parts))
    return copied_parts


def _select_keys(keys: Iterable[str], paths: Sequence[str]) -> set[str]:
    """Return the state dict `keys` that belong to one of the submodules or parameters at `paths`."""
    prefixes = tuple(f"{path}." for path in paths)
    return {key for key in keys if key in paths or key.startswith(prefixes)}


def _get_mismatched_classifier_keys(network: Network, target: Architecture, source: Architecture) -> set[str]:
    """Return the state dict keys of the classifiers whose class names differ between `target` and `source`."""
    return network.get_state_keys(
        classifier
        for task, classifiers in network.get_classifiers().items()
        if _get_class_names(target, task) != _get_class_names(source, task)
        for classifier in classifiers
    )


def _get_class_names(architecture: Architecture, task: Task) -> list[str]:
    categories = architecture.box_classes if task == "detect" else architecture.mask_classes
    return [category.name for category in categories]


def _warn_about_missing_stages(network: Network, copied_parts: Iterable[str], missing_keys: set[str]) -> None:
    """Warn if the source lacks backbone weights of `copied_parts`, because its stream has fewer stages."""
    extractors = (module for module in network.modules() if isinstance(module, FeatureExtractor))
    copied_paths = [path for part in copied_parts for path in network.parts[part]]
    if random_keys := _select_keys(missing_keys & network.get_state_keys(extractors), copied_paths):
        log.warning(
            "Its stream ends at an earlier stride than this one, so %d weight tensors of later stages are random.",
            len(random_keys),
        )
