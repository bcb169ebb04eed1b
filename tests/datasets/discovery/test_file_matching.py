"""Matching of files to images: unmatched files, sequences, splits and the copies in an export."""

import re
from pathlib import Path

import numpy as np
import pytest
from dataset_writers import (
    FRAMES,
    SPLIT_INDICES,
    ValidatedDataset,
    build_coco,
    build_yolo,
    write_annotations,
    write_file,
    write_images,
)
from scenes import generate_scene, save_image

EXPORT_STEM = "f{index}_png.rf.aaaaaaaa"
EXPECTED_SPLITS = [split for split, _ in FRAMES]


def list_unsplit_frames(indices):
    return [("", index) for index in indices]


def list_splits(result):
    return [sample.split for sample in result.dataset.samples]


def write_yolo_export(root):
    """Write an export that has splits, YOLO files and its own copies of the images."""
    write_images(root, f"export/{{split}}/images/{EXPORT_STEM}.png")
    write_annotations(root, f"export/{{split}}/labels/{EXPORT_STEM}.txt", build_yolo)


@pytest.fixture
def frame_drop_dataset():
    """Image 2 has no depth map, and depth map 4 has no image."""
    root = write_images("data", "rgb/{index}.png", mask="masks/{index}.png", frames=list_unsplit_frames([1, 2, 3, 10]))
    return write_images(root, depth="depth/{index}.png", frames=list_unsplit_frames([1, 3, 4, 10]))


@pytest.fixture
def split_dataset():
    patterns = [f"{directory}/{{split}}/f{{index}}.png" for directory in ("images", "depth", "masks")]
    return write_images("data", *patterns)


@pytest.fixture
def coco_dataset_with_images_in_train():
    root = write_images("data", "images/train/f{index}.png")
    for split, indices in SPLIT_INDICES.items():
        write_file(root / f"annotations/{split}.json", build_coco(indices))
    return root


@pytest.fixture
def sparsely_annotated_dataset():
    root = write_images("data", "rgb/{index}.png", "depth/{index}.png", frames=list_unsplit_frames(range(12)))
    return write_images(root, mask="masks/{index}.png")


@pytest.mark.parametrize(
    ("rgb_pattern", "raw_pattern", "aligned_pattern"),
    [
        ("color/{index}.png", "depth/{index}.png", "aligned_depth_to_color/{index}.png"),
        ("{index}_color.png", "{index}_depth.png", "{index}_depth_aligned.png"),
    ],
)
def test_aligned_depth_takes_precedence_over_raw_depth(rgb_pattern, raw_pattern, aligned_pattern):
    root = write_images("data", rgb_pattern, aligned_pattern)
    for _, index in FRAMES:
        save_image(root / raw_pattern.format(index=index), np.roll(generate_scene(index).depth_mm, 9, axis=1))
    np.testing.assert_allclose(ValidatedDataset(root).read_frame("3").depth_m, generate_scene(3).depth_mm / 1000)


def test_dropped_frame_is_skipped_with_a_warning(frame_drop_dataset):
    result = ValidatedDataset(frame_drop_dataset)
    assert [Path(sample.depth).name for sample in result.dataset.samples] == ["1.png", "10.png", "3.png"]
    assert re.search(r"(?s)depth.4\.png has no image.*rgb.2\.png has no depth", result.warnings)
    assert result.errors == ""


def test_many_unmatched_depth_maps_are_an_error(frame_drop_dataset):
    (frame_drop_dataset / "depth/3.png").rename(frame_drop_dataset / "depth/5.png")
    assert re.search(r"4\.png.*5\.png has no image", ValidatedDataset(frame_drop_dataset).errors)


def test_misnamed_mask_is_an_error(split_dataset):
    (split_dataset / "masks/train/f0.png").rename(split_dataset / "masks/train/f7.png")
    assert "f7.png has no image" in ValidatedDataset(split_dataset).errors


def test_missing_mask_is_none_and_not_background(split_dataset):
    (split_dataset / "masks/train/f0.png").unlink()
    frames = ValidatedDataset(split_dataset).read_frames()
    assert [frame.mask is None for frame in frames] == [True, False, False, False, False]


def test_file_matching_two_augmented_copies_is_an_error():
    root = write_images("data", f"images/{{split}}/{EXPORT_STEM}.png", "depth/f{index}.png")
    save_image(root / "images/train/f0_png.rf.bbbbbbbb.png", generate_scene(0).rgb[:, ::-1])
    assert "f0.png could belong to" in ValidatedDataset(root).errors


def test_file_matching_images_of_two_splits_is_an_error():
    root = write_images("data", "images/{split}/0.png", "depth/0.png", frames=[("train", 0), ("val", 1)])
    assert "0.png could belong to" in ValidatedDataset(root).errors


