"""Decodes and encodes PNG files at their stored bit depth, for depth maps and masks."""

import zlib
from collections.abc import Iterator
from pathlib import Path

import cv2
from numpy.typing import NDArray

from depthfuse.io.images import require_valid_size
from depthfuse.io.opencv_decoding import decode_with_opencv

_HEADER_END = 33  # the offset after the signature and the IHDR chunk
_DESCRIPTION_KEY = b"Description\0"


def is_png(content: bytes) -> bool:
    """Return whether a file's content starts with a PNG header."""
    return content[12:16] == b"IHDR"


def is_8bit_grayscale_png(content: bytes) -> bool:
    """Return whether a file's content starts with a PNG header of bit depth 8 and color type 0."""
    return is_png(content) and content[24:26] == b"\x08\x00"


def decode_png(content: bytes, source: object) -> NDArray:
    """Decode a PNG at its stored bit depth, after validating the size in its header. `source` names it in errors."""
    width = int.from_bytes(content[16:20])
    height = int.from_bytes(content[20:24])
    require_valid_size(source, width, height)
    # libpng would print warnings about metadata, and OpenCV would reject a file that lacks only its final chunk.
    pixel_chunks = [chunk for chunk_type, chunk in _split_chunks(content) if chunk_type in (b"PLTE", b"IDAT")]
    return decode_with_opencv(b"".join([content[:_HEADER_END], *pixel_chunks, _build_chunk(b"IEND", b"")]))


def encode_png(values: NDArray, max_compression: bool = False) -> bytes:
    """Encode an (H, W) uint8 or uint16 array as PNG. By default, the encoder is set for speed."""
    parameters = [cv2.IMWRITE_PNG_COMPRESSION, 9] if max_compression else []
    return cv2.imencode(".png", values, parameters)[1].tobytes()


def write_png(path: Path, values: NDArray) -> None:
    """Write an (H, W) uint8 or uint16 array as a PNG file."""
    path.write_bytes(encode_png(values))


def insert_png_description(content: bytes, description: str) -> bytes:
    """Return a PNG's content with a tEXt chunk "Description". Pillow can write one, but encodes the pixels slowly."""
    chunk = _build_chunk(b"tEXt", _DESCRIPTION_KEY + description.encode("latin-1"))
    return content[:_HEADER_END] + chunk + content[_HEADER_END:]


def read_png_description(content: bytes) -> str:
    """Return the text of a PNG's tEXt chunk "Description" if it precedes the pixel data, and otherwise ""."""
    for chunk_type, chunk in _split_chunks(content):
        if chunk_type == b"IDAT":
            break
        if chunk_type == b"tEXt" and chunk.startswith(_DESCRIPTION_KEY, 8):
            return chunk[8 + len(_DESCRIPTION_KEY) : -4].decode("latin-1")
    return ""


def _split_chunks(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and the bytes of each chunk between IHDR and IEND. The last one may be truncated."""
    offset = _HEADER_END
    while (chunk_type := content[offset + 4 : offset + 8]).isalpha() and chunk_type != b"IEND":
        end = offset + 12 + int.from_bytes(content[offset : offset + 4])
        yield chunk_type, content[offset:end]
        offset = end


def _build_chunk(chunk_type: bytes, data: bytes) -> bytes:
    """Return a chunk: its length, its type, `data` and its checksum."""
    return len(data).to_bytes(4) + chunk_type + data + zlib.crc32(chunk_type + data).to_bytes(4)
