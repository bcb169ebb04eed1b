"""Selects, by their names, the files of a directory that hold images in formats that cannot be read."""

from collections import Counter
from collections.abc import Collection

from depthfuse.io.file_pairing import get_stem, get_suffix
from depthfuse.io.images import IMAGE_SUFFIXES
from depthfuse.io.unsupported_formats import RECORDING_FORMATS, get_unsupported_format

_UNSUPPORTED_IMAGE_SUFFIXES = frozenset(
    {".heic", ".heif", ".avif", ".jp2", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".gif"}
)


def select_unsupported_images(names: Collection[str]) -> list[str]:
    """Return those of one directory's file `names` that are images in an unsupported format, with no readable copy."""
    candidates = [name for name in names if get_suffix(name) in _UNSUPPORTED_IMAGE_SUFFIXES]
    if not candidates:
        return []
    readable_stems = {get_stem(name) for name in names if get_suffix(name) in IMAGE_SUFFIXES}
    return [name for name in candidates if get_stem(name) not in readable_stems]


def describe_unsupported_content(names: Collection[str]) -> str | None:
    """Return a noun phrase for the files in the most frequent unsupported format among `names`, or None."""
    format_by_name = {name: format_name for name in names if (format_name := get_unsupported_format(name))}
    if not format_by_name:
        return None
    [(format_name, file_count)] = Counter(format_by_name.values()).most_common(1)
    example = next(name for name in format_by_name if format_by_name[name] == format_name)
    files = example if file_count == 1 else f"{example} and {file_count - 1} more"
    if format_name in RECORDING_FORMATS:
        return f"recordings ({files}), each of which can be the input of predict or extract"
    return f"files in the unsupported format {format_name} ({files})"