def test_depth_does_not_match_another_sequence():
    write_images("data", "kitchen/rgb/0.png", mask="kitchen/masks/0.png", frames=list_unsplit_frames([0]))
    write_images("data", "hall/rgb/0.png", "hall/depth/0.png", frames=list_unsplit_frames([1]))
    samples = ValidatedDataset("data").dataset.samples
    assert [sample.depth for sample in samples if "kitchen" in sample.rgb] == [None]


def test_annotations_match_the_images_in_the_same_directory():
    root = write_images("data", "monday/rgb/f{index}.png", "monday/depth/f{index}.png")
    for _, index in FRAMES:
        save_image(root / f"tuesday/f{index}.png", generate_scene(index + 100).rgb)
    write_annotations(root, "tuesday/f{index}.txt", lambda index: build_yolo(index + 100))
    samples = ValidatedDataset(root).dataset.samples
    contents = {(Path(sample.rgb).parent.name, bool(sample.depth), bool(sample.boxes)) for sample in samples}
    assert contents == {("rgb", True, False), ("tuesday", False, True)}


def test_mask_does_not_match_another_split():
    root = write_images("data", "images/{split}/f{index}.png", mask="masks/{split}/f{index}.png")
    (root / "masks/train/f0.png").rename(root / "masks/val/f0.png")
    assert "f0.png" not in [sample.name for sample in ValidatedDataset(root).dataset.samples]


def test_coco_image_in_another_split_is_reported_as_such(coco_dataset_with_images_in_train):
    errors = ValidatedDataset(coco_dataset_with_images_in_train).errors
    assert "f3.png, which is only in the directory of another split" in errors


def test_coco_files_define_the_splits_of_unsplit_images(coco_dataset_with_images_in_train):
    root = coco_dataset_with_images_in_train
    (root / "images/train").rename(root / "images/all")
    assert list_splits(ValidatedDataset(root)) == EXPECTED_SPLITS


@pytest.mark.parametrize("depth_pattern", ["depth/f{index}.png", None])
@pytest.mark.parametrize("tasks", [(), ("segment",)])
def test_exported_copies_keep_the_split_and_inherit_masks(depth_pattern, tasks):
    root = write_images("data", "rgb/f{index}.png", depth_pattern, "masks/f{index}.png")
    write_yolo_export(root)
    result = ValidatedDataset(root, tasks=tasks)
    frame = result.read_frame("f3")
    assert list_splits(result) == EXPECTED_SPLITS
    np.testing.assert_array_equal(frame.mask, generate_scene(3).mask)
    assert (frame.depth_m is None) == (depth_pattern is None)
    assert (frame.boxes is None) == (tasks == ("segment",))


def test_exported_copies_inherit_depth():
    root = write_images("data", "rgb/f{index}.png", "depth/f{index}.png")
    write_yolo_export(root)
    result = ValidatedDataset(root)
    assert len(result.read_frames()) == 5
    np.testing.assert_allclose(result.read_frame("f3").depth_m, generate_scene(3).depth_mm / 1000)


def test_export_with_one_flipped_copy_is_an_error():
    root = write_images("data", "rgb/f{index}.png", "depth/f{index}.png")
    write_yolo_export(root)
    save_image(root / f"export/train/images/{EXPORT_STEM.format(index=0)}.png", generate_scene(0).rgb[:, ::-1])
    assert "altered copy" in ValidatedDataset(root).errors


def test_export_with_all_copies_padded_is_an_error():
    root = write_images("data", "rgb/f{index}.png", "depth/f{index}.png")
    for _, index in FRAMES:
        padded_rgb = np.pad(generate_scene(index).rgb, ((14, 14), (0, 0), (0, 0)))
        save_image(root / f"export/images/{EXPORT_STEM.format(index=index)}.png", padded_rgb)
    write_annotations(root, f"export/labels/{EXPORT_STEM}.txt", build_yolo)
    assert "altered copy" in ValidatedDataset(root).errors


def test_masks_only_in_val_are_an_error(split_dataset):
    for index in SPLIT_INDICES["train"]:
        (split_dataset / f"masks/train/f{index}.png").unlink()
    assert "has masks, but none for the training images" in ValidatedDataset(split_dataset).errors


def test_masks_only_in_val_do_not_affect_the_depth_task(split_dataset):
    for index in SPLIT_INDICES["train"]:
        (split_dataset / f"masks/train/f{index}.png").unlink()
    assert ValidatedDataset(split_dataset, tasks=("depth",)).errors == ""


def test_only_annotated_frames_are_used_by_default(sparsely_annotated_dataset):
    assert len(ValidatedDataset(sparsely_annotated_dataset).read_frames()) == 5


def test_explicit_depth_task_uses_unannotated_frames(sparsely_annotated_dataset):
    assert len(ValidatedDataset(sparsely_annotated_dataset, tasks=("segment", "depth")).read_frames()) == 12
