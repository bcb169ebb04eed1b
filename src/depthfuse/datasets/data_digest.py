"""Digests of a dataset's files, by which `--resume` detects that they have changed."""

import os
import zlib
from functools import cache
from pathlib import Path

from depthfuse.datasets.annotations.base import AnnotationSource
from depthfuse.datasets.dataset import Dataset
from depthfuse.io.matlab import ArraySource

# The number of bytes that are read from the middle of a file. An edit changes nearly all bytes of a compressed
# image, but it can change a single byte of an annotation file.
_IMAGE_BYTE_COUNT = 2**14
_ANNOTATION_BYTE_COUNT = 2**29
_CHUNK_BYTE_COUNT = 2**20


def describe_dataset(dataset: Dataset) -> str:
    """Return text that lists the settings of `dataset`, and the split and the files' digests of each sample."""
    classes = [(category.id, category.name) for category in (*(dataset.mask_classes or ()), *dataset.box_classes)]
    lines = [repr((classes, dataset.void, dataset.depth_format.unit))]
    compute_digest = cache(compute_file_digest)  # one file can hold the annotations of all samples
    for sample in dataset.samples:
        images = [sample.rgb, sample.depth, sample.auxiliary_input]
        digests = [compute_digest(_get_path(source), _IMAGE_BYTE_COUNT) for source in images if source]
        annotations = [sample.mask, sample.boxes]
        digests += [compute_digest(_get_path(source), _ANNOTATION_BYTE_COUNT) for source in annotations if source]
        lines.append(repr((sample.split, digests)))
    return "\n".join(lines)


def _get_path(source: ArraySource | AnnotationSource) -> str:
    return source if isinstance(source, str) else source.path


def compute_file_digest(path: str, max_byte_count: int = _ANNOTATION_BYTE_COUNT) -> str:
    """Return the file's size, and the CRC-32 of up to `max_byte_count` bytes around its middle."""
    if not Path(path).is_file():
        return "missing"
    with Path(path).open("rb") as file:
        file_size = file.seek(0, os.SEEK_END)
        byte_count = min(file_size, max_byte_count)
        file.seek((file_size - byte_count) // 2)
        checksum = 0
        for offset in range(0, byte_count, _CHUNK_BYTE_COUNT):
            checksum = zlib.crc32(file.read(min(_CHUNK_BYTE_COUNT, byte_count - offset)), checksum)
    return f"{file_size} {checksum}"
