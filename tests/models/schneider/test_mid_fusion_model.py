"""A mid-level fusion model with a tiny backbone: its stages, scores and predictions, and `--init` from it."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as reference_evaluation
from run_support import read_config
from safetensors.torch import load_file
from scenes import generate_scene, load_image, save_image, write_cityscapes, write_dataset

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.reports.precision_recall_plot import plot_precision_recall

# With these settings, a run saves its initial weights.
FROZEN_SETTINGS = {"steps": 1, "learning_rate": 1e-12, "backbone_learning_rate": 1e-12}


def read_weights(model_directory, prefix=""):
    """Return the saved tensors whose keys start with `prefix`, except BatchNorm's running statistics."""
    batch_norm_buffers = ("running_mean", "running_var", "num_batches_tracked")
    state = load_file(Path(model_directory, "model.safetensors"))
    weights = {key: state[key] for key in state if key.startswith(prefix) and not key.endswith(batch_norm_buffers)}
    assert weights
    return weights


def assert_copied(weights, source_weights):
    torch.testing.assert_close(weights, {key: source_weights[key] for key in weights}, atol=1e-6, rtol=0)


@pytest.fixture(scope="module")
def cityscapes(tmp_path_factory):
    split_sizes = (("train", 24), ("val", 4), ("test", 2), ("train_extra", 9))
    return write_cityscapes(tmp_path_factory.mktemp("cityscapes"), split_sizes)


@pytest.fixture(scope="module")
def training_result(tmp_path_factory, train_schneider, cityscapes, two_stream_settings):
    """Return the result of training for masks and boxes, after both pretraining stages."""
    settings = two_stream_settings | {"steps": 120, "schedule": "plateau"}
    output_directory = tmp_path_factory.mktemp("run")
    return train_schneider(cityscapes, "nin2", settings, task="segment,detect", depth_unit=None, out=output_directory)


@pytest.fixture(scope="module")
def model_directory(training_result):
    return Path(training_result["model"])


@pytest.fixture(scope="module")
def stage_configs(model_directory):
    """Return the configs of the stages "coarse" and "depth", and of the main stage."""
    return [read_config(model_directory / name) for name in ("coarse", "depth", ".")]


@pytest.fixture(scope="module")
def mid_fusion_model(model_directory):
    return depthfuse.load(model_directory)


@pytest.fixture(scope="module")
def scene():
    """Return a scene whose size differs from that of the training images."""
    return generate_scene(500, 301, 149)


def test_model_finds_the_class_that_only_depth_shows(training_result):
    assert training_result["scores"]["mask_classes"]["person"]["iou"] > 0.6
    assert training_result["scores"]["box_classes"]["human"]["ap50"] > 0.5


def test_box_classes_are_the_papers_categories(training_result):
    assert list(training_result["scores"]["box_classes"]) == [
        "vehicle",
        "bike",
        "traffic sign",
        "traffic light",
        "human",
    ]


def test_saved_model_has_the_best_validation_score(training_result):
    scores = training_result["scores"]
    best_score = max(check["score"] for check in training_result["training"]["checks"])
    assert (scores["miou"] + scores["voc_ap_area"]) / 2 == pytest.approx(best_score, abs=0.02)


def test_stages_train_on_coarse_and_then_on_fine_masks(stage_configs):
    assert [config["data"]["splits"] for config in stage_configs] == [["train_extra"], ["train"], ["train"]]


def test_each_stage_starts_from_the_previous_depth_network(stage_configs):
    origins = [config["training"]["started_from"] for config in stage_configs]
    assert origins == [{"depth": "random"}, {"depth": "init"}, {"colour": "imagenet", "depth": "init"}]


def test_depth_stage_inherits_only_overridden_batch_settings(model_directory):
    recipe = read_config(model_directory / "depth")["recipe"]
    assert recipe["batch_size"] == 4
    assert recipe["crop"] == "512x512"


def test_frame_digests_include_those_of_pretraining(model_directory):
    assert len(read_config(model_directory)["data"]["frame_digests"].split()) == 24 + 9


def test_filter_plot_shows_the_saved_depth_filters(model_directory):
    filters = read_weights(model_directory)["depth.stages.body.nin1.0.weight"][:, 0].float().numpy()
    plot = load_image(model_directory / "filters.png")
    # The second panel has 8 columns of tiles, 59 pixels apart, in which each weight covers 5x5 pixels.
    for index, weights in enumerate(filters):
        top = 28 + index // 8 * 59
        left = 492 + index % 8 * 59
        tile = plot[top : top + 55 : 5, left : left + 55 : 5, 0]
        np.testing.assert_allclose(tile, 127.5 * (1 + weights / np.abs(weights).max()), atol=1)


