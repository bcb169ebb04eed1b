"""`compare`, on synthetic scenes in which one class is visible only in depth."""

import shutil
from pathlib import Path

import pytest
import torch
from run_support import read_config, simulate_crash
from scenes import write_dataset

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.io.png import insert_png_description
from depthfuse.models.vit.backbone import VitBackbone

SETTINGS = {"steps": 60, "views": 2, "batch_size": 4, "no_depth_share": 0}


def run_comparison(data, **options):
    """Run `compare` without the latency measurement, which would trace a graph for each variant."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("depthfuse.comparison.compare.measure_latencies_ms", lambda variants, _: [1.0] * len(variants))
        return depthfuse.compare(data, **{"depth_unit": "mm", "device": "cpu", **options})


@pytest.fixture(scope="module")
def ablation(tmp_path_factory, scene_dataset, tiny_settings):
    """Return the result of comparing the three depth sources, with the number of `encoded_views` added."""
    directory = tmp_path_factory.mktemp("ablation")
    batch_sizes = []
    forward_frozen = VitBackbone.forward_frozen

    def count_training_views(backbone, rgb, frozen_block_count):
        if rgb.dtype == torch.uint8:  # prediction passes floats
            batch_sizes.append(len(rgb))
        return forward_frozen(backbone, rgb, frozen_block_count)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEPTHFUSE_CACHE", str(directory / "cache"))
        patch.setattr(VitBackbone, "forward_frozen", count_training_views)
        report = run_comparison(scene_dataset, task="segment", settings=tiny_settings | SETTINGS, out=directory / "run")
    return report | {"encoded_views": sum(batch_sizes)}


def test_all_runs_share_one_feature_cache(ablation):
    assert ablation["encoded_views"] == 2 * 48


def test_measured_depth_helps_with_a_class_that_rgb_lacks(ablation):
    rgb_only, _, measured = ablation["models"]
    gain = measured["gains"]["miou"]
    assert ablation["helps"]
    assert ablation["verdict"][1].startswith("Measured depth helps:")
    assert gain["gain"] == pytest.approx(measured["scores"]["miou"] - rgb_only["scores"]["miou"])
    assert gain["classes"]["near thing"]["low"] > 0.2


def test_estimated_depth_does_not_help_with_that_class(ablation):
    assert ablation["models"][1]["gains"]["miou"]["finding"] != "better"


def test_the_variants_have_equal_seeds_and_steps(ablation):
    for model in ablation["models"]:
        records = [read_config(run["model"])["training"] for run in model["runs"]]
        assert [record["seed"] for record in records] == [0, 1, 2]
        assert [record["steps_done"] for record in records] == [60, 60, 60]


def test_the_variants_have_each_depth_input(ablation):
    architectures = [read_config(model["runs"][0]["model"])["architecture"] for model in ablation["models"]]
    assert [architecture["depth_input"] for architecture in architectures] == ["none", "estimated", "measured"]
    assert architectures[0]["estimator"] == "none"


def test_depth_from_other_frames_shows_no_gain(scene_dataset, tiny_settings):
    data = shutil.copytree(scene_dataset, Path("shuffled"))
    for split in ("train", "val"):
        paths = sorted(data.glob(f"depth/{split}/*"))
        contents = [path.read_bytes() for path in paths]
        for path, content in zip(paths, contents[1:] + contents[:1], strict=True):
            path.write_bytes(content)
    (data / "dataset.yaml").write_text("depth_unit: mm\naligned: true\n")
    recipes = ["fast:none", "fast:measured"]
    report = run_comparison(data, recipe=recipes, task="segment", settings=tiny_settings | SETTINGS)
    gain = report["models"][1]["gains"]["miou"]
    assert not report["helps"]
    assert gain["gain"] < 0.05
    assert gain["high"] < 0.15
    assert gain["classes"]["near thing"]["gain"] < 0.1  # with the correct depth, its lower bound is above 0.2


def test_several_recipes_get_separate_settings_and_equal_steps(two_stream_settings):
    data = write_dataset(Path("data"), train_count=8, val_count=2)
    recipes = ["schneider-rgb", "cao-concat"]
    settings = two_stream_settings | {"width": 16, "kernel": 1}
    report = run_comparison(data, recipe=recipes, settings=settings, epochs=1, seeds=2)
    assert [model["name"] for model in report["models"]] == recipes
    assert report["steps"] == 2
    assert not report["helps"]
    assert "too few frames" in report["verdict"][0]
    assert run_comparison(data, out=report["out"], resume=True) == report


@pytest.fixture(scope="module")
def comparison_on_test(tmp_path_factory, tiny_settings):
    """Return a comparison on a test split that has no boxes, two new frames and a renamed training frame.

    One mask of val, and its copy in test, is model-labelled.
    """
    directory = tmp_path_factory.mktemp("test-split")
    data = write_dataset(directory / "data", train_count=4, val_count=2)
    mask_path = data / "masks/val/0.png"
    mask_path.write_bytes(insert_png_description(mask_path.read_bytes(), "model-labelled"))
    for part in ("images", "depth", "masks"):
        shutil.copytree(data / part / "val", data / part / "test")
        shutil.copy(data / part / "train/3.png", data / part / "test/9.png")
    options = {"recipe": ["fast:none", "fast:measured"], "split": "test", "seeds": 2, "out": directory / "run"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEPTHFUSE_CACHE", str(directory / "cache"))
        return run_comparison(data, settings=tiny_settings | {"steps": 1}, lighting="black,low", **options)


def test_the_original_images_are_scored_before_the_simulated_lightings(comparison_on_test):
    assert comparison_on_test["lighting"] == ["original", "low", "black"]


@pytest.mark.usefixtures("pytorch_backend")
@pytest.mark.parametrize("lighting", ["original", "low", "black"])
def test_the_scores_of_each_lighting_equal_those_of_evaluate(comparison_on_test, lighting):
    model = comparison_on_test["models"][1]
    run = model["by_lighting"].get(lighting, model)["runs"][0]
    data = Path(comparison_on_test["out"]).parent / "data"  # its val has the scored frames of test
    assert run["miou"] == pytest.approx(depthfuse.evaluate(run["model"], data, lighting=lighting)["miou"])


def test_a_gain_is_over_the_baseline_under_the_same_lighting(comparison_on_test):
    baseline, measured = (model["by_lighting"]["black"] for model in comparison_on_test["models"])
    assert measured["gains"]["miou"]["gain"] == pytest.approx(measured["scores"]["miou"] - baseline["scores"]["miou"])


def test_the_summary_names_the_lighting(comparison_on_test):
    assert "in simulated low light: mIoU" in comparison_on_test["verdict"][1]


def test_only_the_tasks_that_the_split_has_are_compared(comparison_on_test):
    assert comparison_on_test["metrics"] == ["miou"]


def test_the_verdict_names_model_labelled_annotations(comparison_on_test):
    assert "model-labelled annotations in 1 frame (1 semantic mask)" in comparison_on_test["verdict"][-1]


def test_a_renamed_training_image_is_not_scored(comparison_on_test):
    assert comparison_on_test["frames"] == 2


def test_a_comparison_is_not_resumed_on_other_frames(scene_dataset, tiny_settings, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("depthfuse.comparison.compare.evaluate_run", lambda *_, **__: simulate_crash())
        run_comparison(scene_dataset, settings=tiny_settings | {"steps": 1}, out="run")
    with pytest.raises(DepthfuseError, match="have changed"):
        run_comparison(write_dataset(Path("other")), out="run", resume=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": 1}, "seeds=1 is out of range"),
        ({"lighting": "dim"}, "Choose"),
        ({"split": "train"}, "trained on train"),
        ({"split": "test"}, "no split 'test'"),
        ({"task": "depth"}, "masks or boxes"),
        ({"recipe": ["fast", "fast"]}, "named twice"),
        ({"recipe": "schneider-rgb"}, "no depth variants"),
        ({"recipe": ["cao-concat", "cao-rcnn"]}, "only the task"),
        ({"settings": {"speed": 9}}, "The keys are"),
    ],
)
def test_a_misleading_comparison_is_refused_before_training(scene_dataset, options, message):
    with pytest.raises(DepthfuseError, match=message):
        run_comparison(scene_dataset, **options)
    assert list(Path().glob("runs/*")) == []
