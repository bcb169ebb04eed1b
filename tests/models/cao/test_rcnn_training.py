"""Training R-CNN, on precomputed proposals and on those of selective search."""

import json
import shutil

import numpy as np
import pytest
from scenes import edit_json, generate_scene, write_dataset

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.config.model_store import find_model
from depthfuse.models.cao import selective_search
from depthfuse.models.cao.rcnn import network
from depthfuse.models.cao.recipe import RcnnRecipe


def get_ap50(report, class_name):
    return report["scores"]["box_classes"][class_name]["ap50"]


@pytest.fixture(scope="module")
def proposal_directory(tmp_path_factory, scene_dataset):
    """Return a directory with proposals for each frame of `scene_dataset`: 20 random boxes, and its objects."""
    directory = tmp_path_factory.mktemp("proposals")
    rng = np.random.default_rng(0)
    for split in ("train", "val"):
        (directory / split).mkdir()
        coco = json.loads((scene_dataset / f"annotations/{split}.json").read_text())
        for image in coco["images"]:
            objects_xywh = [box["bbox"] for box in coco["annotations"] if box["image_id"] == image["id"]]
            boxes_xywh = np.vstack([rng.integers((0, 0, 10, 10), (70, 50, 40, 34), (20, 4)), objects_xywh])
            boxes_xyxy = np.hstack([boxes_xywh[:, :2], boxes_xywh[:, :2] + boxes_xywh[:, 2:]])
            np.savetxt(directory / split / f"{image['id']}.txt", boxes_xyxy)
    return directory


@pytest.fixture(scope="module")
def rgbd_report(train, scene_dataset, proposal_directory):
    return train(scene_dataset, "rcnn", 30, proposals=proposal_directory)


@pytest.fixture(scope="module")
def rgbd_model(rgbd_report):
    return depthfuse.load(rgbd_report["model"])


def test_rcnn_detects_an_object_that_only_depth_shows(rgbd_report):
    assert get_ap50(rgbd_report, "near thing") > 0.8


def test_rgb_only_rcnn_misses_an_object_that_only_depth_shows(train, scene_dataset, proposal_directory):
    report = train(scene_dataset, "rcnn", depth_source="none", proposals=proposal_directory)
    assert get_ap50(report, "near thing") < 0.5


def test_proposals_that_include_all_objects_have_full_recall(rgbd_report):
    assert rgbd_report["training"]["proposal_recall"] == 1


def test_only_the_depth_stream_is_fine_tuned(rgbd_report, tiny_timm_backbone, read_state, find_changed_keys):
    # A saved model stores matrices in float16.
    pretrained_state = {
        key: value.half() if value.ndim > 1 else value for key, value in read_state(tiny_timm_backbone).items()
    }
    assert find_changed_keys(read_state(rgbd_report["model"], "colour.body.body."), pretrained_state) == []
    assert find_changed_keys(read_state(rgbd_report["model"], "depth.body.body."), pretrained_state)


def test_predict_classifies_the_given_proposal(rgbd_model):
    scene = generate_scene(1000)
    x, y, width, height = scene.boxes[1]["bbox"]
    box_xyxy = x, y, x + width, y + height
    detection = rgbd_model.predict(scene.rgb, scene.depth_mm, proposals=[box_xyxy]).objects[0]
    assert detection.label == "near thing"
    assert detection.box == pytest.approx(box_xyxy)
    assert detection.distance_m == 1


def test_predict_without_proposals_returns_no_objects(rgbd_model):
    scene = generate_scene(1000)
    assert rgbd_model.predict(scene.rgb, scene.depth_mm, proposals=[]).objects == []


def test_frozen_stream_reuses_cached_features(train, scene_dataset, proposal_directory, rgbd_report, monkeypatch):
    monkeypatch.setattr(network, "warp_regions", None)
    overrides = {"streams": "depth", "tune": "none"}
    init = f"{rgbd_report['model']}:depth"
    report = train(scene_dataset, "rcnn", overrides=overrides, init=init, proposals=proposal_directory)
    assert report["training"]["steps_done"] == 0
    assert get_ap50(report, "near thing") > 0.8


def test_init_copies_a_stream_to_another_system(train, small_dataset, rgbd_report):
    init = f"{rgbd_report['model']}:depth"
    report = train(small_dataset, "concat", overrides={"layer": "pool5"}, init=init, validate=False)
    assert report["training"]["started_from"] == {"colour": "imagenet", "depth": "init"}


def test_missing_val_proposals_fail_before_training(train, scene_dataset, proposal_directory, monkeypatch):
    monkeypatch.setattr(RcnnRecipe, "build_stage", None)
    with pytest.raises(DepthfuseError, match="another split"):
        train(scene_dataset, "rcnn", proposals=proposal_directory / "train")


def test_invalid_val_proposals_fail_before_training(train, scene_dataset, proposal_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(RcnnRecipe, "build_stage", None)
    copied_directory = shutil.copytree(proposal_directory, tmp_path / "proposals")
    (copied_directory / "val/3.txt").write_text("50 40 10 10")
    with pytest.raises(DepthfuseError, match=r"3\.txt.*x, y, width, height"):
        train(scene_dataset, "rcnn", proposals=copied_directory)


@pytest.fixture(scope="module")
def selective_search_model(train, small_dataset):
    return train(small_dataset, "rcnn", overrides={"tune": "both", "layer": "fc7"})["model"]


def test_predict_command_runs_selective_search(selective_search_model, small_dataset, run_command):
    inputs = small_dataset / "images/val", "--depth", small_dataset / "depth/val"
    assert run_command("predict", *inputs, "--model", selective_search_model).exit_code == 0


@pytest.mark.usefixtures("selective_search_model")
def test_selective_search_results_are_cached_between_runs(train, small_dataset, monkeypatch):
    monkeypatch.setattr(selective_search, "merge_regions", None)
    assert get_ap50(train(small_dataset, "rcnn", depth_source="none"), "red thing") > 0.5


@pytest.mark.usefixtures("pytorch_backend")
def test_class_subset_keeps_only_the_frames_that_contain_it(train, tmp_path):
    def remove_first_red_object(coco):
        del coco["annotations"][0]

    data = write_dataset(tmp_path / "data", train_count=6, val_count=3)
    for split in ("train", "val"):
        edit_json(data / f"annotations/{split}.json", remove_first_red_object)
    model_directory = train(data, "rcnn", overrides={"classes": "Red_Thing"}, depth_source="none")["model"]
    scores = depthfuse.evaluate(model_directory, data, depth_unit="mm")
    assert find_model(model_directory).config.data["frames"] == 5
    assert scores["frames"] == 2
    assert list(scores["box_classes"]) == ["red thing"]


def test_init_with_an_untrained_fc6_is_rejected(train, small_dataset):
    frozen_model = train(small_dataset, "rcnn", depth_source="none", validate=False)["model"]
    with pytest.raises(DepthfuseError, match="no pretrained fc6"):
        train(small_dataset, "rcnn", overrides={"layer": "fc6"}, depth_source="none", init=f"{frozen_model}:colour")


def test_init_with_a_trained_fc6_needs_no_fine_tuning(train, small_dataset):
    options = {"depth_source": "none", "validate": False}
    tuned_model = train(small_dataset, "rcnn", overrides={"tune": "colour"}, **options)["model"]
    report = train(small_dataset, "rcnn", overrides={"layer": "fc6"}, init=tuned_model, **options)
    assert report["training"]["steps_done"] == 0
