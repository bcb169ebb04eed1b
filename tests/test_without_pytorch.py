"""The commands in a process that cannot import the extras `train` and `formats`, with an empty cache."""

import json
import os
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import tifffile
from scenes import generate_scene, load_image, save_image

BLOCK_IMPORTS = """
import sys
sys.modules.update(dict.fromkeys(["torch", "torchvision", "timm", "lightning", "onnxscript", "onnx_ir", "sklearn"]))
sys.modules.update(dict.fromkeys(["h5py", "imagecodecs", "matplotlib", "scipy", "skimage"]))
"""


def run_script(script, *arguments):
    command = [sys.executable, "-c", BLOCK_IMPORTS + script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, "DEPTHFUSE_CACHE": "cache"})


def run_depthfuse(*arguments):
    return run_script("from depthfuse.cli.main import main; main()", *arguments)


def read_report(*arguments):
    """Return the JSON report of a command that must succeed."""
    result = run_depthfuse(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_a_copied_model_predicts_the_same_mask(trained_model_directory, model, tiny_backbone, monkeypatch):
    monkeypatch.setenv("DEPTHFUSE_BACKBONE", str(tiny_backbone))
    shutil.copytree(trained_model_directory / "model", "copy")
    rgb = generate_scene(1000).rgb
    read_report("predict", save_image(Path("image.png"), rgb), "--model", "copy", "--out", "results")
    expected_path = model.predict(rgb).save("expected")["mask"]
    np.testing.assert_array_equal(load_image("results/image_mask.png"), load_image(expected_path))


def test_eval_scores_a_trained_model(trained_model_directory, scene_dataset):
    assert read_report("eval", trained_model_directory, scene_dataset, "--depth-unit", "mm")["frames"] == 12


def test_check_accepts_a_dataset(scene_dataset):
    assert read_report("check", scene_dataset, "--depth-unit", "mm")["ok"]


@pytest.mark.usefixtures("real_backbone")
def test_demo_runs_the_default_model():
    assert read_report("demo")["frames"] == 1


@pytest.mark.usefixtures("real_backbone")
def test_extract_selects_frames():
    Path("frames").mkdir()
    for seed in range(4):
        save_image(Path(f"frames/{seed}.png"), generate_scene(seed).rgb)
    assert read_report("extract", "frames", "--frames", 2)["frames"] == 2


@pytest.mark.parametrize(
    "arguments", [["train", "data"], ["compare", "data"], ["export", "indoor"], ["demo", "--device", "cuda"]], ids=str
)
def test_a_command_that_requires_pytorch_names_the_extra(arguments):
    assert run_depthfuse(*arguments).stderr.endswith('Run `pip install "depthfuse[train]"`.\n')


def test_all_public_names_can_be_imported():
    assert run_script("from depthfuse import *").stderr == ""


def test_common_tiff_files_are_read():
    values = np.random.default_rng(0).uniform(1, 9000, (20, 30))
    variants = [
        *product(["uint16", "float32", "float64"], ["lzw", "zlib"], [False, True]),
        *product(["uint16", "float16", "float32"], [None, "packbits", "zstd", "lzma"], [False]),
        *product(["uint16"], ["zstd", "lzma"], [True]),
    ]
    for index, (dtype, compression, predictor) in enumerate(variants):
        tifffile.imwrite(f"{index}.tif", values.astype(dtype), compression=compression, predictor=predictor)
    script = (
        "import numpy; from depthfuse.io.depth_files import read_raw_values\n"
        f"numpy.save('actual', [read_raw_values(f'{{index}}.tif') for index in range({len(variants)})])"
    )
    assert run_script(script).stderr == ""
    np.testing.assert_array_equal(np.load("actual.npy"), [values.astype(dtype) for dtype, _, _ in variants])


def test_an_uncommon_tiff_file_names_the_extra():
    tifffile.imwrite("depth.tif", np.ones((20, 30), np.float16), compression="lzw")
    result = run_script("import depthfuse; depthfuse.read_depth('depth.tif', unit='m')")
    assert result.stderr.endswith('Run `pip install "depthfuse[formats]"`.\n')


def test_a_matlab_dataset_names_the_extra():
    Path("data").mkdir()
    for name in ("nyu_depth_v2_labeled.mat", "splits.mat", "classMapping40.mat"):
        Path("data", name).touch()
    assert "depthfuse[formats]" in run_depthfuse("check", "data").stdout
