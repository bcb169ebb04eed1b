"""The config of a saved model, and the copy of the model that users share."""

import json
import lzma
import shutil
from pathlib import Path

import pytest

from depthfuse import DepthfuseError
from depthfuse.config.model_store import BUNDLED_DIRECTORY, find_model
from depthfuse.config.shareable_model import write_shareable_model
from depthfuse.models.vit.backbone_loader import load_backbone, load_model_backbone

RELEASED_MODELS = Path(__file__).parents[1] / "compatibility/fixtures/0.7.0/models"


@pytest.fixture
def private_model():
    """Return a model in the directory `run` whose config has a path in each entry that can hold one."""
    saved = find_model(shutil.copytree(BUNDLED_DIRECTORY / "indoor", "run"))
    saved = saved.update_config(
        backbone="/home/alice/dinov2",
        recipe={"backbone": "../alice/dinov2", "depth_network": r"C:\Users\alice\resnet"},
        training={"init": ["/home/alice/base:depth", "hf:acme/line3"], "estimator": "/home/alice/maps/"},
    )
    saved.write_config()
    return saved


def test_the_shareable_model_has_only_the_config_the_graph_and_the_weights(private_model):
    Path("run/report.html").touch()
    write_shareable_model(private_model)
    file_names = sorted(path.name for path in Path("run/model").iterdir())
    assert file_names == ["config.json", "graph.onnx.gz", "model.safetensors"]


def test_the_shareable_config_has_only_the_last_component_of_each_path(private_model):
    write_shareable_model(private_model)
    config = find_model(Path("run/model")).config
    assert config.backbone == "dinov2"
    assert config.recipe == {"backbone": "dinov2", "depth_network": "resnet"}
    assert config.training == {"init": ["base:depth", "hf:acme/line3"], "estimator": "maps"}


def test_the_shareable_model_includes_its_estimator_without_paths(private_model):
    private_model.copy_files(Path("run/estimator"))
    write_shareable_model(private_model)
    assert find_model("run/model/estimator").config.backbone == "dinov2"


def test_the_shareable_model_includes_an_exported_estimator(private_model):
    content = lzma.decompress((RELEASED_MODELS.parent / "exports/vit-rgbd/model.onnx.xz").read_bytes())
    Path("run/estimator").mkdir()
    Path("run/estimator/model.onnx").write_bytes(content)
    write_shareable_model(private_model)
    assert Path("run/model/estimator/model.onnx").read_bytes() == content


def test_a_second_shareable_copy_replaces_the_first(private_model):
    write_shareable_model(private_model)
    write_shareable_model(private_model.update_config(suggested_conf=0.125))
    assert find_model("run/model").config.suggested_conf == 0.125


def test_the_shareable_model_keeps_the_users_files(private_model):
    Path("run/model").mkdir()
    for name in ("notes.txt", "config.json", "graph.onnx.gz", "model.safetensors"):
        Path("run/model", name).write_text(name)
    write_shareable_model(private_model)
    write_shareable_model(private_model)
    expected = {
        "notes.txt": "notes.txt",
        "config.json.backup": "config.json",
        "graph.onnx.gz.backup": "graph.onnx.gz",
        "model.safetensors.backup": "model.safetensors",
    }
    other_paths = set(Path("run/model").iterdir()) - {
        Path("run/model/config.json"),
        Path("run/model/graph.onnx.gz"),
        Path("run/model/model.safetensors"),
    }
    assert {path.name: path.read_text() for path in other_paths} == expected


@pytest.mark.parametrize("directory", ["run/model", "run/model/estimator"])
def test_the_shareable_config_has_no_dataset_name(private_model, directory):
    saved = private_model.update_config(data={"name": "customer", "frames": 3})
    saved.write_config()
    saved.copy_files(Path("run/estimator"))
    write_shareable_model(saved)
    assert find_model(directory).config.data == {"frames": 3}


def test_a_missing_local_backbone_is_reported_with_its_digest(private_model, monkeypatch):
    monkeypatch.delenv("DEPTHFUSE_BACKBONE", raising=False)
    write_shareable_model(private_model.update_config(backbone_sha256="abc"))
    with pytest.raises(DepthfuseError, match=r"local backbone dinov2.*DEPTHFUSE_BACKBONE.*SHA-256 abc"):
        load_model_backbone(find_model("run/model"))


def test_an_invalid_architecture_key_is_named_for_its_own_family(private_model):
    config = json.loads((RELEASED_MODELS / "schneider-ssd/config.json").read_text())
    config["architecture"]["anchor_size"] = "large"
    Path("run/config.json").write_text(json.dumps(config))
    with pytest.raises(DepthfuseError, match=r"architecture\.anchor_size"):
        find_model("run")


def test_a_swiglu_backbone_is_reported_as_unsupported():
    from transformers import Dinov2Config

    Dinov2Config(patch_size=14, use_swiglu_ffn=True).save_pretrained("giant")
    with pytest.raises(DepthfuseError, match="SwiGLU layers are not supported"):
        load_backbone("giant")
