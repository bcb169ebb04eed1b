"""Conflicting, ambiguous and unsupported files are errors, which the suggested dataset.yaml lines resolve."""

from pathlib import Path

import numpy as np
import pytest
from dataset_writers import (
    SPLIT_INDICES,
    ValidatedDataset,
    build_coco,
    build_voc,
    build_yolo,
    write_annotations,
    write_file,
    write_images,
)
from scenes import generate_scene


def get_suggested_yaml(result):
    """Return the YAML lines of the first problem that suggests any."""
    fix = next(record["fix"] for record in result.problems if "\n" in record["fix"])
    return fix.partition("\n")[2]


def validate_with_yaml(root, content):
    write_file(root / "dataset.yaml", content)
    return ValidatedDataset(root)


def write_two_mask_directories(root):
    write_images(root, mask="masks/{split}/f{index}.png")
    write_images(root, mask="masks_v2/{split}/f{index}.png")


def write_two_coco_exports(root):
    for split, indices in SPLIT_INDICES.items():
        write_file(root / f"monday_{split}.json", build_coco(indices))
        write_file(root / f"tuesday_{split}.json", build_coco(indices))


def write_voc_and_yolo(root):
    write_annotations(root, "Annotations/f{index}.xml", build_voc)
    write_annotations(root, "labels/{split}/f{index}.txt", build_yolo)


def test_suggested_yaml_selects_one_of_two_cameras():
    root = write_images("data", "left/{index}.png", "depth/{index}.png")
    write_images(root, "right/{index}.png")
    result = validate_with_yaml(root, get_suggested_yaml(ValidatedDataset(root)))
    assert [Path(sample.rgb).parent.name for sample in result.dataset.samples] == ["left"] * 5


@pytest.mark.parametrize(
    ("write_exports", "expected_names"),
    [
        (write_two_mask_directories, ["masks", "masks_v2"]),
        (write_two_coco_exports, ["monday_train.json", "tuesday_train.json"]),
        (write_voc_and_yolo, ["Annotations", "labels"]),
    ],
)
def test_each_suggested_line_resolves_conflicting_exports(write_exports, expected_names):
    root = write_images("data", "images/{split}/f{index}.png")
    write_exports(root)
    result = ValidatedDataset(root)
    for expected_text in [*expected_names, "conflicts with"]:
        assert expected_text in result.errors
    active_line, commented_line = get_suggested_yaml(result).splitlines()
    assert len(validate_with_yaml(root, active_line).read_frames()) == 5
    assert len(validate_with_yaml(root, commented_line.removeprefix("# ")).read_frames()) == 5


@pytest.mark.parametrize(("file_kind", "frame_attribute"), [("mask", "mask"), ("depth", "depth_m")])
@pytest.mark.parametrize("image_directory", ["rgb", "cam"])
def test_suggested_yaml_resolves_an_unknown_directory_name(file_kind, frame_attribute, image_directory):
    root = write_images("data", image_directory + "/{split}/f{index}.png", **{file_kind: "stuff/{split}/f{index}.png"})
    write_annotations(root, "labels/{split}/f{index}.txt", build_yolo)
    result = ValidatedDataset(root)
    assert "stuff" in result.errors
    frames = validate_with_yaml(root, get_suggested_yaml(result)).read_frames()
    assert [getattr(frame, frame_attribute) is not None for frame in frames] == [True] * 5


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("annotations.xml", "<annotations><track id='0'/></annotations>"),
        ("via.json", '{"f0.png": {"regions": []}}'),
        ("boxes.csv", "file,xmin,ymin,xmax,ymax"),
    ],
)
def test_unsupported_annotations_are_an_error_until_excluded(file_name, content):
    root = write_images("data", "rgb/f{index}.png", "depth/f{index}.png")
    write_file(root / file_name, content)
    result = ValidatedDataset(root)
    assert f"{file_name} appears to be annotations" in result.errors
    assert "as COCO, labelme, CVAT for images, PASCAL VOC or YOLO." in result.errors
    assert validate_with_yaml(root, get_suggested_yaml(result)).validation.tasks == ("depth",)


@pytest.mark.parametrize("pattern", ["depth/f{index}.h5", "rgb/f{index}_depth.bin", "masks/f{index}.npz"])
def test_unsupported_depth_or_masks_are_an_error_until_excluded(pattern):
    root = write_images("data", "rgb/f{index}.png")
    write_annotations(root, "labels/f{index}.txt", build_yolo)
    write_annotations(root, pattern, str)
    result = ValidatedDataset(root)
    assert f"{Path(pattern.format(index=4))} appears to be" in result.errors
    assert len(validate_with_yaml(root, get_suggested_yaml(result)).read_frames()) == 5


def test_suggested_pattern_selects_masks_with_an_unknown_prefix():
    root = write_images("data", "c_{index}.bmp", "c_{index}_depth.png", "m_{index}.png")
    result = validate_with_yaml(root, get_suggested_yaml(ValidatedDataset(root)))
    np.testing.assert_array_equal(result.read_frame("c_3").mask, generate_scene(3).mask)


def test_name_pattern_selects_masks_with_an_unknown_suffix():
    root = write_images("data", "c_{index}.bmp", "c_{index}_depth.png", "c_{index}_truth.png")
    assert "_truth.png" in get_suggested_yaml(ValidatedDataset(root))
    result = validate_with_yaml(root, 'masks: "{name}_truth.png"')
    np.testing.assert_array_equal(result.read_frame("c_3").mask, generate_scene(3).mask)


def test_poses_metadata_and_previews_are_not_read_as_data():
    root = write_images("data", "rgb/f{index}.png", "depth/f{index}.png")
    write_images(root, "depth_vis/f{index}.png", "depth_filled/f{index}.png")
    write_annotations(root, "rgb/f{index}.txt", lambda index: "1 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 0 1\n")
    write_file(root / "poses.txt", "0 0.1 0.2 0.3 0 0 0 1\n")
    write_annotations(root, "meta/f{index}.json", lambda index: {"exposure": index})
    result = ValidatedDataset(root)
    assert result.errors == ""
    assert {Path(sample.depth).parent.name for sample in result.dataset.samples} == {"depth"}
    assert "depth_filled is ignored" in result.warnings


def test_disparity_directory_requires_a_depth_unit():
    root = write_images("data", "rgb/f{index}.png", "disparity/f{index}.png")
    assert "named as disparity" in ValidatedDataset(root).errors
