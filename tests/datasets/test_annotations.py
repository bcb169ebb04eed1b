"""Boxes and segmentations in COCO, YOLO, PASCAL VOC and labelme files."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
from dataset_writers import (
    HEIGHT,
    SPLIT_INDICES,
    WIDTH,
    ValidatedDataset,
    build_coco,
    build_labelme,
    build_polygon,
    build_voc,
    build_voc_object,
    build_yolo,
    encode_rle,
    get_boxes_xywh,
    write_annotations,
    write_file,
    write_images,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps
from pycocotools import mask as coco_mask
from scenes import RED_MM, edit_json, generate_scene, save_image

from depthfuse.datasets.annotations import formats
from depthfuse.datasets.annotations.base import Annotation, AnnotationSource, ImageAnnotations
from depthfuse.datasets.annotations.interface import PerImageFormat
from depthfuse.datasets.annotations.rasterize import rasterize_mask
from depthfuse.datasets.annotations.rle import decode_rle
from depthfuse.metrics.detection import DetectionMetrics
from depthfuse.structures import IGNORE_INDEX, Detections

IMAGE_PATTERN = "images/{split}/f{index}.png"
TRIANGLE = [10, 10, 50, 10, 10, 50]


@pytest.fixture
def root():
    """A dataset that has images, and no annotations yet."""
    return write_images("data", IMAGE_PATTERN)


def write_coco(root, first_frame_annotations=None, geometry="box"):
    """Write a COCO file for each split, optionally with other annotations for frame 0. Return the train file's path."""
    for split, indices in SPLIT_INDICES.items():
        document = build_coco(indices, geometry=geometry)
        if split == "train" and first_frame_annotations is not None:
            defaults = {"image_id": 0, "category_id": 3}
            document["annotations"][:2] = [defaults | annotation for annotation in first_frame_annotations]
        write_file(root / f"annotations/{split}.json", document)
    return root / "annotations/train.json"


@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 300)), min_size=3, max_size=7))
def test_polygon_rasterization_matches_pycocotools(points):
    polygon = [value / 10 for point in points for value in point]
    annotations = ImageAnnotations([Annotation("a", (0, 0, 1, 1), segmentation=[polygon])])
    mask = rasterize_mask(annotations, (30, 40), {"background": 0, "a": 1})
    np.testing.assert_array_equal(mask, coco_mask.decode(coco_mask.frPyObjects([polygon], 30, 40))[..., 0])


@given(st.integers(0, 10_000), st.sampled_from([0, 0.002, 0.5, 0.999, 1]), st.booleans())
def test_rle_decoding_inverts_pycocotools_encoding(seed, foreground_fraction, is_compressed):
    pixels = np.random.default_rng(seed).random((61, 47)) < foreground_fraction
    counts = encode_rle(pixels, is_compressed)["counts"]
    bitmap = decode_rle(counts.encode() if is_compressed else counts, 61, 47)
    np.testing.assert_array_equal(bitmap.expand_to(pixels.shape), pixels)


class TestCocoCategoryIds:
    """The train file's ids have gaps, and the val file numbers the same classes differently."""

    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, tmp_path_factory):
        def add_cup(document):
            document["categories"].append({"id": 1, "name": "cup"})
            document["annotations"].append({"id": 0, "image_id": 0, "category_id": 1, "bbox": [1, 1, 9, 9]})

        def renumber_categories(document):
            names = ["near thing", "cup", "red thing"]
            document["categories"] = [{"id": class_id, "name": name} for class_id, name in enumerate(names)]
            for annotation in document["annotations"]:
                annotation["category_id"] = {3: 2, 90: 0}[annotation["category_id"]]

        root = write_images(tmp_path_factory.mktemp("data"), IMAGE_PATTERN)
        edit_json(write_coco(root), add_cup)
        edit_json(root / "annotations/val.json", renumber_categories)
        return ValidatedDataset(root)

    def test_classes_keep_the_train_ids(self, result):
        assert result.box_classes == [(1, "cup"), (3, "red thing"), (90, "near thing")]

    def test_val_classes_are_matched_by_name(self, result):
        assert result.read_frame("f4").boxes.class_indices.tolist() == [1, 2]

    def test_targets_as_detections_have_an_ap_of_one(self, result):
        metrics = DetectionMetrics("abc")
        for frame in result.read_frames():
            scores = np.ones(len(frame.boxes.class_indices))
            metrics.update(Detections(frame.boxes.boxes_xyxy, frame.boxes.class_indices, scores), frame.boxes)
        assert metrics.compute()["ap"] == 1


