"""YOLO text files: a class id and a box or a polygon on each line, in normalized coordinates."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

from depthfuse.datasets.annotations.base import (
    MAX_COORDINATE,
    Annotation,
    AnnotationSource,
    ImageAnnotations,
    compute_bounding_box,
    is_axis_aligned_rectangle,
)
from depthfuse.datasets.annotations.file_sampling import read_non_empty_headers
from depthfuse.datasets.annotations.format_detection import DetectionContext, has_annotation_name
from depthfuse.datasets.annotations.interface import PerImageFormat, ReaderOptions
from depthfuse.datasets.annotations.unsupported_formats import identify_text_format
from depthfuse.datasets.annotations.yolo_keypoints import BOX_LENGTH, Row, count_flagged_keypoints, infer_keypoint_shape
from depthfuse.errors import FileError
from depthfuse.io.files import read_lines

_FIX = "Write each row as `class x_center y_center width height`, or as `class x1 y1 x2 y2 x3 y3 ...`."
_POLYGON_FIX = "If the rows are polygons, write `kpt_shape: [0, 2]` in dataset.yaml."
_COORDINATE_MARGIN = 0.5  # a value this far outside 0 to 1 still counts as normalized
_MAX_VALIDATED_FILES = 50  # for each directory
_MAX_VALIDATED_ROWS = 10  # for each file
# Looser than the reader, so that files with class names or commas are recognized and then reported.
_FIRST_ROW = re.compile(rb"(?:\s*#.*\n)*\s*(?:\d+(?:\.0*)?|[A-Za-z][\w-]*)(?:[ \t,;]+[-+.\deE]+){4,}")
_SENSOR_LOG_NAME = re.compile(r"(?i)\D*(poses?|traj(ectory)?|odom(etry)?|imu|gyro|accel|timestamps?|times)\.txt")


class YoloFormat(PerImageFormat):
    """Selects all of a directory's text files if a sample of them has YOLO rows."""

    name = "YOLO"
    display_name = "YOLO"
    suffix = ".txt"
    uses_class_list = True

    def select_files(self, file_names: list[str], context: DetectionContext) -> list[str]:
        names = [name for name in file_names if not has_annotation_name(name)]
        if not context.expects_annotations:
            names = [name for name in names if not _SENSOR_LOG_NAME.fullmatch(name)]
        headers = read_non_empty_headers(map(context.directory.get_file_path, names))
        if 2 * sum(identify_text_format(header) is not None for header in headers) > len(headers):
            return []
        if any(map(_FIRST_ROW.match, headers)):
            return names
        are_majority = 2 * len(names) > len(context.file_names)
        return names if context.expects_annotations and are_majority else []

    def create_source(self, path: str, options: ReaderOptions) -> YoloSource:
        return YoloSource(path, options.class_names, options.keypoint_shape)

    def validate_files(self, paths: Sequence[str], options: ReaderOptions) -> None:
        """Raise FileError if apparent polygons are boxes with extra columns, unless `kpt_shape` is stated."""
        if options.keypoint_shape is not None:
            return
        rows_by_path = _sample_rows(paths)
        rows = list(chain.from_iterable(rows_by_path.values()))
        if any(count_flagged_keypoints(values) for _, values in rows):
            return  # such rows cannot be polygons, so the reader reports them
        if rows and all(_may_be_tracking_result(values) for _, values in rows):
            problem = "appears to have a box in columns 2 to 5, a confidence in column 6 and a track id in column 7."
            raise FileError(next(iter(rows_by_path)), problem, f"Remove the last two columns. {_POLYGON_FIX}")
        if keypoint_shape := infer_keypoint_shape(rows):
            problem = "appears to have a box in columns 2 to 5, and keypoints in the other columns."
            fix = f"{_format_keypoint_fix(*keypoint_shape)} {_POLYGON_FIX}"
            raise FileError(next(iter(rows_by_path)), problem, fix)

    def is_annotation_file(self, path: str) -> bool:
        return any(map(_FIRST_ROW.match, read_non_empty_headers([path])))


