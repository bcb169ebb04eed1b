"""dataset.yaml as the explicit description of a directory layout."""

import re

import numpy as np
import pytest
from dataset_writers import ValidatedDataset, write_file, write_images


@pytest.fixture
def external_yaml():
    write_images("data", "cam/f{index}.png", "range/f{index}.png")
    content = "path: ../data\nimages: cam\ndepth: range\ndepth_unit: 1/5000m\nmax_depth: 0.6\n"
    return write_file("config/tum.yaml", content)


def test_yaml_file_outside_the_dataset_is_applied(external_yaml):
    depth_m = ValidatedDataset(external_yaml).read_frame("f0").depth_m
    assert np.unique(depth_m).tolist() == pytest.approx([0, 0.2, 0.5])


def test_depth_unit_option_overrides_the_yaml_file(external_yaml):
    depth_m = ValidatedDataset(external_yaml, unit="0.1mm").read_frame("f0").depth_m
    assert np.unique(depth_m).tolist() == pytest.approx([0.1, 0.25, 0.4])


def test_numeric_depth_unit_is_the_meters_per_step():
    root = write_images("data", "rgb/f{index}.png", "depth/f{index}.png")
    write_file(root / "dataset.yaml", "depth_unit: 0.0005")
    assert ValidatedDataset(root, unit=None).read_frame("f0").depth_m.max() == pytest.approx(2)


def test_aligned_key_reaches_the_depth_format():
    root = write_images("data", "rgb/f{index}.png", "depth/f{index}.png")
    write_file(root / "dataset.yaml", "aligned: true")
    assert ValidatedDataset(root).dataset.depth_format.is_aligned


def test_aliases_that_expand_exponentially_are_refused():
    root = write_images("data", "rgb/f{index}.png")
    lines = [f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]" for level in range(1, 12)]
    write_file(root / "data.yaml", "\n".join(["a0: &a0 [1]", *lines, "names: [a]", "train: *a11"]))
    assert "data.yaml" in ValidatedDataset(root).errors


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("depth_scale: 1000", "differs between tools"),
        ("depth_unti: mm", "Did you mean depth_unit"),
        ("depth_unit: inf", "not a depth unit"),
        ("max_depth: inf", "finite"),
        ("aligned: false", "calibration file"),
        ("val: a\nvalid: b", "duplicate key 'val'"),
        ("depth_unit: 1000", "Give 1/1000m"),
        ("depth: missing", "matches no such files"),
        ("val: missing.txt", "does not exist"),
        ("void: 1\nvoid: 2", "duplicate key 'void'"),
        ("min_depth: 5\nmax_depth: 1", "minimum < maximum"),
        ("names: [a, b]\nnc: 3", "nc: 3, but 2 names"),
        ("images: [rgb", "is not valid YAML"),
        ("- rgb", "key: value"),
    ],
)
def test_invalid_dataset_yaml_is_reported(content, expected_message):
    root = write_images("data", "rgb/f{index}.png", "depth/f{index}.png")
    write_file(root / "dataset.yaml", content)
    assert re.search(rf"dataset\.yaml.*{expected_message}", ValidatedDataset(root).errors)
