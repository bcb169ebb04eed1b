"""`train` with the default recipe, on synthetic scenes."""

import json
import math
import multiprocessing
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from dataset_writers import build_yolo, write_annotations, write_file, write_images
from run_support import read_config, read_weights, simulate_crash
from scenes import generate_scene, save_image, write_dataset
from torch.utils.data import DataLoader

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.config.model_store import BUNDLED_DIRECTORY
from depthfuse.config.recipe_loader import load_recipe
from depthfuse.io.files import create_output_directory
from depthfuse.options.training_commands import TrainOptions
from depthfuse.training import time_budget
from depthfuse.training.config import resolve_config
from depthfuse.training.data_preparation import prepare_stage
from depthfuse.training.run_directory import open_run
from depthfuse.training.torch_datasets import OnlineDataset
from depthfuse.training.validation import compute_int8_losses, select_precision

WEIGHT_SOURCE = {"model": "indoor", "data": "synthetic scenes", "terms": "Research use only."}

VOID_MASK = np.full((84, 112), 255, np.uint8)


def test_the_model_learns_masks_and_boxes(trained_model_directory):
    scores = read_config(trained_model_directory)["scores"]
    assert scores["held_out"]
    assert scores["miou"] > 0.85
    assert scores["ap50"] > 0.9


def test_the_model_learns_depth(model):
    scene = generate_scene(1000)
    estimate_m = model.predict(scene.rgb).depth
    medians_m = [np.median(estimate_m[scene.mask == class_index]) for class_index in (0, 1)]
    assert medians_m == pytest.approx([4.0, 2.5], rel=0.25)


def test_measured_depth_reveals_a_class_that_rgb_does_not(trained_model_directory, scene_dataset):
    with_depth = depthfuse.evaluate(trained_model_directory, scene_dataset)["mask_classes"]
    rgb_only = depthfuse.evaluate(trained_model_directory, scene_dataset, depth_source="estimated")["mask_classes"]
    assert with_depth["near thing"]["iou"] > max(0.8, rgb_only["near thing"]["iou"] + 0.25)
    assert rgb_only["red thing"]["iou"] > 0.75


def test_scores_do_not_depend_on_the_thread_count(trained_model_directory, scene_dataset):
    expected = depthfuse.evaluate(trained_model_directory, scene_dataset, threads=1)
    assert depthfuse.evaluate(trained_model_directory, scene_dataset, threads=3) == expected


def test_the_model_tolerates_invalid_depth_pixels(model):
    rgb, depth_mm, mask, _ = generate_scene(1001)
    depth_mm[::3] = 0
    depth_mm[:, :8] = 0
    assert (model.predict(rgb, depth_mm).mask == mask).mean() > 0.9


def test_the_run_directory_has_the_documented_files(trained_model_directory):
    file_names = sorted(path.name for path in trained_model_directory.iterdir())
    assert file_names == [
        "arguments.json",
        "config.json",
        "graph.onnx.gz",
        "history.csv",
        "model",
        "model.safetensors",
        "report.html",
    ]


def test_the_config_records_the_run(trained_model_directory):
    config = read_config(trained_model_directory)
    assert config["format_version"] == 5
    assert config["training"]["steps"] == 300
    assert config["data"]["depth_unit"] == "mm"
    assert config["data"]["depth_range_m"] == [1, 4]


def test_only_the_adapters_of_the_backbone_are_saved(trained_model_directory):
    names = [name for name in read_weights(trained_model_directory) if name.startswith("backbone.")]
    assert len(names) == 8
    assert [name for name in names if not name.endswith((".up.weight", ".down.weight"))] == []


@pytest.mark.parametrize("mode", ["cached", "live"])
@pytest.mark.parametrize(("frame_count", "batch_size"), [(5, 4), (3, 8), (1, 1)])
def test_uneven_batches_mixed_sizes_and_void_frames_train(train_few_steps, tmp_path, mode, frame_count, batch_size):
    data = write_dataset(tmp_path / "data", frame_count, val_count=0, sizes=((112, 84), (60, 130)))
    if frame_count > 1:
        save_image(data / "masks/train/0.png", VOID_MASK)
        (data / "depth/train/1.png").unlink()
    record = train_few_steps(data, {"mode": mode, "batch_size": batch_size})["training"]
    assert record["mode"] == mode
    assert record["steps_done"] == 3
    assert math.isfinite(record["loss"])