def _sample_rows(paths: Sequence[str]) -> dict[str, list[Row]]:
    """Return the first rows of evenly spaced, non-empty files. Invalid files are left for their reader to report."""
    rows_by_path = {}
    step = max(len(paths) // _MAX_VALIDATED_FILES, 1)
    for path in chain.from_iterable(paths[start::step] for start in range(step)):
        with suppress(FileError):
            if rows := [row for _, row in islice(_read_rows(path), _MAX_VALIDATED_ROWS)]:
                rows_by_path[path] = rows
        if len(rows_by_path) == _MAX_VALIDATED_FILES:
            break
    return rows_by_path


def _read_rows(path: str) -> Iterator[tuple[int, Row]]:
    """Yield the line number and the values of each row. Raise FileError unless they are a class id and numbers."""
    for line_number, line in read_lines(path):
        if line.startswith("#"):
            continue
        try:
            class_id, *values = map(float, line.split())
        except ValueError:
            problem = f"line {line_number} is not a row of space-separated numbers with decimal points."
            raise FileError(path, problem, _FIX) from None
        if class_id < 0 or not class_id.is_integer() or len(values) < BOX_LENGTH:
            raise FileError(path, f"line {line_number} is not a class id followed by a box or a polygon.", _FIX)
        if not sum(map(abs, values)) <= MAX_COORDINATE:
            raise FileError(path, f"line {line_number} has a value that is nan or far out of range.", _FIX)
        yield line_number, (int(class_id), values)


def _may_be_tracking_result(values: list[float]) -> bool:
    """Return whether a row may be a normalized box, a confidence and a track id, which is an integer from 1."""
    *normalized_values, track_id = values
    return len(values) == BOX_LENGTH + 2 and max(normalized_values) <= 1 <= track_id and track_id.is_integer()


def _format_keypoint_fix(keypoint_count: int, keypoint_length: int) -> str:
    return f"To read only the boxes, write `kpt_shape: [{keypoint_count}, {keypoint_length}]` in dataset.yaml."


@dataclass(frozen=True, slots=True)
class YoloSource(AnnotationSource):
    """One YOLO file. Without `class_names`, each class is named by its id."""

    class_names: Mapping[int, str] | None
    keypoint_shape: Sequence[int] | None = None  # the number of keypoints after each box, and of values for each

    def read(self) -> ImageAnnotations:
        annotations = [self._convert_row(row, line_number) for line_number, row in _read_rows(self.path)]
        has_keypoints = bool(annotations and self.keypoint_shape and self.keypoint_shape[0])
        return ImageAnnotations(annotations, is_normalized=True, path=self.path, has_unread_fields=has_keypoints)

    def _convert_row(self, row: Row, line_number: int) -> Annotation:
        """Return the annotation on one line: a box as center and size if there are 4 coordinates, else a polygon."""
        class_id, values = row
        coordinates = self._select_coordinates(values, line_number)
        if min(coordinates) < -_COORDINATE_MARGIN or max(coordinates) > 1 + _COORDINATE_MARGIN:
            raise FileError(
                self.path,
                f"line {line_number} has the coordinate {max(coordinates, key=abs):g}, "
                "so it is in pixels, not normalized to the range 0 to 1.",
                "Divide x and width by the image's width, and y and height by its height.",
            )
        class_name = self._get_class_name(class_id, line_number)
        if len(coordinates) > BOX_LENGTH:
            polygons = [coordinates]
            segmentation = [] if is_axis_aligned_rectangle(polygons) else polygons
            return Annotation(class_name, compute_bounding_box(polygons), segmentation=segmentation, class_id=class_id)
        x, y, width, height = coordinates
        box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        return Annotation(class_name, box, class_id=class_id)

    def _select_coordinates(self, values: list[float], line_number: int) -> list[float]:
        """Return a row's box or polygon, without its declared keypoints. Raise FileError for other extra columns."""
        if len(values) == BOX_LENGTH:
            return values
        column_count = len(values) + 1
        keypoint_value_count = math.prod(self.keypoint_shape) if self.keypoint_shape else 0
        if keypoint_value_count:
            if len(values) == BOX_LENGTH + keypoint_value_count:
                return values[:BOX_LENGTH]
            problem = (
                f"line {line_number} has {column_count} columns, but a class, a box and "
                f"`kpt_shape: {list(self.keypoint_shape or ())}` have {1 + BOX_LENGTH + keypoint_value_count}."
            )
            raise FileError(self.path, problem, "Correct the row or `kpt_shape`.")
        if keypoint_count := count_flagged_keypoints(values):
            problem = f"line {line_number} has keypoints with visibility flags in columns 6 to {column_count}."
            raise FileError(self.path, problem, _format_keypoint_fix(keypoint_count, 3))
        if len(values) % 2:
            shape = "box" if len(values) == BOX_LENGTH + 1 else "polygon"
            problem = (
                f"line {line_number} has an extra value in column {column_count}, after its {shape}: "
                "probably a confidence, a track id or an angle."
            )
            fix = "Remove that column, or save the predictions without `save_conf`."
            raise FileError(self.path, problem, fix)
        return values

    def _get_class_name(self, class_id: int, line_number: int) -> str:
        """Return the name of `class_id`. Raise FileError, naming `line_number`, if `class_names` lacks it."""
        if self.class_names is None:
            return str(class_id)
        if class_id not in self.class_names:
            raise FileError(
                self.path,
                f"line {line_number} has the class {class_id}, which is not among the {len(self.class_names)} names.",
                "Correct the row or the class list. The list's first name is class 0.",
            )
        return self.class_names[class_id]
