"""The bundled models. Without the real data, only models with the default backbone are run."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from scenes import load_image
from skimage.data import coffee

import depthfuse
from depthfuse.config.model_store import BUNDLED_DIRECTORY, find_model, get_bundled_names
from depthfuse.inference.backends.pytorch import PytorchBackend
from depthfuse.inference.demo import load_sample_pair
from depthfuse.models.vit.backbone import VitBackbone
from depthfuse.training.legacy_files import LEGACY_MODEL_NAMES

MODEL_NAMES = get_bundled_names()
INDOOR_NAMES = [name for name in MODEL_NAMES if name.startswith("indoor")]
# The channel count, the block count and the head count, from the checkpoints' config.json.
BACKBONE_SHAPES = {
    "facebook/dinov2-small": (384, 12, 6),
    "facebook/dinov2-base": (768, 12, 12),
    "facebook/dinov2-large": (1024, 24, 16),
}

for_each_model = pytest.mark.parametrize("name", MODEL_NAMES)
for_each_indoor_model = pytest.mark.parametrize("name", INDOOR_NAMES)
# The other models download larger backbones or build further graphs.
for_default_and_slow_models = pytest.mark.parametrize(
    "name", [name if name == "indoor" else pytest.param(name, marks=pytest.mark.slow) for name in INDOOR_NAMES]
)


def test_the_names_of_earlier_releases_are_bundled():
    assert set(MODEL_NAMES) >= set(LEGACY_MODEL_NAMES)


@for_each_model
def test_model_is_smaller_than_10_megabytes(name):
    assert sum(path.stat().st_size for path in (BUNDLED_DIRECTORY / name).iterdir()) < 10_000_000


@for_each_model
def test_weights_are_finite(name):
    weights = load_file(find_model(name).weights_path)
    assert [key for key, tensor in weights.items() if not np.isfinite(tensor).all()] == []


@for_each_model
def test_weights_match_the_architecture(name, monkeypatch):
    saved = find_model(name)
    with torch.device("meta"):
        backbone = VitBackbone(*BACKBONE_SHAPES[saved.config.backbone], mlp_ratio=4, patch_count=37 * 37)
        monkeypatch.setattr("depthfuse.models.vit.backbone_loader.load_model_backbone", lambda _: backbone)
        expected = saved.config.architecture.build_network(saved).get_saved_state()
    shapes = {key: tensor.shape for key, tensor in load_file(saved.weights_path).items()}
    assert shapes == {key: tuple(tensor.shape) for key, tensor in expected.items()}


@for_each_model
def test_model_records_the_terms_of_its_training_data(name):
    assert name in [source.model for source in find_model(name).config.weight_sources]


@for_each_model
def test_config_contains_no_absolute_path(name):
    assert '"/' not in (BUNDLED_DIRECTORY / name / "config.json").read_text()


@for_each_model
def test_model_does_not_supply_the_depth_unit(name):
    assert find_model(name).config.data["depth_unit"] is None


@for_each_indoor_model
def test_model_describes_its_training_images(name):
    assert load_file(find_model(name).weights_path)["domain.embeddings"].any(axis=1).all()


@pytest.mark.usefixtures("real_backbone")
def test_close_up_of_a_cup_gets_relative_depth():
    assert depthfuse.load("indoor").predict(coffee()).depth_source == "relative"


@pytest.mark.usefixtures("real_backbone")
def test_floor_is_segmented_at_the_bottom_of_the_sample_pair():
    prediction = depthfuse.load("indoor").predict(*load_sample_pair(), depth_unit="m")
    assert np.mean(prediction.mask[-20:] == prediction.mask_classes.index("floor")) > 0.8


@pytest.mark.usefixtures("real_backbone")
@for_default_and_slow_models
def test_evaluate_is_consistent_with_the_saved_scores(real_data, name):
    saved_scores = find_model(name).config.scores
    scores = depthfuse.evaluate(name, real_data / "nyuv2")
    # A model may have more box classes than the dataset annotates.
    class_names = [name for name, entry in scores["box_classes"].items() if entry["objects"]]
    expected = saved_scores | {"ap50": np.mean([saved_scores["box_classes"][name]["ap50"] for name in class_names])}
    for key in ("miou", "ap50", "delta1", "rel"):
        assert scores[key] == pytest.approx(expected[key], abs=0.01), key


@pytest.mark.usefixtures("real_backbone")
@for_default_and_slow_models
def test_estimated_depth_has_the_measured_scale_for_another_camera(real_data, name):
    saved = find_model(name)
    model = depthfuse.Model(saved, backend=PytorchBackend.from_saved(saved))
    measured_m = depthfuse.read_depth(real_data / "formats/tum/depth.png", "1/5000m")
    estimated_m = model.predict(real_data / "formats/tum/rgb.png").depth
    is_valid = measured_m > 0
    assert 0.7 < np.median(estimated_m[is_valid] / measured_m[is_valid]) < 1.4


@pytest.fixture(scope="module")
def indoor_model(real_backbone, real_data):
    return depthfuse.load("indoor")


@pytest.mark.parametrize(
    ("image_name", "depth_name"),
    [
        ("kitti/rgb.png", "kitti/depth.png"),
        ("tum/rgb.png", "tum/depth.png"),
        ("sunrgbd/img_0063/image/img_0063.jpg", "sunrgbd/img_0063/depth/img_0063_abs.png"),
    ],
)
def test_other_units_do_not_pass_as_millimeters_after_a_frame_that_did(indoor_model, real_data, image_name, depth_name):
    directory = real_data / "formats"
    indoor_model.predict(directory / "kinect_pgm/rgb.png", directory / "kinect_pgm/depth.pgm")
    with pytest.raises(depthfuse.DepthfuseError, match="without a stated unit"):
        indoor_model.predict(directory / image_name, directory / depth_name)


@pytest.mark.parametrize(("dataset", "factor"), [("osd", 4), ("nyuv2", 0.256), ("nyuv2", np.float32(0.001 / 0.3048))])
def test_converted_depth_does_not_pass_in_the_default_unit(indoor_model, real_data, dataset, factor):
    depth_path = min((real_data / dataset / "depth/val").iterdir())
    (image_path,) = (real_data / dataset / "images/val").glob(f"{depth_path.stem}.*")
    depth = load_image(depth_path) * factor
    with pytest.raises(depthfuse.DepthfuseError, match="without a stated unit"):
        indoor_model.predict(image_path, depth if isinstance(factor, np.floating) else depth.astype(np.uint16))


@pytest.mark.parametrize("image_name", ["kitti/rgb.png", "realsense_exr/rgb.jpg"])
def test_street_and_close_up_get_no_meters(indoor_model, real_data, image_name):
    assert indoor_model.predict(real_data / "formats" / image_name).depth_source == "relative"


def test_estimate_for_a_crop_follows_its_camera(indoor_model, real_data):
    camera = depthfuse.Camera(518.9, 519.5, 165.6, 133.7, 320, 240)
    ratios = []
    for depth_path in sorted((real_data / "nyuv2/depth/val").iterdir())[::10]:
        rgb = load_image(real_data / f"nyuv2/images/val/{depth_path.stem}.jpg")[120:360, 160:480]
        prediction = indoor_model.predict(rgb, camera=camera)
        if prediction.depth_source == "estimated":
            ratios.append(np.median(prediction.depth * 1000 / load_image(depth_path)[120:360, 160:480]))
    assert np.median(ratios) == pytest.approx(1, abs=0.2)
