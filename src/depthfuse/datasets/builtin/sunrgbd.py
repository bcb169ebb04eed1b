"""Reads SUN RGB-D: one directory per frame, with the masks, boxes and splits in the toolbox's MATLAB files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthfuse.datasets.annotations.base import IGNORE_VALUE, Annotation, AnnotationSource, ImageAnnotations
from depthfuse.datasets.builtin import nyuv2
from depthfuse.datasets.config import DatasetConfigFile, DatasetReadOptions
from depthfuse.datasets.dataset import UNSPLIT, Dataset, Sample
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.discovery.path_parser import find_files_by_name
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.directory_scan import Directory
from depthfuse.io.matlab import LazyArray, open_hdf5, open_matlab
from depthfuse.structures import Category

# With NYUv2's names, so that a model of either dataset can be evaluated on the other.
CLASSES = nyuv2.CLASSES[:37]

_BOX_CLASS_BY_TOOLBOX_NAME = {name.replace(" ", "_"): name for name in nyuv2.BOX_CLASS_NAMES} | {"tv": "television"}
_SENSOR_NAMES = ("kv1", "kv2", "realsense", "xtion")
_INTRINSICS_FILE_NAME = "intrinsics.txt"


@dataclass(frozen=True, slots=True)
class _ToolboxMask(LazyArray):
    """One frame's mask in SUNRGBD2Dseg.mat, where 0 is unlabeled and the classes start at 1."""

    frame_index: int

    def read(self) -> NDArray:
        with open_hdf5(self.path) as file:
            reference = file["SUNRGBD2Dseg/seglabel"][self.frame_index, 0]
            values = file[reference][()].T.astype(np.intp)
            return np.array([IGNORE_VALUE, *range(len(CLASSES))], np.uint16).take(values)


@dataclass(frozen=True, slots=True)
class _BoxSource(AnnotationSource):
    """One frame's boxes, which have already been read from the file at `path`."""

    annotations: list[Annotation]

    def read(self) -> ImageAnnotations:
        return ImageAnnotations(self.annotations, path=self.path)


def open_sunrgbd(
    directories: list[Directory], config_file: DatasetConfigFile, options: DatasetReadOptions, diagnostics: Diagnostics
) -> Dataset | None:
    """Return the dataset if a directory contains intrinsics.txt, image/ and depth_bfx/, otherwise None."""
    directory_by_parts = {directory.parts: directory for directory in directories}
    frame_directories = [
        directory
        for directory in directories
        if _INTRINSICS_FILE_NAME in directory.file_names
        and all((*directory.parts, name) in directory_by_parts for name in ("image", "depth_bfx"))
    ]
    if not frame_directories:
        return None
    root = Path(directories[0].path)
    mask_by_key = _index_masks(directories)
    split_by_key = _read_splits(directories)
    boxes_by_key = _read_boxes(directories) if options.includes_task("detect") else {}
    if not mask_by_key and options.includes_task("segment"):
        has_own_masks = any("seg.mat" in directory.file_names for directory in frame_directories)
        add_diagnostic = diagnostics.add_error if has_own_masks else diagnostics.add_warning
        problem = "lacks SUN RGB-D's toolbox, which contains its masks and splits."
        add_diagnostic(root, problem, "Extract SUNRGBDtoolbox.zip there.")

    samples = []
    for directory in frame_directories:
        image_path = _find_file_by_suffix(directory_by_parts[*directory.parts, "image"], ".jpg")
        if image_path is None:
            continue
        key = _get_toolbox_key(Path(directory.path).absolute().as_posix())
        sample = Sample(
            split=split_by_key.get(key, "unlisted") if split_by_key else UNSPLIT,
            rgb=image_path,
            depth=_find_file_by_suffix(directory_by_parts.get((*directory.parts, "depth")), ".png"),
            mask=mask_by_key.get(key),
            boxes=boxes_by_key.get(key),
            camera=directory.get_file_path(_INTRINSICS_FILE_NAME),
        )
        samples.append(sample)
    return Dataset(
        root=root,
        layout="SUN RGB-D",
        samples=tuple(samples),
        mask_classes=tuple(Category(class_id, name) for class_id, name in enumerate(CLASSES)),
        box_classes=nyuv2.BOX_CLASSES,
        depth_format=DepthFormat("sunrgbd"),
    )


