"""Small synthetic scenes with annotations, and writers for datasets of them."""

import json
from typing import NamedTuple

import numpy as np
from PIL import Image

MASK_CLASSES = ["wall", "red thing", "near thing"]
CATEGORIES = [{"id": 3, "name": "red thing"}, {"id": 90, "name": "near thing"}]
CITYSCAPES_IDS = (7, 26, 24)  # road, car and person, in the order of MASK_CLASSES
WALL_MM = 4000
RED_MM = 2500
NEAR_MM = 1000

_RED_INDEX = 1
_NEAR_INDEX = 2
_OBJECT_DEPTH_MM = {_RED_INDEX: RED_MM, _NEAR_INDEX: NEAR_MM}


class Scene(NamedTuple):
    """One synthetic frame."""

    rgb: np.ndarray  # (H, W, 3) uint8
    depth_mm: np.ndarray  # (H, W) uint16
    mask: np.ndarray  # (H, W) uint8 indices into MASK_CLASSES
    boxes: list[dict]  # COCO annotations without an image id


def generate_scene(seed, width=112, height=84, block_size=None):
    """Return a wall, a red rectangle, and a near rectangle that has the wall's color and is visible only in depth.

    With `block_size`, both rectangles are aligned to a grid of that many pixels, and the near one is blue.
    """
    rng = np.random.default_rng(seed)
    rgb = rng.integers(100, 140, (height, width, 3), dtype=np.uint8)
    depth_mm = np.full((height, width), WALL_MM, np.uint16)
    mask = np.zeros((height, width), np.uint8)
    boxes = []
    for class_index, half_index in zip((_RED_INDEX, _NEAR_INDEX), rng.permutation(2), strict=True):
        bbox = _sample_bbox(rng, width, height, half_index, block_size)
        x, y, box_width, box_height = bbox
        region = np.s_[y : y + box_height, x : x + box_width]
        mask[region] = class_index
        depth_mm[region] = _OBJECT_DEPTH_MM[class_index]
        if class_index == _RED_INDEX:
            rgb[region] = (220, 30, 30)
        elif block_size:
            rgb[region] = (30, 30, 220)
        boxes.append({"category_id": CATEGORIES[class_index - 1]["id"], "bbox": bbox})
    return Scene(rgb, depth_mm, mask, boxes)


def generate_unfamiliar_image():
    """Return a green image, which is outside the domain of a model that is trained on the scenes."""
    return np.full((84, 112, 3), (0, 255, 0), np.uint8)


def _sample_bbox(rng, width, height, half_index, block_size):
    """Return a random [x, y, width, height] in the left (0) or the right (1) half of the image."""
    left = int(half_index * width // 2)
    box_width = int(rng.integers(width // 4, width // 2 - 4))
    box_height = int(rng.integers(height // 3, 2 * height // 3))
    x = left + int(rng.integers(width // 2 - box_width))
    y = int(rng.integers(height - box_height))
    if block_size:
        box_width = block_size * int(rng.integers(1, width // 2 // block_size + 1))
        box_height = block_size * int(rng.integers(1, (height - block_size) // block_size + 1))
        x = left
        y = block_size * int(rng.integers((height - box_height) // block_size + 1))
    return [x, y, box_width, box_height]


def build_polygon(x, y, width, height):
    """Return a rectangle with a fifth vertex on its top edge, so that it is read as a segmentation and not as a box."""
    return [x, y, x + width / 2, y, x + width, y, x + width, y + height, x, y + height]


def write_dataset(
    root, train_count=3, val_count=2, parts=("depth", "masks", "annotations"), sizes=((112, 84),), block_size=None
):
    """Write scenes in the native layout and return `root`. The frames cycle through `sizes`, as (width, height).

    With "outlines" in `parts`, the annotations have polygons, and so the dataset has the task instance.
    """
    for split, frame_count, first_seed in (("train", train_count, 0), ("val", val_count, 1000)):
        coco = {"images": [], "annotations": [], "categories": CATEGORIES}
        for index in range(frame_count):
            width, height = sizes[index % len(sizes)]
            scene = generate_scene(first_seed + index, width, height, block_size)
            file_name = f"{index}.png"
            save_image(root / "images" / split / file_name, scene.rgb)
            if "depth" in parts:
                save_image(root / "depth" / split / file_name, scene.depth_mm)
            if "masks" in parts:
                save_image(root / "masks" / split / file_name, scene.mask)
            coco["images"].append({"id": index, "file_name": file_name, "width": width, "height": height})
            for box in scene.boxes:
                outline = {"segmentation": [build_polygon(*box["bbox"])]} if "outlines" in parts else {}
                coco["annotations"].append({"image_id": index, **box, **outline})
        if frame_count and "annotations" in parts:
            (root / "annotations").mkdir(exist_ok=True)
            (root / "annotations" / f"{split}.json").write_text(json.dumps(coco))
    if "depth" in parts:  # no estimate can confirm the unit of a synthetic scene
        (root / "dataset.yaml").write_text("depth_unit: mm\n")
    (root / "classes.txt").write_text("\n".join(MASK_CLASSES) + "\n")
    return root


def write_cityscapes(
    root, split_sizes=(("train", 4), ("val", 2), ("test", 2), ("train_extra", 3)), width=128, height=64
):
    """Write scenes in the Cityscapes layout, with coarse annotations for train_extra, and return `root`."""
    camera = {"extrinsic": {"baseline": 0.2}, "intrinsic": {"fx": 500, "fy": 500, "u0": width / 2, "v0": height / 2}}
    frame_splits = [split for split, frame_count in split_sizes for _ in range(frame_count)]
    for index, split in enumerate(frame_splits):
        scene = generate_scene(index, width, height)
        stem = f"{split}/ulm/ulm_{index:06d}_000019"
        annotation_set = "gtCoarse" if split == "train_extra" else "gtFine"
        annotation_stem = f"{annotation_set}/{stem}_{annotation_set}"
        label_ids = np.array(CITYSCAPES_IDS, np.uint8)[scene.mask]
        instance_ids = np.where(scene.mask, 1000, 1).astype(np.uint16) * label_ids
        disparity = (1 + 256 * 100_000 / scene.depth_mm).astype(np.uint16)
        save_image(root / f"leftImg8bit/{stem}_leftImg8bit.png", scene.rgb)
        save_image(root / f"disparity/{stem}_disparity.png", disparity)
        save_image(root / f"{annotation_stem}_labelIds.png", label_ids)
        save_image(root / f"{annotation_stem}_instanceIds.png", instance_ids)
        (root / f"{annotation_stem}_polygons.json").write_text('{"objects": []}')
        (root / f"camera/{stem}").parent.mkdir(parents=True, exist_ok=True)
        (root / f"camera/{stem}_camera.json").write_text(json.dumps(camera))
    return root


def save_image(path, values, **options):
    """Save an array with Pillow, creating the parent directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path, **options)
    return path


def load_image(path):
    """Return an image file's pixels as Pillow decodes them."""
    with Image.open(path) as image:
        return np.array(image)


def edit_json(path, change):
    """Rewrite a JSON file after `change(document)` has modified its content in place."""
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
