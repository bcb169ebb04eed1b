"""Runs of two CPU processes on one machine."""

import json
import os
import signal
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
from run_support import KILLABLE_COMMAND, assert_equal_weights, build_train_flags
from scenes import write_dataset

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.training import distributed

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]

# Rank 0 works alone for longer than the rendezvous timeout. The ranks first wait for each other's imports.
LONG_STEP_SCRIPT = """
import datetime, pathlib, time
import lightning.fabric
from depthfuse.training import distributed

pathlib.Path(f"ready-{distributed.get_rank()}").touch()
while len(list(pathlib.Path().glob("ready-*"))) < 2:
    time.sleep(0.05)
distributed._RENDEZVOUS_TIMEOUT = datetime.timedelta(seconds=4)
with distributed.init_process_group():
    distributed.run_on_rank_zero(lambda: time.sleep(6))
"""


def test_torchrun_trains_one_model_and_scores_each_frame_once(tmp_path, tiny_settings):
    data = write_dataset(tmp_path / "data", train_count=16, val_count=5)
    flags = build_train_flags(tiny_settings | {"steps": 80, "views": 2})
    command = [*TORCHRUN, "--nproc-per-node=2", "-m", "depthfuse", "train", data, *flags, "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    scores = report["scores"]
    assert [path.name for path in Path("runs").iterdir()] == ["train"]
    assert report["training"]["processes"] == 2
    assert scores["frames"] == 5
    assert sum(row["pixels"] for row in scores["mask_classes"].values()) == 5 * 84 * 112
    assert scores["miou"] > 0.6
    single_process_scores = depthfuse.evaluate(report["model"], data, depth_unit="mm")
    for metric in ("miou", "ap50", "ap", "delta1", "rel"):
        assert scores[metric] == pytest.approx(single_process_scores[metric]), metric


def build_slurm_variables():
    """Return the variables that `srun -n 2` sets for both tasks on this machine, with an unused port."""
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        _, port = unused_socket.getsockname()
    return {
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_LOCALID": "0",
        "MASTER_PORT": str(port),
    }


def run_slurm_step(command, **variables):
    """Run `command` in two processes with the variables that srun sets, and return their exit codes."""
    environment = {**os.environ, **variables, **build_slurm_variables()}
    processes = [subprocess.Popen(command, env=environment | {"SLURM_PROCID": str(rank)}) for rank in range(2)]
    return [process.wait() for process in processes]


@pytest.mark.slow
def test_a_killed_slurm_run_resumes_to_the_same_weights(tmp_path, two_stream_settings):
    data = write_dataset(tmp_path / "data", train_count=12, val_count=3)
    flags = build_train_flags(two_stream_settings | {"steps": 6, "pretrain": False, "schedule": "plateau"})
    command = [sys.executable, "-c", KILLABLE_COMMAND, "train", data, "--recipe=schneider-nin1", *flags, "--resume"]
    assert run_slurm_step([*command, "--out=expected"]) == [0, 0]
    assert run_slurm_step([*command, "--out=resumed"], KILL_AT_STEP="4") == [-signal.SIGKILL] * 2
    assert run_slurm_step([*command, "--out=resumed"]) == [0, 0]
    assert_equal_weights("resumed", "expected")


def test_a_rendezvous_without_the_other_process_times_out(monkeypatch):
    variables = build_slurm_variables() | {"SLURM_PROCID": "0", "MASTER_ADDR": "127.0.0.1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(distributed, "_RENDEZVOUS_TIMEOUT", timedelta(seconds=0.2))
    with pytest.raises(DepthfuseError, match=r"could not connect to all 2 processes at 127\.0\.0\.1"):
        depthfuse.train("data")


@pytest.mark.slow
def test_a_long_step_on_rank_zero_does_not_time_out():
    assert run_slurm_step([sys.executable, "-c", LONG_STEP_SCRIPT]) == [0, 0]


@pytest.mark.parametrize(
    ("other_rank", "expected"),
    [(("node1", set(range(8))), 4), (("node1", set(range(8, 16))), 8), (("node2", set(range(8))), 8)],
    ids=["unbound", "bound", "other machine"],
)
def test_slurm_ranks_divide_only_the_cpus_that_they_share(monkeypatch, other_rank, expected):
    for name, value in {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(socket, "gethostname", lambda: "node1")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(distributed, "get_cpu_count", lambda: 8)
    monkeypatch.setattr(distributed, "all_gather_objects", lambda value: [value, other_rank])
    assert distributed.select_thread_count(None) == expected
