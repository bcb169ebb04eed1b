"""The cameras, the depth origin and the box classes of a validated dataset, and the verdict of `check`."""

import math
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from dataset_writers import ValidatedDataset, write_file
from scenes import edit_json, save_image, write_dataset

import depthfuse
from depthfuse.io.calibration import read_calibration
from depthfuse.io.depth import write_depth


def write_camera(path, fx, fy):
    """Write a calibration for twice the resolution of the scenes."""
    return write_file(path, {"fx": fx, "fy": fy, "cx": 112, "cy": 84, "width": 224, "height": 168})


def test_focal_length_is_the_median_relative_to_the_image_size():
    root = write_dataset(Path("data"), parts=("masks",))
    write_camera(root / "images/train/camera.json", 180, 320)
    write_camera(root / "images/val/camera.json", 100, 100)
    assert ValidatedDataset(root).validation.statistics.focal_length == pytest.approx(240 / math.sqrt(224 * 168))


def test_focal_length_is_none_without_a_camera():
    root = write_dataset(Path("data"), parts=("masks",))
    assert ValidatedDataset(root).validation.statistics.focal_length is None


@pytest.mark.parametrize(("unit", "expected"), [(None, True), ("mm", False)])
def test_statistics_record_whether_the_unit_is_assumed(unit, expected):
    root = write_dataset(Path("data"), parts=("depth",))
    (root / "dataset.yaml").unlink()
    assert ValidatedDataset(root, unit=unit).validation.statistics.is_unit_assumed is expected


def test_per_frame_calibration_is_parsed_once(monkeypatch):
    dataset = ValidatedDataset(write_dataset(Path("data"), parts=("depth",)), unit="mm").dataset
    sample = replace(dataset.samples[0], camera=str(write_camera("0.json", 200, 200)))
    spy = Mock(wraps=read_calibration)
    monkeypatch.setattr("depthfuse.datasets.dataset.read_calibration", spy)
    dataset.read(sample)
    assert spy.call_count == 1


def test_16_bit_images_of_all_splits_have_one_scale():
    root = write_dataset(Path("data"), train_count=1, val_count=1, parts=("masks",))
    for split, max_value in (("train", 4095), ("val", 600)):
        image = np.full((84, 112), 500, np.uint16)
        image[-1] = max_value
        save_image(root / f"images/{split}/0.png", image)
    assert [frame.rgb[0, 0, 0] for frame in ValidatedDataset(root).read_frames()] == [31, 31]


def test_estimated_depth_is_not_ground_truth():
    root = write_dataset(Path("data"), parts=("depth",))
    path, _ = write_depth(root / "depth/train/0", np.full((84, 112), 2, np.float32), "estimated")
    assert f"{path} contains estimated depth" in ValidatedDataset(root, unit="mm").errors


@pytest.fixture
def void_box_dataset():
    root = write_dataset(Path("data"), parts=("annotations",))
    (root / "classes.txt").unlink()
    for path in root.glob("annotations/*"):
        edit_json(path, lambda coco: coco["categories"][0].update(name="unlabeled"))
    return ValidatedDataset(root)


def test_void_named_box_class_is_not_a_class(void_box_dataset):
    assert [name for _, name in void_box_dataset.box_classes] == ["near thing"]


def test_boxes_of_a_void_named_class_are_omitted(void_box_dataset):
    assert void_box_dataset.read_frames()[0].boxes.class_indices.tolist() == [0]


def test_too_many_box_classes_are_refused_before_the_images_are_read(monkeypatch):
    root = write_dataset(Path("data"), val_count=0, parts=("annotations",))
    coco = {
        "categories": [{"id": index, "name": f"part {index}"} for index in range(5000)],
        "annotations": [{"image_id": index % 3, "category_id": index, "bbox": [1, 1, 9, 9]} for index in range(5000)],
    }
    edit_json(root / "annotations/train.json", lambda document: document.update(coco))
    monkeypatch.delattr("depthfuse.datasets.validation.checks.compute_statistics")
    assert "5,000 classes, over the limit of 2,000" in ValidatedDataset(root).errors


@pytest.mark.parametrize(
    ("parts", "options", "expected_ending"),
    [
        (("depth",), {}, "Tasks with labels: depth. Tasks without labels: segment, detect, instance."),
        (("masks", "annotations"), {"task": "detect"}, "Tasks with labels: detect."),
    ],
)
def test_summary_names_the_tasks_with_labels(parts, options, expected_ending):
    report = depthfuse.check(write_dataset(Path("data"), parts=parts), depth_unit="mm", **options)
    assert report["verdict"].endswith(expected_ending)
