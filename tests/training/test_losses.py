"""Tests of the segmentation and depth losses, against hand calculations and independent references."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from depthfuse.structures import IGNORE_INDEX
from depthfuse.training.losses import (
    compute_class_weights,
    compute_cross_entropy,
    compute_depth_loss,
    compute_segmentation_loss,
    compute_squared_log_error,
)


def compute_reference_dice_loss(logits, mask):
    """Return the mean of 1 - 2 |P T| / (|P| + |T|) over the classes in `mask`, on its labeled pixels."""
    is_labeled = mask != IGNORE_INDEX
    probabilities = logits.softmax(1).movedim(1, -1)[is_labeled].numpy()
    targets = mask[is_labeled].numpy()
    losses = []
    for class_index in np.unique(targets):
        predicted = probabilities[:, class_index]
        is_target = targets == class_index
        losses.append(1 - 2 * predicted[is_target].sum() / (predicted.sum() + is_target.sum()))
    return np.mean(losses)


def compute_reference_depth_loss(log_depth_m, target_m):
    """Return the depth loss of (B, H, W) arrays, from lists of valid pixels and of valid pixel pairs."""
    errors = {index: log_depth_m[index] - math.log(value) for index, value in np.ndenumerate(target_m) if value > 0}
    image_losses = []
    for image in {index[0] for index in errors}:
        values = np.array([error for index, error in errors.items() if index[0] == image])
        # Equation 4 of Eigen, Puhrsch and Fergus (2014), with lambda = 0.5.
        image_losses.append(math.sqrt((values**2).sum() / len(values) - 0.5 * values.sum() ** 2 / len(values) ** 2))
    loss = np.mean(image_losses) + 0.5 * np.mean(np.abs(list(errors.values())))
    for offset_y, offset_x in [(1, 0), (3, 0), (7, 0), (0, 1), (0, 3), (0, 7)]:
        differences = []
        for (image, y, x), error in errors.items():
            neighbor = (image, y + offset_y, x + offset_x)
            if neighbor in errors:
                differences.append(abs(errors[neighbor] - error))
        loss += np.mean(differences) / 8
    return loss


def test_class_weights_equal_a_hand_calculation():
    weights = compute_class_weights(torch.tensor([1023.0, 0.0], dtype=torch.float64))
    # With 1 added, the counts have the ratio 1024, and 1024 ** 0.3 = 8. The mean over 1025 pixels is 1.
    assert weights.tolist() == pytest.approx([1025 / 1032, 8 * 1025 / 1032])


def test_cross_entropy_is_the_mean_over_labeled_pixels():
    logits = torch.tensor([[0.8, 0.4, 0.5], [0.2, 0.6, 0.5]]).log().view(1, 2, 1, 3)
    mask = torch.tensor([[[0, 1, IGNORE_INDEX]]])
    assert compute_cross_entropy(logits, mask).item() == pytest.approx(-(math.log(0.8) + math.log(0.6)) / 2)


def test_segmentation_loss_equals_a_hand_calculation():
    logits = torch.tensor([[0.8, 0.4, 0.5], [0.2, 0.6, 0.5]]).log().view(1, 2, 1, 3)
    mask = torch.tensor([[[0, 1, IGNORE_INDEX]]])
    cross_entropy = -(math.log(0.8) + 3 * math.log(0.6)) / 4
    mean_dice = (2 * 0.8 / (1.2 + 1) + 2 * 0.6 / (0.8 + 1)) / 2
    loss = compute_segmentation_loss(logits, mask, class_weights=torch.tensor([1.0, 3.0]))
    assert loss.item() == pytest.approx(cross_entropy + 2 * (1 - mean_dice))


def test_segmentation_loss_equals_pytorch_cross_entropy_plus_dice():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 5, 6, 7, generator=generator)
    mask = torch.randint(IGNORE_INDEX, 4, (2, 6, 7), generator=generator)  # class 4 is absent
    class_weights = torch.tensor([0.5, 1.0, 2.0, 3.0, 4.0])
    cross_entropy = F.cross_entropy(logits, mask, class_weights, ignore_index=IGNORE_INDEX).item()
    expected = cross_entropy + 2 * compute_reference_dice_loss(logits, mask)
    assert compute_segmentation_loss(logits, mask, class_weights).item() == pytest.approx(expected, rel=1e-5)


def test_depth_loss_of_a_scale_error_equals_a_hand_calculation():
    target_m = 1 + torch.rand(1, 1, 8, 8)
    # With a constant log error of 0.2, all finite differences are 0.
    expected = math.sqrt(0.2**2 - 0.5 * 0.2**2) + 0.5 * 0.2
    assert compute_depth_loss(target_m.log() + 0.2, target_m).item() == pytest.approx(expected, rel=1e-4)


def test_depth_loss_equals_the_reference_loop():
    rng = np.random.default_rng(0)
    log_depth_m = rng.normal(size=(3, 9, 11))
    target_m = rng.uniform(0.5, 5, (3, 9, 11)) * (rng.random((3, 9, 11)) > 0.3)
    target_m[1] = 0
    loss = compute_depth_loss(torch.tensor(log_depth_m[:, None]), torch.tensor(target_m[:, None]))
    assert loss.item() == pytest.approx(compute_reference_depth_loss(log_depth_m, target_m), rel=1e-5)


def test_squared_log_error_is_the_mean_over_valid_pixels():
    target_m = torch.tensor([1.0, math.e, 0.0])
    assert compute_squared_log_error(torch.tensor([1.0, 4.0, 9.0]), target_m).item() == pytest.approx((1 + 9) / 2)


def test_unlabeled_frame_gets_no_segmentation_gradient():
    logits = torch.randn(2, 3, 8, 8, requires_grad=True)
    mask = torch.randint(3, (2, 8, 8))
    mask[1] = IGNORE_INDEX
    compute_segmentation_loss(logits, mask, torch.ones(3)).backward()
    assert logits.grad.flatten(1).any(1).tolist() == [True, False]


def test_frame_without_depth_gets_no_depth_gradient():
    log_depth_m = torch.randn(2, 1, 8, 8, requires_grad=True)
    target_m = torch.full((2, 1, 8, 8), 2.0)
    target_m[1] = 0
    compute_depth_loss(log_depth_m, target_m).backward()
    assert log_depth_m.grad.flatten(1).any(1).tolist() == [True, False]


def test_unlabeled_batch_has_zero_segmentation_loss():
    mask = torch.full((1, 8, 8), IGNORE_INDEX)
    assert compute_segmentation_loss(torch.randn(1, 4, 8, 8), mask, torch.ones(4)) == 0


def test_batch_without_depth_has_zero_depth_loss():
    assert compute_depth_loss(torch.randn(1, 1, 8, 8), torch.zeros(1, 1, 8, 8)) == 0
