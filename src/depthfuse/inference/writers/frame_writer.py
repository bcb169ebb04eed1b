"""Writes the files of one prediction: overlay, mask, depth, point cloud and JSON."""

import json
import os
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import DepthfuseError, require_choice
from depthfuse.inference.writers.frame_result import build_frame_result, get_mask_categories
from depthfuse.inference.writers.point_cloud import write_point_cloud
from depthfuse.inference.writers.viewer_frame import TrackingContext, ViewerFrame, build_viewer_frame
from depthfuse.io.depth import write_depth
from depthfuse.io.images import IMAGE_SUFFIXES, encode_image
from depthfuse.io.masks import encode_rle
from depthfuse.io.png import write_png
from depthfuse.options.choices import OutputKind, parse_list
from depthfuse.structures import RgbImage
from depthfuse.visualization.overlay import JPEG_QUALITY, OverlayStyle, draw_overlay

if TYPE_CHECKING:
    from depthfuse.inference.prediction import Prediction

DEFAULT_IMAGE_OUTPUTS: tuple[OutputKind, ...] = ("overlay", "mask", "depth", "json")

_FILE_ENDINGS = (".json", "_overlay.jpg", "_mask.png", "_depth.png", "_depth.tiff", ".ply")  # after a frame's stem


@dataclass(frozen=True)
class FrameOutput:
    """A frame's result, and the data that `SequenceWriter` requires beside it."""

    frame_name: str | None
    result: dict[str, Any]  # the contents of the frame's JSON file
    video_frame: RgbImage | None  # only for the output "video"
    segmentations: list[dict[str, Any] | None]  # each object's pixels as a COCO RLE, only for the output "coco"
    viewer_frame: ViewerFrame | None = None  # only for the output "rerun"


@dataclass(frozen=True)
class FrameWriter:
    """Writes the per-frame files among `outputs`. Several threads may call it concurrently."""

    output_directory: Path
    outputs: Collection[str] = DEFAULT_IMAGE_OUTPUTS
    video_style: OverlayStyle = field(default_factory=OverlayStyle)
    boxes_3d: bool = False  # whether the output "overlay" has 3D boxes in place of 2D boxes

    def write_frame(
        self,
        stem: str,
        prediction: Prediction,
        stream_fields: Mapping[str, Any] | None = None,
        tracking: TrackingContext | None = None,
    ) -> FrameOutput:
        """Write the files whose names start with `stem`. `stream_fields` are the `image`, `frame` and `time_s` keys."""
        result = build_frame_result(prediction, stream_fields)
        result["files"], result["depth_unit"] = self._write_binary_files(stem, prediction)
        if "json" in self.outputs:
            (self.output_directory / f"{stem}.json").write_text(json.dumps(result, indent=2) + "\n", encoding="utf-8")

        video_frame = draw_overlay(prediction, self.video_style) if "video" in self.outputs else None
        segmentations = []
        if "coco" in self.outputs:
            masks = map(prediction.pixels, prediction.objects or ())
            segmentations = [None if pixels is None else encode_rle(pixels) for pixels in masks]
        viewer_frame = None
        if "rerun" in self.outputs:
            viewer_frame = build_viewer_frame(prediction, tracking or TrackingContext())
        return FrameOutput(prediction.image_path, result, video_frame, segmentations, viewer_frame)

    def _write_binary_files(self, stem: str, prediction: Prediction) -> tuple[dict[str, str], str | None]:
        """Write the images and the point cloud. Return their names by output kind, and the unit of the depth file."""
        files = {}
        depth_unit = None
        if "overlay" in self.outputs:
            files["overlay"] = f"{stem}_overlay.jpg"
            overlay = encode_image(draw_overlay(prediction, boxes_3d=self.boxes_3d), "JPEG", quality=JPEG_QUALITY)
            (self.output_directory / files["overlay"]).write_bytes(overlay)
        if "mask" in self.outputs and prediction.mask is not None:
            files["mask"] = f"{stem}_mask.png"
            write_png(self.output_directory / files["mask"], _convert_to_class_ids(prediction))
        if "depth" in self.outputs and prediction.depth is not None and prediction.depth_source is not None:
            depth_stem = self.output_directory / f"{stem}_depth"
            path, file_unit = write_depth(depth_stem, prediction.depth, prediction.depth_source)
            depth_unit = None if prediction.depth_source == "relative" else file_unit
            files["depth"] = path.name
        if "ply" in self.outputs:
            files["ply"] = f"{stem}.ply"
            write_point_cloud(self.output_directory / files["ply"], prediction)
        return files, depth_unit


def save_prediction(
    prediction: Prediction, directory: Path, name: str | None, outputs: str | Iterable[str] | None
) -> dict[str, Path]:
    """Write the files of `Prediction.save` under an unused stem, and return their paths. A failure leaves none."""
    kinds = DEFAULT_IMAGE_OUTPUTS if outputs is None else ["json", *parse_list(outputs)]
    for kind in kinds:
        require_choice("`outputs`:", kind, (*DEFAULT_IMAGE_OUTPUTS, "ply"))
    if name is None:
        name = Path(prediction.image_path or "prediction").stem
    elif not name or Path(name).name != name or "\0" in name:
        raise DepthfuseError(f"name={name!r} is not a file name. Give its directory as `directory`.")
    has_file_suffix = directory.suffix.lower() in {*IMAGE_SUFFIXES, ".json", ".ply"}
    # In this order, because a concurrent call may create the directory between the two tests.
    if (has_file_suffix or directory.exists()) and not directory.is_dir():
        raise DepthfuseError(f"{directory} names a file. Give a directory as `directory`, and a file's stem as `name`.")

    directory.mkdir(parents=True, exist_ok=True)
    stem = _reserve_stem(directory, name)
    try:
        files = FrameWriter(directory, kinds).write_frame(stem, prediction).result["files"]
    except BaseException:
        for ending in _FILE_ENDINGS:
            (directory / f"{stem}{ending}").unlink(missing_ok=True)
        raise
    return {kind: directory / file_name for kind, file_name in {**files, "json": f"{stem}.json"}.items()}


def _reserve_stem(directory: Path, name: str) -> str:
    """Return one of NAME, NAME-2, ... under which no output exists, after creating its empty JSON file."""

    def format_stem(number: int) -> str:
        return name if number == 1 else f"{name}-{number}"

    def is_unused(number: int) -> bool:
        return not any(os.path.lexists(directory / f"{format_stem(number)}{ending}") for ending in _FILE_ENDINGS)

    while True:
        # An exponential search, because a camera loop saves thousands of predictions under one name.
        limit = 1
        while not is_unused(limit):
            limit *= 2
        stem = format_stem(bisect_left(range(limit), True, lo=limit // 2 + 1, key=is_unused))
        try:
            (directory / f"{stem}.json").touch(exist_ok=False)
        except FileExistsError:  # another thread or process has reserved it
            continue
        return stem


def _convert_to_class_ids(prediction: Prediction) -> NDArray:
    """Return the mask with the ids of the user's annotation files instead of class indices, in 8 bits if they fit."""
    class_ids = [category.id for category in get_mask_categories(prediction)]
    if prediction.mask.min() < 0:
        # IGNORE_INDEX is -1, so it selects the last entry.
        candidates = (prediction.void_id, 255, 65535)
        class_ids.append(next(value for value in candidates if value is not None and value not in class_ids))
    return np.array(class_ids, np.uint8 if max(class_ids) < 256 else np.uint16).take(prediction.mask)
