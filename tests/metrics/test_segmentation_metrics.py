"""Segmentation metrics, compared with scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, jaccard_score

from depthfuse.metrics.segmentation import ConfusionMatrix
from depthfuse.structures import IGNORE_INDEX

seeds = st.integers(0, 10_000)


def evaluate_random_masks(seed):
    """Return the metrics of three frames, and the target and predicted classes of their labeled pixels.

    The classes a to d are labeled, e is only predicted, and f does not occur.
    """
    rng = np.random.default_rng(seed)
    targets = rng.integers(IGNORE_INDEX, 4, (3, 9, 9))
    predictions = rng.integers(0, 5, (3, 9, 9))
    confusion_matrix = ConfusionMatrix("abcdef")
    for predicted, target in zip(predictions, targets, strict=True):
        confusion_matrix.update(predicted, target)
    is_labeled = targets != IGNORE_INDEX
    return confusion_matrix.compute(), targets[is_labeled], predictions[is_labeled]


@given(seeds)
def test_miou_equals_scikit_learn(seed):
    metrics, target, predicted = evaluate_random_masks(seed)
    assert metrics["miou"] == pytest.approx(jaccard_score(target, predicted, labels=range(4), average="macro"))


@given(seeds)
def test_class_ious_equal_scikit_learn(seed):
    metrics, target, predicted = evaluate_random_masks(seed)
    ious = [metrics["mask_classes"][name]["iou"] for name in "abcd"]
    assert ious == pytest.approx(jaccard_score(target, predicted, labels=range(4), average=None))


@given(seeds)
def test_pixel_accuracy_equals_scikit_learn(seed):
    metrics, target, predicted = evaluate_random_masks(seed)
    assert metrics["pixel_accuracy"] == pytest.approx(accuracy_score(target, predicted))


@given(seeds)
def test_class_without_labeled_pixels_has_no_iou(seed):
    metrics, _, _ = evaluate_random_masks(seed)
    assert metrics["mask_classes"]["e"]["iou"] is None
    assert metrics["mask_classes"]["f"]["iou"] is None


@given(seeds)
def test_predictions_of_an_unlabeled_class_are_counted(seed):
    metrics, _, predicted = evaluate_random_masks(seed)
    assert metrics["mask_classes"]["e"]["predicted_pixels"] == np.count_nonzero(predicted == 4)


@given(seeds)
def test_miou_union_equals_the_default_of_scikit_learn(seed):
    metrics, target, predicted = evaluate_random_masks(seed)
    assert metrics["miou_union"] == pytest.approx(jaccard_score(target, predicted, average="macro"))
