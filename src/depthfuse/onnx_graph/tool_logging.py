"""Suppresses the diagnostics that the ONNX exporter prints about its own internals."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_tool_logging() -> Iterator[None]:
    """Suppress Python warnings and log messages up to WARNING."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
