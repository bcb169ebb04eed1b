"""Each supported directory layout is recognized, and yields the frames that were written."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from dataset_writers import (
    BOX_CLASS_NAMES,
    FRAMES,
    MASK_COLORS,
    SPLIT_INDICES,
    ValidatedDataset,
    build_coco,
    build_labelme,
    build_voc,
    build_yolo,
    get_boxes_xywh,
    write_annotations,
    write_file,
    write_images,
)
from PIL import Image
from scenes import MASK_CLASSES, generate_scene, save_image

ROBOFLOW_STEM = "f{index}_png.rf.0cc175b9c0f1b6a831c399e269772661"
MASK_VALUE_BY_NAME = {"wall": 0, "background": 0, "red thing": 1, "near thing": 2, "0": 0, "1": 1, "2": 2}


@dataclass(frozen=True)
class Layout:
    """A function that writes a dataset without its depth maps, and what discovery is expected to find in it."""

    write: Callable[[Path], None]
    has_masks: bool = False
    has_boxes: bool = False
    has_splits: bool = True
    depth_pattern: str = "depth/f{index}.png"


LAYOUTS = {}


def register_layout(**fields):
    def register(write):
        LAYOUTS[write.__name__.removeprefix("write_")] = Layout(write, **fields)
        return write

    return register


def write_list(path, line_pattern, indices, header=""):
    write_file(path, header + "".join(line_pattern.format(index=index) for index in indices))


def write_mask_arrays(directory):
    directory.mkdir()
    for _, index in FRAMES:
        np.save(directory / f"f{index}.npy", generate_scene(index).mask)


def write_color_masks(directory):
    for _, index in FRAMES:
        save_image(directory / f"f{index}.png", MASK_COLORS[generate_scene(index).mask])


def build_labelmap_lines(class_names):
    return [f"{name}:{red},{green},{blue}::" for name, (red, green, blue) in zip(class_names, MASK_COLORS, strict=True)]


@register_layout(has_masks=True, has_boxes=True, depth_pattern="depth/{split}/f{index}.png")
def write_native(root):
    write_images(root, "images/{split}/f{index}.png", mask="masks/{split}/f{index}.png")
    for split, indices in SPLIT_INDICES.items():
        write_file(root / f"annotations/{split}.json", build_coco(indices))
    for system_file_name in (".DS_Store", "Thumbs.db", "._f0.png", "desktop.ini"):
        write_file(root / "images/train" / system_file_name, "not data")


@register_layout(has_masks=True, depth_pattern="{split}/Depth/f{index}.TIFF")
def write_splits_at_top_level(root):
    write_images(root, "{split}/RGB/f{index}.PNG", mask="{split}/labels/f{index}.png")


@register_layout(has_masks=True, depth_pattern="{split}_depth/f{index}.png")
def write_split_and_kind_in_one_name(root):
    write_images(root, "{split}_images/f{index}.png", mask="masks_{split}/f{index}.png")


@register_layout(has_masks=True)
def write_x_and_y_directories(root):
    write_images(root, "X_{split}/f{index}.png", mask="y_{split}/f{index}.png")


@register_layout(has_masks=True, depth_pattern="depth/{split}/f{index}_leftImg8bit.png")
def write_cityscapes_file_names(root):
    write_images(root, "images/{split}/f{index}_leftImg8bit.png", mask="masks/{split}/f{index}_leftImg8bit.gif")


@register_layout(has_masks=True, has_splits=False)
def write_instance_and_confidence_maps(root):
    write_images(root, "color/f{index}.png", mask="label-filt/f{index}.png")
    for directory in ("instance-filt", "confidence"):
        write_images(root, mask=directory + "/f{index}.png")


@register_layout(has_masks=True, has_splits=False)
def write_labelme_voc_conversion(root):
    write_images(root, "JPEGImages/f{index}.png", mask="SegmentationClass/f{index}.png")
    write_images(root, "SegmentationClassVisualization/f{index}.jpg", mask="SegmentationObject/f{index}.png")
    write_mask_arrays(root / "SegmentationClassNpy")


@register_layout(has_masks=True)
def write_csv_lists_with_variant_suffix(root):
    write_images(root, "rgb/f{index}.png", mask="masks/f{index}.png")
    for split, indices in SPLIT_INDICES.items():
        write_list(root / f"{split}_v2.csv", "rgb/f{index}.png,masks/f{index}.png\n", indices, header="image,mask\n")
    write_file(root / "train_log.txt", "epoch 1\n")


@register_layout(has_masks=True)
def write_spreadsheet_list_and_variant_list(root):
    write_images(root, "rgb/f{index}.png", mask="masks/f{index}.png")
    row_pattern = '"masks/f{index}_mask.png"\t"rgb/f{index}.png"\t\r\n\t\t\r\n'
    write_list(root / "train.csv", row_pattern, SPLIT_INDICES["train"], header="mask\timage\t\r\n")
    write_list(root / "val_clean.txt", "f{index}\n", SPLIT_INDICES["val"])


@register_layout(has_masks=True, has_splits=False)
def write_npy_masks_only(root):
    write_images(root, "rgb/f{index}.png")
    write_mask_arrays(root / "masks_npy")


@register_layout(has_boxes=True)
def write_yolo_export_in_subdirectory(root):
    write_images(root, "rgb/f{index}.png")
    write_annotations(root, "export/labels/f{index}.txt", build_yolo)
    write_file(root / "export/data.yaml", f"train: train.txt\nval: val.txt\nnames: {BOX_CLASS_NAMES}")
    for split, indices in SPLIT_INDICES.items():
        write_list(root / f"export/{split}.txt", "./images/f{index}.png\n", indices)


@register_layout(has_boxes=True, has_splits=False, depth_pattern="depth/test_{index}.png")
def write_yolo_files_named_like_a_split(root):
    write_images(root, "test_{index}.png")
    write_annotations(root, "test_{index}.txt", build_yolo)
    write_file(root / "classes.txt", "\n".join(BOX_CLASS_NAMES))


@register_layout(has_masks=True, has_boxes=True, has_splits=False)
def write_cvat_masks_and_yolo_with_two_lists(root):
    write_images(root, "images/f{index}.png")
    write_color_masks(root / "SegmentationClass")
    write_file(root / "labelmap.txt", "\n".join(build_labelmap_lines(["background", *BOX_CLASS_NAMES])) + "\n")
    write_annotations(root, "labels/f{index}.txt", build_yolo)
    write_file(root / "classes.txt", "\n".join(BOX_CLASS_NAMES))


@register_layout(has_masks=True)
def write_mask_directories_with_split_prefix(root):
    write_images(root, "{split}/f{index}.png", mask="{split}annot/f{index}.png")


@register_layout(has_masks=True, has_splits=False, depth_pattern="dépôt/depth_images/f{index}.pgm")
def write_wrapper_directory(root):
    write_images(root, "dépôt/color/f{index}.png", mask="dépôt/annotations/f{index}.png")


@register_layout(has_masks=True, has_splits=False, depth_pattern="f{index}_depth.png")
def write_one_directory_with_suffixes(root):
    write_images(root, "f{index}_color.png", mask="f{index}_mask.png")


@register_layout(has_masks=True, depth_pattern="{split}/sync_depth_{index:05d}.png")
def write_one_directory_with_prefixes(root):
    write_images(root, "{split}/rgb_{index:05d}.png", mask="{split}/label_{index:05d}.png")


@register_layout(has_masks=True, has_splits=False, depth_pattern="f{index}.tif")
def write_one_directory_with_equal_stems(root):
    write_images(root, "f{index}.bmp", mask="f{index}.png")


@register_layout(has_masks=True, depth_pattern="{split}/room{index}/depth/0.png")
def write_sequences_with_equal_file_names(root):
    write_images(root, "{split}/room{index}/rgb/0.png", mask="{split}/room{index}/masks/0.png")


@register_layout(has_masks=True)
def write_lists_with_foreign_paths(root):
    write_images(root, "rgb/f{index}.png", mask="masks/f{index}.png")
    write_list(root / "train.txt", "C:\\Users\\me\\my data\\rgb\\f{index}.png\n", SPLIT_INDICES["train"])
    write_list(root / "valid.txt", "/home/me/rgb/f{index}.jpg /home/me/masks/f{index}.png\n", SPLIT_INDICES["val"])


@register_layout(has_masks=True, has_boxes=True, depth_pattern="depth/{split}/f{index}.png")
def write_coco_with_years(root):
    write_images(root, "{split}2017/f{index}.png")
    for split, indices in SPLIT_INDICES.items():
        write_file(root / f"annotations/instances_{split}2017.json", build_coco(indices, geometry="polygon"))
        write_file(root / f"annotations/person_keypoints_{split}2017.json", build_coco(indices))


@register_layout(has_masks=True, has_boxes=True)
def write_coco_rle_with_one_image_directory(root):
    write_images(root, "images/f{index}.png")
    write_file(root / "train.json", build_coco(SPLIT_INDICES["train"], "images/f{index}.png", geometry="rle"))
    write_file(root / "val.json", build_coco(SPLIT_INDICES["val"], geometry="counts"))


@register_layout(has_boxes=True)
def write_roboflow_coco(root):
    file_name = f"{ROBOFLOW_STEM}.png"
    for split, directory in (("train", "train"), ("val", "valid")):
        write_images(root, f"{directory}/{file_name}", frames=[(split, index) for index in SPLIT_INDICES[split]])
        write_file(root / directory / "_annotations.coco.json", build_coco(SPLIT_INDICES[split], file_name))
    write_file(root / "README.roboflow.txt", "1 2 3 4 5")


@register_layout(has_boxes=True, has_splits=False)
def write_label_studio_with_copied_images(root):
    write_images(root, "images/cb0618f{index}-f{index}.png")
    write_file(root / "result.json", build_coco(range(5), "images\\cb0618f{index}-f{index}.png"))


@register_layout(has_boxes=True, has_splits=False)
def write_label_studio_with_original_images(root):
    write_images(root, "rgb/f{index}.png")
    write_file(root / "export/result.json", build_coco(range(5), "images\\cb0618f{index}-f{index}.png"))


@register_layout(has_boxes=True, depth_pattern="depth/{split}/f{index}.png")
def write_yolo_with_yaml(root):
    write_images(root, "images/{split}/f{index}.png")
    write_annotations(root, "labels/{split}/f{index}.txt", build_yolo)
    names = "".join(f"  {class_id}: {name}\n" for class_id, name in enumerate(BOX_CLASS_NAMES))
    write_file(root / "data.yaml", f"path: /content/missing\ntrain: images/train\nval: images/val\nnames:\n{names}")


@register_layout(has_masks=True, has_boxes=True)
def write_roboflow_yolo_polygons(root):
    write_images(root, f"{{split}}/images/{ROBOFLOW_STEM}.png")
    write_annotations(root, f"{{split}}/labels/{ROBOFLOW_STEM}.txt", partial(build_yolo, use_polygons=True))
    paths = "train: ../train/images\nval: ../val/images\ntest: ../test/images"
    write_file(root / "dataset.yaml", f"{paths}\nnc: 2\nnames: {BOX_CLASS_NAMES}\nroboflow:\n  version: 1\n")


@register_layout(has_boxes=True, has_splits=False)
def write_yolo_in_image_directory(root):
    write_images(root, "obj/f{index}.png")
    write_annotations(root, "obj/f{index}.txt", build_yolo)
    write_file(root / "obj/classes.txt", "\n".join(BOX_CLASS_NAMES))
    write_file(root / "obj/notes.txt", "Taken on Monday.")


@register_layout(has_masks=True, has_boxes=True)
def write_pascal_voc(root):
    write_images(root, "JPEGImages/f{index}.png", mask="SegmentationObject/f{index}.png")
    write_annotations(root, "Annotations/f{index}.xml", build_voc)
    (root / "SegmentationClass").mkdir()
    for _, index in FRAMES:
        image = Image.fromarray(generate_scene(index).mask)
        image.putpalette(MASK_COLORS.tobytes())
        image.save(root / f"SegmentationClass/f{index}.png")
    for list_name, indices in {**SPLIT_INDICES, "trainval": range(5), "cat_train": [4]}.items():
        write_list(root / f"ImageSets/Main/{list_name}.txt", "f{index}\n", indices)


@register_layout(has_masks=True, has_boxes=True, depth_pattern="depth/{split}/f{index}.png")
def write_labelme_in_image_directory(root):
    write_images(root, "{split}/f{index}.png")
    write_annotations(root, "{split}/f{index}.json", build_labelme)


@register_layout(has_masks=True, has_splits=False)
def write_cvat_masks(root):
    write_images(root, "JPEGImages/f{index}.png")
    write_color_masks(root / "SegmentationClass")
    write_color_masks(root / "SegmentationObject")
    labelmap_lines = ["# label:color_rgb:parts:actions", *build_labelmap_lines(MASK_CLASSES)]
    write_file(root / "labelmap.txt", "\n".join(labelmap_lines))
    write_list(root / "ImageSets/Segmentation/default.txt", "f{index}\n", range(5))


@register_layout(has_masks=True, has_boxes=True, depth_pattern="depth/{split}/f{index}.png")
def write_dataset_yaml_patterns(root):
    write_images(root, "cam/{split}/A{index}_left.png", mask="truth/{split}-A{index}.ids.png")
    write_images(root, "cam/{split}/A{index}_right.png")
    write_annotations(root, "boxes/v1/A{index}.xml", lambda index: build_voc(0))
    write_annotations(root, "boxes/v2/A{index}.xml", build_voc)
    lines = ["images: cam/{split}/{name}_left.png", "masks: truth/{split}-{name}.ids.png", "annotations: boxes/v2"]
    write_file(root / "dataset.yaml", "\n".join([*lines, f"classes: {MASK_CLASSES}"]))


def identify_frame(frame):
    """Return the split and the index of the scene that has the frame's pixels."""
    (match,) = [(split, index) for split, index in FRAMES if np.array_equal(frame.rgb, generate_scene(index).rgb)]
    return match


