"""Evaluating a model on a dataset whose annotations have another format than its training data."""

from pathlib import Path

import numpy as np
import pytest
from dataset_writers import (
    BOX_CLASS_NAMES,
    FRAMES,
    SPLIT_INDICES,
    build_coco,
    build_labelme,
    build_yolo,
    write_annotations,
    write_file,
    write_images,
)
from scenes import generate_scene, save_image

import depthfuse
from depthfuse.config.model_store import SavedModel, find_model
from depthfuse.inference.inference_result import InferenceResult
from depthfuse.inference.predictor import Model
from depthfuse.structures import Category

IMAGE_PATTERN = "images/{split}/f{index}.png"
YOLO_PATTERN = "labels/{split}/f{index}.txt"


class OracleModel(Model):
    """Predicts the given `class_indices` for the wall, the red thing and the near thing of a synthetic scene."""

    def __init__(self, names_by_id, class_indices, void=255):
        config = find_model("indoor").config
        mask_classes = tuple(Category(class_id, name) for class_id, name in names_by_id.items())
        architecture = config.architecture.model_copy(update={"mask_classes": mask_classes})
        self.saved = SavedModel(Path(), config).update_config(architecture=architecture, tasks=("segment",), void=void)
        self.config = self.saved.config
        self.mask_classes = list(names_by_id.values())
        self.precision = "fp32"
        self._estimator = None
        self._class_indices = np.array(class_indices)

    __repr__ = object.__repr__

    def validate_options(self, _):
        pass

    def create_unit_validator(self, *_):
        return None

    def run_inference(self, frame, *_, **__):
        seed = int(Path(frame.name).stem.removeprefix("f"))
        return InferenceResult({"segment": self._class_indices[generate_scene(seed).mask]})


@pytest.fixture
def root():
    return write_images("data", IMAGE_PATTERN)


def write_masks(root, class_values):
    """Write mask files in which the wall, the red thing and the near thing have `class_values`."""
    for split, index in FRAMES:
        save_image(root / f"masks/{split}/f{index}.png", np.array(class_values, np.uint8)[generate_scene(index).mask])
    return root


def annotate_dataset(root, annotation_format):
    if annotation_format == "coco":
        for split, indices in SPLIT_INDICES.items():
            write_file(root / f"annotations/{split}.json", build_coco(indices, geometry="polygon"))
    elif annotation_format == "labelme":
        write_annotations(root, "images/{split}/f{index}.json", build_labelme)
    elif annotation_format == "yolo":
        write_annotations(root, YOLO_PATTERN, lambda index: build_yolo(index, use_polygons=True))
        write_file(root / "data.yaml", f"names: {BOX_CLASS_NAMES}")
    else:
        write_masks(root, (0, 1, 2))
        write_file(root / "classes.txt", "\n".join(["_background_", *BOX_CLASS_NAMES]))
    return root


@pytest.mark.parametrize("annotation_format", ["coco", "labelme", "yolo", "masks"])
@pytest.mark.parametrize(
    ("names_by_id", "class_indices"),
    [
        ({0: "background", 3: "red thing", 90: "near thing"}, (0, 1, 2)),
        ({2: "background", 0: "near thing", 1: "red thing"}, (0, 2, 1)),
        ({0: "cup", 1: "near thing", 2: "red thing", 3: "Background"}, (3, 2, 1)),
    ],
)
def test_a_perfect_model_scores_one_with_any_class_ids(root, annotation_format, names_by_id, class_indices):
    scores = depthfuse.evaluate(OracleModel(names_by_id, class_indices), annotate_dataset(root, annotation_format))
    assert scores["miou"] == 1
    assert scores["pixel_accuracy"] == 1


def test_pixels_on_a_background_that_the_model_lacks_are_false(root):
    model = OracleModel({0: "red thing", 1: "near thing"}, (0, 0, 1))
    scores = depthfuse.evaluate(model, annotate_dataset(root, "coco"))
    wall_count, red_count, _ = sum(np.bincount(generate_scene(index).mask.ravel()) for index in SPLIT_INDICES["val"])
    assert scores["miou"] == pytest.approx((red_count / (red_count + wall_count) + 1) / 2)


