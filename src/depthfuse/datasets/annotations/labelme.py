"""labelme JSON files: one file of polygons, rectangles, circles and masks for each image."""

import base64
import io
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from depthfuse.datasets.annotations.base import (
    IGNORE_CLASS_NAME,
    MIN_POLYGON_LENGTH,
    Annotation,
    AnnotationSource,
    ImageAnnotations,
    Segmentation,
    compute_bounding_box,
    convert_box_to_polygon,
    get_valid_shape,
    is_background,
)
from depthfuse.datasets.annotations.format_detection import DetectionContext
from depthfuse.datasets.annotations.geometry import convert_ellipse_to_polygon, merge_grouped_parts
from depthfuse.datasets.annotations.interface import PerImageFormat, ReaderOptions
from depthfuse.errors import FileError
from depthfuse.io.class_names import normalize_class_name
from depthfuse.io.images import require_valid_size
from depthfuse.io.json_documents import open_json_document
from depthfuse.structures import Bitmap

_FIX = "Open it in labelme, and save it again."
_ZERO_AREA_TYPES = ("point", "points", "line", "linestrip")
_POLYGON_TYPES = ("polygon", "oriented_rectangle", "rotation", "quadrilateral")


class _Shape(msgspec.Struct):
    """An entry of `shapes`."""

    label: str
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    mask: str | None = None  # a base64-encoded image
    difficult: bool | None = None
    flags: Any = None
    description: Any = None
    attributes: Any = None  # written by X-AnyLabeling


class _Document(msgspec.Struct, rename="camel"):
    """The fields of a labelme file that are read."""

    shapes: list[_Shape]
    image_height: float | None = None
    image_width: float | None = None


class LabelmeFormat(PerImageFormat):
    """Selects the JSON files that have `shapes`, and truncated ones where annotations are expected."""

    name = "labelme"
    display_name = "labelme"
    suffix = ".json"

    def select_files(self, file_names: list[str], context: DetectionContext) -> list[str]:
        names = context.select_json_files(file_names, "labelme")
        if names or context.expects_annotations:
            names += context.select_json_files(file_names, "truncated")
        return names

    def create_source(self, path: str, options: ReaderOptions) -> LabelmeSource:
        return LabelmeSource(path)


@dataclass(frozen=True, slots=True)
class LabelmeSource(AnnotationSource):
    """One labelme file."""

    def read(self) -> ImageAnnotations:
        with open_json_document(self.path, _Document, _FIX) as document:
            parts = [self._convert_shape(shape) for shape in document.shapes]
            image_shape = get_valid_shape(document.image_height or 0, document.image_width or 0)
        annotations = merge_grouped_parts(parts, [shape.group_id for shape in document.shapes])
        has_unread_fields = any(shape.flags or shape.description or shape.attributes for shape in document.shapes)
        return ImageAnnotations(
            annotations, image_shape, is_z_ordered=True, path=self.path, has_unread_fields=has_unread_fields
        )

    def _convert_shape(self, shape: _Shape) -> Annotation:
        """Return the annotation for `shape`. Raise ValueError if it is invalid."""
        class_name = normalize_class_name(shape.label)
        if not class_name:
            raise ValueError("a shape has no label")
        shape_type = shape.shape_type or "polygon"
        coordinates = [value for point in shape.points for value in point]
        if not all(map(math.isfinite, coordinates)):
            raise ValueError(f"a {shape_type} of {class_name} has a coordinate that is NaN or infinite")
        is_polygon = shape_type in _POLYGON_TYPES and len(coordinates) >= MIN_POLYGON_LENGTH
        if shape_type in _ZERO_AREA_TYPES or (shape_type == "polygon" and not is_polygon):
            return Annotation(class_name, None)
        if len(shape.points) < 2:
            raise ValueError(f"a {shape_type} of {class_name} has fewer than 2 points")

        is_object = class_name != IGNORE_CLASS_NAME and not is_background(class_name)
        box = compute_bounding_box([coordinates])
        segmentation: Segmentation
        if is_polygon:
            segmentation = [coordinates]
        elif shape_type == "rectangle":
            segmentation = [] if is_object else [convert_box_to_polygon(box)]
        elif shape_type == "circle":
            radius = math.dist(shape.points[0], shape.points[1])
            polygon = convert_ellipse_to_polygon(shape.points[0], (radius, radius))
            box = compute_bounding_box([polygon])
            segmentation = [polygon]
        elif shape_type == "mask" and shape.mask:
            left, top, right, bottom = map(int, box)
            box = (left, top, right + 1, bottom + 1)
            segmentation = [partial(self._decode_mask, shape.mask, left, top)]
        else:
            raise ValueError(f"the shape_type {shape_type!r} is unknown")
        return Annotation(class_name, box if is_object else None, bool(shape.difficult), segmentation)

    def _decode_mask(self, encoded_image: str, left: int, top: int) -> Bitmap:
        """Return the base64 `encoded_image` as a bitmap at (`left`, `top`). Raise FileError if it is corrupt."""
        try:
            with Image.open(io.BytesIO(base64.b64decode(encoded_image)), formats=("PNG", "JPEG")) as image:
                require_valid_size(self.path, *image.size)
                return Bitmap(np.asarray(image.convert("L")) > 0, left, top)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise FileError(self.path, f"has a corrupt mask ({error}).", _FIX) from None
