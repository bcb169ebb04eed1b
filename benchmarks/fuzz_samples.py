"""The valid files that the fuzzer mutates, by file name. They describe images of `WIDTH` x `HEIGHT` pixels."""

import base64
import io
import json
import struct
import tempfile
from pathlib import Path

import numpy as np
import OpenEXR
from numpy.typing import NDArray
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask

WIDTH = 16
HEIGHT = 12

RGB = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
DEPTH_MM = (1000 + 7 * np.arange(HEIGHT * WIDTH, dtype=np.uint16)).reshape(HEIGHT, WIDTH)
DEPTH_M = DEPTH_MM.astype(np.float32) / 1000
MASK = (DEPTH_MM // 500 % 3).astype(np.uint8)
FLOW = np.dstack([DEPTH_M, -DEPTH_M])
RLE_COUNTS = coco_mask.encode(np.asfortranarray(MASK == 1, np.uint8))["counts"]

type Samples = dict[str, bytes]


def encode_image(values: NDArray, image_format: str, mode: str | None = None, **options: object) -> bytes:
    """Return `values` as a file in one of Pillow's formats, optionally converted to `mode`."""
    file = io.BytesIO()
    image = Image.fromarray(values)
    (image.convert(mode) if mode else image).save(file, image_format, **options)
    return file.getvalue()


def _encode_json(document: object) -> bytes:
    return json.dumps(document).encode()


def _encode_npy(values: NDArray) -> bytes:
    file = io.BytesIO()
    np.save(file, values)
    return file.getvalue()


def _encode_npz(values: NDArray) -> bytes:
    file = io.BytesIO()
    np.savez(file, depth=values)
    return file.getvalue()


def _encode_exr(channels: dict[str, NDArray]) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "sample.exr")
        OpenEXR.File({"compression": OpenEXR.NO_COMPRESSION}, channels).write(str(path))
        return path.read_bytes()


def _create_rotation_exif() -> Image.Exif:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif


_TRIANGLE = [2, 3, 12, 3, 8, 10]
_COCO_RECORDS = [
    {"bbox": [2, 3, 10, 7], "attributes": {"rotation": 30, "occluded": False}, "ignore": 0},
    {"segmentation": [_TRIANGLE], "iscrowd": 0},
    {"segmentation": {"size": [HEIGHT, WIDTH], "counts": RLE_COUNTS.decode()}, "iscrowd": 1},
    {"segmentation": {"size": [HEIGHT, WIDTH], "counts": [20, 5, HEIGHT * WIDTH - 25]}},
]
_COCO_DOCUMENT = {
    "images": [{"id": 1, "file_name": "a.png", "width": WIDTH, "height": HEIGHT}],
    "annotations": [{"image_id": 1, "category_id": 3, **record} for record in _COCO_RECORDS],
    "categories": [{"id": 3, "name": "cup"}],
}
_LABELME_MASK = base64.b64encode(encode_image(np.eye(3, dtype=bool), "PNG")).decode()
_LABELME_SHAPES = [
    {"label": "cup", "shape_type": "polygon", "points": [[2, 3], [12, 3], [8, 10]], "group_id": 1},
    {"label": "cup", "shape_type": "rectangle", "points": [[1, 1], [5, 5]], "group_id": 1},
    {"label": "cup", "shape_type": "circle", "points": [[8, 6], [8, 9]]},
    {"label": "box", "shape_type": "mask", "points": [[1, 1], [3, 3]], "mask": _LABELME_MASK},
]
_INTRINSICS = {"fx": 14, "fy": 14, "cx": 7.5, "cy": 5.5, "width": WIDTH, "height": HEIGHT}
_IDENTITY = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]

