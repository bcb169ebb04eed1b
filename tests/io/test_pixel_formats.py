"""The stored values of PNG and TIFF files in each pixel format. imagecodecs writes the files."""

import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from depthfuse.errors import FileError
from depthfuse.io.depth_files import read_raw_values, read_stored_depth


def generate_values(dtype, channel_count):
    limit = np.iinfo(dtype).max if np.dtype(dtype).kind != "f" else 1000
    return np.random.default_rng(0).uniform(0, limit, (21, 37, channel_count)).astype(dtype)


def assert_equal_without_alpha(actual, expected):
    color_count = 3 if expected.shape[2] > 2 else 1
    np.testing.assert_array_equal(np.atleast_3d(actual)[..., :color_count], expected[..., :color_count], strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_png_values_are_read(dtype, channel_count):
    values = generate_values(dtype, channel_count)
    Path("d.png").write_bytes(imagecodecs.png_encode(values))
    assert_equal_without_alpha(read_raw_values("d.png"), values)


def test_png_with_a_changed_bit_in_its_pixel_data_is_rejected():
    content = imagecodecs.png_encode(np.arange(600, dtype=np.uint16).reshape(20, 30) // 7)
    for offset in range(content.index(b"IDAT") + 4, content.index(b"IEND") - 4):
        Path("d.png").write_bytes(content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :])
        with pytest.raises(FileError, match="corrupt"):
            read_raw_values("d.png")


def build_png_chunk(chunk_type, data):
    return len(data).to_bytes(4) + chunk_type + data + zlib.crc32(chunk_type + data).to_bytes(4)


def test_png_with_fewer_rows_than_its_header_states_is_rejected():
    tall_content, short_content = (imagecodecs.png_encode(np.ones((height, 30), np.uint16)) for height in (20, 10))
    Path("d.png").write_bytes(tall_content[:33] + short_content[33:])
    with pytest.raises(FileError, match="corrupt"):
        read_raw_values("d.png")


@pytest.mark.parametrize(
    "modify",
    [
        lambda content: content[:-12],
        lambda content: content + bytes(100),
        lambda content: content[:33] + build_png_chunk(b"tEXt", b"a\0b")[:-4] + bytes(4) + content[33:],
        lambda content: content[:33] + build_png_chunk(b"iCCP", b"a\0\0" + zlib.compress(bytes(9))) + content[33:],
        lambda content: content[:-12] + build_png_chunk(b"gAMA", b"a") + content[-12:],
    ],
    ids=["no IEND", "trailing bytes", "metadata checksum", "color profile", "malformed gamma"],
)
def test_png_with_complete_pixel_data_is_read_silently(modify, capfd):
    values = generate_values("uint16", 1)
    Path("d.png").write_bytes(modify(imagecodecs.png_encode(values)))
    assert_equal_without_alpha(read_raw_values("d.png"), values)
    assert capfd.readouterr().err == ""


@settings(max_examples=150)
@given(
    dtype=st.sampled_from(["uint8", "uint16", "int16", "uint32", "int32", "float16", "float32", "float64"]),
    channel_count=st.sampled_from([1, 1, 2, 3, 4]),
    is_planar=st.booleans(),
    orientation=st.integers(1, 8),
    options=st.fixed_dictionaries(
        {
            "compression": st.sampled_from(["lzw", "zlib", "zstd"]),
            "predictor": st.booleans(),
            "byteorder": st.sampled_from("<>"),
            "tile": st.sampled_from([None, (16, 16)]),
            "rowsperstrip": st.sampled_from([None, 4]),
            "bigtiff": st.booleans(),
        }
    ),
)
def test_tiff_values_are_read(dtype, channel_count, is_planar, orientation, options):
    values = generate_values(dtype, channel_count)
    is_planar = is_planar and channel_count > 1
    tifffile.imwrite(
        "d.tif",
        np.moveaxis(values, 2, 0) if is_planar else values.squeeze(),
        photometric="rgb" if channel_count > 2 else "minisblack",
        planarconfig=None if channel_count == 1 else "separate" if is_planar else "contig",
        extratags=[(274, "H", 1, orientation)],
        **options,
    )
    assert_equal_without_alpha(read_stored_depth("d.tif", orientation).values, values)
