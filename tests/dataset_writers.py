"""Writers that save the synthetic scenes as cameras and annotation tools do, and a helper that reads them back.

In a path pattern, `{split}` is replaced by the frame's split and `{index}` by its index, which is the scene's seed.
"""

import json
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_mask
from scenes import CATEGORIES, MASK_CLASSES, build_polygon, generate_scene, save_image

from depthfuse.datasets.config import DatasetReadOptions
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.validation.checks import validate_dataset
from depthfuse.io.depth_units import DepthFormat

SPLIT_INDICES = {"train": (0, 1, 2), "val": (3, 4)}
FRAMES = [(split, index) for split, indices in SPLIT_INDICES.items() for index in indices]
BOX_CLASS_NAMES = MASK_CLASSES[1:]
WIDTH = 112
HEIGHT = 84
MASK_COLORS = np.array([(0, 0, 0), (250, 50, 83), (51, 221, 255)], np.uint8)


def write_file(path, content):
    """Write `content` as text, or as JSON if it is not a string, and return the path."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path


def write_images(root, rgb=None, depth=None, mask=None, frames=FRAMES):
    """Save each frame's image, depth map and mask under the given path patterns, and return `root` as a Path."""
    for split, index in frames:
        scene = generate_scene(index)
        for pattern, values in ((rgb, scene.rgb), (depth, scene.depth_mm), (mask, scene.mask)):
            if pattern:
                save_image(Path(root, pattern.format(split=split, index=index)), values)
    return Path(root)


def write_annotations(root, pattern, build_content, frames=FRAMES):
    """Write `build_content(index)` to one file for each frame."""
    for split, index in frames:
        write_file(Path(root, pattern.format(split=split, index=index)), build_content(index))


def get_boxes_xywh(index):
    """Return a scene's boxes in pixels, in the order of `BOX_CLASS_NAMES`."""
    return [box["bbox"] for box in generate_scene(index).boxes]


def encode_rle(pixels, is_compressed=True):
    """Return a boolean mask as a COCO RLE segmentation."""
    if is_compressed:
        encoded = coco_mask.encode(np.asfortranarray(pixels, np.uint8))
        return {"size": encoded["size"], "counts": encoded["counts"].decode()}
    run_ends = np.flatnonzero(np.diff(pixels.T.ravel().astype(int), prepend=0, append=2))
    return {"size": list(pixels.shape), "counts": np.diff(run_ends, prepend=0).tolist()}


def build_coco(indices, file_name="f{index}.png", geometry="box"):
    """Return a COCO document. `geometry` is "box", "polygon", "rle", or "counts" for uncompressed RLE."""
    annotations = []
    for index in indices:
        for class_index, box in enumerate(get_boxes_xywh(index)):
            category_id = CATEGORIES[class_index]["id"]
            annotation = {"id": len(annotations), "image_id": index, "category_id": category_id, "bbox": box}
            if geometry == "polygon":
                annotation["segmentation"] = [build_polygon(*box)]
            elif geometry != "box":
                pixels = generate_scene(index).mask == class_index + 1
                annotation["segmentation"] = encode_rle(pixels, is_compressed=geometry == "rle")
            annotations.append(annotation)
    images = [
        {"id": index, "file_name": file_name.format(index=index), "width": WIDTH, "height": HEIGHT} for index in indices
    ]
    return {"images": images, "annotations": annotations, "categories": [{"id": 0, "name": "things"}, *CATEGORIES]}


def build_yolo(index, use_polygons=False):
    """Return the text of a scene's YOLO file."""
    lines = []
    for class_id, (x, y, width, height) in enumerate(get_boxes_xywh(index)):
        if use_polygons:
            coordinates = build_polygon(x, y, width, height)
        else:
            coordinates = [x + width / 2, y + height / 2, width, height]
        normalized = (np.reshape(coordinates, (-1, 2)) / (WIDTH, HEIGHT)).ravel()
        lines.append(f"{class_id} {' '.join(f'{value:.6f}' for value in normalized)}\n")
    return "".join(lines)


def build_voc_object(name, x1, y1, x2, y2, extra_xml=""):
    """Return a PASCAL VOC <object> element."""
    coordinates = f"<xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
    return f"<object><name>{name}</name>{extra_xml}<bndbox>{coordinates}</bndbox></object>"


def build_voc(index, class_names=BOX_CLASS_NAMES, header=""):
    """Return the text of a scene's PASCAL VOC file."""
    objects = [
        build_voc_object(name, x + 1, y + 1, x + width, y + height)
        for name, (x, y, width, height) in zip(class_names, get_boxes_xywh(index), strict=True)
    ]
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return f"<annotation>{header}{size}{''.join(objects)}</annotation>"


def build_labelme(index):
    """Return a scene's labelme document, with polygons."""
    shapes = [
        {"label": name, "shape_type": "polygon", "points": np.reshape(build_polygon(*box), (-1, 2)).tolist()}
        for name, box in zip(BOX_CLASS_NAMES, get_boxes_xywh(index), strict=True)
    ]
    return {"shapes": shapes, "imagePath": f"..\\f{index}.png", "imageHeight": HEIGHT, "imageWidth": WIDTH}


def expand_masks(frame):
    """Return each instance mask of `frame` at the size of its image, or None for an object without one."""
    return [None if mask is None else mask.expand_to(frame.rgb.shape) for mask in frame.boxes.masks]


class ValidatedDataset:
    """The result of `validate_dataset`. `errors` and `warnings` have one "files problem fix" entry for each problem."""

    def __init__(self, root, train_split="train", unit=None, **options):
        read_options = DatasetReadOptions(depth_format=DepthFormat(unit), **options)
        diagnostics = Diagnostics()
        self.validation = None
        self.dataset = None
        with diagnostics.capture_errors():
            self.validation = validate_dataset(root, train_split, read_options, diagnostics, threads=2)
            self.dataset = self.validation.dataset
        self.problems = diagnostics.to_records()
        self.errors = self._format_problems("error")
        self.warnings = self._format_problems("warning")

    def _format_problems(self, severity):
        return "\n".join(
            f"{' '.join(record['files'])} {record['problem']} {record['fix']}"
            for record in self.problems
            if record["severity"] == severity
        )

    def read_frames(self):
        """Return all frames. The dataset must have no errors."""
        assert not self.errors, self.errors
        return [self.dataset.read(sample) for sample in self.dataset.samples]

    def read_frame(self, name):
        """Return the first frame whose file name contains `name`. The dataset must have no errors."""
        assert not self.errors, self.errors
        return self.dataset.read(next(sample for sample in self.dataset.samples if name in sample.name))

    @property
    def box_classes(self):
        """The (id, name) of each box class."""
        return [(category.id, category.name) for category in self.dataset.box_classes]

    @property
    def mask_classes(self):
        """The (id, name) of each mask class."""
        return [(category.id, category.name) for category in self.dataset.mask_classes]
