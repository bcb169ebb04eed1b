"""Reads the bytes by which annotation files are recognized."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

HEADER_BYTES = 2048
MAX_SAMPLED_FILES = 20  # for each directory

_BYTE_ORDER_MARK_BYTES = b"\xef\xbb\xbf\xff\xfe"


def read_normalized_bytes(path: str, max_bytes: int = -1) -> bytes:
    """Return a file's bytes, or b"" if it is unreadable.

    NUL bytes and the byte order mark are removed, so that ASCII patterns match UTF-16 files too.
    """
    try:
        with Path(path).open("rb") as file:
            return file.read(max_bytes).replace(b"\0", b"").lstrip(_BYTE_ORDER_MARK_BYTES)
    except OSError:
        return b""


def read_non_empty_headers(paths: Iterable[str]) -> list[bytes]:
    """Return the first `HEADER_BYTES` of each of the first `MAX_SAMPLED_FILES` files that are not blank."""
    headers = (read_normalized_bytes(path, HEADER_BYTES) for path in paths)
    return list(islice(filter(bytes.strip, headers), MAX_SAMPLED_FILES))
