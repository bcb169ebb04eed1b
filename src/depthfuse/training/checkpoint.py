"""Saves and restores the complete state of a training stage, in one safetensors file."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.optim import Optimizer

from depthfuse.config.model_config import ModelConfig
from depthfuse.errors import DepthfuseError, FileError
from depthfuse.io.disk_cache import compute_checksum
from depthfuse.io.files import write_atomically
from depthfuse.io.output_lock import UNFINISHED_DIRECTORY
from depthfuse.nn.domain import DOMAIN_KEY
from depthfuse.nn.network import Network
from depthfuse.training import distributed
from depthfuse.training.data import TrainingData
from depthfuse.training.history import History
from depthfuse.training.lr_schedulers import Scheduler

Tensors = dict[str, Tensor]

# Each tensor is stored as "GROUP/NAME". These group names are a saved format.
_WEIGHTS_GROUP = "weights"
_BEST_WEIGHTS_GROUP = "best"
_OPTIMIZER_PREFIX = "optimiser "  # followed by a parameter's name
_RNG_PREFIX = "random "  # followed by a rank
_CHECKSUM_KEY = "crc32"  # in the file's header; checkpoints of 0.7.0 do not have it

_RESTART_FIX = "Copy it again, or delete it to train this stage from the start."


@dataclass
class TrainingState:
    """All that changes during a stage, except for the random number generators."""

    objective: nn.Module
    optimizer: Optimizer
    scheduler: Scheduler
    history: History
    best_weights: Tensors  # of the network, at the best validation score; empty if the scheduler never validates


class Checkpoint:
    """The checkpoint file of one stage, and the marker that replaces it when the stage is complete."""

    def __init__(self, run_directory: Path, stage_directory: Path, data: TrainingData) -> None:
        """Read the stage's saved metadata. Raise DepthfuseError if it was saved for other `data`."""
        path_parts = stage_directory.relative_to(run_directory).parts
        stem = "-".join(("stage", *path_parts))
        self.stage_name = "/".join(path_parts)  # empty for the run's main stage
        self._path = run_directory / UNFINISHED_DIRECTORY / f"{stem}.safetensors"
        self._marker_path = run_directory / UNFINISHED_DIRECTORY / f"{stem}.done"
        self.is_complete = distributed.run_on_rank_zero(self._marker_path.exists)
        self._saved_metadata = distributed.run_on_rank_zero(self._read_metadata)

        class_names = [category.name for category in (*data.mask_classes, *data.box_classes)]
        data_digest = _compute_identity_digest(repr((data.train.compute_frame_digests(), class_names)))
        self._identity: dict[str, Any] = {"data": data_digest}
        self._require_unchanged("data", "The training frames or their classes")

    @property
    def can_resume(self) -> bool:
        """Whether a previous command has saved this stage's state."""
        return bool(self._saved_metadata)

    @property
    def cached_view_count(self) -> int | None:
        """The size of the stage's feature cache: 0 if it trains without one, and None if the stage is new."""
        return self._saved_metadata.get("cached_views")

    def set_model(self, config: ModelConfig, cached_view_count: int) -> None:
        """Record which model the stage trains. Raise DepthfuseError if the saved state belongs to another one."""
        description = config.model_dump_json(include={"tasks", "backbone_sha256", "grid", "architecture"})
        self._identity |= {"network": _compute_identity_digest(description), "cached_views": cached_view_count}
        self._require_unchanged("network", "The backbone, the input size or the data's depth statistics")

    def save(self, state: TrainingState) -> None:
        """Replace the file atomically with `state` and the random state of each rank. All ranks must call this."""
        groups = {_WEIGHTS_GROUP: _get_unfrozen_state(state.objective), _BEST_WEIGHTS_GROUP: state.best_weights}
        for name, parameter in state.objective.named_parameters():
            groups[_OPTIMIZER_PREFIX + name] = state.optimizer.state.get(parameter, {})
        device = next(state.objective.parameters()).device
        for rank, rng_state in enumerate(distributed.all_gather_objects(_get_rng_state(device))):
            groups[f"{_RNG_PREFIX}{rank}"] = rng_state
        metadata = {"schedule": state.scheduler.state_dict(), "history": state.history.state_dict(), **self._identity}
        distributed.run_on_rank_zero(lambda: self._write(groups, metadata))

    def restore(self, state: TrainingState) -> Tensors:
        """Load the file into `state`, and return this rank's random state for `set_rng_state`.

        Raise FileError unless the saved keys match those of `state`, so that nothing silently restarts.
        """
        groups = self._read_groups()
        weights = groups.pop(_WEIGHTS_GROUP, {})
        if not any(key.endswith(DOMAIN_KEY) for key in weights):
            _remove_domain_recorders(state.objective)
        self._require_no_keys(weights.keys() ^ _get_unfrozen_state(state.objective).keys())
        state.objective.load_state_dict(state.objective.state_dict() | weights)
        state.best_weights = groups.pop(_BEST_WEIGHTS_GROUP, {})
        for name, parameter in state.objective.named_parameters():
            for key, tensor in groups.pop(_OPTIMIZER_PREFIX + name, {}).items():
                state.optimizer.state[parameter][key] = _match_layout(tensor, parameter)
        self._require_no_keys([group for group in groups if not group.startswith(_RNG_PREFIX)])

        self._require_no_keys(self._saved_metadata["schedule"].keys() ^ state.scheduler.state_dict().keys())
        state.scheduler.load_state_dict(self._saved_metadata["schedule"])
        state.history = History.from_state_dict(self._saved_metadata["history"])
        return groups.get(f"{_RNG_PREFIX}{distributed.get_rank()}", {})

    def mark_complete(self) -> None:
        """Replace the checkpoint by the marker. Call it after the stage's model is saved."""
        with write_atomically(self._marker_path, fsync=True) as path:
            path.write_text(self._identity["data"])
        self._path.unlink(missing_ok=True)

    def _read_metadata(self) -> dict[str, Any]:
        """Return the checkpoint's metadata. A complete stage has only its data digest, and a new one has none."""
        if self._marker_path.exists():
            return {"data": self._marker_path.read_text()}
        if not self._path.exists():
            return {}
        try:
            with safe_open(self._path, "pt") as file:
                return json.loads(file.metadata()["record"])
        except SafetensorError, KeyError, json.JSONDecodeError:
            raise FileError(self._path, "is corrupted.", _RESTART_FIX) from None

    def _read_groups(self) -> dict[str, Tensors]:
        """Return the file's tensors by group and name. Raise FileError if they are corrupted."""
        with safe_open(self._path, "pt") as file:
            header = file.metadata()
            # The file is memory-mapped, and will be replaced.
            tensors = {key: file.get_tensor(key).clone() for key in file.offset_keys()}
        if _CHECKSUM_KEY in header:
            is_valid = header[_CHECKSUM_KEY] == _compute_content_checksum(tensors, header["record"])
        else:
            is_valid = _has_valid_rng_state(tensors)
        if not is_valid:
            raise FileError(self._path, "is corrupted.", _RESTART_FIX)
        groups: dict[str, Tensors] = {}
        for key, tensor in tensors.items():
            group, name = key.split("/")
            groups.setdefault(group, {})[name] = tensor
        return groups

    def _write(self, groups: dict[str, Tensors], metadata: dict[str, Any]) -> None:
        """Write the tensors of `groups` as GROUP/NAME, and `metadata` as JSON, atomically."""
        tensors = {
            f"{group}/{name}": tensor.cpu().contiguous()
            for group, group_tensors in groups.items()
            for name, tensor in group_tensors.items()
        }
        record = json.dumps(metadata)
        header = {"record": record, _CHECKSUM_KEY: _compute_content_checksum(tensors, record)}
        with write_atomically(self._path, fsync=True) as path:
            path.write_bytes(save(tensors, header))

    def _require_unchanged(self, key: str, subject: str) -> None:
        """Raise DepthfuseError, which names `subject`, if the saved and the current value of `key` differ."""
        if self.can_resume and self._saved_metadata[key] != self._identity[key]:
            raise DepthfuseError(f"{subject} have changed since this run started. Restore them, or start a new run.")

    def _require_no_keys(self, mismatched_keys: Collection[str]) -> None:
        """Raise FileError unless `mismatched_keys` is empty."""
        if mismatched_keys:
            problem = (
                f"does not match this model: {len(mismatched_keys)} keys are missing or unexpected, "
                f"such as {min(mismatched_keys)!r}."
            )
            raise FileError(self._path, problem, _RESTART_FIX)


