"""The schema of a saved model's config.json."""

from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt, SerializeAsAny

from depthfuse.config.architecture import Architecture
from depthfuse.config.families import iterate_families
from depthfuse.io.hub import is_hub_reference, is_repository_id
from depthfuse.options.choices import Precision, Task

FORMAT_VERSION = 5
METADATA_KEY = "depthfuse"  # the ONNX metadata entry in which an exported file stores its config

_PATH_KEYS = ("backbone", "depth_network", "init", "estimator")  # in `recipe` and `training`; their values may be paths


def _parse_architecture(values: Any) -> Any:
    """Validate a dict as the architecture type of the family that recognizes its keys."""
    if not isinstance(values, dict):
        return values
    for family in iterate_families():
        if architecture_type := family.find_architecture_type(values):
            return architecture_type.model_validate(values)
    raise ValueError("its keys match no model family")


class WeightSource(BaseModel):
    """A model whose weights another one contains, with the terms of use of its training data."""

    model_config = ConfigDict(frozen=True)

    model: str
    data: str
    terms: str


class ModelConfig(BaseModel):
    """All that is needed, beside the weights, to run a model, and the record of how it was trained."""

    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    tasks: tuple[Task, ...]
    backbone: str | None
    backbone_sha256: str | None
    grid: tuple[PositiveInt, PositiveInt]
    architecture: Annotated[SerializeAsAny[Architecture], BeforeValidator(_parse_architecture)]
    void: int | None
    precision: Precision = "fp32"
    suggested_conf: float | None = None
    weight_sources: tuple[WeightSource, ...] = ()
    # Free-form records of the run. Code reads back `depth_unit`, `median_depth_m` and `frame_digests` from `data`,
    # `supplied_proposals`, `tuned_streams` and `seconds` from `training`, and `held_out` from `scores`.
    recipe: dict[str, Any]
    data: dict[str, Any]
    training: dict[str, Any]
    scores: dict[str, Any] | None = None

    @property
    def frame_digests(self) -> list[str]:
        """The digests of the frames on which this model, or a model that it builds on, was trained."""
        return self.data.get("frame_digests", "").split()

    def remove_paths(self) -> Self:
        """Return a copy without the dataset's directory name, and with only the last component of each path.

        Hub references are kept.
        """
        # Releases up to 0.7.0 recorded a hub backbone without a prefix, and a local DINOv2 as an absolute path.
        is_hub_backbone = self.format_version < 5 and is_repository_id(self.backbone)
        fields = {
            "backbone": self.backbone if is_hub_backbone else _remove_directories(self.backbone),
            "recipe": _remove_record_paths(self.recipe),
            "data": {key: value for key, value in self.data.items() if key != "name"},
            "training": _remove_record_paths(self.training),
        }
        return self.model_copy(update=fields)


def _remove_record_paths(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _remove_directories(value) if key in _PATH_KEYS else value for key, value in record.items()}


def _remove_directories(value: Any) -> Any:
    """Return the last component of the path `value`, or of each path in a list."""
    if isinstance(value, list):
        return [_remove_directories(item) for item in value]
    if isinstance(value, str) and not is_hub_reference(value):
        return PureWindowsPath(value).name  # it splits at the separators of all platforms
    return value
