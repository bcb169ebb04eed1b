"""Instance-id images that dataset.yaml names."""

import math
from pathlib import Path

import numpy as np
import pytest
from dataset_writers import ValidatedDataset, expand_masks, write_file
from scenes import save_image

from depthfuse import DepthfuseError
from depthfuse.datasets.config import DatasetReadOptions
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.loader import open_dataset
from depthfuse.structures import IGNORE_INDEX

ONE_CLASS = "classes: [apple]"
THREE_CLASSES = "classes: [background, apple, pear]"
DIVISOR = f"{THREE_CLASSES}\ninstance_divisor: 1000"
PEAR_INDEX = 1  # among the box classes, if there is an apple


def create_stripes(values, dtype=np.uint16):
    """Return a 30-pixel-high image with a vertical stripe of 10 pixels for each value."""
    return np.array([values], dtype).repeat(30, axis=0).repeat(10, axis=1)


def open_stripes(values, config, mask_values=None, dtype=np.uint16, **options):
    """Write and validate a dataset of one image, whose instance-id image has four stripes."""
    save_image(Path("data/images/1.png"), np.zeros((30, 40, 3), np.uint8))
    save_image(Path("data/ids/1.png"), create_stripes(values, dtype))
    if mask_values:
        save_image(Path("data/masks/1.png"), create_stripes(mask_values, np.uint8))
    write_file("data/dataset.yaml", f"instances: ids\n{config}\n")
    return ValidatedDataset("data", **options)


def test_each_id_is_one_mask():
    (frame,) = open_stripes([7, 0, 300, 7], ONE_CLASS).read_frames()
    np.testing.assert_array_equal(expand_masks(frame), [create_stripes([1, 0, 0, 1]), create_stripes([0, 0, 1, 0])])


def test_each_id_has_a_box():
    (frame,) = open_stripes([0, 1, 2, 2], ONE_CLASS).read_frames()
    assert frame.boxes.boxes_xyxy.tolist() == [[10, 0, 20, 30], [20, 0, 40, 30]]


def test_each_color_but_black_is_one_mask():
    (frame,) = open_stripes([(9, 0, 0), (0, 0, 0), (0, 9, 0), (9, 0, 0)], ONE_CLASS, dtype=np.uint8).read_frames()
    np.testing.assert_array_equal(expand_masks(frame), [create_stripes([1, 0, 0, 1]), create_stripes([0, 0, 1, 0])])


def test_objects_give_the_semantic_mask():
    (frame,) = open_stripes([0, 1, 2, 255], f"{ONE_CLASS}\nvoid: 255").read_frames()
    np.testing.assert_array_equal(frame.mask, create_stripes([0, 1, 1, IGNORE_INDEX], int))


def test_all_tasks_are_selected():
    assert open_stripes([0, 1, 2, 2], ONE_CLASS).validation.tasks == ("segment", "detect", "instance")


def test_255_is_an_object_without_void():
    (frame,) = open_stripes([0, 1, 2, 255], f"{ONE_CLASS}\nvoid: none").read_frames()
    assert len(frame.boxes.masks) == 3


def test_divisor_gives_the_class():
    (frame,) = open_stripes([0, 1000, 2000, 2001], DIVISOR).read_frames()
    assert frame.boxes.class_indices.tolist() == [0, PEAR_INDEX, PEAR_INDEX]


def test_value_below_the_divisor_is_a_crowd_if_its_class_has_objects():
    (frame,) = open_stripes([0, 1, 2, 2000], DIVISOR).read_frames()
    assert frame.boxes.is_crowd.tolist() == [True, False]


def test_crowd_remains_if_0_is_void():
    (frame,) = open_stripes([0, 2, 2, 2000], f"{DIVISOR}\nvoid: 0", tasks=("detect",)).read_frames()
    assert frame.boxes.is_crowd.tolist() == [True, False]


def test_value_below_the_divisor_may_be_an_unlisted_class():
    (frame,) = open_stripes([7, 7, 26000, 26001], "classes: {26: car}\ninstance_divisor: 1000").read_frames()
    assert frame.boxes.is_crowd.tolist() == [False, False]


@pytest.mark.parametrize(("values", "is_warned"), [([1, 1, 2, 3], True), ([0, 1, 2, 3], False)])
def test_background_other_than_0_causes_a_warning(values, is_warned):
    assert ("its background is read as an object" in open_stripes(values, ONE_CLASS).warnings) == is_warned


def test_opening_stops_at_the_deadline(monkeypatch):
    open_stripes([0, 1, 2, 3], ONE_CLASS)
    monkeypatch.setattr("depthfuse.datasets.reading_progress._MIN_FRAMES_FOR_TIME_ESTIMATE", 1)
    with pytest.raises(DepthfuseError, match="Increase --minutes"):
        open_dataset("data", DatasetReadOptions(deadline=-math.inf), Diagnostics())


@pytest.mark.parametrize("tasks", [(), ("detect", "instance")])
def test_semantic_mask_gives_the_class(tasks):
    (frame,) = open_stripes([0, 1, 2, 3], THREE_CLASSES, mask_values=[0, 2, 1, 2], tasks=tasks).read_frames()
    assert frame.boxes.class_indices.tolist() == [PEAR_INDEX, 0, PEAR_INDEX]


def test_id_on_the_background_or_on_void_is_no_object():
    (frame,) = open_stripes([1, 2, 3, 255], THREE_CLASSES, mask_values=[0, 1, 2, 255]).read_frames()
    assert len(frame.boxes.masks) == 2


def test_id_that_covers_two_classes_causes_a_warning():
    assert "covers several classes" in open_stripes([0, 1, 1, 1], THREE_CLASSES, mask_values=[0, 1, 2, 2]).warnings


@pytest.mark.parametrize(
    ("values", "config", "expected_message"),
    [
        ([0, 1, 2, 3], "", "nothing gives each object's class"),
        ([0, 1, 2, 3], THREE_CLASSES, "nothing gives each object's class"),
        ([0, 1, 2, 255], ONE_CLASS, "has the value 255, which may be an object"),
        ([0, 1000, 1001, 3000], DIVISOR, "has the value 3000 of the class id 3"),
        ([0, 1, 2, 2], DIVISOR, "contain no object"),
        ([0, 1, 2, 1001], "classes: [apple, pear]\ninstance_divisor: 1000", "apple has the id 0, which cannot"),
    ],
)
def test_undetermined_classes_are_an_error(values, config, expected_message):
    assert expected_message in open_stripes(values, config).errors


def test_annotation_files_beside_them_are_an_error():
    write_file("data/labels/1.txt", "0 0.5 0.5 0.2 0.2\n")
    assert "Add `annotations: none`" in open_stripes([0, 1, 2, 3], ONE_CLASS).errors
