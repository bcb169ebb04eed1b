"""The encodings of the second stream's input: depth as disparity, and infrared or optical flow."""

import torch
from torch import Tensor

from depthfuse.nn.normalization import Normalize

_INVALID_DISPARITY = -1.0
_MEDIAN_DISPARITY_PX = 32.0
_MAX_DISPARITY_PX = 256.0


class DisparityEncoding(Normalize):
    """Converts (B, 1, H, W) depth in meters to disparity, with -1 for invalid pixels, and normalizes it.

    The disparity is that of a virtual stereo camera for which the median training depth has _MEDIAN_DISPARITY_PX.
    The paper subtracts only the mean. Dividing by the standard deviation merely rescales the first layer's filters.
    """

    focal_baseline: Tensor  # the focal length in pixels times the baseline in meters

    def __init__(self) -> None:
        super().__init__(1)
        self.register_buffer("focal_baseline", torch.ones(1))

    def forward(self, depth_m: Tensor) -> Tensor:
        return super().forward(self._compute_disparity(depth_m))

    def fit_statistics(self, depth_m: Tensor) -> None:
        """Set `focal_baseline` from the median of `depth_m`, and then fit the statistics of its disparity."""
        self.focal_baseline = _MEDIAN_DISPARITY_PX * depth_m[depth_m > 0].median().view(1)
        super().fit_statistics(self._compute_disparity(depth_m))

    def _compute_disparity(self, depth_m: Tensor) -> Tensor:
        """Return the disparity in pixels, up to _MAX_DISPARITY_PX, and _INVALID_DISPARITY where `depth_m` is 0."""
        is_valid = depth_m > 0
        return torch.where(is_valid, (self.focal_baseline / depth_m).clamp(max=_MAX_DISPARITY_PX), _INVALID_DISPARITY)


class AuxiliaryEncoding(Normalize):
    """Normalizes (B, C, H, W) infrared or optical flow, and sets pixels that contain NaN to 0.

    Any number can be a valid value, so it appends a channel that is 1 at invalid pixels.
    """

    def __init__(self, channel_count: int) -> None:
        super().__init__(channel_count)
        self.output_channels = channel_count + 1

    def forward(self, values: Tensor) -> Tensor:
        invalid_mask = values.isnan().float().amax(1, keepdim=True)
        return torch.cat([torch.where(invalid_mask > 0, 0, super().forward(values)), invalid_mask], dim=1)
