"""The decoding of images and masks."""

import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from depthfuse.errors import FileError
from depthfuse.io.images import read_image
from depthfuse.io.masks import read_mask
from depthfuse.io.unsupported_formats import UnsupportedFormatError

RGB = np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 15


def write_16bit_image(name, max_value, channel_count=3):
    """Write an image whose first channel is 500, except for one pixel of `max_value`."""
    values = np.full((20, 20, 3), (500, 400, 300), np.uint16)[..., :channel_count]
    values[-1, -1, 0] = max_value
    Path(name).parent.mkdir(exist_ok=True)
    cv2.imwrite(name, values[..., ::-1])
    return name


def read_first_value(path, **options):
    return read_image(path, allow_gray16=True, **options).pixels[0, 0, 0]


@pytest.mark.parametrize("channel_count", [1, 3])
def test_16bit_frames_of_a_directory_have_one_scale(channel_count):
    paths = [write_16bit_image(f"{max_value}.png", max_value, channel_count) for max_value in (1023, 1024)]
    assert [read_first_value(path) for path in paths] == [31, 31]  # 500 * 255 / 4095


def test_16bit_images_of_a_dataset_have_one_scale():
    paths = [write_16bit_image("train/0.png", 4095), write_16bit_image("val/0.png", 600)]
    assert [read_first_value(path, related_paths=paths) for path in paths] == [31, 31]


@pytest.mark.parametrize(("name", "channel_count"), [("0_ir.png", 1), ("0_color.png", 3)])
def test_depth_beside_an_image_does_not_change_its_scale(name, channel_count):
    write_16bit_image("0_depth.png", 65535, channel_count=1)
    assert read_first_value(write_16bit_image(name, 1023, channel_count)) == 125  # 500 * 255 / 1023


def test_scale_follows_a_replaced_file():
    read_first_value(write_16bit_image("0.png", 65535))
    cv2.imwrite("0.png", np.full((2, 2), 1023, np.uint16))
    assert read_first_value("0.png") == 255


@pytest.fixture
def unsampled_path():
    """Return the path of a frame that is outside the sample of a long 10-bit sequence."""
    return [write_16bit_image(f"{index:02d}.png", 1023) for index in range(40)][3]


def test_hot_pixel_does_not_change_the_scale_of_its_frame(unsampled_path):
    assert read_first_value(write_16bit_image(unsampled_path, 65535)) == 125


def test_frame_far_above_the_white_level_is_rejected(unsampled_path):
    cv2.imwrite(unsampled_path, np.full((20, 20, 3), (3000, 2000, 1000), np.uint16))
    with pytest.raises(FileError, match=r"up to 3000.*white level of 1023"):
        read_first_value(unsampled_path)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("values", "expected"),
    [(RGB, RGB), (RGB.astype(np.uint16) * 257, RGB), (RGB[..., 2], RGB[..., [2, 2, 2]])],
    ids=["rgb", "rgb16", "gray"],
)
def test_tiff_is_returned_as_stored_with_its_orientation(orientation, values, expected):
    tifffile.imwrite("a.tif", values, extratags=[(ExifTags.Base.Orientation, "H", 1, orientation, True)])
    image = read_image("a.tif", allow_gray16=False)
    np.testing.assert_array_equal(image.pixels, expected)
    assert image.shape == (2, 3)
    assert image.orientation == orientation


@pytest.mark.parametrize("compression", ["zstd", "lzma"])
@pytest.mark.parametrize("values", [RGB, RGB.astype(np.uint16) * 257], ids=["8", "16"])
def test_compressed_color_tiff_is_read(values, compression):
    tifffile.imwrite("a.tif", values, compression=compression)
    np.testing.assert_array_equal(read_image("a.tif", allow_gray16=False).pixels, RGB)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_corrupt_exif_is_a_file_error():
    # The orientation tag claims 1000 values at an offset beyond the end.
    exif = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 274, 3, 1000, 5000, 0)
    Image.fromarray(RGB).save("a.jpg", exif=exif)
    with pytest.raises(FileError, match=r"a\.jpg has corrupt EXIF"):
        read_image("a.jpg", allow_gray16=False)


@pytest.mark.parametrize(
    ("name", "content", "format_name"),
    [
        ("a.heic", b"\0\0\0\x18ftypheic", "HEIC"),
        ("a.jpg", b"\0\0\0\x18ftypheic", "HEIC"),
        ("a.hdf5", b"\x89HDF\r\n\x1a\n", "HDF5"),
        ("a.mcap", b"\x89MCAP0\r\n", "MCAP"),
    ],
)
def test_unsupported_image_format_is_named(name, content, format_name):
    Path(name).write_bytes(content + bytes(100))
    with pytest.raises(UnsupportedFormatError, match=format_name):
        read_image(name, allow_gray16=False)


@pytest.mark.parametrize(
    "content",
    [b"P5\n4 1\n3\n\0\1\2\3", b"P2\n# ids\n4 1\n3\n0 1 2 3\n", b"P5 4 1 1000 \0\0\0\1\0\2\0\3"],
    ids=["binary", "text", "16-bit"],
)
def test_pgm_mask_has_its_stored_ids(content):
    Path("mask.pgm").write_bytes(content)
    assert read_mask("mask.pgm").tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize("bit_depth", [2, 4])
def test_mask_of_under_8_bits_has_its_stored_ids(bit_depth):
    tifffile.imwrite("mask.tif", np.uint8([[0, 1, 2, 3]]), bitspersample=bit_depth)
    assert read_mask("mask.tif").tolist() == [[0, 1, 2, 3]]


def test_corrupt_npy_mask_header_is_a_file_error():
    np.save("mask.npy", np.ones((2, 2), np.uint8))
    Path("mask.npy").write_bytes(Path("mask.npy").read_bytes().replace(b"}", b"{"))
    with pytest.raises(FileError, match=r"mask\.npy is truncated"):
        read_mask("mask.npy")