@pytest.mark.parametrize(("names_by_id", "void"), [({0: "0", 255: "255"}, None), ({0: "background", 1: "crack"}, 255)])
def test_white_is_the_foreground_for_a_binary_model(root, names_by_id, void):
    write_masks(root, (0, 255, 255))
    assert depthfuse.evaluate(OracleModel(names_by_id, (0, 1, 1), void), root)["miou"] == 1
    assert depthfuse.evaluate(OracleModel(names_by_id, (0, 0, 0), void), root)["miou"] < 0.5


@pytest.mark.parametrize(
    ("class_values", "message"), [((0, 255, 255), "void to this model"), ((255, 255, 255), "no pixel")]
)
def test_masks_whose_objects_would_all_be_void_are_refused(root, class_values, message):
    with pytest.raises(depthfuse.DepthfuseError, match=message):
        depthfuse.evaluate(OracleModel({0: "a", 1: "b", 2: "c"}, (0, 0, 0)), write_masks(root, class_values))


@pytest.mark.parametrize("foreground_id", [1, 255])
def test_an_unnamed_foreground_matches_yolos_class_zero(root, foreground_id):
    write_annotations(root, YOLO_PATTERN, lambda index: build_yolo(index, use_polygons=True).splitlines()[0])
    write_file(root / "data.yaml", "names: [crack]")
    model = OracleModel({0: "0", foreground_id: str(foreground_id)}, (0, 1, 0), void=None)
    assert depthfuse.evaluate(model, root)["miou"] == 1


def test_zero_based_polygon_ids_do_not_match_unnamed_masks(root):
    model = OracleModel({2: "background", 0: "red thing", 1: "near thing"}, (0, 1, 2))
    with pytest.raises(depthfuse.DepthfuseError, match="no class names"):
        depthfuse.evaluate(model, write_masks(root, (0, 1, 2)))


def test_unnamed_model_classes_do_not_match_zero_based_polygons(root):
    model = OracleModel({0: "0", 1: "1", 2: "2"}, (0, 1, 2))
    with pytest.raises(depthfuse.DepthfuseError, match="have no names"):
        depthfuse.evaluate(model, annotate_dataset(root, "yolo"))


@pytest.fixture
def unlabeled_root(root):
    write_file(root / "classes.txt", "unlabeled\na\nb")
    return write_masks(root, (0, 1, 2))


def test_a_void_named_class_is_not_scored(unlabeled_root):
    assert depthfuse.evaluate(OracleModel({1: "a", 2: "b"}, (0, 0, 1)), unlabeled_root)["miou"] == 1


def test_a_void_named_class_is_scored_for_a_model_that_has_it(unlabeled_root):
    scores = depthfuse.evaluate(OracleModel({0: "unlabeled", 1: "a", 2: "b"}, (0, 1, 2)), unlabeled_root)
    assert scores["mask_classes"]["unlabeled"]["iou"] == 1


def test_one_class_that_the_model_lacks_is_named(unlabeled_root):
    with pytest.raises(depthfuse.DepthfuseError, match=r"has 1 class that the model lacks \(b\)"):
        depthfuse.evaluate(OracleModel({1: "a", 2: "c"}, (0, 0, 1)), unlabeled_root)


def test_the_report_states_the_miou_with_absent_classes(unlabeled_root):
    write_masks(unlabeled_root, (1, 1, 1))
    depthfuse.evaluate(OracleModel({1: "a", 2: "b"}, (0, 0, 1)), unlabeled_root, out="out")
    masks = np.array([generate_scene(index).mask for index in SPLIT_INDICES["val"]])
    assert f"With an IoU of 0 for them, it is {np.mean(masks != 2) / 2:.3f}" in Path("out/report.html").read_text()


class TestMerge:
    """The dataset merges the near thing into the red thing."""

    @pytest.fixture
    def data(self, root):
        write_file(root / "dataset.yaml", "merge: {red thing: [near thing]}")
        return annotate_dataset(root, "coco")

    def test_model_of_the_merged_class_is_scored(self, data):
        model = OracleModel({0: "background", 3: "red thing"}, (0, 1, 1))
        assert depthfuse.evaluate(model, data)["miou"] == 1

    def test_model_that_separates_the_classes_is_an_error(self, data):
        model = OracleModel({0: "background", 3: "red thing", 90: "near thing"}, (0, 1, 2))
        with pytest.raises(depthfuse.DepthfuseError, match="'near thing', which `merge`"):
            depthfuse.evaluate(model, data)
