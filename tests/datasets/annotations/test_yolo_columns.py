"""YOLO rows with keypoints or a confidence after the box, which must never be read as polygons."""

import pytest
from dataset_writers import ValidatedDataset, write_annotations, write_file, write_images

from depthfuse import DepthfuseError
from depthfuse.datasets.annotations.interface import ReaderOptions
from depthfuse.datasets.annotations.yolo import YoloFormat

BOX = "0 0.7 0.6 0.2 0.1"
POSE = f"{BOX} 0.62 0.57 0.78 0.57 0.78 0.63 0.62 0.63"
POSE_WITH_VISIBILITY = f"{BOX} 0.62 0.57 2 0.78 0.57 2 0.78 0.63 1 0 0 0"


def read_row(row, keypoint_shape=None):
    path = str(write_file("a.txt", row))
    options = ReaderOptions(keypoint_shape=keypoint_shape)
    YoloFormat().validate_files([path], options)
    (annotation,) = YoloFormat().create_source(path, options).read().annotations
    return annotation


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        pytest.param(POSE, r"keypoints.*kpt_shape: \[4, 2\]", id="keypoints"),
        pytest.param(f"{BOX} 0.7 0.58", r"keypoints.*kpt_shape: \[1, 2\]", id="one keypoint"),
        pytest.param("0 .5 .5 .4 .4 .3 .3 .7 .3 .7 .7 .3 .7", r"kpt_shape: \[4, 2\]", id="centered object"),
        pytest.param(POSE_WITH_VISIBILITY, r"keypoints.*kpt_shape: \[4, 3\]", id="visibility flags"),
        pytest.param(f"{BOX} 0.62 0.57 1 0.78 0.57 1", r"keypoints.*kpt_shape: \[2, 3\]", id="flags of 1"),
        pytest.param(f"{BOX} 0.62 0.57 0.9 0.78 0.57 0.2", r"keypoints.*kpt_shape: \[2, 3\]", id="keypoint scores"),
        pytest.param(f"{BOX} 0.87", "column 6, after its box: probably a confidence", id="confidence"),
        pytest.param(f"{BOX} 0.87 1", "a track id in column 7", id="confidence and track id"),
        pytest.param("0 0.1 0.1 0.9 0.1 0.5 0.9 0.87", "column 8, after its polygon", id="polygon and confidence"),
    ],
)
def test_undeclared_columns_are_named(row, expected_message):
    with pytest.raises(DepthfuseError, match=rf"a\.txt.*{expected_message}"):
        read_row(row)


@pytest.mark.parametrize(("row", "keypoint_shape"), [(POSE, (4, 2)), (POSE_WITH_VISIBILITY, (4, 3))])
def test_declared_keypoints_leave_only_the_box(row, keypoint_shape):
    annotation = read_row(row, keypoint_shape)
    assert annotation.box == pytest.approx((0.6, 0.55, 0.8, 0.65))
    assert not annotation.segmentation


def test_row_that_contradicts_kpt_shape_is_an_error():
    with pytest.raises(DepthfuseError, match=r"line 1 has 13 columns.*\[17, 3\]` have 56"):
        read_row(POSE, (17, 3))


def test_zero_keypoints_declare_polygons():
    assert read_row(POSE, (0, 2)).box == pytest.approx((0.2, 0.1, 0.78, 0.63))


def test_small_polygon_within_the_box_of_its_first_vertices_is_read():
    assert read_row("0 0.5 0.45 0.55 0.5 0.5 0.55 0.45 0.5").box == pytest.approx((0.45, 0.45, 0.55, 0.55))


def test_dataset_with_undeclared_keypoints_is_an_error():
    root = write_images("data", "images/{index}.png")
    write_annotations(root, "labels/{index}.txt", lambda index: POSE)
    assert "kpt_shape: [4, 2]" in ValidatedDataset(root).errors


def test_dataset_with_declared_keypoints_has_only_boxes():
    root = write_images("data", "images/{index}.png")
    write_annotations(root, "labels/{index}.txt", lambda index: POSE)
    write_file(root / "dataset.yaml", "kpt_shape: [4, 2]")
    assert ValidatedDataset(root).validation.tasks == ("detect",)


@pytest.mark.parametrize("split", ["train2017", "val2017"])
def test_real_polygons_are_not_taken_for_keypoints(real_data, split):
    paths = sorted(map(str, (real_data / "coco/labels" / split).iterdir()))
    YoloFormat().validate_files(paths, ReaderOptions())
