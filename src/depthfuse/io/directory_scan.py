"""Lists a directory tree, and parses the file kind and the split that a directory's or a file's name indicates."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from depthfuse.errors import DepthfuseError, FileError
from depthfuse.io.file_pairing import DEPTH_WORDS, MASK_WORDS
from depthfuse.io.name_patterns import compile_word_pattern

MAX_FILE_COUNT = 3_000_000
MAX_DIRECTORY_DEPTH = 64
MAX_NESTED_LINK_COUNT = 4  # on the path to one directory; each level of links can multiply the number of paths

FileKind = Literal["rgb", "depth", "annotations"]
PathParts = tuple[str, ...]

SKIPPED_DIRECTORIES = ("runs", "__MACOSX", "__pycache__", "node_modules", "site-packages", "$RECYCLE.BIN")
_LINK_FIX = "Remove the links between the directories."
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_SPLIT_PATTERN = re.compile(
    r"(?<![a-z])(trainval|train(?:ing)?|e?val(?:id(?:ation)?)?|test(?:ing)?)(?=$|[^a-z]|annot|label|mask|im|depth|set)"
)
_GENERIC_IMAGE_PATTERN = compile_word_pattern("images?|imgs?|maps?|pictures?|photos?|jpegimages")
_KIND_PATTERNS: dict[FileKind, re.Pattern[str]] = {  # in order of precedence
    "depth": compile_word_pattern(DEPTH_WORDS),
    "annotations": compile_word_pattern(f"{MASK_WORDS}|anns?|annos?|segmentations|segmentationclass|ground_?truths?"),
    "rgb": compile_word_pattern("rgbs?|colou?rs?"),
}
_KIND_BY_LETTER: dict[str, FileKind] = {"x": "rgb", "y": "annotations"}  # as in x_train and y_train


@dataclass(frozen=True)
class Directory:
    """One directory of a scanned tree."""

    path: str
    parts: PathParts  # relative to the root of the scan
    file_names: list[str]  # sorted, without hidden files

    def get_file_path(self, name: str) -> str:
        """Return the path of the file `name` in this directory."""
        return name if self.path == "." else f"{self.path}{os.sep}{name}"


def scan_directories(root: Path) -> list[Directory]:
    """Return `root` and its subdirectories in depth-first order, following symbolic links.

    Hidden directories, virtual environments and tools' directories such as `runs` are skipped.
    """
    directories: list[Directory] = []
    entry_count = 0

    def visit_directory(path: Path, parts: PathParts, ancestors: tuple[Path, ...], link_count: int) -> None:
        """Append `path` and its subdirectories to `directories`. `ancestors` are the real paths of its parents."""
        nonlocal entry_count
        real_path = path.resolve()
        if real_path in ancestors:
            if real_path == ancestors[0] or ancestors[-1].is_relative_to(real_path):
                return  # a link to the root or to the link's own parent adds no files
            raise FileError(path, f"links back to {real_path}, so the symbolic links form a cycle.", _LINK_FIX)
        if ancestors and real_path != ancestors[-1] / path.name:
            link_count += 1
        _require_limited_nesting(path, len(parts), link_count)
        if parts and (real_path / "pyvenv.cfg").exists():
            return
        try:
            with os.scandir(path) as iterator:
                entries = sorted((entry.name, entry.is_dir()) for entry in iterator if entry.name[0] != ".")
        except PermissionError:
            if parts[-1:] == ("lost+found",):
                return
            raise
        entry_count += len(entries)
        if entry_count > MAX_FILE_COUNT:
            raise DepthfuseError(f"{root} contains over {MAX_FILE_COUNT:,} files. Give the dataset's own directory.")
        directories.append(Directory(str(path), parts, [name for name, is_directory in entries if not is_directory]))
        for name, is_directory in entries:
            if is_directory and name not in SKIPPED_DIRECTORIES:
                visit_directory(path / name, (*parts, name), (*ancestors, real_path), link_count)

    visit_directory(root, (), ancestors=(), link_count=0)
    return directories


def _require_limited_nesting(path: Path, depth: int, link_count: int) -> None:
    """Raise FileError if `path` is too many directories, or too many symbolic links, below the root."""
    if link_count > MAX_NESTED_LINK_COUNT:
        raise FileError(path, f"is reached through over {MAX_NESTED_LINK_COUNT} nested symbolic links.", _LINK_FIX)
    if depth > MAX_DIRECTORY_DEPTH:
        raise FileError(path, f"is nested over {MAX_DIRECTORY_DEPTH} directories deep.", "Move or remove it.")


@dataclass(frozen=True)
class ParsedName:
    """The components of a name. train2017_labels has the kind annotations, the split train and the remainder 2017."""

    kind: FileKind | None
    split: str | None
    remainder: str
    is_generic: bool  # the kind is "rgb" only because of a word such as "images", which also names depth and masks


def parse_name(name: str) -> ParsedName:
    """Split a directory name or a file stem into a file kind, a split, and the remaining words in lowercase."""
    split, text = _extract_split(_CAMEL_CASE_BOUNDARY.sub("_", name).lower())
    kind = next((kind for kind, pattern in _KIND_PATTERNS.items() if pattern.search(text)), None)
    is_generic = kind is None and _GENERIC_IMAGE_PATTERN.search(text) is not None
    if kind:
        text = _KIND_PATTERNS[kind].sub("", text)
    remainder = "_".join(re.findall(r"[^\W_]+", _GENERIC_IMAGE_PATTERN.sub("", text)))
    if split and not kind and remainder in _KIND_BY_LETTER:
        return ParsedName(_KIND_BY_LETTER[remainder], split, "", is_generic=False)
    if kind and remainder == "class":  # as in PASCAL VOC's SegmentationClass
        remainder = ""
    return ParsedName("rgb" if is_generic else kind, split, remainder, is_generic)


def parse_standard_split(name: str) -> str | None:
    """Return the split of a name that contains nothing but a split and a number, as `val` for Validation2017."""
    parsed = parse_name(name)
    is_split_only = parsed.kind is None and parsed.remainder.strip("0123456789") in ("", "set", "data")
    return parsed.split if is_split_only else None


def _extract_split(text: str) -> tuple[str | None, str]:
    """Return the standard name of the first split in `text`, and `text` with an underscore in its position."""
    match = _SPLIT_PATTERN.search(text)
    if not match:
        return None, text
    word = match[1]
    split = "val" if word.startswith(("val", "eval")) else word.removesuffix("ing")
    return split, f"{text[: match.start()]}_{text[match.end() :]}"
