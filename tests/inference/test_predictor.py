"""`load` and `Model.predict`."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scenes import NEAR_MM, RED_MM, edit_json, generate_scene, save_image

import depthfuse
from depthfuse import Camera, DepthfuseError

CAMERA = Camera(fx=100, fy=100, cx=55.5, cy=41.5, width=112, height=84)
SCENE = generate_scene(1005)


@pytest.mark.parametrize("scale", [1, 5])
def test_mask_matches_the_scene_at_the_input_resolution(model, scale):
    scene = generate_scene(1002)
    prediction = model.predict(scene.rgb.repeat(scale, 0).repeat(scale, 1), scene.depth_mm, camera=CAMERA)
    assert np.mean(prediction.mask[::scale, ::scale] == scene.mask) > 0.93


@pytest.mark.parametrize("scale", [1, 5])
def test_objects_match_the_scene_in_pixels_and_meters(model, scale):
    scene = generate_scene(1002)
    prediction = model.predict(scene.rgb.repeat(scale, 0).repeat(scale, 1), scene.depth_mm, camera=CAMERA)
    best_by_class_id = {detection.class_id: detection for detection in reversed(prediction.objects)}
    for annotation, distance_m in zip(scene.boxes, (RED_MM / 1000, NEAR_MM / 1000), strict=True):
        detection = best_by_class_id[annotation["category_id"]]
        x, y, width, height = annotation["bbox"]
        meters_per_pixel = distance_m / CAMERA.fx
        center_m = [(x + width / 2 - 56) * meters_per_pixel, (y + height / 2 - 42) * meters_per_pixel, distance_m]
        size_m = [width * meters_per_pixel, height * meters_per_pixel]
        assert np.divide(detection.box, scale) == pytest.approx([x, y, x + width, y + height], abs=6)
        assert detection.distance_m == distance_m
        assert detection.position_m == pytest.approx(center_m, abs=0.05 * distance_m)
        assert detection.size_m == pytest.approx(size_m, abs=0.1 * distance_m)


@pytest.mark.parametrize("shape", [(1, 1), (2, 3000), (999, 7)])
def test_outputs_have_the_shape_of_any_input(model, shape):
    prediction = model.predict(np.full((*shape, 3), 128, np.uint8))
    assert prediction.mask.shape == shape
    assert prediction.depth.shape == shape


def test_measured_depth_keeps_its_invalid_pixels(model):
    depth_mm = SCENE.depth_mm.copy()
    depth_mm[:10] = 0
    prediction = model.predict(SCENE.rgb, depth_mm)
    assert prediction.depth_source == "measured"
    np.testing.assert_allclose(prediction.depth, depth_mm / 1000)


@pytest.mark.parametrize(
    "arguments",
    [{}, {"depth": np.zeros_like(SCENE.depth_mm)}, {"depth": SCENE.depth_mm, "depth_source": "estimated"}],
    ids=["absent", "invalid", "excluded"],
)
def test_depth_is_estimated_without_usable_measured_depth(model, arguments):
    prediction = model.predict(SCENE.rgb, **arguments)
    assert prediction.depth_source == "estimated"
    np.testing.assert_array_equal(prediction.depth, model.predict(SCENE.rgb).depth)


def test_depth_source_measured_requires_a_valid_pixel(model):
    with pytest.raises(DepthfuseError, match="no valid depth"):
        model.predict(SCENE.rgb, np.zeros_like(SCENE.depth_mm), depth_source="measured")


@pytest.mark.parametrize(
    ("depth", "expected"),
    [(SCENE.depth_mm, False), (np.zeros_like(SCENE.depth_mm), True), (None, False)],
    ids=["valid", "invalid", "absent"],
)
def test_only_depth_without_valid_pixels_is_a_dropout(model, depth, expected):
    assert model.predict(SCENE.rgb, depth).sensor_dropout is expected


def test_paths_and_strided_arrays_agree_on_several_threads(model):
    depth_m = np.where(SCENE.depth_mm == 4000, np.nan, SCENE.depth_mm / 1000).astype(np.float32)
    np.save("depth.npy", depth_m)
    paths = (save_image(Path("image.png"), SCENE.rgb), "depth.npy")
    arrays = (SCENE.rgb[..., ::-1].copy()[..., ::-1], depth_m)
    with ThreadPoolExecutor(3) as pool:
        expected, *predictions = pool.map(lambda inputs: model.predict(*inputs), [paths, arrays] * 3)
    for prediction in predictions:
        assert prediction.objects == expected.objects
        np.testing.assert_array_equal(prediction.mask, expected.mask)


def test_input_depth_is_not_modified(model):
    depth_m = np.where(SCENE.depth_mm == 4000, np.nan, SCENE.depth_mm / 1000).astype(np.float32)
    original_m = depth_m.copy()
    model.predict(SCENE.rgb, depth_m)
    np.testing.assert_array_equal(depth_m, original_m)


def test_class_filter_applies_to_objects(model):
    all_objects = model.predict(SCENE.rgb, SCENE.depth_mm).objects
    red_objects = model.predict(SCENE.rgb, SCENE.depth_mm, classes="Red_Thing").objects
    assert red_objects == [detection for detection in all_objects if detection.label == "red thing"]
    assert red_objects != all_objects


def test_class_filter_applies_to_the_mask(model):
    full_mask = model.predict(SCENE.rgb, SCENE.depth_mm).mask
    filtered_mask = model.predict(SCENE.rgb, SCENE.depth_mm, classes="Red_Thing").mask
    np.testing.assert_array_equal(filtered_mask, np.where(full_mask == 1, 1, -1))


def test_conf_auto_uses_the_suggested_threshold(model):
    objects = model.predict(SCENE.rgb, SCENE.depth_mm, conf="auto").objects
    assert objects == model.predict(SCENE.rgb, SCENE.depth_mm, conf=model.suggested_conf).objects
    assert objects != model.predict(SCENE.rgb, SCENE.depth_mm, conf=0).objects


@pytest.mark.parametrize("argument", [{"depth_unit": 1000}, {"camera": np.eye(3)}, {"size": 448}])
def test_invalid_argument_raises_depthfuse_error(model, argument):
    with pytest.raises(DepthfuseError):
        model.predict(SCENE.rgb, SCENE.depth_mm, **argument)


def test_load_rejects_a_backbone_with_another_digest(trained_model_directory):
    model_directory = shutil.copytree(trained_model_directory, Path("copy"))
    edit_json(model_directory / "config.json", lambda config: config.update(backbone_sha256="0" * 64))
    with pytest.raises(DepthfuseError, match="SHA-256"):
        depthfuse.load(model_directory)


def test_load_rejects_a_newer_format(trained_model_directory):
    model_directory = shutil.copytree(trained_model_directory, Path("copy"))
    (model_directory / "config.json").write_text('{"format_version": 99}')
    with pytest.raises(DepthfuseError, match="Upgrade"):
        depthfuse.load(model_directory)
