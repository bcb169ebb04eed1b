"""The normalization of a CNN's input."""

import torch
from torch import Tensor, nn

RgbTriple = tuple[float, float, float]


class Normalize(nn.Module):
    """Subtracts a mean from each channel of a (B, C, H, W) input, and divides by a standard deviation.

    The statistics are buffers, so that they are saved and copied with the weights that were trained with them.
    """

    mean: Tensor
    spread: Tensor  # the standard deviation; the name is a key of saved weights

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.output_channels = channel_count
        self.register_buffer("mean", torch.zeros(channel_count))
        self.register_buffer("spread", torch.ones(channel_count))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean.view(-1, 1, 1)) / self.spread.view(-1, 1, 1)

    def set_rgb_statistics(self, mean: RgbTriple, std: RgbTriple) -> None:
        """Set the statistics for inputs in 0..255 from the `mean` and `std` of values in 0..1."""
        self.mean = 255 * torch.tensor(mean)
        self.spread = 255 * torch.tensor(std)

    def fit_statistics(self, values: Tensor) -> None:
        """Set the statistics to those of (B, C, H, W) `values`, ignoring NaN. A constant channel is not scaled."""
        self.mean = values.nanmean((0, 2, 3))
        std = (values - self.mean.view(-1, 1, 1)).square().nanmean((0, 2, 3)).sqrt()
        self.spread = torch.where(std > 0, std, 1)
