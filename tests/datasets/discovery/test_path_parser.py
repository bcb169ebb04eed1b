"""Which directory names are splits."""

import numpy as np
import pytest
from dataset_writers import ValidatedDataset, write_images
from scenes import generate_scene


@pytest.fixture
def room_dataset():
    rooms = [("train_station", 0), ("hall", 1), ("test_lab", 2)]
    return write_images("data", "{split}/rgb/0.png", "{split}/depth/0.png", frames=rooms)


def test_siblings_of_train_are_splits():
    frames = [("train", 0), ("extra", 1), ("train2", 2)]
    root = write_images("data", "images/{split}/f{index}.png", "depth/{split}/f{index}.png", frames=frames)
    assert ValidatedDataset(root).dataset.splits == ["train", "extra", "train2"]


def test_split_word_in_a_sequence_name_is_not_a_split(room_dataset):
    assert ValidatedDataset(room_dataset).validation.is_auto_split


def test_sequence_can_be_requested_as_a_split(room_dataset):
    result = ValidatedDataset(room_dataset, "hall", extra_split_names=("hall",))
    assert result.validation.is_train.sum() == 1


@pytest.mark.parametrize("split", ["train_real", "color_test", "vis"])
def test_requested_split_overrides_the_words_in_its_name(split):
    patterns = [f"{directory}/{{split}}/f{{index}}.png" for directory in ("images", "depth", "masks")]
    root = write_images("data", *patterns, frames=[("train", 0), ("val", 1), (split, 2)])
    result = ValidatedDataset(root, split, splits=(split,))
    train_dataset = result.validation.select_frames(result.validation.is_train)
    assert [sample.name for sample in train_dataset.samples] == ["f2.png"]
    np.testing.assert_array_equal(result.read_frame("f2").mask, generate_scene(2).mask)