COCO: Samples = {"annotations.json": _encode_json(_COCO_DOCUMENT)}
LABELME: Samples = {
    "images/a.json": _encode_json({"shapes": _LABELME_SHAPES, "imageHeight": HEIGHT, "imageWidth": WIDTH})
}
VOC: Samples = {
    "labels/a.xml": b"""<annotation><size><width>16</width><height>12</height></size>
<object><name>cup</name><difficult>0</difficult><bndbox><xmin>2</xmin><ymin>3</ymin><xmax>12</xmax><ymax>9</ymax></bndbox>
<attributes><attribute><name>rotation</name><value>30</value></attribute></attributes></object></annotation>"""
}
CVAT: Samples = {
    "annotations.xml": b"""<annotations><image name="a.png" width="16" height="12">
<box label="cup" xtl="2" ytl="3" xbr="12" ybr="9" rotation="30" group_id="1" z_order="1"/>
<polygon label="cup" points="2,3;12,3;8,10" group_id="1"/><ellipse label="box" cx="8" cy="6" rx="4" ry="2"/>
<mask label="box" rle="1, 3, 2" left="4" top="5" width="3" height="2"/></image></annotations>"""
}
YOLO: Samples = {"labels/a.txt": b"0 0.5 0.5 0.2 0.3\n1 0.1 0.2 0.8 0.2 0.5 0.9\n"}
RLE: Samples = {"counts": RLE_COUNTS}
CLASS_LISTS: Samples = {
    "classes.txt": b"floor\ncup\ndoor handle\n",
    "ids.txt": b"0: floor\n1: cup\n7: door handle\n",
    "_classes.csv": b"Pixel Value, Class\n0, floor\n1, cup\n",
    "labelmap.txt": b"# label:color_rgb:parts:actions\nbackground:0,0,0::\ncup:250,50,83::\n",
}
SPLIT_LISTS: Samples = {"train.txt": b"images/a.png\nb\n", "train.csv": b"image,depth\nimages/a.png,depth/a.png\n"}
DATASET_CONFIGS: Samples = {
    "dataset.yaml": b"""images: images/{name}.png
masks: [masks]
depth: depth
classes: {0: floor, 1: cup, 2: box}
void: 255
depth_unit: 0.25mm
max_depth: 6
camera: {fx: 14, fy: 14, cx: 7.5, cy: 5.5, width: 16, height: 12}
""",
    "dataset.yml": b"""instances: masks
instance_divisor: 2
classes: [floor, cup, box]
merge: {container: [cup]}
""",
    "data.yaml": b"""train: images
nc: 3
names: [floor, cup, box]
kpt_shape: [4, 3]
depth_scale: 256
label_mapping: {0: ignore_label, 1: 0, 2: 1}
""",
}
CALIBRATIONS: Samples = {
    "native.json": _encode_json({**_INTRINSICS, "baseline_m": 0.05, "distortion": [0.1, 0, 0, 0, 0]}),
    "realsense.json": _encode_json({**_INTRINSICS, "coeffs": [0] * 5, "depth_scale": 0.001}),
    "open3d.json": _encode_json({"width": 16, "height": 12, "intrinsic_matrix": [14, 0, 0, 0, 14, 0, 7.5, 5.5, 1]}),
    "scene_camera.json": _encode_json({"0": {"cam_K": [14, 0, 7.5, 0, 14, 5.5, 0, 0, 1], "depth_scale": 1.0}}),
    "pair.json": _encode_json(
        {
            "color": _INTRINSICS,
            "depth": {**_INTRINSICS, "fx": 12},
            "depth_to_color": {"rotation": _IDENTITY, "translation": [-0.03, 0, 0]},
            "aligned": False,
        }
    ),
    "fov.json": _encode_json({"fov": 69}),
    "camera_info.yaml": b"""width: 16
height: 12
distortion_model: plumb_bob
D: [0, 0, 0, 0, 0]
K: [14, 0, 7.5, 0, 14, 5.5, 0, 0, 1]
P: [14, 0, 7.5, -0.7, 0, 14, 5.5, 0, 0, 0, 1, 0]
roi: {x_offset: 0, y_offset: 0, width: 0, height: 0}
""",
    "matrix.txt": b"14 0 7.5\n0 14 5.5\n0 0 1\n",
}
POSES: Samples = {
    "matrix.txt": b"0 0 1 0.1\n-1 0 0 0\n0 -1 0 0.5\n0 0 0 1\n",
    "rotation.json": _encode_json({"rotation": _IDENTITY, "translation": [0.1, 0, 0.5]}),
    "transform.yaml": b"translation: {x: 0.1, y: 0, z: 0.5}\nrotation: {x: -0.5, y: 0.5, z: -0.5, w: 0.5}\n",
}
LOST_POSES: Samples = {"lost.txt": b"-inf -inf -inf -inf\n" * 4}
TRAJECTORIES: Samples = {
    "groundtruth.txt": b"# timestamp tx ty tz qx qy qz qw\n10.0 1 2 3 0 0 0 1\n10.1 1.5 2 3 0 0.6 0 0.8\n",
}
DEPTH_FILES: Samples = {
    "a.png": encode_image(DEPTH_MM, "PNG"),
    "a.pgm": encode_image(DEPTH_MM, "PPM"),
    "a.tiff": encode_image(DEPTH_M, "TIFF"),
    "a.pfm": b"Pf\n16 12\n-1.0\n" + DEPTH_M.tobytes(),
    "a.npy": _encode_npy(DEPTH_M),
    "a.npz": _encode_npz(DEPTH_M),
    "a.exr": _encode_exr({"Z": DEPTH_M}),
}
IMAGES: Samples = {
    "a.png": encode_image(RGB, "PNG"),
    "gray16.png": encode_image(DEPTH_MM, "PNG"),
    "a.jpg": encode_image(RGB, "JPEG", exif=_create_rotation_exif()),
    "a.tiff": encode_image(RGB, "TIFF", exif=_create_rotation_exif()),
    "a.bmp": encode_image(RGB, "BMP"),
    "a.ppm": encode_image(RGB, "PPM"),
}
MASKS: Samples = {
    "a.png": encode_image(MASK, "PNG"),
    "palette.png": encode_image(MASK, "PNG", "P"),
    "a.gif": encode_image(MASK, "GIF"),
    "a.pgm": b"P5\n16 12\n3\n" + MASK.tobytes(),
    "a.npy": _encode_npy(MASK),
}
FLOW_FILES: Samples = {
    "a.flo": b"PIEH" + struct.pack("<ii", WIDTH, HEIGHT) + FLOW.tobytes(),
    "a.npy": _encode_npy(FLOW),
}
PROPOSALS: Samples = {
    "a.csv": b"x1,y1,x2,y2,score\n2,3,12,9,0.9\n1,1,5,5,0.5\n",
    "a.txt": b"2 3 12 9\n1 1 5 5\n",
    "a.npy": _encode_npy(np.array([[2, 3, 12, 9, 0.9], [1, 1, 5, 5, 0.5]])),
}
TIMESTAMPS: Samples = {
    "unix": b"1305031102.175304\n1305031102.211214\n1305031102.243211\n1305031102.275326",
    "dates": b"2024-03-05_12-30-45-123\n2024-03-05_12-30-45-156\n20240305T123045.189",
    "device": b"color_640x480_1_1000ms\ndepth_640x480_1_1003ms\ncolor_640x480_2_1033ms",
}
DEPTH_UNITS: Samples = {"fraction": b"1/5000m", "decimal": b"0.25mm", "number": b"0.001", "disparity": b"1/16px"}
SIZES: Samples = {"size": b"640x480"}
FIELDS_OF_VIEW: Samples = {"both": b"69x42", "horizontal": b"69.5deg"}