class TestCocoSegmentations:
    """Frame 0 has a small polygon inside a large one, an object with only a box, and a crowd."""

    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, tmp_path_factory):
        crowd_pixels = np.zeros((HEIGHT, WIDTH), bool)
        crowd_pixels[70:, 100:] = True
        annotations = [
            {"category_id": 90, "segmentation": [build_polygon(12, 12, 4, 4)]},
            {"segmentation": [TRIANGLE]},
            {"bbox": [60, 0, 10, 10]},
            {"iscrowd": 1, "segmentation": encode_rle(crowd_pixels)},
        ]
        root = write_images(tmp_path_factory.mktemp("data"), IMAGE_PATTERN)
        write_coco(root, annotations, "polygon")
        return ValidatedDataset(root)

    def test_mask_classes_start_with_the_background(self, result):
        assert result.mask_classes == [(0, "background"), (3, "red thing"), (90, "near thing")]

    @pytest.mark.parametrize(
        ("x", "y", "expected_index"),
        [
            pytest.param(13, 13, 2, id="small object covers large object"),
            pytest.param(30, 12, 1, id="large object"),
            pytest.param(45, 45, 0, id="background"),
            pytest.param(65, 5, IGNORE_INDEX, id="object with only a box"),
            pytest.param(105, 75, IGNORE_INDEX, id="crowd"),
        ],
    )
    def test_mask_value(self, result, x, y, expected_index):
        assert result.read_frame("f0").mask[y, x] == expected_index

    def test_missing_bbox_is_computed_from_the_segmentation(self, result):
        assert result.read_frame("f0").boxes.boxes_xyxy[[1, 3]].tolist() == [[10, 10, 50, 50], [100, 70, 112, 84]]

    def test_crowd_flag_is_read(self, result):
        assert result.read_frame("f0").boxes.is_crowd.tolist() == [False, False, False, True]


@pytest.mark.parametrize("segmentation", [[], [[]], None, [[5, 5, 25, 5, 25, 15, 5, 15]], [[5, 5, 25, 15]]])
def test_empty_or_rectangular_polygon_is_only_a_box(root, segmentation):
    write_coco(root, [{"bbox": [5, 5, 20, 10], "segmentation": segmentation}])
    result = ValidatedDataset(root)
    assert result.validation.tasks == ("detect",)
    assert result.read_frame("f0").boxes.boxes_xyxy.tolist() == [[5, 5, 25, 15]]


def test_class_without_segmentations_is_ignored_in_masks(root):
    path = write_coco(root, [{"segmentation": [TRIANGLE]}, {"category_id": 5, "bbox": [60, 0, 10, 10]}], "polygon")
    edit_json(path, lambda document: document["categories"].append({"id": 5, "name": "cup"}))
    result = ValidatedDataset(root)
    assert result.read_frame("f0").mask[5, 65] == IGNORE_INDEX
    assert "no segmentations, for these classes: cup" in result.warnings


def test_cvat_rotated_box_becomes_its_enclosing_box(root):
    write_coco(root, [{"bbox": [30, 30, 40, 10], "attributes": {"rotation": 90.0}}])
    assert ValidatedDataset(root).read_frame("f0").boxes.boxes_xyxy[0] == pytest.approx([45, 15, 55, 55])


