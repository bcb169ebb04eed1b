"""Writes the files of the labeled dataset, other than its COCO files: images, depth, masks, cameras and settings."""

import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from depthfuse.datasets.dataset import UNSPLIT, Dataset, Sample
from depthfuse.datasets.provenance import MODEL_MASK_DESCRIPTION
from depthfuse.io.calibration import Calibration, read_calibration
from depthfuse.io.depth import write_depth
from depthfuse.io.depth_encodings import is_radial_name
from depthfuse.io.depth_units import is_disparity_unit
from depthfuse.io.directory_scan import parse_name
from depthfuse.io.images import encode_image
from depthfuse.io.png import encode_png, insert_png_description
from depthfuse.labeling.dataset_metadata import CAMERA_FILE, describe_depth, write_dataset_config
from depthfuse.labeling.label_plan import LabelPlan
from depthfuse.labeling.label_source import LabelSource
from depthfuse.structures import Frame, Mask


class DatasetCopy:
    """The copy of `source` in `directory`. A frame's files are KIND/SPLIT/SEQUENCE/NAME."""

    def __init__(self, source: LabelSource, directory: Path) -> None:
        self._source = source
        self._dataset = source.dataset
        self._directory = directory
        calibrations = [_read_calibration(sample) for sample in self._dataset.samples]
        self._cameras = [_format_camera(calibration) for calibration in calibrations]
        self._stems = _assign_stems(self._dataset, self._cameras)
        self._copies_depth = _is_depth_copyable(source, calibrations)

    def get_image_name(self, index: int) -> str:
        """Return the path of a frame's image relative to its split's directory, as the COCO file lists it."""
        rgb = self._dataset.samples[index].rgb
        return self._stems[index] + (Path(rgb).suffix if isinstance(rgb, str) else ".png")

    def get_image_path(self, index: int) -> Path:
        """Return the path of a frame's image."""
        return self._get_split_directory("images", index) / self.get_image_name(index)

    def get_mask_path(self, index: int) -> Path:
        """Return the path of a frame's semantic mask, which may not exist."""
        return self._get_split_directory("masks", index) / f"{self._stems[index]}.png"

    def write_inputs(self, index: int, frame: Frame) -> None:
        """Write a frame's image, depth and auxiliary input. Files are copied wherever that keeps their meaning."""
        sample = self._dataset.samples[index]
        if isinstance(sample.rgb, str):
            self._copy_file(sample.rgb, "images", index)
        else:
            self._prepare_path("images", index, ".png").write_bytes(encode_image(frame.rgb, "PNG"))
        if sample.auxiliary_input is not None:
            self._copy_file(sample.auxiliary_input, self._dataset.modality, index)
        if frame.sensor_depth_m is None:
            return
        if self._copies_depth:
            self._copy_file(str(sample.depth), "depth", index)
        elif frame.is_unit_assumed:  # `write_depth` would state the unit, which `check` has yet to confirm
            np.save(self._prepare_path("depth", index, ".npy"), frame.sensor_depth_m)
        else:
            write_depth(self._prepare_path("depth", index, ""), frame.sensor_depth_m)

    def write_mask(self, index: int, class_ids: Mask, *, is_model_labelled: bool) -> None:
        """Write a frame's (H, W) semantic mask."""
        content = encode_png(class_ids.astype(np.uint8 if class_ids.max() < 256 else np.uint16))
        if is_model_labelled:
            content = insert_png_description(content, MODEL_MASK_DESCRIPTION)
        self._prepare_path("masks", index, ".png").write_bytes(content)

    def write_cameras(self) -> None:
        """Write one camera file for the dataset or, if the frames differ, one for each directory of images."""
        camera_by_directory = {self._directory: self._cameras[0]}
        if len(set(self._cameras)) > 1:
            camera_by_directory = {self.get_image_path(index).parent: text for index, text in enumerate(self._cameras)}
        for directory, text in camera_by_directory.items():
            if text:
                (directory / CAMERA_FILE).write_text(text, encoding="utf-8")

    def write_config(self, plan: LabelPlan, *, is_aligned: bool, is_partially_annotated: bool | None) -> None:
        """Write dataset.yaml."""
        dataset = self._dataset
        kinds = dict.fromkeys(("images", "depth", dataset.modality, "masks"))
        fields: dict[str, Any] = {kind: kind for kind in kinds if (self._directory / kind).is_dir()}
        if "depth" in fields:
            fields |= describe_depth(self._get_stated_unit(), dataset.depth_format, is_aligned=is_aligned)
        if "masks" in fields:
            fields["classes"] = {category.id: category.name for category in plan.masks.classes}
        if dataset.is_void_explicit:
            fields["void"] = "none" if dataset.void is None else dataset.void
        fields["class_ids"] = {category.name: category.id for category in plan.objects.classes} or None
        groups = defaultdict(list)
        for name, new_name in dataset.merged_names.items():
            groups[new_name].append(name)
        fields["merge"] = dict(groups) or None
        fields["partially_annotated"] = is_partially_annotated if plan.objects.classes else None
        write_dataset_config(self._directory, fields)

    def _get_stated_unit(self) -> str | None:
        """Return the unit of the copied depth files, or None if they state it themselves or it is only assumed."""
        units = self._source.statistics.depth_units
        is_default = self._source.statistics.is_unit_assumed and self._dataset.depth_format.integer_unit == "mm"
        return units[0] if self._copies_depth and len(units) == 1 and not is_default else None

    def _get_split_directory(self, kind: str, index: int) -> Path:
        split = self._dataset.samples[index].split
        return self._directory / kind / ("" if split == UNSPLIT else split)

    def _prepare_path(self, kind: str, index: int, suffix: str) -> Path:
        """Return the path of a frame's file in the directory `kind`, and create its parents."""
        path = self._get_split_directory(kind, index) / f"{self._stems[index]}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _copy_file(self, source_path: str, kind: str, index: int) -> None:
        shutil.copyfile(source_path, self._prepare_path(kind, index, Path(source_path).suffix))


