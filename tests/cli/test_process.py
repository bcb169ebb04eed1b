"""The commands under termination signals, and with standard streams that are closed or full."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import get_args

import av
import pytest
from scenes import generate_scene, save_image

from depthfuse.cli.output import PredictionPrinter
from depthfuse.cli.process import interrupt_on_termination
from depthfuse.options.choices import OutputKind

COMMAND = [sys.executable, "-m", "depthfuse"]


@pytest.fixture
def run_predict(run_command, trained_model_directory, monkeypatch):
    """Return a function that predicts three images, and optionally receives a signal after the first."""
    for index in range(3):
        scene = generate_scene(index)
        save_image(Path(f"images/{index}.png"), scene.rgb)
        save_image(Path(f"depth/{index}.png"), scene.depth_mm)
    flags = ["--depth=depth", "--depth-unit=mm", "--camera=60", "--out=out", f"--only={','.join(get_args(OutputKind))}"]

    def run_until_signal(signal_number=None):
        with monkeypatch.context() as patch:
            if signal_number is not None:
                patch.setattr(PredictionPrinter, "add_result", lambda *_: signal.raise_signal(signal_number))
            return run_command("predict", "images", "--model", trained_model_directory, *flags)

    return run_until_signal


def test_sigterm_completes_the_video(run_predict):
    run_predict(signal.SIGTERM)
    with av.open("out/overlay.mp4") as container:
        assert len(list(container.decode(video=0))) == 1


def test_sigterm_completes_the_coco_files(run_predict):
    run_predict(signal.SIGTERM)
    documents = [json.loads(path.read_text()) for path in sorted(Path("out").glob("coco*.json"))]
    assert [type(document) for document in documents] == [dict, list]


def test_a_terminated_prediction_can_be_repeated(run_predict):
    assert run_predict(signal.SIGTERM).exit_code == 143
    assert run_predict().exit_code == 0


@pytest.mark.parametrize(("handler", "expected_exit_code"), [(signal.SIG_DFL, 129), (signal.SIG_IGN, 0)])
def test_sighup_stops_a_command_except_under_nohup(handler, expected_exit_code):
    previous_handler = signal.signal(signal.SIGHUP, handler)
    try:
        with pytest.raises(SystemExit) as exit_info, interrupt_on_termination():
            signal.raise_signal(signal.SIGHUP)
            sys.exit(0)
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert exit_info.value.code == expected_exit_code


def run_with_redirection(redirection, *arguments):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_closed_stdout_is_no_error():
    process = run_with_redirection(">&-", "--version")
    assert (process.returncode, process.stderr) == (0, "")


def test_a_pipe_without_a_reader_is_no_error():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor) as pipe:
        process = subprocess.run([*COMMAND, "--version"], stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def test_an_error_with_a_closed_stderr_is_not_printed_on_stdout():
    process = run_with_redirection("2>&-", "recipes", "missing")
    assert (process.returncode, process.stdout) == (2, "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="requires /dev/full")
def test_a_full_stdout_is_reported_in_one_line():
    process = run_with_redirection(">/dev/full", "--version")
    (message,) = process.stderr.splitlines()
    assert "No space left on device" in message
    assert process.returncode == 2
