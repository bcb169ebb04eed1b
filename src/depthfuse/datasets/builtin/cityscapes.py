"""Reads Cityscapes: fine and coarse annotations, and disparity with one camera file per frame."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from depthfuse.datasets.annotations.base import (
    IGNORE_VALUE,
    Annotation,
    AnnotationSource,
    ImageAnnotations,
    compute_bounding_box,
)
from depthfuse.datasets.annotations.instance_ids import find_regions
from depthfuse.datasets.config import DatasetConfigFile, DatasetReadOptions
from depthfuse.datasets.dataset import Dataset, Sample
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.discovery.path_parser import find_files_by_name
from depthfuse.errors import FileError
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.directory_scan import Directory
from depthfuse.io.files import read_bytes
from depthfuse.io.masks import read_mask
from depthfuse.io.matlab import LazyArray
from depthfuse.structures import Category

LAYOUT = "Cityscapes"
# By label id, which results and the benchmark's server use. The order is that of the train ids.
CLASSES = {
    7: "road",
    8: "sidewalk",
    11: "building",
    12: "wall",
    13: "fence",
    17: "pole",
    19: "traffic light",
    20: "traffic sign",
    21: "vegetation",
    22: "terrain",
    23: "sky",
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}
CATEGORIES = {
    "flat": ("road", "sidewalk"),
    "construction": ("building", "wall", "fence"),
    "object": ("pole", "traffic light", "traffic sign"),
    "nature": ("vegetation", "terrain"),
    "sky": ("sky",),
    "human": ("person", "rider"),
    "vehicle": ("car", "truck", "bus", "train", "motorcycle", "bicycle"),
}
# The detection classes of Schneider et al. None of them includes the class train.
MERGED_BOX_CLASSES = {
    "vehicle": ("car", "truck", "bus"),
    "bike": ("motorcycle", "bicycle"),
    "traffic sign": ("traffic sign",),
    "traffic light": ("traffic light",),
    "human": ("person", "rider"),
}

_MERGED_NAME_BY_CLASS = {member: name for name, members in MERGED_BOX_CLASSES.items() for member in members}
_INSTANCE_LABEL_IDS = (24, 25, 26, 27, 28, 31, 32, 33)
_POLYGON_LABEL_IDS = (19, 20)  # traffic lights and signs have no instance ids, so their boxes come from polygons
_MAX_LABEL_ID = 33
# In an instance mask, an object is label_id * _INSTANCE_FACTOR + its number. A smaller value is a crowd's label id.
_INSTANCE_FACTOR = 1000
_SPLITS = ("train", "val", "test", "train_extra")
_IMAGE_TYPE = "leftImg8bit"
_FILE_NAME = re.compile(
    r"(?P<frame>.+_\d{6}_\d{6})_"
    r"(?P<type>leftImg8bit|disparity|camera|gt(?:Fine|Coarse)_(?:labelIds|instanceIds|polygons))\.\w+"
)
_DOWNLOAD_FIX = "Download it again."


@dataclass(frozen=True, slots=True)
class _LabelIdMask(LazyArray):
    """A labelIds file, in which the ids outside CLASSES are read as IGNORE_VALUE."""

    def read(self) -> NDArray:
        label_ids = read_mask(self.path)
        if label_ids.max() > _MAX_LABEL_ID:
            problem = f"contains the value {label_ids.max()}, but Cityscapes' label ids end at {_MAX_LABEL_ID}."
            raise FileError(self.path, problem, _DOWNLOAD_FIX)
        table = [label_id if label_id in CLASSES else IGNORE_VALUE for label_id in range(_MAX_LABEL_ID + 1)]
        return np.array(table, np.uint16).take(label_ids)


class _PolygonObject(msgspec.Struct):
    label: str
    polygon: list[tuple[float, float]]
    deleted: int = 0


class _PolygonFile(msgspec.Struct):
    objects: list[_PolygonObject]


@dataclass(frozen=True, slots=True)
class _BoxSource(AnnotationSource):
    """The objects in the instanceIds file at `path`, and the boxes in the polygons file."""

    polygons_path: str
    merges_classes: bool

    def read(self) -> ImageAnnotations:
        instance_mask = read_mask(self.path)
        annotations = []
        for value, (box, segmentation) in find_regions(instance_mask).items():
            is_crowd = value < _INSTANCE_FACTOR
            label_id = value if is_crowd else value // _INSTANCE_FACTOR
            if label_id in _INSTANCE_LABEL_IDS:
                annotations.append(Annotation(CLASSES[label_id], box, is_crowd, segmentation))
        annotations += _read_polygon_boxes(self.polygons_path)
        if self.merges_classes:
            annotations = [
                replace(annotation, class_name=_MERGED_NAME_BY_CLASS[annotation.class_name])
                for annotation in annotations
                if annotation.class_name in _MERGED_NAME_BY_CLASS
            ]
        return ImageAnnotations(annotations, instance_mask.shape[:2], path=self.path)


def open_cityscapes(
    directories: list[Directory], config_file: DatasetConfigFile, options: DatasetReadOptions, diagnostics: Diagnostics
) -> Dataset | None:
    """Return the dataset if there are leftImg8bit images and other files with Cityscapes' names, otherwise None."""
    if not any(_IMAGE_TYPE in directory.parts for directory in directories):
        return None
    if colors_path := next(find_files_by_name(directories, "label_colors.txt"), None):
        problem = "shows that this dataset has Cityscapes' file names, but its own classes."
        raise FileError(colors_path, problem, "Export the annotations as COCO or as `Segmentation mask`.")
    paths_by_frame = _index_files(directories)
    if not any(paths.keys() - {_IMAGE_TYPE} for paths in paths_by_frame.values()):
        return None

    config = config_file.config
    mask_types = ("gtFine", "gtCoarse") if config.masks is None else config.masks
    samples = tuple(
        _build_sample(split, paths, mask_types, options)
        for (split, _), paths in paths_by_frame.items()
        if _IMAGE_TYPE in paths
    )
    if options.camera is None and config.camera is None and config.depth != ():
        disparity_paths = [sample.depth for sample in samples if sample.depth and not sample.camera]
        fix = "Extract camera_trainvaltest.zip, and for train_extra camera_trainextra.zip, beside the disparity."
        diagnostics.add_for_files("error", disparity_paths, "has no camera file.", fix)

    if options.merge_cityscapes_boxes:
        box_classes = [Category(class_id, name) for class_id, name in enumerate(MERGED_BOX_CLASSES, 1)]
    else:
        box_classes = [Category(label_id, CLASSES[label_id]) for label_id in _POLYGON_LABEL_IDS + _INSTANCE_LABEL_IDS]
    return Dataset(
        root=Path(directories[0].path),
        layout=LAYOUT,
        samples=samples,
        mask_classes=tuple(Category(label_id, name) for label_id, name in CLASSES.items()),
        box_classes=tuple(box_classes),
        depth_format=DepthFormat("cityscapes"),
    )


