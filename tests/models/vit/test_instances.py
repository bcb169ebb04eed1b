"""The task instance from training to export, on overlapping discs of one color, which only depth separates."""

import json
import os
import shutil
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from export_example import create_intrinsics, read_documented_example, run_documented_example
from pycocotools.mask import encode, toBbox
from scenes import edit_json, save_image

import depthfuse
from depthfuse.models.vit.instance_head import InstanceHead
from depthfuse.models.vit.losses import assign_targets
from depthfuse.nn.network import InstanceOutputs

HEIGHT = 84
WIDTH = 112


def generate_discs(seed):
    """Return the image, the depth in mm, and the visible masks of a far disc and of a near one that overlaps it."""
    rng = np.random.default_rng(seed)
    rows, columns = np.mgrid[:HEIGHT, :WIDTH]
    center = rng.uniform((35, 45), (49, 67))
    angle = rng.uniform(0, 2 * np.pi)
    offset = 13 * np.array([np.sin(angle), np.cos(angle)])
    far, near = (np.hypot(rows - y, columns - x) < rng.uniform(16, 20) for y, x in (center - offset, center + offset))
    rgb = rng.integers(100, 140, (HEIGHT, WIDTH, 3), dtype=np.uint8)
    rgb[far | near] = (220, 30, 30)
    return rgb, np.select([near, far], [1000, 1500], 3000).astype(np.uint16), [far & ~near, near]


def write_disc_dataset(root):
    for split, seeds in (("train", range(24)), ("val", range(100, 106))):
        coco = {"images": [], "annotations": [], "categories": [{"id": 5, "name": "disc"}]}
        for seed in seeds:
            rgb, depth_mm, masks = generate_discs(seed)
            save_image(root / f"images/{split}/{seed}.png", rgb)
            save_image(root / f"depth/{split}/{seed}.png", depth_mm)
            coco["images"].append({"id": seed, "file_name": f"{seed}.png", "width": WIDTH, "height": HEIGHT})
            for mask in masks:
                rle = {"size": [HEIGHT, WIDTH], "counts": encode(np.asfortranarray(mask))["counts"].decode()}
                coco["annotations"].append({"image_id": seed, "category_id": 5, "segmentation": rle})
        (root / "annotations").mkdir(exist_ok=True)
        (root / f"annotations/{split}.json").write_text(json.dumps(coco))
    (root / "dataset.yaml").write_text("depth_unit: mm\n")
    return root


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_disc_dataset(tmp_path_factory.mktemp("discs"))


