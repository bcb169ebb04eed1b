"""The DCNF's conditional random field and its superpixels."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from skimage import color, data, graph
from skimage.feature import local_binary_pattern

from depthfuse.models.cao.dcnf.crf import compute_nll, solve_map
from depthfuse.models.cao.dcnf.network import SuperpixelGraph
from depthfuse.models.cao.dcnf.superpixels import compute_log_depth_targets, compute_similarities, compute_superpixels
from depthfuse.models.cao.region_statistics import find_adjacent_regions

NODE_COUNT = 7


def generate_crf(seed):
    """Return a random target, and the unary values, edges and pairwise weights of a random CRF."""
    generator = torch.Generator().manual_seed(seed)
    pairs = torch.combinations(torch.arange(NODE_COUNT))
    edges = pairs[torch.randperm(len(pairs), generator=generator)[: 2 * NODE_COUNT]]
    target, unary = torch.randn(2, NODE_COUNT, generator=generator, dtype=torch.float64)
    pairwise_weights = 3 * torch.rand(len(edges), generator=generator, dtype=torch.float64)
    return target, unary, edges, pairwise_weights


def compute_energy(y, unary, edges, pairwise_weights):
    """Return the energy of equations 4, 5 and 8, in which each pair is counted in both orders."""
    pairwise_energy = sum(
        2 * 0.5 * weight * (y[first] - y[second]) ** 2
        for (first, second), weight in zip(edges.tolist(), pairwise_weights, strict=True)
    )
    return ((y - unary) ** 2).sum() + pairwise_energy


@given(st.integers(0, 1000), st.sets(st.integers(0, NODE_COUNT - 1), max_size=NODE_COUNT - 1))
def test_nll_matches_the_marginal_gaussian_of_the_energy(seed, missing_indices):
    target, *crf = generate_crf(seed)
    origin = torch.zeros_like(target)
    hessian = torch.autograd.functional.hessian(lambda y: compute_energy(y, *crf), origin).numpy()
    gradient = torch.autograd.functional.jacobian(lambda y: compute_energy(y, *crf), origin).numpy()
    mean = np.linalg.solve(hessian, -gradient)
    covariance = np.linalg.inv(hessian)
    observed = [index for index in range(NODE_COUNT) if index not in missing_indices]
    marginal = stats.multivariate_normal(mean[observed], covariance[np.ix_(observed, observed)])
    expected = -marginal.logpdf(target[observed])

    target[list(missing_indices)] = torch.nan
    assert compute_nll(target, *crf).item() == pytest.approx(expected)


@pytest.mark.parametrize("missing_indices", [[], [2], [0, 1, 5], list(range(NODE_COUNT))])
def test_nll_gradients_match_finite_differences(missing_indices):
    target, unary, edges, pairwise_weights = generate_crf(1)
    target[missing_indices] = torch.nan

    def compute_loss(unary, pairwise_weights):
        return 3 * compute_nll(target, unary, edges, pairwise_weights)

    assert torch.autograd.gradcheck(compute_loss, (unary.requires_grad_(), pairwise_weights.requires_grad_()))


def test_map_solution_minimizes_the_energy():
    _, *crf = generate_crf(2)
    minimum = optimize.minimize(lambda y: compute_energy(torch.from_numpy(y), *crf).item(), np.zeros(NODE_COUNT))
    np.testing.assert_allclose(solve_map(*crf), minimum.x, atol=1e-5)


@pytest.fixture(scope="module")
def rgb():
    return np.ascontiguousarray(data.astronaut()[::4, ::4][:96])


@pytest.fixture(scope="module")
def labels(rgb):
    return compute_superpixels(rgb, 40)


def test_adjacency_matches_scikit_image(labels):
    expected = sorted(sorted(pair) for pair in graph.RAG(labels, connectivity=1).edges)
    assert find_adjacent_regions(labels).tolist() == expected


def test_similarities_follow_equation_6(rgb, labels):
    luv = color.rgb2luv(rgb)
    gray = np.rint(rgb @ [0.299, 0.587, 0.114]).astype(np.uint8)
    patterns = local_binary_pattern(gray, 8, 1, "nri_uniform")

    def compute_descriptors(superpixel_index):
        is_inside = labels == superpixel_index
        color_counts = np.concatenate([np.histogram(channel, 11, (0, 256))[0] for channel in rgb[is_inside].T])
        pattern_counts = np.histogram(patterns[is_inside], 59, (0, 59))[0]
        return luv[is_inside].mean(0), color_counts / color_counts.sum(), pattern_counts / is_inside.sum()

    edges = find_adjacent_regions(labels)
    expected = [
        [
            np.exp(-gamma * np.linalg.norm(first - second) / len(first) ** 0.5)
            for gamma, first, second in zip((0.1, 25, 50), *map(compute_descriptors, edge), strict=True)
        ]
        for edge in edges
    ]
    np.testing.assert_allclose(compute_similarities(rgb, labels, edges), expected, atol=0.01)


def test_pooling_averages_each_pixels_nearest_cell(rgb, labels):
    features = torch.randn(5, 6, 8, generator=torch.Generator().manual_seed(0))
    upsampled = torch.nn.functional.interpolate(features[None], labels.shape, mode="nearest-exact")[0]
    expected = torch.stack([upsampled[:, labels == index].mean(1) for index in range(labels.max() + 1)])
    torch.testing.assert_close(SuperpixelGraph.from_labels(rgb, labels, features).pool_features(features), expected)


def test_depth_target_is_the_centroid_else_the_valid_mean_else_nan():
    labels = np.repeat([[0, 0, 0, 1, 1, 1, 2, 2, 2]], 3, axis=0)
    depth_m = np.array(
        [
            [9, 9, 9, 1, 0, 0, 0, 0, 0],
            [9, 2, 9, 0, 0, 0, 0, 0, 0],
            [9, 9, 9, 0, 0, 16, 0, 0, 0],
        ],
        np.float32,
    )
    np.testing.assert_allclose(np.exp(compute_log_depth_targets(labels, depth_m)), [2, 4, np.nan], rtol=1e-6)
