"""Training on the depth of an external estimator: precomputed maps, or another model."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from run_support import disable_graph_tracing
from scenes import generate_scene, load_image, save_image, write_dataset
from small_recipes import get_cao_settings

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.inference import depth_estimators

TRAIN_COUNT = 24
VAL_COUNT = 4
SCENE = generate_scene(1000)


@pytest.fixture(scope="module")
def rgb_dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("rgb-only"), TRAIN_COUNT, VAL_COUNT, parts=("masks",))


@pytest.fixture(scope="module")
def inverse_maps(tmp_path_factory, scene_dataset):
    """Return a directory of 8-bit inverse depth at half resolution, as Depth Anything saves it."""
    directory = tmp_path_factory.mktemp("maps")
    for path in scene_dataset.glob("depth/*/*"):
        inverse_depth = (255_000 / load_image(path)[::2, ::2]).astype(np.uint8)
        save_image(directory / path.parent.name / f"{path.stem}_depth.png", inverse_depth)
    return directory


@pytest.fixture(scope="module")
def concat_settings(two_stream_settings):
    return two_stream_settings | get_cao_settings("concat")


@pytest.fixture(scope="module", params=["fast", "schneider-nin1", "cao-concat"])
def map_run(request, tmp_path_factory, rgb_dataset, inverse_maps, tiny_settings, two_stream_settings):
    """Return the result of training one recipe on `inverse_maps`."""
    settings = {
        "fast": tiny_settings,
        "schneider-nin1": two_stream_settings | {"pretrain": False},
        "cao-concat": two_stream_settings | get_cao_settings("concat"),
    }[request.param]
    with pytest.MonkeyPatch.context() as patch:
        disable_graph_tracing(patch)
        return depthfuse.train(
            rgb_dataset,
            recipe=request.param,
            estimator=f"{inverse_maps}:inverse",
            settings=settings | {"steps": 120},
            out=tmp_path_factory.mktemp("run"),
        )


@pytest.mark.usefixtures("pytorch_backend")
class TestModelTrainedOnMaps:
    def test_it_learns_a_class_that_only_the_maps_show(self, map_run):
        assert map_run["scores"]["mask_classes"]["near thing"]["iou"] > 0.5

    def test_it_predicts_from_a_map_and_reports_no_meters(self, map_run):
        prediction = depthfuse.load(map_run["model"]).predict(SCENE.rgb, estimate=7 / SCENE.depth_mm)
        assert (prediction.mask == SCENE.mask).mean() > 0.8
        assert prediction.depth is None
        assert prediction.depth_source is None

    def test_measured_depth_still_gives_meters(self, map_run):
        model = depthfuse.load(map_run["model"])
        prediction = model.predict(SCENE.rgb, SCENE.depth_mm, depth_unit="mm", estimate=7 / SCENE.depth_mm)
        assert prediction.depth_source == "measured"

    def test_the_command_writes_no_depth_file(self, map_run, rgb_dataset, inverse_maps, run_command):
        flags = ["--model", map_run["model"], "--estimator", inverse_maps, "--out", "results"]
        assert run_command("predict", rgb_dataset / "images/val", *flags).exit_code == 0
        assert list(Path("results").glob("*depth*")) == []

    def test_maps_in_a_datasets_depth_directory_are_not_measured(self, map_run, rgb_dataset):
        save_image(Path("data/images/val/0.png"), SCENE.rgb)
        save_image(Path("data/masks/val/0.png"), SCENE.mask)
        save_image(Path("data/depth/val/0.png"), (255_000 / SCENE.depth_mm).astype(np.uint8))
        shutil.copy(rgb_dataset / "classes.txt", "data")
        scores = depthfuse.evaluate(map_run["model"], "data", estimator="data/depth")
        assert scores["frames_with_measured_depth"] == 0

    def test_maps_beside_the_images_are_not_measured(self, map_run):
        save_image(Path("mixed/0.png"), SCENE.rgb)
        save_image(Path("mixed/0_depth.png"), (6e7 / SCENE.depth_mm).astype(np.uint16))
        (result,) = depthfuse.predict_files("mixed", model=map_run["model"], estimator="mixed")["results"]
        assert result["depth_source"] is None

    def test_it_requires_maps(self, map_run, rgb_dataset, run_command):
        result = run_command("eval", map_run["model"], rgb_dataset)
        assert result.exit_code == 2
        assert "precomputed depth maps" in result.stderr


@pytest.fixture
def estimated_images(monkeypatch, create_cache_directory):
    """Return a list to which each image is appended when a model estimates its depth. No estimate is cached yet."""
    monkeypatch.setenv("DEPTHFUSE_CACHE", create_cache_directory())
    images = []
    estimate_depth = depth_estimators.estimate_depth

    def record_image(backend, saved, rgb):
        images.append(rgb)
        return estimate_depth(backend, saved, rgb)

    monkeypatch.setattr(depth_estimators, "estimate_depth", record_image)
    return images


def test_estimates_are_cached_and_the_run_has_its_own_estimator(
    rgb_dataset, trained_model_directory, concat_settings, estimated_images, monkeypatch
):
    estimator = shutil.copytree(trained_model_directory, "estimator")
    settings = concat_settings | {"steps": 20}
    report = depthfuse.train(rgb_dataset, recipe="cao-concat", estimator=estimator, settings=settings)
    assert len(estimated_images) == TRAIN_COUNT + VAL_COUNT
    shutil.rmtree(estimator)
    assert depthfuse.evaluate(report["model"], rgb_dataset)["miou"] == report["scores"]["miou"]
    assert not depthfuse.evaluate(report["model"], rgb_dataset, split="train")["held_out"]

    # A recipe that uses the estimates as targets shares the cache, and needs no estimator to predict.
    monkeypatch.setattr("depthfuse.training.validation.validate_model", lambda *_: None)
    multitask = depthfuse.train(
        rgb_dataset, recipe="cao-multitask", estimator=trained_model_directory, settings=settings | {"steps": 1}
    )
    assert len(estimated_images) == TRAIN_COUNT + VAL_COUNT
    assert not Path(multitask["model"], "estimator").exists()

    rgb = generate_scene(0).rgb
    prediction = depthfuse.load(report["model"]).predict(rgb)
    assert len(estimated_images) == TRAIN_COUNT + VAL_COUNT + 1
    assert prediction.depth is None

    export_path = depthfuse.export(report["model"])["file"]
    with pytest.raises(DepthfuseError, match="Give `estimator`"):
        depthfuse.load(export_path)
    exported_mask = depthfuse.load(export_path, estimator=trained_model_directory).predict(rgb).mask
    np.testing.assert_array_equal(exported_mask, prediction.mask)


@pytest.mark.usefixtures("real_backbone", "skip_validation")
def test_rgb_only_data_gets_the_bundled_estimator_by_default(rgb_dataset, concat_settings):
    report = depthfuse.train(rgb_dataset, recipe="cao-concat", settings=concat_settings | {"steps": 1})
    assert report["training"]["estimator"] == "indoor"


@pytest.mark.parametrize(
    ("estimator", "depth_source", "message"),
    [
        ("{maps}", "auto", ":inverse if they decrease"),
        ("{maps}:disparity", "auto", ":inverse if they decrease"),
        ("{empty}:depth", "auto", "has no file named like"),
        ("indoor", "measured", "cannot be combined"),
    ],
)
def test_an_invalid_estimator_is_refused(
    rgb_dataset, inverse_maps, tiny_settings, tmp_path, estimator, depth_source, message
):
    estimator = estimator.format(maps=inverse_maps, empty=tmp_path)
    with pytest.raises(DepthfuseError, match=message):
        depthfuse.train(rgb_dataset, settings=tiny_settings, estimator=estimator, depth_source=depth_source)


def test_a_model_without_external_estimates_refuses_an_estimator(trained_model_directory):
    with pytest.raises(DepthfuseError, match="Omit `estimator`"):
        depthfuse.load(trained_model_directory, estimator=trained_model_directory)