@pytest.fixture(scope="module")
def report(dataset, tiny_settings, tmp_path_factory):
    settings = tiny_settings | {"steps": 150, "min_pasted_views": 0, "paste_probability": 0.3, "no_depth_share": 0}
    return depthfuse.train(dataset, settings=settings, device="cpu", out=tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def instance_model(report):
    return depthfuse.load(report["model"], precision="fp32")


@pytest.fixture(scope="module")
def export_path(report, tmp_path_factory):
    return depthfuse.export(report["model"], openvino=True, out=tmp_path_factory.mktemp("export"))["file"]


@pytest.fixture(scope="module")
def static_path(report, tmp_path_factory):
    options = {"static": True, "image_size": (WIDTH, HEIGHT), "out": tmp_path_factory.mktemp("export")}
    return depthfuse.export(report["model"], **options)["file"]


def test_outlines_select_the_task(report):
    assert "instance" in report["tasks"]


def test_validation_scores_the_masks(report):
    assert report["scores"]["mask_ap50"] > 0.9


@pytest.mark.parametrize("seed", [200, 201, 202])
def test_predict_separates_overlapping_instances(instance_model, seed):
    rgb, depth_mm, expected_masks = generate_discs(seed)
    prediction = instance_model.predict(rgb, depth_mm, depth_unit="mm")
    objects = sorted(prediction.objects, key=lambda item: -item.distance_m)
    assert [item.distance_m for item in objects] == [1.5, 1.0]
    for item, expected in zip(objects, expected_masks, strict=True):
        pixels = prediction.pixels(item)
        assert (pixels & expected).sum() / (pixels | expected).sum() > 0.75


def test_image_without_objects_has_none(instance_model):
    rgb = np.full((HEIGHT, WIDTH, 3), 120, np.uint8)
    assert instance_model.predict(rgb, np.full((HEIGHT, WIDTH), 3.0), depth_unit="m").objects == []


def test_exported_instance_map_indexes_the_exported_objects(instance_model, export_path):
    rgb, depth_mm, _ = generate_discs(200)
    inputs = {"colour": rgb, "depth_m": depth_mm.astype(np.float32) / 1000}
    (instance_map,) = onnxruntime.InferenceSession(export_path).run(["instances"], inputs)
    prediction = instance_model.predict(rgb, depth_mm, depth_unit="mm")
    assert np.mean((instance_map == 1) != prediction.pixels(prediction.objects[1])) < 0.005


@pytest.mark.parametrize("fixture_name", ["export_path", "static_path"])
def test_exported_positions_equal_those_of_predict(instance_model, fixture_name, request):
    rgb, depth_mm, _ = generate_discs(200)
    shutil.copy(request.getfixturevalue(fixture_name), "model.onnx")
    camera = depthfuse.Camera(**create_intrinsics(WIDTH, HEIGHT), width=WIDTH, height=HEIGHT)
    objects = instance_model.predict(rgb, depth_mm, depth_unit="mm", camera=camera).objects
    outputs = run_documented_example(rgb, depth_mm)["outputs"]
    positions_m = outputs["position_m"][outputs["scores"] >= 0.5]
    np.testing.assert_allclose(positions_m, [item.position_m for item in objects], atol=1e-4)


@pytest.mark.parametrize("fixture_name", ["export_path", "static_path"])
def test_exported_file_reports_no_object_in_an_empty_scene(fixture_name, request):
    shutil.copy(request.getfixturevalue(fixture_name), "model.onnx")
    rgb = np.full((HEIGHT, WIDTH, 3), 120, np.uint8)
    outputs = run_documented_example(rgb, np.full((HEIGHT, WIDTH), 3000))["outputs"]
    assert not outputs["scores"].any()
    assert np.isnan(outputs["distance_m"]).all()
    assert (outputs["instances"] == -1).all()


def test_static_file_has_a_constant_shape_for_every_tensor(static_path):
    onnx_model = onnx.load(static_path)
    onnx_model.graph.ClearField("value_info")
    graph = onnx.shape_inference.infer_shapes(onnx_model, strict_mode=True).graph
    types = {entry.name: entry.type.tensor_type for entry in (*graph.value_info, *graph.output)}
    constant_names = {
        name
        for name, tensor_type in types.items()
        if tensor_type.HasField("shape") and all(axis.HasField("dim_value") for axis in tensor_type.shape.dim)
    }
    assert {name for node in graph.node for name in node.output} - constant_names == set()


@pytest.mark.skipif("DEPTHFUSE_TEST_PYTHON" not in os.environ, reason="DEPTHFUSE_TEST_PYTHON names no interpreter")
def test_documented_example_runs_with_only_onnx_runtime_and_numpy(export_path):
    rgb, depth_mm, _ = generate_discs(200)
    shutil.copy(export_path, "model.onnx")
    np.savez("frame.npz", rgb=rgb, depth_mm=depth_mm, **create_intrinsics(WIDTH, HEIGHT))
    statements = [
        "import numpy; globals().update(numpy.load('frame.npz'))",
        read_documented_example(),
        "numpy.save('distances.npy', outputs['distance_m'])",
    ]
    subprocess.run([os.environ["DEPTHFUSE_TEST_PYTHON"], "-I", "-c", "\n".join(statements)], check=True)
    assert sorted(np.load("distances.npy")) == [1.0, 1.5]


def test_complete_list_adds_boxes_without_instance_masks(instance_model, export_path):
    rgb, depth_mm, _ = generate_discs(200)
    for model in (instance_model, depthfuse.load(export_path)):
        objects = model.predict(rgb, depth_mm, depth_unit="mm", conf=0).objects
        assert [item.distance_m for item in objects[:2] if item.has_instance_mask] in ([1.0, 1.5], [1.5, 1.0])
        assert {item.has_instance_mask for item in objects if item.score < 0.1} == {False}


def test_label_writes_boxes_that_bound_the_proposed_masks(report, tmp_path):
    rgb, depth_mm, _ = generate_discs(200)
    save_image(tmp_path / "data/images/0.png", rgb)
    save_image(tmp_path / "data/depth/0.png", depth_mm)
    depthfuse.label("data", model=report["model"], segmenter="none", task="instance", depth_unit="mm", out="out")
    (path,) = tmp_path.glob("out/annotations/*.json")
    first, second = json.loads(path.read_text())["annotations"]
    assert [first["bbox"], second["bbox"]] == toBbox([first["segmentation"], second["segmentation"]]).tolist()


def test_export_refuses_a_higher_nms_threshold(export_path):
    with pytest.raises(depthfuse.DepthfuseError, match="fixed in an exported file"):
        depthfuse.load(export_path).predict(generate_discs(200)[0], nms_iou=0.95)


@pytest.mark.usefixtures("pytorch_backend")
def test_live_training_without_depth_has_the_head(dataset, tiny_settings):
    settings = tiny_settings | {"steps": 3, "mode": "live"}
    report = depthfuse.train(dataset, task="instance", depth_source="none", settings=settings, device="cpu")
    assert report["tasks"] == ["detect", "instance"]
    assert report["scores"]["mask_ap"] is not None


@pytest.mark.usefixtures("pytorch_backend")
def test_class_without_outlines_is_detected_without_an_instance_mask(tmp_path, tiny_settings, report):
    def add_box_only_class(coco):
        coco["categories"].append({"id": 6, "name": "corner"})
        coco["annotations"] += [
            {"image_id": image["id"], "category_id": 6, "bbox": [0, 0, 24, 24]} for image in coco["images"]
        ]

    data = write_disc_dataset(tmp_path / "data")
    for split in ("train", "val"):
        edit_json(data / f"annotations/{split}.json", add_box_only_class)
    settings = tiny_settings | {"steps": 40, "views": 1, "paste_probability": 0}
    model = depthfuse.load(depthfuse.train(data, settings=settings, init=report["model"], device="cpu")["model"])
    rgb, depth_mm, _ = generate_discs(200)
    objects = model.predict(rgb, depth_mm, depth_unit="mm", conf=0.2).objects
    assert {(item.label, item.has_instance_mask) for item in objects} == {("disc", True), ("corner", False)}


def test_recipe_without_an_instance_head_refuses_the_task(dataset):
    with pytest.raises(depthfuse.DepthfuseError, match="has no instance head"):
        depthfuse.train(dataset, recipe="schneider-ssd", task="instance")


def test_untrained_head_separates_two_depths_inside_one_box():
    descriptors = torch.zeros(1, 13, 4, 4)
    descriptors[0, 2:4] = 1  # every pixel predicts the whole image as its box
    descriptors[0, 4, :, 2:] = 1  # the log depth of the right half
    outputs = InstanceOutputs(torch.ones(1, 4, 4), descriptors[0])
    head = InstanceHead(8, 0, 8, 0)
    logits = head.compute_mask_logits(outputs, torch.tensor([[0.0, 0, 1, 1]] * 2), torch.tensor([0, 1]))
    assert (logits[:, 0] > 0).tolist() == [[True, True, False, False], [False, False, True, True]]


def test_object_with_a_mask_is_matched_only_to_cells_inside_it():
    centers = torch.tensor([[0.25, 0.5], [0.75, 0.5]])
    boxes = torch.tensor([[0.0, 0, 1, 1, 0, 0]])
    predicted_boxes = boxes[None, :, :4].expand(1, 2, 4)
    assignment = assign_targets(centers, predicted_boxes, torch.full((1, 2, 1), 0.5), [boxes], torch.tensor([[-1, 0]]))
    assert assignment.target_scores.flatten().tolist() == pytest.approx([0, 1])
