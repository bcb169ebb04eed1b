"""Derives a ViT network's architecture from the recipe and the data, and sets its initial weights."""

from typing import cast

from safetensors.torch import load_file

from depthfuse.config.architecture import DepthHeadKind
from depthfuse.config.depth_input import DepthInput, ExternalEstimate, NoDepth, OwnEstimate
from depthfuse.config.model_store import find_model, get_bundled_names
from depthfuse.errors import DepthfuseError
from depthfuse.models.vit.backbone import VitBackbone
from depthfuse.models.vit.backbone_loader import compute_backbone_sha256
from depthfuse.models.vit.color_restorer import PRETRAINED_WEIGHTS_PATH
from depthfuse.models.vit.config import VitArchitecture, VitRecipe
from depthfuse.models.vit.network import VitNetwork
from depthfuse.nn.serialization import read_weights
from depthfuse.options.choices import DEFAULT_MODEL
from depthfuse.progress import log
from depthfuse.training.config import TrainConfig
from depthfuse.training.init_sources import InitSource
from depthfuse.training.stage import StageConfig
from depthfuse.training.weight_init import transfer_weights


def build_initial_network(
    recipe: VitRecipe,
    stage: StageConfig,
    config: TrainConfig,
    backbone: VitBackbone,
    backbone_sha256: str,
    tuned_block_count: int,
) -> tuple[VitNetwork, VitArchitecture]:
    """Return the network with its initial weights, in which only the trained layers require gradients."""
    adapter_sources = _select_adapter_sources(stage, backbone_sha256)
    depth_head_source = None
    if _requires_pretrained_depth_head(stage):
        candidate = _select_depth_head_candidate(adapter_sources, config, backbone_sha256)
        if _has_compatible_depth_head(candidate, recipe, backbone_sha256):
            log.info(
                "The dataset has no depth: the estimate of `%s` is used as a feature, and no meters are reported.",
                candidate.name,
            )
            depth_head_source = candidate
            adapter_sources.append(candidate)
        else:
            _report_missing_depth_head(candidate, stage, config)

    architecture = _build_architecture(
        recipe, stage, tuned_block_count, adapter_sources, has_borrowed_head=depth_head_source is not None
    )
    network = VitNetwork(backbone, architecture, recipe.dropout)
    backbone.blocks[: backbone.block_count - tuned_block_count].requires_grad_(False)
    if network.restorer is not None:
        network.restorer.load_state_dict(load_file(config.run.pin_file(PRETRAINED_WEIGHTS_PATH)))
    if depth_head_source is not None:
        _load_frozen_depth_head(network, depth_head_source)
    for source in stage.init_sources:
        # The checkpoint holds all other parts, which the bundled models of 0.7.0 omit.
        if source in adapter_sources or not config.run.uses_legacy_files:
            transfer_weights(source, network, architecture)
    return network, architecture


def find_depth_head_source(recipe: VitRecipe, stage: StageConfig, config: TrainConfig) -> InitSource | None:
    """Return the model whose depth head and adapters `build_initial_network` copies, or None if it copies none."""
    if not _requires_pretrained_depth_head(stage):
        return None
    backbone_sha256 = compute_backbone_sha256(recipe.backbone)
    candidate = _select_depth_head_candidate(_select_adapter_sources(stage, backbone_sha256), config, backbone_sha256)
    return candidate if _has_compatible_depth_head(candidate, recipe, backbone_sha256) else None


def _select_adapter_sources(stage: StageConfig, backbone_sha256: str) -> list[InitSource]:
    """Return the `--init` sources that provide backbone adapters. Raise DepthfuseError if one has another backbone."""
    sources = [source for source in stage.init_sources if source.provides_adapters]
    for source in sources:
        if source.model.config.backbone_sha256 != backbone_sha256:
            raise DepthfuseError(
                f"--init {source.name} is another kind of network, or has another backbone. Use the recipe and the "
                "backbone that it was trained with."
            )
    return sources


def _requires_pretrained_depth_head(stage: StageConfig) -> bool:
    """Return whether the network should take its own estimate, but the data has no depth to train a head on."""
    return isinstance(stage.depth_input, OwnEstimate) and stage.data.statistics.depth_summary is None


