"""Decodes JSON files of annotations, in which Python's `json` module may have written NaN and Infinity."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from depthfuse.errors import FileError
from depthfuse.io.files import read_text

MAX_NESTING_DEPTH = 100  # of free-form values; the decoder itself fails at a depth that depends on the stack size

# Group 1 is the text up to the next non-finite number outside a string. An RLE string may contain "NaN" too.
_TEXT_AND_NON_FINITE_NUMBER = re.compile(r'((?:[^"NI]++|"(?:[^"\\]++|\\.)*+"?)*+)(NaN|Infinity)?', re.DOTALL)


@contextmanager
def open_json_document[T](path: str, schema: type[T], fix: str) -> Iterator[T]:
    """Yield the file as `schema`, with null for NaN and Infinity. Decoding errors within the block become FileError."""
    try:
        yield msgspec.json.decode(_replace_non_finite_numbers(read_text(path)), type=schema, strict=False)
    except RecursionError:
        raise FileError(
            path, f"has values that are nested beyond the limit of {MAX_NESTING_DEPTH} levels.", fix
        ) from None
    except (ValueError, OverflowError) as error:  # msgspec's errors are ValueErrors
        raise FileError(path, f"is invalid ({error}).", fix) from None


def _replace_non_finite_numbers(text: str) -> str:
    """Return JSON `text` with null in place of NaN, Infinity and -Infinity, which msgspec rejects."""
    if "NaN" not in text and "Infinity" not in text:
        return text
    return _TEXT_AND_NON_FINITE_NUMBER.sub(
        lambda match: match[1].removesuffix("-") + "null" if match[2] else match[1], text
    )
