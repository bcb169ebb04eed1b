"""Runs that are interrupted and resumed."""

import errno
import json
import math
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from run_support import (
    KILLABLE_COMMAND,
    assert_equal_weights,
    build_train_flags,
    read_config,
    read_weights,
    simulate_crash,
)
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from scenes import write_dataset
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.config import model_store, recipe_loader
from depthfuse.models.vit import initialization
from depthfuse.progress import suppress_logging
from depthfuse.training import trainer

STEP_SETTINGS = {"steps": 9, "batch_size": 4}  # three epochs of three steps


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), train_count=12, val_count=3)


@pytest.fixture
def train(data, tiny_settings, skip_validation, monkeypatch):
    """Return a function that trains deterministically on `data`, with a checkpoint after each epoch."""
    monkeypatch.setattr(trainer, "_SLOW_WRITE_S", 1e9)
    defaults = {"settings": tiny_settings | STEP_SETTINGS, "depth_unit": "mm", "device": "cpu", "threads": 1}
    return lambda **options: depthfuse.train(data, **defaults | options)


@pytest.fixture
def interrupt_run(train, call_after_step):
    """Return a function that starts a run, which crashes in its fourth step."""

    def start_and_crash(**options):
        call_after_step(4, simulate_crash)
        with pytest.raises(MemoryError):
            train(**options)

    return start_and_crash


@pytest.mark.parametrize(
    ("recipe", "settings", "crash_step"),
    [
        ("fast", {"mode": "live", "tuned_blocks": 1}, 5),
        ("schneider-nin1", {"schedule": "plateau", "patience": 1}, 14),
        ("cao-fast-rcnn", {"width": 16, "proposals": 9, "regions": 8, "anchor_size": 24, "schedule": "drops"}, 5),
        ("cao-dcnf", {"width": 16, "superpixels": 30, "views": 2}, 8),
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(
    train, tiny_settings, two_stream_settings, call_after_step, monkeypatch, recipe, settings, crash_step
):
    monkeypatch.setattr("depthfuse.models.schneider.training._MIN_VALIDATION_INTERVAL", 1)
    base_settings = tiny_settings if recipe == "fast" else two_stream_settings
    options = {"recipe": recipe, "settings": base_settings | STEP_SETTINGS | settings}
    expected = train(**options, out="expected")
    step_numbers = call_after_step(crash_step, simulate_crash)
    with pytest.raises(MemoryError):
        train(**options, out="resumed")
    resumed = train(**options, out="resumed", resume=True)
    # The crash is in the second step of an epoch, and the run continues with the first.
    assert step_numbers[crash_step] == step_numbers[crash_step - 1] - 1
    assert_equal_weights("resumed", "expected")
    assert Path("resumed/history.csv").read_text() == Path("expected/history.csv").read_text()
    assert resumed["training"].get("checks") == expected["training"].get("checks")
    assert not Path("resumed/unfinished").exists()


@pytest.mark.parametrize(("number", "exception"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_loses_no_step_and_resume_needs_no_options(train, data, call_after_step, number, exception):
    train(seed=3, out="expected")
    original_handler = signal.getsignal(number)
    step_numbers = call_after_step(4, lambda: signal.raise_signal(number))
    with pytest.raises(exception):
        train(seed=3)
    assert signal.getsignal(number) == original_handler
    depthfuse.train(data, resume=True, threads=1, device="cpu")
    assert step_numbers == list(range(1, 10))
    assert_equal_weights("runs/train", "expected")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"seed": 4, "resume": True}, "another `seed`"), ({"out": "runs/train"}, "Add resume=True")],
)
def test_an_unfinished_run_rejects_contradicting_options(train, interrupt_run, options, message):
    interrupt_run(seed=3)
    with pytest.raises(DepthfuseError, match=message):
        train(**options)


def test_resuming_a_finished_run_trains_nothing(train, call_after_step):
    report = train(out="run")
    step_numbers = call_after_step(1, simulate_crash)
    assert train(out="run", resume=True) == report
    assert step_numbers == []
    with pytest.raises(DepthfuseError, match=r'another settings\["steps"\]'):
        train(out="run", resume=True, settings={"steps": 90})


def test_a_run_keeps_its_recipe_when_the_installed_one_changes(train, interrupt_run, monkeypatch):
    train(out="expected")
    interrupt_run(out="resumed")
    resolve = recipe_loader.resolve_extends
    monkeypatch.setattr(recipe_loader, "resolve_extends", lambda *args: resolve(*args) | {"learning_rate": 0.5})
    assert recipe_loader.load_recipe("fast").learning_rate == 0.5
    train(out="resumed", resume=True)
    assert_equal_weights("resumed", "expected")


