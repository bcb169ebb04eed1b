"""An interrupted command does not block its output directory, and no file in one is deleted or overwritten."""

import errno
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.config.input_paths import find_input_paths
from depthfuse.io.files import create_output_directory
from depthfuse.options.commands import PredictFilesOptions
from depthfuse.options.training_commands import TrainOptions

OUT = Path("out")
# The forked process outlives the killed one, until its stdin is closed.
KILLED_PROGRAM = """
import os, signal
from depthfuse.io.files import create_output_directory
with create_output_directory("out", "predict") as directory:
    (directory / "result").write_text("killed")
    reader, writer = os.pipe()
    if os.fork() == 0:
        os.write(writer, b"1")
        os.read(0, 1)
        os._exit(0)
    os.read(reader, 1)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def interrupt_command(content="interrupted", error_type=KeyboardInterrupt):
    with suppress(error_type), create_output_directory(OUT, "eval"):
        if content:
            (OUT / "result").write_text(content)
        raise error_type


def finish_command(input_paths=()):
    with create_output_directory(OUT, "eval", input_paths):
        (OUT / "result").write_text("finished")


def read_files():
    return {path.relative_to(OUT).as_posix(): path.read_text() for path in OUT.rglob("*") if path.is_file()}


def test_a_killed_command_and_its_forked_process_do_not_block_the_directory():
    with subprocess.Popen([sys.executable, "-c", KILLED_PROGRAM], stdin=subprocess.PIPE) as process:
        assert process.wait() == -signal.SIGKILL
        finish_command()
    assert read_files() == {"result": "finished", "interrupted/result": "killed"}


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, SystemExit, DepthfuseError, OSError])
def test_the_files_of_a_failed_command_and_of_the_user_are_moved(error_type):
    interrupt_command(error_type=error_type)
    (OUT / "result").write_text("edited")
    (OUT / "notes").write_text("added")
    finish_command()
    assert read_files() == {"result": "finished", "interrupted/result": "edited", "interrupted/notes": "added"}


def test_each_interruption_has_its_own_backup():
    interrupt_command("first")
    interrupt_command("second")
    finish_command()
    assert read_files() == {"result": "finished", "interrupted/result": "first", "interrupted-2/result": "second"}


def test_a_command_that_writes_nothing_leaves_no_marker():
    OUT.mkdir()
    interrupt_command(content=None)
    assert list(OUT.iterdir()) == []


def test_a_command_that_writes_nothing_restores_the_interrupted_output():
    interrupt_command()
    with pytest.raises(DepthfuseError, match="typo"):
        depthfuse.train("typo", out=OUT)
    assert read_files() == {"result": "interrupted", ".running/lock": ""}


def test_an_empty_marker_does_not_block_the_directory():
    (OUT / ".running").mkdir(parents=True)
    finish_command()
    assert read_files() == {"result": "finished"}


def test_predict_does_not_move_its_own_input():
    interrupt_command()
    Image.fromarray(np.zeros((48, 64, 3), np.uint8)).save(OUT / "overlay.jpg")
    with pytest.raises(DepthfuseError, match=r"cannot be moved.*overlay\.jpg"):
        depthfuse.predict_files(OUT / "overlay.jpg", out=OUT)
    assert (OUT / "overlay.jpg").exists()


@pytest.mark.parametrize(("link", "target"), [("link", "out/result"), ("out/link", "../elsewhere")])
def test_an_input_that_is_a_symbolic_link_is_not_broken(link, target):
    interrupt_command()
    Path(link).symlink_to(target)
    with pytest.raises(DepthfuseError, match="cannot be moved"):
        finish_command([Path(link)])


def test_the_input_paths_include_models_but_no_bundled_name():
    for name in ("data", "base", "dinov2", "indoor", "train"):
        Path(name).mkdir()
    options = TrainOptions(["data"], init=["base:depth"], estimator="indoor", settings={"backbone": "dinov2"})
    assert set(find_input_paths(options)) == {Path("data"), Path("base"), Path("dinov2")}


def test_a_webcam_has_no_input_path():
    assert list(find_input_paths(PredictFilesOptions(0))) == []


def test_an_unfinished_run_is_not_moved():
    interrupt_command()
    (OUT / "unfinished").mkdir()
    (OUT / "unfinished/arguments.json").touch()
    with pytest.raises(DepthfuseError, match="--resume"):
        finish_command()


def test_a_finished_result_is_not_overwritten():
    interrupt_command()
    finish_command()
    with pytest.raises(DepthfuseError, match="is not overwritten"):
        finish_command()


def test_two_running_commands_never_share_a_directory():
    with create_output_directory(OUT, "eval"):
        for _ in range(2):  # a refusal must not release the lock
            with pytest.raises(DepthfuseError, match="in use by a running command"):
                finish_command()


def test_a_file_system_without_locks_is_usable(monkeypatch):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented")))
    finish_command()
    assert read_files() == {"result": "finished"}
