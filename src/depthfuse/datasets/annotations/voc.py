"""PASCAL VOC XML files: one file of boxes for each image."""

import math
import re
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from depthfuse.datasets.annotations.base import Annotation, AnnotationSource, ImageAnnotations, get_valid_shape
from depthfuse.datasets.annotations.format_detection import DetectionContext
from depthfuse.datasets.annotations.geometry import enclose_rotated_box, parse_rotation
from depthfuse.datasets.annotations.interface import PerImageFormat, ReaderOptions
from depthfuse.datasets.annotations.xml_documents import read_xml_root
from depthfuse.errors import FileError
from depthfuse.io.class_names import normalize_class_name
from depthfuse.io.files import read_bytes

VOC_CLASS_NAMES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)

_FIX = "Export the annotations again as PASCAL VOC XML."
_OFFICIAL_DATABASE = re.compile(rb"<database>\s*The VOC20\d\d Database")


class VocFormat(PerImageFormat):
    """Selects all of a directory's XML files if a sample of them has an <annotation> element."""

    name = "VOC"
    display_name = "PASCAL VOC"
    suffix = ".xml"

    def select_files(self, file_names: list[str], context: DetectionContext) -> list[str]:
        cvat_names = set(context.select_cvat_files(file_names))
        names = [name for name in file_names if name not in cvat_names]
        has_voc_root = any(b"<annotation" in header for header in context.read_headers(names))
        return names if has_voc_root or context.expects_annotations else []

    def create_source(self, path: str, options: ReaderOptions) -> VocSource:
        return VocSource(path)


@dataclass(frozen=True, slots=True)
class VocSource(AnnotationSource):
    """One VOC file. A "difficult" object is read as a crowd."""

    def read(self) -> ImageAnnotations:
        root = read_xml_root(self.path, "annotation", _FIX)
        try:
            height = float(_get_text(root, "size/{*}height") or 0)
            width = float(_get_text(root, "size/{*}width") or 0)
            image_shape = get_valid_shape(height, width)
            elements = [element for element in root.iterfind("{*}object") if _get_text(element, "deleted") != "1"]
            annotations = [_parse_object(element) for element in elements]
        except ValueError as error:
            raise FileError(self.path, f"is invalid ({error}).", _FIX) from None
        return ImageAnnotations(annotations, image_shape, path=self.path)

    def is_official(self) -> bool:
        """Return whether the file is from the PASCAL VOC dataset, whose masks have the ids of `VOC_CLASS_NAMES`."""
        return _OFFICIAL_DATABASE.search(read_bytes(self.path)) is not None


def _get_text(element: Element, path: str) -> str:
    """Return the stripped text of the child at `path` in any XML namespace, or "" if there is none."""
    return (element.findtext(f"{{*}}{path}") or "").strip()


def _parse_object(element: Element) -> Annotation:
    """Return the annotation for an <object> element. Raise ValueError if it is invalid."""
    class_name = normalize_class_name(_get_text(element, "name"))
    box_element = element.find("{*}bndbox")
    if not class_name or box_element is None:
        raise ValueError("an <object> lacks its <name> or its <bndbox>")
    coordinates = [float(_get_text(box_element, tag)) for tag in ("xmin", "xmax", "ymin", "ymax")]
    if not math.isfinite(sum(coordinates)):
        raise ValueError(f"a box of {class_name} is not finite")

    x1, x2 = sorted(coordinates[:2])
    y1, y2 = sorted(coordinates[2:])
    # VOC's coordinates are 1-based and inclusive. A box without area stays empty, so that it is dropped later.
    if x1 < x2 and y1 < y2:
        x1 -= 1
        y1 -= 1
    is_difficult = _get_text(element, "difficult").lower() in ("1", "true", "yes")
    box = enclose_rotated_box((x1, y1, x2, y2), _parse_object_rotation(element))
    return Annotation(class_name, box, is_crowd=is_difficult)


def _parse_object_rotation(element: Element) -> float:
    """Return the degrees by which CVAT rotates the <bndbox> of an <object>, or 0."""
    for attribute in element.iterfind("{*}attributes/{*}attribute"):
        if _get_text(attribute, "name") == "rotation":
            return parse_rotation(_get_text(attribute, "value"))
    return 0.0