@pytest.mark.parametrize("mode", ["cached", "live"])
def test_a_run_keeps_its_color_restorer_when_the_installed_one_changes(
    train, interrupt_run, tiny_settings, monkeypatch, tmp_path, mode
):
    color_settings = {"restore_color": True, "color_failure_probability": 0.5, "mode": mode}
    settings = tiny_settings | STEP_SETTINGS | color_settings
    train(out="expected", settings=settings)
    interrupt_run(out="resumed", settings=settings)
    monkeypatch.setattr(initialization, "PRETRAINED_WEIGHTS_PATH", tmp_path / "color_restorer.safetensors")
    monkeypatch.setenv("DEPTHFUSE_CACHE", str(tmp_path / "empty"))
    train(out="resumed", resume=True, settings=settings)
    assert_equal_weights("resumed", "expected")


def test_a_run_resumes_after_its_init_model_is_deleted(train, interrupt_run, tiny_settings):
    train(out="source", settings=tiny_settings | STEP_SETTINGS | {"tuned_blocks": 1})
    train(init="source", out="expected")  # the adapters are frozen, so no checkpoint holds them
    interrupt_run(init="source", out="resumed")
    shutil.rmtree("source")
    train(init="source", out="resumed", resume=True)
    assert_equal_weights("resumed", "expected")


def test_an_infinite_option_is_saved_and_can_be_repeated(train, interrupt_run):
    interrupt_run(max_depth=math.inf)
    assert train(max_depth=math.inf, resume=True)["training"]["steps_done"] == 9


def test_a_dataset_path_that_is_not_utf8_can_be_saved(train_few_steps):
    data = write_dataset(Path(os.fsdecode(b"caf\xe9"), "data"))
    with suppress_logging():  # pytest-xdist cannot transfer a captured message that contains this path
        report = train_few_steps(data)
    assert report["training"]["steps_done"] == 3


@pytest.mark.usefixtures("real_backbone", "pytorch_backend", "skip_validation")
@pytest.mark.parametrize(
    ("options", "subdirectory"), [({}, ""), ({"init": "indoor:estimator"}, ""), ({"estimator": "indoor"}, "estimator")]
)
def test_a_run_keeps_the_bundled_weights_that_it_started_with(monkeypatch, call_after_step, options, subdirectory):
    data = write_dataset(Path("rgb-only"), train_count=2, val_count=1, parts=("masks",))
    earlier_model = shutil.copytree(model_store.BUNDLED_DIRECTORY / "indoor-realtime", Path("earlier/indoor"))
    call_after_step(2, simulate_crash)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(model_store, "BUNDLED_DIRECTORY", earlier_model.parent)
        depthfuse.train(data, settings={"steps": 2, "tokens": 12, "batch_size": 2}, out="run", **options)
    assert Path("run/unfinished/stage.safetensors").exists()
    depthfuse.train(data, out="run", resume=True)
    weights = read_weights(Path("run", subdirectory))
    for name, expected in read_weights(earlier_model).items():
        if name.startswith(("backbone.", "depth_head.")):
            assert weights[name].equal(expected), name
    assert "borrowed/" not in json.dumps(read_config("run"))


@pytest.mark.parametrize(("version", "message"), [(2, "with depthfuse 0.7.0"), (99, "Upgrade depthfuse")])
def test_an_unsupported_run_format_is_refused_and_preserved(train, interrupt_run, version, message):
    interrupt_run(out="run")
    path = Path("run/unfinished/arguments.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": version}))
    with pytest.raises(DepthfuseError, match=message):
        train(out="run", resume=True)
    assert Path("run/unfinished/stage.safetensors").exists()


@pytest.mark.parametrize(
    ("saved_text", "renamed_text"),
    [
        ("weights/network.fusion", "weights/network.merge"),
        ("optimiser network.fusion", "optimiser network.merge"),
        ('"_warm_up"', '"warmup"'),
    ],
)
def test_a_checkpoint_with_a_renamed_key_is_refused(train, interrupt_run, saved_text, renamed_text):
    interrupt_run(out="run")
    path = Path("run/unfinished/stage.safetensors")
    with safe_open(path, "pt") as file:
        record = file.metadata()["record"].replace(saved_text, renamed_text)
    tensors = {key.replace(saved_text, renamed_text): tensor.clone() for key, tensor in load_file(path).items()}
    save_file(tensors, path, {"record": record})
    with pytest.raises(DepthfuseError, match="does not match this model"):
        train(out="run", resume=True)


