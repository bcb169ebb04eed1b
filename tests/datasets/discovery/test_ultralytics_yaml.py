"""The keys of Ultralytics' data.yaml that change what the files mean."""

from pathlib import Path

import numpy as np
import pytest
from dataset_writers import FRAMES, ValidatedDataset, write_annotations, write_file, write_images
from scenes import generate_scene, save_image

from depthfuse.structures import IGNORE_INDEX

RAW_MASK = generate_scene(0).mask  # with the values 0, 1 and 2


def validate_without_unit(root):
    return ValidatedDataset(root, unit=None)


@pytest.mark.parametrize("export", ["data", "data/export"])
def test_depth_scale_is_the_steps_per_meter(export):
    write_images(export, "images/f{index}.png")
    write_file("data/notes.txt", "")
    for _, index in FRAMES:
        save_image(Path(export, f"depth/f{index}.png"), generate_scene(index).depth_mm // 1000 * 640)
    write_file(f"{export}/data.yaml", "names: {0: depth}\ndepth_scale: 256")
    assert validate_without_unit("data").read_frame("f0").depth_m.max() == 10  # 4 * 640 = 2560 steps


def test_depth_scale_does_not_apply_to_npy_files():
    root = write_images("data", "images/f{index}.png")
    (root / "depth").mkdir()
    for _, index in FRAMES:
        np.save(root / f"depth/f{index}.npy", generate_scene(index).depth_mm / 1000)
    write_file(root / "data.yaml", "names: {0: depth}\ndepth_scale: 256")
    assert validate_without_unit(root).read_frame("f0").depth_m.max() == 4


def test_depth_scale_of_only_one_export_is_an_error():
    for export in ("monday", "tuesday"):
        write_images(f"data/{export}", "images/f{index}.png", "depth/f{index}.png")
    write_file("data/monday/data.yaml", "names: {0: depth}\ndepth_scale: 256")
    assert "A dataset has one `depth_scale`" in validate_without_unit("data").errors


@pytest.mark.parametrize("export", ["data", "data/export"])
@pytest.mark.parametrize(
    ("mapping", "expected_names"),
    [
        ("{-1: ignore_label, 0: ignore_label, 1: 0, 2: 1}", [None, "cup", "box"]),
        ("{0: 1, 1: 255, 2: 0}", ["box", None, "cup"]),
        ("{2: 0}", ["cup", "box", "cup"]),
    ],
)
def test_label_mapping_converts_mask_values_to_names(export, mapping, expected_names):
    write_images(export, "images/f{index}.png", mask="masks/f{index}.png")
    write_file("data/notes.txt", "")
    write_file(f"{export}/data.yaml", f"names: [cup, box]\nlabel_mapping: {mapping}")
    result = ValidatedDataset("data")
    name_by_index = {index: category.name for index, category in enumerate(result.dataset.mask_classes)}
    name_by_index[IGNORE_INDEX] = None
    mask = result.read_frame("f0").mask
    assert [name_by_index[mask[value == RAW_MASK][0]] for value in range(3)] == expected_names


@pytest.mark.parametrize("layout", ["{kind}/{{split}}/f{{index}}.png", "{{split}}/{kind}/f{{index}}.png"])
def test_masks_dir_selects_the_masks(layout):
    root = write_images("data", layout.format(kind="images"), mask=layout.format(kind="regions"))
    write_file(root / "data.yaml", "names: [wall, cup, box]\nmasks_dir: regions")
    np.testing.assert_array_equal(ValidatedDataset(root).read_frame("f0").mask, RAW_MASK)


def test_kpt_shape_of_an_export_beside_depth_gives_boxes():
    root = write_images("data", "export/images/f{index}.png", "depth/f{index}.png")
    row = "0 0.5 0.5 0.5 0.5 0.3 0.3 0.7 0.3 0.7 0.7 0.3 0.7"
    write_annotations(root, "export/labels/f{index}.txt", lambda index: row)
    write_file(root / "export/data.yaml", "names: [cup]\nkpt_shape: [4, 2]")
    assert ValidatedDataset(root).read_frame("f0").boxes.boxes_xyxy.tolist() == [[28, 21, 84, 63]]


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("depth_units: mm", "Did you mean depth_unit?"),
        ("viod: 0", "Did you mean void?"),
        ("ignore_index: 0", "unknown key 'ignore_index'"),
        ("channels: 4", "only grayscale and RGB"),
        ("depth_scale: 0.001", "under one step per meter"),
        ("depth_scale: inf", "depth_scale"),
        ("depth_scale: 256\ndepth_unit: mm", "contradicts depth_scale"),
        ("label_mapping: {70000: 0}", "label_mapping"),
    ],
)
def test_key_that_cannot_be_applied_is_an_error(line, expected_message):
    root = write_images("data", "images/f{index}.png", "depth/f{index}.png")
    write_file(root / "data.yaml", f"names: [cup]\n{line}")
    assert expected_message in ValidatedDataset(root).errors


def test_unrelated_key_of_another_tool_is_only_named():
    root = write_images("data", "images/f{index}.png", "depth/f{index}.png")
    write_file(root / "data.yaml", "names: [cup]\nauthor: me")
    assert "keys that are not used: author" in ValidatedDataset(root).warnings


def test_key_that_only_the_root_can_set_is_an_error_in_an_export():
    root = write_images("data", "export/images/f{index}.png", "depth/f{index}.png")
    write_file(root / "export/dataset.yaml", "void: 0")
    assert "sets `void`, which is not read from a subdirectory" in ValidatedDataset(root).errors


def test_count_of_another_tool_is_only_named():
    root = write_images("data", "images/f{index}.png", "depth/f{index}.png")
    write_file(root / "data.yaml", "names: [cup]\nnum_classes: 1")
    assert "keys that are not used: num_classes" in ValidatedDataset(root).warnings
