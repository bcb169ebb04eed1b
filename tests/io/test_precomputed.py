"""Depth maps and region proposals that another tool has written."""

from pathlib import Path

import numpy as np
import pytest
from scenes import save_image

from depthfuse import DepthfuseError
from depthfuse.io.precomputed import PrecomputedFiles, read_precomputed_depth, read_proposals
from depthfuse.structures import Frame

FRAME = Frame(np.zeros((100, 200, 3), np.uint8), name="a.jpg")


def test_depth_map_is_normalized_to_a_median_of_1():
    values = np.array([[0, 10, 20, 80]] * 2)
    assert read_precomputed_depth(values, "depth", FRAME)[0].tolist() == [0, 0.5, 1, 4]


def test_inverse_depth_is_clamped_and_inverted():
    path = save_image(Path("a.png"), np.array([[0, 50, 50, 200]] * 2, np.uint8))
    np.testing.assert_allclose(read_precomputed_depth(path, "inverse", FRAME)[0], [25, 1, 1, 0.25])


def test_non_finite_values_in_a_batch_of_one_are_invalid():
    values = np.array([[[np.nan, np.inf, 2, 2]] * 2])
    assert read_precomputed_depth(values, "inverse", FRAME)[0].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.ones((8, 8)), "aspect ratios differ"),
        (np.zeros((4, 8)), "no value above 0"),
        (np.arange(96, dtype=np.uint8).reshape(4, 8, 3), "color image"),
    ],
)
def test_invalid_depth_map_is_rejected(values, message):
    with pytest.raises(DepthfuseError, match=message):
        read_precomputed_depth(values, "depth", FRAME)


@pytest.mark.parametrize(
    "text",
    [
        "10 20 110.5 90\n0 0 200 100",
        "\ufeffx1,y1,x2,y2\r\n10,20,110.5,90\r\n,,,\r\n0,0,200,100\r\n",
        '# by score\n"0";"0";"201";"100";"0.1"\n10;20;110.5;90;0.9\n5;5;5;9;0.5\n',
        "1.0e+01\t20\t110.5\t90\n\n0\t0\t200\t100",
        "note, y1, X1, y2, x2\nthe first, 20, 10, 90, 110.5\nall, 0, 0, 100, 200",
    ],
)
def test_each_table_format_gives_the_same_proposals(text):
    Path("a.txt").write_text(text, encoding="utf-8")
    assert read_proposals("a.txt", FRAME).tolist() == [[10, 20, 110.5, 90], [0, 0, 200, 100]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("10;20;110,5;90", "line 1 .* decimal point"),
        ("10 20 30 40\n10 20 30", "line 2"),
        ("x,y,w,h\n1,2,3,4", "line 1 has a value that is not a number"),
        ("50 50 20 20", "width, height"),
        ("0.1 0.1 0.5 0.5", "normalized coordinates"),
        ("0 0 640 480", "far outside a.jpg"),
        ("0 0 nan 4", "four or five finite"),
    ],
)
def test_invalid_proposals_are_rejected(text, message):
    Path("a.txt").write_text(text)
    with pytest.raises(DepthfuseError, match=message):
        read_proposals("a.txt", FRAME)


@pytest.fixture
def files(tmp_path):
    for name in ("train/0.npy", "val/0.npy", "Kitchen_depth.npy", "b.jpg.npy", "train/only.npy"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return PrecomputedFiles(tmp_path, {".npy"})


@pytest.mark.parametrize(
    ("image_path", "expected"),
    [
        ("images/val/0.png", "val/0.npy"),
        ("images/train/0.png", "train/0.npy"),
        ("kitchen.jpg", "Kitchen_depth.npy"),
        ("b.jpg", "b.jpg.npy"),
        ("train/only.png", "train/only.npy"),
    ],
)
def test_file_is_selected_by_name_and_then_by_directory(files, image_path, expected):
    assert files.find_file(image_path) == files.path / expected


@pytest.mark.parametrize(
    ("image_path", "message"),
    [("test/0.png", "both named like"), ("c.png", "no file named"), ("val/only.png", "directory of another split")],
)
def test_missing_or_ambiguous_file_is_rejected(files, image_path, message):
    with pytest.raises(DepthfuseError, match=message):
        files.find_file(image_path)


@pytest.mark.parametrize(("image_path", "message"), [("val/only.png", "another split"), ("only.png", "matches both")])
def test_one_file_is_not_used_for_two_images(files, image_path, message):
    files.find_file("train/only.png")
    with pytest.raises(DepthfuseError, match=message):
        files.find_file(image_path)
