"""Tests of the Muon optimizer against an SVD and PyTorch's optimizers."""

from functools import partial

import pytest
import torch

from depthfuse.training.muon import Muon, orthogonalize_matrices


def test_orthogonalization_keeps_singular_vectors_with_values_near_1():
    matrix = torch.randn(40, 16, generator=torch.Generator().manual_seed(0))
    left_vectors, _, right_vectors = torch.linalg.svd(matrix, full_matrices=False)
    singular_values = left_vectors.T @ orthogonalize_matrices(matrix[None])[0] @ right_vectors.T
    torch.testing.assert_close(singular_values, torch.eye(16), atol=0.35, rtol=0)


@pytest.mark.parametrize(
    ("shape", "create_reference"),
    [
        ((24, 16), partial(torch.optim.Muon, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")),
        ((16,), partial(torch.optim.AdamW, betas=(0.9, 0.99), weight_decay=0)),
    ],
    ids=["matrix with Muon", "vector with AdamW"],
)
def test_updates_match_the_pytorch_optimizer(shape, create_reference):
    torch.manual_seed(0)
    # `other_parameter` is updated in the same batch, and must have no influence.
    parameter, reference_parameter, other_parameter = (torch.ones(shape, requires_grad=True) for _ in range(3))
    optimizer = Muon([other_parameter, parameter], lr=0.01, weight_decay=0.1, dtype=torch.float32)
    reference_optimizer = create_reference([reference_parameter], lr=0.01)
    for _ in range(5):
        parameter.grad = reference_parameter.grad = torch.randn(shape)
        other_parameter.grad = 1000 * torch.randn(shape)
        optimizer.step()
        reference_optimizer.step()
    assert (parameter - reference_parameter).norm() < 0.03 * (reference_parameter - 1).norm()
