"""Which run `--resume` selects, and when it refuses. The runs are only opened, and train nothing."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from scenes import write_dataset

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.io.calibration import read_calibration
from depthfuse.options.training_commands import TrainOptions
from depthfuse.training.run_directory import open_run


@pytest.fixture
def data():
    return write_dataset(Path("data"), train_count=2, val_count=1)


def finish_run(data, **options):
    """Open and close a run, and return it."""
    with open_run("train", TrainOptions(data, **options, given_names=frozenset(options))) as run:
        return run


def interrupt_run(data, **options):
    with pytest.raises(KeyboardInterrupt), open_run("train", TrainOptions(data, **options)):
        raise KeyboardInterrupt


def edit_arguments(directory, **entries):
    path = Path(directory, "unfinished/arguments.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


@pytest.mark.parametrize(
    ("name", "saved_value", "default"),
    [("seed", 3, 0), ("recipe", "accurate", "fast"), ("depth_source", "none", "auto"), ("train_split", "all", "train")],
)
class TestOptionThatEqualsItsDefault:
    def test_it_conflicts_in_python(self, data, name, saved_value, default):
        interrupt_run(data, **{name: saved_value})
        with pytest.raises(DepthfuseError, match=f"has another `{name}`"):
            depthfuse.train(data, resume=True, **{name: default})

    def test_it_conflicts_in_the_command(self, data, run_command, name, saved_value, default):
        interrupt_run(data, **{name: saved_value})
        flag = "--" + name.replace("_", "-")
        assert f"has another {flag}" in run_command("train", data, "--resume", flag, default).stderr


def test_omitted_options_are_restored(data):
    interrupt_run(data, seed=3, epochs=7)
    options = finish_run(data, resume=True, epochs=None).options
    assert options.seed == 3
    assert options.epochs == 7


def replace_one_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def move_first_box(path):
    document = json.loads(path.read_text())
    document["annotations"][0]["bbox"][0] += 1
    path.write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("pattern", "change"),
    [
        ("images/train/*", replace_one_byte),
        ("images/val/*", replace_one_byte),
        ("images/train/*", Path.unlink),
        ("images/train/*", lambda path: shutil.copy(path, path.with_stem("added"))),
        ("depth/train/*", replace_one_byte),
        ("masks/train/*", replace_one_byte),
        ("annotations/train.json", move_first_box),
        ("classes.txt", lambda path: path.write_text(path.read_text().upper())),
    ],
)
def test_a_finished_run_is_refused_after_its_data_changed(data, pattern, change):
    finish_run(data, out="run")
    change(min(data.glob(pattern)))
    with pytest.raises(DepthfuseError, match="finished run on other data"):
        finish_run(data, out="run", resume=True)


def test_a_finished_run_accepts_a_copy_of_its_data(data):
    finish_run(data, out="run")
    assert finish_run(shutil.copytree(data, "copy", copy_function=shutil.copyfile), out="run", resume=True).is_finished


def test_a_finished_run_ignores_a_split_that_it_did_not_use(data):
    finish_run(data, out="run")
    shutil.copytree(data / "images/val", data / "images/test")
    assert finish_run(data, out="run", resume=True).is_finished


def test_a_finished_run_accepts_the_annotations_that_it_was_resumed_with(data):
    interrupt_run(data, out="run")
    move_first_box(data / "annotations/train.json")
    finish_run(data, out="run", resume=True)
    assert finish_run(data, out="run", resume=True).is_finished


@pytest.mark.parametrize("entries", [{"format_version": 99}, {"format_version": "cut"}, {"arguments": {}}])
def test_an_unreadable_run_does_not_block_the_others(data, entries):
    interrupt_run(data, out="runs/train")
    interrupt_run(data, out="runs/train-2")
    edit_arguments("runs/train-2", **entries)
    assert finish_run(data, resume=True).directory == Path("runs/train")


@pytest.mark.parametrize("is_repeated", [False, True])
def test_an_earlier_run_keeps_its_hub_ids_without_a_prefix(data, is_repeated):
    options = {"init": "acme/line3:depth", "settings": {"backbone": "acme/dinov2-tuned"}}
    interrupt_run(data, out="run", **options)
    edit_arguments("run", format_version=3)
    run = finish_run(data, out="run", resume=True, **(options if is_repeated else {}))
    assert run.options.init == ["hf:acme/line3:depth"]
    assert run.options.settings == {"backbone": "hf:acme/dinov2-tuned"}


def test_a_camera_object_is_restored_with_its_distortion(data):
    camera = depthfuse.Camera(fx=100, fy=110, cx=56, cy=42, width=112, height=84, distortion=(0.1, 0.0, 0.0, 0.0))
    interrupt_run(data, camera=camera)
    restored = finish_run(data, camera=camera, resume=True).options.camera
    assert read_calibration(restored) == read_calibration(camera)


def test_a_run_that_was_killed_before_it_saved_its_options_does_not_block_its_directory(data):
    for name in ("run/unfinished/lock", "run/.running/lock"):
        Path(name).parent.mkdir(parents=True)
        Path(name).touch()
    finish_run(data, out="run")
    assert [path.name for path in Path("run").iterdir()] == ["arguments.json"]


def test_a_run_that_is_rejected_after_it_wrote_a_file_does_not_block_its_directory(data):
    with suppress(DepthfuseError), open_run("train", TrainOptions(data, out="run")):
        Path("run/logs").mkdir()
        raise DepthfuseError
    finish_run(data, out="run")
    assert Path("run/interrupted/logs").exists()


def test_a_resumed_run_that_has_finished_is_not_moved(data):
    interrupt_run(data, out="run")
    finish_run(data, out="run", resume=True)
    with pytest.raises(DepthfuseError, match="is not overwritten"):
        finish_run(data, out="run")
