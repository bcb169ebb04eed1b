"""The instance head: a pixel belongs to a detection if both describe the same object.

Each pixel has a descriptor: the box of its object, its log depth, and a learned embedding. A detection's mask logit
is the pixel's foreground logit, minus a function of the distance between that descriptor and the detection's own.
Boxes and depth separate touching objects from the first training step on, so few annotated frames suffice.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from depthfuse.models.vit.box_decoding import decode_cell_boxes
from depthfuse.models.vit.depth_encoder import DepthFeatures
from depthfuse.models.vit.layers import InvertedResidual, build_conv_bn_relu, upsample_bilinear
from depthfuse.nn.layers import compute_coordinates, concat_features, pixel_shuffle
from depthfuse.nn.network import InstanceOutputs

BOX_CHANNELS = slice(0, 4)  # of a descriptor: normalized xyxy. Log depth and the embedding follow.

_EMBEDDING_CHANNELS = 8
_MIN_BOX_SIDE = 0.01  # normalized
_FOREGROUND_GAIN = 4  # so that the logits reach a confident range within a short schedule
_DISTANCE_GAIN = 4
# The initial scales of the differences in: a box's sides, log depth, the embedding, and the position outside the box.
_INITIAL_SCALES = (4.0, 1.0, 0.5, 10.0)


class InstanceHead(nn.Module):
    """Predicts foreground logits and descriptors at 4 times the token grid, from the detection head's features."""

    def __init__(self, in_channels: int, edge_channels: int, hidden_channels: int, drop_path_rate: float) -> None:
        super().__init__()
        out_channels = 1 + 4 + _EMBEDDING_CHANNELS  # the foreground, the box and the embedding
        self.body = InvertedResidual(in_channels, 7, drop_path_rate)
        self.coarse = nn.Conv2d(in_channels, out_channels, 1)
        self.detail = nn.Conv2d(in_channels, 4 * hidden_channels, 1)  # a sub-pixel convolution
        fine_output = nn.Conv2d(hidden_channels, out_channels, 3, padding=1, bias=False)
        nn.init.zeros_(fine_output.weight)
        self.fine = nn.Sequential(build_conv_bn_relu(hidden_channels + edge_channels, hidden_channels, 3), fine_output)
        self.log_scales = nn.Parameter(torch.tensor(_INITIAL_SCALES).log())

    def forward(self, features: Tensor, depth_features: DepthFeatures) -> InstanceOutputs:
        features = self.body(features)
        detail = concat_features(pixel_shuffle(self.detail(features), 2), depth_features.edges)
        values = (upsample_bilinear(self.coarse(features)) + self.fine(detail)).float()
        foreground_logits, box_regression, embeddings = values.split([1, 4, _EMBEDDING_CHANNELS], dim=1)
        boxes_xyxy = decode_cell_boxes(box_regression + math.log(2)).mT.reshape(box_regression.shape)
        log_depth = depth_features.log_depth
        if log_depth is None:
            log_depth = torch.zeros_like(foreground_logits)
        descriptors = torch.cat([boxes_xyxy, log_depth.float(), embeddings], dim=1)
        return InstanceOutputs(_FOREGROUND_GAIN * foreground_logits, descriptors)

    def compute_mask_logits(self, outputs: InstanceOutputs, boxes_xyxy: Tensor, cell_indices: Tensor) -> Tensor:
        """Return the (N, h, w) mask logits of N detections in one frame.

        Args:
            outputs: That frame's part of the result of `forward`, without the batch axis.
            boxes_xyxy: (N, 4) normalized.
            cell_indices: (N,) the row-major indices of the detection head's cells that predict the boxes.
        """
        descriptors = outputs.descriptors
        _, rows, columns = descriptors.shape
        cell_descriptors = F.avg_pool2d(descriptors[None, BOX_CHANNELS.stop :], 2)[0].flatten(1).T[cell_indices]
        queries = torch.cat([boxes_xyxy, cell_descriptors], dim=1)  # (N, channels)

        # Differences are relative to the box. One in log depth that equals its angular size is as deep as it is wide.
        box_scale, depth_scale, embedding_scale, outside_scale = self.log_scales.exp().unbind()
        sides = (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]).clamp(min=_MIN_BOX_SIDE)
        scales = [
            box_scale / sides.repeat(1, 2),
            depth_scale / sides.mean(1, keepdim=True),
            embedding_scale * torch.ones_like(cell_descriptors[:, 1:]),
        ]
        distances = _compute_squared_distances(queries, descriptors.flatten(1), torch.cat(scales, dim=1).square())
        distances = distances.unflatten(1, (rows, columns))
        for axis, coordinates in enumerate(compute_coordinates(descriptors[None])):
            positions = (coordinates[0] + 1) / 2
            start, stop, side = (
                values[:, None, None] for values in (boxes_xyxy[:, axis], boxes_xyxy[:, axis + 2], sides[:, axis])
            )
            overshoot = torch.maximum(start - positions, positions - stop).relu()
            distances = distances + (outside_scale * overshoot / side).square()
        return outputs.foreground_logits - _DISTANCE_GAIN * (1 + distances.relu()).log()


def _compute_squared_distances(queries: Tensor, descriptors: Tensor, weights: Tensor) -> Tensor:
    """Return the (N, pixels) weighted sums of squared differences, as one matrix product.

    `queries` and `weights` are (N, channels), and `descriptors` is (channels, pixels).
    """
    weighted_queries = weights * queries
    offsets = (weighted_queries * queries).sum(1, keepdim=True)
    coefficients = torch.cat([weights, -2 * weighted_queries], dim=1)
    return torch.addmm(offsets, coefficients, torch.cat([descriptors.square(), descriptors]))
