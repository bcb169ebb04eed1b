"""Names the file formats that are not read, so that a valid file is never reported as corrupt."""

from collections.abc import Collection
from pathlib import Path

from depthfuse.errors import FileError
from depthfuse.io.file_pairing import get_suffix
from depthfuse.io.files import PathLike, require_file

RECORDING_FORMATS = ("ROS bag", "MCAP")  # only `open_source` reads them

_SUFFIXES_BY_FORMAT = {
    "HDF5": (".h5", ".hdf5", ".hdf"),
    "MATLAB": (".mat",),
    "HEIC": (".heic", ".heif"),
    "JPEG XL": (".jxl",),
    "camera RAW": (".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
    "DICOM": (".dcm",),
    "ROS bag": (".bag", ".db3"),
    "MCAP": (".mcap",),
    "ZED SVO": (".svo", ".svo2"),
    "OpenNI": (".oni",),
    "Record3D": (".r3d",),
    "ScanNet sensor stream": (".sens",),
    "PLY": (".ply",),
    "PCD": (".pcd",),
    "LAS": (".las", ".laz"),
    "Parquet": (".parquet",),
    "TFRecord": (".tfrecord", ".tfrecords"),
    "pickle": (".pkl", ".pickle"),
}
_FORMAT_BY_SUFFIX = {suffix: name for name, suffixes in _SUFFIXES_BY_FORMAT.items() for suffix in suffixes}
# The offset and the bytes that identify a format, for a file whose suffix is that of another format.
_SIGNATURES = (
    ("HDF5", 0, b"\x89HDF\r\n\x1a\n"),
    ("MATLAB", 0, b"MATLAB "),
    ("HEIC", 4, b"ftyphei"),
    ("HEIC", 4, b"ftypmif1"),
    ("JPEG XL", 0, b"\xff\x0a"),
    ("JPEG XL", 4, b"JXL \r\n"),
    ("ROS bag", 0, b"#ROSBAG"),
    ("MCAP", 0, b"\x89MCAP"),
    ("Git LFS pointer", 0, b"version https://git-lfs"),
)
_HEADER_SIZE = 32


class UnsupportedFormatError(FileError):
    """A file is in a format that its reader does not support. It may be valid."""


def get_unsupported_format(name: str) -> str | None:
    """Return the name of the unsupported format that a file name's suffix indicates, or None."""
    return _FORMAT_BY_SUFFIX.get(get_suffix(name))


def require_supported_format(path: PathLike, fix: str, suffixes: Collection[str] | None = None) -> None:
    """Raise UnsupportedFormatError if a file's signature or suffix is that of an unsupported format.

    With `suffixes`, which are those that the reader supports, it is also raised for any other suffix. A reader calls
    this after decoding has failed, and before it reports the file as corrupt.
    """
    require_file(path)
    name = Path(path).name
    format_name = _detect_format(path) or get_unsupported_format(name)
    if format_name in RECORDING_FORMATS:
        problem = f"is in the format {format_name}, which only predict and extract read."
        raise UnsupportedFormatError(path, problem, "Give it as their input, named .bag, .db3 or .mcap.") from None
    if format_name is not None:
        raise UnsupportedFormatError(path, f"is in the format {format_name}, which is not supported.", fix) from None
    if suffixes is not None and get_suffix(name) not in suffixes:
        problem = f"is not in a supported format ({', '.join(sorted(suffixes))})."
        raise UnsupportedFormatError(path, problem, fix) from None


def _detect_format(path: PathLike) -> str | None:
    """Return the name of the unsupported format whose signature a regular file has, or None."""
    if not Path(path).is_file():
        return None
    try:
        with Path(path).open("rb") as file:
            header = file.read(_HEADER_SIZE)
    except OSError as error:
        raise FileError(path, f"cannot be read ({error.strerror}).", "Check its permissions.") from None
    return next((name for name, offset, signature in _SIGNATURES if header.startswith(signature, offset)), None)
