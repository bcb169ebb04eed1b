"""Images that are listed without objects, and the COCO output of `predict`, as annotations."""

import numpy as np
import pytest
from dataset_writers import ValidatedDataset, build_coco, build_yolo, write_annotations, write_file, write_images
from scenes import generate_scene, save_image


def write_yolo(labeled_count, config=""):
    root = write_images("data", "images/f{index}.png")
    write_annotations(root, "labels/f{index}.txt", lambda index: build_yolo(index) if index < labeled_count else "")
    write_file(root / "dataset.yaml", f"names: [red thing, near thing]\n{config}")
    return root


def write_coco(labeled_count, config=""):
    root = write_images("data", "images/f{index}.png")
    document = build_coco(range(5))
    document["annotations"] = [item for item in document["annotations"] if item["image_id"] < labeled_count]
    write_file(root / "annotations/instances_default.json", document)
    write_file(root / "dataset.yaml", config)
    return root


@pytest.mark.parametrize(
    ("write_source", "labeled_count", "config", "expected_count"),
    [
        (write_yolo, 1, "", 5),
        (write_coco, 3, "", 5),
        (write_coco, 1, "partially_annotated: false", 5),
        (write_yolo, 4, "partially_annotated: true", 4),
    ],
)
def test_empty_images_are_background_unless_stated_otherwise(write_source, labeled_count, config, expected_count):
    assert len(ValidatedDataset(write_source(labeled_count, config)).dataset.samples) == expected_count


@pytest.mark.parametrize(("write_source", "labeled_count"), [(write_yolo, 1), (write_coco, 3)])
def test_warning_about_background_names_the_key(write_source, labeled_count):
    assert "`partially_annotated: true`" in ValidatedDataset(write_source(labeled_count)).warnings


def test_mostly_empty_coco_file_requires_the_key():
    assert "lists 3 of 5 images without any object" in ValidatedDataset(write_coco(2)).errors


@pytest.mark.parametrize("labeled_count", [2, 4])
def test_partially_annotated_dataset_gets_no_advice_to_add_files(labeled_count):
    root = write_coco(labeled_count, "partially_annotated: true\ndepth_unit: mm")
    write_images(root, "images/f{index}.png", "depth/f{index}.png")
    warnings = ValidatedDataset(root).warnings
    assert f"is partially annotated: {5 - labeled_count} of 5 images" in warnings
    assert ".png has no" not in warnings


@pytest.mark.parametrize(("config", "is_rejected"), [("partially_annotated: true", True), ("", False)])
def test_empty_mask_is_rejected_only_in_a_partially_annotated_dataset(config, is_rejected):
    root = write_images("data", "images/f{index}.png", mask="masks/f{index}.png")
    save_image(root / "masks/f2.png", np.zeros_like(generate_scene(2).mask))
    write_file(root / "dataset.yaml", config)
    assert ("f2.png is an empty mask" in ValidatedDataset(root).errors) == is_rejected


@pytest.fixture(name="root")
def write_predictions():
    root = write_images("data", "images/f{index}.png")
    document = build_coco(range(5), geometry="rle")
    write_file(root / "coco_results.json", [item | {"score": 0.9} for item in document["annotations"][:2]])
    write_file(root / "coco_images.json", document | {"annotations": []})
    return root


def test_coco_results_are_read_as_model_labelled_objects(root):
    samples = ValidatedDataset(root).dataset.samples
    parts = [[item.model_labelled for item in sample.boxes.read().annotations] for sample in samples]
    assert parts == [["object", "object"], [], [], [], []]


def test_coco_results_without_their_images_file_refer_to_label(root):
    (root / "coco_images.json").unlink()
    assert "depthfuse label IMAGES --model" in ValidatedDataset(root).errors


def test_overlays_of_predict_are_not_read_as_images(root):
    write_images(root, "f{index}_overlay.jpg")
    assert "depthfuse label IMAGES --model" in ValidatedDataset(root).errors
