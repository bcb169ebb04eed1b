"""The scores of a trained model, from `evaluate` and from its own predictions."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from scenes import MASK_CLASSES, edit_json, generate_scene, load_image, save_image

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.evaluation.evaluator import Evaluator
from depthfuse.inference.inference_result import InferenceResult
from depthfuse.structures import Frame

VALIDATION_SCENES = [generate_scene(1000 + index) for index in range(12)]


@pytest.fixture(scope="module")
def scores(trained_model_directory, scene_dataset):
    return depthfuse.evaluate(trained_model_directory, scene_dataset)


@pytest.fixture
def dataset_copy(scene_dataset):
    return shutil.copytree(scene_dataset, Path("copy"))


def test_mask_scores_match_numpy_on_the_known_labels(model, scores):
    predicted = np.array([model.predict(scene.rgb, scene.depth_mm).mask for scene in VALIDATION_SCENES])
    target = np.array([scene.mask for scene in VALIDATION_SCENES])
    ious = [
        np.sum((predicted == index) & (target == index)) / np.sum((predicted == index) | (target == index))
        for index in range(len(MASK_CLASSES))
    ]
    assert scores["miou"] == pytest.approx(np.mean(ious))
    assert scores["pixel_accuracy"] == pytest.approx(np.mean(predicted == target))


def test_depth_scores_match_numpy_on_the_known_depth(model, scores):
    estimated_m = np.array([model.predict(scene.rgb).depth for scene in VALIDATION_SCENES])
    target_m = np.array([scene.depth_mm / 1000 for scene in VALIDATION_SCENES])
    ratios = np.maximum(estimated_m / target_m, target_m / estimated_m)
    rmse_per_frame = np.sqrt(np.mean((estimated_m - target_m) ** 2, axis=(1, 2)))
    assert scores["delta1"] == pytest.approx(np.mean(ratios < 1.25), abs=1e-4)
    assert scores["rel"] == pytest.approx(np.mean(np.abs(estimated_m - target_m) / target_m), abs=1e-4)
    assert scores["rmse"] == pytest.approx(np.mean(rmse_per_frame), abs=1e-4)


@pytest.mark.parametrize("key", ["miou", "ap50", "ap", "delta1", "rel", "rmse", "held_out"])
def test_evaluate_is_consistent_with_the_scores_saved_by_train(model, scores, key):
    assert scores[key] == pytest.approx(model.config.scores[key])


def test_suggested_conf_is_consistent_with_evaluate(model, scores):
    assert model.suggested_conf == scores["suggested_conf"]


def test_training_frames_are_not_held_out(trained_model_directory, scene_dataset):
    assert not depthfuse.evaluate(trained_model_directory, scene_dataset, split="train")["held_out"]


def test_classes_are_matched_by_name_and_not_by_id(trained_model_directory, dataset_copy, scores):
    (dataset_copy / "classes.txt").write_text("near thing\nred thing\nwall\n")
    for path in dataset_copy.glob("masks/val/*"):
        save_image(path, 2 - load_image(path))

    def change_category_id(coco):
        coco["categories"][0]["id"] = 500
        for annotation in coco["annotations"]:
            annotation["category_id"] = {3: 500, 90: 90}[annotation["category_id"]]

    edit_json(dataset_copy / "annotations/val.json", change_category_id)
    assert depthfuse.evaluate(trained_model_directory, dataset_copy) == scores


def test_unknown_mask_class_is_rejected(trained_model_directory, dataset_copy):
    (dataset_copy / "classes.txt").write_text("near thing\nzebra\nwall\n")
    with pytest.raises(DepthfuseError, match="zebra"):
        depthfuse.evaluate(trained_model_directory, dataset_copy)


def test_unknown_mask_class_does_not_affect_the_detect_task(trained_model_directory, dataset_copy):
    (dataset_copy / "classes.txt").write_text("near thing\nzebra\nwall\n")
    assert depthfuse.evaluate(trained_model_directory, dataset_copy, task="detect")["miou"] is None


def test_binary_mask_with_255_is_not_treated_as_unlabeled(model, dataset_copy):
    for path in dataset_copy.glob("masks/val/*"):
        save_image(path, np.array((0, 255, 255), np.uint8)[load_image(path)])
    with pytest.raises(DepthfuseError, match="one class and 255"):
        depthfuse.evaluate(model, dataset_copy)


def test_nyu_region_counts_only_the_crop_up_to_10_meters(model):
    target_m, estimated_m = np.full((2, 480, 640), 2, np.float32)
    target_m[100] = 10.5  # excludes one of the crop's 426 rows
    estimated_m[45] = 4  # makes another one wrong
    estimated_m[:45] = estimated_m[471:] = estimated_m[:, :41] = estimated_m[:, 601:] = 9
    evaluator = Evaluator(model, ["depth"], "nyu")
    evaluator.update(model, Frame(np.zeros((480, 640, 3), np.uint8), target_m), InferenceResult({"depth": estimated_m}))
    assert evaluator.compute_metrics()["delta1"] == pytest.approx(424 / 425)