def _find_file_by_suffix(directory: Directory | None, suffix: str) -> str | None:
    """Return the path of the first file in `directory` whose name ends with `suffix`, or None."""
    if directory is None:
        return None
    return next((directory.get_file_path(name) for name in directory.file_names if name.endswith(suffix)), None)


def _get_toolbox_key(path: str) -> str:
    """Return a frame directory's path from the sensor name on. The toolbox has the paths of its authors' machine."""
    parts = [part for part in path.split("/") if part]
    sensor_indices = [index for index, part in enumerate(parts) if part in _SENSOR_NAMES]
    return "/".join(parts[max(sensor_indices, default=0) :])


def _convert_to_list(matlab_array: Any) -> list:
    """Return the elements of a MATLAB array. SciPy loads an array of one element as that element."""
    return [matlab_array] if isinstance(matlab_array, dict | str) else list(matlab_array)


def _index_masks(directories: list[Directory]) -> dict[str, _ToolboxMask]:
    """Return each frame's mask by toolbox key, or an empty dict if the toolbox's files are absent."""
    metadata_path = next(find_files_by_name(directories, "SUNRGBDMeta.mat"), None)
    masks_path = next(find_files_by_name(directories, "SUNRGBD2Dseg.mat"), None)
    if metadata_path is None or masks_path is None:
        return {}
    with open_matlab(metadata_path) as variables:
        rows = _convert_to_list(variables["SUNRGBDMeta"])
        return {
            _get_toolbox_key(row["sequenceName"]): _ToolboxMask(masks_path, index) for index, row in enumerate(rows)
        }


def _read_splits(directories: list[Directory]) -> dict[str, str]:
    """Return each frame's split by toolbox key, or an empty dict if allsplit.mat is absent."""
    path = next(find_files_by_name(directories, "allsplit.mat"), None)
    if path is None:
        return {}
    with open_matlab(path) as variables:
        # `alltrain` includes the val frames, so val must follow it.
        paths_by_split = {
            "train": variables["alltrain"],
            "val": variables["trainvalsplit"]["val"],
            "test": variables["alltest"],
        }
        return {
            _get_toolbox_key(frame_path): split
            for split, frame_paths in paths_by_split.items()
            for frame_path in _convert_to_list(frame_paths)
        }


def _read_boxes(directories: list[Directory]) -> dict[str, _BoxSource]:
    """Return each frame's boxes by toolbox key, or an empty dict if SUNRGBDMeta2DBB_v2.mat is absent."""
    path = next(find_files_by_name(directories, "SUNRGBDMeta2DBB_v2.mat"), None)
    if path is None:
        return {}
    with open_matlab(path) as variables:
        return {
            _get_toolbox_key(row["sequenceName"]): _BoxSource(path, _parse_objects(row["groundtruth2DBB"]))
            for row in _convert_to_list(variables["SUNRGBDMeta2DBB"])
        }


def _parse_objects(objects: Any) -> list[Annotation]:
    """Return the objects of NYUv2's box classes, converting their 1-based xywh boxes to 0-based xyxy."""
    annotations = []
    for item in _convert_to_list(objects):
        class_name = _BOX_CLASS_BY_TOOLBOX_NAME.get(str(item["classname"]).strip())
        if class_name is not None and np.size(item["gtBb2D"]) == 4:
            x, y, width, height = map(float, item["gtBb2D"])  # some are 8-bit integers, whose sums would overflow
            annotations.append(Annotation(class_name, (x - 1, y - 1, x - 1 + width, y - 1 + height)))
    return annotations
