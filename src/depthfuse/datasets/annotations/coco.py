"""COCO JSON files: the boxes, polygons and RLE masks of many images."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

import msgspec

from depthfuse.datasets.annotations.base import (
    IGNORE_CLASS_NAME,
    MIN_POLYGON_LENGTH,
    Annotation,
    AnnotationSource,
    ImageAnnotations,
    ModelLabelledPart,
    Polygon,
    Segmentation,
    compute_bounding_box,
    get_valid_shape,
    is_axis_aligned_rectangle,
)
from depthfuse.datasets.annotations.format_detection import DetectionContext, has_annotation_name
from depthfuse.datasets.annotations.geometry import enclose_rotated_box, parse_rotation
from depthfuse.datasets.annotations.interface import AnnotationIndex, MultiImageFormat
from depthfuse.datasets.annotations.rle import decode_rle
from depthfuse.errors import FileError
from depthfuse.io.class_names import normalize_class_name
from depthfuse.io.coco import COCO_FIX, CocoDocument
from depthfuse.io.dataset_files import COCO_IMAGES_FILE, COCO_RESULTS_FILE
from depthfuse.io.images import require_valid_size
from depthfuse.io.json_documents import MAX_NESTING_DEPTH, open_json_document
from depthfuse.structures import Bitmap, Box

_MODEL_LABELLED_PARTS = get_args(ModelLabelledPart)
_OWN_ATTRIBUTES = ("model_labelled", "ignore")
_NESTING_PROBLEM = f"the attributes of an annotation are nested beyond the limit of {MAX_NESTING_DEPTH} levels"
_ALL_CROWDS_WARNING = (
    "marks every object as a crowd, as CVAT does with masks. They are read as ordinary objects.",
    "Set iscrowd to 0 on every annotation that is not a crowd.",
)
_PREDICTIONS_WARNING = (
    "holds the output of `predict`, so its objects count as model-labelled.",
    "`depthfuse label DATA --model MODEL` writes a dataset that can be corrected in CVAT.",
)


class _Rle(msgspec.Struct):
    counts: str | list[int]
    size: tuple[int, int]  # height, width


class _RecordHeader(msgspec.Struct):
    """The fields of an entry of `annotations` that are decoded when the file is indexed."""

    image_id: int | str
    category_id: int
    iscrowd: bool | float | None = False  # pandas writes 0.0


class _Record(_RecordHeader):
    """An entry of `annotations`."""

    bbox: list[float] | None = None  # x, y, width, height
    segmentation: list[list[float] | float] | dict[str, Any] | None = None
    attributes: Any = None  # written by CVAT
    ignore: bool | float | None = False  # written by BOP and by converters from PASCAL VOC
    score: Any = None
    keypoints: msgspec.Raw = msgspec.Raw(b"[]")

    @property
    def has_unread_fields(self) -> bool:
        """Whether there are keypoints, or attributes other than depthfuse's own and CVAT's unset ones."""
        attributes = self.attributes if isinstance(self.attributes, dict) else {}
        has_keypoints = len(self.keypoints) > len(b"null")
        return has_keypoints or any(value for name, value in attributes.items() if name not in _OWN_ATTRIBUTES)

    def parse_rle(self) -> _Rle | None:
        """Return the RLE mask, or None if `segmentation` is a list or an empty object."""
        if not self.segmentation or not isinstance(self.segmentation, dict):
            return None
        return msgspec.convert(self.segmentation, _Rle, strict=False)


_HEADER_DECODER = msgspec.json.Decoder(_RecordHeader, strict=False)
_RECORDS_DECODER = msgspec.json.Decoder(list[_Record], strict=False)


class CocoFormat(MultiImageFormat):
    """Selects the JSON files that have `images` and `annotations`, and invalid ones that are named like COCO files."""

    name = "COCO"
    display_name = "COCO"
    suffix = ".json"

    def select_files(self, file_names: list[str], context: DetectionContext) -> list[str]:
        invalid_names = context.select_json_files(file_names, "truncated")
        if context.expects_annotations:
            invalid_names += context.select_json_files(file_names, "other_annotations", "unrelated")
        selects_any_name = context.is_explicit and not context.select_json_files(file_names, "labelme")
        if not selects_any_name:
            invalid_names = [
                name for name in invalid_names if context.has_split_name(name) or has_annotation_name(name)
            ]
        names = context.select_json_files(file_names, "coco") + invalid_names
        if COCO_IMAGES_FILE in names and COCO_RESULTS_FILE in file_names and COCO_RESULTS_FILE not in names:
            names.append(COCO_RESULTS_FILE)
        return names

    def read_index(self, path: str) -> AnnotationIndex:
        images_path = Path(path).with_name(COCO_IMAGES_FILE)
        results_path = Path(path).with_name(COCO_RESULTS_FILE)
        if Path(path) in (images_path, results_path) and images_path.is_file() and results_path.is_file():
            # The pair is one export, which is read once.
            return _read_predictions(path, str(images_path)) if Path(path) == results_path else AnnotationIndex([], [])
        with open_json_document(path, CocoDocument, COCO_FIX) as document:
            sources = _create_sources(document, path)
        warnings = [_ALL_CROWDS_WARNING] if sources and sources[0].ignores_crowd_flag else []
        return AnnotationIndex([source.image_path for source in sources], sources, warnings)


@dataclass(frozen=True, slots=True)
class CocoSource(AnnotationSource):
    """One image's entries in a COCO file, held as undecoded JSON."""

    image_path: str
    image_shape: tuple[int, int] | None
    records_json: bytes
    class_names: dict[int, str]  # by category id
    ignores_crowd_flag: bool  # every annotation in the file has iscrowd set, so the flag carries no information
    is_model_labelled: bool = False  # whether the image's entry is marked
    default_part: ModelLabelledPart | None = None  # for an annotation that has no mark of its own

    def read(self) -> ImageAnnotations:
        try:
            records = _RECORDS_DECODER.decode(self.records_json)
            image_shape = self._get_common_shape(records)
            annotations = [self._convert_record(record) for record in records]
        except ValueError as error:
            raise FileError(self.path, f"is invalid for {self.image_path} ({error}).", COCO_FIX) from None
        except RecursionError:
            raise FileError(self.path, f"is invalid for {self.image_path} ({_NESTING_PROBLEM}).", COCO_FIX) from None
        return ImageAnnotations(
            annotations,
            image_shape,
            path=self.path,
            image_path=self.image_path,
            is_model_labelled=self.is_model_labelled,
            has_unread_fields=any(record.has_unread_fields for record in records),
        )

    def _get_common_shape(self, records: list[_Record]) -> tuple[int, int] | None:
        """Return the shape that the image entry and its RLE masks state. Raise ValueError if they differ."""
        shapes = {rle.size for rle in map(_Record.parse_rle, records) if rle}
        if self.image_shape:
            shapes.add(self.image_shape)
        if len(shapes) > 1:
            raise ValueError(f"its masks and its image have different sizes: {sorted(shapes)}")
        return next(iter(shapes), None)

    def _convert_record(self, record: _Record) -> Annotation:
        """Return the annotation for `record`. Without a bbox, the box encloses the segmentation."""
        if record.attributes and _is_nested_too_deeply(record.attributes):
            raise ValueError(_NESTING_PROBLEM)
        attributes = record.attributes if isinstance(record.attributes, dict) else {}
        box = _convert_bbox(record.bbox, attributes.get("rotation")) if record.bbox else None
        is_crowd = bool(record.iscrowd) and not self.ignores_crowd_flag

        segmentation: Segmentation = []
        if rle := record.parse_rle():
            height, width = rle.size
            require_valid_size(f"{self.path}: a mask of {self.image_path}", max(width, 0), max(height, 0))
            if "occluded" in attributes:  # identifies CVAT, which sets iscrowd on every mask drawn with its brush
                is_crowd = False
            if rle.counts:
                segmentation = [partial(self._decode_mask, rle)]
                box = box or self._decode_mask(rle).box
        elif isinstance(record.segmentation, list) and (polygons := _parse_polygons(record.segmentation)):
            box = box or compute_bounding_box(polygons)
            if not is_axis_aligned_rectangle(polygons):
                segmentation = polygons

        if box is None:
            raise ValueError("an annotation has neither a bbox nor a segmentation")
        is_crowd = is_crowd or bool(record.ignore) or attributes.get("ignore") is True
        class_name = self.class_names[record.category_id]
        part = attributes.get("model_labelled")
        return Annotation(
            class_name,
            None if class_name == IGNORE_CLASS_NAME and segmentation else box,
            is_crowd,
            segmentation,
            record.category_id,
            model_labelled=part if part in _MODEL_LABELLED_PARTS else self.default_part,
            score=record.score if isinstance(record.score, float) else None,
        )

    def _decode_mask(self, rle: _Rle) -> Bitmap:
        """Return the bitmap of `rle`. Raise FileError if its runs are invalid."""
        try:
            return decode_rle(rle.counts.encode() if isinstance(rle.counts, str) else rle.counts, *rle.size)
        except (ValueError, OverflowError) as error:
            raise FileError(self.path, f"has a corrupt mask of {self.image_path} ({error}).", COCO_FIX) from None


