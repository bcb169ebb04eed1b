"""Reads every file of a dataset once, to find unreadable files before training and to compute the statistics."""

import math
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import batched

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.concurrency import get_cpu_count, map_ordered
from depthfuse.datasets.annotations.base import AnnotationSource, ImageAnnotations
from depthfuse.datasets.dataset import Dataset
from depthfuse.datasets.diagnostics import Diagnostic, Diagnostics
from depthfuse.datasets.reading_progress import track_reading
from depthfuse.datasets.validation.object_sizes import compute_box_sides, compute_region_sides
from depthfuse.datasets.validation.statistics import (
    BOX_DTYPE,
    DEPTH_BIN_EDGES_M,
    FRAME_COLUMNS,
    FRAME_DTYPE,
    OBJECT_DTYPE,
    PIXEL_COUNT_DTYPE,
    THUMBNAIL_PIXEL_COUNT,
    THUMBNAIL_SIZE,
    DatasetStatistics,
    sample_evenly,
)
from depthfuse.errors import FileError
from depthfuse.io.depth_files import read_raw_values
from depthfuse.io.depth_statistics import MAX_SAMPLE_COUNT, sample_valid_depth
from depthfuse.io.exposure import classify_exposure
from depthfuse.io.image_similarity import create_thumbnail
from depthfuse.io.images import read_image
from depthfuse.io.masks import encode_runs, read_mask
from depthfuse.io.orientation import ImageOrientation
from depthfuse.structures import compute_relative_focal_length

# The number of frames whose mask regions are measured. In a dataset with no more frames than this, the
# depth statistics use every pixel.
_DETAILED_FRAME_COUNT = 32
_DEPTH_SAMPLE_COUNT = 4000
_HISTOGRAM_FRAME_WEIGHT = 1000  # the sum of one frame's counts in the depth histogram
_BATCH_SIZE = 8
_MAX_DEFAULT_THREADS = 8


@dataclass
class _FrameStatistics:
    """One frame's part of `DatasetStatistics`. The tables are bytes, so that they can be appended to buffers."""

    row: dict[str, float] = field(default_factory=lambda: dict.fromkeys(FRAME_COLUMNS, math.nan))
    thumbnail: bytes = bytes(THUMBNAIL_PIXEL_COUNT)
    pixels: bytes = b""
    boxes: bytes = b""
    regions: bytes = b""
    depth_unit: str | None = None
    depth_histogram: NDArray | int = 0
    diagnostics: list[Diagnostic] = field(default_factory=list)


def compute_statistics(
    dataset: Dataset, diagnostics: Diagnostics, threads: int | None = None, deadline: float = math.inf
) -> DatasetStatistics:
    """Read all samples, and add an error to `diagnostics` for each unreadable file.

    Raise DepthfuseError once reading is projected to end after `deadline`, which is on the `time.monotonic` clock.
    """
    rows = array("f")
    thumbnails = bytearray()
    pixels = bytearray()
    boxes = bytearray()
    regions = bytearray()
    depth_units = set()
    depth_histogram = np.zeros(len(DEPTH_BIN_EDGES_M) - 1, np.int64)
    frame_count = len(dataset.samples)
    for frame in track_reading(_scan_frames(dataset, threads), frame_count, dataset.root, deadline):
        rows.extend(frame.row.values())
        thumbnails += frame.thumbnail
        pixels += frame.pixels
        boxes += frame.boxes
        regions += frame.regions
        depth_units.add(frame.depth_unit)
        depth_histogram += frame.depth_histogram
        for diagnostic in frame.diagnostics:
            diagnostics.add(diagnostic)
    return DatasetStatistics(
        frames=np.frombuffer(rows, FRAME_DTYPE),
        thumbnails=np.frombuffer(thumbnails, np.uint8).reshape(frame_count, THUMBNAIL_PIXEL_COUNT),
        pixels=np.frombuffer(pixels, PIXEL_COUNT_DTYPE),
        boxes=np.frombuffer(boxes, BOX_DTYPE),
        regions=np.frombuffer(regions, OBJECT_DTYPE),
        depth_units=sorted(filter(None, depth_units)),
        depth_histogram=depth_histogram,
    )


def _scan_frames(dataset: Dataset, threads: int | None) -> Iterator[_FrameStatistics]:
    """Yield the statistics of each frame in order. Few batches are buffered, so that memory use is bounded."""
    all_indices = range(len(dataset.samples))
    indices_with_mask = [index for index in all_indices if dataset.samples[index].mask]
    detailed_indices = set(sample_evenly(indices_with_mask or all_indices, _DETAILED_FRAME_COUNT))

    def scan_batch(indices: tuple[int, ...]) -> list[_FrameStatistics]:
        return [_FrameScanner(dataset, index, is_detailed=index in detailed_indices).scan() for index in indices]

    worker_count = threads or min(get_cpu_count(), _MAX_DEFAULT_THREADS)
    batches = batched(all_indices, _BATCH_SIZE, strict=False)
    for batch in map_ordered(scan_batch, batches, worker_count, buffer_size=3 * worker_count + 1):
        yield from batch


