"""Scoring in simulated low light and with black images."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scenes import generate_scene, load_image, save_image, write_dataset
from scipy.stats import ks_2samp

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.evaluation.lighting import reject_precomputed_inputs, simulate_low_light

RGB = generate_scene(0).rgb


@pytest.fixture
def data():
    return write_dataset(Path("data"), train_count=0, val_count=3)


@pytest.mark.parametrize("value", [0, 60, 128, 255])
def test_low_light_has_the_distribution_of_the_formula(value):
    rgb = np.full((200, 200, 3), value, np.uint8)
    rng = np.random.default_rng(0)
    electrons = rng.poisson((rgb / 255) ** 2.2 * 0.02 * 400) + 2 * rng.standard_normal(rgb.shape)
    expected = np.round(np.clip(electrons / 400, 0, 1) ** (1 / 2.2) * 255)
    assert ks_2samp(simulate_low_light(rgb).ravel(), expected.ravel()).pvalue > 0.01


def test_noise_does_not_depend_on_the_memory_layout():
    np.testing.assert_array_equal(simulate_low_light(np.asfortranarray(RGB)), simulate_low_light(RGB))


def test_different_images_get_independent_noise():
    other_rgb = RGB.copy()
    other_rgb[0, 0, 0] += 1
    assert np.mean(simulate_low_light(other_rgb) == simulate_low_light(RGB)) < 0.3


@pytest.mark.parametrize(("lighting", "simulate"), [("low", simulate_low_light), ("black", np.zeros_like)])
def test_scores_equal_those_of_darkened_files(model, data, lighting, simulate):
    dark_data = shutil.copytree(data, Path("dark"))
    for path in dark_data.glob("images/val/*"):
        save_image(path, simulate(load_image(path)))
    expected = depthfuse.evaluate(model, dark_data) | {"lighting": lighting}
    assert depthfuse.evaluate(model, data, lighting=lighting) == expected


def test_a_wrong_unit_is_detected_on_the_original_images(model, data, unreliable_reference):
    (data / "dataset.yaml").unlink()
    for path in data.glob("depth/val/*"):
        save_image(path, 5 * load_image(path))
    with pytest.raises(DepthfuseError, match="times the depth that is estimated"):
        depthfuse.evaluate(model, data, lighting="black")


def test_all_outputs_state_the_lighting(run_command, trained_model_directory, data):
    (data / "dataset.yaml").unlink()  # the assumed unit must pass its check
    result = run_command("eval", trained_model_directory, data, "--lighting", "low")
    assert "val, low light" in result.stdout
    assert json.loads(Path("runs/eval/scores.json").read_text())["lighting"] == "low"
    assert "scored in simulated low light" in Path("runs/eval/report.html").read_text()


def test_inputs_that_were_computed_from_the_original_images_are_refused():
    with pytest.raises(DepthfuseError, match="computed from the original images"):
        reject_precomputed_inputs(["black"], has_precomputed_inputs=True)
