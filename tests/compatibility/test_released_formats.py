"""Files written by a release still load, predict and resume as they did in that release.

`write_fixtures.py` wrote the fixtures and the expected values with the release's own code. A failure here means that
users' models or checkpoints would break: fix the code, and leave the fixtures unchanged.
"""

import csv
import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from skimage.data import stereo_motorcycle

import depthfuse
from depthfuse.training.legacy_files import LEGACY_DIRECTORY

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "0.7.0"
ROOT_PLACEHOLDER = b"$FIXTURE_ROOT"
PREDICTION_CASES = json.loads((FIXTURE_DIRECTORY / "expected/predictions.json").read_text())
PATH_ARGUMENTS = ("rgb", "depth", "extra", "estimate")
# The other cases run in PyTorch, because tracing takes most of the time and each family has its own export tests.
ONNX_RUNTIME_CASES = [name for name, case in PREDICTION_CASES.items() if case["model"].endswith((".onnx", "vit-rgbd"))]

# Absolute tolerances after resuming: about 8 times the largest difference between AVX2 kernels and SSE kernels. A reset
# of one layer, of the optimizer or of the scheduler exceeds at least one of them.
LOSS_TOLERANCE = 3e-4
MEAN_WEIGHT_TOLERANCE = 2e-4
MAX_WEIGHT_TOLERANCE = 0.03  # Adam amplifies the rounding error in the zero gradient of a bias before a batch norm


@pytest.fixture(autouse=True)
def keep_duplicates(monkeypatch):
    """The recorded predictions contain the duplicates that the graph's NMS leaves."""
    monkeypatch.setattr("depthfuse.inference.postprocessing.suppress_duplicates", lambda detections, *_: detections)


@pytest.fixture(scope="module")
def fixture_root(tmp_path_factory):
    """A decompressed copy of the fixtures, with its own path in place of `ROOT_PLACEHOLDER`."""
    root = shutil.copytree(FIXTURE_DIRECTORY, tmp_path_factory.mktemp("compatibility") / "fixtures")
    for path in list(root.rglob("*.xz")):
        path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
        path.unlink()
    for path in root.rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(ROOT_PLACEHOLDER, root.as_posix().encode()))
    return root


@pytest.fixture
def float32_training(monkeypatch):
    """Hide the CPU's bfloat16 support, because the expected values are those of float32 training."""
    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": False, "amx_bf16": False}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)


def load_model(name):
    # int8 results depend on whether the CPU has VNNI.
    return depthfuse.load(name, device="cpu", threads=1, precision="fp32")


def assert_prediction_matches(model, inputs, expected_path):
    expected = dict(np.load(expected_path))
    prediction = model.predict(**inputs, conf=expected["confidence_threshold"].item())
    stride = expected["stride"].item()

    assert (prediction.mask is not None) == ("mask" in expected)
    if "mask" in expected:
        assert prediction.mask_classes == expected["mask_classes"].tolist()
        assert np.mean(prediction.mask[::stride, ::stride] != expected["mask"]) < 0.002

    assert (prediction.depth_source == "estimated") == ("depth" in expected)
    if "depth" in expected:
        np.testing.assert_allclose(prediction.depth[:: 2 * stride, :: 2 * stride], expected["depth"], rtol=2e-3)

    assert (prediction.objects is not None) == ("boxes" in expected)
    if "boxes" in expected:
        assert_objects_match(prediction.objects, expected)


def assert_objects_match(objects, expected):
    """Compare with the recorded highest-scoring boxes. Those with nearly equal scores may be in any order."""
    top_scores = sorted((item.score for item in objects), reverse=True)[: len(expected["scores"])]
    np.testing.assert_allclose(top_scores, expected["scores"], atol=1e-3)
    for index, box in enumerate(expected["boxes"]):
        candidates = [item for item in objects if item.label == expected["labels"][index]]
        nearest = min(candidates, key=lambda item: np.abs(item.box - box).max())
        np.testing.assert_allclose(nearest.box, box, atol=0.2)
        assert nearest.class_id == expected["class_ids"][index]
        assert nearest.score == pytest.approx(expected["scores"][index], abs=1e-3)
        # The selection of an object's pixels is not part of a saved model, and differs between releases.
        np.testing.assert_allclose(np.array(nearest.distance_m, float), expected["distances_m"][index], rtol=0.1)


