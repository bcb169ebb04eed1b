"""Detecting data leakage: images that are in two splits, and the digests of training frames."""

import hashlib
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from dataset_writers import ValidatedDataset, write_images
from scenes import generate_scene, save_image, write_dataset

from depthfuse.comparison.training_duplicates import find_training_duplicates
from depthfuse.datasets.dataset import Dataset, Sample


@pytest.mark.parametrize(
    ("file_name", "size"),
    [("1.png", (448, 336)), ("1.jpg", (448, 336)), ("1.png", (336, 252))],
    ids=["identical", "recompressed", "resized"],
)
def test_duplicate_of_a_val_image_is_excluded_from_training(file_name, size):
    root = write_dataset(Path("data"), train_count=12, parts=("masks",))
    image = cv2.GaussianBlur(generate_scene(7, 448, 336).rgb, (0, 0), 2)
    save_image(root / "images/train/7.png", image)
    (root / "images/val/1.png").unlink()
    duplicate_path = save_image(root / "images/val" / file_name, cv2.resize(image, size, interpolation=cv2.INTER_AREA))

    validated = ValidatedDataset(root)
    assert f"7.png is the same image as {duplicate_path}" in validated.warnings
    validation = validated.validation
    excluded_samples = validation.select_frames(~validation.is_train & ~validation.is_validation).samples
    assert [sample.name for sample in excluded_samples] == ["7.png"]
    assert validation.is_held_out


def test_fixed_camera_with_a_small_moving_object_has_no_duplicates():
    for index in range(12):
        mask = np.zeros((480, 640), np.uint8)
        mask[200:206, 50 * index : 50 * index + 6] = 1
        image = np.full((480, 640, 3), 90, np.uint8)
        image[mask == 1] = 200
        split = "val" if index % 3 else "train"
        save_image(Path(f"data/images/{split}/{index}.png"), image)
        save_image(Path(f"data/masks/{split}/{index}.png"), mask)
    assert ValidatedDataset("data").validation.duplicates == []


def test_val_that_copies_train_is_used_but_is_not_held_out():
    root = write_dataset(Path("data"), val_count=0, parts=("masks",))
    for directory in ("images", "masks"):
        shutil.copytree(root / directory / "train", root / directory / "val")
    validation = ValidatedDataset(root).validation
    assert len(validation.duplicates) == 3
    assert validation.is_train.sum() == 3
    assert not validation.is_held_out


def test_digest_distinguishes_images_of_equal_name_and_file_size():
    first, second = (
        ValidatedDataset(write_images(root, "rgb/0.bmp", "depth/0.png", frames=[("", index)])).dataset
        for index, root in enumerate(("monday", "tuesday"))
    )
    digests = first.compute_frame_digests()
    assert first.contains_any_digest(digests)
    assert not second.contains_any_digest(digests)


def test_content_digest_matches_a_renamed_image():
    root = write_dataset(Path("data"), parts=("masks",))
    digests = ValidatedDataset(root).dataset.select_splits(["train"]).compute_content_digests()
    shutil.copy(root / "images/train/2.png", root / "images/val/0.png")
    assert ValidatedDataset(root).dataset.select_splits(["val"]).contains_any_digest(digests)


def test_content_digest_distinguishes_images_that_differ_only_in_a_corner():
    image = np.zeros((200, 200, 3), np.uint8)
    first = Dataset(Path(), "", (Sample("train", str(save_image(Path("0.bmp"), image))),))
    image[0, 0] = 1
    second = Dataset(Path(), "", (Sample("val", str(save_image(Path("1.bmp"), image))),))
    assert not second.contains_any_digest(first.compute_content_digests())


def test_named_digest_keeps_the_definition_that_saved_models_use():
    Path("a.png").write_bytes(b"12345678")
    dataset = Dataset(Path(), "", (Sample("train", "a.png"),))
    assert dataset.compute_frame_digests() == [hashlib.sha256(b"a.png 85678").hexdigest()[:12]]


@pytest.mark.parametrize("file_name", ["1.png", "1.jpg"], ids=["renamed", "recompressed"])
def test_comparison_finds_a_training_image_in_the_scored_split(file_name):
    root = write_dataset(Path("data"), val_count=0, parts=("masks",))
    image = cv2.GaussianBlur(generate_scene(7, 448, 336).rgb, (0, 0), 2)
    save_image(root / "images/train/2.png", image)
    validation = ValidatedDataset(root).validation
    paths = [save_image(Path("test/0.png"), generate_scene(99).rgb), save_image(Path("test", file_name), image)]
    scored = Dataset(Path(), "", tuple(Sample("test", str(path)) for path in paths))
    assert find_training_duplicates(scored, validation.dataset, validation.statistics, threads=1) == {1}
