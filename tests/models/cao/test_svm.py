"""Hard negative mining for R-CNN's SVMs."""

import numpy as np
from sklearn.svm import LinearSVC

from depthfuse.config.recipe_loader import load_recipe
from depthfuse.models.cao.rcnn.svm import HardNegativeMiner


def test_one_mining_pass_approximates_the_svm_on_all_negatives():
    rng = np.random.default_rng(0)
    positives = rng.normal(1, 1, (200, 16)).astype(np.float16)
    negatives = rng.normal(0, 1, (20_000, 16)).astype(np.float16)
    feature_scale = 5.0
    miner = HardNegativeMiner(positives, feature_scale, load_recipe("cao-rcnn"))
    for frame_negatives in np.split(negatives, 100):
        frame_features = np.concatenate([frame_negatives, positives]).astype(np.float32)
        miner.add_negatives(frame_features, np.arange(len(frame_features)) < len(frame_negatives))
    miner.fit()

    features = np.concatenate([positives, negatives]).astype(float)
    reference = LinearSVC(C=0.001, loss="hinge", intercept_scaling=10, class_weight={1: 2}, max_iter=10_000)
    reference.fit(feature_scale * features, np.arange(len(features)) < len(positives))
    expected_margins = reference.decision_function(feature_scale * features)
    assert np.abs(miner.compute_margins(features) - expected_margins).mean() < 0.1
