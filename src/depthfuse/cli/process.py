"""Handles termination signals, standard streams that are closed or full, and garbage collection during imports."""

import errno
import gc
import importlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from typing import Any, TextIO, cast

_TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_NO_READER_ERRORS = (errno.EPIPE, errno.EIO, errno.EBADF)  # a closed pipe, terminal or file descriptor


@contextmanager
def interrupt_on_termination() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP as Ctrl+C within the block, and then exit with 128 plus the signal's number."""
    received_number = 0

    def raise_interrupt(signal_number: int, _frame: object) -> None:
        nonlocal received_number
        if not received_number:  # a repeated signal must not interrupt the closing of files
            received_number = signal_number
            raise KeyboardInterrupt

    # A signal that is ignored, as under nohup, stays ignored.
    numbers = [number for number in _TERMINATION_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, raise_interrupt)
    try:
        yield
    except KeyboardInterrupt:
        if not received_number:
            raise
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
    if received_number:
        sys.exit(128 + received_number)


def import_without_collection(module_name: str) -> None:
    """Import a module, and exempt all existing objects from garbage collection, which would only traverse them."""
    if module_name in sys.modules:
        return
    gc.disable()
    try:
        importlib.import_module(module_name)
        gc.freeze()
    finally:
        gc.enable()


def guard_standard_streams() -> None:
    """Discard output that has no reader, so that a command still completes its files."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            # Otherwise an output file would take the closed descriptor's number, and libraries would print to it.
            setattr(sys, name, open(os.devnull, "r+", encoding="utf-8"))  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that stdout cannot encode
    if sys.stdout is sys.__stdout__:
        sys.stdout = cast(TextIO, _GuardedStream(sys.stdout, reports_errors=True))
    if sys.stderr is sys.__stderr__:
        sys.stderr = cast(TextIO, _GuardedStream(sys.stderr, reports_errors=False))


class _GuardedStream:
    """A stream that is redirected to the null device at its first error.

    With `reports_errors`, that error is raised unless it means that the stream has no reader.
    """

    def __init__(self, stream: Any, reports_errors: bool) -> None:
        self._stream = stream
        self._reports_errors = reports_errors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._call_guarded(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._call_guarded(self._stream.flush)

    def _call_guarded(self, function: Callable[..., object], *args: str) -> None:
        try:
            function(*args)
        except OSError as error:
            with open(os.devnull, "wb") as null_device:  # noqa: PTH123
                os.dup2(null_device.fileno(), self._stream.fileno())
            if self._reports_errors and error.errno not in _NO_READER_ERRORS:
                raise OSError(error.errno, error.strerror, self._stream.name) from None
