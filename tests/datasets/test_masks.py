"""Mask files, the classes that their values represent, and the void value."""

import re
from pathlib import Path

import cv2
import numpy as np
import pytest
from dataset_writers import MASK_COLORS, ValidatedDataset, write_file
from PIL import Image
from scenes import generate_scene, load_image, save_image, write_dataset

from depthfuse.io.masks import read_mask
from depthfuse.structures import IGNORE_INDEX

# The mask values, the class list, and the value that is probably void.
VOID_CANDIDATES = [((1, 2, 254), None, 254), ((0, 1, 2), ["Unknown", "a", "b"], 0)]


@pytest.fixture
def root():
    return write_dataset(Path("data"), parts=("masks",))


def remap_masks(root, values, class_names=None, dtype=np.uint8):
    """Replace the mask values 0, 1 and 2 by `values`, and the class list by `class_names` or by none."""
    (root / "classes.txt").unlink()
    if class_names:
        write_file(root / "classes.txt", "\n".join(class_names))
    for path in root.glob("masks/*/*.png"):
        save_image(path, np.array(values, dtype)[load_image(path)])


def write_binary_frame(index, image_directory="images", mask_directory="masks"):
    """Write an image and a mask of 0 and 255 into subdirectories of data/."""
    scene = generate_scene(index)
    save_image(Path("data", image_directory, f"{index}.png"), scene.rgb)
    save_image(Path("data", mask_directory, f"{index}.png"), 255 * (scene.mask == 1).astype(np.uint8))


def get_class_ids(validated):
    return [class_id for class_id, _ in validated.mask_classes]


def test_palette_mask_is_read_as_indices():
    image = Image.fromarray(np.array([[0, 1, 2]], np.uint8))
    image.putpalette([9, 9, 9, 200, 0, 0, 0, 200, 0])
    image.save("mask.png")
    assert read_mask("mask.png").tolist() == [[0, 1, 2]]


def test_one_bit_mask_is_read_as_0_and_1():
    save_image(Path("mask.png"), np.array([[False, True]]))
    assert read_mask("mask.png").tolist() == [[0, 1]]


def test_16_bit_mask_with_equal_channels_keeps_its_values():
    cv2.imwrite("mask.png", np.dstack([np.array([[3, 700]], np.uint16)] * 3))
    assert read_mask("mask.png").tolist() == [[3, 700]]


def test_npy_mask_keeps_its_values():
    np.save("mask.npy", np.array([[5, 300]]))
    assert read_mask("mask.npy").tolist() == [[5, 300]]


@pytest.mark.parametrize(
    ("values", "class_names", "expected_classes", "expected_void"),
    [
        ((0, 255, 255), None, [(0, "0"), (255, "255")], None),
        ((0, 255, 255), ["crack"], [(0, "background"), (255, "crack")], None),
        ((0, 1, 1), ["crack"], [(0, "background"), (1, "crack")], 255),
        ((0, 1, 255), None, [(0, "0"), (1, "1")], 255),
        ((0, 7, 20), None, [(0, "0"), (7, "7"), (20, "20")], 255),
        ((1, 7, 7), ["1: road", "7: car"], [(1, "road"), (7, "car")], 255),
    ],
)
def test_values_are_class_ids_and_255_is_void_unless_binary(root, values, class_names, expected_classes, expected_void):
    remap_masks(root, values, class_names)
    validated = ValidatedDataset(root)
    assert validated.mask_classes == expected_classes
    assert validated.dataset.void == expected_void
    value_by_index = np.array([*get_class_ids(validated), expected_void or 0])  # IGNORE_INDEX selects the last entry
    expected_mask = np.array(values)[generate_scene(0).mask]
    np.testing.assert_array_equal(value_by_index[validated.read_frames()[0].mask], expected_mask)


