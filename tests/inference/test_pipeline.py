"""The options of `predict_files`, and the files that it writes for images."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scenes import edit_json, generate_scene, load_image, save_image

import depthfuse
from depthfuse import Camera, DepthfuseError

CAMERA = Camera(fx=100, fy=100, cx=55.5, cy=41.5, width=112, height=84)
# To a robot frame with x forward, y left and z up, in which the camera is at (0.2, 0, 0.5).
CAMERA_TO_ROBOT = [[0, 0, 1, 0.2], [-1, 0, 0, 0], [0, -1, 0, 0.5], [0, 0, 0, 1]]
SCENE = generate_scene(1005)
PARTIAL_DEPTH_MM = np.where(np.arange(112) > 3, SCENE.depth_mm, 0)  # its first 4 columns are invalid
IS_VALID = PARTIAL_DEPTH_MM > 0


@pytest.fixture
def image_path():
    return save_image(Path("image.png"), SCENE.rgb)


@pytest.fixture
def depth_path():
    return save_image(Path("depth.png"), SCENE.depth_mm)


def test_unselected_classes_are_unlabeled_in_the_mask_file(trained_model_directory, image_path, depth_path):
    depthfuse.predict_files(image_path, depth_path, model=trained_model_directory, classes=["red thing"])
    assert np.unique(load_image("runs/predict/image_mask.png")).tolist() == [1, 255]


@pytest.fixture(scope="module")
def point_cloud_report(trained_model_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("point_cloud")
    return depthfuse.predict_files(
        save_image(directory / "image.png", SCENE.rgb),
        save_image(directory / "depth.png", PARTIAL_DEPTH_MM),
        model=trained_model_directory,
        save="ply",
        camera=CAMERA,
        to_robot=CAMERA_TO_ROBOT,
        out=directory / "results",
    )


@pytest.fixture(scope="module")
def point_cloud(point_cloud_report):
    return trimesh.load(Path(point_cloud_report["out"], "image.ply"))


def get_vertex_property(point_cloud, name):
    return point_cloud.metadata["_ply_raw"]["vertex"]["data"][name]


def test_point_cloud_has_each_valid_pixel_in_the_robot_frame(point_cloud):
    rows, columns = np.nonzero(IS_VALID)
    z = PARTIAL_DEPTH_MM[IS_VALID] / 1000
    expected = np.column_stack([z + 0.2, (55.5 - columns) * z / 100, (41.5 - rows) * z / 100 + 0.5])
    np.testing.assert_allclose(point_cloud.vertices, expected, atol=1e-5)


def test_point_cloud_has_the_colors_of_the_image(point_cloud):
    np.testing.assert_array_equal(point_cloud.colors[:, :3], SCENE.rgb[IS_VALID])


def test_point_cloud_has_the_labels_of_the_mask(point_cloud, model):
    expected_mask = model.predict(SCENE.rgb, PARTIAL_DEPTH_MM).mask
    np.testing.assert_array_equal(get_vertex_property(point_cloud, "label"), expected_mask[IS_VALID])


def test_points_of_an_object_are_centered_on_its_position(point_cloud, point_cloud_report):
    points = point_cloud.vertices[get_vertex_property(point_cloud, "object") == 0]
    expected = point_cloud_report["results"][0]["objects"][0]["robot_position_m"]
    assert (points.min(axis=0) + points.max(axis=0)) / 2 == pytest.approx(expected, abs=0.03)


def test_estimated_depth_is_marked_in_every_output(trained_model_directory, image_path):
    depthfuse.predict_files(image_path, model=trained_model_directory, camera=CAMERA, save="ply,csv,coco,jsonl")
    for name in ("image.json", "objects.csv", "coco_results.json", "frames.jsonl", "image.ply"):
        assert b"estimated" in Path("runs/predict", name).read_bytes()[:2000], name
    with Image.open("runs/predict/image_depth.png") as depth_image:
        assert depth_image.text == {"Description": "estimated depth"}


@pytest.fixture
def special_names_result(trained_model_directory, image_path, depth_path, pytorch_backend):
    """Return the result of a run whose image and classes have names with formulas and PLY keywords."""

    def rename_classes(config):
        for key in ("box_classes", "mask_classes"):
            config["architecture"][key][-2]["name"] = "=1+1"
            config["architecture"][key][-1]["name"] = "é;@SUM(A1)\nend_header\n"

    model_directory = shutil.copytree(trained_model_directory, Path("copy"))
    edit_json(model_directory / "config.json", rename_classes)
    image_path = image_path.rename("-2+3.png")
    report = depthfuse.predict_files(image_path, depth_path, model=model_directory, camera=CAMERA, save="csv,ply")
    return report["results"][0]


def read_csv_rows():
    with Path("runs/predict/objects.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.usefixtures("special_names_result")
def test_formulas_are_escaped_in_csv_text():
    rows = read_csv_rows()
    assert {row["image"] for row in rows} == {"'-2+3.png"}
    assert {row["label"] for row in rows} == {"'=1+1", "é;'@SUM(A1)\nend_header\n"}


def test_csv_numbers_are_not_escaped(special_names_result):
    expected = [detection["position_m"][0] for detection in special_names_result["objects"]]
    assert [float(row["x_m"]) for row in read_csv_rows()] == expected


@pytest.mark.usefixtures("special_names_result")
def test_class_names_cannot_end_the_ply_header():
    assert len(trimesh.load("runs/predict/-2+3.ply").vertices) == 84 * 112


def test_coco_results_have_the_ap_of_evaluate_in_pycocotools(trained_model_directory, scene_dataset):
    def prepare_annotations(coco):
        """Change the image ids, and add the fields that pycocotools requires."""
        for image in coco["images"]:
            image["id"] = 100 - image["id"]
        for annotation_id, annotation in enumerate(coco["annotations"], 1):
            annotation.update(id=annotation_id, image_id=100 - annotation["image_id"], iscrowd=0, area=1000)
        coco["info"] = {}

    annotations_path = shutil.copy(scene_dataset / "annotations/val.json", Path("val.json"))
    edit_json(annotations_path, prepare_annotations)
    depthfuse.predict_files(
        scene_dataset / "images/val",
        scene_dataset / "depth/val",
        model=trained_model_directory,
        conf=0,
        only=[],
        annotations=annotations_path,
    )
    ground_truth = COCO(annotations_path)
    evaluation = COCOeval(ground_truth, ground_truth.loadRes("runs/predict/coco_results.json"), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    expected_ap = depthfuse.evaluate(trained_model_directory, scene_dataset)["ap"]
    assert evaluation.stats[0] == pytest.approx(expected_ap, abs=1e-3)


def test_coco_segmentation_has_the_pixels_of_the_object(trained_model_directory, model, scene_dataset):
    depthfuse.predict_files(
        scene_dataset / "images/val", scene_dataset / "depth/val", model=trained_model_directory, only="coco"
    )
    results = COCO("runs/predict/coco_images.json").loadRes("runs/predict/coco_results.json")
    expected = model.predict(scene_dataset / "images/val/0.png", scene_dataset / "depth/val/0.png")
    object_mask = results.annToMask(results.imgToAnns["0.png"][0])
    np.testing.assert_array_equal(object_mask, expected.pixels(expected.objects[0]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"save": "ply"}, "requires `camera`"),
        ({"save": "pdf"}, "Choose from: overlay"),
        ({"to_robot": CAMERA_TO_ROBOT}, "require `camera`"),
        ({"classes": "zebra"}, "no class 'zebra'"),
        ({"conf": "high"}, 'or "auto"'),
        ({"model": "indoor", "conf": "auto"}, 'conf="auto" is unavailable'),
        ({"frames": 0}, "above 0"),
    ],
)
def test_invalid_option_fails_before_any_output(trained_model_directory, image_path, depth_path, options, message):
    with pytest.raises(DepthfuseError, match=message):
        depthfuse.predict_files(image_path, depth_path, **{"model": trained_model_directory, **options})
    assert not Path("runs").exists()


@pytest.mark.parametrize(("source", "depth"), [("rgb", None), ("rgb", "depth"), ("rgb/0.png", "depth/0.png")])
def test_depth_is_read_in_the_unit_of_its_dataset(trained_model_directory, source, depth):
    save_image(Path("rgb/0.png"), SCENE.rgb)
    save_image(Path("depth/0.png"), np.full_like(SCENE.depth_mm, 2500))
    Path("dataset.yaml").write_text("depth_unit: 0.8mm")
    depthfuse.predict_files(source, depth, model=trained_model_directory, only="depth")
    assert np.unique(load_image("runs/predict/0_depth.png")).tolist() == [2000]


@pytest.mark.parametrize(("depth", "expected"), [(None, True), ("depth", False)])
def test_only_an_error_about_discovered_depth_suggests_the_estimate(trained_model_directory, depth, expected):
    save_image(Path("rgb/0.png"), SCENE.rgb)
    save_image(Path("depth/0.png"), (SCENE.depth_mm // 40).astype(np.uint8))
    (error,) = depthfuse.predict_files("rgb", depth, model=trained_model_directory)["errors"]
    assert "8 bits" in error["error"]
    assert ("To ignore this depth" in error["error"]) == expected
