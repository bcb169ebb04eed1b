"""`Model.predict_batch`, and a loaded model as an argument. A stub replaces the network."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.config.model_store import BUNDLED_DIRECTORY, find_model
from depthfuse.inference.predictor import Model
from depthfuse.options.commands import ExportOptions
from depthfuse.options.declaration import expand_options
from depthfuse.options.training_commands import TrainOptions

IMAGES = [np.full((30 + index, 40, 3), (index, 128, 128), np.uint8) for index in range(5)]
DEPTHS = [np.full(image.shape[:2], 1 + index, np.float32) for index, image in enumerate(IMAGES)]


def run_stub_graph(inputs):
    """Return a mask whose class index is the image's red value, and one detection."""
    return {
        "mask": inputs["colour"][..., 0].astype(np.int32),
        "corners": np.float32([[5, 5, 25, 25]]),
        "classes": np.int64([0]),
        "scores": np.float32([0.9]),
    }


@pytest.fixture
def stub_model(monkeypatch):
    monkeypatch.setattr("depthfuse.inference.backends.get_cpu_count", lambda: 4)
    return Model(find_model("indoor"), backend=run_stub_graph)


def test_batch_equals_separate_calls(stub_model):
    depths = [*DEPTHS[:4], None]
    options = {"depth_unit": "m", "camera": 60}
    expected = [stub_model.predict(*pair, **options).to_dict() for pair in zip(IMAGES, depths, strict=True)]
    assert [prediction.to_dict() for prediction in stub_model.predict_batch(IMAGES, depths, **options)] == expected


def test_batch_accepts_stacked_images(stub_model):
    predictions = stub_model.predict_batch(np.stack([image[:30] for image in IMAGES]))
    assert [prediction.mask.max() for prediction in predictions] == [0, 1, 2, 3, 4]


def test_empty_batch_has_no_predictions(stub_model):
    assert stub_model.predict_batch([]) == []


@pytest.mark.parametrize(
    ("images", "depths", "message"),
    [
        ([*IMAGES[:3], "missing.png"], None, "^Image at index 3: missing.png does not exist"),
        ([IMAGES[0], None], None, "^`images` cannot be .* item at index 1"),
        (IMAGES, DEPTHS[:2], "`depths` has the length 2, and `images` has 5"),
        (IMAGES[0], None, "is a single"),
    ],
)
def test_invalid_batch_is_explained(stub_model, images, depths, message):
    with pytest.raises(DepthfuseError, match=message):
        stub_model.predict_batch(images, depths, depth_unit="m")


@pytest.mark.parametrize(("name", "expected"), [("rgb", 1), ("depth", 2)])
def test_prediction_is_independent_of_the_input_buffers(stub_model, name, expected):
    buffers = {"rgb": IMAGES[1].copy(), "depth": DEPTHS[1].copy()}
    prediction = stub_model.predict(**buffers, depth_unit="m")
    buffers[name][:] = 0
    assert getattr(prediction, name).min() == expected


def test_camera_is_scaled_to_the_image(stub_model):
    camera = depthfuse.Camera(100, 100, 39.5, 29.5, 80, 60)
    assert stub_model.predict(IMAGES[0], camera=camera).camera == depthfuse.Camera(50, 50, 19.5, 14.5, 40, 30)


def test_array_has_no_image_path(stub_model):
    assert stub_model.predict(IMAGES[0]).image_path is None


def test_repr_is_a_summary(stub_model):
    assert repr(stub_model) == "<Model 'indoor' tasks=segment,detect,instance,depth device=auto precision=fp32>"


@pytest.fixture
def image_path():
    Image.fromarray(IMAGES[2]).save("photo.png")
    return "photo.png"


def test_predict_files_runs_the_loaded_model(stub_model, image_path):
    (result,) = depthfuse.predict_files(image_path, model=stub_model)["results"]
    assert [entry["name"] for entry in result["mask_classes"]] == ["cabinet"]


def test_save_writes_the_files_of_predict_files(stub_model, image_path):
    depthfuse.predict_files(image_path, model=stub_model, out="expected")
    stub_model.predict(image_path).save("saved")
    expected = {path.name: path.read_bytes() for path in Path("expected").iterdir()}
    assert {path.name: path.read_bytes() for path in Path("saved").iterdir()} == expected


@pytest.mark.parametrize(("name", "value"), [("device", "cuda"), ("threads", 3)])
def test_conflicting_option_is_reported(stub_model, image_path, caplog, name, value):
    depthfuse.predict_files(image_path, model=stub_model, **{name: value})
    assert f"{name}={value!r} is ignored" in caplog.text


def test_estimator_of_a_loaded_model_cannot_be_replaced(stub_model, image_path):
    with pytest.raises(DepthfuseError, match="`estimator` does not apply to a loaded model"):
        depthfuse.predict_files(image_path, model=stub_model, estimator="indoor")


@pytest.mark.parametrize("name", ["init", "estimator"])
def test_training_receives_the_name_of_a_loaded_model(stub_model, name):
    options = expand_options(TrainOptions)(lambda options: options)("data", **{name: stub_model})
    assert getattr(options, name) == "indoor"


def test_export_receives_an_absolute_path(tmp_path):
    Path("run").symlink_to(BUNDLED_DIRECTORY / "indoor")
    model = Model(find_model("run"), backend=run_stub_graph)
    assert expand_options(ExportOptions)(lambda options: options.model)(model) == str(tmp_path / "run")


def test_model_is_not_accepted_as_another_path(stub_model):
    with pytest.raises(DepthfuseError, match=r"^`out` cannot be"):
        depthfuse.predict_files("photo.png", out=stub_model)
