"""The commands' output, exit codes and error messages."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scenes import edit_json, generate_scene, load_image, save_image, write_dataset

import depthfuse

IMAGE = "photo.png"
DEPTH = "depth.png"


@pytest.fixture(autouse=True)
def write_image_and_depth(tmp_path):
    scene = generate_scene(1005)
    save_image(tmp_path / IMAGE, scene.rgb)
    save_image(tmp_path / DEPTH, scene.depth_mm)


def test_predict_writes_what_the_api_returns(run_command, trained_model_directory, model):
    exit_code, stdout, stderr = run_command(
        "predict", IMAGE, "--depth", DEPTH, "--model", trained_model_directory, "--json"
    )
    (result,) = json.loads(stdout)["results"]
    expected = model.predict(IMAGE, DEPTH)
    output_directory = Path("runs/predict")
    assert exit_code == 0
    assert "mm (assumed" in stderr
    assert result == json.loads((output_directory / "photo.json").read_text())
    assert result["depth_source"] == "measured"
    assert [item["label"] for item in result["objects"]] == [item.label for item in expected.objects]
    assert [item["distance_m"] for item in result["objects"]] == [item.distance_m for item in expected.objects]
    np.testing.assert_array_equal(load_image(output_directory / result["files"]["mask"]), expected.mask)
    np.testing.assert_array_equal(load_image(output_directory / result["files"]["depth"]), load_image(DEPTH))
    assert load_image(output_directory / result["files"]["overlay"]).shape[2] == 3


@pytest.mark.usefixtures("pytorch_backend")
def test_the_written_mask_has_the_users_class_ids(run_command, trained_model_directory):
    model_directory = shutil.copytree(trained_model_directory, Path("model"))
    edit_json(model_directory / "config.json", lambda config: config["architecture"]["mask_classes"][1].update(id=700))
    run_command("predict", IMAGE, "--depth", DEPTH, "--model", model_directory)
    assert set(load_image("runs/predict/photo_mask.png").ravel()) == {0, 700, 2}


@pytest.mark.usefixtures("pytorch_backend")
def test_markup_and_escape_codes_in_class_names_stay_text(run_command, trained_model_directory):
    config_path = shutil.copytree(trained_model_directory, Path("model")) / "config.json"
    edit_json(config_path, lambda config: config["architecture"]["box_classes"][0].update(name="[/red]\x1b[2J"))
    assert r"[/red]\x1b[2J" in run_command("predict", IMAGE, "--depth", DEPTH, "--model", "model").stdout


@pytest.mark.usefixtures("model")  # builds the graph
def test_predict_imports_no_pytorch_and_disables_telemetry(trained_model_directory):
    program = (
        "import atexit, os, sys; from depthfuse.cli.main import main; "
        "atexit.register(lambda: print({'torch', 'huggingface_hub', 'rerun'} & sys.modules.keys(), "
        "os.environ['ORT_DISABLE_TELEMETRY'], os.environ['HF_HUB_DISABLE_TELEMETRY'])); main()"
    )
    environment = {key: value for key, value in os.environ.items() if "TELEMETRY" not in key}
    command = [sys.executable, "-c", program, "predict", IMAGE, "--model", trained_model_directory]
    stdout = subprocess.check_output(command, env=environment, text=True)
    assert "estimated depth" in stdout
    assert stdout.splitlines()[-1] == "set() 1 1"


def test_an_invalid_file_in_a_directory_affects_no_other_result(run_command, trained_model_directory):
    data = write_dataset(Path("data"), train_count=4)
    (data / "images/train/1.png").write_bytes(b"\x89PNG")
    (data / "depth/train/2.png").unlink()
    exit_code, stdout, stderr = run_command(
        "predict", data / "images/train", "--depth", data / "depth/train", "--model", trained_model_directory, "--json"
    )
    report = json.loads(stdout)
    depth_sources = {Path(result["image"]).name: result["depth_source"] for result in report["results"]}
    assert depth_sources == {"0.png": "measured", "2.png": "estimated", "3.png": "measured"}
    assert exit_code == 2
    assert [Path(error["image"]).name for error in report["errors"]] == ["1.png"]
    assert "1.png is truncated" in stderr


def test_unpaired_depth_files_prevent_a_fallback_to_estimates(trained_model_directory):
    scene = generate_scene(0)
    for name in ("a_color.png", "b.jpg", "c.png"):
        save_image(Path("mixed", name), scene.rgb)
    for name in ("a_depth.png", "b.png", "d_depth.png"):
        save_image(Path("mixed", name), scene.depth_mm)
    save_image(Path("mixed/a_mask.png"), scene.mask)
    np.save("mixed/K.npy", np.eye(3))
    report = depthfuse.predict_files("mixed", model=trained_model_directory)
    assert [result["depth_source"] for result in report["results"]] == ["measured", "measured"]
    assert "d_depth.png has no image" in report["errors"][0]["error"]


def test_predict_overwrites_nothing(run_command, trained_model_directory):
    for name in ("a.png", "a.jpg"):
        save_image(Path("in", name), generate_scene(0).rgb)
    for _ in range(2):
        run_command("predict", "in", "--model", trained_model_directory)
    assert [len(list(Path("runs", name).iterdir())) for name in ("predict", "predict-2")] == [8, 8]
    assert run_command("predict", "in", "--model", trained_model_directory, "--out", "in").exit_code == 2
    assert len(list(Path("in").iterdir())) == 2


@pytest.mark.usefixtures("pytorch_backend")
def test_train_and_eval_each_print_one_json_document(run_command, scene_dataset, tiny_settings):
    set_flags = [part for key, value in tiny_settings.items() for part in ("--set", f"{key}={value}")]
    result = run_command("train", scene_dataset, "--epochs", 1, "--train-split", "train+val", "--json", *set_flags)
    report = json.loads(result.stdout)
    assert result.exit_code == 0
    assert report["training"]["steps"] == 8
    assert not report["scores"]["held_out"]
    scores = json.loads(run_command("eval", report["model"], scene_dataset, "--json").stdout)
    assert {type(scores[metric]) for metric in ("miou", "ap50", "ap", "delta1", "rel", "rmse")} == {float}


def test_eval_prints_each_class(run_command, trained_model_directory, scene_dataset):
    assert "near thing" in run_command("eval", trained_model_directory, scene_dataset).stdout


def test_recipes_are_listed_by_name(run_command):
    assert "fast" in [recipe["name"] for recipe in json.loads(run_command("recipes", "--json").stdout)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict missing.png --model MODEL", "missing.png does not exist"),
        ("predict photo.png --depth missing.png --model MODEL", "missing.png does not exist"),
        ("predict photo.png --depth wide.png --model MODEL", "wide.png is 50x10 and photo.png is 112x84"),
        ("predict photo.png --depth photo.png --model MODEL", "color image of depth"),
        ("predict depth.png --model MODEL", "like a depth map"),
        ("predict photo.png --model DATA", "has no config.json"),
        ("predict photo.png --model runs/missing", "no such directory"),
        ("predict DATA --model MODEL", "no color images"),
        ("predict photo.png --model MODEL --conf 40", "from 0 to 1"),
        ("predict photo.png --model MODEL --size big", "WxH"),
        ("predict photo.png --model MODEL --device tpu", "--device tpu"),
        ("predict photo.png --model MODEL --device cuda:99", "--device cpu"),
        ("predict photo.png --model MODEL --depth-source none", "--depth-source estimated"),
        ("predict photo.png --model MODEL --out photo.png", "is not overwritten"),
        ("eval MODEL DATA --split test", "Choose from: train, val"),
        ("train missing", "missing is not a directory"),
        ("train .", "has no image"),
        ("train DATA --task segmnt", "segment, detect, instance, depth"),
        ("train DATA --recipe slow", ", fast, "),
        ("train DATA --set speed=9", "batch_size"),
        ("train DATA --set batch_size", "KEY=VALUE"),
        ("train DATA --minutes 1 --epochs 1", "only one"),
        ("train DATA --minutes 0", "above 0"),
    ],
)
def test_invalid_input_exits_with_2_and_leaves_no_output(
    run_command, trained_model_directory, scene_dataset, arguments, message
):
    save_image(Path("wide.png"), np.full((10, 50), 1000, np.uint16))
    placeholders = {"MODEL": trained_model_directory, "DATA": scene_dataset}
    exit_code, stdout, stderr = run_command(*(placeholders.get(word, word) for word in arguments.split()))
    assert exit_code == 2
    assert stdout == ""
    assert message in stderr
    assert list(Path().glob("runs/*")) == []


def test_a_failed_backbone_download_explains_offline_use(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub"), "DEPTHFUSE_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "depthfuse", "predict", IMAGE]
    process = subprocess.run(command, env={**os.environ, **offline}, capture_output=True, text=True)
    assert process.returncode == 2
    assert "facebook/dinov2-small" in process.stderr
    assert "DEPTHFUSE_BACKBONE" in process.stderr
    assert "Traceback" not in process.stderr
    assert process.stderr.splitlines()[-1].startswith("Error: ")  # no library prints anything at exit