def _select_depth_head_candidate(
    adapter_sources: list[InitSource], config: TrainConfig, backbone_sha256: str
) -> InitSource:
    """Return the last of `adapter_sources`, or else a bundled model. A depth head depends on its own adapters."""
    if adapter_sources:
        return adapter_sources[-1]
    name = DEFAULT_MODEL if config.run.uses_legacy_files else _find_bundled_depth_model(backbone_sha256)
    return InitSource(config.run.pin_model("depth-head", name), name)


def _find_bundled_depth_model(backbone_sha256: str) -> str:
    """Return the name of a bundled model with this backbone and a depth output. The default is DEFAULT_MODEL."""
    for name in (DEFAULT_MODEL, *get_bundled_names()):
        model_config = find_model(name).config
        if model_config.backbone_sha256 == backbone_sha256 and "depth" in model_config.tasks:
            return name
    return DEFAULT_MODEL


def _has_compatible_depth_head(source: InitSource, recipe: VitRecipe, backbone_sha256: str) -> bool:
    """Return whether `source` has a depth head for this backbone and for the width of `recipe`."""
    architecture = _get_architecture(source)
    has_same_backbone = source.model.config.backbone_sha256 == backbone_sha256
    return has_same_backbone and architecture.width == recipe.width and architecture.depth_head != "none"


def _report_missing_depth_head(source: InitSource, stage: StageConfig, config: TrainConfig) -> None:
    """Log that `source` has no compatible depth head. Raise DepthfuseError if `--depth-source` requires one."""
    problem = f"{stage.data.train.root} has no depth, and `{source.name}` has no estimator for this backbone and width."
    if config.depth_source == "estimated":
        raise DepthfuseError(f"{problem} Keep the default backbone and width, or use --depth-source none.")
    log.info("%s Training on RGB alone.", problem)


def _build_architecture(
    recipe: VitRecipe,
    stage: StageConfig,
    tuned_block_count: int,
    adapter_sources: list[InitSource],
    has_borrowed_head: bool,
) -> VitArchitecture:
    """Return the architecture, with adapters in all blocks that are tuned or that `adapter_sources` have adapted."""
    fields = stage.get_architecture_fields()
    if _requires_pretrained_depth_head(stage) and not has_borrowed_head:
        fields["depth_input"] = NoDepth()

    adapted_block_count = tuned_block_count
    adapter_rank = recipe.adapter_rank
    for source_architecture in map(_get_architecture, adapter_sources):
        if source_architecture.adapted_blocks:
            adapted_block_count = max(adapted_block_count, source_architecture.adapted_blocks)
            adapter_rank = source_architecture.adapter_rank

    if stage.data.statistics.depth_summary is None:
        median_depth_m = stage.frame_loader.compute_median_estimate(stage.data.train)
    else:
        median_depth_m = stage.data.statistics.depth_summary.median_m
    return VitArchitecture(
        **fields,
        depth_head="borrowed" if has_borrowed_head else _select_own_depth_head(fields["depth_input"], stage),
        width=recipe.width,
        adapted_blocks=adapted_block_count,
        adapter_rank=adapter_rank,
        median_depth_m=median_depth_m,
        sharpen=recipe.sharpen and bool(stage.data.mask_classes),
        instances="instance" in stage.data.tasks,
        restorer=recipe.restore_color,
        box_only_classes=stage.data.box_only_classes,
    )


def _select_own_depth_head(depth_input: DepthInput, stage: StageConfig) -> DepthHeadKind:
    """Return the kind of depth head of a network that does not copy a frozen one from another model."""
    match depth_input:
        case ExternalEstimate():
            return "none"
        case NoDepth() if "depth" not in stage.data.tasks:
            return "none"
    return "trained"


def _load_frozen_depth_head(network: VitNetwork, source: InitSource) -> None:
    """Copy the depth head and the adapters of `source` into `network`, and freeze the head."""
    assert network.depth_head is not None
    keys = network.get_state_keys([network.backbone, network.depth_head])
    weights = {key: value for key, value in read_weights(source.model).items() if key in keys}
    network.load_state_dict(weights, strict=False)
    network.depth_head.requires_grad_(False).eval()


def _get_architecture(source: InitSource) -> VitArchitecture:
    """Return the architecture of a source that is known to be a ViT: a bundled model, or one with a ViT backbone."""
    return cast(VitArchitecture, source.model.config.architecture)
