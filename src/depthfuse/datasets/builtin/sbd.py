"""Reads the Semantic Boundaries Dataset (SBD), alone or as additional training masks for PASCAL VOC."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from depthfuse.datasets.annotations.voc import VOC_CLASS_NAMES
from depthfuse.datasets.config import DatasetConfigFile, DatasetReadOptions
from depthfuse.datasets.dataset import Dataset, Sample
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.discovery.directory_dataset import open_directory_dataset
from depthfuse.io.directory_scan import Directory, PathParts
from depthfuse.io.file_pairing import get_stem
from depthfuse.io.files import read_lines
from depthfuse.io.matlab import ArraySource, LazyArray, open_matlab
from depthfuse.structures import Category

_CLASSES = tuple(Category(class_id, name) for class_id, name in enumerate(VOC_CLASS_NAMES))


@dataclass(frozen=True, slots=True)
class _SbdMask(LazyArray):
    """The mask in one of SBD's cls/*.mat files."""

    def read(self) -> NDArray:
        with open_matlab(self.path) as variables:
            return np.ascontiguousarray(variables["GTcls"]["Segmentation"], np.uint8)


def open_sbd(
    directories: list[Directory], config_file: DatasetConfigFile, options: DatasetReadOptions, diagnostics: Diagnostics
) -> Dataset | None:
    """Return the dataset if there are SBD masks, as cls/ beside img/ or as SegmentationClassAug/, otherwise None.

    Without PASCAL VOC's JPEGImages/, SBD keeps its own splits.
    """
    directory_by_parts = {directory.parts: directory for directory in directories}
    mat_directories = [
        directory
        for directory in _find_directories(directories, "cls")
        if (*directory.parts[:-1], "img") in directory_by_parts
    ]
    png_directories = _find_directories(directories, "SegmentationClassAug")
    if not mat_directories and not png_directories:
        return None
    voc_images = _index_by_stem(*_find_directories(directories, "JPEGImages"))

    masks: Mapping[str, ArraySource]
    if mat_directories:
        sbd_parts = mat_directories[0].parts[:-1]
        masks = _index_mat_masks(mat_directories[0])
        images = _index_by_stem(directory_by_parts[*sbd_parts, "img"]) | voc_images
        if not voc_images:
            samples = _build_sbd_samples(directory_by_parts[sbd_parts], images, masks)
            return Dataset(Path(directories[0].path), "SBD", samples, _CLASSES)
        directories = _exclude_sbd_directories(directories, sbd_parts)
    else:
        masks = _index_by_stem(png_directories[0])
        images = voc_images

    images_with_mask = {stem: images[stem] for stem in masks if stem in images}
    voc_dataset = open_directory_dataset(
        directories, config_file, options, diagnostics, externally_used_images=set(images_with_mask.values())
    )
    return _add_sbd_masks(voc_dataset, images_with_mask, masks) if options.includes_task("segment") else voc_dataset


def _find_directories(directories: list[Directory], name: str) -> list[Directory]:
    return [directory for directory in directories if directory.parts[-1:] == (name,)]


def _index_by_stem(*directories: Directory) -> dict[str, str]:
    """Return the paths of the files in `directories` by their stem."""
    return {get_stem(name): directory.get_file_path(name) for directory in directories for name in directory.file_names}


def _index_mat_masks(directory: Directory) -> dict[str, _SbdMask]:
    names = (name for name in directory.file_names if name.endswith(".mat"))
    return {get_stem(name): _SbdMask(directory.get_file_path(name)) for name in names}


def _build_sbd_samples(
    sbd_directory: Directory, images: Mapping[str, str], masks: Mapping[str, ArraySource]
) -> tuple[Sample, ...]:
    """Return a sample for each mask that has an image. Those that SBD's val.txt lists are val, the others train."""
    val_stems = set()
    if "val.txt" in sbd_directory.file_names:
        val_stems = {line for _, line in read_lines(sbd_directory.get_file_path("val.txt"))}
    return tuple(
        Sample("val" if stem in val_stems else "train", images[stem], mask=mask)
        for stem, mask in masks.items()
        if stem in images
    )


def _exclude_sbd_directories(directories: list[Directory], sbd_parts: PathParts) -> list[Directory]:
    """Return the directories outside SBD's archive, or all of them if SBD was extracted into the root."""
    archive_parts = sbd_parts[:-1] if sbd_parts[-2:-1] == ("benchmark_RELEASE",) else sbd_parts
    if not archive_parts:
        return directories
    return [directory for directory in directories if directory.parts[: len(archive_parts)] != archive_parts]


def _add_sbd_masks(voc_dataset: Dataset, images: Mapping[str, str], masks: Mapping[str, ArraySource]) -> Dataset:
    """Add SBD's `images` and `masks` to train, except for the images that VOC holds out or has its own mask for."""
    held_out_stems = {get_stem(sample.name) for sample in voc_dataset.samples if sample.split != "train"}
    voc_stems = set()
    samples = []
    for sample in voc_dataset.samples:
        stem = get_stem(sample.name)
        voc_stems.add(stem)
        uses_sbd_mask = sample.mask is None and stem not in held_out_stems
        samples.append(replace(sample, mask=masks.get(stem)) if uses_sbd_mask else sample)
    samples += [Sample("train", images[stem], mask=masks[stem]) for stem in sorted(images.keys() - voc_stems)]
    return replace(voc_dataset, layout="PASCAL VOC with SBD", samples=tuple(samples), mask_classes=_CLASSES)
