"""Decodes TIFF files with tifffile, or with OpenCV for the common codecs that tifffile lacks, such as LZW."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from depthfuse.extras import require_formats_extra
from depthfuse.io.exif import parse_orientation, revert_orientation
from depthfuse.io.opencv_decoding import decode_with_opencv

if TYPE_CHECKING:
    from tifffile import TiffPage

TIFF_SUFFIXES = frozenset({".tif", ".tiff"})

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # the last two are those of BigTIFF
# Values of the tags Compression, Predictor and PhotometricInterpretation.
_BUILTIN_COMPRESSIONS = (1, 8, 32773, 32946, 34925, 50000)  # none, Deflate, PackBits, old Deflate, LZMA, ZSTD
_OPENCV_COMPRESSIONS = (5, 8, 32946)  # LZW, Deflate, old Deflate
_INTEGER_PREDICTORS = (1, 2)
_OPENCV_LAYOUTS = ((1, 1), (2, 3), (2, 4))  # with the channel count: grayscale, RGB, RGBA
_PALETTE = 3
_OPENCV_DTYPES = ("uint8", "uint16", "int16", "uint32", "int32", "float32", "float64")


def is_tiff(content: bytes) -> bool:
    """Return whether a file's content starts with a TIFF header."""
    return content.startswith(_SIGNATURES)


@contextmanager
def open_tiff_page(source: bytes | str) -> Iterator[TiffPage]:
    """Yield the first page of a TIFF, given its content or its path. The pixels are not decoded yet."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(source) if isinstance(source, bytes) else source) as file:
        yield file.pages.first


def decode_tiff_page(page: TiffPage, source: object) -> NDArray:
    """Return a page's (H, W) or (H, W, C) values in the stored orientation. `source` names the file in errors.

    A palette is expanded to RGB.
    """
    # tifffile fills a missing strip with zeros.
    if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > page.parent.filehandle.size:
        raise ValueError("the pixel data ends after the file")
    if not _has_builtin_codec(page):
        if _has_opencv_codec(page):
            return _decode_page_with_opencv(page)
        require_formats_extra(source, "a TIFF with an uncommon combination of compression and sample format")
    values = page.asarray(maxworkers=1)
    if page.axes == "SYX":
        return np.moveaxis(values, 0, -1)
    if page.colormap is not None and page.photometric == _PALETTE:
        return (page.colormap.T >> 8).astype(np.uint8)[values]
    return values


def _has_builtin_codec(page: TiffPage) -> bool:
    """Return whether tifffile decodes `page` without imagecodecs."""
    is_byte_aligned = page.bitspersample in (8, 16, 32, 64)
    return page.compression in _BUILTIN_COMPRESSIONS and page.predictor in _INTEGER_PREDICTORS and is_byte_aligned


def _has_opencv_codec(page: TiffPage) -> bool:
    """Return whether OpenCV returns the stored values of `page`. It converts or misreads other layouts."""
    return (
        page.compression in _OPENCV_COMPRESSIONS
        and (page.photometric, page.samplesperpixel) in _OPENCV_LAYOUTS
        and page.axes in ("YX", "YXS")
        and page.dtype is not None
        and page.dtype.name in _OPENCV_DTYPES
        and page.bitspersample == 8 * page.dtype.itemsize
        and not (page.bitspersample == 8 and (page.is_tiled or page.extrasamples))
    )


def _decode_page_with_opencv(page: TiffPage) -> NDArray:
    """Return the values of a file's first page in the stored orientation, although OpenCV applies the tag."""
    page.parent.filehandle.seek(0)
    values = decode_with_opencv(page.parent.filehandle.read())
    return revert_orientation(values, parse_orientation(page.tags.valueof("Orientation")))
