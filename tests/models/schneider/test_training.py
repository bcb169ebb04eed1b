"""The recipes `schneider-*` from files to results, with a tiny backbone."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
from scenes import generate_scene, load_image, save_image, write_dataset

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.config.model_store import find_model
from depthfuse.config.recipe_loader import get_recipe_names
from depthfuse.models.schneider.plateau_scheduler import PlateauScheduler
from depthfuse.nn.serialization import load_network


def test_val_frames_used_by_the_init_model_are_not_held_out(train_schneider, scene_dataset, monkeypatch):
    held_out_flags = []
    monkeypatch.setattr(
        "depthfuse.training.validation.validate_model",
        lambda saved, stage, *_: held_out_flags.append(stage.data.is_held_out),
    )
    source = train_schneider(scene_dataset, "depth", {"steps": 1}, train_split="train+val")
    for init in (source["model"], None):
        train_schneider(scene_dataset, "depth", {"steps": 1}, init=init)
    assert held_out_flags[1:] == [False, True]


def test_plateau_schedule_requires_held_out_frames(train_schneider, scene_dataset, skip_validation):
    run = train_schneider(scene_dataset, "depth", {"steps": 1}, train_split="train+val")
    assert "checks" not in run["training"]


def test_depth_stage_excludes_the_detectors_val_frames(train_schneider, tmp_path, two_stream_settings, skip_validation):
    # The dataset has no splits and only some masks, so its generated splits for masks and for boxes differ.
    data = write_dataset(tmp_path / "data", train_count=30, val_count=0)
    for part in ("images", "depth", "masks"):
        for path in list(data.glob(f"{part}/train/*")):
            path.rename(data / part / path.name)
    (data / "annotations/train.json").rename(data / "annotations/boxes.json")
    for index in range(12):
        (data / f"masks/{index}.png").unlink()

    directory = Path(train_schneider(data, "ssd", two_stream_settings | {"steps": 1})["model"])
    assert (directory / "depth/config.json").exists()
    record = json.loads((directory / "config.json").read_text())["data"]
    assert len(record["frame_digests"].split()) == record["frames"]  # the digests are those of both stages


def test_missing_weights_stop_the_run_before_pretraining(train_schneider, scene_dataset, tmp_path, monkeypatch):
    timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path / "backbone", safe_serialization=True)
    (tmp_path / "backbone/model.safetensors").unlink()
    monkeypatch.setattr(
        "depthfuse.models.schneider.training.build_schneider_stage", lambda *_: pytest.fail("a stage has started")
    )
    with pytest.raises(DepthfuseError, match=r"model\.safetensors"):
        train_schneider(scene_dataset, "nin2", {"backbone": str(tmp_path / "backbone")})


def test_interrupted_run_leaves_its_best_model(train_schneider, scene_dataset, monkeypatch):
    def interrupt_after_first_validation(scheduler):
        if scheduler.completed_steps > 100:
            raise KeyboardInterrupt
        return 1.0

    monkeypatch.setattr(PlateauScheduler, "start_step", interrupt_after_first_validation)
    with pytest.raises(KeyboardInterrupt):
        train_schneider(scene_dataset, "depth", {"batch_size": 2}, out="interrupted")
    classifier = load_network(find_model("./interrupted")).depth.decoder.classes[0]
    assert classifier.weight.abs().max() > 0.01  # it is initialized with a standard deviation of 0.001


@pytest.mark.parametrize(
    ("variant", "settings", "options", "message"),
    [
        ("late", {}, {"task": "detect"}, "late fusion"),
        ("nin2", {}, {"task": "depth"}, "estimate depth"),
        ("nin2", {"fusion": "7"}, {}, "fusion"),
        ("nin2", {"modality": "flow"}, {}, "names no flow"),
        ("nin2", {"coarse_split": "val"}, {}, "not an additional split"),
        ("depth", {"crop": "512"}, {}, r'settings\["crop"\] 512'),
        ("depth", {"backbone": "none"}, {"depth_source": "none"}, "has no stream"),
    ],
)
def test_invalid_options_are_rejected_and_leave_no_run(
    train_schneider, scene_dataset, two_stream_settings, variant, settings, options, message
):
    with pytest.raises(DepthfuseError, match=message):
        train_schneider(scene_dataset, variant, two_stream_settings | {"steps": 1} | settings, **options)
    assert not list(Path().glob("runs/*"))


@pytest.fixture
def incomplete_depth_dataset(tmp_path):
    data = write_dataset(tmp_path / "data", train_count=8)
    (data / "depth/train/0.png").unlink()
    return data


def test_fused_recipe_requires_depth_for_each_frame(train_schneider, incomplete_depth_dataset, two_stream_settings):
    with pytest.raises(DepthfuseError, match=r"0\.png has no depth file"):
        train_schneider(incomplete_depth_dataset, "nin2", two_stream_settings | {"steps": 1})


def test_depth_source_none_trains_only_the_color_stream(
    train_schneider, incomplete_depth_dataset, two_stream_settings, skip_validation
):
    run = train_schneider(incomplete_depth_dataset, "nin2", two_stream_settings | {"steps": 1}, depth_source="none")
    assert run["training"]["started_from"] == {"colour": "imagenet"}


def write_auxiliary_dataset(root, modality):
    """Write a dataset without depth, in which only `modality` shows the class "near thing"."""
    write_dataset(root, train_count=24, val_count=4, parts=("masks",))
    (root / "dataset.yaml").write_text(f"{modality}: second")
    for mask_path in root.glob("masks/*/*"):
        is_near = load_image(mask_path) == 2
        path = root / "second" / mask_path.parent.name / mask_path.name
        path.parent.mkdir(parents=True, exist_ok=True)
        if modality == "flow":
            np.save(path.with_suffix(".npy"), is_near[..., None] * np.float32([1, 6]))
        else:
            save_image(path, np.where(is_near, 30_000, 900).astype(np.uint16))
    return root


@pytest.mark.parametrize(("modality", "variant"), [("infrared", "early"), ("flow", "late")], scope="class")
class TestAuxiliaryModality:
    @pytest.fixture(scope="class")
    @staticmethod
    def data(tmp_path_factory, modality, variant):
        return write_auxiliary_dataset(tmp_path_factory.mktemp(f"{modality}-{variant}"), modality)

    @pytest.fixture(scope="class")
    @staticmethod
    def model_directory(tmp_path_factory, train_schneider, two_stream_settings, data, modality, variant):
        settings = two_stream_settings | {"steps": 100, "modality": modality, "pretrain": False}
        return train_schneider(data, variant, settings, out=tmp_path_factory.mktemp("run"))["model"]

    def test_check_accepts_the_dataset(self, data):
        assert depthfuse.check(data)["ok"]

    def test_check_reports_a_missing_file(self, data, tmp_path):
        incomplete_data = data.copy(tmp_path / "data")
        next(incomplete_data.glob("second/train/*")).unlink()
        assert not depthfuse.check(incomplete_data)["ok"]

    def test_model_finds_the_class_that_rgb_does_not_show(self, model_directory, data):
        assert depthfuse.evaluate(model_directory, data)["mask_classes"]["near thing"]["iou"] > 0.6

    def test_predict_reads_the_files_of_extra(self, model_directory, data, run_command):
        inputs = (data / "images/val", "--extra", data / "second/val")
        assert run_command("predict", *inputs, "--model", model_directory, "--out", "out").exit_code == 0
        assert (load_image("out/3_mask.png") == load_image(data / "masks/val/3.png")).mean() > 0.85

    def test_predict_requires_the_modality(self, model_directory, data, run_command, modality):
        result = run_command("predict", data / "images/val/0.png", "--model", model_directory)
        assert result.exit_code == 2
        assert f"has no {modality}" in result.stderr

    def test_export_has_the_input_extra(self, model_directory):
        assert depthfuse.export(model_directory)["inputs"] == ["colour", "extra"]


def test_fixed_grid_backbone_predicts_and_exports(train_schneider, scene_dataset, two_stream_settings, skip_validation):
    timm.models.save_for_hf(timm.create_model("test_nfnet"), "backbone", safe_serialization=True)
    settings = two_stream_settings | {"backbone": "backbone", "steps": 2, "pretrain": False}
    directory = train_schneider(scene_dataset, "nin2", settings)["model"]
    scene = generate_scene(0, 200, 90)
    assert depthfuse.load(directory).predict(scene.rgb, scene.depth_mm, depth_unit="mm").mask.shape == (90, 200)
    with pytest.raises(DepthfuseError, match="Give `size`"):
        depthfuse.export(directory)
    assert depthfuse.export(directory, size="96x96")["inputs"] == ["colour", "depth_m"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in get_recipe_names() if name.startswith("schneider-")])
def test_papers_networks_overfit_eight_frames(train_schneider, tmp_path, name):
    data = write_dataset(tmp_path / "data", train_count=8, val_count=0, sizes=((128, 96),))
    settings = {"pretrained": False, "steps": 200, "max_zoom": 1, "batch_size": 4}
    directory = train_schneider(data, name.removeprefix("schneider-"), settings)["model"]
    assert depthfuse.evaluate(directory, data, split="train")["ap50" if "ssd" in name else "miou"] > 0.9
    summary = depthfuse.predict_files(data / "images/train", data / "depth/train", model=directory, depth_unit="mm")
    assert not summary["errors"]
    assert Path(depthfuse.export(directory)["file"]).is_file()
