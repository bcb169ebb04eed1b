"""The records that every annotation format is read into, their limits, and helpers for the readers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from depthfuse.errors import FileError
from depthfuse.io.images import MAX_PIXEL_COUNT
from depthfuse.structures import Bitmap, Box

IGNORE_VALUE = 65535  # marks unlabeled pixels in generated masks, and is ignored regardless of --void
IGNORE_CLASS_NAME = "__ignore__"  # labelme's name for a region that is excluded from losses and metrics
MIN_POLYGON_LENGTH = 6  # the coordinates of three vertices
MAX_ANNOTATION_COUNT = 25_000  # for each image
MAX_VERTEX_COUNT = 100_000  # for each polygon
MAX_COORDINATE = 10**9  # in absolute value

_MAX_RECTANGLE_LENGTH = 10  # the coordinates of four corners, with the first one repeated
_CORNER_TOLERANCE = 0.005  # as a fraction of the box's longer side

ModelLabelledPart = Literal["mask", "object"]  # "mask" is a model's outline for a human box
Polygon = Sequence[float]  # x, y, x, y, ...
Segmentation = Sequence[Polygon | Callable[[], Bitmap]]  # a bitmap is decoded only when a mask is rasterized


@dataclass(frozen=True, slots=True)
class Annotation:
    """One object or region. A point or a line has neither a box nor a segmentation."""

    class_name: str
    box: Box | None  # x1, y1, x2, y2; None if this is not a detection target
    is_crowd: bool = False
    segmentation: Segmentation = ()
    class_id: int | None = None  # None if the format has no class ids
    group_key: Hashable | None = None  # shared by the parts of one object, of which only one has a box
    model_labelled: ModelLabelledPart | None = None  # None if a human has made all of it
    score: float | None = None  # the confidence of the model that has labeled it

    @property
    def has_outline(self) -> bool:
        """Whether the segmentation is a mask, or polygons that do more than repeat a box."""
        polygons = [part for part in self.segmentation if not callable(part)]
        return len(polygons) < len(self.segmentation) or (bool(polygons) and not is_axis_aligned_rectangle(polygons))


@dataclass(frozen=True, slots=True)
class ImageAnnotations:
    """The annotations of one image, in its pixel coordinates unless `image_shape` or `is_normalized` is set.

    The constructor raises FileError if they exceed a limit, so that no reader passes such values to native code.
    """

    annotations: list[Annotation]
    image_shape: tuple[int, int] | None = None  # the height and width of the image at the time of annotation
    is_normalized: bool = False  # coordinates are fractions of the image's width and height
    is_z_ordered: bool = False  # later annotations cover earlier ones; otherwise smaller ones cover larger ones
    path: str = "An annotation file"  # for error messages
    image_path: str | None = None  # for error messages, if the file lists many images
    is_model_labelled: bool = False  # whether a model has selected the objects, of which there may be none
    has_unread_fields: bool = False  # whether a shape has keypoints, custom attributes or the like

    def __post_init__(self) -> None:
        if len(self.annotations) > MAX_ANNOTATION_COUNT:
            problem = f"{len(self.annotations):,} annotations, over the limit of {MAX_ANNOTATION_COUNT:,} per image"
            raise self.create_error(problem, "Split the image into tiles.")
        if self.image_shape and math.prod(self.image_shape) > MAX_PIXEL_COUNT:
            height, width = self.image_shape
            problem = f"the size {width}x{height}, over the limit of {MAX_PIXEL_COUNT // 10**6} megapixels"
            raise self.create_error(problem, "Correct the size, or downscale the image and its annotations.")
        for annotation in self.annotations:
            if annotation.box is not None:
                self._validate_coordinates(annotation.box, annotation.class_name)
            for part in annotation.segmentation:
                if not callable(part):
                    self._validate_coordinates(part, annotation.class_name)

    @property
    def has_outlines(self) -> bool:
        """Whether any object that is not a crowd has an outline."""
        return any(item.box and not item.is_crowd and item.has_outline for item in self.annotations)

    @property
    def has_model_labels(self) -> bool:
        """Whether a model has labeled the image, or any part of an annotation."""
        return self.is_model_labelled or any(item.model_labelled for item in self.annotations)

    def _validate_coordinates(self, coordinates: Sequence[float], class_name: str) -> None:
        """Raise FileError if a box or a polygon has too many coordinates, or one that is NaN or too large."""
        vertex_count = len(coordinates) // 2
        if vertex_count > MAX_VERTEX_COUNT:
            problem = f"a polygon of {vertex_count:,} vertices, over the limit of {MAX_VERTEX_COUNT:,}"
            raise self.create_error(problem, "Simplify it, or export it as a mask.")
        if max(map(abs, coordinates)) > MAX_COORDINATE or math.isnan(sum(coordinates)):
            problem = f"a shape of {class_name} with a coordinate that is NaN or beyond ±{MAX_COORDINATE:,}"
            raise self.create_error(problem, "Correct or remove the shape.")

    def create_error(self, content: str, fix: str) -> FileError:
        """Return the error that the file "has `content`" for this image."""
        location = f", for {self.image_path}," if self.image_path else ""
        return FileError(self.path, f"has{location} {content}.", fix)


@dataclass(frozen=True, slots=True)
class AnnotationSource(ABC):
    """A reference to one image's annotations in the file at `path`, which are read on demand."""

    path: str

    @abstractmethod
    def read(self) -> ImageAnnotations:
        """Return the annotations. Raise FileError if the file is invalid."""

    def __str__(self) -> str:
        return self.path


def is_background(class_name: str) -> bool:
    """Return whether `class_name` is "background", ignoring case and surrounding underscores."""
    return class_name.strip("_").lower() == "background"


def get_valid_shape(height: float, width: float) -> tuple[int, int] | None:
    """Return (height, width), or None unless both are positive. Tools write 0 for an unknown size.

    Raise ValueError if either is not finite.
    """
    if not math.isfinite(height) or not math.isfinite(width):
        raise ValueError(f"the image size {width:g} x {height:g} is not finite")
    return (int(height), int(width)) if min(height, width) >= 1 else None


def compute_bounding_box(polygons: Sequence[Polygon]) -> Box:
    """Return the xyxy box that encloses all vertices of `polygons`."""
    x_values = [x for polygon in polygons for x in polygon[0::2]]
    y_values = [y for polygon in polygons for y in polygon[1::2]]
    return min(x_values), min(y_values), max(x_values), max(y_values)


def convert_box_to_polygon(box: Box) -> Polygon:
    """Return the polygon of an xyxy box's four corners."""
    x1, y1, x2, y2 = box
    return x1, y1, x2, y1, x2, y2, x1, y2


def is_axis_aligned_rectangle(polygons: Sequence[Polygon]) -> bool:
    """Return whether `polygons` is one axis-aligned rectangle, which tools write for an object with only a box."""
    if len(polygons) != 1 or len(polygons[0]) > _MAX_RECTANGLE_LENGTH:
        return False
    x1, y1, x2, y2 = compute_bounding_box(polygons)
    tolerance = _CORNER_TOLERANCE * max(x2 - x1, y2 - y1)
    vertices = list(zip(polygons[0][0::2], polygons[0][1::2], strict=True))
    if not all(min(x - x1, x2 - x) <= tolerance and min(y - y1, y2 - y) <= tolerance for x, y in vertices):
        return False
    occupied_corners = {(x > (x1 + x2) / 2, y > (y1 + y2) / 2) for x, y in vertices}
    return len(occupied_corners) != 3  # three corners form a right triangle
