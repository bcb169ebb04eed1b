"""The decoder of Long et al.'s FCN-8s, as Schneider et al. use it: learned upsampling with two skip connections."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from depthfuse.nn.initialization import init_normal

_STRIDES = (32, 16, 8)


class BilinearConvTranspose(nn.ConvTranspose2d):
    """A transposed convolution that doubles the resolution. It is initialized as bilinear interpolation."""

    def __init__(self, channel_count: int) -> None:
        super().__init__(channel_count, channel_count, kernel_size=4, stride=2, padding=3, bias=False)
        linear_kernel = torch.tensor([0.25, 0.75, 0.75, 0.25])
        self.weight.data = torch.eye(channel_count)[..., None, None] * linear_kernel[:, None] * linear_kernel

    def forward(self, logits: Tensor) -> Tensor:  # type: ignore[override]
        # Zero padding would attenuate the logits at the border.
        return super().forward(F.pad(logits, (1, 1, 1, 1), mode="replicate"))


class FcnDecoder(nn.Module):
    """Classifies the feature maps of strides 32, 16 and 8, and sums the logits while upsampling them."""

    def __init__(self, channels: Mapping[int, int], class_count: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout2d(dropout)
        self.classes = nn.ModuleList(nn.Conv2d(channels[stride], class_count, 1) for stride in _STRIDES)
        # The 2x upsampling of the logits that follows each classifier.
        self.doubled_classes = nn.ModuleList(BilinearConvTranspose(class_count) for _ in _STRIDES)
        for classifier in self.classes:
            init_normal(cast(nn.Conv2d, classifier), std=1e-3)

    def forward(self, features: Mapping[int, Tensor]) -> Tensor:
        """Return (B, classes, H / 4, W / 4) logits. As in FCN, the remaining upsampling is bilinear and not learned."""
        logits: Tensor | float = 0.0
        for stride, classify, upsample in zip(_STRIDES, self.classes, self.doubled_classes, strict=True):
            logits = upsample(logits + classify(self.dropout(features[stride])))
        return cast(Tensor, logits)