def test_a_batch_without_labeled_pixels_trains(train_few_steps, tmp_path):
    data = write_dataset(tmp_path / "data", val_count=0, parts=("masks",))
    for index in (0, 1):
        save_image(data / f"masks/train/{index}.png", VOID_MASK)
    report = train_few_steps(data, {"batch_size": 1, "steps": 6})
    assert math.isfinite(report["training"]["loss"])
    assert [name for name, tensor in read_weights(report["model"]).items() if not tensor.isfinite().all()] == []


def test_minutes_set_the_step_count_and_limit_the_run(train_few_steps, scene_dataset, monkeypatch):
    now = 0.0

    def advance_clock():
        nonlocal now
        now += 0.1
        return now

    monkeypatch.setattr("time.monotonic", advance_clock)
    monkeypatch.setattr(time_budget, "_measure_time_unit", lambda: 1)
    record = train_few_steps(scene_dataset, {"steps": None}, minutes=2)["training"]
    assert record["steps"] >= record["steps_done"] > 30
    assert 1.5 < record["minutes_taken"] <= 2


def test_training_works_where_the_caller_disabled_gradients(train_few_steps, scene_dataset):
    with torch.no_grad():
        assert train_few_steps(scene_dataset, {"mode": "live"})["training"]["steps_done"] == 3


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_an_error_in_the_loop_stops_the_loaders_workers(train_few_steps, scene_dataset, call_after_step, monkeypatch):
    monkeypatch.setattr("depthfuse.training.batch_loader._select_worker_count", lambda *_: 1)
    call_after_step(1, simulate_crash)
    with pytest.raises(MemoryError) as error:  # the variable keeps the traceback alive
        train_few_steps(scene_dataset, {"mode": "live"})
    assert multiprocessing.active_children() == [], error


def test_a_diverged_run_saves_no_model(train_few_steps, scene_dataset):
    with pytest.raises(DepthfuseError, match="diverged"):
        train_few_steps(scene_dataset, {"learning_rate": 1e12})
    assert list(Path("runs").iterdir()) == []


def test_runs_never_overwrite_a_directory(train_few_steps, tmp_path):
    data = write_dataset(tmp_path / "data")
    assert [Path(train_few_steps(data)["model"]).name for _ in range(2)] == ["train", "train-2"]
    for used_directory in ("runs/train", data):
        with pytest.raises(DepthfuseError, match="is not overwritten"):
            train_few_steps(data, out=used_directory)


def test_an_empty_directory_of_another_command_is_in_use(train_few_steps, scene_dataset):
    with create_output_directory("busy", "train"), pytest.raises(DepthfuseError, match="in use"):
        train_few_steps(scene_dataset, out="busy")


@pytest.mark.parametrize(
    ("parts", "options", "expected"),
    [
        (("depth", "masks", "annotations"), {"task": "segment"}, {"mask"}),
        (("depth", "masks"), {"depth_source": "none"}, {"mask", "depth"}),
        (("annotations",), {}, {"objects"}),
        (("depth",), {}, {"depth"}),
    ],
)
def test_a_model_predicts_only_its_own_tasks(train_few_steps, tmp_path, parts, options, expected):
    report = train_few_steps(write_dataset(tmp_path / "data", parts=parts), **options)
    prediction = depthfuse.load(report["model"]).predict(generate_scene(0).rgb)
    assert {name for name in ("mask", "objects", "depth") if getattr(prediction, name) is not None} == expected


@pytest.mark.usefixtures("pytorch_backend", "real_backbone")
def test_rgb_only_data_borrows_a_depth_head_and_gets_no_meters(train_few_steps, tmp_path):
    data = write_dataset(tmp_path / "data", parts=("annotations",))
    recipe = load_recipe("fast")
    report = train_few_steps(data, {"backbone": recipe.backbone, "width": recipe.width})
    bundled_weights = read_weights(BUNDLED_DIRECTORY / "indoor")
    expected = {name: tensor for name, tensor in bundled_weights.items() if name.startswith(("depth_head", "backbone"))}
    weights = read_weights(report["model"])
    torch.testing.assert_close({name: weights[name] for name in expected}, expected, rtol=0, atol=0)
    prediction = depthfuse.load(report["model"]).predict(generate_scene(0).rgb, conf=0)
    assert prediction.depth is None
    assert prediction.depth_source is None
    assert {item.distance_m for item in prediction.objects} == {None}


