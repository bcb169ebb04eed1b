"""Converts a frame's objects to COCO's records, and assembles the records of a split into one file."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from depthfuse.datasets.annotations.base import (
    IGNORE_CLASS_NAME,
    Annotation,
    ImageAnnotations,
    ModelLabelledPart,
    Polygon,
    compute_bounding_box,
    is_axis_aligned_rectangle,
)
from depthfuse.datasets.annotations.rasterize import rasterize_instances
from depthfuse.datasets.dataset import Dataset, Sample
from depthfuse.io.masks import encode_rle
from depthfuse.io.orientation import ImageOrientation
from depthfuse.structures import Bitmap, Box, Category

_DECIMAL_COUNT = 3


@dataclass(frozen=True)
class LabeledObject:
    """An object or an ignored region, in pixels of the oriented image."""

    class_name: str
    box: Box
    mask: Bitmap | None
    is_crowd: bool = False
    polygons: Sequence[Polygon] = ()  # if not empty, they cover exactly the pixels of `mask`
    model_labelled: ModelLabelledPart | None = None
    score: float | None = None


class FrameRecord(msgspec.Struct):
    """The result of one frame, from which the annotation file and the report are built."""

    split: str
    image: dict[str, Any]  # the entry of `images`
    annotations: list[dict[str, Any]] | None  # without ids; None if the frame's objects are not annotated
    is_alignment_assumed: bool
    uncertainty: float | None  # None if this run has added no label
    added_counts: dict[str, int]


def assign_category_ids(classes: Sequence[Category]) -> dict[str, int]:
    """Return each class's id in the COCO file. All are shifted if one is 0, which CVAT reads as no label."""
    offset = max(0, 1 - min((category.id for category in classes), default=1))
    id_by_name = {category.name: category.id + offset for category in classes}
    id_by_name.setdefault(IGNORE_CLASS_NAME, max(id_by_name.values(), default=0) + 1)
    return id_by_name


def read_objects(
    dataset: Dataset, sample: Sample, orientation: ImageOrientation, annotations: ImageAnnotations
) -> list[tuple[Annotation, LabeledObject]]:
    """Return each annotation that has an area in the image, with its object."""
    shape = annotations.image_shape or orientation.shape
    items = list(annotations.annotations)
    # A void region has no box, but COCO requires one.
    void_indices = [index for index, item in enumerate(items) if item.class_name == IGNORE_CLASS_NAME and not item.box]
    if void_indices:
        for index, region in zip(void_indices, rasterize_instances(annotations, shape, void_indices), strict=True):
            items[index] = replace(items[index], box=region.box)
        dataset = replace(dataset, box_classes=(*dataset.box_classes, Category(-1, IGNORE_CLASS_NAME)))

    frame_boxes = dataset.read_boxes(sample, orientation, replace(annotations, annotations=items))
    boxes = frame_boxes.boxes
    scale_xy = orientation.shape[::-1] if annotations.is_normalized else (1, 1)
    pairs = []
    for index, box, mask in zip(frame_boxes.annotation_indices, boxes.boxes_xyxy, boxes.list_masks(), strict=True):
        item = items[index]
        polygons = _select_polygons(item, scale_xy, mask, orientation.shape)
        labeled_object = LabeledObject(
            item.class_name, tuple(box.tolist()), mask, item.is_crowd, polygons, item.model_labelled, item.score
        )
        pairs.append((item, labeled_object))
    return pairs


def _select_polygons(
    annotation: Annotation, scale_xy: tuple[int, int], mask: Bitmap | None, shape: tuple[int, int]
) -> list[Polygon]:
    """Return the annotation's polygons in pixels if they reproduce `mask`, which a covered or rotated one does not."""
    parts = [part for part in annotation.segmentation if not callable(part)]
    polygons = [(np.reshape(part, (-1, 2)) * scale_xy).ravel().tolist() for part in parts]
    if mask is None or not polygons or is_axis_aligned_rectangle(polygons):
        return []
    alone = Annotation(annotation.class_name, compute_bounding_box(polygons), segmentation=polygons)
    (bitmap,) = rasterize_instances(ImageAnnotations([alone]), shape, [0])
    return polygons if bitmap.box == mask.box and np.array_equal(bitmap.pixels, mask.pixels) else []


def encode_object(item: LabeledObject, image_id: int, category_id: int, shape: tuple[int, int]) -> dict[str, Any]:
    """Return the entry of `annotations` for an object in an image of `shape`, without its own id."""
    x1, y1, x2, y2 = map(float, item.box)
    segmentation: object = item.polygons
    if item.mask is not None and not item.polygons:
        segmentation = encode_rle(item.mask.expand_to(shape))
    record = {
        "image_id": image_id,
        "category_id": category_id,
        "bbox": [round(value, _DECIMAL_COUNT) for value in (x1, y1, x2 - x1, y2 - y1)],
        "area": round((x2 - x1) * (y2 - y1)) if item.mask is None else int(item.mask.pixels.sum()),
        "iscrowd": int(item.is_crowd),
        "segmentation": segmentation,
    }
    if item.score is not None:
        record["score"] = round(float(item.score), _DECIMAL_COUNT)
    # CVAT sets `iscrowd` on every mask that it exports, but it keeps the attributes that a label declares.
    attributes = {"model_labelled": item.model_labelled, "ignore": item.is_crowd}
    if any(attributes.values()):
        record["attributes"] = {name: value for name, value in attributes.items() if value}
    return record


def write_coco_file(path: Path, read_records: Callable[[], Iterable[FrameRecord]], id_by_name: dict[str, int]) -> None:
    """Write the annotated frames among `read_records()`, which is called twice so that none is kept in memory."""
    used_ids = set()

    def iterate_annotations() -> Iterator[dict[str, Any]]:
        annotation_ids = count(1)
        for record in read_records():
            for annotation in record.annotations or ():
                used_ids.add(annotation["category_id"])
                yield {"id": next(annotation_ids), **annotation}

    with path.open("wb") as file:
        file.write(b'{"info": {}, "licenses": []')
        _write_array(file, "images", (record.image for record in read_records() if record.annotations is not None))
        _write_array(file, "annotations", iterate_annotations())
        categories = (
            {"id": category_id, "name": name, "supercategory": ""}
            for name, category_id in id_by_name.items()
            if name != IGNORE_CLASS_NAME or category_id in used_ids
        )
        _write_array(file, "categories", categories)
        file.write(b"}\n")


def _write_array(file: IO[bytes], key: str, elements: Iterable[object]) -> None:
    """Append the member `key` to an open JSON object, with one line for each element."""
    file.write(f',\n"{key}": ['.encode())
    for index, element in enumerate(elements):
        file.write((b",\n" if index else b"\n") + msgspec.json.encode(element))
    file.write(b"\n]")
