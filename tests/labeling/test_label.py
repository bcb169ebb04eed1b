"""`label` adds marked labels to a copy of a dataset, keeps the human ones, and resumes after an interruption."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from dataset_writers import (
    FRAMES,
    SPLIT_INDICES,
    ValidatedDataset,
    build_coco,
    build_labelme,
    build_voc,
    build_yolo,
    encode_rle,
    expand_masks,
    get_boxes_xywh,
    write_annotations,
    write_file,
    write_images,
)
from PIL import Image
from pycocotools.coco import COCO
from scenes import MASK_CLASSES, edit_json, generate_scene, save_image, write_cityscapes, write_dataset

import depthfuse
from depthfuse.labeling.box_segmenter import BoxSegmenter
from depthfuse.labeling.mask_logits import MaskLogits

TRAIN_FILE = Path("out/annotations/instances_train.json")
UNSPLIT_FILE = Path("out/annotations/instances_default.json")
CAMERA = {"fx": 100.0, "fy": 101.0, "cx": 55.0, "cy": 41.0, "width": 112, "height": 84}


@pytest.fixture(autouse=True, name="segmenter")
def replace_segmenter(monkeypatch):
    """Replace SAM by a class that fills each box, and return that class."""

    class FakeSegmenter(BoxSegmenter):
        load_count = 0
        frame_names = []  # noqa: RUF012
        failing_name = None

        def __init__(self, *_):
            FakeSegmenter.load_count += 1

        def predict_logits(self, frame, prompts):
            if Path(frame.name).name == self.failing_name:
                raise KeyboardInterrupt
            self.frame_names.append(Path(frame.name).name)
            return [
                MaskLogits(np.ones((y2 - y1, x2 - x1), np.float32), x1, y1, score=(x2 - x1) / 100)
                for x1, y1, x2, y2 in np.rint([prompt.box for prompt in prompts]).astype(int).tolist()
            ]

    monkeypatch.setattr("depthfuse.labeling.label.BoxSegmenter", FakeSegmenter)
    return FakeSegmenter


@pytest.fixture(name="model_directory")
def get_model_directory(trained_model_directory, pytorch_backend):
    return trained_model_directory


def write_coco_source(geometry="box"):
    root = write_images("data", "images/{split}/f{index}.png", "depth/{split}/f{index}.png")
    for split, indices in SPLIT_INDICES.items():
        write_file(root / f"annotations/{split}.json", build_coco(indices, geometry=geometry))
    write_file(root / "dataset.yaml", "depth_unit: mm")
    return root


def write_partial_source(labeled_count, listed_count=5, config=""):
    """Write five frames. The COCO file lists the first `listed_count`, and has boxes for the first `labeled_count`."""
    root = write_images("data", "images/f{index}.png", "depth/f{index}.png")
    document = build_coco(range(listed_count))
    document["annotations"] = [item for item in document["annotations"] if item["image_id"] < labeled_count]
    write_file(root / "annotations/instances_default.json", document)
    write_file(root / "dataset.yaml", f"depth_unit: mm\n{config}")
    return root


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_tree(root):
    return {path.relative_to(root): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def list_marks(path):
    return [item.get("attributes", {}).get("model_labelled") for item in read_json(path)["annotations"]]


class TestMasksForBoxes:
    @pytest.mark.parametrize("annotation_format", ["coco", "yolo", "voc"])
    def test_each_box_gets_a_mask_and_keeps_its_class(self, annotation_format):
        root = write_coco_source()
        if annotation_format != "coco":
            shutil.rmtree(root / "annotations")
            suffix, build_content = {"yolo": ("txt", build_yolo), "voc": ("xml", build_voc)}[annotation_format]
            write_annotations(root, f"labels/{{split}}/f{{index}}.{suffix}", build_content)
            write_file(root / "classes.txt", "red thing\nnear thing")
        depthfuse.label(root, out="out")
        result = ValidatedDataset("out")
        assert result.box_classes == ValidatedDataset(root).box_classes
        assert [sample.split for sample in result.dataset.samples] == [split for split, _ in FRAMES]
        for index, frame in enumerate(result.read_frames()):
            expected_masks = [generate_scene(index).mask == value for value in (1, 2)]
            np.testing.assert_array_equal(expand_masks(frame), expected_masks)

    def test_pycocotools_reads_the_human_box_with_the_new_mask(self):
        depthfuse.label(write_coco_source(), out="out")
        coco = COCO(TRAIN_FILE)
        assert coco.anns[1]["bbox"] == get_boxes_xywh(0)[0]
        np.testing.assert_array_equal(coco.annToMask(coco.anns[1]), generate_scene(0).mask == 1)

    def test_only_objects_without_an_outline_get_a_marked_mask(self):
        root = write_coco_source("polygon")

        def remove_outlines(document):
            document["annotations"][0].pop("segmentation")
            document["annotations"][1].update(segmentation=[], iscrowd=1)

        edit_json(root / "annotations/train.json", remove_outlines)
        depthfuse.label(root, out="out")
        assert list_marks(TRAIN_FILE) == ["mask", None, None, None, None, None]
        assert ValidatedDataset("out").read_frame("f0").boxes.is_crowd.tolist() == [False, True]

    def test_box_without_a_result_is_kept_and_counted(self, segmenter):
        segmenter.segment_boxes = lambda _, frame, boxes: [None] * len(boxes)
        report = depthfuse.label(write_coco_source(), out="out")
        assert report["added"]["boxes_without_mask"] == 10
        assert list_marks(TRAIN_FILE) == [None] * 6

    def test_complete_dataset_loads_no_segmenter(self, segmenter, run_command):
        result = run_command("label", write_coco_source("rle"), "--out", "out")
        assert "Nothing was labeled" in result.stdout
        assert segmenter.load_count == 0

    def test_second_run_keeps_the_marks(self):
        depthfuse.label(write_coco_source(), out="out")
        depthfuse.label("out", out="again")
        assert read_json("again/annotations/instances_train.json") == read_json(TRAIN_FILE)

    def test_page_lists_the_least_certain_frames_first(self, monkeypatch):
        monkeypatch.setattr("depthfuse.labeling.dataset_completion.MAX_PREVIEW_COUNT", 3)
        page = Path(depthfuse.label(write_coco_source(), out="out")["page"]).read_text(encoding="utf-8")
        expected = sorted(range(5), key=lambda index: min(box[2] for box in get_boxes_xywh(index)))[:3]
        assert list(map(int, re.findall(r"f(\d)\.png</code>", page))) == expected


class TestCopy:
    def test_polygons_keep_their_vertices(self):
        root = write_coco_source("polygon")
        depthfuse.label(root, out="out")
        expected = [item["segmentation"] for item in read_json(root / "annotations/train.json")["annotations"]]
        assert [item["segmentation"] for item in read_json(TRAIN_FILE)["annotations"]] == expected

    def test_covered_shapes_and_void_regions_give_the_same_semantic_mask(self):
        root = write_images("data", "f{index}.png", frames=FRAMES[:1])
        document = build_labelme(0)
        triangle = {"label": "__ignore__", "shape_type": "polygon", "points": [[0, 0], [111, 0], [111, 60]]}
        document["shapes"].append(triangle)
        write_file(root / "f0.json", document)
        depthfuse.label(root, out="out")
        expected = ValidatedDataset(root).read_frame("f0").mask
        np.testing.assert_array_equal(ValidatedDataset("out").read_frame("f0").mask, expected)

    def test_source_is_unchanged_and_shares_no_file(self):
        root = write_coco_source()
        expected = read_tree(root)
        depthfuse.label(root, out="out")
        for path in Path("out").rglob("*.png"):
            path.write_bytes(b"edited")
        assert read_tree(root) == expected

    def test_depth_options_and_camera_are_stored(self):
        depthfuse.label(write_coco_source(), out="out", depth_unit="0.25mm", max_depth=5, camera=CAMERA)
        frame = ValidatedDataset("out").read_frame("f3")
        np.testing.assert_allclose(frame.depth_m, generate_scene(3).depth_mm / 4000)
        assert frame.depth_limits_m == (0, 5)
        assert frame.camera == depthfuse.Camera(**CAMERA)

    def test_assumed_unit_remains_assumed(self):
        root = write_coco_source()
        (root / "dataset.yaml").unlink()
        depthfuse.label(root, out="out")
        assert ValidatedDataset("out").read_frame("f0").is_unit_assumed

    def test_disparity_is_converted_and_masks_are_kept(self):
        write_cityscapes(Path("data"))
        depthfuse.label("data", out="out")
        expected = ValidatedDataset("data").read_frames()[0]
        frame = ValidatedDataset("out").read_frames()[0]
        np.testing.assert_allclose(frame.depth_m, expected.depth_m, atol=0.001)
        np.testing.assert_array_equal(frame.mask, expected.mask)

    def test_sequences_keep_their_cameras_and_equal_names(self):
        for index, name in enumerate(("hall", "kitchen")):
            write_images("data", f"{name}/rgb/a.png", mask=f"{name}/masks/a.png", frames=[("", index)])
            write_file(f"data/{name}/camera.json", CAMERA | {"fx": 100 + index})
        depthfuse.label("data", out="out")
        assert [frame.camera.fx for frame in ValidatedDataset("out").read_frames()] == [100, 101]

    def test_image_with_an_exif_orientation_keeps_its_boxes(self):
        root = write_partial_source(1, 1)
        shutil.rmtree(root / "depth")
        exif = Image.Exif()
        exif[0x0112] = 6
        save_image(root / "images/f0.png", generate_scene(0).rgb, exif=exif)
        depthfuse.label(root, out="out")
        expected = ValidatedDataset(root).read_frame("f0").boxes.boxes_xyxy
        np.testing.assert_allclose(ValidatedDataset("out").read_frame("f0").boxes.boxes_xyxy, expected, atol=0.01)

    def test_merged_classes_keep_their_original_names(self):
        root = write_partial_source(5, config="merge: {thing: [red thing, near thing]}")
        depthfuse.label(root, out="out")
        assert [item["name"] for item in read_json(UNSPLIT_FILE)["categories"]] == MASK_CLASSES[1:]
        assert ValidatedDataset("out").box_classes == ValidatedDataset(root).box_classes

    @pytest.mark.parametrize(("data", "out"), [("data", "data/images/labeled"), (".", None)])
    def test_output_inside_the_source_is_refused(self, data, out, monkeypatch):
        root = write_coco_source()
        if out is None:
            monkeypatch.chdir(root)
        with pytest.raises(depthfuse.DepthfuseError, match="inside the dataset"):
            depthfuse.label(data, out=out)

    def test_unlabeled_frames_remain_unlabeled_in_an_export_that_lists_them(self):
        depthfuse.label(write_partial_source(4, 4), out="out")
        edit_json(UNSPLIT_FILE, lambda document: document["images"].append({"id": 5, "file_name": "f4.png"}))
        assert sum(sample.boxes is not None for sample in ValidatedDataset("out").dataset.samples) == 4

    @pytest.mark.parametrize(("config", "expected"), [("", None), ("partially_annotated: false", False)])
    def test_background_frames_keep_the_statement_of_the_source(self, config, expected):
        depthfuse.label(write_partial_source(4, config=config), out="out")
        assert ValidatedDataset("out").dataset.is_partially_annotated is expected

    def test_mostly_empty_yolo_files_require_a_statement(self):
        root = write_images("data", "images/f{index}.png")
        write_annotations(root, "labels/f{index}.txt", lambda index: "" if index else build_yolo(index))
        with pytest.raises(depthfuse.DepthfuseError, match="partially_annotated: true"):
            depthfuse.label(root, out="out")

    @pytest.mark.parametrize(
        ("fields", "is_reported"),
        [
            ({"keypoints": [1, 2, 2]}, True),
            ({"attributes": {"color": "red"}}, True),
            ({"keypoints": [], "attributes": {"occluded": False, "rotation": 0.0, "model_labelled": "no"}}, False),
        ],
    )
    def test_fields_that_are_not_copied_are_reported(self, fields, is_reported, run_command):
        root = write_coco_source()
        edit_json(root / "annotations/train.json", lambda document: document["annotations"][0].update(fields))
        assert ("custom attributes in 1 image" in run_command("label", root).stderr) == is_reported

    def test_progress_counts_only_the_frames_that_need_the_segmenter(self, monkeypatch, run_command):
        monkeypatch.setattr("depthfuse.progress._LOG_INTERVAL_S", 0)
        assert "Segmenting boxes: 2 of 2" in run_command("label", write_partial_source(2, 2)).stderr

    @pytest.mark.parametrize(("task", "message"), [("depth", "is not a label"), ("segment", "requires `model`")])
    def test_task_that_adds_no_label_is_refused(self, task, message):
        with pytest.raises(depthfuse.DepthfuseError, match=message):
            depthfuse.label(write_coco_source(), task=task)

    def test_boxes_outside_the_images_are_refused_and_not_dropped(self):
        path = write_partial_source(5) / "annotations/instances_default.json"
        edit_json(path, lambda coco: [item.update(bbox=[500, 500, 20, 20]) for item in coco["annotations"]])
        with pytest.raises(depthfuse.DepthfuseError, match="Check the box format"):
            depthfuse.label("data", out="out")

    def test_misaligned_depth_is_refused(self, real_data):
        save_image(Path("data/images/a.png"), np.array(Image.open(real_data / "formats/tum/rgb.png"))[80:400, 107:533])
        save_image(Path("data/depth/a.png"), np.array(Image.open(real_data / "formats/tum/depth.png")))
        write_file("data/labels/a.txt", "0 0.5 0.5 0.2 0.2")
        with pytest.raises(depthfuse.DepthfuseError, match="not aligned"):
            depthfuse.label("data", depth_unit="1/5000m", out="out")

    def test_images_without_labels_require_a_model(self):
        with pytest.raises(depthfuse.DepthfuseError, match=r"has no labels to complete.*`model`"):
            depthfuse.label(write_images("data", "f{index}.png"), out="out")


class TestCvat:
    @pytest.fixture(autouse=True)
    def label_yolo_dataset(self, segmenter):
        root = write_images("data", "images/f{index}.png")
        write_annotations(root, "labels/f{index}.txt", build_yolo)
        write_file(root / "classes.txt", "red thing\nnear thing")
        depthfuse.label(root, out="out")

    def test_no_category_has_the_id_0_which_cvat_rejects(self):
        assert [item["id"] for item in read_json(UNSPLIT_FILE)["categories"]] == [1, 2]

    def test_export_with_crowd_masks_and_other_ids_gives_instances_of_the_original_classes(self):
        document = build_coco(range(5), geometry="counts")
        for item in document["annotations"]:
            item.update(iscrowd=1, attributes={"occluded": False})
        write_file(UNSPLIT_FILE, document)
        result = ValidatedDataset("out")
        assert result.validation.statistics.instance_mask_count == 10
        assert result.box_classes == [(0, "red thing"), (1, "near thing")]


class TestProposals:
    def test_directory_without_labels_gets_objects_and_semantic_masks(self, model_directory):
        root = write_images("data", "images/f{index}.png", "depth/f{index}.png")
        report = depthfuse.label(root, model=model_directory, depth_unit="mm", out="out")
        result = ValidatedDataset("out")
        assert report["added"]["semantic_masks"] == 5
        assert set(list_marks(UNSPLIT_FILE)) == {"object"}
        assert [name for _, name in result.mask_classes] == MASK_CLASSES
        assert (result.read_frame("f1").mask == generate_scene(1).mask).mean() > 0.8

    @pytest.mark.parametrize(
        ("labeled_count", "listed_count", "config", "expected_ids"),
        [
            (1, 1, "", [2, 3, 4, 5]),
            (1, 5, "partially_annotated: true", [2, 3, 4, 5]),
            (3, 4, "", [5]),
            (1, 4, "partially_annotated: false", [5]),
            (4, 5, "partially_annotated: true", [5]),
        ],
    )
    def test_only_unlabeled_frames_get_proposals(
        self, model_directory, labeled_count, listed_count, config, expected_ids
    ):
        depthfuse.label(write_partial_source(labeled_count, listed_count, config), model=model_directory, out="out")
        images = read_json(UNSPLIT_FILE)["images"]
        assert [image["id"] for image in images if image.get("model_labelled")] == expected_ids

    def test_images_that_no_split_lists_become_training_frames(self, model_directory):
        root = write_partial_source(1, 1)
        (root / "annotations/instances_default.json").rename(root / "annotations/val.json")
        depthfuse.label(root, model=model_directory, out="out")
        assert [sample.split for sample in ValidatedDataset("out").dataset.samples] == ["train"] * 4 + ["val"]

    def test_classes_are_matched_by_name_and_others_are_not_proposed(self, model_directory):
        root = write_partial_source(1, 1)
        document = build_coco([0])
        document["annotations"] = [document["annotations"][1] | {"category_id": 40}]
        write_file(
            root / "annotations/instances_default.json", document | {"categories": [{"id": 40, "name": "Near_Thing"}]}
        )
        report = depthfuse.label(root, model=model_directory, conf=0.2, out="out")
        assert report["added"]["objects"] > 0
        assert ValidatedDataset("out").box_classes == [(40, "Near_Thing")]

    def test_model_without_a_class_of_the_dataset_is_refused(self, model_directory):
        path = write_partial_source(1, 1) / "annotations/instances_default.json"
        path.write_text(path.read_text().replace(" thing", " cup"))
        with pytest.raises(depthfuse.DepthfuseError, match="none of the dataset's classes"):
            depthfuse.label("data", model=model_directory, out="out")

    def test_frames_in_which_the_model_finds_nothing_remain_marked_background(self, model_directory):
        depthfuse.label(write_partial_source(1, 1), model=model_directory, conf=1, out="out")
        counts = depthfuse.check("out")["model_labelled"].values()
        assert sum(split_counts["frames"] for split_counts in counts) == 5

    def test_black_image_without_depth_remains_unlabeled(self, model_directory):
        save_image(Path("data/black.png"), np.zeros_like(generate_scene(0).rgb))
        save_image(Path("data/lit.png"), generate_scene(0).rgb)
        report = depthfuse.label("data", model=model_directory, out="out")
        assert report["unlabeled_frames"] == 1

    def test_frames_in_which_the_model_finds_nothing_are_reported(self, model_directory, run_command):
        result = run_command("label", write_partial_source(1, 1), "--model", model_directory, "--conf", "1")
        assert "`train` learns as background: 4." in result.stdout

    def test_human_semantic_masks_are_kept_beside_marked_ones(self, model_directory):
        root = write_dataset(Path("data"), parts=("depth", "masks"))
        (root / "masks/train/1.png").unlink()
        depthfuse.label(root, model=model_directory, out="out")
        depthfuse.label("out", out="again")
        assert depthfuse.check("again")["model_labelled"]["train"]["semantic_masks"] == 1
        np.testing.assert_array_equal(ValidatedDataset("again").read_frames()[2].mask, generate_scene(2).mask)


class TestProvenance:
    @pytest.fixture(autouse=True)
    def write_marked_dataset(self):
        root = write_dataset(Path("data"))

        def mark_objects(document):
            document["annotations"][0]["attributes"] = {"model_labelled": "object"}
            outline = encode_rle(generate_scene(1001).mask == 1)
            document["annotations"][2].update(attributes={"model_labelled": "mask"}, segmentation=outline)

        edit_json(root / "annotations/val.json", mark_objects)

    def test_eval_counts_the_marks_of_the_scored_annotations(self, model_directory):
        scores = depthfuse.evaluate(model_directory, "data", task="detect,instance")
        assert scores["model_labelled"] == {"frames": 2, "objects": 1, "instance_masks": 1, "semantic_masks": 0}

    def test_eval_reports_that_it_skips_empty_frames(self, model_directory, run_command):
        write_file("data/dataset.yaml", "partially_annotated: true\ndepth_unit: mm")
        edit_json(Path("data/annotations/val.json"), lambda coco: coco.update(annotations=coco["annotations"][2:]))
        assert "false positives" in run_command("eval", model_directory, "data", "--task", "detect").stderr

    def test_eval_ignores_marked_objects_when_it_scores_human_masks(self, model_directory):
        assert depthfuse.evaluate(model_directory, "data", task="segment")["model_labelled"]["frames"] == 0

    def test_eval_warns_in_the_text_and_on_the_page(self, model_directory, run_command):
        result = run_command("eval", model_directory, "data", "--out", "scores")
        assert "model-labelled" in result.stdout
        assert "agreement with a model" in Path("scores/report.html").read_text(encoding="utf-8")

    def test_train_counts_the_marks_of_its_validation_frames(self, tiny_settings, pytorch_backend):
        report = depthfuse.train("data", task="detect", settings=tiny_settings | {"steps": 1}, device="cpu")
        assert report["scores"]["model_labelled"]["objects"] == 1

    def test_check_reports_the_counts(self):
        assert "Model-labelled in val: 1 object, in 1 frame." in depthfuse.check("data")["summary"]


class TestResume:
    @pytest.fixture(autouse=True)
    def interrupt_run(self, segmenter):
        segmenter.failing_name = "f2.png"
        with pytest.raises(KeyboardInterrupt):
            depthfuse.label(write_coco_source(), max_depth=9, out="runs/label")
        segmenter.failing_name = None

    def test_finished_frames_are_not_labeled_again(self, segmenter):
        depthfuse.label("data", resume=True)
        assert segmenter.frame_names == [f"f{index}.png" for index in range(5)]

    def test_result_equals_that_of_an_uninterrupted_run(self):
        depthfuse.label("data", resume=True, out="runs/label")
        depthfuse.label("data", max_depth=9, out="other/label")
        assert read_tree("runs/label") == read_tree("other/label")

    def test_train_names_the_command_that_resumes_the_run(self):
        with pytest.raises(depthfuse.DepthfuseError, match="was started by `depthfuse label`"):
            depthfuse.train("data", resume=True, out="runs/label")

    def test_unfinished_output_is_no_dataset(self):
        assert "has not finished" in ValidatedDataset("runs/label").errors

    @pytest.mark.parametrize(
        ("options", "message"), [({}, "holds an unfinished run"), ({"resume": True, "max_depth": 8}, "max_depth")]
    )
    def test_other_options_are_refused(self, options, message):
        with pytest.raises(depthfuse.DepthfuseError, match=message):
            depthfuse.label("data", out="runs/label", **options)

    def test_changed_annotations_are_refused(self):
        edit_json(Path("data/annotations/train.json"), lambda document: document["annotations"].pop())
        with pytest.raises(depthfuse.DepthfuseError, match="has changed"):
            depthfuse.label("data", resume=True)

    def test_finished_run_returns_its_report(self):
        expected = depthfuse.label("data", resume=True)
        assert depthfuse.label("data", max_depth=9, resume=True, out="runs/label") == expected
