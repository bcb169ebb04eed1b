"""Loads the fields of a calibration file in JSON, YAML, CSV or plain text, and names the unsupported formats."""

import json
import re
from pathlib import Path

from depthfuse.errors import FileError
from depthfuse.io.calibration_fields import CAMERA_FORMAT_FIX, Fields, normalize_keys, split_numbers
from depthfuse.io.files import read_csv_rows, read_text, read_yaml

# A pattern that identifies a format: its description, and where to find usable intrinsics.
_UNSUPPORTED_FORMATS = {
    r'"rectified\.0\.fx"': (
        "RealSense Viewer's calibration table for the stereo pair, which lacks the color camera",
        "Take the color stream's intrinsics from `rs-enumerate-devices -c`.",
    ),
    r'"CalibrationInformation"': (
        "an Azure Kinect factory calibration, whose values are normalized to the uncropped sensor",
        "Take the color camera's intrinsics in pixels from `k4a_device_get_calibration`, or from ROS's camera_info.",
    ),
    r"(?m)^\[LEFT_CAM_\w+\]": (
        "a ZED factory calibration, which describes the unrectified sensors",
        "Take the intrinsics of the rectified left image from `calibration_parameters.left_cam` in the ZED SDK.",
    ),
    r"(?m)^P(2|_rect_02):": (
        "a KITTI calibration, which describes several cameras",
        "Take the intrinsics from your camera's projection matrix: P2 or P_rect_02 for the left color camera.",
    ),
    r"\A<\??[A-Za-z]": ("XML", "OpenCV writes the same calibration as YAML if the file name ends in .yaml."),
}
_REALSENSE_METADATA_PATTERN = re.compile(r"(?i)\bresolution x\b")


def load_calibration_fields(path: Path) -> Fields:
    """Return the content of a calibration file as a mapping. A plain matrix is under the key "k"."""
    text = re.sub(r"(?m)^[ \t]*#.*", "", read_text(path)).strip()
    if not text:
        raise ValueError("it is empty")
    for pattern, (description, fix) in _UNSUPPORTED_FORMATS.items():
        if re.search(pattern, text):
            raise FileError(path, f"is {description}. This format is not supported.", f"{fix} {CAMERA_FORMAT_FIX}")
    if text.startswith("{") and path.suffix.lower() not in (".yaml", ".yml"):
        return normalize_keys(json.loads(text))
    if path.suffix.lower() == ".csv" and _REALSENSE_METADATA_PATTERN.search(text):
        return _load_realsense_metadata(path)
    if ":" in text:
        return normalize_keys(read_yaml(path, CAMERA_FORMAT_FIX))
    return {"k": split_numbers(text)}


def _load_realsense_metadata(path: Path) -> Fields:
    """Return the fields in the CSV file that RealSense Viewer writes beside a snapshot."""
    fields = {}
    for line_number, (key, *values) in read_csv_rows(path):
        if len(values) > 1 and key.lower() in ("fx", "fy", "ppx", "ppy"):
            raise ValueError(f"line {line_number} has {len(values)} values for {key}: use a decimal point")
        if values:
            fields[key.lower()] = values[0]
    if fields.get("type", "").lower() == "depth":
        raise FileError(path, "describes the depth stream.", "Give the metadata file of the color snapshot.")
    size = {"width": fields["resolution x"], "height": fields["resolution y"]}
    return fields | size | {"distortion_model": fields.get("distorsion")}  # the viewer's spelling
