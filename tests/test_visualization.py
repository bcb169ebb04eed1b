"""The overlay of a prediction, and the preview of depth edges."""

from dataclasses import replace
from itertools import product

import cv2
import numpy as np
import pytest

from depthfuse import Bitmap, Box3D, Camera, DepthfuseError, DetectedObject, Prediction
from depthfuse.structures import Frame
from depthfuse.visualization import overlay as overlay_module
from depthfuse.visualization.colors import get_class_color
from depthfuse.visualization.drawing import render_text
from depthfuse.visualization.previews import draw_depth_edges

BLACK_IMAGE = np.zeros((480, 640, 3), np.uint8)
WALL_COLOR, FLOOR_COLOR, TABLE_COLOR, CUP_COLOR = (get_class_color(index) for index in range(4))
RED, BLUE = 0, 2  # channel indices


@pytest.fixture(scope="module")
def overlay():
    """Return the overlay of a wall at 4 m on the left, a table at 1 m on the right, and invalid depth at the top."""
    mask = np.zeros((480, 640), np.int32)
    mask[:, 320:] = 2
    depth_m = np.full((480, 640), 4, np.float32)
    depth_m[:, 320:] = 1
    depth_m[:40] = 0
    cup = DetectedObject("cup", class_id=7, score=0.9, box=(100, 200, 200, 300), distance_m=4.0)
    prediction = Prediction(mask, ["wall", "floor", "table"], [cup], ["cup"], depth_m, "measured", rgb=BLACK_IMAGE)
    return prediction.plot().astype(int)


def test_mask_is_blended_at_half_opacity(overlay):
    np.testing.assert_allclose(2 * overlay[400, [50, 600]], [WALL_COLOR, TABLE_COLOR], atol=1)


def test_box_has_the_color_of_its_class(overlay):
    assert tuple(overlay[250, 100]) == CUP_COLOR


@pytest.mark.parametrize(
    ("color", "expected"), [(WALL_COLOR, True), (FLOOR_COLOR, False), (TABLE_COLOR, True), (CUP_COLOR, True)]
)
def test_legend_lists_only_the_classes_that_occur(overlay, color, expected):
    legend = overlay[480:, :640]
    assert (legend == color).all(axis=2).any() == expected


def test_invalid_depth_is_black(overlay):
    assert tuple(overlay[10, 700]) == (0, 0, 0)


def test_near_depth_is_red_and_far_depth_is_blue(overlay):
    near_color = overlay[400, 1200]
    far_color = overlay[400, 700]
    assert near_color[RED] > near_color[BLUE]
    assert far_color[BLUE] > far_color[RED]


@pytest.mark.parametrize(
    ("depth_source", "expected"),
    [("estimated", ["1.00 m", "estimated depth", "4.00 m"]), ("relative", ["near", "relative depth", "far"])],
)
def test_colorbar_shows_meters_only_for_metric_depth(monkeypatch, depth_source, expected):
    texts = []

    def record_text(text):
        texts.append(text)
        return render_text(text)

    monkeypatch.setattr(overlay_module, "render_text", record_text)
    depth_m = np.float32([[1, 4]]).repeat(480, axis=0).repeat(320, axis=1)
    Prediction(None, None, None, None, depth_m, depth_source, rgb=BLACK_IMAGE).plot()
    assert texts == expected


@pytest.fixture(scope="module")
def edge_preview():
    """Return the preview of a depth discontinuity before column 300, and of a square of invalid depth."""
    depth_m = np.full((480, 640), 2, np.float32)
    depth_m[:, 300:] = 3
    depth_m[100:200, 50:150] = 0
    return np.asarray(draw_depth_edges(Frame(BLACK_IMAGE, depth_m)))


def test_edges_mark_discontinuities_but_not_invalid_depth(edge_preview):
    edge_columns = np.flatnonzero((edge_preview[..., RED] == 255).any(axis=0))
    assert edge_columns.tolist() == [299, 300]


def test_invalid_depth_is_blue_in_the_edge_preview(edge_preview):
    assert edge_preview[150, 100].argmax() == BLUE