def rewrite_as_released_checkpoint(path):
    """Remove what a checkpoint of 0.7.0 lacks: the checksum, and the description of the training images."""
    with safe_open(path, "pt") as file:
        record = file.metadata()["record"]
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items() if "domain.embeddings" not in key}
    save_file(tensors, path, {"record": record})


def test_a_checkpoint_without_a_domain_gives_a_model_without_one(train, interrupt_run, call_after_step):
    interrupt_run(out="run")
    path = Path("run/unfinished/stage.safetensors")
    assert "weights/network.domain.embeddings" in load_file(path)
    rewrite_as_released_checkpoint(path)
    call_after_step(4, simulate_crash)
    with pytest.raises(MemoryError):
        train(out="run", resume=True)
    train(out="run", resume=True)
    assert "domain.embeddings" not in read_weights("run")


@pytest.mark.parametrize(("has_checksum", "key_prefix"), [(True, "weights/"), (False, "random ")])
def test_a_checkpoint_with_zeroed_tensors_is_refused(train, interrupt_run, has_checksum, key_prefix):
    interrupt_run(out="run")
    path = Path("run/unfinished/stage.safetensors")
    if not has_checksum:
        rewrite_as_released_checkpoint(path)
    with safe_open(path, "pt") as file:
        header = file.metadata()
    tensors = {
        key: tensor * 0 if key.startswith(key_prefix) else tensor.clone() for key, tensor in load_file(path).items()
    }
    save_file(tensors, path, header)
    with pytest.raises(DepthfuseError, match="is corrupted"):
        train(out="run", resume=True)


def test_resume_deletes_none_of_the_users_files(train):
    for name in ("mine/report.html", "mine/unfinished/labels.json"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    with pytest.raises(DepthfuseError, match="in use"):
        train(out="mine", resume=True)
    assert Path("mine/unfinished/labels.json").exists()


def test_a_full_disk_preserves_the_last_checkpoint(train, call_after_step, monkeypatch):
    write_bytes = Path.write_bytes

    def write_half_and_fail(path, content):
        write_bytes(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    train(out="expected")
    with monkeypatch.context() as patch:
        step_numbers = call_after_step(5, lambda: patch.setattr(Path, "write_bytes", write_half_and_fail))
        with pytest.raises(OSError, match="No space"):
            train(out="resumed")
    train(out="resumed", resume=True)
    assert step_numbers == [1, 2, 3, 4, 5, 6, 4, 5, 6, 7, 8, 9]
    assert_equal_weights("resumed", "expected")


def test_a_killed_command_resumes_from_another_working_directory(train, data, tiny_settings, run_command, monkeypatch):
    relative_backbone = shutil.copytree(tiny_settings["backbone"], "backbone")
    flags = build_train_flags(tiny_settings | STEP_SETTINGS | {"backbone": relative_backbone})
    command = [sys.executable, "-c", KILLABLE_COMMAND, "train", data, *flags]
    assert subprocess.run(command, env={**os.environ, "KILL_AT_STEP": "7"}).returncode == -signal.SIGKILL
    expected = Path(train(out="expected")["model"]).resolve()
    resumed = Path("runs/train").resolve()
    monkeypatch.chdir(expected)
    result = run_command("train", data, "--resume", "--out", resumed, "--threads", 1, "--device", "cpu")
    assert result.exit_code == 0
    assert "Resuming after step 6" in result.stderr
    assert_equal_weights(resumed, expected)
    assert {path.name for path in resumed.iterdir()} == {path.name for path in expected.iterdir()}


def test_a_run_in_progress_cannot_be_resumed(train, call_after_step):
    def resume_concurrently():
        with pytest.raises(DepthfuseError, match="in progress"):
            train(resume=True)

    step_numbers = call_after_step(4, resume_concurrently)
    train()
    assert len(step_numbers) == 9


def test_a_run_is_not_resumed_on_other_frames(train, interrupt_run):
    interrupt_run()
    other_data = write_dataset(Path("other"), train_count=11)
    with pytest.raises(DepthfuseError, match="have changed"):
        depthfuse.train(other_data, out="runs/train", resume=True, device="cpu")
    with pytest.raises(DepthfuseError, match="no unfinished run on this data"):
        depthfuse.train(other_data, resume=True)
    assert train(resume=True)["training"]["steps_done"] == 9


def test_tensorboard_receives_the_loss(train):
    report = train(logger="tensorboard")
    (event,) = EventAccumulator(f"{report['model']}/logs/version_0").Reload().Scalars("train/loss")
    assert event.step == 9
    assert event.value == pytest.approx(report["training"]["loss"], abs=1e-3)