def assert_history_matches(path, expected_rows):
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    for column, tolerance in (("step", 0), ("rate", 1.5e-5), ("loss", LOSS_TOLERANCE)):
        actual = [float(row[column]) for row in rows]
        np.testing.assert_allclose(actual, [row[column] for row in expected_rows], atol=tolerance, err_msg=column)


def assert_weights_match(path, expected_path):
    weights = load_file(path)
    expected = dict(np.load(expected_path))
    assert sorted(weights) == expected["names"].tolist()
    errors = []
    for index, name in enumerate(expected["names"]):
        values = weights[name].astype(float).ravel()
        samples = values[expected["indices"][index]]
        # rtol covers the rounding to float16 in model.safetensors.
        tolerances = {"rtol": 2e-3, "atol": MAX_WEIGHT_TOLERANCE, "err_msg": name}
        np.testing.assert_allclose(samples, expected["samples"][index], **tolerances)
        np.testing.assert_allclose(np.linalg.norm(values), expected["norms"][index], **tolerances)
        errors.append(np.abs(samples - expected["samples"][index]))
    assert np.mean(errors) < MEAN_WEIGHT_TOLERANCE


@pytest.mark.parametrize("name", PREDICTION_CASES)
def test_saved_model_reproduces_recorded_prediction(fixture_root, request, name):
    if name not in ONNX_RUNTIME_CASES:
        request.getfixturevalue("pytorch_backend")
    case = PREDICTION_CASES[name]
    inputs = {key: fixture_root / value if key in PATH_ARGUMENTS else value for key, value in case["inputs"].items()}
    model = load_model(fixture_root / case["model"])
    assert_prediction_matches(model, inputs, fixture_root / f"expected/predictions/{name}.npz")


@pytest.mark.usefixtures("real_backbone", "pytorch_backend")
@pytest.mark.parametrize("name", ["indoor-realtime", "indoor", "indoor-accurate"])
def test_reduced_bundled_model_reproduces_recorded_depth(name):
    expected = np.load(FIXTURE_DIRECTORY / f"expected/bundled/{name}-without-depth.npz")
    stride = 2 * expected["stride"].item()
    prediction = load_model(LEGACY_DIRECTORY / name).predict(stereo_motorcycle()[0])
    np.testing.assert_allclose(prediction.depth[::stride, ::stride], expected["depth"], rtol=2e-3)


@pytest.mark.usefixtures("float32_training", "pytorch_backend")
@pytest.mark.parametrize("name", sorted(path.name for path in (FIXTURE_DIRECTORY / "runs").iterdir()))
def test_interrupted_run_resumes_to_recorded_result(fixture_root, tmp_path, request, monkeypatch, name):
    # The result must not depend on the installed recipes or bundled models.
    monkeypatch.setattr("depthfuse.config.recipe_loader.MODELS_DIRECTORY", tmp_path / "missing")
    monkeypatch.setattr("depthfuse.config.model_store.BUNDLED_DIRECTORY", tmp_path / "missing")
    if name == "vit-bundled-estimator":
        request.getfixturevalue("real_backbone")
    expected = json.loads((fixture_root / f"expected/runs/{name}.json").read_text())
    run_directory = shutil.copytree(fixture_root / "runs" / name, tmp_path / name)

    report = depthfuse.train(fixture_root / expected["data"], out=run_directory, resume=True, device="cpu", threads=1)

    expected_record = expected["training"]
    expected_record["loss"] = pytest.approx(expected_record["loss"], abs=LOSS_TOLERANCE + 1e-4)  # has 4 decimals
    assert {key: report["training"][key] for key in expected_record} == expected_record
    assert_history_matches(run_directory / "history.csv", expected["history"])
    assert_weights_match(run_directory / "model.safetensors", fixture_root / f"expected/runs/{name}.npz")
