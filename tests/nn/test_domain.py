"""The description of a network's training images, and the distance from it."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from depthfuse.nn.domain import EMBEDDING_COUNT, DomainDistance, DomainRecorder


def generate_features(count, seed):
    return 1 + torch.randn(count, 16, generator=torch.Generator().manual_seed(seed))


def record_features(*batches):
    recorder = DomainRecorder(16)
    for batch in batches:
        recorder(batch)
    return recorder.eval()


def test_recorder_keeps_the_latest_images():
    latest = generate_features(EMBEDDING_COUNT, seed=1)
    recorder = record_features(generate_features(8, seed=0), latest)
    assert cdist(recorder.embeddings, latest, "cosine").diagonal() == pytest.approx(0, abs=1e-6)


def test_recorder_stores_nothing_in_eval_mode():
    recorder = record_features()
    recorder(generate_features(8, seed=0))
    assert not recorder.embeddings.any()


@pytest.mark.parametrize("training_count", [41, 255])
def test_distance_matches_scipy(training_count):
    training = generate_features(training_count, seed=0)
    queries = generate_features(5, seed=1)
    recorder = record_features(training)
    neighbor_distances = np.sort(cdist(queries, training, "cosine"))[:, :3].mean(axis=1)
    expected = neighbor_distances / (0.95 * np.median(cdist(training, training, "cosine")))
    np.testing.assert_allclose(DomainDistance(recorder.embeddings)(recorder(queries)), expected, rtol=1e-4)


@pytest.mark.parametrize(("noise", "expected"), [(0.1, True), (3, False)])
def test_domain_of_one_image_contains_only_similar_images(noise, expected):
    training = generate_features(1, seed=0)
    recorder = record_features(training)
    query = recorder(training + noise * (generate_features(1, seed=1) - 1))
    assert bool(DomainDistance(recorder.embeddings)(query) <= 1) == expected
