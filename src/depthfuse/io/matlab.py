"""MATLAB files, and references to arrays that have no image file of their own."""

import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from depthfuse.errors import FileError
from depthfuse.extras import require_formats_extra
from depthfuse.io.files import PathLike, require_file

# What a reader raises for a corrupt file, or a caller for a variable that is missing or has another structure.
_READ_ERRORS = (OSError, KeyError, IndexError, ValueError, TypeError, AttributeError, NotImplementedError, zlib.error)


@dataclass(frozen=True, slots=True)
class LazyArray(ABC):
    """An image, a depth map or a mask in the file at `path`, which is read on demand."""

    path: str

    @abstractmethod
    def read(self) -> NDArray:
        """Return the array."""

    def __str__(self) -> str:
        return self.path


ArraySource = str | LazyArray  # a string is the path of an image file


def get_source_path(source: ArraySource) -> str:
    """Return the path of the file that contains `source`."""
    return source if isinstance(source, str) else source.path


@contextmanager
def open_matlab(path: PathLike) -> Iterator[dict[str, Any]]:
    """Yield a MATLAB file's variables, with structs as dicts. A failed lookup in the block becomes a FileError."""
    require_formats_extra(path, "a MATLAB file")
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    with _translate_errors(path, (*_READ_ERRORS, MatReadError)):
        yield loadmat(os.fspath(path), simplify_cells=True)


@contextmanager
def open_hdf5(path: PathLike) -> Iterator[Any]:
    """Yield a MATLAB 7.3 file as an `h5py.File`, whose arrays have reversed axes. Errors are as for `open_matlab`."""
    require_formats_extra(path, "a MATLAB file")
    import h5py

    with _translate_errors(path, _READ_ERRORS), h5py.File(path, "r", locking=False) as file:
        yield file


@contextmanager
def _translate_errors(path: PathLike, error_types: tuple[type[Exception], ...]) -> Iterator[None]:
    """Require `path` to exist, and convert `error_types` that the block raises to a FileError."""
    require_file(path)
    try:
        yield
    except error_types as error:
        problem = f"is truncated, or differs from the published file ({error!r})."
        raise FileError(path, problem, "Download it again, and do not modify it.") from None
