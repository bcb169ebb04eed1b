"""The table of annotation formats, and the assignment of a directory's files to them."""

from collections import defaultdict
from dataclasses import dataclass

from depthfuse.datasets.annotations.coco import CocoFormat
from depthfuse.datasets.annotations.cvat import CvatFormat
from depthfuse.datasets.annotations.format_detection import DetectionContext, select_unsupported_files
from depthfuse.datasets.annotations.interface import AnnotationFormat
from depthfuse.datasets.annotations.labelme import LabelmeFormat
from depthfuse.datasets.annotations.voc import VocFormat
from depthfuse.datasets.annotations.yolo import YoloFormat
from depthfuse.io.file_pairing import get_suffix

# A file belongs to the first format that selects it. Most also select files by their name or directory alone, in order
# to report them as corrupt, so a format that shares a suffix with one of them must precede it.
ANNOTATION_FORMATS: tuple[AnnotationFormat, ...] = (
    CocoFormat(),
    LabelmeFormat(),
    CvatFormat(),
    VocFormat(),
    YoloFormat(),
)

ANNOTATION_SUFFIXES = frozenset(annotation_format.suffix for annotation_format in ANNOTATION_FORMATS)


@dataclass(frozen=True)
class DetectedFormats:
    """The names of one directory's annotation files."""

    names_by_format: dict[AnnotationFormat, list[str]]  # in the order of the table; no list is empty
    unsupported_names: list[str]  # files that appear to hold annotations, in none of the formats


def describe_formats() -> str:
    """Return the formats' names as "A, B or C", for messages."""
    *names, last_name = (annotation_format.display_name for annotation_format in ANNOTATION_FORMATS)
    return f"{', '.join(names)} or {last_name}"


def detect_formats(file_names: list[str], context: DetectionContext) -> DetectedFormats:
    """Assign each of one directory's `file_names` to the first format in `ANNOTATION_FORMATS` that selects it."""
    remaining_by_suffix: defaultdict[str, list[str]] = defaultdict(list)
    for name in file_names:
        remaining_by_suffix[get_suffix(name)].append(name)

    names_by_format = {}
    for annotation_format in ANNOTATION_FORMATS:
        candidates = remaining_by_suffix[annotation_format.suffix]
        selected_names = annotation_format.select_files(candidates, context) if candidates else []
        if selected_names:
            names_by_format[annotation_format] = selected_names
            selected_set = set(selected_names)
            remaining_by_suffix[annotation_format.suffix] = [name for name in candidates if name not in selected_set]
    return DetectedFormats(names_by_format, select_unsupported_files(remaining_by_suffix, context))
