"""The decoding of depth files to their stored values."""

import io
from pathlib import Path

import cv2
import numpy as np
import OpenEXR
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from depthfuse.errors import FileError
from depthfuse.io.auxiliary import read_auxiliary_input
from depthfuse.io.depth_files import extract_single_channel, read_raw_values, read_stored_depth
from depthfuse.io.images import detect_pixel_format
from depthfuse.io.unsupported_formats import UnsupportedFormatError

DEPTH_M = np.array([[1.5, 2, 2.5], [3, 3.5, 100]], np.float32)
DEPTH_MM = np.array([[1500, 2000, 2500], [3000, 3500, 4000]], np.uint16)
ZEROS = np.zeros_like(DEPTH_M)
ONES = np.ones_like(DEPTH_M)
COLOR_LAYER = {f"Layer.Combined.{name}": ONES * value for name, value in zip("RGBA", (0.2, 0.4, 0.6, 1), strict=True)}


def write_exr(channels, **header):
    OpenEXR.File(header, dict(channels)).write("d.exr")
    return "d.exr"


def write_realsense_snapshot(pixel_format="Z16", width=3):
    Path("0_Depth.raw").write_bytes(DEPTH_MM.astype("<u2").tobytes())
    metadata = f"Frame Info: \nType,Depth\nFormat,{pixel_format}\nResolution x,{width}\nResolution y,2\n\nIntrinsic:,\n"
    Path("0_Depth_metadata.csv").write_text(metadata)
    return "0_Depth.raw"


@pytest.mark.parametrize("name", ["d.png", "d.tif"])
@pytest.mark.parametrize("description", ["", "estimated depth"])
def test_description_is_read(name, description):
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("Software", "a recorder")
    if description:
        png_info.add_text("Description", description)
    Image.fromarray(DEPTH_MM).save(name, pnginfo=png_info, description=description)
    assert read_stored_depth(name).description == description


@pytest.mark.parametrize(
    "channels",
    [
        {"A": ONES, "Y": DEPTH_M},
        {"R": DEPTH_M, "G": ZEROS, "B": ZEROS, "A": ONES},
        {"R": DEPTH_M, "G": DEPTH_M, "B": DEPTH_M},
        {"R": ONES, "G": 2 * ONES, "B": 3 * ONES, "Z": DEPTH_M},
        COLOR_LAYER | {"Layer.Depth.Z": DEPTH_M},
        {"Layer.Denoising Depth.Z": ONES, "Layer.Depth.Z": DEPTH_M, "Layer.Mist.Z": ONES, "Layer.Normal.Z": ONES},
        COLOR_LAYER | {"VRayZDepth": DEPTH_M},
    ],
    ids=" ".join,
)
def test_exr_depth_channel_is_selected(channels):
    np.testing.assert_array_equal(read_raw_values(write_exr(channels)), DEPTH_M)


def test_exr_depth_is_selected_among_parts():
    parts = [OpenEXR.Part({}, {"V": ONES}, "mist"), OpenEXR.Part({}, {"V": DEPTH_M}, "depth")]
    OpenEXR.File(parts).write("d.exr")
    np.testing.assert_array_equal(read_raw_values("d.exr"), DEPTH_M)


@pytest.mark.parametrize(
    "channels", [COLOR_LAYER | {"Layer.Mist.Z": DEPTH_M}, {"Left.Depth.Z": ONES, "Right.Depth.Z": DEPTH_M}]
)
def test_ambiguous_exr_channels_are_named(channels):
    with pytest.raises(FileError, match=list(channels)[-1]):
        read_raw_values(write_exr(channels))


def test_exr_alpha_is_never_depth():
    with pytest.raises(FileError, match="only an alpha channel"):
        read_raw_values(write_exr({"A": DEPTH_M}))


@pytest.mark.parametrize(
    ("left", "top", "expected"),
    [
        (1, 1, [[0, 0, 0, 0], [0, 1.5, 2, 2.5], [0, 3, 3.5, 100]]),
        (-1, -1, [[3.5, 100, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]]),
    ],
)
def test_exr_data_window_is_positioned_in_the_display_window(left, top, expected):
    path = write_exr(
        {"Z": DEPTH_M},
        dataWindow=(np.int32([left, top]), np.int32([left + 2, top + 1])),
        displayWindow=(np.int32([0, 0]), np.int32([3, 2])),
    )
    assert read_raw_values(path).tolist() == expected