def _compute_identity_digest(description: str) -> str:
    """Return the digest by which a checkpoint identifies its data or its network. It is a saved format."""
    return hashlib.sha256(b"1" + description.encode()).hexdigest()[:32]


def _compute_content_checksum(tensors: Tensors, record: str) -> str:
    """Return the CRC-32 of `record`, and of the names and bytes of the contiguous `tensors`. It is a saved format."""
    checksum = compute_checksum(record.encode())
    for name in sorted(tensors):
        values = tensors[name].detach().as_strided((tensors[name].numel(),), (1,))
        checksum = compute_checksum(name.encode(), checksum)
        checksum = compute_checksum(values.view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _has_valid_rng_state(tensors: Tensors) -> bool:
    """Return whether PyTorch accepts the CPU random state of each rank in a checkpoint's `tensors`."""
    try:
        for key, tensor in tensors.items():
            if key.startswith(_RNG_PREFIX) and key.endswith("/cpu"):
                torch.Generator().set_state(tensor)
    except RuntimeError:
        return False
    return True


def _remove_domain_recorders(objective: nn.Module) -> None:
    """Stop describing the training images, because the remaining steps alone may cover only a few of them."""
    for module in list(objective.modules()):
        if isinstance(module, Network):
            module.domain = None


def _get_unfrozen_state(module: nn.Module) -> Tensors:
    """Return the state dict without frozen parameters, which a resumed run rebuilds from their sources."""
    frozen_names = {name for name, parameter in module.named_parameters() if not parameter.requires_grad}
    return {name: tensor for name, tensor in module.state_dict().items() if name not in frozen_names}


def _match_layout(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Return optimizer state on the parameter's device and in its memory format, which fused kernels assume."""
    if tensor.shape == parameter.shape:
        return torch.empty_like(parameter).copy_(tensor)
    return tensor.to(parameter.device)


def _get_rng_state(device: torch.device) -> Tensors:
    state = {"cpu": torch.get_rng_state()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def set_rng_state(state: Tensors, device: torch.device) -> None:
    """Set PyTorch's generators to the `state` that `Checkpoint.restore` returned. An empty one changes nothing."""
    if "cpu" in state:
        torch.set_rng_state(state["cpu"])
    if "cuda" in state and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)
