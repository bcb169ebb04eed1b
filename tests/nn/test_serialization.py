"""Tests of loading a saved model's network."""

import torch

from depthfuse.config.model_store import find_model
from depthfuse.nn.serialization import load_network


def test_loading_a_network_does_not_advance_the_random_generator(trained_model_directory):
    expected_state = torch.get_rng_state()
    load_network(find_model(trained_model_directory))
    assert torch.equal(torch.get_rng_state(), expected_state)