def assert_mask_matches_scene(frame, dataset, index):
    scene_values = np.array([MASK_VALUE_BY_NAME[category.name] for category in dataset.mask_classes])
    np.testing.assert_array_equal(scene_values[frame.mask], generate_scene(index).mask)


def assert_boxes_match_scene(frame, dataset, index):
    expected_boxes = [[x, y, x + width, y + height] for x, y, width, height in get_boxes_xywh(index)]
    np.testing.assert_allclose(frame.boxes.boxes_xyxy, expected_boxes, atol=0.001)
    assert [dataset.box_classes[class_index].name for class_index in frame.boxes.class_indices] == BOX_CLASS_NAMES


@pytest.mark.parametrize("has_depth", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layout_yields_the_written_frames(layout, has_depth):
    root = Path("data")
    layout.write(root)
    if has_depth:
        write_images(root, depth=layout.depth_pattern)

    result = ValidatedDataset(root)
    frames = result.read_frames()

    assert len(frames) == len(FRAMES)
    assert [record for record in result.problems if "val frame" not in record["problem"]] == []
    assert result.validation.is_auto_split != layout.has_splits
    for sample, frame in zip(result.dataset.samples, frames, strict=True):
        split, index = identify_frame(frame)
        assert (frame.depth_m is not None) == has_depth
        assert (frame.mask is not None) == layout.has_masks
        assert (frame.boxes is not None) == layout.has_boxes
        if layout.has_splits:
            assert sample.split == split
        if has_depth:
            np.testing.assert_allclose(frame.depth_m, generate_scene(index).depth_mm / 1000)
        if layout.has_masks:
            assert_mask_matches_scene(frame, result.dataset, index)
        if layout.has_boxes:
            assert_boxes_match_scene(frame, result.dataset, index)


def test_run_outputs_and_symlink_loops_are_not_scanned():
    root = Path("data")
    write_native(root)
    shutil.copytree(root / "masks", root / "runs/predict/masks")
    (root / "images/loop").symlink_to(root.resolve())
    assert len(ValidatedDataset(root).read_frames()) == 5


def test_depth_stored_only_as_npy_is_read():
    root = write_images("data", "rgb/f{index}.png")
    (root / "depth_npy").mkdir()
    for _, index in FRAMES:
        np.save(root / f"depth_npy/f{index}.npy", generate_scene(index).depth_mm)
    np.testing.assert_allclose(ValidatedDataset(root).read_frame("f3").depth_m, generate_scene(3).depth_mm / 1000)
