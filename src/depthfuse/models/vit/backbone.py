"""The pretrained RGB backbone: DINOv2, with optional LoRA adapters in its last blocks."""

import math
from functools import partial
from typing import Any, cast

import torch
from timm.layers import Attention
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F

from depthfuse.models.vit.config import PATCH_SIZE
from depthfuse.models.vit.lora import LoRALinear
from depthfuse.models.vit.pretrained_weights import IMAGENET_MEAN, IMAGENET_STD, LAYER_NORM_EPSILON

_OUTPUT_FRACTIONS = (0.5, 0.75, 1.0)  # the heads take the tokens after these fractions of the blocks
_ADAPTED_LAYERS = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
_MAX_UNFUSED_TOKENS = 1024  # the memory of unfused attention grows quadratically with the token count


class _CpuAutocastAttention(Attention):
    """timm's attention, with a faster path for bfloat16 on a CPU."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not (x.is_cpu and torch.is_autocast_enabled("cpu") and x.shape[1] <= _MAX_UNFUSED_TOKENS):
            return super().forward(x, *args, **kwargs)
        # The matrix products of one sample fit in the CPU cache, and take half as long as the fused kernel.
        qkv = self.qkv(x).unflatten(2, (3, self.num_heads, -1)).permute(0, 2, 3, 1, 4)  # (B, 3, heads, tokens, C)
        outputs = []
        for query, key, value in qkv:
            # Centering the keys does not change the softmax, and reduces the rounding error of bfloat16 logits.
            logits = query * self.scale @ (key - key.detach().mean(1, keepdim=True)).mT
            outputs.append((logits.softmax(2) @ value).transpose(0, 1))
        return self.proj(torch.stack(outputs).flatten(2))


class VitBackbone(nn.Module):
    """A ViT whose forward pass is split after any block, so that the output of its frozen blocks can be cached.

    Features are (B, levels, 1 + rows * columns, channels), with the class token first. The levels are the outputs of
    the blocks in `out_indices` that have run, followed by that of the last block that has run, if it is not one of
    them.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int, block_count: int, head_count: int, mlp_ratio: float, patch_count: int) -> None:
        super().__init__()
        self.channels = channels
        self.block_count = block_count
        self.out_indices = sorted({math.ceil(block_count * fraction) - 1 for fraction in _OUTPUT_FRACTIONS})
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(IMAGENET_STD).view(3, 1, 1), persistent=False)
        self.patches = nn.Linear(3 * PATCH_SIZE * PATCH_SIZE, channels)  # the patch embedding
        self.class_token = nn.Parameter(torch.zeros(1, 1, channels))
        self.positions = nn.Parameter(torch.zeros(1, 1 + patch_count, channels))  # the position embeddings
        layer_types: dict[str, Any] = {
            "norm_layer": partial(nn.LayerNorm, eps=LAYER_NORM_EPSILON),
            "attn_layer": _CpuAutocastAttention,
        }
        self.blocks = nn.ModuleList(
            Block(channels, head_count, mlp_ratio, qkv_bias=True, init_values=1.0, **layer_types)
            for _ in range(block_count)
        )

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return self.positions.device

    def add_adapters(self, adapted_block_count: int, rank: int) -> None:
        """Wrap the linear layers of the last `adapted_block_count` blocks in `LoRALinear`."""
        for block in self.blocks[self.block_count - adapted_block_count :]:
            for name in _ADAPTED_LAYERS:
                block.set_submodule(name, LoRALinear(cast(nn.Linear, block.get_submodule(name)), rank))

    def forward_frozen(self, rgb: Tensor, frozen_block_count: int) -> Tensor:
        """Return the features after the first `frozen_block_count` blocks. `rgb` is (B, 3, H, W) in 0..255."""
        return self._run_blocks([self.embed_patches(rgb)], range(frozen_block_count))

    def forward_trainable(self, features: Tensor, frozen_block_count: int) -> Tensor:
        """Run the remaining blocks on the result of `forward_frozen`. Return one level for each of `out_indices`."""
        if frozen_block_count == self.block_count:
            return features
        return self._run_blocks(list(features.float().unbind(1)), range(frozen_block_count, self.block_count))

    def _run_blocks(self, levels: list[Tensor], block_indices: range) -> Tensor:
        """Run the blocks on the last of `levels`, and return the stacked levels."""
        for index in block_indices:
            is_input_retained = index - 1 in self.out_indices
            tokens = levels[-1] if is_input_retained else levels.pop()
            levels.append(self.blocks[index](tokens))
        return torch.stack(levels, dim=1)

    def embed_patches(self, rgb: Tensor) -> Tensor:
        """Return the (B, 1 + rows * columns, channels) input tokens, with their position embeddings added."""
        batch_size, _, height, width = rgb.shape
        rows = height // PATCH_SIZE
        columns = width // PATCH_SIZE
        pixels = ((rgb - self.mean) / self.std).reshape(batch_size, 3, rows, PATCH_SIZE, columns, PATCH_SIZE)
        patch_tokens = self.patches(pixels.permute(0, 2, 4, 1, 3, 5).reshape(batch_size, rows * columns, -1))
        class_token = (self.class_token + self.positions[:, :1]).expand(batch_size, -1, -1)
        return torch.cat([class_token, patch_tokens + self._resize_position_embeddings(rows, columns)], dim=1)

    def _resize_position_embeddings(self, rows: int, columns: int) -> Tensor:
        """Return the (1, rows * columns, channels) patch position embeddings, resized bicubically.

        The resize is expressed as two matrix products, which is fast enough to repeat in each forward pass.
        """
        side = math.isqrt(self.positions.shape[1] - 1)
        identity = torch.eye(side, device=self.device)[None, None]
        row_weights = F.interpolate(identity, (rows, side), mode="bicubic")[0, 0]
        column_weights = F.interpolate(identity, (columns, side), mode="bicubic")[0, 0]
        with torch.autocast(self.device.type, enabled=False):
            embeddings = row_weights @ self.positions[0, 1:].reshape(side, -1)
            embeddings = column_weights @ embeddings.reshape(rows, side, -1)
        return embeddings.reshape(1, rows * columns, -1)
