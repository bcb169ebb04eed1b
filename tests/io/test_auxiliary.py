"""Infrared and optical flow: their file formats, and their alignment with the image."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image
from scenes import save_image

from depthfuse import DepthfuseError
from depthfuse.config.input_grid import CNN_GRID
from depthfuse.io.auxiliary import read_auxiliary_input
from depthfuse.io.frames import FrameReadOptions, read_frame
from depthfuse.structures import Frame
from depthfuse.training.augmentation import AugmentationParams, build_sample

FLOW = np.random.default_rng(0).integers(-640, 640, (6, 8, 2)).astype(np.float32) / 64
INTENSITIES = np.arange(48, dtype=np.uint16).reshape(6, 8)


@pytest.mark.parametrize("name", ["flow.flo", "flow.png", "flow.npy"])
def test_each_flow_format_gives_the_same_vectors(name):
    is_valid = np.ones((6, 8, 1))
    is_valid[0, 0] = 0
    expected = np.where(is_valid, FLOW, np.nan)
    cv2.writeOpticalFlow("flow.flo", np.where(is_valid, FLOW, 1e10).astype(np.float32))
    cv2.imwrite("flow.png", np.dstack([FLOW * 64 + 2**15, is_valid]).astype(np.uint16)[..., ::-1])
    np.save("flow.npy", expected)
    np.testing.assert_array_equal(read_auxiliary_input(name, "flow", name), expected)


def test_infrared_keeps_its_16_bits():
    path = save_image(Path("infrared.png"), 1000 * INTENSITIES)
    np.testing.assert_array_equal(read_auxiliary_input(path, "infrared", ""), 1000 * INTENSITIES[..., None])


@pytest.mark.parametrize(("name", "channel_count"), [("a.png", 2), ("a.png", 3), ("a.png", 4), ("a.bmp", 3)])
def test_grayscale_with_repeated_channels_has_one_channel(name, channel_count):
    path = save_image(Path(name), np.dstack([INTENSITIES.astype(np.uint8)] * channel_count))
    np.testing.assert_array_equal(read_auxiliary_input(path, "infrared", ""), INTENSITIES[..., None])


@pytest.mark.parametrize("end", [0, -4])
def test_truncated_flo_file_is_rejected(end):
    cv2.writeOpticalFlow("complete.flo", FLOW)
    Path("truncated.flo").write_bytes(Path("complete.flo").read_bytes()[:end])
    with pytest.raises(DepthfuseError, match=r"truncated\.flo is truncated"):
        read_auxiliary_input("truncated.flo", "flow", "truncated.flo")


def test_visualization_of_flow_is_rejected():
    path = save_image(Path("preview.png"), np.zeros((6, 8, 3), np.uint8))
    with pytest.raises(DepthfuseError, match=r"preview\.png.*not optical flow"):
        read_auxiliary_input(path, "flow", path.name)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_flow_vectors_follow_the_image_orientation_and_size(orientation):
    # The flow, at half the resolution, points from the red pixel to the green one.
    rgb = np.zeros((12, 16, 3), np.uint8)
    rgb[2, 2, 0] = 255
    rgb[6, 12, 1] = 255
    flow = np.zeros((6, 8, 2), np.float32)
    flow[1, 1] = (5, 2)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = save_image(Path("image.png"), rgb, exif=exif)

    frame = read_frame(path, options=FrameReadOptions(modality="flow"), auxiliary_input=flow)

    start_y, start_x = np.argwhere(frame.rgb[..., 0])[0]
    end_y, end_x = np.argwhere(frame.rgb[..., 1])[0]
    assert frame.auxiliary_input[start_y, start_x].tolist() == [end_x - start_x, end_y - start_y]


def augment_constant_input(is_flow):
    """Return a constant (3, 2) input after a flip and a zoom by 2, in a crop that extends outside the image."""
    frame = Frame(np.zeros((64, 64, 3), np.uint8), auxiliary_input=np.tile(np.float32([3, 2]), (64, 64, 1)))
    view = AugmentationParams(-8, 0, 32, 32, flip=True)
    return build_sample(frame, view, (2, 2), CNN_GRID, is_flow)["auxiliary_input"]


@pytest.mark.parametrize(("is_flow", "expected"), [(True, [-6, 4]), (False, [3, 2])])
def test_flip_and_zoom_change_the_values_of_flow_only(is_flow, expected):
    assert augment_constant_input(is_flow)[:, 0, 0].tolist() == expected


@pytest.mark.parametrize("is_flow", [True, False])
def test_auxiliary_input_is_nan_outside_the_image(is_flow):
    assert augment_constant_input(is_flow)[:, :, 48:].isnan().all()
