"""An exclusive lock between processes. It uses the standard library, because importing filelock slows down start-up."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from depthfuse.errors import DepthfuseError
from depthfuse.progress import log

_UNSUPPORTED_ERRORS = (errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK)  # as on Lustre without the mount option flock

_locked_files: set[IO[bytes]] = set()

if sys.platform == "win32":
    import msvcrt

    def _lock_file(file: IO[bytes]) -> None:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
else:
    import fcntl

    def _lock_file(file: IO[bytes]) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _close_inherited_files() -> None:
        """Keep a forked process, such as a data loader's worker, from holding a lock after its parent is killed."""
        while _locked_files:
            _locked_files.pop().close()

    os.register_at_fork(after_in_child=_close_inherited_files)


@contextmanager
def hold_file_lock(path: Path, busy_message: str) -> Iterator[None]:
    """Create and lock the file `path`, or raise DepthfuseError with `busy_message` if it is locked.

    The operating system releases the lock if the process is killed. Its holder may delete the file.
    """
    with path.open("ab", buffering=0) as file:
        _locked_files.add(file)
        try:
            if not _try_lock_file(file, path):
                raise DepthfuseError(busy_message)
            yield
        finally:
            _locked_files.discard(file)


def _try_lock_file(file: IO[bytes], path: Path) -> bool:
    """Lock `file`, which is open on `path`. Return False if another holder has the lock, or has deleted the file."""
    try:
        _lock_file(file)
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except BlockingIOError, PermissionError, FileNotFoundError:
        return False
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRORS:
            raise
        log.warning("%s cannot be locked (%s). Start no second command in this directory.", path, error.strerror)
        return True