def test_frame_with_only_boxes_has_no_mask(root):
    write_coco(root, [{"bbox": [5, 5, 20, 10]}], "polygon")
    assert ValidatedDataset(root).read_frame("f0").mask is None


def test_frame_without_objects_is_background(root):
    write_coco(root, [], "polygon")
    frame = ValidatedDataset(root).read_frame("f0")
    assert np.unique(frame.mask).tolist() == [0]
    assert len(frame.boxes.class_indices) == 0


@pytest.mark.parametrize(
    ("marked_count", "fields", "expects_warning"),
    [
        pytest.param(None, {"iscrowd": 1}, True, id="all annotations"),
        pytest.param(2, {"iscrowd": 1, "attributes": {"occluded": False}}, False, id="with CVAT attributes"),
    ],
)
def test_cvat_masks_marked_as_crowds_are_objects(root, marked_count, fields, expects_warning):
    def mark_as_crowds(document):
        for annotation in document["annotations"][:marked_count]:
            annotation.update(fields)

    edit_json(write_coco(root, geometry="counts"), mark_as_crowds)
    result = ValidatedDataset(root)
    frame = result.read_frame("f0")
    np.testing.assert_array_equal(frame.mask, generate_scene(0).mask)
    assert not frame.boxes.is_crowd.any()
    assert ("marks every object as a crowd" in result.warnings) == expects_warning


@pytest.mark.parametrize(
    ("section", "index", "fields", "expected_message"),
    [
        ("images", 0, {"file_name": "missing.png"}, "missing.png"),
        ("images", 1, {"file_name": "f0.png"}, "twice"),
        ("images", 0, {"width": HEIGHT, "height": WIDTH}, "aspect ratios differ"),
        ("annotations", 0, {"category_id": 7}, "category 7"),
        ("annotations", 0, {"bbox": [1, 2]}, "bbox"),
        ("annotations", 0, {"segmentation": [[1, 2, 3]]}, "pairs"),
        ("annotations", 0, {"segmentation": {"size": [HEIGHT, WIDTH], "counts": [5, 5]}}, "runs"),
        ("annotations", 0, {"segmentation": {"size": [HEIGHT, WIDTH], "counts": "ooooo0oooo0"}}, "runs"),
    ],
)
def test_invalid_coco_entry_is_reported(root, section, index, fields, expected_message):
    edit_json(write_coco(root), lambda document: document[section][index].update(fields))
    assert re.search(rf"train\.json.*{expected_message}", ValidatedDataset(root).errors)


def test_coco_file_without_categories_is_reported(root):
    edit_json(write_coco(root), lambda document: document.pop("categories"))
    assert re.search(r"train\.json.*categories", ValidatedDataset(root).errors)


@pytest.mark.parametrize("scale", [(1 / WIDTH, 1 / HEIGHT) * 2, 3], ids=["normalized", "larger image"])
def test_coco_boxes_in_other_coordinates_are_an_error(root, scale):
    def scale_boxes(document):
        for annotation in document["annotations"]:
            annotation["bbox"] = np.multiply(annotation["bbox"], scale).tolist()

    write_coco(root)
    for path in root.glob("annotations/*"):
        edit_json(path, scale_boxes)
    assert "Check the box format" in ValidatedDataset(root).errors


def test_annotations_are_scaled_to_a_resized_image(root):
    write_coco(root, geometry="rle")
    scene = generate_scene(0)
    save_image(root / "images/train/f0.png", scene.rgb.repeat(2, axis=0).repeat(2, axis=1))
    frame = ValidatedDataset(root).read_frame("f0")
    x, y, width, height = get_boxes_xywh(0)[0]
    assert frame.boxes.boxes_xyxy[0].tolist() == [2 * x, 2 * y, 2 * (x + width), 2 * (y + height)]
    np.testing.assert_array_equal(frame.mask[::2, ::2], scene.mask)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("is_annotated_upright", [False, True])
