"""Which names are requested from the hub, and how. The hub's client is mocked, so no test uses the network."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.config.model_store import BUNDLED_DIRECTORY, find_model
from depthfuse.io.hub import download_model_files
from depthfuse.models.vit.backbone_loader import load_backbone, load_model_backbone
from depthfuse.nn.backbones.pretrained import load_pretrained_weights

DINOV2_REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"


@pytest.fixture(autouse=True)
def download(monkeypatch, tmp_path):
    """Return the mock of `hf_hub_download`, which fails by default. The hub's cache is empty."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.delenv("DEPTHFUSE_BACKBONE", raising=False)
    mock = Mock(side_effect=ConnectionError("no route"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock)
    return mock


def serve_directory(download, directory):
    download.side_effect = lambda _, file_name, revision: str(directory / file_name)


def write_cached_snapshot(revision):
    """Write dinov2-small to the hub's cache as a download of the branch main leaves it, and return its directory."""
    repository = Path(huggingface_hub.constants.HF_HUB_CACHE, "models--facebook--dinov2-small")
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(revision)
    return shutil.copytree(BUNDLED_DIRECTORY / "indoor", repository / "snapshots" / revision)


@pytest.mark.parametrize(
    "load", [depthfuse.load, load_backbone, lambda name: load_pretrained_weights(name, pretrained=True)]
)
def test_a_mistyped_path_is_not_requested(download, load):
    with pytest.raises(DepthfuseError, match=r"no such directory.* write hf:checkpoints/best\."):
        load("checkpoints/best")
    download.assert_not_called()


def test_a_mistyped_backbone_variable_is_not_requested(download, monkeypatch):
    monkeypatch.setenv("DEPTHFUSE_BACKBONE", "models/dinov2")
    with pytest.raises(DepthfuseError, match="DEPTHFUSE_BACKBONE is models/dinov2"):
        load_model_backbone(find_model("indoor"))
    download.assert_not_called()


@pytest.mark.parametrize(("name", "revision"), [("hf:acme/line3", None), ("hf:acme/line3@v2", "v2")])
def test_a_prefixed_model_is_downloaded(download, name, revision):
    serve_directory(download, BUNDLED_DIRECTORY / "indoor")
    assert find_model(name).directory == BUNDLED_DIRECTORY / "indoor"
    download.assert_called_with("acme/line3", "model.safetensors", revision=revision)


def test_the_graph_of_a_model_is_downloaded(download):
    serve_directory(download, BUNDLED_DIRECTORY / "indoor")
    find_model("hf:acme/line3")
    download.assert_any_call("acme/line3", "graph.onnx.gz", revision=None)


def test_a_model_without_a_graph_is_downloaded(download):
    directory = BUNDLED_DIRECTORY / "indoor"
    missing_file = RemoteEntryNotFoundError("no such file", response=Mock(headers={}))
    download.side_effect = [missing_file, directory / "config.json", directory / "model.safetensors"]
    assert find_model("hf:acme/line3").directory == directory


@pytest.mark.parametrize("name", ["hf:", "hf:line3", "hf:/home/me/model", "hf:a/b.git", "hf:a/b--c", "hf:a/b-"])
def test_a_malformed_reference_is_not_requested(download, name):
    with pytest.raises(DepthfuseError, match="Write hf:OWNER/NAME"):
        find_model(name)
    download.assert_not_called()


def test_a_backbone_id_that_a_saved_model_records_needs_no_prefix(download, tiny_backbone):
    serve_directory(download, tiny_backbone)
    _, sha256 = load_backbone(str(tiny_backbone))
    load_model_backbone(find_model("indoor").update_config(backbone="acme/dinov2-tuned", backbone_sha256=sha256))
    download.assert_called_with("acme/dinov2-tuned", "model.safetensors", revision=None)


@pytest.mark.parametrize("saved_name", ["facebook/dinov2-small", "/deleted/offline-copy"])
def test_the_default_backbone_is_requested_at_its_pinned_revision(download, saved_name):
    with pytest.raises(DepthfuseError):
        load_model_backbone(find_model("indoor").update_config(backbone=saved_name))
    download.assert_called_once_with("facebook/dinov2-small", "config.json", revision=DINOV2_REVISION)


def test_a_snapshot_that_was_cached_without_a_revision_needs_no_request(download):
    expected = write_cached_snapshot(DINOV2_REVISION)
    assert download_model_files("facebook/dinov2-small", "The backbone", "") == expected
    download.assert_not_called()


def test_a_new_process_finds_the_cached_snapshot():
    expected = write_cached_snapshot(DINOV2_REVISION)
    script = "from depthfuse.io import hub; print(hub.find_model_directory('facebook/dinov2-small', '', ''))"
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": huggingface_hub.constants.HF_HUB_CACHE}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == f"{expected}\n"


def test_a_snapshot_of_another_revision_is_used_offline():
    expected = write_cached_snapshot("a" * 40)
    assert download_model_files("facebook/dinov2-small", "The backbone", "") == expected


def test_the_pinned_revision_is_preferred_to_another_cached_one(download, tmp_path):
    write_cached_snapshot("a" * 40)
    serve_directory(download, tmp_path / "pinned")
    assert download_model_files("facebook/dinov2-small", "The backbone", "") == tmp_path / "pinned"


def test_a_failed_download_reports_the_http_status_of_its_cause(download):
    cause = OSError()
    cause.response = Mock(status_code=429)
    download.side_effect = LocalEntryNotFoundError("cannot find the requested files in the local cache")
    download.side_effect.__cause__ = cause
    with pytest.raises(DepthfuseError, match="HTTP 429 Too Many Requests"):
        find_model("hf:acme/line3")


def test_a_failed_connection_reports_its_reason():
    with pytest.raises(DepthfuseError, match="ConnectionError: no route"):
        find_model("hf:acme/line3")


def test_telemetry_is_disabled_although_the_client_was_imported_first(download, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", False)
    serve_directory(download, BUNDLED_DIRECTORY / "indoor")
    find_model("hf:acme/line3")
    assert "torch/" not in huggingface_hub.utils.build_hf_headers(token=False)["user-agent"]
