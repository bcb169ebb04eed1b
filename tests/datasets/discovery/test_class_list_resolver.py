"""Which class list names the class ids in YOLO files."""

import pytest
from dataset_writers import (
    BOX_CLASS_NAMES,
    FRAMES,
    ValidatedDataset,
    build_yolo,
    write_annotations,
    write_file,
    write_images,
)


@pytest.fixture
def two_exports(tmp_path):
    """Two YOLO exports whose class lists are in opposite orders."""
    root = tmp_path / "data"
    exports = [("monday", FRAMES[:3], BOX_CLASS_NAMES), ("tuesday", FRAMES[3:], BOX_CLASS_NAMES[::-1])]
    for directory, frames, class_names in exports:
        write_images(root / directory, "images/f{index}.png", frames=frames)
        write_annotations(root / directory, "labels/f{index}.txt", build_yolo, frames)
        write_file(root / directory / "classes.txt", "\n".join(class_names))
    return root


@pytest.fixture
def masks_and_yolo():
    """Masks and YOLO files with a single class list, which starts with the background."""
    root = write_images("data", "images/f{index}.png", mask="masks/f{index}.png")
    write_annotations(root, "labels/f{index}.txt", build_yolo)
    write_file(root / "classes.txt", "\n".join(["background", *BOX_CLASS_NAMES]))
    return root


def test_each_yolo_export_uses_its_own_class_list(two_exports):
    result = ValidatedDataset(two_exports)
    first_class_indices = [result.read_frame(name).boxes.class_indices[0] for name in ("f0", "f4")]
    assert [result.dataset.box_classes[index].name for index in first_class_indices] == BOX_CLASS_NAMES


def test_class_list_that_contradicts_the_yaml_is_an_error(two_exports):
    write_file(two_exports / "data.yaml", f"names: {BOX_CLASS_NAMES}")
    assert "different names to one class id" in ValidatedDataset(two_exports).errors


def test_mask_list_that_shifts_the_yolo_ids_is_an_error(masks_and_yolo):
    assert "boxes are of the background" in ValidatedDataset(masks_and_yolo).errors


def test_names_key_separates_yolo_ids_from_the_mask_list(masks_and_yolo):
    write_file(masks_and_yolo / "dataset.yaml", f"names: {BOX_CLASS_NAMES}")
    result = ValidatedDataset(masks_and_yolo)
    assert result.errors == ""
    assert result.box_classes == list(enumerate(BOX_CLASS_NAMES))
