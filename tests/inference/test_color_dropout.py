"""Frames without usable color, and estimates of a network whose backbone may receive depth."""

import csv
from pathlib import Path

import numpy as np
import pytest
from scenes import generate_scene, save_image, write_dataset

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.inference.predictor import Model

SCENE = generate_scene(1000)
BLACK_RGB = np.zeros_like(SCENE.rgb)


def test_black_image_without_depth_predicts_nothing(model):
    result = model.predict(BLACK_RGB, conf=0, classes=["wall", "near thing"]).to_dict()
    expected = {"color_dropout": True, "objects": [], "mask_classes": [], "depth_source": None}
    assert {key: result[key] for key in expected} == expected


def test_black_image_with_depth_keeps_its_objects(model):
    prediction = model.predict(BLACK_RGB, SCENE.depth_mm, depth_unit="mm", conf=0)
    assert prediction.color_dropout
    assert any(item.distance_m for item in prediction.objects)


def test_sequence_continues_and_reports_a_color_dropout(run_command, trained_model_directory):
    for index, rgb in enumerate((SCENE.rgb, BLACK_RGB, BLACK_RGB, SCENE.rgb)):
        save_image(Path(f"rgb/{index}.png"), rgb)
        save_image(Path(f"depth/{index}.png"), generate_scene(1000 + index % 3).depth_mm)
    options = ["--depth", "depth", "--model", trained_model_directory, "--conf", 0, "--only", "csv", "--out", "out"]
    result = run_command("predict", "rgb", *options)
    rows = csv.DictReader(Path("out/objects.csv").read_text("utf-8-sig").splitlines())
    assert {Path(row["image"]).name for row in rows if row["color_dropout"] == "True"} == {"1.png", "2.png"}
    assert "(frames without usable color: 2)" in result.stdout
    assert result.stderr.count("no usable color") == 1
    assert "3.png: usable color has resumed" in result.stderr


def test_check_warns_about_a_black_image():
    data = write_dataset(Path("data"))
    save_image(data / "images/train/1.png", BLACK_RGB)
    problems = depthfuse.check(data)["problems"]
    assert [Path(item["file"]).name for item in problems if "no usable color" in item["problem"]] == ["1.png"]


class LeakingBackend:
    """Reports every image as restored, and returns measured depth as its estimate whenever it receives any."""

    def __init__(self, backend):
        self._backend = backend
        self.call_count = 0

    def __call__(self, inputs):
        self.call_count += 1
        outputs = self._backend(inputs) | {"restored": np.array([True])}
        return outputs | {"estimated_m": inputs["depth_m"]} if inputs["depth_m"].any() else outputs


@pytest.fixture
def leaking_model(model):
    return Model(model.saved, backend=LeakingBackend(model._backend))


@pytest.mark.usefixtures("unreliable_reference")
def test_unit_is_tested_against_the_estimate_from_rgb_alone(leaking_model):
    with pytest.raises(DepthfuseError, match="times the depth that is estimated"):
        leaking_model.predict(SCENE.rgb, 5 * SCENE.depth_mm)


def test_evaluate_scores_the_estimate_from_rgb_alone(model, leaking_model):
    data = write_dataset(Path("data"), train_count=0)
    assert depthfuse.evaluate(leaking_model, data)["rmse"] == depthfuse.evaluate(model, data)["rmse"]


def test_stated_unit_requires_no_second_pass(leaking_model):
    leaking_model.predict(SCENE.rgb, SCENE.depth_mm, depth_unit="mm")
    assert leaking_model._backend.call_count == 1
