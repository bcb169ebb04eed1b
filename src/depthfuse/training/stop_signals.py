"""Defers SIGINT and SIGTERM, so that the training loop can finish its step and save a checkpoint."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from depthfuse.training import distributed

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass
class StopRequest:
    """The number of the stop signal that was received, or 0."""

    signal_number: int = 0

    def record_signal(self, signal_number: int, _frame: object) -> None:
        """Handle a signal. A second SIGINT interrupts immediately, unless a launcher may have repeated the first."""
        is_second_interrupt = self.signal_number == signal_number == signal.SIGINT
        if is_second_interrupt and distributed.get_world_size() == 1:
            raise KeyboardInterrupt
        self.signal_number = signal_number

    def create_exception(self) -> BaseException:
        """Return the exception with which the process would have ended if the signal had not been deferred."""
        if self.signal_number == signal.SIGINT:
            return KeyboardInterrupt()
        return SystemExit(128 + self.signal_number)


@contextmanager
def defer_stop_signals() -> Iterator[StopRequest]:
    """Yield a request that records stop signals within the block. Only the main thread can receive them."""
    request = StopRequest()
    if threading.current_thread() is not threading.main_thread():
        yield request
        return
    previous_handlers = {number: signal.signal(number, request.record_signal) for number in _STOP_SIGNALS}
    try:
        yield request
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


def ignore_stop_signals(_worker_id: int) -> None:
    """Initialize a data loader's worker, so that only its parent reacts to a signal for the process group."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
