"""Training the DCNF, on one dataset and on several."""

import shutil

import numpy as np
import pytest
import torch
from scenes import generate_scene, load_image, save_image, write_dataset

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.config.model_store import find_model


def write_depth_unit(dataset, unit):
    (dataset / "dataset.yaml").write_text(f"depth_unit: {unit}\n")


@pytest.fixture(scope="module")
def model_directory(train, scene_dataset):
    return train(scene_dataset, "dcnf", 60)["model"]


@pytest.fixture(scope="module")
def prediction(model_directory):
    return depthfuse.load(model_directory).predict(generate_scene(1000).rgb)


def test_dcnf_predicts_only_depth(prediction):
    assert prediction.depth_source == "estimated"
    assert prediction.mask is None
    assert prediction.objects is None


def test_dcnf_learns_that_the_red_object_is_nearer_than_the_wall(prediction):
    mask = generate_scene(1000).mask
    assert np.median(prediction.depth[mask == 1]) < 0.85 * np.median(prediction.depth[mask == 0])


def test_dcnf_learns_its_pairwise_weights(model_directory, read_state):
    beta = read_state(model_directory)["log_beta"].exp()
    assert not beta.allclose(torch.tensor(0.1), rtol=0.01)


def test_dcnf_cannot_be_exported(model_directory):
    with pytest.raises(DepthfuseError, match="superpixels"):
        depthfuse.export(model_directory)


@pytest.fixture(scope="module")
def two_datasets(tmp_path_factory):
    """Return a landscape dataset in millimeters, and a portrait one in centimeters that has invalid pixels."""
    landscape = write_dataset(tmp_path_factory.mktemp("landscape"), train_count=8, val_count=2)
    write_depth_unit(landscape, "mm")
    portrait = write_dataset(tmp_path_factory.mktemp("portrait"), train_count=8, val_count=0, sizes=((84, 112),))
    write_depth_unit(portrait, "cm")
    for path in portrait.glob("depth/*/*"):
        depth_cm = load_image(path) // 10
        depth_cm[:, :31] = 0
        save_image(path, depth_cm)
    return [landscape, portrait]


@pytest.fixture(scope="module", params=["cached", "live"])
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def two_dataset_report(train, two_datasets, mode):
    return train(two_datasets, "dcnf-unary", 30, {"mode": mode}, depth_unit=None)


def test_each_dataset_is_read_in_its_own_unit(two_dataset_report):
    data_record = find_model(two_dataset_report["model"]).config.data
    assert data_record["frames"] == 16
    assert data_record["depth_unit"] == "cm and mm"
    assert data_record["depth_range_m"] == [1, 4]


def test_requested_mode_is_used(two_dataset_report, mode):
    assert two_dataset_report["training"]["mode"] == mode


def test_only_datasets_with_a_val_split_are_scored(two_dataset_report):
    assert two_dataset_report["scores"]["frames"] == 2
    assert two_dataset_report["scores"]["held_out"] is True


def test_two_dataset_model_beats_the_constant_median_depth(two_dataset_report, two_datasets):
    train_depth_mm = np.array([load_image(path) for path in two_datasets[0].glob("depth/train/*")], float)
    val_depth_mm = np.array([load_image(path) for path in two_datasets[0].glob("depth/val/*")], float)
    baseline_rel = np.mean(np.abs(np.median(train_depth_mm) - val_depth_mm) / val_depth_mm)
    assert two_dataset_report["scores"]["rel"] < baseline_rel


def test_unary_dcnf_saves_no_pairwise_weights(two_dataset_report, read_state):
    assert "log_beta" not in read_state(two_dataset_report["model"])


def test_one_depth_unit_for_several_datasets_is_rejected(train, two_datasets):
    with pytest.raises(DepthfuseError, match=r"each one's dataset\.yaml"):
        train(two_datasets, "dcnf", depth_unit="mm")


def test_several_datasets_are_rejected_for_segmentation(train, two_datasets):
    with pytest.raises(DepthfuseError, match="depth is the only task"):
        train(two_datasets, "concat")


def test_each_unsplit_dataset_keeps_its_own_held_out_frames(train, tmp_path):
    datasets = [tmp_path / "first", tmp_path / "second"]
    for dataset, seeds in zip(datasets, (range(10), range(50, 70)), strict=True):
        for index, seed in enumerate(seeds):
            scene = generate_scene(seed)
            save_image(dataset / f"images/{index}.png", scene.rgb)
            save_image(dataset / f"depth/{index}.png", scene.depth_mm)
        write_depth_unit(dataset, "mm")
    model_directory = train(datasets, "dcnf", depth_unit=None, validate=False)["model"]
    results = [depthfuse.evaluate(model_directory, dataset) for dataset in datasets]
    assert [scores["frames"] for scores in results] == [2, 4]
    assert [scores["held_out"] for scores in results] == [True, True]


def test_training_on_another_datasets_val_frames_logs_a_warning(train, tmp_path, capsys):
    first = write_dataset(tmp_path / "first", train_count=4, val_count=2, parts=("depth",))
    second = write_dataset(tmp_path / "second", train_count=4, val_count=2, parts=("depth",))
    for subdirectory in ("images", "depth"):
        shutil.rmtree(second / subdirectory / "train")
        (second / subdirectory / "val").rename(second / subdirectory / "train")
    write_depth_unit(first, "mm")
    write_depth_unit(second, "mm")
    train([first, second], "dcnf", depth_unit=None, validate=False)
    assert "trains on val frames of another" in capsys.readouterr().err
