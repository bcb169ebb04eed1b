"""The signatures of annotation formats that have no reader, so that their valid files are not reported as corrupt."""

import re

from depthfuse.datasets.annotations.file_sampling import HEADER_BYTES, read_normalized_bytes
from depthfuse.io.file_pairing import get_suffix

# A JSON file is in the first format for which it has all the keys.
_JSON_SIGNATURES = (
    ("COCO panoptic", (b'"segments_info"', b'"annotations"')),
    ("Label Studio JSON", (b'"original_width"', b'labels"')),
    ("VGG Image Annotator", (b'"shape_attributes"',)),
    ("Supervisely", (b'"classTitle"',)),
    ("Datumaro", (b'"items"', b'"label_id"')),
    ("Create ML", (b'"coordinates"', b'"label"', b'"annotations"')),
)
_NUMBER = rb"[-+]?\d[\d.eE+-]*+"
_WORD = rb"[A-Za-z\x80-\xff][\w\x80-\xff-]*+"  # a class name, but not a file name
# Each pattern matches the start of a text file.
_TEXT_SIGNATURES = (
    ("DOTA", re.compile(rb"imagesource:|\s*(?:%b[ \t]+){8}%b(?:[ \t]+\d)?[ \t]*(?:[\r\n]|\Z)" % (_NUMBER, _WORD))),
    # The second number is the occlusion level. It distinguishes the row from a YOLO polygon with a class name.
    ("KITTI object", re.compile(rb"\s*%b +%b +-?\d(?: +%b){12,13} *(?:[\r\n]|\Z)" % (_WORD, _NUMBER, _NUMBER))),
)


def identify_unsupported_format(path: str) -> str | None:
    """Return the name of the unsupported format of the annotation file at `path`, or None if it is unknown."""
    match get_suffix(path):
        case ".json":
            return identify_json_format(read_normalized_bytes(path))
        case ".txt":
            return identify_text_format(read_normalized_bytes(path, HEADER_BYTES))
        case ".xml" if b"<track " in read_normalized_bytes(path):
            return "CVAT for video"
    return None


def identify_json_format(content: bytes) -> str | None:
    """Return the name of the unsupported format whose keys occur in `content`, or None."""
    return next((name for name, keys in _JSON_SIGNATURES if all(key in content for key in keys)), None)


def identify_text_format(header: bytes) -> str | None:
    """Return the name of the unsupported format of a text file that starts with `header`, or None."""
    return next((name for name, pattern in _TEXT_SIGNATURES if pattern.match(header)), None)