def test_annotations_follow_the_exif_orientation(orientation, is_annotated_upright):
    scene = generate_scene(0)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    with Image.open(save_image(Path("mask.png"), scene.mask, exif=exif)) as image:
        upright_mask = np.asarray(ImageOps.exif_transpose(image))
    annotated_mask = upright_mask if is_annotated_upright else scene.mask
    save_image(Path("data/images/train/0.jpg"), scene.rgb, exif=exif)
    save_image(Path("data/depth/train/0.png"), scene.depth_mm)
    save_image(Path("data/masks/train/0.png"), annotated_mask)
    document = build_coco([0], "0.jpg")
    document["images"][0].update(height=annotated_mask.shape[0], width=annotated_mask.shape[1])
    document["annotations"] = [{"image_id": 0, "category_id": 3, "segmentation": encode_rle(annotated_mask == 1)}]
    write_file("data/annotations/train.json", document)

    (frame,) = ValidatedDataset("data").read_frames()

    np.testing.assert_array_equal(frame.mask, upright_mask)
    np.testing.assert_array_equal(frame.depth_m == RED_MM / 1000, upright_mask == 1)
    rows, columns = np.nonzero(upright_mask == 1)
    assert frame.boxes.boxes_xyxy[0] == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


class TestYoloFiles:
    """Frame 0 has a box row and a polygon row with irregular whitespace. Frame 1's file is empty; frame 2 has none."""

    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, tmp_path_factory):
        root = write_images(tmp_path_factory.mktemp("data"), IMAGE_PATTERN)
        write_annotations(root, "labels/{split}/f{index}.txt", build_yolo)
        write_file(root / "labels/train/f0.txt", "\ufeff0 0.75 0.5 0.5008 1.0004\r\n\r\n1\t0 0  0.5 0 0 0.5 \r\n")
        write_file(root / "labels/train/f1.txt", "")
        (root / "labels/train/f2.txt").unlink()
        return ValidatedDataset(root)

    def test_boxes_are_clipped_to_the_image(self, result):
        boxes_xyxy = result.read_frame("f0").boxes.boxes_xyxy
        np.testing.assert_allclose(boxes_xyxy, [[56, 0, 112, 84], [0, 0, 56, 42]], atol=0.05)

    def test_classes_without_a_list_are_named_by_id(self, result):
        assert result.box_classes == [(0, "0"), (1, "1")]

    def test_only_polygon_classes_are_mask_classes(self, result):
        assert result.mask_classes == [(2, "background"), (1, "1")]

    def test_polygon_row_is_rasterized(self, result):
        mask = result.read_frame("f0").mask
        assert mask[5, 5] == 1
        assert mask[40, 50] == 0

    def test_empty_file_is_an_image_without_objects(self, result):
        assert len(result.read_frame("f1").boxes.class_indices) == 0

    def test_missing_file_causes_a_warning(self, result):
        assert "f2.png has no annotations" in result.warnings


def test_yaml_class_names_are_read_as_strings(root):
    write_annotations(root, "labels/{split}/f{index}.txt", build_yolo)
    write_file(root / "data.yaml", "names: [no, 1.10]")
    assert ValidatedDataset(root).box_classes == [(0, "no"), (1, "1.10")]


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ("0 56 42 20 10", "in pixels"),
        ("0 0,5 0,5 0,1 0,1", "decimal points"),
        ("0 0.5 0.5 0.1", "not a class id followed by"),
        ("0 nan 0.5 0.1 0.1", "nan"),
        ("2 0.5 0.5 0.1 0.1", "class 2"),
    ],
)
def test_invalid_yolo_row_is_reported_with_its_line_number(root, row, expected_message):
    write_annotations(root, "labels/{split}/f{index}.txt", build_yolo)
    write_file(root / "data.yaml", "names: [cup, box]")
    write_file(root / "labels/val/f4.txt", f"0 0.5 0.5 0.1 0.1\n\n{row}\n")
    assert re.search(rf"f4\.txt line 3.*{expected_message}", ValidatedDataset(root).errors)


