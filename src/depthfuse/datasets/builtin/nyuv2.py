"""Reads NYU Depth v2 from nyu_depth_v2_labeled.mat, splits.mat and classMapping40.mat."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from depthfuse.datasets.annotations.base import (
    IGNORE_VALUE,
    Annotation,
    AnnotationSource,
    ImageAnnotations,
)
from depthfuse.datasets.annotations.instance_ids import find_regions
from depthfuse.datasets.config import DatasetConfigFile, DatasetReadOptions
from depthfuse.datasets.dataset import UNSPLIT, Dataset, Sample
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.discovery.path_parser import find_files_by_name
from depthfuse.errors import FileError
from depthfuse.io.calibration import Calibration
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.directory_scan import Directory
from depthfuse.io.matlab import LazyArray, open_hdf5, open_matlab
from depthfuse.structures import Camera, Category

LABELED_FILE_NAME = "nyu_depth_v2_labeled.mat"
# The standard 40 classes, in their published spelling. The labeled file has 894 "raw" classes.
CLASSES = (
    "wall", "floor", "cabinet", "bed", "chair", "sofa", "table", "door", "window", "bookshelf", "picture", "counter",
    "blinds", "desk", "shelves", "curtain", "dresser", "pillow", "mirror", "floor mat", "clothes", "ceiling", "books",
    "refridgerator", "television", "paper", "towel", "shower curtain", "box", "whiteboard", "person", "night stand",
    "toilet", "sink", "lamp", "bathtub", "bag", "otherstructure", "otherfurniture", "otherprop",
)  # fmt: skip
BOX_CLASS_NAMES = (
    "bathtub", "bed", "bookshelf", "box", "chair", "counter", "desk", "door", "dresser", "garbage bin", "lamp",
    "monitor", "night stand", "pillow", "sink", "sofa", "table", "television", "toilet",
)  # fmt: skip
BOX_CLASSES = tuple(Category(class_id, name) for class_id, name in enumerate(BOX_CLASS_NAMES, 1))

_CALIBRATION = Calibration("NYUv2's camera", Camera(518.8579, 519.4696, 325.5824, 253.7362, 640, 480))


@dataclass(frozen=True, slots=True)
class _FrameArray(LazyArray):
    """One frame of a variable in the labeled file."""

    variable: str
    frame_index: int
    class_id_by_raw_id: NDArray | None = None  # a lookup table to apply to the values

    def read(self) -> NDArray:
        with open_hdf5(self.path) as file:
            values = np.ascontiguousarray(file[self.variable][self.frame_index].T)
            return values if self.class_id_by_raw_id is None else self.class_id_by_raw_id.take(values)

    def __str__(self) -> str:
        return f"{self.path}:{self.variable}:{self.frame_index + 1:04d}"


@dataclass(frozen=True, slots=True)
class _BoxSource(AnnotationSource):
    """One frame's instances in the labeled file."""

    frame_index: int
    box_class_by_raw_id: dict[int, str]

    def read(self) -> ImageAnnotations:
        raw_ids = _FrameArray(self.path, "labels", self.frame_index).read()
        instance_numbers = _FrameArray(self.path, "instances", self.frame_index).read()  # from 1 within each class
        annotations = []
        for raw_id in np.flatnonzero(np.bincount(raw_ids.ravel())).tolist():
            if raw_id in self.box_class_by_raw_id:
                regions = find_regions(np.where(raw_ids == raw_id, instance_numbers, 0))
                for box, segmentation in regions.values():
                    annotations.append(Annotation(self.box_class_by_raw_id[raw_id], box, segmentation=segmentation))
        return ImageAnnotations(annotations, raw_ids.shape[:2], path=self.path)


def open_nyuv2(
    directories: list[Directory], config_file: DatasetConfigFile, options: DatasetReadOptions, diagnostics: Diagnostics
) -> Dataset | None:
    """Return the dataset if the labeled file is present and has not been extracted to images/, otherwise None."""
    path = next(find_files_by_name(directories, LABELED_FILE_NAME), None)
    if path is None or any(directory.parts[:1] == ("images",) for directory in directories):
        return None
    mapping_path = next(find_files_by_name(directories, "classMapping40.mat"), None)
    if mapping_path is None:
        fix = "Put classMapping40.mat and splits.mat beside it."
        raise FileError(path, "has 894 classes, and no file maps them to the standard 40.", fix)
    with open_matlab(mapping_path) as variables:
        class_ids = np.ravel(variables["mapClass"]).astype(int) - 1
        class_id_by_raw_id = np.array([IGNORE_VALUE, *class_ids]).astype(np.uint16)
        mapped_names = [CLASSES[class_id] for class_id in class_id_by_raw_id[1:]]
    with open_hdf5(path) as file:
        frame_count = len(file["images"])
        raw_names = ["".join(map(chr, file[reference][()].ravel())) for reference in file["names"][()].ravel()]

    box_class_by_raw_id = _map_box_classes(raw_names, mapped_names)
    samples = (
        Sample(
            split=split,
            rgb=_FrameArray(path, "images", index),
            depth=_FrameArray(path, "depths", index),
            mask=_FrameArray(path, "labels", index, class_id_by_raw_id),
            boxes=_BoxSource(path, index, box_class_by_raw_id),
            camera=_CALIBRATION,
            has_outlines=True,
        )
        for index, split in enumerate(_read_splits(directories, frame_count))
    )
    return Dataset(
        root=Path(directories[0].path),
        layout="NYUv2",
        samples=tuple(samples),
        mask_classes=tuple(Category(class_id, name) for class_id, name in enumerate(CLASSES)),
        box_classes=BOX_CLASSES,
        depth_format=DepthFormat("m"),
    )


def _map_box_classes(raw_names: list[str], mapped_names: list[str]) -> dict[int, str]:
    """Return the box class of each raw class id that has one, given its own name and its name among the 40."""
    box_class_by_raw_id = {}
    for raw_id, (raw_name, mapped_name) in enumerate(zip(raw_names, mapped_names, strict=False), 1):
        if mapped_name in BOX_CLASS_NAMES:
            box_class_by_raw_id[raw_id] = mapped_name
        elif raw_name in BOX_CLASS_NAMES:  # monitor and garbage bin, which are not among the 40
            box_class_by_raw_id[raw_id] = raw_name
    return box_class_by_raw_id


def _read_splits(directories: list[Directory], frame_count: int) -> list[str]:
    """Return the split of each frame according to splits.mat, or UNSPLIT where it gives none."""
    splits = [UNSPLIT] * frame_count
    for path in find_files_by_name(directories, "splits.mat"):
        with open_matlab(path) as variables:
            for split in ("train", "test"):
                for frame_number in np.ravel(variables[f"{split}Ndxs"]):
                    splits[int(frame_number) - 1] = split
    return splits