def test_scores_equal_those_of_the_cityscapes_scripts(model_directory, cityscapes, run_command, monkeypatch):
    data = Path(shutil.copytree(cityscapes, "noisy"))
    mask_paths = sorted(map(str, data.glob("gtFine/val/*/*labelIds.png")))
    rng = np.random.default_rng(0)
    # The masks get every label id except that of cars (26), which are then predicted although they are absent.
    for path in map(Path, mask_paths):
        label_ids = np.where(rng.random((64, 128)) < 0.3, rng.integers(34, size=(64, 128)), load_image(path))
        save_image(path, np.where(label_ids == 26, 27, label_ids).astype(np.uint8))
    assert run_command("submission", model_directory, data, "--split", "val", "--out", "submitted").exit_code == 0
    zipfile.ZipFile("submitted/submission.zip").extractall("results")
    reference_options = {
        "predictionPath": "results",
        "predictionWalk": None,
        "quiet": True,
        "evalInstLevelScore": False,
        "JSONOutput": False,
    }
    for key, value in reference_options.items():
        monkeypatch.setattr(reference_evaluation.args, key, value)
    prediction_paths = [reference_evaluation.getPrediction(reference_evaluation.args, path) for path in mask_paths]
    expected = reference_evaluation.evaluateImgLists(prediction_paths, mask_paths, reference_evaluation.args)
    del expected["categoryScores"]["void"]

    scores = depthfuse.evaluate(model_directory, data, task="segment")
    assert scores["iou_class"] == pytest.approx(expected["averageScoreClasses"], abs=1e-12)
    assert scores["iou_class"] < scores["miou"]
    assert scores["iou_category"] == pytest.approx(expected["averageScoreCategories"], abs=1e-12)
    assert scores["mask_categories"] == pytest.approx(expected["categoryScores"])


def test_submission_covers_the_unlabeled_test_split(model_directory, cityscapes):
    file_names = zipfile.ZipFile(depthfuse.write_submission(model_directory, cityscapes)["file"]).namelist()
    assert file_names == sorted(path.name for path in cityscapes.glob("leftImg8bit/test/*/*"))


def test_submission_requires_a_model_with_cityscapes_classes(trained_model_directory, cityscapes):
    with pytest.raises(DepthfuseError, match="Cityscapes' classes"):
        depthfuse.write_submission(trained_model_directory, cityscapes)


def test_submission_requires_the_cityscapes_dataset(model_directory, scene_dataset):
    with pytest.raises(DepthfuseError, match="is not Cityscapes"):
        depthfuse.write_submission(model_directory, scene_dataset)


def test_eval_prints_the_scores_that_it_writes(model_directory, cityscapes, run_command):
    result = run_command("eval", model_directory, cityscapes, "--out", "evaluation", "--json")
    assert result.exit_code == 0
    assert json.loads(result.stdout) == json.loads(Path("evaluation/scores.json").read_text())


def test_eval_plots_the_precision_recall_curves_that_it_writes(model_directory, cityscapes):
    depthfuse.evaluate(model_directory, cityscapes, out="evaluation")

    curves = json.loads(Path("evaluation/precision_recall.json").read_text())
    assert list(curves["classes"]) == ["vehicle", "human"]
    plot_precision_recall(Path("expected.png"), {"model": curves})
    np.testing.assert_array_equal(load_image("evaluation/precision_recall.png"), load_image("expected.png"))


def test_predict_accepts_another_image_size(mid_fusion_model, scene):
    prediction = mid_fusion_model.predict(scene.rgb, scene.depth_mm, depth_unit="mm", conf=0.3)
    predicted_names = np.array(prediction.mask_classes)[prediction.mask]
    assert (predicted_names == np.array(["road", "car", "person"])[scene.mask]).mean() > 0.85
    assert next(item.distance_m for item in prediction.objects if item.label == "human") == pytest.approx(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "has no depth, which this model requires"), ({"depth_source": "estimated"}, "requires measured depth")],
)
def test_predict_requires_measured_depth(mid_fusion_model, scene, options, message):
    with pytest.raises(DepthfuseError, match=message):
        mid_fusion_model.predict(scene.rgb, **options)


@pytest.mark.usefixtures("unreliable_reference")
def test_predict_rejects_depth_in_an_implausible_unit(mid_fusion_model, scene):
    with pytest.raises(DepthfuseError, match="without a stated unit"):
        mid_fusion_model.predict(scene.rgb, scene.depth_mm / np.float32(40))


