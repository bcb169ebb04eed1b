"""Reads datasets in the format of the BOP benchmark: SPLIT/SCENE/ with rgb/, depth/, mask_visib/ and JSON files."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from depthfuse.datasets.annotations.base import AnnotationSource
from depthfuse.datasets.builtin import bop_files
from depthfuse.datasets.class_lists import AnnotatedClasses, build_mask_classes
from depthfuse.datasets.config import DatasetConfig, DatasetConfigFile, DatasetReadOptions
from depthfuse.datasets.dataset import UNSPLIT, Dataset, Sample, mark_outlined_splits
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.splits import apply_saved_split
from depthfuse.errors import FileError
from depthfuse.io.dataset_files import BOP_CAMERA_FILE
from depthfuse.io.directory_scan import Directory
from depthfuse.io.file_pairing import get_suffix
from depthfuse.io.images import IMAGE_SUFFIXES, read_image_shape

_SPLITS = ("train", "val", "test")
_SPLIT_DIRECTORY = re.compile(r"(?P<split>train|val|test)(_.+)?")  # as in train_pbr and test_primesense
# A dataset.yaml with a path under one of these keys describes another layout.
_LAYOUT_KEYS = ("images", "depth", "masks", "masks_dir", "annotations", "instances", "infrared", "flow")

_SourceByFrame = dict[int, AnnotationSource]


@dataclass(frozen=True)
class _Scene:
    """The directories of one scene."""

    directory: Directory
    images: Directory
    depth: Directory | None
    masks: Directory | None


def open_bop(
    directories: list[Directory], config_file: DatasetConfigFile, options: DatasetReadOptions, diagnostics: Diagnostics
) -> Dataset | None:
    """Return the dataset if a directory contains scene_camera.json and rgb/ or gray/, otherwise None."""
    config = config_file.config
    scenes = _find_scenes(directories, config)
    if not scenes or options.is_legacy_run or any(getattr(config, key) for key in _LAYOUT_KEYS):
        return None
    if config.classes or config.names or config.label_mapping:
        raise FileError(config_file.path, "defines classes, but BOP names each class by its obj_id.", "Remove them.")

    samples = []
    for scene, split in zip(scenes, _assign_splits(scenes, config_file, options), strict=True):
        samples += _read_scene(scene, split, config, options, diagnostics)
    box_classes = _collect_classes(sample.boxes for sample in samples).build_box_classes(())
    mask_objects = _collect_classes(sample.mask for sample in samples)
    outlined_splits = [
        split
        for split in {sample.split for sample in samples}
        if _has_outlines(sample.boxes for sample in samples if sample.split == split)
    ]
    root = Path(directories[0].path)
    dataset = Dataset(root, "BOP", mark_outlined_splits(samples, outlined_splits), box_classes=box_classes)
    if mask_objects.segmented_names:
        mask_classes = build_mask_classes(mask_objects.build_box_classes(()), mask_objects.segmented_names)
        dataset = replace(dataset, mask_classes=mask_classes)
    else:
        dataset = dataset.with_samples(replace(sample, mask=None) for sample in dataset.samples)
    if dataset.splits == [UNSPLIT]:
        return apply_saved_split(dataset, root, ()) or dataset
    return dataset


def _find_scenes(directories: list[Directory], config: DatasetConfig) -> list[_Scene]:
    """Return the scenes, without the depth or the masks that `config` sets to none."""
    directory_by_parts = {directory.parts: directory for directory in directories}
    scenes = []
    for directory in directories:
        if BOP_CAMERA_FILE not in directory.file_names:
            continue
        images = directory_by_parts.get((*directory.parts, "rgb")) or directory_by_parts.get((*directory.parts, "gray"))
        depth = None if config.depth == () else directory_by_parts.get((*directory.parts, "depth"))
        masks = None if config.masks == () else directory_by_parts.get((*directory.parts, "mask_visib"))
        if images is not None:
            scenes.append(_Scene(directory, images, depth, masks))
    return scenes


def _assign_splits(scenes: list[_Scene], config_file: DatasetConfigFile, options: DatasetReadOptions) -> list[str]:
    """Return each scene's split, from dataset.yaml or else from the name of its parent directory."""
    requested_names = options.splits or options.extra_split_names
    splits = []
    for scene in scenes:
        parent_name = scene.directory.parts[-2] if len(scene.directory.parts) > 1 else UNSPLIT
        match = _SPLIT_DIRECTORY.fullmatch(parent_name)
        is_merged = match and parent_name not in requested_names and not getattr(config_file.config, match["split"])
        splits.append(match["split"] if match and is_merged else parent_name)

    for split in _SPLITS:
        for path in getattr(config_file.config, split) or ():
            indices = [index for index, scene in enumerate(scenes) if _is_inside(scene.images, path)]
            if not indices:
                problem = f"has `{split}: {path}`, which contains no BOP scene."
                raise FileError(config_file.path, problem, "Give a directory such as train_pbr or test/000002.")
            for index in indices:
                splits[index] = split
    # Without a val or test split, one is generated.
    if set(splits) <= {"train"} or set(splits).isdisjoint([*_SPLITS, *requested_names]):
        return [UNSPLIT] * len(scenes)
    return splits