@pytest.mark.usefixtures("pytorch_backend")
class TestModelTrainedWithoutDepth:
    @pytest.fixture
    def model(self, train_few_steps):
        data = write_dataset(Path("photos"), train_count=2, val_count=1, parts=("annotations",))
        return depthfuse.load(train_few_steps(data, depth_source="none", depth_unit=None)["model"])

    def test_measured_depth_gives_distances_and_3d_boxes(self, model):
        rgb = generate_scene(0).rgb
        item, *_ = model.predict(rgb, np.full(rgb.shape[:2], 2.0), depth_unit="m", camera=60, conf=0).objects
        assert item.distance_m == pytest.approx(2)
        assert item.box_3d.center_m[2] == pytest.approx(2, abs=0.01)

    def test_an_image_alone_gives_no_meters(self, model):
        objects = model.predict(generate_scene(0).rgb, camera=60, conf=0).objects
        assert {(item.distance_m, item.box_3d) for item in objects} == {(None, None)}

    def test_the_default_model_checks_an_assumed_unit(self, model, unreliable_reference):
        scene = generate_scene(0)
        with pytest.raises(DepthfuseError, match="without a stated unit"):
            model.predict(scene.rgb, scene.depth_mm)


@pytest.mark.usefixtures("real_backbone", "skip_validation")
def test_fine_tuning_to_new_classes_replaces_only_the_classifiers(tmp_path):
    settings = {"steps": 1, "tokens": 48, "learning_rate": 1e-9}
    data = write_dataset(tmp_path / "data", train_count=12, val_count=3)
    weights = read_weights(depthfuse.train(data, init="indoor", settings=settings, depth_unit="mm")["model"])
    changed_names = {
        name
        for name, initial in read_weights(BUNDLED_DIRECTORY / "indoor").items()
        if not name.endswith(("running_mean", "running_var", "num_batches_tracked", "domain.embeddings"))
        and not name.startswith("instances.")  # the data has no outlines
        and (weights[name].shape != initial.shape or not weights[name].allclose(initial, atol=1e-4))
    }
    heads = ("segmentation", "detection")
    assert changed_names == {f"{head}.classes.{kind}" for head in heads for kind in ("weight", "bias")}
    assert len(weights["segmentation.classes.bias"]) == 3
    assert len(weights["detection.classes.bias"]) == 2


def test_a_spawned_worker_loads_the_same_samples(scene_dataset, tiny_settings):
    with open_run("train", TrainOptions(scene_dataset, settings=tiny_settings, depth_unit="mm")) as run:
        dataset = OnlineDataset(prepare_stage(resolve_config(run.options, run)), seed=0)
    loader = DataLoader(dataset, 2, collate_fn=dataset.collate, num_workers=1, multiprocessing_context="spawn")
    batch = next(iter(loader))
    torch.testing.assert_close({key: values[1] for key, values in batch.items()}, dataset[1], rtol=0, atol=0)


@pytest.mark.parametrize(("int8_ap50", "expected"), [(0.496, "int8"), (0.6, "int8"), (0.494, "fp32")])
def test_int8_is_selected_if_no_metric_drops_over_half_a_point(int8_ap50, expected):
    fp32_scores = {"miou": 0.5, "ap50": 0.5, "delta1": None}
    assert select_precision(compute_int8_losses(fp32_scores, fp32_scores | {"ap50": int8_ap50})) == expected


def test_errors_in_an_unused_split_do_not_stop_training(train_few_steps, tmp_path):
    data = write_dataset(tmp_path / "data")
    shutil.copytree(data / "images/val", data / "images/test")
    (data / "annotations/test.json").write_text("{")
    assert train_few_steps(data)["training"]["steps_done"] == 3


def test_all_errors_in_the_used_splits_are_reported_at_once(train_few_steps, tmp_path):
    data = write_dataset(tmp_path / "data")
    (data / "depth/train/1.png").write_bytes(b"")
    save_image(data / "masks/val/1.png", np.full((84, 112), 9, np.uint8))
    with pytest.raises(DepthfuseError, match=r"(?s)1\.png is truncated.*1\.png contains the value 9.*void=9"):
        train_few_steps(data)


@pytest.fixture
def unsplit_dataset():
    """Return a YOLO dataset of twenty frames and one class, without splits."""
    frames = [("", index) for index in range(20)]
    data = write_images("data", "rgb/{index}.png", frames=frames)
    write_annotations(data, "labels/{index}.txt", lambda index: build_yolo(index, True).splitlines()[0], frames)
    write_file(data / "classes.txt", "red thing")
    return data


