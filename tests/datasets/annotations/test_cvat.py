"""Files in the format "CVAT for images"."""

import re

import numpy as np
import pytest
from dataset_writers import HEIGHT, WIDTH, ValidatedDataset, write_file, write_images

from depthfuse import DepthfuseError
from depthfuse.datasets.annotations.cvat import CvatFormat
from depthfuse.datasets.annotations.rasterize import rasterize_mask

CLASS_IDS = {"background": 0, "cup": 1, "tray": 2}
BOX = '<box label="cup" xtl="30" ytl="30" xbr="70" ybr="38" {}/>'


def write_cvat(path, shapes_by_image):
    """Write a file with an <image> for each key of `shapes_by_image`, which is the text of its attributes."""
    size = f'width="{WIDTH}" height="{HEIGHT}"'
    images = [f"<image {attributes} {size}>{shapes}</image>" for attributes, shapes in shapes_by_image.items()]
    return write_file(path, f"<annotations><version>1.1</version>{''.join(images)}</annotations>")


def read_shapes(shapes):
    path = write_cvat("annotations.xml", {'name="a.png"': shapes})
    return CvatFormat().read_index(str(path)).sources[0].read()


@pytest.mark.parametrize(
    ("shapes", "expected_box"),
    [
        pytest.param(BOX.format(""), [30, 30, 70, 38], id="box"),
        pytest.param(BOX.format('rotation="90.00"'), [46, 14, 54, 54], id="rotated box"),
        pytest.param('<polygon label="cup" points="10,10;50.5,10;10,40"/>', [10, 10, 50.5, 40], id="polygon"),
        pytest.param(
            '<ellipse label="cup" cx="50" cy="40" rx="20" ry="5" rotation="90"/>', [45, 20, 55, 60], id="oval"
        ),
        pytest.param(
            BOX.format('group_id="2"') + BOX.format('group_id="2" rotation="90"'), [30, 14, 70, 54], id="group"
        ),
        pytest.param('<tag label="indoors"/>' + BOX.format(""), [30, 30, 70, 38], id="tag"),
    ],
)
def test_shapes_give_one_box(shapes, expected_box):
    (annotation,) = read_shapes(shapes).annotations
    assert annotation.box == pytest.approx(expected_box)


def test_mask_runs_are_in_row_major_order():
    annotations = read_shapes('<mask label="cup" rle="5, 3, 3, 1" left="10" top="20" width="4" height="3"/>')
    expected_mask = np.zeros((HEIGHT, WIDTH))
    expected_mask[20:23, 10:14] = [[0, 0, 0, 0], [0, 1, 1, 1], [0, 0, 0, 1]]
    np.testing.assert_array_equal(rasterize_mask(annotations, (HEIGHT, WIDTH), CLASS_IDS), expected_mask)


@pytest.mark.parametrize(("tray_z_order", "expected_name"), [(0, "cup"), (1, "tray")])
def test_higher_z_order_or_else_smaller_shape_is_on_top(tray_z_order, expected_name):
    cup = '<polygon label="cup" points="10,10;20,10;10,20" z_order="0"/>'
    tray = f'<polygon label="tray" points="0,0;80,0;0,80" z_order="{tray_z_order}"/>'
    assert rasterize_mask(read_shapes(cup + tray), (HEIGHT, WIDTH), CLASS_IDS)[12, 12] == CLASS_IDS[expected_name]


@pytest.mark.parametrize(
    ("shapes", "expected_message"),
    [
        ('<box label="cup" xtl="1"/>', "a <box> lacks its ytl"),
        ('<polygon label="cup" points="1,2;3"/>', "three x,y pairs"),
        ('<spline label="cup"/>', "<spline> is unknown"),
    ],
)
def test_invalid_shape_is_reported_with_its_image(shapes, expected_message):
    with pytest.raises(DepthfuseError, match=rf"annotations\.xml is invalid for a\.png.*{re.escape(expected_message)}"):
        read_shapes(shapes)


def test_subsets_of_a_project_may_repeat_an_image_name():
    root = write_images("data", "images/{split}/a.png", frames=[("Train", 0), ("Validation", 1)])
    shapes_by_image = {'name="a.png" subset="Train"': BOX.format(""), 'name="a.png" subset="Validation"': ""}
    write_cvat(root / "annotations.xml", shapes_by_image)
    result = ValidatedDataset(root)
    splits = [sample.split for sample in result.dataset.samples]
    box_counts = [len(frame.boxes.class_indices) for frame in result.read_frames()]
    assert dict(zip(splits, box_counts, strict=True)) == {"train": 1, "val": 0}