def test_255_is_a_class_in_a_list_of_300_classes(root):
    remap_masks(root, (0, 255, 299), [f"class {index}" for index in range(300)], np.uint16)
    assert np.unique(ValidatedDataset(root).read_frames()[0].mask).tolist() == [0, 255, 299]


@pytest.mark.parametrize(("values", "class_names", "void"), VOID_CANDIDATES)
def test_probable_void_value_gives_a_warning(root, values, class_names, void):
    remap_masks(root, values, class_names)
    assert f"--void {void}" in ValidatedDataset(root).warnings


@pytest.mark.parametrize(("values", "class_names", "void"), VOID_CANDIDATES)
def test_void_value_in_dataset_yaml_is_not_a_class(root, values, class_names, void):
    remap_masks(root, values, class_names)
    write_file(root / "dataset.yaml", f"void: {void}")
    validated = ValidatedDataset(root)
    assert len(validated.mask_classes) == 2
    assert "--void" not in validated.warnings
    is_ignored = validated.read_frames()[0].mask == IGNORE_INDEX
    np.testing.assert_array_equal(is_ignored, generate_scene(0).mask == values.index(void))


def test_half_size_mask_is_upsampled_by_nearest_neighbor(root):
    small_mask = generate_scene(0).mask[::2, ::2]
    save_image(root / "masks/train/0.png", small_mask)
    np.testing.assert_array_equal(ValidatedDataset(root).read_frames()[0].mask, small_mask.repeat(2, 0).repeat(2, 1))


def test_one_run_reports_every_invalid_file():
    root = write_dataset(Path("data"), train_count=40)
    (root / "images/train/1.png").write_bytes(b"")
    (root / "depth/train/1.png").write_bytes(b"")
    save_image(root / "depth/train/2.png", generate_scene(0).rgb)
    (root / "masks/train/3.png").unlink()
    save_image(root / "masks/train/3.jpg", generate_scene(3).mask)
    save_image(root / "masks/train/4.png", MASK_COLORS[generate_scene(4).mask])
    (root / "masks/train/5.png").write_bytes((root / "masks/train/5.png").read_bytes()[:-30])
    save_image(root / "masks/val/1.png", np.full((84, 112), 9, np.uint8))
    expected_messages = {
        "depth/train/1.png": "is truncated",
        "depth/train/2.png": "color image of depth",
        "images/train/1.png": "is truncated",
        "masks/train/3.jpg": "is a JPEG",
        "masks/train/4.png": "contains colors",
        "masks/train/5.png": "is truncated",
        "masks/val/1.png": "contains the value 9",
    }

    errors = sorted(
        (Path(record["file"]).relative_to(root).as_posix(), record["problem"])
        for record in ValidatedDataset(root).problems
        if record["severity"] == "error"
    )
    assert [file for file, _ in errors] == list(expected_messages)
    for file, problem in errors:
        assert expected_messages[file] in problem


@pytest.fixture
def color_mask_root(root):
    """A dataset with RGB masks, whose labelmap.txt swaps the classes 1 and 2."""
    remap_masks(root, MASK_COLORS)
    write_file(root / "labelmap.txt", "background:0,0,0::\nnear:51,221,255::\nred:250,50,83::\n")
    return root


def test_all_color_masks_are_mapped_by_the_labelmap(color_mask_root):
    save_image(color_mask_root / "masks/train/1.png", np.full((84, 112, 3), MASK_COLORS[1]))
    with Image.open(color_mask_root / "masks/train/2.png") as image:
        image.quantize(3).save(color_mask_root / "masks/train/2.png")
    masks = [frame.mask for frame in ValidatedDataset(color_mask_root).read_frames()]
    assert np.unique(masks[1]).tolist() == [2]
    for index in (0, 2):
        np.testing.assert_array_equal(masks[index], np.array([0, 2, 1])[generate_scene(index).mask])


