"""The fields that annotation tools add to COCO, VOC and labelme files, the readers' limits, and unsupported formats."""

import json
import math

import numpy as np
import pytest
from dataset_writers import FRAMES, ValidatedDataset, build_voc_object, write_annotations, write_file, write_images

from depthfuse import DepthfuseError
from depthfuse.datasets.annotations.coco import CocoFormat
from depthfuse.datasets.annotations.labelme import LabelmeSource
from depthfuse.datasets.annotations.rasterize import rasterize_mask
from depthfuse.datasets.annotations.unsupported_formats import identify_unsupported_format
from depthfuse.datasets.annotations.voc import VocSource
from depthfuse.datasets.annotations.yolo import YoloSource
from depthfuse.io.json_documents import open_json_document

BBOX = [30, 30, 40, 8]
UPRIGHT_BOX = (46, 14, 54, 54)  # BBOX as xyxy, rotated by 90 degrees about its center (50, 34)


def build_coco_text(record_fields, **image_fields):
    document = {
        "images": [{"id": 0, "file_name": "a.png", **image_fields}],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": BBOX, **record_fields}],
        "categories": [{"id": 1, "name": "cup"}],
    }
    return json.dumps(document)


def read_coco(text):
    return CocoFormat().read_index(str(write_file("coco.json", text))).sources[0].read()


def read_labelme(*shapes, **fields):
    document = {"shapes": [{"label": "cup", **shape} for shape in shapes], **fields}
    return LabelmeSource(str(write_file("a.json", document))).read()


@pytest.mark.parametrize(
    "fields",
    [
        {"segmentation": {}},
        {"iscrowd": 0.0},
        {"area": math.nan},
        {"score": -math.inf},
        {"attributes": {"rotation": "upright"}},
        {"attributes": {"rotation": "0-90"}},
    ],
    ids=str,
)
def test_empty_or_unused_coco_field_leaves_the_box(fields):
    (annotation,) = read_coco(build_coco_text(fields)).annotations
    assert annotation.box == (30, 30, 70, 38)


def test_nan_is_replaced_only_outside_strings():
    path = write_file("a.json", r'[NaN, "a:NaN]", "\"NaN", "\\", -Infinity, -1, Infinity]')
    with open_json_document(str(path), list, "") as document:
        assert document == [None, "a:NaN]", '"NaN', "\\", None, -1, None]


@pytest.mark.parametrize(("flag", "expected_is_crowd"), [(True, True), (1, True), (0.0, False), ("false", False)])
def test_ignored_coco_annotation_is_a_crowd(flag, expected_is_crowd):
    (annotation,) = read_coco(build_coco_text({"ignore": flag})).annotations
    assert annotation.is_crowd == expected_is_crowd


def test_coco_rotation_may_be_text():
    (annotation,) = read_coco(build_coco_text({"attributes": {"rotation": "90.0"}})).annotations
    assert annotation.box == pytest.approx(UPRIGHT_BOX)


def test_unreadable_rotation_is_an_error():
    with pytest.raises(DepthfuseError, match="'90,5' is not a number of degrees"):
        read_coco(build_coco_text({"attributes": {"rotation": "90,5"}}))


def test_rotated_voc_box_becomes_its_enclosing_box():
    attributes = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    path = write_file("a.xml", f"<annotation>{build_voc_object('cup', 31, 31, 70, 38, attributes)}</annotation>")
    (annotation,) = VocSource(str(path)).read().annotations
    assert annotation.box == pytest.approx(UPRIGHT_BOX)


def test_labelme_quadrilateral_is_a_polygon():
    annotations = read_labelme({"shape_type": "quadrilateral", "points": [[50, 0], [100, 50], [50, 100], [0, 50]]})
    mask = rasterize_mask(annotations, (100, 100), {"background": 0, "cup": 1})
    assert np.count_nonzero(mask) == 100 * 100 / 2


@pytest.mark.parametrize(
    ("second_shape", "expected_boxes"),
    [
        pytest.param({}, [(0, 0, 30, 40)], id="same group"),
        pytest.param({"shape_type": "polygon", "points": [[9, 9], [30, 9], [9, 40]]}, [(0, 0, 30, 40)], id="polygon"),
        pytest.param({"group_id": 1}, [(0, 0, 10, 10), (20, 20, 30, 40)], id="other group"),
        pytest.param({"label": "tray"}, [(0, 0, 10, 10), (20, 20, 30, 40)], id="other class"),
    ],
)
def test_labelme_shapes_of_one_group_and_class_are_one_object(second_shape, expected_boxes):
    rectangle = {"shape_type": "rectangle", "points": [[0, 0], [10, 10]], "group_id": 0}
    annotations = read_labelme(rectangle, rectangle | {"points": [[20, 20], [30, 40]]} | second_shape).annotations
    assert [annotation.box for annotation in annotations] == expected_boxes