def test_exr_auxiliary_input_has_rgb_channels_without_alpha():
    path = write_exr({"R": ONES, "G": 2 * ONES, "B": 3 * ONES, "A": ONES})
    assert read_auxiliary_input(path, "infrared", path)[0, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("modality", ["flow", "infrared"])
def test_auxiliary_values_beyond_float32_are_invalid(modality):
    assert np.isnan(read_auxiliary_input(np.full((1, 1, 2), 1e308), modality, "extra")).all()


@pytest.mark.parametrize("channel_count", [2, 3, 6])
@pytest.mark.parametrize("layout", ["contig", "separate"])
def test_multispectral_tiff_keeps_its_channels_in_order(channel_count, layout):
    planes = np.stack([DEPTH_MM + index for index in range(channel_count)], axis=-1 if layout == "contig" else 0)
    tifffile.imwrite("bands.tif", planes, photometric="minisblack", planarconfig=layout)
    values = read_auxiliary_input("bands.tif", "infrared", "bands.tif")
    assert values[0, 0].tolist() == list(range(1500, 1500 + channel_count))


@pytest.mark.parametrize(("scale", "dtype"), [("-0.003922", "<f4"), ("2.5e+01", ">f4"), ("-1", "<f4")])
def test_only_the_sign_of_a_pfm_scale_is_used(scale, dtype):
    Path("d.pfm").write_bytes(f"Pf\n3 2\n{scale}\n".encode() + DEPTH_M[::-1].astype(dtype).tobytes())
    np.testing.assert_array_equal(read_raw_values("d.pfm"), DEPTH_M)


@pytest.mark.parametrize("dtype", ["float16", "float64", "uint16"])
@pytest.mark.parametrize("compression", [None, "zstd", "lzma", "lzw"])
def test_tiff_variants_are_read(dtype, compression):
    tifffile.imwrite("d.tif", DEPTH_MM.astype(dtype), compression=compression)
    np.testing.assert_array_equal(read_raw_values("d.tif"), DEPTH_MM)


def test_float16_tiff_is_classified_as_high_bit_depth():
    tifffile.imwrite("d.tif", DEPTH_M.astype(np.float16))
    assert detect_pixel_format("d.tif") == "high_bit_depth"


def test_tiff_with_several_pages_is_rejected():
    tifffile.imwrite("d.tif", np.stack([DEPTH_MM, DEPTH_MM]), photometric="minisblack")
    with pytest.raises(FileError, match="several pages"):
        read_raw_values("d.tif")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_with_the_orientation_of_its_image_is_returned_as_stored(orientation):
    Image.fromarray(DEPTH_M).save("d.tif", tiffinfo={ExifTags.Base.Orientation: orientation})
    np.testing.assert_array_equal(read_stored_depth("d.tif", orientation).values, DEPTH_M)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orientation_is_applied_if_the_image_has_none(orientation):
    image = Image.fromarray(DEPTH_M)
    image.save("d.tif", tiffinfo={ExifTags.Base.Orientation: orientation})
    image.getexif()[ExifTags.Base.Orientation] = orientation
    np.testing.assert_array_equal(read_raw_values("d.tif"), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("arrays", [{"arr_0": DEPTH_M}, {"depth_confidence": ONES, "depth": DEPTH_M, "pose": ONES}])
def test_npz_depth_array_is_selected(arrays):
    np.savez_compressed("d.npz", **arrays)
    np.testing.assert_array_equal(read_raw_values("d.npz"), DEPTH_M)


def test_ambiguous_npz_arrays_are_named():
    np.savez("d.npz", left=DEPTH_M, right=ONES)
    with pytest.raises(FileError, match=r"d\.npz has 2 arrays \(left, right\)"):
        read_raw_values("d.npz")


def test_realsense_snapshot_is_read():
    np.testing.assert_array_equal(read_raw_values(write_realsense_snapshot()), DEPTH_MM)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [({"pixel_format": "Y16"}, "pixel format Y16"), ({"width": 4}, "has 12 bytes"), ({"width": "x"}, "Resolution x")],
)
def test_raw_file_that_contradicts_its_metadata_is_rejected(metadata, message):
    with pytest.raises(FileError, match=message):
        read_raw_values(write_realsense_snapshot(**metadata))


def test_raw_file_without_metadata_is_rejected():
    Path("0_Depth.raw").write_bytes(DEPTH_MM.tobytes())
    with pytest.raises(FileError, match=r"0_Depth\.raw is a headerless.*0_Depth_metadata\.csv"):
        read_raw_values("0_Depth.raw")


@pytest.mark.parametrize(("original", "replacement"), [(b"}", b"{"), (b"(2, 3)", b"(2, 3 "), (b"'<f4'", b"[[4]]")])
def test_corrupt_npy_header_is_a_file_error(original, replacement):
    buffer = io.BytesIO()
    np.save(buffer, DEPTH_M)
    Path("d.npy").write_bytes(buffer.getvalue().replace(original, replacement, 1))
    with pytest.raises(FileError, match=r"d\.npy is truncated, corrupt"):
        read_raw_values("d.npy")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.h5", b"\x89HDF\r\n\x1a\n", "HDF5"),
        ("d.npy", b"\x89HDF\r\n\x1a\n", "HDF5"),
        ("d.bag", b"#ROSBAG V2.0\n", "ROS bag"),
        ("d.ply", b"ply\n", "PLY"),
        ("d.dpt", b"PIEH", "not in a supported format"),
    ],
)
def test_unsupported_format_is_named(name, content, message):
    Path(name).write_bytes(content + bytes(100))
    with pytest.raises(UnsupportedFormatError, match=message):
        read_raw_values(name)


def test_error_for_color_channels_names_packed_depth():
    cv2.imwrite("d.png", np.full((2, 3, 3), (0, 196, 156), np.uint8))
    with pytest.raises(FileError, match="packed"):
        extract_single_channel(read_raw_values("d.png"), "d.png")
