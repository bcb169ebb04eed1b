"""Which depth a prediction reports, and when an estimate has meters."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scenes import edit_json, generate_scene, generate_unfamiliar_image, save_image

import depthfuse

SCENE = generate_scene(1000)
UNFAMILIAR_RGB = generate_unfamiliar_image()


def create_camera(focal_length_px):
    return depthfuse.Camera(focal_length_px, focal_length_px, 55.5, 41.5, 112, 84)


def test_estimate_for_an_image_like_the_training_images_has_meters(model):
    prediction = model.predict(SCENE.rgb)
    assert prediction.depth_source == "estimated"
    assert prediction.objects[0].distance_m is not None


def test_estimate_for_an_unfamiliar_image_is_relative(model):
    prediction = model.predict(UNFAMILIAR_RGB, camera=60, conf=0)
    assert prediction.depth_source == "relative"
    assert np.median(prediction.depth) == pytest.approx(1, abs=0.01)
    assert {(item.distance_m, item.position_m, item.size_m) for item in prediction.objects} == {(None, None, None)}


def test_relative_depth_file_has_no_unit(trained_model_directory):
    image_path = save_image(Path("photo.png"), UNFAMILIAR_RGB)
    depthfuse.predict_files(image_path, model=trained_model_directory, out="out")
    assert json.loads(Path("out/photo.json").read_text())["depth_unit"] is None


def test_measured_depth_has_meters_for_an_unfamiliar_image(model):
    assert model.predict(UNFAMILIAR_RGB, np.full((84, 112), 2.5), depth_unit="m").depth_source == "measured"


def test_estimate_is_proportional_to_the_focal_length(model, trained_model_directory):
    model_directory = shutil.copytree(trained_model_directory, Path("copy"))
    edit_json(
        model_directory / "config.json", lambda config: config["data"].update(focal_length=100 / (112 * 84) ** 0.5)
    )
    depth_m = depthfuse.load(model_directory).predict(SCENE.rgb, camera=create_camera(200)).depth
    np.testing.assert_allclose(depth_m, 2 * model.predict(SCENE.rgb).depth, rtol=1e-5)


def test_written_estimate_remains_an_estimate(model, trained_model_directory):
    depthfuse.predict_files(save_image(Path("photo.png"), SCENE.rgb), model=trained_model_directory, out="out")
    prediction = model.predict(SCENE.rgb, "out/photo_depth.png")
    assert prediction.depth_source == "estimated"
    assert not prediction.sensor_dropout


def test_frame_outside_the_depth_limits_is_no_dropout(model):
    prediction = model.predict(SCENE.rgb, SCENE.depth_mm, depth_unit="mm", max_depth=0.6, conf=0)
    assert not prediction.sensor_dropout
    assert prediction.depth_source == "measured"
    assert {item.distance_m for item in prediction.objects} == {None}


def test_depth_limits_apply_to_objects_in_an_estimate(model):
    assert {item.distance_m for item in model.predict(SCENE.rgb, max_depth=0.1, conf=0).objects} == {None}


def test_frame_with_one_valid_pixel_is_a_dropout(model):
    depth_mm = np.zeros_like(SCENE.depth_mm)
    depth_mm[40, 50] = 2000
    assert model.predict(SCENE.rgb, depth_mm, depth_unit="mm").sensor_dropout