def _read_calibration(sample: Sample) -> Calibration | None:
    return None if sample.camera is None else read_calibration(sample.camera)


def _format_camera(calibration: Calibration | None) -> str:
    """Return the content of a calibration file with only the color camera, or "" for None."""
    if calibration is None:
        return ""
    fields: dict[str, Any] = dict(zip(("fov", "vfov"), calibration.fov_degrees or (), strict=False))
    if calibration.color_camera is not None:
        fields = asdict(calibration.color_camera) | {"cropped": calibration.is_cropped}
    return json.dumps({key: value for key, value in fields.items() if value or key in ("cx", "cy")}, indent=2) + "\n"


def _is_depth_copyable(source: LabelSource, calibrations: Sequence[Calibration | None]) -> bool:
    """Return whether the depth files need no calibration, and at most one stated unit, to be read."""
    statistics = source.statistics
    depth_sources = [sample.depth for sample in source.dataset.samples if sample.depth is not None]
    is_any_unit_stated = (statistics.frames["is_unit_assumed"] == 0).any()
    return (
        all(isinstance(path, str) and not is_radial_name(path) for path in depth_sources)
        and not any(calibration and calibration.depth_camera for calibration in calibrations)
        and not any(map(is_disparity_unit, statistics.depth_units))
        and (len(statistics.depth_units) == 1 or not is_any_unit_stated)
    )


def _assign_stems(dataset: Dataset, cameras: Sequence[str]) -> list[str]:
    """Return each frame's unique path within its split, without a suffix. A directory has one of `cameras`."""
    paths = [PurePosixPath(dataset.get_relative_name(sample)) for sample in dataset.samples]
    sequences = [_get_sequence(path, sample.split) for path, sample in zip(paths, dataset.samples, strict=True)]
    common_length = len(os.path.commonprefix(sequences))  # noqa: RUF071 (they are tuples of names)
    cameras_by_sequence: defaultdict[object, dict[str, int]] = defaultdict(dict)
    for sample, sequence, camera in zip(dataset.samples, sequences, cameras, strict=True):
        numbers = cameras_by_sequence[sample.split, sequence]
        numbers.setdefault(camera, len(numbers) + 1)

    stems = []
    use_counts: defaultdict[object, int] = defaultdict(int)
    for sample, path, sequence, camera in zip(dataset.samples, paths, sequences, cameras, strict=True):
        numbers = cameras_by_sequence[sample.split, sequence]
        directories = [*sequence[common_length:], *([f"view{numbers[camera]}"] if len(numbers) > 1 else [])]
        # The name of a frame in a MATLAB file ends with its number.
        name = path.stem if isinstance(sample.rgb, str) else re.split(r"\W", path.name)[-1]
        stem = original_stem = "/".join([*directories, name]).encode(errors="replace").decode()  # JSON is UTF-8
        while use_counts[sample.split, stem.casefold()]:
            use_counts[sample.split, original_stem.casefold()] += 1
            stem = f"{original_stem}_{use_counts[sample.split, original_stem.casefold()]}"
        use_counts[sample.split, stem.casefold()] += 1
        stems.append(stem)
    return stems


def _get_sequence(image_path: PurePosixPath, split: str) -> tuple[str, ...]:
    """Return the names of the image's directories, without the words that state a kind of file or a split."""
    names = []
    for name in image_path.parent.parts:
        parsed = parse_name(name)
        if name not in (split, "/", ".."):
            names.append(parsed.remainder if parsed.kind or parsed.split else name)
    return tuple(filter(None, names))