@pytest.mark.usefixtures("pytorch_backend")
def test_a_dataset_without_splits_is_scored_on_held_out_frames(tiny_settings, unsplit_dataset):
    settings = {**tiny_settings, "steps": 150, "min_pasted_views": 0}
    report = depthfuse.train(unsplit_dataset, settings=settings, device="cpu")
    assert len(Path(report["model"], "split/val.txt").read_text().splitlines()) == 4
    scores = depthfuse.evaluate(report["model"], unsplit_dataset)
    assert scores["frames"] == 4
    assert scores["held_out"]
    assert scores["miou"] == report["scores"]["miou"]
    assert scores["mask_classes"]["red thing"]["iou"] > 0.7
    assert scores["ap50"] > 0.7
    objects = depthfuse.load(report["model"]).predict(generate_scene(50).rgb, conf=0).objects
    assert {item.class_id for item in objects} == {0}


def test_another_model_is_scored_on_all_frames_without_splits(trained_model_directory, unsplit_dataset):
    scores = depthfuse.evaluate(trained_model_directory, unsplit_dataset, task="detect")
    assert scores["split"] == "all"
    assert scores["frames"] == 20
    assert scores["box_classes"]["near thing"]["ap50"] is None


def test_a_square_size_keeps_its_area_at_the_images_aspect_ratio(train_few_steps, scene_dataset):
    assert read_config(train_few_steps(scene_dataset, size="98x98")["model"])["grid"] == [6, 8]


@pytest.mark.usefixtures("pytorch_backend", "unreliable_reference")
def test_a_model_without_the_depth_task_rejects_a_wrong_unit(train_few_steps, scene_dataset):
    scene = generate_scene(0)
    model = depthfuse.load(train_few_steps(scene_dataset, task="detect")["model"])
    with pytest.raises(DepthfuseError, match="without a stated unit"):
        model.predict(scene.rgb, scene.depth_mm * 8)


@pytest.fixture
def bundled_weight_source(trained_model_directory, monkeypatch):
    """Install a tiny model, which was trained on `scene_dataset` and has terms of use, as the default model."""
    directory = shutil.copytree(trained_model_directory, Path("bundled/indoor"))
    config = read_config(directory) | {"weight_sources": [WEIGHT_SOURCE]}
    (directory / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("depthfuse.config.model_store.BUNDLED_DIRECTORY", directory.parent.resolve())


@pytest.mark.usefixtures("bundled_weight_source", "pytorch_backend")
def test_frames_of_the_borrowed_depth_head_are_not_held_out(scene_dataset, tiny_settings):
    data = write_dataset(Path("photos"), train_count=2, val_count=1, parts=("masks",))
    for part in ("images", "masks"):
        shutil.copy(scene_dataset / part / "train/9.png", data / part / "val")
    report = depthfuse.train(data, settings=tiny_settings | {"steps": 1}, device="cpu")
    assert not report["scores"]["held_out"]
    assert not depthfuse.evaluate(report["model"], data)["held_out"]


@pytest.mark.usefixtures("bundled_weight_source")
def test_the_depth_head_is_borrowed_from_the_model_with_the_same_backbone(train_few_steps):
    Path("bundled/indoor").rename("bundled/tiny")
    shutil.copytree(BUNDLED_DIRECTORY / "indoor", "bundled/indoor")
    report = train_few_steps(write_dataset(Path("photos"), train_count=2, val_count=1, parts=("masks",)))
    expected = {name: tensor for name, tensor in read_weights("bundled/tiny").items() if name.startswith("depth_head")}
    weights = read_weights(report["model"])
    torch.testing.assert_close({name: weights[name] for name in expected}, expected, rtol=0, atol=0)


@pytest.mark.usefixtures("bundled_weight_source")
@pytest.mark.parametrize(("depth_source", "expected"), [("auto", [WEIGHT_SOURCE]), ("none", [])])
def test_the_terms_of_borrowed_weights_are_recorded_and_logged(train_few_steps, caplog, depth_source, expected):
    data = write_dataset(Path("photos"), train_count=2, val_count=1, parts=("masks",))
    report = train_few_steps(data, depth_source=depth_source)
    assert read_config(report["shareable_model"])["weight_sources"] == expected
    assert caplog.text.count("Research use only.") == len(expected)


def test_the_shareable_model_has_no_path(trained_model_directory, shared_directory):
    assert str(shared_directory) not in (trained_model_directory / "model/config.json").read_text()