def test_color_that_is_not_in_the_labelmap_is_an_error(color_mask_root):
    save_image(color_mask_root / "masks/val/1.png", np.full((84, 112, 3), (1, 2, 3), np.uint8))
    assert re.search(r"val.1\.png contains the color 1,2,3", ValidatedDataset(color_mask_root).errors)


@pytest.mark.parametrize(
    ("values", "sigma", "message"), [((0, 255, 255), 0.6, "black and white"), ((0, 120, 240), 3, "over 100 values")]
)
def test_interpolated_mask_is_rejected(root, values, sigma, message):
    remap_masks(root, values)
    path = root / "masks/train/0.png"
    save_image(path, cv2.GaussianBlur(load_image(path), (0, 0), sigma))
    assert message in ValidatedDataset(root).errors


@pytest.fixture
def gray_level_root(root):
    remap_masks(root, (0, 128, 255))
    return root


def test_evenly_spaced_gray_levels_require_an_explicit_void(gray_level_root):
    assert "255 may be a class or void" in ValidatedDataset(gray_level_root).errors


def test_void_none_makes_255_a_class(gray_level_root):
    write_file(gray_level_root / "dataset.yaml", "void: none")
    assert get_class_ids(ValidatedDataset(gray_level_root)) == [0, 128, 255]


def test_void_option_overrides_dataset_yaml(gray_level_root):
    write_file(gray_level_root / "dataset.yaml", "void: none")
    assert get_class_ids(ValidatedDataset(gray_level_root, void=255)) == [0, 128]


def test_palettes_with_two_indices_for_one_color_are_rejected(root):
    for index, color_order in enumerate(([0, 1, 2], [0, 2, 1])):
        image = Image.fromarray(generate_scene(index).mask)
        image.putpalette(MASK_COLORS[color_order].tobytes())
        image.save(root / f"masks/train/{index}.png")
    assert re.search(r"1\.png has the index.*labelmap", ValidatedDataset(root).errors)


def test_binary_masks_in_per_class_directories_are_rejected():
    for index, class_name in enumerate(["crack", "rust"] * 2):
        write_binary_frame(index, mask_directory=f"masks/{class_name}")
    assert "would all be one class" in ValidatedDataset("data").errors


def test_per_class_directories_of_images_and_masks_are_rejected():
    for index, class_name in enumerate(["crack", "rust"] * 2):
        write_binary_frame(index, f"images/{class_name}", f"masks/{class_name}")
    write_file("data/classes.txt", "crack\nrust")
    assert "would all be one class" in ValidatedDataset("data").errors


@pytest.fixture
def binary_mask_root():
    for index in range(2):
        write_binary_frame(index)
    return Path("data")


@pytest.mark.parametrize(
    ("file_name", "text", "expected_name"),
    [
        ("labelmap.txt", "crack:255,255,255::\nbackground:0,0,0::", "background"),
        ("classes.txt", "255: crack\n0: background", "background"),
        ("classes.txt", "0: crack\n255: background", "crack"),
    ],
)
def test_class_list_determines_the_name_of_the_value_0(binary_mask_root, file_name, text, expected_name):
    write_file(binary_mask_root / file_name, text)
    assert dict(ValidatedDataset(binary_mask_root).mask_classes)[0] == expected_name


def test_binary_class_list_with_the_background_last_is_rejected(binary_mask_root):
    write_file(binary_mask_root / "classes.txt", "crack\nbackground")
    assert "background second" in ValidatedDataset(binary_mask_root).errors


@pytest.mark.parametrize("values", [(0, 0, 0), (0, 255, 255)])
def test_masks_with_only_one_class_are_rejected(root, values):
    remap_masks(root, values, ["a", "b", "c"])
    assert "fewer than two classes" in ValidatedDataset(root).errors


@pytest.mark.parametrize("name", ["unlabeled", "Unlabelled", "void", "ignore", "DontCare"])
def test_pixels_of_a_void_named_class_are_ignored(root, name):
    remap_masks(root, (0, 1, 2), [name, "a", "b"])
    expected_indices = np.array([IGNORE_INDEX, 0, 1])[generate_scene(0).mask]
    np.testing.assert_array_equal(ValidatedDataset(root).read_frames()[0].mask, expected_indices)