class _FrameScanner:
    """Reads the files of one sample. An error in one file is recorded, and the other files are still read."""

    def __init__(self, dataset: Dataset, index: int, *, is_detailed: bool) -> None:
        self._dataset = dataset
        self._index = index
        self._sample = dataset.samples[index]
        self._is_detailed = is_detailed
        self._statistics = _FrameStatistics()

    def scan(self) -> _FrameStatistics:
        """Return the sample's statistics and diagnostics."""
        orientation = self._try_call(self._scan_image)
        if orientation is None:
            self._decode_depth_and_mask()
            return self._statistics
        self._scan_camera(orientation)
        self._try_call(self._scan_depth, orientation)
        self._try_call(self._scan_auxiliary_input, orientation)
        annotations = self._try_call(self._dataset.read_annotations, self._sample, orientation)
        if annotations is not None:
            self._try_call(self._scan_boxes, orientation, annotations)
        if annotations is not None or self._sample.mask is not self._sample.boxes:  # else it would fail again
            self._try_call(self._scan_mask, orientation, annotations)
        return self._statistics

    def _try_call[*Args, T](self, function: Callable[[*Args], T], *arguments: *Args) -> T | None:
        """Return `function(*arguments)`. If it raises FileError, record the error and return None."""
        try:
            return function(*arguments)
        except FileError as error:
            self._statistics.diagnostics.append(Diagnostic.from_error(error))
            return None

    def _decode_depth_and_mask(self) -> None:
        """Find the errors in the depth and mask files of a sample whose image is unreadable."""
        sample = self._sample
        if sample.depth:
            self._try_call(read_raw_values, sample.depth)
        if sample.mask and not isinstance(sample.mask, AnnotationSource):
            self._try_call(read_mask, sample.mask, self._dataset.mask_colors)

    def _scan_image(self) -> ImageOrientation:
        """Record the image's size, exposure and thumbnail, and return its orientation."""
        image = read_image(self._sample.rgb, allow_gray16=True, preview=True, related_paths=self._dataset.image_sample)
        orientation = ImageOrientation.from_image(image, str(self._sample.rgb))
        height, width = orientation.shape
        is_color_dropout = classify_exposure(image.pixels) == "unusable"
        self._statistics.row.update(width=width, height=height, is_color_dropout=is_color_dropout)
        self._statistics.thumbnail = create_thumbnail(orientation.apply(image.pixels), THUMBNAIL_SIZE).tobytes()
        return orientation

    def _scan_camera(self, orientation: ImageOrientation) -> None:
        """Record the relative focal length, or a warning if the calibration is invalid or does not match the image."""
        try:
            camera = self._dataset.read_camera(self._sample, orientation)
        except FileError as error:
            self._statistics.diagnostics.append(Diagnostic.from_error(error, "warning"))
            return
        if camera is not None:
            self._statistics.row["focal_length"] = compute_relative_focal_length(camera)

    def _scan_depth(self, orientation: ImageOrientation) -> None:
        """Record the depth map's unit, invalid fraction, minimum, median, maximum and histogram."""
        statistics = self._statistics
        depth = self._dataset.read_depth(self._sample, orientation)
        if depth is None:
            return
        depth_m = depth.depth_m
        statistics.depth_unit = depth.unit
        statistics.row["is_unit_assumed"] = depth.is_unit_assumed
        statistics.row["invalid_fraction"] = 1 - cv2.countNonZero(depth_m) / depth_m.size
        is_small_dataset = len(self._dataset.samples) <= _DETAILED_FRAME_COUNT
        sorted_m = sample_valid_depth(depth_m, MAX_SAMPLE_COUNT if is_small_dataset else _DEPTH_SAMPLE_COUNT)
        if not sorted_m.size:
            return
        median_m = sorted_m[sorted_m.size // 2]
        statistics.row.update(min_depth_m=sorted_m[0], median_depth_m=median_m, max_depth_m=sorted_m[-1])
        cumulative_counts = np.searchsorted(sorted_m, DEPTH_BIN_EDGES_M) * _HISTOGRAM_FRAME_WEIGHT // sorted_m.size
        statistics.depth_histogram = np.diff(cumulative_counts)

    def _scan_auxiliary_input(self, orientation: ImageOrientation) -> None:
        auxiliary_input = self._dataset.read_auxiliary_input(self._sample, orientation)
        if auxiliary_input is not None:
            self._statistics.row["auxiliary_channels"] = auxiliary_input.shape[2]

    def _scan_boxes(self, orientation: ImageOrientation, annotations: ImageAnnotations) -> None:
        """Record each box's class, side and mask flag, and the numbers of dropped and out-of-bounds boxes."""
        frame_boxes = self._dataset.read_boxes(self._sample, orientation, annotations)
        self._statistics.row["dropped_box_count"] = frame_boxes.dropped_count
        self._statistics.row["out_of_bounds_box_count"] = frame_boxes.out_of_bounds_count
        boxes = frame_boxes.boxes
        has_mask = np.array([mask is not None for mask in boxes.list_masks()], bool)
        sides = compute_box_sides(boxes.boxes_xyxy, orientation.shape)
        is_object = ~boxes.is_crowd
        self._statistics.boxes = self._pack_rows(
            np.float32, boxes.class_indices, sides, is_object, is_object & has_mask
        )

    def _scan_mask(self, orientation: ImageOrientation, annotations: ImageAnnotations | None) -> None:
        """Record the pixel count of each mask value and, with `is_detailed`, the sizes of the connected regions."""
        mask = self._dataset.read_mask(self._sample, orientation, annotations)
        if mask is None:
            return
        run_values, run_lengths = encode_runs(mask)
        pixel_counts = np.bincount(run_values, run_lengths)
        values = np.flatnonzero(pixel_counts)
        self._statistics.row["has_mask"] = 1
        self._statistics.pixels = self._pack_rows(np.int32, values, pixel_counts[values])
        if self._is_detailed:
            self._statistics.regions = self._pack_rows(np.float32, *compute_region_sides(mask))

    def _pack_rows(self, dtype: type, *columns: NDArray) -> bytes:
        """Return the row-major bytes of a table of the frame's index, followed by the (M,) `columns`."""
        table: NDArray = np.full((1 + len(columns), len(columns[0])), self._index, dtype)
        table[1:] = columns
        return table.T.tobytes()
