"""Writes frames as a dataset: images/, depth/, dataset.yaml, camera.json, and each frame's origin."""

import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from depthfuse.io.depth import select_storage_unit, write_sensor_depth
from depthfuse.io.depth_statistics import has_depth_readings
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.exif import read_orientation
from depthfuse.io.file_pairing import get_frame_key
from depthfuse.io.images import encode_image, get_raw_mode, open_image
from depthfuse.io.intrinsics import are_cameras_equivalent
from depthfuse.io.orientation import has_same_aspect_ratio
from depthfuse.labeling.dataset_metadata import CAMERA_FILE, describe_depth, write_dataset_config
from depthfuse.labeling.extraction.source import SourceFrame
from depthfuse.progress import log
from depthfuse.structures import Camera, Frame

RECORDS_FILE = "frames.jsonl"

_COPIED_SUFFIX_BY_FORMAT = {"JPEG": ".jpg", "PNG": ".png"}
_MAX_PREFIX_LENGTH = 40


class DatasetWriter:
    """Writes the frames of the source at `source_path` to `directory`. `write_metadata` completes the dataset."""

    def __init__(self, directory: Path, source_path: Path, depth_format: DepthFormat) -> None:
        self._directory = directory
        self._name_prefix = _get_source_name(source_path)
        self._depth_format = depth_format
        self._camera: Camera | None = None
        self._has_one_camera = True
        self.frame_count = 0
        self.depth_count = 0
        self.depth_unit: str | None = None

    @property
    def camera(self) -> Camera | None:
        """The camera that all frames share, or None."""
        return self._camera if self._has_one_camera else None

    def write_frame(self, item: SourceFrame, fields: dict[str, Any]) -> None:
        """Write a frame's files, and append its record with the additional `fields`."""
        stem = f"{self._name_prefix}_{item.frame_input.output_stem}"
        # The image is last, so that an interruption leaves no image without its depth.
        depth_name = self._write_depth(stem, item.frame) if has_depth_readings(item.frame) else None
        image_name = self._write_image(stem, item)
        origin = {"source": str(item.frame_input.path), "frame": item.frame_index}
        with (self._directory / RECORDS_FILE).open("a", encoding="utf-8") as file:
            file.write(json.dumps({"image": image_name, "depth": depth_name, **origin, **fields}) + "\n")
        if self.frame_count == 0:
            self._camera = item.frame.camera
        self._has_one_camera &= _is_same_camera(self._camera, item.frame.camera)
        self.frame_count += 1

    def write_metadata(self, is_aligned: bool) -> None:
        """Write dataset.yaml and camera.json for the frames so far."""
        settings: dict[str, Any] = {"partially_annotated": True}
        if self.depth_unit is not None:
            settings |= describe_depth(self.depth_unit, self._depth_format, is_aligned=is_aligned)
        write_dataset_config(self._directory, settings)
        if self.camera is not None:
            (self._directory / CAMERA_FILE).write_text(json.dumps(asdict(self.camera), indent=2) + "\n")
        elif not self._has_one_camera:
            log.warning("The frames have different intrinsics, so the dataset has no %s.", CAMERA_FILE)

    def _write_depth(self, stem: str, frame: Frame) -> str:
        """Write the depth before any limit, and return the file's path within the dataset."""
        assert frame.sensor_depth_m is not None
        self.depth_unit = self.depth_unit or select_storage_unit(frame.depth_unit or "m")
        (self._directory / "depth").mkdir(exist_ok=True)
        path = write_sensor_depth(self._directory / "depth" / stem, frame.sensor_depth_m, self.depth_unit)
        self.depth_count += 1
        return f"depth/{path.name}"

    def _write_image(self, stem: str, item: SourceFrame) -> str:
        """Copy or encode the image, and return the file's path within the dataset."""
        (self._directory / "images").mkdir(exist_ok=True)
        source_path = item.frame_input.path
        suffix = _get_copy_suffix(source_path) if item.frame_input.frame_index is None else None
        name = f"images/{stem}{suffix or '.jpg'}"
        if suffix is None:
            (self._directory / name).write_bytes(encode_image(item.frame.rgb, "JPEG", quality=95, subsampling=0))
        else:
            shutil.copyfile(source_path, self._directory / name)
        return name


def _get_source_name(path: Path) -> str:
    """Return the prefix of the file names. It has no word such as rgb or depth, which would affect their pairing."""
    path = Path(os.path.abspath(path))  # noqa: PTH100
    names = [path.name if path.is_dir() else path.stem, *(parent.name for parent in path.parents)]
    return next(filter(None, map(get_frame_key, names)), "frame")[:_MAX_PREFIX_LENGTH]


def _get_copy_suffix(path: Path) -> str | None:
    """Return the suffix of an upright 8-bit JPEG or PNG, which every annotation tool displays alike, or else None."""
    with open_image(path) as image:
        if get_raw_mode(image) not in ("RGB", "L") or read_orientation(image, path) != 1:
            return None
        return _COPIED_SUFFIX_BY_FORMAT.get(image.format or "")


def _is_same_camera(camera: Camera | None, other: Camera | None) -> bool:
    """Return whether one calibration file describes both cameras, which may differ in resolution."""
    if camera is None or other is None or camera == other:
        return camera == other
    is_same_shape = has_same_aspect_ratio((camera.height, camera.width), (other.height, other.width))
    return is_same_shape and are_cameras_equivalent(camera, other)
