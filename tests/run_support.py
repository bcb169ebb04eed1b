"""Functions that inspect and interrupt training runs."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

# The command without validation. If KILL_AT_STEP is set, the process receives SIGKILL during the step after that one.
KILLABLE_COMMAND = """
import os, signal
from depthfuse.cli.main import main
from depthfuse.training import validation
from depthfuse.training.lr_schedulers import Scheduler

finish_step = Scheduler.finish_step

def kill_or_finish_step(scheduler):
    if str(scheduler.completed_steps) == os.getenv("KILL_AT_STEP"):
        os.kill(os.getpid(), signal.SIGKILL)
    finish_step(scheduler)

Scheduler.finish_step = kill_or_finish_step
validation.validate_model = lambda *_: None
main()
"""


def disable_graph_tracing(monkeypatch):
    """Make prediction and validation run in PyTorch, for as long as the patches of `monkeypatch` last."""
    monkeypatch.setattr("depthfuse.inference.backends.get_default_backend", lambda *_: "pytorch")
    monkeypatch.setattr("depthfuse.training.validation.build_graph_files", lambda *_, **__: None)


def simulate_crash():
    raise MemoryError


def read_config(model_directory):
    return json.loads(Path(model_directory, "config.json").read_text())


def read_weights(model_directory):
    return load_file(Path(model_directory, "model.safetensors"))


def assert_equal_weights(first_directory, second_directory):
    torch.testing.assert_close(read_weights(first_directory), read_weights(second_directory), rtol=0, atol=0)


def list_differing_weights(first_directory, second_directory):
    """Return the names of the tensors that differ between two models with the same architecture."""
    second_weights = read_weights(second_directory)
    return [name for name, tensor in read_weights(first_directory).items() if not tensor.equal(second_weights[name])]


def build_train_flags(settings):
    """Return the flags for a deterministic run on the synthetic scenes with `settings`."""
    return [
        *(f"--set={key}={value}" for key, value in settings.items()),
        "--depth-unit=mm",
        "--threads=1",
        "--device=cpu",
    ]