class TestVocFiles:
    """Frame 0's file is in Latin-1, with a fractional, a reversed and an empty box. Frame 1's has no objects."""

    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, tmp_path_factory):
        root = write_images(tmp_path_factory.mktemp("data"), IMAGE_PATTERN)
        write_annotations(root, "Annotations/f{index}.xml", build_voc)
        part_box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox>"
        objects = [
            build_voc_object("café", 10.5, 11, 20.25, 30, f"<part><name>hand</name>{part_box}</part>"),
            build_voc_object("café", 40, 50, 31, 41, "<difficult>1</difficult>"),
            build_voc_object("café", 7, 7, 7, 30),
        ]
        text = f"\n<?xml version='1.0' encoding='latin-1'?><annotation>{''.join(objects)}</annotation>"
        (root / "Annotations/f0.xml").write_bytes(text.encode("latin-1"))
        zero_size = "<size><width>0</width><height>0</height></size>"
        write_file(root / "Annotations/f1.xml", f"<annotation>{zero_size}</annotation>")
        return ValidatedDataset(root)

    def test_boxes_are_sorted_and_converted_to_zero_based(self, result):
        assert result.read_frame("f0").boxes.boxes_xyxy.tolist() == [[9.5, 10, 20.25, 30], [30, 40, 40, 50]]

    def test_difficult_object_is_a_crowd(self, result):
        assert result.read_frame("f0").boxes.is_crowd.tolist() == [False, True]

    def test_classes_are_numbered_alphabetically_from_one(self, result):
        assert result.box_classes == [(1, "café"), (2, "near thing"), (3, "red thing")]

    def test_empty_box_causes_a_warning(self, result):
        assert "f0.xml has 1 box without an area" in result.warnings

    def test_file_without_objects_is_an_empty_frame(self, result):
        assert len(result.read_frame("f1").boxes.class_indices) == 0


def test_xml_with_entities_is_rejected(root):
    write_annotations(root, "Annotations/f{index}.xml", build_voc)
    entities = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(10))
    write_file(root / "Annotations/f3.xml", f'<!DOCTYPE a [<!ENTITY e0 "ha">{entities}]><annotation>&e10;</annotation>')
    assert "f3.xml declares entities" in ValidatedDataset(root).errors


def build_labelme_shape(shape_type, coordinates, label="red thing", **fields):
    return {"label": label, "shape_type": shape_type, "points": np.reshape(coordinates, (-1, 2)).tolist(), **fields}


