"""Training Fast R-CNN and Faster R-CNN."""

from pathlib import Path

import pytest
from scenes import generate_scene

import depthfuse
from depthfuse import DepthfuseError


@pytest.fixture(scope="module")
def faster_rcnn_report(train, scene_dataset):
    return train(scene_dataset, "faster-rcnn", 150)


def test_faster_rcnn_detects_an_object_that_only_depth_shows(faster_rcnn_report):
    assert faster_rcnn_report["scores"]["box_classes"]["near thing"]["ap50"] > 0.7


def test_exported_faster_rcnn_has_the_same_ap(faster_rcnn_report, scene_dataset):
    export_path = depthfuse.export(faster_rcnn_report["model"])["file"]
    scores = depthfuse.evaluate(export_path, scene_dataset, depth_unit="mm")
    assert scores["ap50"] == pytest.approx(faster_rcnn_report["scores"]["ap50"])


def test_init_rejects_a_proposal_network_that_uses_depth(train, small_dataset, faster_rcnn_report):
    with pytest.raises(DepthfuseError, match="no RGB-only proposal network"):
        train(small_dataset, "fast-rcnn", init=f"{faster_rcnn_report['model']}:proposals")


@pytest.fixture(scope="module")
def fast_rcnn_model(train, small_dataset):
    return Path(train(small_dataset, "fast-rcnn", 3, {"layer": "fc6"}, validate=False)["model"])


@pytest.fixture(scope="module")
def first_stage_state(fast_rcnn_model, read_state):
    return read_state(fast_rcnn_model / "proposals")


@pytest.fixture(scope="module")
def depth_only_model(train, small_dataset, fast_rcnn_model):
    """Return the directory of a depth-only Fast R-CNN that has the proposal network of `fast_rcnn_model`."""
    init = f"{fast_rcnn_model}:proposals"
    return Path(train(small_dataset, "fast-rcnn", 2, {"streams": "depth"}, init=init, seed=1, validate=False)["model"])


def test_first_stage_proposal_network_stays_frozen(fast_rcnn_model, first_stage_state, read_state, find_changed_keys):
    assert find_changed_keys(read_state(fast_rcnn_model, "proposer."), first_stage_state) == []


def test_init_copies_the_proposal_network(depth_only_model, first_stage_state, read_state, find_changed_keys):
    assert find_changed_keys(read_state(depth_only_model, "proposer."), first_stage_state) == []


def test_init_with_a_proposal_network_skips_the_first_stage(depth_only_model):
    assert not (depth_only_model / "proposals").exists()


def test_depth_only_fast_rcnn_predicts_objects(depth_only_model):
    scene = generate_scene(0)
    assert depthfuse.load(depth_only_model).predict(scene.rgb, scene.depth_mm, conf=0).objects


def test_faster_rcnn_has_no_static_export(faster_rcnn_report):
    with pytest.raises(depthfuse.DepthfuseError, match="proposals varies"):
        depthfuse.export(faster_rcnn_report["model"], static=True)
