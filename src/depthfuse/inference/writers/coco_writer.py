"""Writes detections incrementally in COCO's results format."""

import json
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path, PureWindowsPath
from typing import IO, Self

from depthfuse.errors import FileError
from depthfuse.inference.writers.frame_result import DECIMAL_COUNT
from depthfuse.inference.writers.frame_writer import FrameOutput
from depthfuse.io.files import PathLike
from depthfuse.structures import Category

_OPTIONAL_KEYS = ("box_3d", "robot_box_3d", "track_id", "track_position_m", "velocity_mps")  # omitted where null


@dataclass(frozen=True)
class CocoIds:
    """The ids that the user's COCO file assigns to images and to categories."""

    image_ids: dict[str, int | str]  # by file name, without directories
    category_ids: dict[str, int]  # by class name

    @classmethod
    def from_file(cls, path: PathLike, image_paths: Sequence[Path], class_names: Collection[str]) -> Self:
        """Read a COCO file. Raise FileError unless it has all `class_names`, and each of `image_paths` exactly once."""
        from depthfuse.io.coco import read_coco_ids

        images, category_ids = read_coco_ids(str(path))
        # PureWindowsPath splits at both kinds of slash.
        images = [(PureWindowsPath(file_name).name, image_id) for file_name, image_id in images]
        name_counts = Counter(name for name, _ in images)
        for image_path in image_paths:
            if name_counts[image_path.name] != 1:
                problem = f"lists {name_counts[image_path.name]} images named {image_path.name}."
                raise FileError(path, problem, "Give the file that annotates these images.")
        for name in class_names:
            if name not in category_ids:
                raise FileError(path, f"has no class {name!r}.", "Add it, or exclude it with --classes.")
        return cls(dict(images), category_ids)


class _JsonArrayWriter:
    """Writes a JSON array incrementally to a seekable file, between the texts `prefix` and `suffix`.

    The document is complete after each call, so that a process that is killed between frames leaves valid JSON.
    """

    def __init__(self, file: IO[str], prefix: str = "", suffix: str = "") -> None:
        self._file = file
        self._ending = f"\n]{suffix}\n"
        file.write(f"{prefix}[")
        self._start_position = file.tell()
        self._end_position = self._start_position  # after the last element that has been written completely
        self.close()

    def extend(self, elements: Sequence[object]) -> None:
        """Append `elements`. If the call is interrupted, `close` leaves either all or none of them."""
        if not elements:
            return
        separator = "\n" if self._end_position == self._start_position else ",\n"
        text = separator + ",\n".join(map(json.dumps, elements))
        self._file.seek(self._end_position)
        self._file.write(text)
        self._end_position = self._file.tell()
        self._file.write(self._ending)
        self._file.flush()

    def close(self) -> None:
        """Terminate the document, and discard the text of an interrupted `extend`."""
        self._file.seek(self._end_position)
        self._file.write(self._ending)
        self._file.truncate()


class CocoResultsWriter:
    """Writes each frame's objects, with the `ids` of the user's COCO file, or else with those of `categories`."""

    def __init__(self, file: IO[str], categories: Sequence[Category], ids: CocoIds | None) -> None:
        self._results = _JsonArrayWriter(file)
        self._ids = ids
        own_category_ids = {category.name: category.id for category in _assign_unique_ids(categories)}
        self._category_ids = own_category_ids if ids is None else ids.category_ids

    def write_frame(self, output: FrameOutput) -> None:
        """Append an entry for each of the frame's objects."""
        image_id = _get_default_image_id(output) if self._ids is None else self._ids.image_ids[_get_file_name(output)]
        entries = []
        for detection, segmentation in zip(output.result["objects"], output.segmentations, strict=True):
            x1, y1, x2, y2 = detection["box"]
            entry = {
                "image_id": image_id,
                "category_id": self._category_ids[detection["label"]],
                "bbox": [x1, y1, round(x2 - x1, DECIMAL_COUNT), round(y2 - y1, DECIMAL_COUNT)],
                "score": detection["score"],
                "distance_m": detection["distance_m"],
                "depth_source": detection["depth_source"],
            }
            entry |= {key: detection[key] for key in _OPTIONAL_KEYS if detection.get(key) is not None}
            if segmentation is not None:
                entry["segmentation"] = segmentation
            entries.append(entry)
        self._results.extend(entries)

    def close(self) -> None:
        """Terminate the JSON document. The file stays open."""
        self._results.close()


class CocoImagesWriter:
    """Writes a COCO dataset with the images and the categories that the results refer to."""

    def __init__(self, file: IO[str], categories: Sequence[Category]) -> None:
        categories = _assign_unique_ids(categories)
        other_fields = {"info": {}, "annotations": [], "categories": [vars(category) for category in categories]}
        suffix = ", " + json.dumps(other_fields).removeprefix("{")
        self._images = _JsonArrayWriter(file, prefix='{"images": ', suffix=suffix)

    def write_frame(self, output: FrameOutput) -> None:
        """Append the frame's image."""
        image = {
            "id": _get_default_image_id(output),
            "file_name": _get_file_name(output),
            "width": output.result["width"],
            "height": output.result["height"],
        }
        self._images.extend([image])

    def close(self) -> None:
        """Terminate the JSON document. The file stays open."""
        self._images.close()


def _assign_unique_ids(categories: Sequence[Category]) -> list[Category]:
    """Return `categories` with unique ids. A mask class whose id a box class has gets a new one, above all others."""
    unused_ids = count(max((category.id for category in categories), default=0) + 1)
    categories_by_id: dict[int, Category] = {}
    for category in categories:
        category_id = next(unused_ids) if category.id in categories_by_id else category.id
        categories_by_id[category_id] = replace(category, id=category_id)
    return list(categories_by_id.values())


def _get_file_name(output: FrameOutput) -> str:
    return Path(output.result["image"]).name


def _get_default_image_id(output: FrameOutput) -> int | str:
    """Return a stream frame's index, or an image's file name. A generated number could match another image's id."""
    return output.result.get("frame", _get_file_name(output))
