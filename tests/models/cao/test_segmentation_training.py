"""Training the segmenters: feature concatenation and multi-task training."""

import numpy as np
import pytest
from scenes import generate_scene, load_image, write_dataset
from torchvision.models import AlexNet_Weights

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.config.depth_input import NoDepth
from depthfuse.config.model_store import find_model

ALEXNET_SETTINGS = {"backbone": "alexnet", "streams": "colour", "layer": "pool5"}


@pytest.fixture(scope="module")
def concat_report(train, scene_dataset):
    return train(scene_dataset, "concat", 120)


def test_concat_segments_an_object_that_only_depth_shows(concat_report):
    assert concat_report["scores"]["mask_classes"]["near thing"]["iou"] > 0.6


def test_concat_exports_with_a_depth_input(concat_report):
    assert depthfuse.export(concat_report["model"])["inputs"] == ["colour", "depth_m"]


def test_sgd_with_the_step_schedule_reduces_the_loss(train, scene_dataset):
    overrides = {"optimiser": "sgd", "schedule": "drops", "learning_rate": 0.03, "backbone_learning_rate": 0.03}
    report = train(scene_dataset, "concat", 80, overrides, validate=False)
    assert report["training"]["loss"] < 0.4  # predicting the class frequencies gives 0.8


@pytest.fixture(scope="module")
def train_multitask(train, small_dataset):
    """Return a function that trains cao-multitask with a given `depth_weight`, and returns the model's directory."""

    def train_with_weight(depth_weight):
        return train(small_dataset, "multitask", 4, {"depth_weight": depth_weight}, validate=False)["model"]

    return train_with_weight


@pytest.fixture(scope="module")
def multitask_model(train_multitask):
    return train_multitask(depth_weight=1)


def test_depth_loss_changes_the_shared_backbone(train_multitask, multitask_model, read_state, find_changed_keys):
    baseline_state = read_state(train_multitask(depth_weight=0), "colour.")
    repeated_state = read_state(train_multitask(depth_weight=0), "colour.")
    assert find_changed_keys(baseline_state, repeated_state) == []  # so any difference is caused by the loss
    assert find_changed_keys(baseline_state, read_state(multitask_model, "colour."))


def test_multitask_predicts_only_a_mask_and_takes_no_depth(multitask_model):
    prediction = depthfuse.load(multitask_model).predict(generate_scene(0).rgb)
    assert prediction.mask.shape == (84, 112)
    assert prediction.depth is None


def test_depth_pretrained_false_starts_the_depth_stream_at_random(train, small_dataset):
    report = train(small_dataset, "concat", overrides={"depth_pretrained": False}, validate=False)
    assert report["training"]["started_from"] == {"colour": "imagenet", "depth": "random"}


def test_two_color_streams_take_no_depth(train, small_dataset, read_state):
    model_directory = train(small_dataset, "concat", overrides={"streams": "two-colour"}, validate=False)["model"]
    assert read_state(model_directory, "depth.")
    assert find_model(model_directory).config.architecture.depth_input == NoDepth()


def test_streams_depth_omits_the_color_stream(train, small_dataset, read_state):
    report = train(small_dataset, "concat", overrides={"streams": "depth"}, validate=False)
    assert list(read_state(report["model"], "colour.")) == []


def test_depth_source_none_omits_the_depth_stream(train, small_dataset, read_state):
    report = train(small_dataset, "concat", depth_source="none", validate=False)
    assert list(read_state(report["model"], "depth.")) == []


@pytest.mark.usefixtures("pytorch_backend")
def test_class_subset_is_scored_on_its_own_pixels(train, tmp_path):
    data = write_dataset(tmp_path / "data", train_count=6, val_count=3)
    report = train(data, "concat", overrides={"classes": "wall, near thing"}, depth_source="none")
    pixel_counts = np.bincount(np.concatenate([load_image(path).ravel() for path in data.glob("masks/val/*")]))
    class_scores = depthfuse.evaluate(report["model"], data, depth_unit="mm")["mask_classes"]
    scored_counts = {name: scores["pixels"] for name, scores in class_scores.items()}
    assert scored_counts == {"wall": pixel_counts[0], "near thing": pixel_counts[2]}


@pytest.fixture(scope="module")
def pool5_alexnet_model(train, small_dataset):
    """Return the directory of a segmenter whose AlexNet stream ends at pool5."""
    return train(small_dataset, "concat", 1, {**ALEXNET_SETTINGS, "pretrained": False}, validate=False)["model"]


def test_init_with_a_complete_stream_needs_no_imagenet_weights(train, small_dataset, pool5_alexnet_model, monkeypatch):
    monkeypatch.setattr(AlexNet_Weights, "get_state_dict", None)
    report = train(small_dataset, "concat", 1, ALEXNET_SETTINGS, init=pool5_alexnet_model, validate=False)
    assert report["training"]["started_from"] == {"colour": "init"}


def test_init_without_fc6_needs_imagenet_weights(train, small_dataset, pool5_alexnet_model, monkeypatch):
    monkeypatch.setattr(AlexNet_Weights, "get_state_dict", None)
    with pytest.raises(DepthfuseError, match="AlexNet's ImageNet weights"):
        train(small_dataset, "concat", 1, {**ALEXNET_SETTINGS, "layer": "fc6"}, init=pool5_alexnet_model)
