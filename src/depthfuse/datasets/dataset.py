"""A dataset: the files of each sample, the classes of their annotations, and how they are read as a `Frame`."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from depthfuse.datasets.annotations.base import IGNORE_VALUE, AnnotationSource, ImageAnnotations, is_background
from depthfuse.datasets.annotations.rasterize import decode_segmentations, rasterize_mask
from depthfuse.datasets.digests import compute_content_digest, compute_named_digest
from depthfuse.datasets.frame_boxes import FrameBoxes, convert_to_frame_boxes
from depthfuse.errors import FileError
from depthfuse.io.calibration import Calibration, read_calibration
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.frames import AlignedDepth, get_aligned_camera, read_aligned_auxiliary_input, read_aligned_depth
from depthfuse.io.images import Rgb, read_image
from depthfuse.io.masks import read_mask
from depthfuse.io.matlab import ArraySource
from depthfuse.io.orientation import ImageOrientation
from depthfuse.options.choices import Modality, Task
from depthfuse.structures import IGNORE_INDEX, AuxiliaryImage, Camera, Category, Frame, Mask

UNSPLIT = "all"  # the split of every sample in a dataset that has no splits
DEFAULT_VOID = 255

_SPLIT_ORDER = {"train": 0, "val": 1, "test": 2}
_UNKNOWN_INDEX = -2  # the class index of a mask value that is neither a class nor void


@dataclass(frozen=True, slots=True)
class Sample:
    """The files of one frame. An absent input or annotation is None."""

    split: str
    rgb: ArraySource
    depth: ArraySource | None = None
    mask: ArraySource | AnnotationSource | None = None
    boxes: AnnotationSource | None = None
    camera: Calibration | str | None = None
    auxiliary_input: str | None = None
    has_outlines: bool = False  # whether the objects in this split's `boxes` have outlines; some may have none
    has_model_annotations: bool = False  # whether a model has made a part of `boxes`

    @property
    def name(self) -> str:
        """The image's file name."""
        return os.path.basename(str(self.rgb))

    def has_target(self, task: Task) -> bool:
        """Return whether the sample has the mask, boxes, outlines or depth that `task` is trained on."""
        if task == "instance":
            return self.boxes is not None and self.has_outlines
        return {"segment": self.mask, "detect": self.boxes, "depth": self.depth}[task] is not None


def mark_outlined_splits(samples: Iterable[Sample], splits: Collection[str]) -> tuple[Sample, ...]:
    """Return `samples` with `has_outlines` set for those in `splits`."""
    return tuple(replace(sample, has_outlines=True) if sample.split in splits else sample for sample in samples)