def test_predict_rejects_an_auxiliary_input(mid_fusion_model, scene):
    with pytest.raises(DepthfuseError, match="Omit `extra`"):
        mid_fusion_model.predict(scene.rgb, scene.depth_mm, extra=scene.depth_mm)


def test_incomplete_coarse_split_error_names_the_setting(train_schneider, cityscapes, two_stream_settings):
    shutil.copytree(cityscapes, "incomplete", ignore=shutil.ignore_patterns("gtCoarse"))
    with pytest.raises(DepthfuseError, match='"coarse_split": "none"'):
        train_schneider("incomplete", "nin2", two_stream_settings, depth_unit=None)


@pytest.mark.usefixtures("skip_validation")
class TestInit:
    @pytest.fixture
    def frozen_settings(self, two_stream_settings):
        return two_stream_settings | FROZEN_SETTINGS

    def test_only_the_named_part_is_copied(self, train_schneider, model_directory, scene_dataset, frozen_settings):
        directory = train_schneider(scene_dataset, "nin1", frozen_settings, init=f"{model_directory}:depth")["model"]
        assert_copied(read_weights(directory, "depth."), read_weights(model_directory))
        imagenet_filters = read_weights(frozen_settings["backbone"])["conv1.0.weight"].half()
        first_key = "colour.stages.body.conv1.0.weight"
        assert_copied(read_weights(directory, first_key), {first_key: imagenet_filters})
        assert not Path(directory, "depth").exists()

    def test_same_classes_copy_all_weights(self, train_schneider, model_directory, cityscapes, frozen_settings):
        options = {"init": model_directory, "task": "segment,detect", "depth_unit": None}
        directory = train_schneider(cityscapes, "nin2", frozen_settings, **options)["model"]
        assert_copied(read_weights(directory), read_weights(model_directory))

    def test_other_classes_get_new_classifiers(self, train_schneider, model_directory, scene_dataset, frozen_settings):
        options = {"init": model_directory, "task": "segment,detect"}
        directory = train_schneider(scene_dataset, "nin2", frozen_settings, **options)["model"]
        assert_copied(read_weights(directory, ("fusion.", "detection.offsets.")), read_weights(model_directory))
        assert len(read_weights(directory)["colour.decoder.classes.0.bias"]) == 3

    def test_incompatible_depth_network_is_pretrained(
        self, train_schneider, model_directory, scene_dataset, two_stream_settings
    ):
        settings = two_stream_settings | {"steps": 1, "depth_network": "nin-full"}
        run = train_schneider(scene_dataset, "nin2", settings, init=model_directory)
        assert run["training"]["init"][1] == f"{Path(run['model'], 'depth')}:depth"

    def test_default_recipe_copies_all_weights(self, trained_model_directory, scene_dataset, tiny_settings):
        settings = tiny_settings | {"steps": 1, "learning_rate": 1e-12}
        options = {"init": trained_model_directory, "depth_unit": "mm", "device": "cpu"}
        directory = depthfuse.train(scene_dataset, settings=settings, **options)["model"]
        weights = read_weights(directory)
        del weights["domain.embeddings"]  # they describe the new run's own images
        assert_copied(weights, read_weights(trained_model_directory))

    def test_depth_head_is_copied_with_its_adapters(self, trained_model_directory, tmp_path, tiny_settings):
        rgb_dataset = write_dataset(tmp_path / "data", parts=("masks",))
        settings = tiny_settings | {"steps": 2}
        directory = depthfuse.train(rgb_dataset, settings=settings, init=trained_model_directory, device="cpu")["model"]
        assert_copied(read_weights(directory, ("backbone.", "depth_head.")), read_weights(trained_model_directory))

    @pytest.mark.parametrize(
        ("settings", "init", "message"),
        [
            ({}, "{model}:dept", "unknown part"),
            ({}, "{model}:estimator", "no such weights"),
            ({"depth_network": "nin-full"}, "{model}:depth", "built differently"),
            ({}, "indoor", "another kind of network"),
        ],
    )
    def test_unusable_source_is_rejected(
        self, train_schneider, model_directory, scene_dataset, frozen_settings, settings, init, message
    ):
        with pytest.raises(DepthfuseError, match=message):
            train_schneider(scene_dataset, "nin2", frozen_settings | settings, init=init.format(model=model_directory))
        assert not list(Path().glob("runs/*"))
