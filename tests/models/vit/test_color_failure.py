"""Tests of a model that is trained with the color restorer."""

from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from run_support import read_weights
from safetensors.torch import load_file
from scenes import generate_scene, write_dataset

import depthfuse
from depthfuse.config.model_store import find_model
from depthfuse.inference.backends import build_graph_inputs, open_backend
from depthfuse.inference.backends.onnx_runtime import load_onnx_runtime_graph
from depthfuse.models.vit.color_restorer import PRETRAINED_WEIGHTS_PATH, ColorRestorer
from depthfuse.nn.domain import DOMAIN_KEY
from depthfuse.onnx_export.standalone_model import ExportVariant
from depthfuse.onnx_export.verification import verify_export

FRAME_COUNT = 4
STEP_COUNT = 6
SCENE = generate_scene(100)
DEPTH_M = SCENE.depth_mm.astype(np.float32) / 1000


def train_with_restorer(directory, settings):
    """Return a model whose random views all have failed color."""
    settings = {"steps": STEP_COUNT, "batch_size": FRAME_COUNT} | settings
    settings |= {"restore_color": True, "color_failure_probability": 0.999}
    data = write_dataset(directory / "data", train_count=FRAME_COUNT, parts=("depth", "masks"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("depthfuse.training.validation.validate_model", lambda *_, **__: None)
        report = depthfuse.train(data, settings=settings, depth_unit="mm", device="cpu", out=directory / "run")
    return find_model(report["model"])


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory, tiny_settings):
    """Return a model that has seen each frame in two well-lit views, and in four with failed color."""
    return train_with_restorer(tmp_path_factory.mktemp("cached"), tiny_settings)


@pytest.fixture(scope="module")
def run_pytorch(saved_model):
    backend = open_backend(saved_model, "cpu", 1, "fp32", "pytorch")
    return lambda rgb, depth_m: backend(
        build_graph_inputs(saved_model.config.architecture, rgb, depth_m, saved_model.config.grid)
    )


@pytest.fixture(scope="module")
def export_path(saved_model, tmp_path_factory):
    return Path(depthfuse.export(saved_model.directory, out=tmp_path_factory.mktemp("export"))["file"])


def test_cached_training_does_not_change_the_restorer(saved_model):
    expected = {f"restorer.{name}": value for name, value in load_file(PRETRAINED_WEIGHTS_PATH).items()}
    weights = read_weights(saved_model.directory)
    expected = {name: value.to(weights[name].dtype) for name, value in expected.items()}  # kernels are saved in float16
    torch.testing.assert_close({name: weights[name] for name in expected}, expected, atol=0, rtol=0)


@pytest.mark.parametrize(("tuned_block_count", "expected"), [(3, False), (4, True)])
def test_live_training_changes_the_restorer_if_every_block_is_tuned(
    tmp_path, tiny_settings, tuned_block_count, expected
):
    model = train_with_restorer(tmp_path, tiny_settings | {"mode": "live", "tuned_blocks": tuned_block_count})
    bias = read_weights(model.directory)["restorer.out.bias"]
    assert torch.equal(bias, load_file(PRETRAINED_WEIGHTS_PATH)["out.bias"]) != expected


def test_degraded_views_do_not_define_the_domain(saved_model):
    stored_count = read_weights(saved_model.directory)[DOMAIN_KEY].any(dim=1).sum()
    assert stored_count == 2 * FRAME_COUNT


@pytest.mark.parametrize(("rgb", "expected"), [(SCENE.rgb, False), (0 * SCENE.rgb, True)], ids=["well-lit", "black"])
def test_depth_reaches_the_estimate_only_if_color_fails(run_pytorch, rgb, expected):
    outputs = run_pytorch(rgb, DEPTH_M)
    assert outputs["restored"].item() == expected
    assert (outputs["estimated_m"] != run_pytorch(rgb, 0 * DEPTH_M)["estimated_m"]).any() == expected


def test_export_takes_both_branches(export_path, run_pytorch):
    session = onnxruntime.InferenceSession(export_path)
    for rgb in (SCENE.rgb, SCENE.rgb // 8):
        (estimated_m,) = session.run(["estimated_m"], {"colour": rgb, "depth_m": DEPTH_M})
        np.testing.assert_allclose(estimated_m, run_pytorch(rgb, DEPTH_M)["estimated_m"], rtol=1e-3)


@pytest.mark.usefixtures("pytorch_backend")
def test_evaluation_in_the_dark_scores_the_estimate_from_rgb_alone(saved_model):
    data = write_dataset(Path("data"), train_count=0, val_count=1, parts=("depth", "masks"))
    evaluate = partial(depthfuse.evaluate, depthfuse.load(saved_model.directory), data, lighting="low", depth_unit="mm")
    assert evaluate()["rmse"] - evaluate(depth_source="estimated")["rmse"] == 0


def test_exported_branches_contain_no_local_path(export_path):
    assert export_path.read_bytes().count(str(Path(depthfuse.__file__).parent).encode()) == 0


def test_verification_detects_a_difference_in_the_restorer(saved_model, export_path, monkeypatch):
    monkeypatch.setattr(ColorRestorer, "render_images", lambda _, rgb, depth_m: rgb)
    with pytest.raises(depthfuse.DepthfuseError, match="differs from PyTorch"):
        verify_export(
            export_path.read_bytes(),
            saved_model,
            ExportVariant(saved_model.config.grid),
            {"ONNX Runtime": load_onnx_runtime_graph},
        )
