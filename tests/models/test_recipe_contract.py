"""The contract between shared code and the model families, for every recipe."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from run_support import disable_graph_tracing, read_config, read_weights
from scenes import generate_scene, write_dataset
from small_recipes import get_cao_settings

import depthfuse
from depthfuse.config.model_store import find_model
from depthfuse.config.recipe_loader import get_recipe_names, load_recipe, read_recipe_definitions
from depthfuse.nn.serialization import load_network
from depthfuse.options.choices import MODEL_PARTS

RECIPE_NAMES = get_recipe_names()


@pytest.fixture(scope="module")
def get_small_settings(tiny_settings, two_stream_settings):
    """Return a function that gives the settings with which a recipe trains in seconds."""

    def get_settings(recipe_name):
        family = read_recipe_definitions()[recipe_name].family
        if family == "vit":
            return tiny_settings
        if family == "cao":
            return two_stream_settings | get_cao_settings(recipe_name)
        if load_recipe(recipe_name).backbone == "none":
            return two_stream_settings | {"backbone": "none"}
        return two_stream_settings

    return get_settings


@pytest.fixture(scope="module", params=RECIPE_NAMES)
def report(request, tmp_path_factory, get_small_settings):
    """Return the result of two training steps of one recipe, with validation in PyTorch."""
    directory = tmp_path_factory.mktemp("contract")
    data = write_dataset(directory / "data", train_count=4, val_count=1)
    settings = get_small_settings(request.param) | {"steps": 2, "batch_size": 2}
    with pytest.MonkeyPatch.context() as patch:
        disable_graph_tracing(patch)
        return depthfuse.train(
            data, recipe=request.param, settings=settings, depth_unit="mm", device="cpu", out=directory / "run"
        )


def test_training_scores_exactly_the_trained_tasks(report):
    metrics = {"segment": "miou", "detect": "ap50", "depth": "delta1"}
    assert [task for task, metric in metrics.items() if report["scores"][metric] is not None] == report["tasks"]


def test_the_saved_config_survives_a_round_trip(report):
    assert find_model(Path(report["model"])).config.model_dump(mode="json") == read_config(report["model"])


def test_every_saved_tensor_belongs_to_a_part_that_init_can_name(report):
    parts = load_network(find_model(Path(report["model"]))).parts
    assert set(parts) <= set(MODEL_PARTS)
    prefixes = tuple(f"{path}." for paths in parts.values() for path in paths)
    prefixes += ("proposer.",)  # Fast R-CNN loads this frozen network as a whole, from MODEL:proposals
    prefixes += ("domain.",)  # it describes the new run's own images
    assert [name for name in read_weights(report["model"]) if not f"{name}.".startswith(prefixes)] == []


def test_each_task_with_classes_has_classifiers(report):
    classifiers = load_network(find_model(Path(report["model"]))).get_classifiers()
    assert {task for task, modules in classifiers.items() if modules} == set(report["tasks"]) - {"depth"}


@pytest.mark.usefixtures("pytorch_backend")
@pytest.mark.parametrize(("width", "height"), [(112, 84), (67, 131)])
def test_a_prediction_has_the_trained_tasks_at_the_image_size(report, width, height):
    scene = generate_scene(7, width, height)
    model = depthfuse.load(report["model"])
    depth_mm = scene.depth_mm if model.config.architecture.requires_measured_depth else None
    prediction = model.predict(scene.rgb, depth_mm, depth_unit="mm", conf=0)
    assert (prediction.mask is not None) == ("segment" in report["tasks"])
    assert (prediction.objects is not None) == ("detect" in report["tasks"])
    if "segment" in report["tasks"]:
        assert prediction.mask.shape == (height, width)
        assert set(np.unique(prediction.mask)) <= set(range(len(prediction.mask_classes)))
    if "depth" in report["tasks"]:
        assert prediction.depth.shape == (height, width)
        assert prediction.depth.min() > 0
    for item in prediction.objects or ():
        x1, y1, x2, y2 = item.box
        assert 0 <= x1 <= x2 <= width
        assert 0 <= y1 <= y2 <= height
        assert item.label in prediction.box_classes


def test_loading_every_recipe_and_config_imports_no_pytorch():
    program = (
        "import sys\n"
        "from depthfuse.config import model_store, recipe_loader\n"
        "for name in recipe_loader.get_recipe_names(): recipe_loader.load_recipe(name).data_requirements\n"
        "model_store.find_model('indoor')\n"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.usefixtures("pytorch_backend")
@pytest.mark.parametrize("recipe_name", RECIPE_NAMES)
def test_a_recipe_trains_on_a_gpu_and_scores_as_on_the_cpu(recipe_name, scene_dataset, get_small_settings):
    settings = get_small_settings(recipe_name) | {"steps": 40}
    report = depthfuse.train(scene_dataset, recipe=recipe_name, settings=settings, depth_unit="mm", threads=2)
    assert report["training"]["device"] == "cuda"
    gpu_scores = depthfuse.evaluate(report["model"], scene_dataset, depth_unit="mm", device="cuda")
    cpu_scores = depthfuse.evaluate(report["model"], scene_dataset, depth_unit="mm", device="cpu")
    for metric in ("miou", "ap50", "rel"):
        assert gpu_scores[metric] == pytest.approx(cpu_scores[metric], abs=0.02), metric
