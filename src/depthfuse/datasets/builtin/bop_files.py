"""Reads the JSON files and the per-object masks of one BOP scene."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from depthfuse.datasets.annotations.base import Annotation, AnnotationSource, ImageAnnotations
from depthfuse.datasets.annotations.coco import CocoFormat
from depthfuse.errors import FileError
from depthfuse.io.calibration import Calibration, parse_calibration
from depthfuse.io.dataset_files import BOP_CAMERA_FILE
from depthfuse.io.directory_scan import Directory
from depthfuse.io.file_pairing import get_stem
from depthfuse.io.files import read_text
from depthfuse.io.masks import read_mask
from depthfuse.structures import Bitmap

OBJECTS_FILE = "scene_gt.json"
VISIBILITY_FILE = "scene_gt_info.json"
COCO_FILE = "scene_gt_coco.json"
FORMAT_FIX = "Download the scene again, or write it in the format of the BOP toolkit."

_MIN_VISIBLE_FRACTION = 0.1  # the BOP benchmark ignores objects that are less visible
_POSE_KEYS = ("cam_R_w2c", "cam_t_w2c")


class _Object(msgspec.Struct, gc=False):
    obj_id: int


class _Visibility(msgspec.Struct, gc=False):
    bbox_visib: tuple[float, float, float, float]  # x, y, width, height; all -1 if no pixel is visible
    visib_fract: float


@dataclass(frozen=True, slots=True)
class _ObjectSource(AnnotationSource):
    """One frame's objects, which have already been read from scene_gt.json and scene_gt_info.json."""

    objects: list[_Object]
    visibilities: list[_Visibility]
    image_shape: tuple[int, int]
    mask_prefix: str | None  # the path of each object's mask, up to the object's index

    def read(self) -> ImageAnnotations:
        annotations = []
        for index, (item, visibility) in enumerate(zip(self.objects, self.visibilities, strict=True)):
            x, y, width, height = visibility.bbox_visib
            if min(width, height) <= 0:
                continue
            segmentation = []
            if self.mask_prefix is not None:
                segmentation.append(partial(self._read_bitmap, f"{self.mask_prefix}{index:06}.png"))
            is_ignored = visibility.visib_fract < _MIN_VISIBLE_FRACTION
            box = (x, y, x + width, y + height)
            annotations.append(Annotation(str(item.obj_id), box, is_ignored, segmentation, item.obj_id))
        return ImageAnnotations(annotations, self.image_shape, path=self.path)

    def _read_bitmap(self, path: str) -> Bitmap:
        pixels = read_mask(path)
        if pixels.shape != self.image_shape:
            height, width = self.image_shape
            problem = f"is {pixels.shape[1]}x{pixels.shape[0]}, and the scene's images are {width}x{height}."
            raise FileError(path, problem, FORMAT_FIX)
        return Bitmap(pixels > 0).trim_margins()


def read_cameras(scene: Directory, image_shape: tuple[int, int]) -> dict[int, Calibration]:
    """Return each frame's intrinsics and depth unit by frame id. `image_shape` is (height, width)."""
    path = scene.get_file_path(BOP_CAMERA_FILE)
    # The file has no image size, and the principal point of a cropped image may be far from its center.
    height, width = image_shape
    implied_fields = {"width": width, "height": height, "aligned": True}  # the format has one camera for both
    calibration_by_entry: dict[str, Calibration] = {}  # most scenes repeat one entry for all frames
    calibrations = {}
    for frame_id, entry in _read_json(path, dict[int, dict[str, Any]]).items():
        fields = {key: value for key, value in entry.items() if key not in _POSE_KEYS}
        entry_key = repr(fields)
        if entry_key not in calibration_by_entry:
            calibration_by_entry[entry_key] = parse_calibration(implied_fields | fields, path)
        calibrations[frame_id] = calibration_by_entry[entry_key]
    return calibrations


def read_objects(
    scene: Directory, image_shape: tuple[int, int], mask_directory: Directory | None
) -> dict[int, AnnotationSource]:
    """Return each frame's visible boxes by frame id, with their masks if there is a `mask_directory`."""
    objects_path = scene.get_file_path(OBJECTS_FILE)
    visibility_path = scene.get_file_path(VISIBILITY_FILE)
    if VISIBILITY_FILE not in scene.file_names:
        fix = "Generate that file with calc_gt_info.py of the BOP toolkit."
        raise FileError(objects_path, f"has poses, but there is no {VISIBILITY_FILE} with their boxes.", fix)
    visibilities_by_frame = _read_json(visibility_path, dict[int, list[_Visibility]])
    sources: dict[int, AnnotationSource] = {}
    for frame_id, objects in _read_json(objects_path, dict[int, list[_Object]]).items():
        visibilities = visibilities_by_frame.get(frame_id, [])
        if len(visibilities) != len(objects):
            problem = f"has {len(visibilities)} objects in frame {frame_id}, and {OBJECTS_FILE} has {len(objects)}."
            raise FileError(visibility_path, problem, FORMAT_FIX)
        mask_prefix = None if mask_directory is None else mask_directory.get_file_path(f"{frame_id:06}_")
        sources[frame_id] = _ObjectSource(visibility_path, objects, visibilities, image_shape, mask_prefix)
    return sources


def read_coco_objects(scene: Directory) -> dict[int, AnnotationSource]:
    """Return each frame's annotations in scene_gt_coco.json by frame id."""
    path = scene.get_file_path(COCO_FILE)
    index = CocoFormat().read_index(path)
    sources = {}
    for image_path, source in zip(index.image_paths, index.sources, strict=True):
        frame_id = parse_frame_id(image_path.replace("\\", "/").rpartition("/")[2])
        if frame_id is None:
            raise FileError(path, f"lists the image {image_path}, whose name is not a frame id.", FORMAT_FIX)
        sources[frame_id] = source
    return sources


def parse_frame_id(file_name: str) -> int | None:
    """Return the number in a name such as 000012.png, or None if the name has another form."""
    stem = get_stem(file_name)
    return int(stem) if stem.isdecimal() else None


def _read_json[T](path: str, schema: type[T]) -> T:
    try:
        return msgspec.json.decode(read_text(path), type=schema, strict=False)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise FileError(path, f"is invalid ({error}).", FORMAT_FIX) from None
