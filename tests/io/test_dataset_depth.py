"""The unit and the alignment that `predict` takes from the dataset that contains a depth file."""

import json
from pathlib import Path

import numpy as np
import pytest
from dataset_writers import write_file
from scenes import save_image

from depthfuse.io.calibration import read_calibration
from depthfuse.io.dataset_depth import DatasetDepthLookup, DatasetFileError
from depthfuse.io.depth import write_depth
from depthfuse.io.depth_units import DepthFormat

BOP_MATRIX = [50, 0, 32, 0, 50, 24, 0, 0, 1]


def resolve_format(depth_path, unit=None, camera=None):
    calibration = None if camera is None else read_calibration(camera)
    return DatasetDepthLookup(DepthFormat(unit), calibration).resolve_format(Path(depth_path))


@pytest.mark.parametrize(
    ("keys", "depth_path", "expected_unit"),
    [
        ("", "data/0.png", "0.8mm"),
        ("", "data/depth/val/0.png", "0.8mm"),
        ("", "data/train/monday/left/depth/0.png", "0.8mm"),
        ("depth: range", "data/range/0.png", "0.8mm"),
        ("depth: 'cam/{split}/{name}_z.png'", "data/cam/val/0_z.png", "0.8mm"),
        ("train: monday/images", "data/monday/depth/0.png", "0.8mm"),
        ("train: images/train", "data/depth/train/0.png", "0.8mm"),
        ("path: /absent/directory", "data/depth/0.png", "0.8mm"),
        ("depth: range", "data/depth/0.png", None),
        ("depth: none", "data/depth/0.png", None),
        ("train: monday/images", "data/capture/depth/0.png", None),
        ("path: ../other", "data/depth/0.png", None),
        ("", "data/runs/depth/0.png", None),
        ("", "data/home/downloads/capture/depth/0.png", None),
        ("", "other/depth/0.png", None),
    ],
)
def test_dataset_yaml_applies_only_to_the_files_that_it_describes(keys, depth_path, expected_unit):
    write_file("data/dataset.yaml", f"depth_unit: 0.8mm\n{keys}")
    Path("other").mkdir()
    assert resolve_format(depth_path).unit == expected_unit


@pytest.mark.parametrize(("name", "expected_unit"), [("0.png", "1/256m"), ("0.npy", "m")])
def test_ultralytics_depth_scale_is_the_steps_per_meter_of_png_files(name, expected_unit):
    write_file("data/data.yaml", "names: [cup]\ndepth_scale: 256")
    assert resolve_format(f"data/depth/val/{name}").unit == expected_unit


def test_each_bop_frame_has_its_own_unit_and_is_aligned():
    entries = {0: {"cam_K": BOP_MATRIX, "depth_scale": 0.1}, 12: {"cam_K": BOP_MATRIX, "depth_scale": 0.5}}
    write_file("scene/scene_camera.json", json.dumps(entries))
    assert resolve_format("scene/depth/000012.png") == DepthFormat("0.5mm", is_aligned=True)


@pytest.mark.parametrize(("dtype", "expected_unit"), [(np.uint16, "0.25mm"), (np.float32, None)])
def test_depth_scale_of_the_camera_file_applies_only_to_integers(dtype, expected_unit):
    write_file("camera.json", json.dumps({"fov": 69, "depth_scale": 0.00025}))
    np.save("0.npy", np.ones((4, 4), dtype))
    assert resolve_format("0.npy").unit == expected_unit


def test_camera_file_in_a_calibration_directory_states_the_unit():
    write_file("calibration/camera.json", json.dumps({"fov": 69, "depth_unit": "cm"}))
    assert resolve_format("depth/0.png").unit == "cm"


def test_unit_of_the_camera_option_takes_precedence_over_the_camera_file():
    write_file("camera.json", json.dumps({"fov": 69, "depth_unit": "cm"}))
    assert resolve_format("depth/0.png", camera={"fov": 69, "depth_unit": "mm"}).unit is None


def test_unit_option_takes_precedence_and_keeps_the_alignment():
    write_file("dataset.yaml", "depth_unit: cm\naligned: true")
    assert resolve_format("depth/0.png", unit="mm") == DepthFormat("mm", is_aligned=True)


def test_only_a_file_that_depthfuse_wrote_keeps_its_own_unit():
    write_file("dataset.yaml", "depth_unit: cm")
    write_depth(Path("a_depth"), np.ones((4, 4), np.float32))
    save_image(Path("b_depth.png"), np.ones((4, 4), np.uint16))
    assert [resolve_format(name).unit for name in ("a_depth.png", "b_depth.png")] == [None, "cm"]


@pytest.mark.parametrize("name", ["data.yaml", "camera.json"])
def test_unrelated_file_of_another_tool_is_ignored(name):
    write_file(name, "- [unclosed")
    assert resolve_format("depth/0.png") == DepthFormat()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("depth_unit: 1000", "ambiguous"),
        ("depth_unit: [mm]", "is invalid"),
        ("depth_scale: 1000", "meaning differs"),
        ("aligned: maybe", "true or false"),
        ("depth_unit: mm\ndepth: {a: b}", "is invalid"),
    ],
)
def test_invalid_key_names_its_file(text, message):
    write_file("dataset.yaml", text)
    with pytest.raises(DatasetFileError, match=rf"dataset\.yaml.*{message}"):
        resolve_format("depth/0.png")


def test_nested_datasets_with_different_units_are_an_error():
    write_file("dataset.yaml", "depth_unit: cm")
    write_file("export/dataset.yaml", "depth_unit: mm")
    with pytest.raises(DatasetFileError, match=r"unit mm, but .* states cm"):
        resolve_format("export/depth/0.png")
