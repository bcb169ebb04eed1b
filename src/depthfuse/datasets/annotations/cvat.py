"""XML files in the format "CVAT for images": the boxes, polygons, ellipses and masks of many images."""

from dataclasses import dataclass
from functools import partial
from xml.etree.ElementTree import Element

from depthfuse.datasets.annotations.base import (
    MIN_POLYGON_LENGTH,
    Annotation,
    AnnotationSource,
    ImageAnnotations,
    compute_bounding_box,
    get_valid_shape,
)
from depthfuse.datasets.annotations.format_detection import DetectionContext
from depthfuse.datasets.annotations.geometry import (
    convert_ellipse_to_polygon,
    enclose_rotated_box,
    merge_grouped_parts,
    parse_rotation,
)
from depthfuse.datasets.annotations.interface import AnnotationIndex, MultiImageFormat
from depthfuse.datasets.annotations.rle import decode_rle
from depthfuse.datasets.annotations.unsupported_formats import identify_unsupported_format
from depthfuse.datasets.annotations.xml_documents import read_xml_root
from depthfuse.errors import FileError
from depthfuse.io.class_names import normalize_class_name
from depthfuse.io.images import require_valid_size
from depthfuse.structures import Bitmap

_FIX = 'Export the annotations again as "CVAT for images".'
_ZERO_AREA_TAGS = ("points", "polyline", "skeleton")
_CUBOID_KEYS = [f"{axis}{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br") for axis in "xy"]


class CvatFormat(MultiImageFormat):
    """Selects the XML files whose root is <annotations>, unless they have the tracks of a video."""

    name = "CVAT"
    display_name = "CVAT for images"
    suffix = ".xml"

    def select_files(self, file_names: list[str], context: DetectionContext) -> list[str]:
        names = context.select_cvat_files(file_names)
        return [name for name in names if not identify_unsupported_format(context.directory.get_file_path(name))]

    def read_index(self, path: str) -> AnnotationIndex:
        images = read_xml_root(path, "annotations", _FIX).findall("image")
        if not images or not all(image.get("name") for image in images):
            raise FileError(path, "has no <image>, or one without a name.", _FIX)
        sources = [CvatSource(path, _convert_element(image), _list_shapes(image)) for image in images]
        return AnnotationIndex([source.image_path for source in sources], sources)


@dataclass(frozen=True, slots=True)
class _Node:
    """An XML element without its children."""

    tag: str
    attributes: dict[str, str]
    has_children: bool  # a shape's children are its custom attributes, or a skeleton's points

    def get_text(self, key: str) -> str:
        """Return the attribute `key`. Raise ValueError if it is absent."""
        if key not in self.attributes:
            raise ValueError(f"a <{self.tag}> lacks its {key}")
        return self.attributes[key]

    def parse_numbers(self, *keys: str) -> list[float]:
        """Return the attributes `keys` as numbers. Raise ValueError if one is absent or not a number."""
        return [float(self.get_text(key)) for key in keys]


def _convert_element(element: Element) -> _Node:
    return _Node(element.tag, element.attrib, len(element) > 0)


def _list_shapes(image: Element) -> list[_Node]:
    """Return the shapes of an <image>. A <tag> labels the whole image, so it is not one."""
    return [_convert_element(child) for child in image if child.tag != "tag"]


@dataclass(frozen=True, slots=True)
class CvatSource(AnnotationSource):
    """One <image> of a CVAT file."""

    image: _Node
    shapes: list[_Node]

    @property
    def image_path(self) -> str:
        """The image's name. A project's export has a directory for each subset, and names may repeat across them."""
        name = self.image.get_text("name")
        subset = self.image.attributes.get("subset")
        return f"{subset}/{name}" if subset else name

    def read(self) -> ImageAnnotations:
        try:
            image_shape = get_valid_shape(*(float(self.image.attributes.get(key, 0)) for key in ("height", "width")))
            parts = [(shape, self._convert_shape(shape)) for shape in self.shapes]
            parts.sort(key=lambda part: _get_drawing_order(*part))
        except (ValueError, OverflowError) as error:
            raise FileError(self.path, f"is invalid for {self.image_path} ({error}).", _FIX) from None
        group_ids = [shape.attributes.get("group_id", "0") for shape, _ in parts]
        annotations = merge_grouped_parts(
            [annotation for _, annotation in parts], [None if group_id == "0" else group_id for group_id in group_ids]
        )
        return ImageAnnotations(
            annotations,
            image_shape,
            is_z_ordered=True,
            path=self.path,
            image_path=self.image_path,
            has_unread_fields=any(shape.has_children for shape in self.shapes),
        )

    def _convert_shape(self, shape: _Node) -> Annotation:
        """Return the annotation for `shape`. Raise ValueError if it is invalid."""
        class_name = normalize_class_name(shape.get_text("label"))
        if not class_name:
            raise ValueError(f"a <{shape.tag}> has an empty label")
        degrees = parse_rotation(shape.attributes.get("rotation"))
        match shape.tag:
            case "box":
                x1, y1, x2, y2 = shape.parse_numbers("xtl", "ytl", "xbr", "ybr")
                return Annotation(class_name, enclose_rotated_box((x1, y1, x2, y2), degrees))
            case "cuboid":
                return Annotation(class_name, compute_bounding_box([shape.parse_numbers(*_CUBOID_KEYS)]))
            case "polygon":
                polygon = list(map(float, shape.get_text("points").replace(";", ",").split(",")))
                if len(polygon) % 2 or len(polygon) < MIN_POLYGON_LENGTH:
                    raise ValueError("a <polygon> does not have at least three x,y pairs")
                return Annotation(class_name, compute_bounding_box([polygon]), segmentation=[polygon])
            case "ellipse":
                x, y, radius_x, radius_y = shape.parse_numbers("cx", "cy", "rx", "ry")
                outline = convert_ellipse_to_polygon((x, y), (radius_x, radius_y), degrees)
                return Annotation(class_name, compute_bounding_box([outline]), segmentation=[outline])
            case "mask":
                left, top, width, height = map(int, shape.parse_numbers("left", "top", "width", "height"))
                require_valid_size(f"{self.path}: a mask of {self.image_path}", max(width, 0), max(height, 0))
                decode_mask = partial(self._decode_mask, shape.get_text("rle"), left, top, width, height)
                return Annotation(class_name, (left, top, left + width, top + height), segmentation=[decode_mask])
        if shape.tag not in _ZERO_AREA_TAGS:
            raise ValueError(f"the shape <{shape.tag}> is unknown")
        return Annotation(class_name, None)

    def _decode_mask(self, runs_text: str, left: int, top: int, width: int, height: int) -> Bitmap:
        """Return the bitmap of comma-separated runs within a box. Raise FileError if the runs are invalid."""
        try:
            # CVAT's runs are in row-major order, so they are COCO's runs of the transposed mask.
            transposed = decode_rle(list(map(int, runs_text.split(","))), height=width, width=height)
        except ValueError, OverflowError:
            problem = f"has a mask of {self.image_path} whose runs do not cover exactly {width}x{height} pixels."
            raise FileError(self.path, problem, _FIX) from None
        return Bitmap(transposed.pixels.T, left + transposed.top, top + transposed.left)


def _get_drawing_order(shape: _Node, annotation: Annotation) -> tuple[int, float]:
    """Return a sort key: ascending z_order, and then descending area."""
    x1, y1, x2, y2 = annotation.box or (0, 0, 0, 0)
    return int(shape.attributes.get("z_order", 0)), -abs((x2 - x1) * (y2 - y1))