@pytest.mark.parametrize("coordinate", ["nan", "inf", 1e300])
class TestInvalidVertex:
    def test_labelme(self, coordinate):
        with pytest.raises(DepthfuseError, match=r"a\.json.*coordinate that is NaN"):
            read_labelme({"points": [[2, 3], [coordinate, 4], [8, 16]]})

    def test_coco(self, coordinate):
        with pytest.raises(DepthfuseError, match=r"coco\.json.*a\.png.*coordinate that is NaN"):
            read_coco(build_coco_text({"segmentation": [[2, 3, coordinate, 4, 8, 16, 9, 9, 5, 5, 6, 6]]}))


def test_vertex_count_is_limited():
    with pytest.raises(DepthfuseError, match="100,001 vertices, over the limit of 100,000"):
        read_coco(build_coco_text({"segmentation": [[1, 2] * 100_001]}))


def test_polygon_perimeter_is_limited():
    annotations = read_labelme({"points": [[0, 0], [1000, 1]] * 3000})
    with pytest.raises(DepthfuseError, match=r"a\.json.*perimeter is over the limit of 5,000,000 pixels"):
        rasterize_mask(annotations, (10, 1000), {"cup": 1})


def test_annotation_count_is_limited():
    path = write_file("a.txt", "0 0.5 0.5 0.1 0.1\n" * 25_001)
    with pytest.raises(DepthfuseError, match=r"a\.txt has 25,001 annotations, over the limit of 25,000"):
        YoloSource(str(path), None).read()


@pytest.mark.parametrize(
    ("width", "expected_message"), [(64000, "64000x48000, over the limit of 100 megapixels"), ("inf", "not finite")]
)
class TestStatedImageSize:
    def test_coco(self, width, expected_message):
        with pytest.raises(DepthfuseError, match=expected_message):
            read_coco(build_coco_text({}, width=width, height=48000))

    def test_labelme(self, width, expected_message):
        with pytest.raises(DepthfuseError, match=expected_message):
            read_labelme(imageWidth=width, imageHeight=48000)

    def test_voc(self, width, expected_message):
        path = write_file(
            "a.xml", f"<annotation><size><width>{width}</width><height>48000</height></size></annotation>"
        )
        with pytest.raises(DepthfuseError, match=expected_message):
            VocSource(str(path)).read()


@pytest.mark.parametrize("depth", [101, 1_000_000])
def test_nesting_of_coco_attributes_is_limited(depth):
    text = build_coco_text({"attributes": None}).replace("null", "[" * depth + "]" * depth)
    with pytest.raises(DepthfuseError, match=r"coco\.json.*nested.*limit of 100 levels"):
        read_coco(text)


PANOPTIC_DOCUMENT = {
    "images": [{"id": 0, "file_name": "0.png"}],
    "annotations": [{"image_id": 0, "file_name": "0.png", "segments_info": [{"id": 1, "category_id": 1}]}],
    "categories": [{"id": 1, "name": "cup"}],
}
LABEL_STUDIO_TASKS = [{"image": "0.png", "tag": [{"rle": [0, 1], "brushlabels": ["cup"], "original_width": 9}]}]
KITTI_ROW = "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59\n"


@pytest.mark.parametrize(
    ("pattern", "content", "format_name"),
    [
        ("annotations/panoptic_train.json", PANOPTIC_DOCUMENT, "COCO panoptic"),
        ("labels/annotations.json", LABEL_STUDIO_TASKS, "Label Studio JSON"),
        ("labelTxt/{index}.txt", "40 12 100 12 100 18 40 18 small-vehicle 0\n", "DOTA"),
        ("labels/{index}.txt", "imagesource:GoogleEarth\ngsd:0.14\n", "DOTA"),
        ("labels/{index}.txt", KITTI_ROW, "KITTI object"),
        ("annotations.xml", '<annotations><track id="0" label="cup"/></annotations>', "CVAT for video"),
    ],
    ids=["panoptic", "label studio", "dota", "dota with header", "kitti", "cvat video"],
)
def test_unsupported_format_is_named(pattern, content, format_name):
    root = write_images("data", "images/{index}.png", frames=FRAMES[:2])
    write_annotations(root, pattern, lambda index: content, FRAMES[:2])
    assert f"unsupported format ({format_name})" in ValidatedDataset(root).errors


@pytest.mark.parametrize("row", ["0 0.1 0.1 0.9 0.1 0.9 0.9 0.1 0.9", "1 0 0 0 0 0 0 1 frame.png"])
def test_oriented_yolo_box_or_pose_log_is_not_dota(row):
    assert identify_unsupported_format(str(write_file("a.txt", row))) is None
