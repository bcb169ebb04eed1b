"""Image decoding, and the alignment of depth and intrinsics with the image."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from scenes import generate_scene, save_image

from depthfuse import Camera, DepthfuseError
from depthfuse.io.frames import FrameReadOptions, read_frame


@pytest.fixture(params=range(1, 9))
def orientation(request):
    return request.param


@pytest.fixture
def exif_frame(orientation):
    """Return a frame from "image.png" with an EXIF orientation. One pixel is white, near, and the principal point."""
    rgb = np.zeros((6, 10, 3), np.uint8)
    rgb[1, 2] = 255
    depth_mm = np.full((6, 10), 3000, np.uint16)
    depth_mm[1, 2] = 1000
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = save_image(Path("image.png"), rgb, exif=exif)
    return read_frame(path, depth_mm, FrameReadOptions(camera=Camera(20, 30, 2, 1, 10, 6)))


def test_exif_orientation_is_applied_as_in_pillow(exif_frame):
    with Image.open("image.png") as image:
        np.testing.assert_array_equal(exif_frame.rgb, ImageOps.exif_transpose(image))


def test_exif_orientation_is_applied_to_depth(exif_frame):
    ((y, x),) = np.argwhere(exif_frame.rgb[..., 0])
    assert exif_frame.depth_m[y, x] == 1


def test_exif_orientation_is_applied_to_intrinsics(exif_frame, orientation):
    ((y, x),) = np.argwhere(exif_frame.rgb[..., 0])
    is_transposed = orientation > 4
    assert exif_frame.camera.cx == x
    assert exif_frame.camera.cy == y
    assert exif_frame.camera.fx == (30 if is_transposed else 20)


def test_depth_is_upsampled_without_interpolation():
    depth_mm = np.tile(np.array([0, 1000, 4000, 0], np.uint16), (3, 1))
    frame = read_frame(np.zeros((30, 40, 3), np.uint8), depth_mm)
    assert frame.depth_m[0].tolist() == [0] * 10 + [1] * 10 + [4] * 10 + [0] * 10


def test_intrinsics_are_scaled_to_the_image():
    options = FrameReadOptions(camera=Camera(5, 5, 1.5, 1, 4, 3))
    frame = read_frame(np.zeros((30, 40, 3), np.uint8), np.ones((3, 4)), options)
    assert frame.camera == Camera(50, 50, 19.5, 14.5, 40, 30)


def test_depth_with_another_aspect_ratio_is_rejected():
    with pytest.raises(DepthfuseError, match=r"64x58.*192x108.*Align"):
        read_frame(np.zeros((108, 192, 3), np.uint8), np.ones((58, 64), np.float32))


@pytest.mark.parametrize(("mode", "name"), [("L", "gray.png"), ("RGBA", "é.PNG"), ("CMYK", "c.tif"), ("P", "p.png")])
def test_each_image_mode_is_converted_to_rgb(mode, name):
    Image.new("RGB", (8, 6), (102, 102, 102)).convert(mode).save(name)
    np.testing.assert_array_equal(read_frame(name).rgb, np.full((6, 8, 3), 102))


@pytest.mark.parametrize(("channel_count", "white_level"), [(1, 65535), (1, 4095), (3, 65535), (3, 1023)])
def test_16bit_image_is_scaled_to_8_bits(channel_count, white_level):
    expected = np.array([[[0, 51, 255], [255, 102, 0]]])[..., :channel_count]
    cv2.imwrite("photo.png", np.rint(expected[..., ::-1] * white_level / 255).astype(np.uint16))
    np.testing.assert_array_equal(read_frame("photo.png").rgb, np.broadcast_to(expected, (1, 2, 3)))


@pytest.mark.parametrize("name", ["image.jpg", "image.png"])
def test_truncated_image_is_rejected(name):
    path = save_image(Path(name), generate_scene(0).rgb)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(DepthfuseError, match=f"{name} is truncated"):
        read_frame(path)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_depth_map_is_rejected_as_an_image(channel_count):
    cv2.imwrite("0001.png", np.dstack([generate_scene(0).depth_mm] * channel_count))
    with pytest.raises(DepthfuseError, match="like a depth map"):
        read_frame("0001.png")


@pytest.mark.parametrize(
    "rgb", [np.zeros((6, 8, 3)), np.zeros((3, 6, 8), np.uint8), np.zeros((0, 8, 3), np.uint8), None]
)
def test_array_with_invalid_dtype_or_shape_is_rejected(rgb):
    with pytest.raises(DepthfuseError, match="`rgb`"):
        read_frame(rgb)


def test_image_over_100_megapixels_is_rejected():
    Image.new("1", (11000, 10000)).save("large.png")
    with pytest.raises(DepthfuseError, match="100 megapixels"):
        read_frame("large.png")


def test_tiff_image_and_depth_with_one_orientation_tag_stay_in_step(orientation):
    rgb = np.zeros((40, 60, 3), np.uint8)
    depth_mm = np.full((40, 60), 3000, np.uint16)
    rgb[5, 9] = 255
    depth_mm[5, 9] = 1000
    paths = [
        save_image(Path(name), values, tiffinfo={274: orientation})
        for name, values in {"rgb.tiff": rgb, "depth.tiff": depth_mm}.items()
    ]
    frame = read_frame(*paths)
    assert frame.depth_m[frame.rgb[..., 0] == 255].tolist() == [1]