def test_ignored_class_is_named_in_a_warning(root):
    remap_masks(root, (0, 1, 2), ["unlabeled", "a", "b"])
    assert "not trained or scored: unlabeled." in ValidatedDataset(root).warnings


@pytest.mark.parametrize("options", [{"void": 255}, {"is_legacy_run": True}])
def test_void_named_class_is_kept_with_an_explicit_void_or_in_a_legacy_run(root, options):
    remap_masks(root, (0, 1, 2), ["a", "void", "b"])
    assert ValidatedDataset(root, **options).mask_classes == [(0, "a"), (1, "void"), (2, "b")]


def test_one_class_beside_a_void_named_class_is_an_error(root):
    remap_masks(root, (0, 1, 1), ["unlabeled", "crack"])
    assert "unlabeled. Too few classes remain." in ValidatedDataset(root).errors


def write_striped_masks(values_by_frame, repeat_count=1):
    """Write masks without a class list, in which each of a frame's values covers `repeat_count` separate stripes."""
    for index, values in enumerate(values_by_frame):
        mask = np.zeros((84, 112), np.uint16)
        for stripe_index, value in enumerate(list(values) * repeat_count):
            mask[:, 8 * stripe_index : 8 * stripe_index + 5] = value
        save_image(Path(f"data/images/{index}.png"), generate_scene(index).rgb)
        save_image(Path(f"data/masks/{index}.png"), mask)
    return Path("data")


@pytest.mark.parametrize(
    "values_by_frame",
    [
        [(1, 2), (1, 2, 3), (1, 2, 3, 4)],
        [*(range(1, count + 1) for count in range(1, 8)), (1, 3, 4)],
        [(7, 26000, 26001), (7, 24000, 26000)],
    ],
    ids=["consecutive", "occluded", "cityscapes"],
)
def test_instance_ids_are_an_error(values_by_frame):
    assert "may be instance ids" in ValidatedDataset(write_striped_masks(values_by_frame)).errors


@pytest.mark.parametrize(
    ("values_by_frame", "repeat_count"),
    [
        ([(1, 2, 3)] * 3, 1),
        ([(1,), (1, 2), ()], 1),
        ([(1,), (1, 2), (1, 2, 3), (1, 3)], 1),
        ([(1, 2), (1, 2, 3), (1, 2, 3, 4)], 2),
        ([(1000, 2000), (1000, 3000)], 1),
    ],
    ids=["constant", "nested", "gap", "several regions", "large ids"],
)
def test_class_ids_without_a_class_list_are_not_instance_ids(values_by_frame, repeat_count):
    assert ValidatedDataset(write_striped_masks(values_by_frame, repeat_count)).errors == ""


def test_error_for_instance_ids_names_the_key_that_reads_them():
    assert "`instances: DIRECTORY`" in ValidatedDataset(write_striped_masks([(1,), (1, 2), (1, 2, 3)])).errors


def test_class_list_overrides_the_suspicion_of_instance_ids():
    root = write_striped_masks([(1,), (1, 2), (1, 2, 3)])
    write_file(root / "classes.txt", "background\na\nb\nc")
    assert ValidatedDataset(root).errors == ""


def test_empty_mask_of_another_aspect_ratio_covers_its_image(root):
    save_image(root / "masks/train/0.png", np.zeros((180, 320), np.uint8))
    np.testing.assert_array_equal(ValidatedDataset(root).read_frames()[0].mask, np.zeros((84, 112)))


def test_nonempty_mask_of_another_aspect_ratio_is_an_error(root):
    save_image(root / "masks/train/0.png", np.eye(180, 320, dtype=np.uint8))
    assert "aspect ratios differ" in ValidatedDataset(root).errors
