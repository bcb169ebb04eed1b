"""Instance-id images, in which the pixels of each object have a value of their own."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from numpy.typing import NDArray

from depthfuse.datasets.annotations.base import (
    IGNORE_CLASS_NAME,
    Annotation,
    AnnotationSource,
    ImageAnnotations,
    Segmentation,
)
from depthfuse.io.label_images import find_label_windows
from depthfuse.io.masks import read_instance_ids
from depthfuse.structures import Bitmap, Box

type Region = tuple[Box, Segmentation]


def find_regions(instance_ids: NDArray) -> dict[int, Region]:
    """Return the xyxy box in pixels, and the segmentation, of each value above 0 in an (H, W) integer array."""
    regions: dict[int, Region] = {}
    for value, (rows, columns) in find_label_windows(instance_ids).items():
        box = (columns.start, rows.start, columns.stop, rows.stop)
        regions[value] = (box, [partial(_extract_bitmap, instance_ids[rows, columns], value, *box[:2])])
    return regions


def _extract_bitmap(instance_ids: NDArray, value: int, left: int, top: int) -> Bitmap:
    return Bitmap(instance_ids == value, left, top)


@dataclass(frozen=True, slots=True)
class InstanceIdSource(AnnotationSource):
    """One instance-id image. A value in neither mapping is not an object."""

    class_name_by_value: Mapping[int, str]  # IGNORE_CLASS_NAME marks unlabeled pixels
    crowd_name_by_value: Mapping[int, str]

    def read(self) -> ImageAnnotations:
        instance_ids = read_instance_ids(self.path)
        annotations = []
        for value, (box, segmentation) in find_regions(instance_ids).items():
            is_crowd = value in self.crowd_name_by_value
            class_name = (self.crowd_name_by_value if is_crowd else self.class_name_by_value).get(value)
            if class_name is not None:
                is_object = class_name != IGNORE_CLASS_NAME
                annotations.append(Annotation(class_name, box if is_object else None, is_crowd, segmentation))
        return ImageAnnotations(annotations, instance_ids.shape[:2], path=self.path)
