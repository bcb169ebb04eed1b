"""The continuous conditional random field (CRF) over superpixels (section III-A), which is a multivariate Gaussian.

`unary` is the paper's z: (N,) log depths. `edges` (E, 2) lists each pair of neighbors once, and `pairwise_weights`
(E,) are their non-negative entries in the paper's R.
"""

import math

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx


def build_precision_matrix(node_count: int, edges: Tensor, pairwise_weights: Tensor) -> Tensor:
    """Return the (N, N) matrix A = I + D - R, where D is the diagonal matrix of the row sums of R."""
    first, second = edges.T
    rows = torch.cat([first, second, first, second])
    columns = torch.cat([first, second, second, first])
    values = torch.cat([pairwise_weights, pairwise_weights, -pairwise_weights, -pairwise_weights])
    identity = torch.eye(node_count, dtype=pairwise_weights.dtype, device=pairwise_weights.device)
    return identity.flatten().index_add(0, rows * node_count + columns, values).view_as(identity)


def solve_map(unary: Tensor, edges: Tensor, pairwise_weights: Tensor) -> Tensor:
    """Return the (N,) maximum a posteriori log depths y, which solve A y = z."""
    cholesky_factor = torch.linalg.cholesky(build_precision_matrix(len(unary), edges, pairwise_weights))
    return torch.cholesky_solve(unary[:, None], cholesky_factor)[:, 0]


def compute_nll(target: Tensor, unary: Tensor, edges: Tensor, pairwise_weights: Tensor) -> Tensor:
    """Return the negative log-likelihood of `target` under the Gaussian with mean A^-1 z and covariance (2 A)^-1.

    Entries of the (N,) `target` that are NaN are marginalized out.
    """
    return _NegativeLogLikelihood.apply(target, unary, edges, pairwise_weights)


class _NegativeLogLikelihood(torch.autograd.Function):
    """`compute_nll` with analytic gradients. Differentiating through the factorization is several times slower."""

    @staticmethod
    def forward(ctx: FunctionCtx, target: Tensor, unary: Tensor, edges: Tensor, pairwise_weights: Tensor) -> Tensor:
        precision = build_precision_matrix(len(unary), edges, pairwise_weights)
        missing = target.isnan().nonzero()[:, 0]
        factor = torch.linalg.cholesky(precision)
        missing_factor = torch.linalg.cholesky(precision[missing][:, missing])
        inverse = torch.cholesky_inverse(factor)
        mean = inverse @ unary
        residual = (target - mean).nan_to_num()
        # Missing targets take their conditional mean, and their conditional covariance is subtracted from `inverse`.
        residual[missing] = -torch.cholesky_solve((precision[missing] @ residual)[:, None], missing_factor)[:, 0]
        inverse[missing[:, None], missing] -= torch.cholesky_inverse(missing_factor)

        first, second = edges.T
        imputed_target = mean + residual
        target_differences = imputed_target[first] - imputed_target[second]
        mean_differences = mean[first] - mean[second]
        difference_variances = inverse[first, first] + inverse[second, second] - 2 * inverse[first, second]
        pairwise_gradient = target_differences.square() - mean_differences.square() - difference_variances / 2
        unary_gradient = -2 * residual
        ctx.save_for_backward(unary_gradient, pairwise_gradient)

        half_log_determinant = factor.diagonal().log().sum() - missing_factor.diagonal().log().sum()
        observed_count = len(target) - len(missing)
        return residual @ precision @ residual - half_log_determinant + observed_count / 2 * math.log(math.pi)

    @staticmethod
    def backward(ctx: FunctionCtx, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        unary_gradient, pairwise_gradient = ctx.saved_tensors  # type: ignore[attr-defined]
        (loss_gradient,) = output_gradients
        return None, loss_gradient * unary_gradient, None, loss_gradient * pairwise_gradient