@dataclass(frozen=True)
class Dataset:
    """The samples of one or more splits, and the settings with which they are read."""

    root: Path
    layout: str  # a description for reports
    samples: tuple[Sample, ...]
    mask_classes: tuple[Category, ...] | None = None  # None until the mask values have names
    box_classes: tuple[Category, ...] = ()
    depth_format: DepthFormat = field(default_factory=DepthFormat)
    void: int | None = DEFAULT_VOID  # the mask value of unlabeled pixels
    is_void_explicit: bool = False  # whether `void` comes from --void or dataset.yaml
    mask_colors: Mapping[Rgb, int] | None = None  # the class id of each color, for color masks
    modality: Modality = "depth"  # of the samples' `auxiliary_input`, if they have one
    excluded_classes: tuple[Category, ...] = ()  # the mask classes that are outside a class subset
    void_mask_classes: tuple[Category, ...] = ()  # those with a name such as `unlabeled`, whose pixels are ignored
    void_box_classes: tuple[Category, ...] = ()  # the same for boxes, which are omitted
    mask_id_by_value: Mapping[int, int] | None = None  # replaces these stored values of mask files; others are kept
    image_sample: tuple[str, ...] = ()  # the images that set the scale of those with more than 8 bits
    merged_names: Mapping[str, str] = field(default_factory=dict)  # the new name of each class that `merge` lists
    is_partially_annotated: bool | None = None  # as dataset.yaml states
    reads_instance_masks: bool = False  # set by `select_tasks`

    @property
    def splits(self) -> list[str]:
        """The names of the splits: train, val and test first, then the others in alphabetical order."""
        splits = {sample.split for sample in self.samples}
        return sorted(splits, key=lambda split: (_SPLIT_ORDER.get(split, len(_SPLIT_ORDER)), split))

    @property
    def annotated_tasks(self) -> tuple[Task, ...]:
        """The tasks for which at least one sample has a target."""
        tasks: list[Task] = ["segment", "detect", "instance", "depth"] if self.box_classes else ["segment", "depth"]
        return tuple(task for task in tasks if any(sample.has_target(task) for sample in self.samples))

    def with_samples(self, samples: Iterable[Sample]) -> Self:
        """Return a copy that has `samples` in place of its own."""
        return replace(self, samples=tuple(samples))

    def without_depth(self) -> Self:
        """Return a copy whose samples have no depth."""
        return self.with_samples(replace(sample, depth=None) for sample in self.samples)

    def select_tasks(self, tasks: Collection[Task]) -> Self:
        """Return a copy that reads only the annotations that `tasks` use. Depth remains, because it is an input.

        Instance masks are read only after this call with the task instance.
        """
        uses_outlines = "instance" in tasks
        samples = tuple(
            replace(
                sample,
                mask=sample.mask if "segment" in tasks else None,
                boxes=sample.boxes if "detect" in tasks or uses_outlines else None,
                has_outlines=sample.has_outlines and uses_outlines,
            )
            for sample in self.samples
        )
        return replace(self, samples=samples, reads_instance_masks=uses_outlines)

    def select_splits(self, splits: Collection[str]) -> Self:
        """Return a copy with only the samples in `splits`."""
        return self.with_samples(sample for sample in self.samples if sample.split in splits)

    def get_relative_name(self, sample: Sample) -> str:
        """Return the path of the sample's image relative to `root`, with forward slashes."""
        return str(sample.rgb).removeprefix(f"{self.root}{os.sep}").replace(os.sep, "/")

    def compute_frame_digests(self) -> list[str]:
        """Return the named digest of each sample's image. A checkpoint identifies its training frames by these."""
        return [compute_named_digest(sample.rgb) for sample in self.samples]

    def compute_content_digests(self) -> list[str]:
        """Return the content digest of each sample's image. A model records its training frames by these."""
        return [compute_content_digest(sample.rgb) for sample in self.samples]

    def contains_any_digest(self, digests: Iterable[str]) -> bool:
        """Return whether `digests` has the content digest of any image, or the named one that 0.7.0's models store."""
        digest_set = set(digests)
        return bool(digest_set) and any(
            compute_named_digest(sample.rgb) in digest_set or compute_content_digest(sample.rgb) in digest_set
            for sample in self.samples
        )

    def read(self, sample: Sample) -> Frame:
        """Return the frame of `sample`, with its EXIF orientation applied and with class indices in its mask."""
        image = read_image(sample.rgb, allow_gray16=True, related_paths=self.image_sample)
        orientation = ImageOrientation.from_image(image, str(sample.rgb))
        depth = self.read_depth(sample, orientation)
        annotations = self.read_annotations(sample, orientation)
        mask = self.read_mask(sample, orientation, annotations)
        camera = None
        with suppress(FileError):  # training needs no camera, and `compute_statistics` warns about the file
            camera = self.read_camera(sample, orientation)
        frame = Frame(
            rgb=orientation.apply(image.pixels),
            camera=camera,
            mask=None if mask is None else self.convert_to_class_indices(mask, sample.mask),
            boxes=None if annotations is None else self.read_boxes(sample, orientation, annotations).boxes,
            name=orientation.name,
            auxiliary_input=self.read_auxiliary_input(sample, orientation),
        )
        return frame if depth is None else depth.attach_to(frame)

    def read_camera(self, sample: Sample, orientation: ImageOrientation) -> Camera | None:
        """Return the intrinsics of the sample's oriented image, or None. Raise FileError if they are invalid."""
        calibration = self._read_calibration(sample)
        return None if calibration is None else get_aligned_camera(calibration, orientation)

    def read_auxiliary_input(self, sample: Sample, orientation: ImageOrientation) -> AuxiliaryImage | None:
        """Return the sample's (H, W, C) infrared image or optical flow, or None if it has neither."""
        if sample.auxiliary_input is None:
            return None
        return read_aligned_auxiliary_input(sample.auxiliary_input, orientation, self.modality)

    def read_depth(self, sample: Sample, orientation: ImageOrientation) -> AlignedDepth | None:
        """Return the sample's depth at its own resolution, or None. Raise FileError if it is not measured."""
        if sample.depth is None:
            return None
        depth = read_aligned_depth(sample.depth, orientation, self.depth_format, self._read_calibration(sample))
        if depth.origin != "measured":
            fix = (
                "A dataset's depth must be measured. Remove the file, and pass --depth-source estimated for estimates."
            )
            raise FileError(sample.depth, f"contains {depth.origin} depth that depthfuse wrote.", fix)
        return depth

    def read_annotations(self, sample: Sample, orientation: ImageOrientation) -> ImageAnnotations | None:
        """Return the annotations in `sample.boxes`, or None. Instance masks share their bitmaps with `read_mask`."""
        if sample.boxes is None:
            return None
        annotations = sample.boxes.read()
        if not self.reads_instance_masks:
            return annotations
        return decode_segmentations(annotations, annotations.image_shape or orientation.shape)

    def read_mask(
        self, sample: Sample, orientation: ImageOrientation, box_annotations: ImageAnnotations | None
    ) -> Mask | None:
        """Return the (H, W) mask of class ids, or None. `box_annotations` is from `read_annotations`, if known."""
        if sample.mask is None:
            return None
        if isinstance(sample.mask, AnnotationSource):
            annotations = box_annotations if box_annotations and sample.mask is sample.boxes else sample.mask.read()
            shape = annotations.image_shape or orientation.shape
            needs_orienting = _needs_orienting(orientation, shape, f"The image in {sample.mask}")
            mask = rasterize_mask(annotations, shape, self._mask_id_by_name)
        else:
            mask = self.read_mask_file(sample.mask)
            # Roboflow does not resize an empty mask with its image. It has no content that could be misaligned.
            if mask.shape != orientation.shape and self._is_empty_mask(mask):
                return np.full(orientation.shape, mask[0, 0], mask.dtype)
            needs_orienting = _needs_orienting(orientation, mask.shape, sample.mask)
        if mask is None:
            return None
        return orientation.resize_to_image(orientation.apply(mask) if needs_orienting else mask)

    def read_mask_file(self, source: ArraySource) -> Mask:
        """Return the (H, W) class ids of a mask file, after `mask_colors` and `mask_id_by_value` are applied."""
        mask = read_mask(source, self.mask_colors)
        return self._mask_id_table.take(mask) if self.mask_id_by_value else mask

    def read_boxes(self, sample: Sample, orientation: ImageOrientation, annotations: ImageAnnotations) -> FrameBoxes:
        """Return the boxes in `annotations` as xyxy in pixels of the oriented image, clipped to that image."""
        void_names = {category.name for category in self.void_box_classes}
        shape = annotations.image_shape
        needs_orienting = shape is not None and _needs_orienting(orientation, shape, f"The image in {sample.boxes}")
        return convert_to_frame_boxes(
            annotations,
            orientation,
            self._box_index_by_name,
            void_names=void_names,
            needs_orienting=needs_orienting,
            includes_masks=self.reads_instance_masks,
        )

    def convert_to_class_indices(self, mask: Mask, source: object) -> Mask:
        """Return a mask of class ids as class indices. Raise FileError, naming `source`, for an unknown value."""
        class_indices = self.class_index_by_value.take(mask)
        if class_indices.min() == _UNKNOWN_INDEX:
            raise self.create_unknown_value_error(int(mask[class_indices == _UNKNOWN_INDEX][0]), source)
        return class_indices

    def create_unknown_value_error(self, value: int, source: object) -> FileError:
        """Return the error for the mask `source`, which contains a `value` that is neither a class nor void."""
        class_count = len(self.mask_classes or ()) + len(self.void_mask_classes)
        fix = f"Correct the mask or the class list, or pass --void {value} if it marks unlabeled pixels."
        if value == class_count:
            fix += " If the list omits the background, add it as the first line."
        return FileError(source, f"contains the value {value}, which is not among the {class_count} classes.", fix)

    def is_unknown_value(self, values: NDArray) -> NDArray[np.bool_]:
        """Return which of the mask `values` are neither a class nor void."""
        return self.class_index_by_value[values] == _UNKNOWN_INDEX

    @cached_property
    def class_index_by_value(self) -> NDArray[np.int16]:
        """A lookup table from 16-bit mask values to class indices. Void and unknown values map to negative indices."""
        categories = self.mask_classes or ()
        background_indices = (index for index, category in enumerate(categories) if is_background(category.name))
        table = np.full(2**16, _UNKNOWN_INDEX, np.int16)
        table[[category.id for category in self.excluded_classes]] = next(background_indices, IGNORE_INDEX)
        table[[category.id for category in self.void_mask_classes]] = IGNORE_INDEX
        table[IGNORE_VALUE] = IGNORE_INDEX
        for index, category in enumerate(categories):
            if category.id >= 0:  # a negative id marks a class of the model that this dataset lacks
                table[category.id] = index
        if self.void is not None:
            table[self.void] = IGNORE_INDEX
        return table

    def _is_empty_mask(self, mask: Mask) -> bool:
        """Return whether all pixels of `mask` were stored as 0."""
        return bool((mask == self._mask_id_table[0]).all())

    def _read_calibration(self, sample: Sample) -> Calibration | None:
        """Return the sample's calibration. A per-frame file is parsed only on its first use."""
        if not isinstance(sample.camera, str):
            return sample.camera
        if sample.camera not in self._calibration_by_path:
            self._calibration_by_path[sample.camera] = read_calibration(sample.camera)
        return self._calibration_by_path[sample.camera]

    @cached_property
    def _calibration_by_path(self) -> dict[str, Calibration]:
        return {}

    @cached_property
    def _mask_id_table(self) -> NDArray[np.uint16]:
        id_by_value = self.mask_id_by_value or {}
        table = np.arange(2**16, dtype=np.uint16)
        table[list(id_by_value)] = list(id_by_value.values())
        return table

    @cached_property
    def _mask_id_by_name(self) -> dict[str, int]:
        return {category.name: category.id for category in (*self.excluded_classes, *(self.mask_classes or ()))}

    @cached_property
    def _box_index_by_name(self) -> dict[str, int]:
        return {category.name: index for index, category in enumerate(self.box_classes)}


def _needs_orienting(orientation: ImageOrientation, shape: tuple[int, ...], source: object) -> bool:
    """Return whether annotations for an image of `shape` precede the EXIF orientation. Raise if they do not fit."""
    return orientation.needs_orienting(
        shape, source, "Export the annotations again from this image.", is_sensor_data=False
    )
