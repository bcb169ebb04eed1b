"""The fixtures that all tests share."""

import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import settings
from scenes import write_dataset

import depthfuse
from depthfuse.io.hub import download_model_files

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in two processes

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# These files run first and in this order, so that no worker ends with a long file while the other one is idle. The
# first one trains the shared model, which the second one does not wait for.
LONG_TEST_FILES = (
    "onnx_export/test_export.py",
    "training/test_distributed.py",
    "cli/test_check.py",
    "training/test_train.py",
    "training/test_resuming.py",
    "training/test_estimated_depth.py",
    "models/vit/test_instances.py",
    "models/schneider/test_mid_fusion_model.py",
    "models/schneider/test_training.py",
    "comparison/test_compare.py",
    "test_tutorial.py",
)


def pytest_collection_modifyitems(items):
    """Move the tests of LONG_TEST_FILES to the front. The order within a file is kept."""
    ranks = {Path(__file__).parent / name: rank for rank, name in enumerate(LONG_TEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


class CommandResult(NamedTuple):
    """The outcome of one run of the command line."""

    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """Return the temporary directory that all workers of this test session have in common."""
    directory = tmp_path_factory.getbasetemp()
    return directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory


@pytest.fixture(scope="session")
def write_once(shared_directory):
    """Return a function that returns the shared directory `name`. Only the first worker fills it, with `write`."""

    def get_directory(name, write):
        directory = shared_directory / name
        marker_path = shared_directory / f"{name}.done"
        with FileLock(shared_directory / f"{name}.lock"):
            if not marker_path.exists():
                directory.mkdir()
                write(directory)
                marker_path.touch()
        return directory

    return get_directory


@pytest.fixture(scope="session")
def create_cache_directory(tmp_path_factory, write_once):
    """Return a function that creates a cache directory, which is empty except for the ONNX graphs of all workers."""

    def create_directory():
        directory = tmp_path_factory.mktemp("cache")
        (directory / "graphs").symlink_to(write_once("graphs", lambda _: None))
        return str(directory)

    return create_directory


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(create_cache_directory):
    """Use a new cache directory and the default backbone, regardless of the user's environment."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEPTHFUSE_CACHE", create_cache_directory())
        patch.delenv("DEPTHFUSE_BACKBONE", raising=False)
        yield


@pytest.fixture(autouse=True)
def isolate_working_directory(tmp_path, monkeypatch):
    """Run each test with `tmp_path` as the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tiny_backbone(write_once):
    """Return the directory of a DINOv2 with four narrow blocks and random weights, saved by Transformers."""
    import torch
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=32, num_hidden_layers=4, num_attention_heads=2, image_size=140, patch_size=14)
    backbone = Dinov2Model(config)
    # Biases and scales are initialized to constants, which would hide a parameter that is loaded incorrectly.
    for parameter in backbone.encoder.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return write_once("backbone", backbone.save_pretrained)


@pytest.fixture(scope="session")
def tiny_settings(tiny_backbone):
    """Return the settings with which a ViT recipe trains in seconds."""
    settings = {"backbone": str(tiny_backbone), "tokens": 48, "width": 48, "adapter_rank": 2}
    # The color restorer doubles the time to trace a tiny model, and has its own tests.
    return settings | {"restore_color": False, "color_failure_probability": 0}


@pytest.fixture(scope="session")
def tiny_timm_backbone(tmp_path_factory):
    """Return the directory of a narrow ResNet with random weights, saved by timm."""
    import timm
    import torch

    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("timm")
    timm.models.save_for_hf(timm.create_model("test_resnet"), directory, safe_serialization=True)
    return directory


@pytest.fixture(scope="session")
def two_stream_settings(tiny_timm_backbone):
    """Return the settings with which a two-stream CNN recipe trains in seconds."""
    return {
        "backbone": str(tiny_timm_backbone),
        "batch_size": 4,
        "schedule": "linear",
        "learning_rate": 5e-3,
        "backbone_learning_rate": 3e-3,
    }


@pytest.fixture(scope="session")
def scene_dataset(write_once):
    """Return the directory of a synthetic dataset with 48 training frames and 12 validation frames."""
    return write_once("scenes", lambda directory: write_dataset(directory, train_count=48, val_count=12))


@pytest.fixture(scope="session", name="trained_model_directory")
def train_tiny_model(write_once, scene_dataset, tiny_settings):
    """Return the directory of a tiny ViT model that is trained on all three tasks."""
    options = {"settings": {**tiny_settings, "steps": 300, "tuned_blocks": 1}, "depth_unit": "mm", "device": "cpu"}
    return write_once("run", lambda directory: depthfuse.train(scene_dataset, out=directory, **options))


@pytest.fixture(scope="session")
def model(trained_model_directory):
    """Return the loaded model of `trained_model_directory`."""
    return depthfuse.load(trained_model_directory)


@pytest.fixture(scope="session")
def real_backbone():
    """Return the directory of the pretrained DINOv2-small, or skip the test if it cannot be downloaded."""
    try:
        return download_model_files("facebook/dinov2-small", "The backbone", "")
    except depthfuse.DepthfuseError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def real_data():
    """Return the directory that DEPTHFUSE_TEST_DATA names, or skip the test if there is none."""
    directory = os.environ.get("DEPTHFUSE_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("DEPTHFUSE_TEST_DATA does not name a directory with the real data")
    return Path(directory)


@pytest.fixture
def pytorch_backend(monkeypatch):
    """Predict in PyTorch and build no ONNX graph, for tests of a network whose export other tests cover."""
    from run_support import disable_graph_tracing  # imports PyTorch, which must follow OMP_NUM_THREADS

    disable_graph_tracing(monkeypatch)


@pytest.fixture
def unreliable_reference(monkeypatch):
    """Replace the default model, as the source of unit evidence, by an estimate that confirms no unit."""
    from depthfuse.inference.depth_estimate import DepthEstimate
    from depthfuse.inference.depth_unit_check import UnitEvidence

    def examine_frame(_, frame):
        return UnitEvidence.from_frame(frame, DepthEstimate(np.ones(frame.rgb.shape[:2]), domain_distance=2))

    monkeypatch.setattr("depthfuse.inference.depth_validation.ReferenceEstimator.examine", examine_frame)


@pytest.fixture
def pixel_embedder(monkeypatch):
    """Replace DINOv2 by coarse pixels, and return the list of the embedded images."""
    embedded_images = []

    class PixelEmbedder:
        def __init__(self, *_):
            pass

        def embed_images(self, images):
            embedded_images.extend(images)
            rows = np.array([image[::8, ::8].ravel() - 127.5 for image in images])
            return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    monkeypatch.setattr("depthfuse.labeling.extraction.selection.ImageEmbedder", PixelEmbedder)
    return embedded_images


@pytest.fixture
def skip_validation(monkeypatch):
    """Skip the export and the evaluation that follow training."""
    monkeypatch.setattr("depthfuse.training.validation.validate_model", lambda *_, **__: None)


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Return a function that runs the command line in this process and returns a `CommandResult`."""
    from depthfuse.cli.main import main

    def run_main(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["depthfuse", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_main


@pytest.fixture(scope="module")
def browser():
    """Yield a headless Chromium, or skip the test if it is not installed."""
    chromium_path = shutil.which("chromium")
    if chromium_path is None:
        pytest.skip("`chromium` is not on the PATH")

    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path)
