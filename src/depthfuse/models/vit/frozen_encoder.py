"""Computes the features of the backbone's frozen blocks for the feature cache."""

import math
from threading import Lock
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from depthfuse.config.input_grid import Grid
from depthfuse.inference.backends import InferenceBackend
from depthfuse.inference.backends.onnx_runtime import load_onnx_runtime_graph
from depthfuse.io.disk_cache import compute_digest
from depthfuse.models.vit.backbone import VitBackbone
from depthfuse.models.vit.config import UPSAMPLE_FACTOR
from depthfuse.models.vit.lora import get_adapter_state
from depthfuse.models.vit.onnx_blocks import INPUT_NAME, build_int8_blocks
from depthfuse.nn.devices import supports_bfloat16
from depthfuse.nn.network import compute_weights_digest
from depthfuse.training.augmentation import TrainingSample
from depthfuse.training.feature_cache import EncodedSample

_ENTRY_OVERHEAD_BYTES = 8192  # for a cache entry's boxes and header


class Int8Blocks:
    """Computes `backbone.forward_frozen` in int8 with ONNX Runtime. Several threads may call it concurrently."""

    def __init__(self, backbone: VitBackbone, block_count: int) -> None:
        self._backbone = backbone
        self._block_count = block_count
        self._lock = Lock()
        self._session: InferenceBackend | None = None

    def __call__(self, rgb: Tensor) -> Tensor:
        run_session = self._get_session()
        # Each image runs alone, so that its int8 scales do not depend on the rest of the batch.
        tokens = [self._backbone.forward_frozen(image, 0)[0].numpy() for image in rgb.split(1)]
        levels = [np.concatenate(list(run_session({INPUT_NAME: entry}).values())) for entry in tokens]
        return torch.from_numpy(np.stack(levels))

    def _get_session(self) -> InferenceBackend:
        """Return the session. It is built on first use, which a full cache avoids, with PyTorch's thread count."""
        with self._lock:
            if self._session is None:
                content = build_int8_blocks(self._backbone, self._block_count).SerializeToString()
                self._session = load_onnx_runtime_graph(content, torch.get_num_threads())
            return self._session


class FrozenBlockEncoder:
    """A `FeatureEncoder` that replaces a sample's `rgb` by the float16 `features` of the backbone's frozen blocks.

    It computes in bfloat16 on a device that supports it. Any other CPU uses int8 if `allows_int8` is true.
    """

    def __init__(
        self,
        backbone: VitBackbone,
        backbone_sha256: str,
        frozen_block_count: int,
        grid: Grid,
        allows_int8: bool,
        restorer: nn.Module | None = None,
    ) -> None:
        self._backbone = backbone
        self._restorer = restorer
        self._backbone_sha256 = backbone_sha256
        self._frozen_block_count = frozen_block_count
        self._grid = grid
        self._uses_bfloat16 = supports_bfloat16(backbone.device)
        self._int8_blocks = None
        if allows_int8 and frozen_block_count and backbone.device.type == "cpu" and not self._uses_bfloat16:
            self._int8_blocks = Int8Blocks(backbone, frozen_block_count)

    @property
    def key_prefix(self) -> str:
        # Frozen blocks have adapters if `--init` or a borrowed depth head provides them.
        adapter_state = get_adapter_state(self._backbone.blocks[: self._frozen_block_count])
        precision = self._uses_bfloat16 if self._int8_blocks is None else "int8"
        settings = f"{self._backbone_sha256} {self._frozen_block_count} {precision}"
        if self._restorer is not None:
            settings += compute_weights_digest(self._restorer)
        return compute_digest({key: value.cpu() for key, value in adapter_state.items()}, settings)

    @property
    def entry_bytes(self) -> int:
        token_count = math.prod(self._grid)
        level_count = 1 + sum(index < self._frozen_block_count - 1 for index in self._backbone.out_indices)
        feature_bytes = 2 * level_count * (token_count + 1) * self._backbone.channels
        target_bytes = (4 + 2 + 8) * token_count * UPSAMPLE_FACTOR**2  # depth, the mask and the instance map
        return feature_bytes + target_bytes + _ENTRY_OVERHEAD_BYTES

    def __call__(self, samples: list[TrainingSample]) -> list[EncodedSample]:
        encoded_samples = [cast(EncodedSample, sample.copy()) for sample in samples]
        device = self._backbone.device
        rgb = torch.stack([sample.pop("rgb") for sample in encoded_samples]).to(device)
        if self._restorer is not None:
            depth_m = torch.stack([sample.pop("restorer_depth_m") for sample in encoded_samples]).to(device)
            rgb, _ = self._restorer(rgb.float(), depth_m)
        for sample, features in zip(encoded_samples, self.compute_features(rgb).half().cpu(), strict=True):
            sample["features"] = features
        return encoded_samples

    @torch.no_grad()
    def compute_features(self, rgb: Tensor) -> Tensor:
        """Return `backbone.forward_frozen` of the (B, 3, H, W) `rgb`, in the encoder's precision."""
        if self._int8_blocks is not None:
            return self._int8_blocks(rgb)
        with torch.autocast(rgb.device.type, torch.bfloat16, enabled=self._uses_bfloat16):
            return self._backbone.forward_frozen(rgb, self._frozen_block_count)
