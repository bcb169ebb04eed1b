"""A quick version of benchmarks/fuzz.py: each parser gives a result or a DepthfuseError for a mutated file."""

import sys
from pathlib import Path

import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

from fuzz_targets import TARGETS


@pytest.mark.parametrize("target_name", TARGETS)
def test_unmutated_samples_are_accepted(target_name):
    target = TARGETS[target_name]
    refused_names = [name for name, content in target.samples.items() if not target.run_parser(name, content)]
    assert refused_names == []


@pytest.mark.parametrize("target_name", TARGETS)
@settings(max_examples=25)
@given(random=st.randoms(use_true_random=False))
def test_mutated_sample_raises_no_other_exception(target_name, random):
    target = TARGETS[target_name]
    file_name, content = target.generate_input(random)
    note(f"{file_name}: {content!r}")
    target.run_parser(file_name, content)