class TestLabelmeShapes:
    """Frame 0 has a shape of every type."""

    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, tmp_path_factory):
        diagonal_png = io.BytesIO()
        Image.fromarray(np.eye(3, dtype=bool)).save(diagonal_png, "PNG")
        shapes = [
            build_labelme_shape("polygon", TRIANGLE, group_id=1),
            build_labelme_shape("polygon", build_polygon(60, 10, 5, 5), group_id=1),
            build_labelme_shape("polygon", build_polygon(12, 12, 4, 4), label="_background_"),
            build_labelme_shape("circle", [90, 20, 90, 30]),
            build_labelme_shape("rectangle", [30, 80, 20, 70]),
            build_labelme_shape("mask", [100, 60, 102, 62], mask=base64.b64encode(diagonal_png.getvalue()).decode()),
            build_labelme_shape("rectangle", [50, 70, 60, 80], label="__ignore__"),
            build_labelme_shape("point", [3, 3], label="tip"),
        ]
        root = write_images(tmp_path_factory.mktemp("data"), IMAGE_PATTERN)
        write_annotations(root, "images/{split}/f{index}.json", build_labelme)
        write_file(root / "images/train/f0.json", build_labelme(0) | {"shapes": shapes})
        return ValidatedDataset(root)

    @pytest.fixture(scope="class")
    @classmethod
    def index_by_name(cls, result):
        return {name: index for index, (_, name) in enumerate(result.mask_classes)} | {"ignored": IGNORE_INDEX}

    def test_each_object_has_one_box(self, result):
        expected_boxes = [[10, 10, 65, 50], [80, 10, 100, 30], [20, 70, 30, 80], [100, 60, 103, 63]]
        np.testing.assert_allclose(result.read_frame("f0").boxes.boxes_xyxy, expected_boxes)

    @pytest.mark.parametrize(
        ("x", "y", "expected_name"),
        [
            pytest.param(30, 12, "red thing", id="first part of a group"),
            pytest.param(62, 12, "red thing", id="second part of a group"),
            pytest.param(13, 13, "background", id="background polygon"),
            pytest.param(25, 75, "ignored", id="rectangle"),
            pytest.param(55, 75, "ignored", id="__ignore__"),
            pytest.param(101, 61, "red thing", id="inside a mask"),
            pytest.param(102, 60, "background", id="outside a mask"),
        ],
    )
    def test_mask_value(self, result, index_by_name, x, y, expected_name):
        assert result.read_frame("f0").mask[y, x] == index_by_name[expected_name]

    def test_circle_covers_its_area(self, result, index_by_name):
        circle_window = result.read_frame("f0").mask[:40, 75:]
        assert np.count_nonzero(circle_window == index_by_name["red thing"]) == pytest.approx(np.pi * 10**2, rel=0.03)

    def test_points_and_special_labels_are_not_classes(self, result):
        assert [name for _, name in result.box_classes] == ["near thing", "red thing"]


class TestClassNameSpellings:
    """The files spell one name with different whitespace, Unicode forms and case."""

    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, tmp_path_factory):
        spellings = ["caf\u00e9 cup", "cafe\u0301\xa0cup", " caf\u00e9  cup ", "caf\u00e9 cup", "Caf\u00e9 cup"]
        root = write_images(tmp_path_factory.mktemp("data"), IMAGE_PATTERN)
        write_annotations(root, "Annotations/f{index}.xml", lambda index: build_voc(index, [spellings[index]] * 2))
        return ValidatedDataset(root)

    def test_whitespace_and_unicode_form_are_normalized(self, result):
        assert [name for _, name in result.box_classes] == ["Caf\u00e9 cup", "caf\u00e9 cup"]

    def test_case_variants_cause_a_warning(self, result):
        assert "use one spelling" in result.warnings


@pytest.mark.parametrize("relative_path", ["images/train/f0.json", "train.json"])
def test_empty_json_file_is_an_error(root, relative_path):
    write_annotations(root, "images/{split}/f{index}.json", build_labelme)
    write_file(root / relative_path, "")
    assert f"{Path(relative_path).name} is invalid" in ValidatedDataset(root).errors


class CornerSource(AnnotationSource):
    """A file with one line: a class name and an xyxy box."""

    def read(self):
        class_name, *coordinates = Path(self.path).read_text().split()
        return ImageAnnotations([Annotation(class_name, tuple(map(float, coordinates)))])


class CornerFormat(PerImageFormat):
    name = "corners"
    display_name = "corner files"
    suffix = ".corners"

    def select_files(self, file_names, context):
        return file_names

    def create_source(self, path, options):
        return CornerSource(path)


def test_new_format_needs_only_a_table_entry(root, monkeypatch):
    monkeypatch.setattr(formats, "ANNOTATION_FORMATS", (CornerFormat(), *formats.ANNOTATION_FORMATS))
    write_annotations(root, "labels/{split}/f{index}.corners", lambda index: f"cup {index} 5 40 30")
    result = ValidatedDataset(root)
    assert result.dataset.layout == "directories with corners annotations"
    assert result.read_frame("f3").boxes.boxes_xyxy[0] == pytest.approx([3, 5, 40, 30])
    assert formats.describe_formats().startswith("corner files, COCO")
