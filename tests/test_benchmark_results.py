"""A benchmark reuses a result only for the same code, arguments and weights."""

import sys
from itertools import count
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import result_cache


@pytest.fixture
def get_run_number(monkeypatch):
    """Return a function that runs a benchmark, whose result is the number of times that it has been computed."""
    for path in (Path("package/network.py"), Path("model/model.safetensors")):
        path.parent.mkdir()
        path.write_text("first")
    monkeypatch.setattr(result_cache, "PACKAGE_DIRECTORY", Path("package"))
    run_numbers = count(1)

    def compute_result():
        Path("out").mkdir()
        return next(run_numbers)

    return lambda *flags: result_cache.get_or_compute_result(Path("out"), flags, [Path("model")], compute_result)


def test_a_current_result_is_reused(get_run_number):
    assert [get_run_number(), get_run_number()] == [1, 1]


def test_other_arguments_are_computed_again(get_run_number):
    assert [get_run_number("--seed=0"), get_run_number("--seed=1")] == [1, 2]


@pytest.mark.parametrize("changed_path", ["package/network.py", "model/model.safetensors"])
def test_other_code_or_weights_are_computed_again(get_run_number, changed_path):
    get_run_number()
    Path(changed_path).write_text("second")
    assert get_run_number() == 2
