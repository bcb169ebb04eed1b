"""Writes NYUv2's `train` and `val` with model-labelled instance masks, on which the indoor models are trained.

The source has the layout images/, depth/, masks/ and annotations/, with a box for each connected region of 19 classes.
The output links to its images, depth maps and semantic masks. The table compares the new boxes with the source's.
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from instance_regions import MIN_OBJECT_AREA, count_pixels, find_regions, split_touching_objects
from tables import format_percent, print_header, print_row

import depthfuse
from depthfuse.io.images import read_image
from depthfuse.io.masks import read_mask
from depthfuse.labeling.box_segmenter import BoxSegmenter
from depthfuse.labeling.coco_records import LabeledObject, encode_object
from depthfuse.labeling.dataset_metadata import CAMERA_FILE, write_dataset_config
from depthfuse.metrics.detection import match_voc
from depthfuse.metrics.overlap import compute_box_overlaps
from depthfuse.structures import Frame, Mask, get_box_slices

# The other countable classes. A region of books, clothes, paper, shelves, blinds or curtains is not one object.
ADDED_CLASSES = (
    "bag", "cabinet", "floor mat", "mirror", "person", "picture", "refridgerator", "towel", "whiteboard", "window"
)  # fmt: skip
MASK_CLASS_BY_BOX_CLASS = {"garbage bin": "otherfurniture", "monitor": "otherprop"}  # the others have equal names
_MIN_IGNORED_AREA = 25  # in pixels; a smaller region is an artifact of the outlines


def read_boxes(document: dict, image_id: int) -> list[LabeledObject]:
    """Return the objects of one image of a COCO document, without masks."""
    name_by_id = {category["id"]: category["name"] for category in document["categories"]}
    objects = []
    for annotation in document["annotations"]:
        if annotation["image_id"] == image_id:
            left, top, width, height = annotation["bbox"]
            box = (left, top, left + width, top + height)
            objects.append(LabeledObject(name_by_id[annotation["category_id"]], box, None))
    return objects


def add_region(item: LabeledObject, mask: Mask, mask_classes: list[str]) -> LabeledObject:
    """Return `item` with the region of its class that spans its box."""
    class_index = mask_classes.index(MASK_CLASS_BY_BOX_CLASS.get(item.class_name, item.class_name))
    regions = find_regions(mask[get_box_slices(item.box)] == class_index)
    region = max(regions, key=lambda region: region.pixels.size)
    region = replace(region, left=region.left + item.box[0], top=region.top + item.box[1])
    return replace(item, mask=region, model_labelled="mask")


def find_unboxed_regions(
    objects: list[LabeledObject], mask: Mask, mask_classes: list[str], box_classes: list[str]
) -> Iterator[LabeledObject]:
    """Yield the regions of `box_classes` that `objects` do not cover. One that is too small is a crowd."""
    is_uncovered = np.ones(mask.shape, bool)
    for item in objects:
        is_uncovered[item.mask.window] &= ~item.mask.pixels
    for class_index in np.unique(mask[mask < len(mask_classes)]):
        if (name := mask_classes[class_index]) not in box_classes:
            continue
        for region in find_regions((mask == class_index) & is_uncovered):
            if (area := count_pixels(region)) >= _MIN_IGNORED_AREA:
                is_crowd = area < MIN_OBJECT_AREA or name not in ADDED_CLASSES
                yield LabeledObject(name, region.box, region, is_crowd, model_labelled="object")


def count_matches(objects: list[LabeledObject], targets: list[LabeledObject]) -> int:
    """Return how many of `targets` have an object of their class with a box IoU of at least 0.5."""
    if not objects or not targets:
        return 0
    overlaps = compute_box_overlaps(np.array([item.box for item in objects]), np.array([item.box for item in targets]))
    is_same_class = [[item.class_name == target.class_name for target in targets] for item in objects]
    _, matches = match_voc(overlaps.compute_iou() * is_same_class, np.zeros(len(targets), bool))
    return np.count_nonzero(matches >= 0)


def write_split(source: Path, output_directory: Path, split: str, segmenter: BoxSegmenter) -> None:
    """Write one split, and print its row of the table."""
    document = json.loads((source / f"annotations/{split}.json").read_text())
    id_by_name = {category["name"]: category["id"] for category in document["categories"]}
    id_by_name |= {name: index for index, name in enumerate(ADDED_CLASSES, max(id_by_name.values()) + 1)}
    mask_classes = (source / "classes.txt").read_text().splitlines()
    annotations = []
    match_count = 0
    compared_count = 0
    for image in document["images"]:
        stem = Path(image["file_name"]).stem
        rgb = read_image(source / "images" / split / image["file_name"], allow_gray16=False).pixels
        depth_m = depthfuse.read_depth(source / f"depth/{split}/{stem}.png", unit="mm")
        mask = read_mask(source / f"masks/{split}/{stem}.png")
        boxes = read_boxes(document, image["id"])
        regions = [add_region(item, mask, mask_classes) for item in boxes]
        regions += list(find_unboxed_regions(regions, mask, mask_classes, list(id_by_name)))
        objects = [item for item in regions if not item.is_crowd]
        objects = split_touching_objects(segmenter, Frame(rgb, depth_m), objects)
        crowds = [item for item in regions if item.is_crowd]
        for item in objects + crowds:
            annotations.append(encode_object(item, image["id"], id_by_name[item.class_name], mask.shape))
        compared_objects = [item for item in objects if item.class_name not in ADDED_CLASSES]
        match_count += count_matches(compared_objects, boxes)
        compared_count += len(compared_objects)

    labeled_document = {
        "images": [image | {"model_labelled": True} for image in document["images"]],
        "annotations": [{"id": index, **annotation} for index, annotation in enumerate(annotations, 1)],
        "categories": [{"id": category_id, "name": name} for name, category_id in id_by_name.items()],
    }
    (output_directory / f"annotations/{split}.json").write_text(json.dumps(labeled_document))
    for kind in ("images", "depth", "masks"):
        (output_directory / kind / split).mkdir(parents=True)
        for path in (source / kind / split).iterdir():
            (output_directory / kind / split / path.name).symlink_to(path.resolve())
    crowd_count = sum(annotation["iscrowd"] for annotation in annotations)
    recall = match_count / len(document["annotations"])
    precision = match_count / compared_count
    print_row(split, len(annotations) - crowd_count, crowd_count, format_percent(recall), format_percent(precision))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="a new directory")
    parser.add_argument("--splits", nargs="+", default=["train", "val"])
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    (options.out / "annotations").mkdir(parents=True)
    for name in ("classes.txt", CAMERA_FILE):
        shutil.copyfile(options.data / name, options.out / name)
    write_dataset_config(options.out, {"depth_unit": "mm"})
    segmenter = BoxSegmenter(threads=options.threads)
    print_header("Split", "Objects", "Ignored regions", "Recall of the source's boxes", "Precision")
    for split in options.splits:
        write_split(options.data, options.out, split, segmenter)


if __name__ == "__main__":
    main()
