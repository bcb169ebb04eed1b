"""What a network receives at its second input, beside the RGB image."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import PositiveInt

from depthfuse.options.choices import EstimatorKind


@dataclass(frozen=True)
class MeasuredDepth:
    """A sensor's depth in meters. A network with a depth head fills invalid pixels with its own estimate."""


@dataclass(frozen=True)
class OwnEstimate:
    """The output of the network's own depth head. The network was never trained on measured depth as an input."""


@dataclass(frozen=True)
class ExternalEstimate:
    """Relative depth from another model, or from precomputed maps."""

    kind: EstimatorKind


@dataclass(frozen=True)
class AuxiliaryModality:
    """Infrared or optical flow instead of depth."""

    modality: Literal["infrared", "flow"]
    channel_count: PositiveInt


@dataclass(frozen=True)
class NoDepth:
    """No second input."""


DepthInput = MeasuredDepth | OwnEstimate | ExternalEstimate | AuxiliaryModality | NoDepth


def serialize_depth_input(depth_input: DepthInput) -> dict[str, Any]:
    """Return the four keys by which config.json stores `depth_input`."""
    keys = {"depth_input": "none", "modality": "depth", "extra_channels": 0, "outside_estimator": None}
    match depth_input:
        case MeasuredDepth():
            return keys | {"depth_input": "measured"}
        case OwnEstimate():
            return keys | {"depth_input": "estimated"}
        case ExternalEstimate(kind):
            return keys | {"depth_input": "estimated", "outside_estimator": kind}
        case AuxiliaryModality(modality, channel_count):
            return keys | {"modality": modality, "extra_channels": channel_count}
        case NoDepth():
            return keys


def parse_depth_input(keys: Mapping[str, Any]) -> DepthInput:
    """Return the value that `serialize_depth_input` stored in `keys`. Raise ValueError for an invalid combination."""
    match dict(keys):
        case {"depth_input": "measured"}:
            return MeasuredDepth()
        case {"depth_input": "estimated", "outside_estimator": "model" | "depth" | "inverse" as kind}:
            return ExternalEstimate(kind)
        case {"depth_input": "estimated"} if keys.get("outside_estimator") is None:
            return OwnEstimate()
        case {"depth_input": "none", "modality": "infrared" | "flow" as modality, "extra_channels": int(channel_count)}:
            return AuxiliaryModality(modality, channel_count)
        case {"depth_input": "none"} if not keys.get("extra_channels"):
            return NoDepth()
    raise ValueError(
        f"depth_input {keys.get('depth_input')!r} is unknown, or contradicts outside_estimator or modality"
    )