def create_square(left, **fields):
    """Return an object with an instance mask of 100x100 pixels, in a box of twice that width."""
    mask = Bitmap(np.ones((100, 100), bool), left, 200)
    return DetectedObject("cup", 7, 0.9, (left, 200, left + 200, 300), has_instance_mask=True, mask=mask, **fields)


def plot_objects(*objects, rgb=BLACK_IMAGE, camera=None, **options):
    return Prediction(None, None, list(objects), ["cup"], None, None, rgb=rgb, camera=camera).plot(**options)


def test_instances_of_one_class_have_distinct_colors():
    image = plot_objects(create_square(0), create_square(300))
    assert len({tuple(color) for color in image[250, [50, 350, 600]]}) == 3


def test_instance_mask_has_a_white_outline():
    assert plot_objects(create_square(0))[250, 99:101].tolist() == [[255, 255, 255], [0, 0, 0]]


def test_instance_mask_is_resized_with_a_large_image():
    image = plot_objects(create_square(400), rgb=np.zeros((1920, 2560, 3), np.uint8))
    assert np.flatnonzero(image[125, :290].any(axis=1)).tolist() == list(range(200, 250))


def test_pixels_that_were_selected_in_a_box_are_not_drawn():
    assert not plot_objects(replace(create_square(0), has_instance_mask=False))[250, 50].any()


def test_legend_omits_a_class_that_instance_masks_cover():
    item = create_square(0)
    mask = item.mask.expand_to((480, 640)).astype(np.int32)
    legend = Prediction(mask, ["wall", "floor"], [item], ["cup"], None, None, rgb=BLACK_IMAGE).plot()[480:]
    assert not (legend == FLOOR_COLOR).all(axis=2).any()


def test_track_keeps_its_color_at_another_index():
    tracked = create_square(0, track_id=4)
    expected = plot_objects(tracked)[250, 50]
    np.testing.assert_array_equal(plot_objects(create_square(300), tracked)[250, 50], expected)


def test_caption_starts_with_the_track_id(monkeypatch):
    captions = []
    monkeypatch.setattr(overlay_module, "draw_caption", lambda *arguments: captions.append(arguments[3]))
    plot_objects(create_square(0, track_id=4, distance_m=1.5))
    assert captions == ["#4 cup 90% 1.50 m"]


def plot_box_3d(box_3d, camera):
    """Return whether each pixel below the caption of an object with `box_3d` is drawn."""
    item = DetectedObject("cup", 7, 0.9, (0, 0, 9, 9), box_3d=box_3d)
    is_drawn = plot_objects(item, camera=camera, boxes_3d=True)[:480].any(axis=2)
    is_drawn[:20] = False
    return is_drawn


@pytest.mark.parametrize("distortion", [(), (-0.3, 0.05, 0, 0)])
def test_wireframe_passes_through_the_projected_corners(distortion):
    rotation, _ = cv2.Rodrigues(np.array([0.2, 0.5, 0.1]))
    center_m = np.array([0.6, 0.2, 2.5])
    corners_m = np.array(list(product((-0.5, 0.5), (-0.3, 0.3), (-0.2, 0.2))))
    matrix = np.array([[500, 0, 320], [0, 500, 240], [0, 0, 1.0]])
    corners, _ = cv2.projectPoints(corners_m, rotation, center_m, matrix, np.array(distortion))
    columns, rows = np.rint(corners[:, 0].T).astype(int)
    is_drawn = plot_box_3d(Box3D(center_m, (1, 0.6, 0.4), rotation), Camera(500, 500, 320, 240, 640, 480, distortion))
    assert is_drawn[rows, columns].all()


def test_wireframe_omits_edges_behind_the_camera():
    box_3d = Box3D((0, 0, -2), (1, 1, 1), np.eye(3))
    assert not plot_box_3d(box_3d, Camera(500, 500, 320, 240, 640, 480)).any()


def test_wireframes_require_a_camera():
    with pytest.raises(DepthfuseError, match="Give `camera`"):
        plot_objects(boxes_3d=True)


def test_depth_panel_is_optional():
    depth_m = np.ones((480, 640), np.float32)
    prediction = Prediction(None, None, None, None, depth_m, "measured", rgb=BLACK_IMAGE)
    assert prediction.plot(depth_panel=False).shape[1] == 640