def _index_files(directories: list[Directory]) -> dict[tuple[str, str], dict[str, str]]:
    """Return, for each split and frame name, the paths of its files by type, such as "gtFine_labelIds"."""
    paths_by_frame: dict[tuple[str, str], dict[str, str]] = {}
    for directory in directories:
        split = next((part for part in reversed(directory.parts) if part in _SPLITS), None)
        if split is None:
            continue
        for file_name in directory.file_names:
            if match := _FILE_NAME.fullmatch(file_name):
                paths = paths_by_frame.setdefault((split, match["frame"]), {})
                paths[match["type"]] = directory.get_file_path(file_name)
    return paths_by_frame


def _build_sample(split: str, paths: dict[str, str], mask_types: Sequence[str], options: DatasetReadOptions) -> Sample:
    """Return the sample with the files in `paths`. Its mask is the first of `mask_types` that exists."""
    sample = Sample(split, paths[_IMAGE_TYPE], paths.get("disparity"), camera=paths.get("camera"))
    if split == "test":  # its annotation files are blank
        return sample
    mask_path = next(filter(None, (paths.get(f"{mask_type}_labelIds") for mask_type in mask_types)), None)
    boxes = None
    if "gtFine_instanceIds" in paths and "gtFine_polygons" in paths:
        boxes = _BoxSource(paths["gtFine_instanceIds"], paths["gtFine_polygons"], options.merge_cityscapes_boxes)
    return replace(sample, mask=_LabelIdMask(mask_path) if mask_path else None, boxes=boxes, has_outlines=True)


def _read_polygon_boxes(path: str) -> list[Annotation]:
    """Return the boxes of the traffic lights and signs in a polygons file."""
    try:
        objects = msgspec.json.decode(read_bytes(path), type=_PolygonFile).objects
    except msgspec.MsgspecError as error:
        raise FileError(path, f"is invalid ({error}).", _DOWNLOAD_FIX) from None
    class_names = [CLASSES[label_id] for label_id in _POLYGON_LABEL_IDS]
    annotations = []
    for item in objects:
        if item.label in class_names and item.polygon and not item.deleted:
            x1, y1, x2, y2 = compute_bounding_box([[coordinate for point in item.polygon for coordinate in point]])
            annotations.append(Annotation(item.label, (x1, y1, x2 + 1, y2 + 1)))  # the vertices are inclusive pixels
    return annotations