def _convert_bbox(bbox: list[float], rotation: object) -> Box:
    """Return the xyxy box for an xywh `bbox`. CVAT stores a rotated box as the unrotated one and an angle."""
    if len(bbox) != 4:
        raise ValueError(f"a bbox has {len(bbox)} numbers, not 4")
    x, y, width, height = bbox
    return enclose_rotated_box((x, y, x + width, y + height), parse_rotation(rotation))


def _is_nested_too_deeply(value: object) -> bool:
    """Return whether the decoded JSON `value` has more than `MAX_NESTING_DEPTH` levels of objects and arrays."""
    level = [value]
    for _ in range(MAX_NESTING_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True


def _parse_polygons(segmentation: list[Any]) -> list[Polygon]:
    """Return the polygons with at least three vertices. Some tools write one polygon without the outer list."""
    if not segmentation:
        return []
    parts = [segmentation] if isinstance(segmentation[0], float) else segmentation
    polygons = [part for part in parts if part]
    if any(not isinstance(polygon, list) or len(polygon) % 2 for polygon in polygons):
        raise ValueError("a polygon is not a list of x, y pairs")
    return [polygon for polygon in polygons if len(polygon) >= MIN_POLYGON_LENGTH]


def _read_predictions(results_path: str, images_path: str) -> AnnotationIndex:
    """Return the images in the two files of `predict --save coco`, with their objects marked as model-labelled."""
    with open_json_document(images_path, CocoDocument, COCO_FIX) as document:
        for image in document.images:
            image.model_labelled = True
    with open_json_document(results_path, list[msgspec.Raw], COCO_FIX) as document.annotations:
        sources = _create_sources(document, results_path, default_part="object")
    return AnnotationIndex([source.image_path for source in sources], sources, [_PREDICTIONS_WARNING])


def _create_sources(
    document: CocoDocument, path: str, default_part: ModelLabelledPart | None = None
) -> list[CocoSource]:
    """Return a source for each entry of `document.images`. This empties `document.annotations`."""
    records_by_image_id: dict[str, list[Any]] = {str(image.id): [] for image in document.images}
    class_names = {
        category.id: normalize_class_name(str(category.name)) or str(category.id) for category in document.categories
    }
    distinct_categories = {(category.id, category.name) for category in document.categories}
    if len(records_by_image_id) < len(document.images) or len(class_names) < len(distinct_categories):
        raise FileError(path, "gives the same id to two images or two categories.", COCO_FIX)

    are_all_crowds = bool(document.annotations)
    for record_json in document.annotations:
        header = _HEADER_DECODER.decode(record_json)
        image_id = str(header.image_id)
        if image_id not in records_by_image_id or header.category_id not in class_names:
            problem = (
                f"has an annotation of image {image_id} and category {header.category_id}, but does not list both."
            )
            raise FileError(path, problem, COCO_FIX)
        records_by_image_id[image_id].append(record_json)
        are_all_crowds &= bool(header.iscrowd)

    document.annotations.clear()  # so that each image's records are freed as soon as they are joined
    sources = []
    for image in document.images:
        records_json = b"[%b]" % b",".join(records_by_image_id.pop(str(image.id)))
        shape = get_valid_shape(image.height or 0, image.width or 0)
        is_marked = bool(image.model_labelled)
        sources.append(
            CocoSource(
                path, image.file_name.strip(), shape, records_json, class_names, are_all_crowds, is_marked, default_part
            )
        )
    return sources
