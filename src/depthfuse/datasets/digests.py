"""Digests that identify an image. Saved models and checkpoints store them, so their definitions must not change."""

import hashlib
import os
from pathlib import Path

from depthfuse.io.files import read_bytes
from depthfuse.io.matlab import ArraySource, LazyArray, get_source_path

_DIGEST_LENGTH = 12
_MIDDLE_BYTE_COUNT = 16384


def compute_named_digest(image: ArraySource) -> str:
    """Return a digest of the image's name, file size and middle bytes, which changes if the file is renamed."""
    return _hash_file_sample(get_source_path(image), os.path.basename(str(image)))


def compute_content_digest(image: ArraySource) -> str:
    """Return a digest of the image's content, which is independent of its file name."""
    if isinstance(image, LazyArray):
        # One file of several gigabytes holds all frames, so a sample of it and the frame's key identify the image.
        return _hash_file_sample(image.path, str(image).removeprefix(image.path))
    return hashlib.sha256(read_bytes(image)).hexdigest()[:_DIGEST_LENGTH]


def _hash_file_sample(path: str, key: str) -> str:
    """Return a digest of `key`, the file's size and its middle bytes."""
    # The size does not suffice, because uncompressed images of one resolution all have the same size.
    with Path(path).open("rb") as file:
        file_size = file.seek(0, os.SEEK_END)
        file.seek(file_size // 2)
        middle_bytes = file.read(_MIDDLE_BYTE_COUNT)
    return hashlib.sha256(os.fsencode(f"{key} {file_size}") + middle_bytes).hexdigest()[:_DIGEST_LENGTH]
