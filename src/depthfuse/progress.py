"""Log messages and progress bars on stderr. Raising the level of the logger "depthfuse" suppresses both."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

ProgressCallback = Callable[[float, str], None]  # takes the completed fraction and a status text

_LOG_INTERVAL_S = 15


def escape_control_characters(text: str) -> str:
    """Escape all control characters except the newline, so that a file or class name cannot control the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up for each record, because a progress bar redirects it to print above the bar.
        if sys.stderr is not None:
            with suppress(OSError):  # a closed or full stderr must not stop the work
                print(escape_control_characters(self.format(record)), file=sys.stderr, flush=True)


# Progress is visible by default in Python too, since a call such as `train` takes minutes.
log = logging.getLogger("depthfuse")
log.addHandler(_StderrHandler())
log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Suppress messages below the level ERROR, and progress bars, within the block."""
    previous_level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(previous_level)


def format_duration(seconds: float) -> str:
    """Return `seconds` as "minutes:seconds"."""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}:{seconds:02d}"


@contextmanager
def show_progress(title: str, initial_fraction: float = 0) -> Iterator[ProgressCallback]:
    """Yield a callback that updates a progress bar on a terminal, and otherwise logs a line every 15 seconds.

    `initial_fraction` is the part of the work that was completed earlier, as in a resumed run.
    """
    start_time = last_log_time = time.monotonic()

    def append_remaining_time(fraction: float, status: str) -> str:
        if fraction <= initial_fraction:
            return status
        remaining_s = (time.monotonic() - start_time) * (1 - fraction) / (fraction - initial_fraction)
        return f"{status}, {format_duration(remaining_s)} left"

    def log_status(fraction: float, status: str) -> None:
        nonlocal last_log_time
        if time.monotonic() - last_log_time >= _LOG_INTERVAL_S:
            last_log_time = time.monotonic()
            log.info("%s: %s", title, append_remaining_time(fraction, status))

    if sys.stderr is None or not sys.stderr.isatty() or not log.isEnabledFor(logging.INFO):
        yield log_status
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress

    columns = (title, BarColumn(), "{task.description}")
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2) as bar:
        task_id = bar.add_task("", total=1)

        def update_bar(fraction: float, status: str) -> None:
            bar.update(task_id, completed=fraction, description=append_remaining_time(fraction, status))

        yield update_bar


def track_progress[T](items: Iterable[T], total: int, title: str) -> Iterator[T]:
    """Yield `items`, and show how many of `total` have been consumed."""
    with show_progress(title) as update_progress:
        for count, item in enumerate(items, 1):
            yield item
            update_progress(count / total, f"{count} of {total}")
