"""The segmentation and depth losses that the model families share. Unlabeled and invalid pixels contribute nothing."""

from torch import Tensor
from torch.nn import functional as F

from depthfuse.structures import IGNORE_INDEX

_DICE_WEIGHT = 2.0
_GRADIENT_OFFSETS = (1, 3, 7)  # the pixel distances at which the depth loss compares finite differences


def compute_class_weights(pixel_counts: Tensor) -> Tensor:
    """Return (classes,) weights proportional to frequency ** -0.3, scaled so that their mean over pixels is 1.

    Rare classes get larger weights, because mIoU counts all classes equally.
    """
    frequencies = (pixel_counts + 1) / (pixel_counts + 1).sum()
    weights = frequencies.clamp(min=1e-4) ** -0.3
    return (weights / (weights * frequencies).sum()).float()


def compute_cross_entropy(logits: Tensor, mask: Tensor) -> Tensor:
    """Return the mean cross-entropy of (B, classes, H, W) logits and a (B, H, W) mask, or 0 if no pixel is labeled."""
    total = F.cross_entropy(logits.float(), mask.long(), ignore_index=IGNORE_INDEX, reduction="sum")
    return total / (mask != IGNORE_INDEX).sum().clamp(min=1)


def compute_segmentation_loss(logits: Tensor, mask: Tensor, class_weights: Tensor) -> Tensor:
    """Return the class-weighted cross-entropy plus a soft Dice loss, averaged over the classes that occur in `mask`.

    `logits` is (B, classes, H, W), and `mask` is (B, H, W) class indices.
    """
    class_count = logits.shape[1]
    is_labeled = (mask != IGNORE_INDEX).flatten().float()
    targets = mask.flatten().clamp(min=0).long()
    log_probabilities = logits.permute(0, 2, 3, 1).reshape(-1, class_count).float().log_softmax(1)
    target_log_probabilities = log_probabilities.gather(1, targets[:, None])[:, 0]

    pixel_weights = class_weights[targets] * is_labeled
    cross_entropy = -(pixel_weights * target_log_probabilities).sum() / pixel_weights.sum().clamp(min=1e-6)

    zeros = log_probabilities.new_zeros(class_count)
    target_areas = zeros.index_add(0, targets, is_labeled)
    intersections = zeros.index_add(0, targets, target_log_probabilities.exp() * is_labeled)
    predicted_areas = is_labeled @ log_probabilities.exp()
    dice = 2 * intersections / (predicted_areas + target_areas).clamp(min=1)
    is_present = target_areas > 0
    return cross_entropy + _DICE_WEIGHT * ((1 - dice) * is_present).sum() / is_present.sum().clamp(min=1)


def compute_depth_loss(log_depth_m: Tensor, target_m: Tensor) -> Tensor:
    """Return a loss on the error of (B, 1, H, W) log depth. `target_m` is in meters, and 0 where invalid.

    It is the sum of the square root of Eigen et al.'s scale-invariant loss with lambda = 0.5 for each image, an L1
    loss, and an L1 loss on the error's horizontal and vertical finite differences.
    """
    is_valid = (target_m > 0).float()
    error = (log_depth_m - target_m.clamp(min=1e-6).log()) * is_valid
    squared_error = error.square()
    valid_counts = is_valid.sum((1, 2, 3))
    mean_error = error.sum((1, 2, 3)) / valid_counts.clamp(min=1)
    mean_squared_error = squared_error.sum((1, 2, 3)) / valid_counts.clamp(min=1)
    scale_invariant_error = (mean_squared_error - 0.5 * mean_error.square() + 1e-6).sqrt()
    loss = _compute_masked_mean(scale_invariant_error, valid_counts > 0)
    loss = loss + 0.5 * _compute_masked_mean(error.abs(), is_valid)
    for offset in _GRADIENT_OFFSETS:
        for axis in (2, 3):
            length = error.shape[axis] - offset
            difference = error.narrow(axis, offset, length) - error.narrow(axis, 0, length)
            is_pair_valid = is_valid.narrow(axis, offset, length) * is_valid.narrow(axis, 0, length)
            loss = loss + 0.125 * _compute_masked_mean(difference.abs(), is_pair_valid)
    return loss


def compute_squared_log_error(log_depth_m: Tensor, target_m: Tensor) -> Tensor:
    """Return the mean squared error of log depth over the pixels at which `target_m` is above 0."""
    error = log_depth_m - target_m.clamp(min=1e-6).log()
    return _compute_masked_mean(error.square(), (target_m > 0).float())


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where `mask` is 1, or 0 if it is 0 everywhere."""
    return (values * mask).sum() / mask.sum().clamp(min=1)