def _is_inside(directory: Directory, path: str) -> bool:
    return PurePosixPath(*directory.parts).is_relative_to(path)


def _read_scene(
    scene: _Scene, split: str, config: DatasetConfig, options: DatasetReadOptions, diagnostics: Diagnostics
) -> list[Sample]:
    """Return the scene's samples. The JSON files of a split that is not in use are not read."""
    image_paths = _index_frames(scene.images, split, diagnostics)
    depth_paths = {} if scene.depth is None else _index_frames(scene.depth, split, diagnostics)
    is_in_use = options.splits is None or split == UNSPLIT or split in options.splits
    cameras = {}
    boxes: _SourceByFrame = {}
    masks: _SourceByFrame = {}
    if image_paths and is_in_use:
        image_shape = read_image_shape(next(iter(image_paths.values())))
        cameras = bop_files.read_cameras(scene.directory, image_shape)
        paths = [path for frame_id, path in image_paths.items() if frame_id not in cameras]
        diagnostics.add_for_files("error", paths, f"has no entry in {BOP_CAMERA_FILE}.", bop_files.FORMAT_FIX)
        if config.annotations != () and (options.includes_task("detect") or options.includes_task("segment")):
            with diagnostics.capture_errors():
                boxes, masks = _read_annotations(scene, image_shape, includes_masks=config.masks != ())
            requires_outlines = "instance" in options.tasks and not options.is_label_source  # `label` keeps the boxes
            if requires_outlines and masks and not _has_outlines(boxes.values()):
                boxes = masks  # the COCO file has only boxes
    return [
        Sample(split, path, depth_paths.get(frame_id), masks.get(frame_id), boxes.get(frame_id), cameras.get(frame_id))
        for frame_id, path in image_paths.items()
    ]


def _index_frames(directory: Directory, split: str, diagnostics: Diagnostics) -> dict[int, str]:
    """Return the path of each image file by frame id, and report those that are not named by a unique id."""
    path_by_id: dict[int, str] = {}
    for name in directory.file_names:
        if get_suffix(name) not in IMAGE_SUFFIXES:
            continue
        frame_id = bop_files.parse_frame_id(name)
        if frame_id is None or frame_id in path_by_id:
            fix = "Rename it as in 000012.png, or remove it."
            diagnostics.add_error(directory.get_file_path(name), "is not named by a unique frame id.", fix, split)
        else:
            path_by_id[frame_id] = directory.get_file_path(name)
    return path_by_id


def _read_annotations(
    scene: _Scene, image_shape: tuple[int, int], *, includes_masks: bool
) -> tuple[_SourceByFrame, _SourceByFrame]:
    """Return the sources of boxes and of masks. The COCO file has precedence for boxes, and mask_visib/ for masks."""
    file_names = scene.directory.file_names
    has_coco = bop_files.COCO_FILE in file_names
    objects: _SourceByFrame = {}
    if bop_files.OBJECTS_FILE in file_names and (scene.masks is not None or not has_coco):
        objects = bop_files.read_objects(scene.directory, image_shape, scene.masks)
    boxes = bop_files.read_coco_objects(scene.directory) if has_coco else objects
    if scene.masks is not None and not boxes:
        problem = f"has per-object masks, but there is no {bop_files.OBJECTS_FILE} with their classes."
        raise FileError(scene.masks.path, problem, "Add that file, or write `masks: none` in dataset.yaml.")
    if scene.masks is not None and objects:
        return boxes, objects
    return boxes, boxes if has_coco and includes_masks else {}


def _has_outlines(sources: Iterable[AnnotationSource | None]) -> bool:
    return any(source.read().has_outlines for source in sources if source)


def _collect_classes(sources: Iterable[object]) -> AnnotatedClasses:
    """Return the classes in those of `sources` that are annotations."""
    classes = AnnotatedClasses()
    for source in sources:
        if isinstance(source, AnnotationSource):
            classes.add(source.read())
    return classes
