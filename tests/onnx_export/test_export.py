"""Tests of `export`, for a model that was trained on RGB-D frames and one that was trained on RGB-only images."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from export_example import run_documented_example
from scenes import generate_scene, generate_unfamiliar_image, write_dataset

import depthfuse
from depthfuse.inference.backends import EMPTY_DEPTH
from depthfuse.inference.backends.onnx_runtime import load_onnx_runtime_graph
from depthfuse.onnx_export.graph_rewrites import embed_grid_selection


@pytest.fixture(scope="module")
def export_report(trained_model_directory, tmp_path_factory):
    return depthfuse.export(trained_model_directory, openvino=True, out=tmp_path_factory.mktemp("export"))


@pytest.fixture
def export_path(export_report):
    """Return a copy of the exported file, as model.onnx in the working directory."""
    return Path(shutil.copy(export_report["file"], "model.onnx"))


@pytest.fixture(scope="module")
def fp32_model(trained_model_directory):
    return depthfuse.load(trained_model_directory, precision="fp32")


@pytest.fixture(scope="module")
def rgb_only_directory(trained_model_directory, tiny_settings, tmp_path_factory):
    """Return the directory of a model that was trained without depth, with a frozen depth head from `init`."""
    dataset = write_dataset(tmp_path_factory.mktemp("rgb"), train_count=8, parts=("masks", "annotations"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("depthfuse.training.validation.validate_model", lambda *_, **__: None)
        report = depthfuse.train(
            dataset,
            init=trained_model_directory,
            settings={**tiny_settings, "steps": 5},
            device="cpu",
            out=tmp_path_factory.mktemp("run"),
        )
    return Path(report["model"])


@pytest.fixture(scope="module")
def rgb_only_report(rgb_only_directory, tmp_path_factory):
    return depthfuse.export(rgb_only_directory, out=tmp_path_factory.mktemp("export"))


@pytest.fixture(scope="module")
def int8_path(trained_model_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "new/int8.onnx"
    depthfuse.export(trained_model_directory, precision="int8", out=path)
    return path


@pytest.fixture(scope="module")
def static_path(trained_model_directory, tmp_path_factory):
    options = {"precision": "fp16", "static": True, "image_size": (200, 90)}
    return Path(depthfuse.export(trained_model_directory, out=tmp_path_factory.mktemp("export"), **options)["file"])


@pytest.mark.parametrize("size", [(640, 480), (848, 480), (1242, 375), (90, 200)])
def test_documented_example_equals_predict(export_path, fp32_model, size):
    scene = generate_scene(0, *size)
    expected = fp32_model.predict(scene.rgb, scene.depth_mm, depth_unit="mm", conf=0)
    variables = run_documented_example(scene.rgb, scene.depth_mm)
    assert (variables["outputs"]["mask"] != expected.mask).mean() < 1e-4
    np.testing.assert_allclose(variables["outputs"]["corners"], [item.box for item in expected.objects], atol=0.02)
    assert variables["box_names"] == expected.box_classes


def test_outputs_keep_the_order_of_release_0_7(export_report):
    assert export_report["outputs"] == ["mask", "corners", "classes", "scores", "estimated_m"]


def test_metadata_names_the_mask_classes(export_path, fp32_model):
    metadata = {entry.key: entry.value for entry in onnx.load(export_path).metadata_props}
    assert json.loads(metadata["mask_classes"]) == fp32_model.mask_classes


def test_non_finite_and_negative_depth_is_invalid(export_path):
    scene = generate_scene(0)
    run_graph = load_onnx_runtime_graph(export_path.read_bytes())
    depth_m = scene.depth_mm.astype(np.float32) / 1000
    depth_m[:40] = 0
    expected = run_graph({"colour": scene.rgb, "depth_m": depth_m})
    depth_m[:40] = np.repeat([np.nan, np.inf, -np.inf, -1], 10)[:, None]
    np.testing.assert_equal(run_graph({"colour": scene.rgb, "depth_m": depth_m}), expected)


@pytest.mark.parametrize("fixture_name", ["export_path", "int8_path", "static_path"])
def test_file_has_only_standard_operators(fixture_name, request):
    onnx_model = onnx.load(request.getfixturevalue(fixture_name))
    onnx.checker.check_model(onnx_model)  # rejects a node of a domain that is not imported
    assert [opset.domain for opset in onnx_model.opset_import] == [""]


def test_int8_file_predicts_like_its_model(int8_path, trained_model_directory):
    rgb = generate_scene(0).rgb
    exported_model = depthfuse.load(int8_path)
    expected_mask = depthfuse.load(trained_model_directory, precision="int8").predict(rgb).mask
    assert exported_model.precision == "int8"
    assert np.mean(exported_model.predict(rgb).mask != expected_mask) < 0.005


def test_static_file_pads_the_objects_of_predict(static_path, fp32_model):
    scene = generate_scene(0, 200, 90)
    objects = fp32_model.predict(scene.rgb, scene.depth_mm, depth_unit="mm", conf=0).objects
    inputs = {"colour": scene.rgb, "depth_m": scene.depth_mm.astype(np.float32) / 1000}
    scores, count = onnxruntime.InferenceSession(static_path).run(["scores", "count"], inputs)
    np.testing.assert_allclose(scores, np.pad([item.score for item in objects], (0, 100 - len(objects))), atol=0.01)
    assert count == np.count_nonzero(scores)


def test_static_file_is_rejected_as_a_model(static_path):
    with pytest.raises(depthfuse.DepthfuseError, match="was exported with"):
        depthfuse.load(static_path)


def test_existing_file_is_not_replaced(trained_model_directory):
    Path("model.onnx").write_text("earlier")
    with pytest.raises(depthfuse.DepthfuseError, match="exists already"):
        depthfuse.export(trained_model_directory, out="model.onnx")
    assert Path("model.onnx").read_text() == "earlier"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--image-size", "640x480"], "Add --static"),
        (["--static", "--image-size", "0x480"], "--image-size 0x480 is invalid"),
        (["--precision", "int4"], "int4"),
    ],
)
def test_invalid_variant_is_rejected(trained_model_directory, run_command, flags, message):
    result = run_command("export", trained_model_directory, *flags)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize("output_name", ["mask", "scores", "corners", "estimated_m"])
def test_openvino_agrees_with_pytorch(export_report, output_name):
    assert export_report["openvino_differences"][output_name] < 0.002


def test_exported_estimate_equals_predict_within_the_domain(export_path, fp32_model):
    rgb = generate_scene(0).rgb
    outputs = load_onnx_runtime_graph(export_path.read_bytes())({"colour": rgb, "depth_m": EMPTY_DEPTH})
    np.testing.assert_allclose(outputs["estimated_m"], fp32_model.predict(rgb).depth, rtol=1e-3)


def test_exported_estimate_is_invalid_outside_the_domain(export_path):
    inputs = {"colour": generate_unfamiliar_image(), "depth_m": EMPTY_DEPTH}
    assert not load_onnx_runtime_graph(export_path.read_bytes())(inputs)["estimated_m"].any()


def test_loaded_export_gives_relative_depth_outside_the_domain(export_path, fp32_model):
    prediction = depthfuse.load(export_path).predict(generate_unfamiliar_image())
    assert prediction.depth_source == "relative"
    np.testing.assert_allclose(prediction.depth, fp32_model.predict(generate_unfamiliar_image()).depth, rtol=1e-3)


def test_exported_file_contains_no_local_path(export_path, trained_model_directory):
    content = export_path.read_bytes()
    assert str(trained_model_directory.parent).encode() not in content
    assert str(Path(depthfuse.__file__).parent).encode() not in content


def test_exported_file_has_the_metrics_of_its_model(export_path, fp32_model, scene_dataset):
    actual = depthfuse.evaluate(export_path, scene_dataset)
    expected = depthfuse.evaluate(fp32_model, scene_dataset)
    for metric in ("miou", "ap", "rel"):
        assert actual[metric] == pytest.approx(expected[metric], abs=1e-4), metric


def test_exported_file_recognizes_its_training_frames(export_path, scene_dataset):
    assert not depthfuse.evaluate(export_path, scene_dataset, split="train", task="depth")["held_out"]


def test_exported_file_keeps_the_suggested_threshold(export_path, fp32_model):
    assert depthfuse.load(export_path).suggested_conf == fp32_model.suggested_conf


def test_exported_file_cannot_be_exported_again(export_path):
    with pytest.raises(depthfuse.DepthfuseError, match="run directory"):
        depthfuse.export(export_path)


def test_truncated_exported_file_is_rejected(export_path):
    export_path.write_bytes(export_path.read_bytes()[:9999])
    with pytest.raises(depthfuse.DepthfuseError, match="is truncated"):
        depthfuse.load(export_path)


def test_export_that_differs_from_pytorch_is_not_written(trained_model_directory, monkeypatch, run_command):
    def embed_wrong_grid(graph, grid):
        embed_grid_selection(graph, (3, 4))

    monkeypatch.setattr("depthfuse.onnx_export.standalone_model.embed_grid_selection", embed_wrong_grid)
    result = run_command("export", trained_model_directory, "--out", "exported")
    assert result.exit_code == 2
    assert "differs from PyTorch's" in result.stderr
    assert not Path("exported").exists()


def test_rgb_only_export_has_no_depth_output(rgb_only_report):
    assert depthfuse.load(rgb_only_report["file"]).config.architecture.depth_head == "borrowed"
    assert rgb_only_report["outputs"] == ["mask", "corners", "classes", "scores"]


def test_rgb_only_export_has_no_depth_input(rgb_only_report):
    assert rgb_only_report["inputs"] == ["colour"]


def test_rgb_only_export_equals_predict(rgb_only_directory, rgb_only_report):
    rgb = generate_scene(0).rgb
    expected = depthfuse.load(rgb_only_directory, precision="fp32").predict(rgb, conf=0)
    shutil.copy(rgb_only_report["file"], "model.onnx")
    outputs = run_documented_example(rgb, generate_scene(0).depth_mm)["outputs"]
    assert (outputs["mask"] != expected.mask).mean() < 1e-3
    np.testing.assert_allclose(outputs["corners"], [item.box for item in expected.objects], atol=0.02)


def test_loaded_rgb_only_export_ignores_measured_depth(rgb_only_report):
    scene = generate_scene(0)
    model = depthfuse.load(rgb_only_report["file"])
    with_depth = model.predict(scene.rgb, scene.depth_mm, depth_unit="mm", conf=0)
    without_depth = model.predict(scene.rgb, conf=0)
    np.testing.assert_array_equal(with_depth.mask, without_depth.mask)
    assert [item.score for item in with_depth.objects] == [item.score for item in without_depth.objects]
