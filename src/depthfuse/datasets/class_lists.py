"""Reads class lists from text and CSV files, and derives them from annotations."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from depthfuse.datasets.annotations.base import IGNORE_CLASS_NAME, IGNORE_VALUE, ImageAnnotations, is_background
from depthfuse.errors import FileError
from depthfuse.io.class_names import normalize_class_name
from depthfuse.io.files import PathLike, read_csv_rows, read_lines
from depthfuse.io.images import Rgb
from depthfuse.structures import Category

# CVAT's name:r,g,b:parts:actions
_COLOR_LINE = re.compile(
    r"(?P<name>.+?)\s*:\s*(?P<red>\d{1,18})\s*,\s*(?P<green>\d{1,18})\s*,\s*(?P<blue>\d{1,18})\s*(?::.*)?"
)
_DELIMITED_ID_PATTERNS = (
    re.compile(r"(?P<id>\d{1,18})\s*[:,;=\t]\s*(?P<name>.+?)"),  # 0: wall
    re.compile(r"(?P<name>.+?)\s*[:,;=\t]\s*(?P<id>\d{1,18})"),  # wall=0
)
_LEADING_NUMBER_PATTERN = re.compile(r"(?P<id>\d{1,18})[.)]?\s+(?P<name>.+)")  # 0 wall
_TRAILING_NUMBER_PATTERN = re.compile(r"(?P<name>.+?)\s+(?P<id>\d{1,18})")  # wall 0
_COMMENT = re.compile(r"[#;]+(\s|$)|#label|//")
_UNDERLINE = re.compile(r"[-=]{3,}")  # of a heading
_UNSPACED_COMMENT = re.compile(r"#\D")  # #8 screw is a name
_HEADING = re.compile(r"(?i).*[^:]:|\[[^,]*\]|classes|pixel value|(class|category|label)[ _]?(names?|list)")
_POSSIBLE_HEADING = re.compile(
    r"(?i)([#;%]|--|/\*|<!--|[\"']{3}).*|"  # the comments of other languages
    r"class|category|label|name|objects|(.*[ _])?(classes|categories|labels|names)\b.*"
)
_COLUMN_TITLE = r"(pixel value|value|id|index|class|name|label)\w*"
_HEADER = re.compile(rf"(?i){_COLUMN_TITLE}\s*[,;\t]\s*{_COLUMN_TITLE}")
_VOC_VOID_COLOR = (224, 224, 192)

type NumberedLine = tuple[int, str]


@dataclass(frozen=True)
class ClassList:
    """Classes sorted by id, and the id of each mask color if the list defines colors."""

    categories: tuple[Category, ...]
    colors: Mapping[Rgb, int] | None = None


def read_class_list(path: PathLike) -> ClassList:
    """Read a list of names with ids from 0, a list of `id: name` lines, a CSV table, or CVAT's labelmap.txt."""
    is_csv = str(path).lower().endswith(".csv")
    all_lines = _read_csv_as_lines(path) if is_csv else read_lines(path)
    numbered_lines = _remove_preamble(all_lines)
    lines = [line for _, line in numbered_lines]
    if not lines:
        raise FileError(path, "is empty.", "Write one class name on each line, or remove the file.")
    if all(line.endswith(":::") for line in lines):  # a CVAT export without masks has no colors
        return build_class_list(enumerate(line.rstrip(":") for line in lines), path)
    if any(_COLOR_LINE.fullmatch(line) or line.rstrip("\"',").endswith("::") for line in lines):
        return _parse_color_lines([line for line in lines if line[0] != "#"], path)
    for pattern in (*_DELIMITED_ID_PATTERNS, _LEADING_NUMBER_PATTERN, _TRAILING_NUMBER_PATTERN):
        if entries := _parse_lines_with_ids(lines, pattern, path):
            return build_class_list(entries, path)
    comment_numbers = {number for number, line in all_lines if _COMMENT.match(line)}
    _require_unambiguous_lines(numbered_lines, comment_numbers, path)
    names = lines[0].split(",") if len(lines) == 1 else lines
    if names[0] == IGNORE_CLASS_NAME:  # labelme's list starts at the id -1
        names = names[1:]
    return build_class_list(enumerate(names), path)


def build_class_list(entries: Iterable[tuple[int, str]], source: object) -> ClassList:
    """Return the classes with the (id, name) `entries`. Raise FileError, naming `source`, if any is invalid."""
    categories = [Category(class_id, normalize_class_name(name)) for class_id, name in entries]
    categories.sort(key=lambda category: category.id)
    _require_unique([category.name for category in categories], source)
    _require_unique([category.id for category in categories], source)
    if not all(category.name and 0 <= category.id < IGNORE_VALUE for category in categories):
        fix = f"Give ids from 0 to {IGNORE_VALUE - 1}."
        raise FileError(source, "has a class without a name, or an id out of range.", fix)
    return ClassList(tuple(categories))


def has_background(categories: Iterable[Category]) -> bool:
    """Return whether one of `categories` is the background class."""
    return any(is_background(category.name) for category in categories)


def _require_unique(values: Sequence[str | int], source: object) -> None:
    if len(set(values)) < len(values):
        [(value, count)] = Counter(values).most_common(1)
        raise FileError(source, f"lists {value!r} {count} times.", "Give each class a unique name and id.")


def _remove_preamble(lines: list[NumberedLine]) -> list[NumberedLine]:
    """Return `lines` without comments, column headers, a heading such as `Classes:`, and the count of classes."""
    lines = [(number, line) for number, line in lines if not _is_markup(line)]
    start = 0
    if not all(line.startswith("#") for _, line in lines):
        while _UNSPACED_COMMENT.match(lines[start][1]):
            start += 1
    heading_flags = [_HEADING.fullmatch(line) is not None for _, line in lines[start : start + 2]]
    if heading_flags == [True, False]:
        start += 1
    lines = lines[start:]
    if _starts_with_only_number(lines) and lines[0][1] == str(len(lines) - 1):
        return lines[1:]
    return lines


def _is_markup(line: str) -> bool:
    return bool(_COMMENT.match(line) or _UNDERLINE.fullmatch(line) or _HEADER.fullmatch(line))


def _starts_with_only_number(lines: list[NumberedLine]) -> bool:
    """Return whether the first of several lines is an integer, and no other line is."""
    number_flags = [line.isdecimal() for _, line in lines]
    return len(lines) > 1 and number_flags[0] and not any(number_flags[1:])


def _require_unambiguous_lines(lines: list[NumberedLine], comment_numbers: set[int], path: PathLike) -> None:
    """Raise FileError for a line that may be a heading or a comment, since it would shift the ids of later names."""
    if len(lines) < 2:
        return
    (first_number, first_name), (second_number, second_name), *_ = lines
    suspect_lines = [(number, line) for number, line in lines if _UNSPACED_COMMENT.match(line)]
    if len(suspect_lines) == len(lines):
        suspect_lines = []
    has_later_gap = lines[-1][0] - second_number > len(lines) - 2
    # A comment between the first two names starts a section, or replaces a class.
    has_first_gap = second_number > first_number + 1 and comment_numbers.isdisjoint(range(first_number, second_number))
    is_set_apart = has_first_gap and len(lines) > 2 and not has_later_gap and not is_background(first_name)
    is_heading = _POSSIBLE_HEADING.fullmatch(first_name) and not _POSSIBLE_HEADING.fullmatch(second_name)
    if is_set_apart or is_heading or _starts_with_only_number(lines):
        suspect_lines = lines[:1]
    if suspect_lines:
        number, line = suspect_lines[0]
        fix = "If it is a class, write each line as `id: name`. Otherwise remove the line, or start it with `# `."
        raise FileError(path, f"line {number} has {line!r}, which could be a class, or a heading or a comment.", fix)


def _read_csv_as_lines(path: PathLike) -> list[NumberedLine]:
    """Return each row of a CSV file as a line. If there is a header, the columns after the first two are ignored."""
    rows = read_csv_rows(path)
    if rows and _HEADER.fullmatch("\t".join(rows[0][1][:2])):
        rows = [(line_number, cells[:2]) for line_number, cells in rows[1:]]
    has_only_names = len(rows) < 2 or all(len(cells) == 1 for _, cells in rows)
    if not has_only_names:
        for line_number, cells in rows:
            if len(cells) != 2 or not any(map(str.isdigit, cells)):
                fix = "Keep only these two columns, and no title."
                raise FileError(path, f"line {line_number} is not an id and a name.", fix)
    return [(line_number, ",".join(map(normalize_class_name, cells))) for line_number, cells in rows]


def _parse_lines_with_ids(lines: list[str], pattern: re.Pattern[str], path: PathLike) -> list[tuple[int, str]] | None:
    """Return the (id, name) of each line, or None if the numbers that `pattern` matches are not ids.

    Raise FileError if only some lines have ids, or if the numbers could be either ids or parts of the names.
    """
    matches = filter(None, map(pattern.fullmatch, lines))
    entries = [(int(match["id"]), match["name"].strip("\"'")) for match in matches]
    ids = [class_id for class_id, _ in entries]
    is_delimited = pattern in _DELIMITED_ID_PATTERNS
    if 2 * len(entries) <= len(lines):
        return None
    if pattern is _TRAILING_NUMBER_PATTERN and len({name for _, name in entries}) < len(entries):
        return None  # names such as `class 0` and `class 1`
    if not is_delimited and len(set(ids)) < len(ids):
        return None

    if len(entries) < len(lines):
        max_first_id = 1 if is_delimited else 0
        if min(ids) > max_first_id:
            return None  # names such as `speed limit: 30`
        line = next(line for line in lines if not pattern.fullmatch(line))
        raise FileError(path, f"has no id in {line!r}, unlike most lines.", "Write each line as `id: name`.")
    if is_delimited or 0 in ids:
        return entries
    if len(entries) > 1 and ids == sorted(ids):
        first_id, first_name = entries[0]
        fix = f"Write each line as `id: name`, such as `{first_id}: {first_name}` or `0: {lines[0]}`."
        raise FileError(path, "has numbers that could be ids or parts of the names.", fix)
    return None


def _parse_color_lines(lines: list[str], path: PathLike) -> ClassList:
    """Return the classes and colors in the lines of CVAT's labelmap.txt. A class's id is the index of its line."""
    fix = "Write each line as `name:red,green,blue`, with a unique color."
    names = []
    id_by_color: dict[Rgb, int] = {}
    for class_id, line in enumerate(lines):
        match = _COLOR_LINE.fullmatch(line)
        if not match:
            raise FileError(path, f"has no color in {line!r}.", fix)
        names.append(match["name"])
        id_by_color[int(match["red"]), int(match["green"]), int(match["blue"])] = class_id
    if len(id_by_color) < len(names):
        raise FileError(path, "assigns one color to two classes.", fix)
    categories = build_class_list(enumerate(names), path).categories
    return ClassList(categories, {_VOC_VOID_COLOR: IGNORE_VALUE, **id_by_color})


@dataclass
class AnnotatedClasses:
    """Accumulates the classes that occur in annotations. A class is identified by name, and keeps its first id."""

    id_by_name: dict[str, int | None] = field(default_factory=dict)  # None in a format without ids
    segmented_names: set[str] = field(default_factory=set)  # the classes of objects that have a segmentation
    image_count: int = 0
    unread_field_count: int = 0  # images in which a shape has keypoints or custom attributes
    zero_area_count: int = 0  # points and lines, which have no area

    def add(self, image_annotations: ImageAnnotations) -> None:
        """Record the classes of one image's annotations."""
        self.image_count += 1
        self.unread_field_count += image_annotations.has_unread_fields
        for annotation in image_annotations.annotations:
            if not annotation.box:
                if not annotation.segmentation:
                    self.zero_area_count += 1
                continue
            x1, y1, x2, y2 = annotation.box
            if x1 != x2 and y1 != y2:
                self.id_by_name.setdefault(annotation.class_name, annotation.class_id)
                if annotation.segmentation and not annotation.is_crowd:
                    self.segmented_names.add(annotation.class_name)

    def assign_ids(self, id_by_name: Mapping[str, int]) -> None:
        """Give the recorded classes in `id_by_name` those ids, which take precedence over any other class's id."""
        assigned_ids = {normalize_class_name(name): class_id for name, class_id in id_by_name.items()}
        recorded_ids = {name: class_id for name, class_id in assigned_ids.items() if name in self.id_by_name}
        self.id_by_name = recorded_ids | self.id_by_name | recorded_ids  # the first operand sets the order

    def build_box_classes(self, listed_classes: Sequence[Category]) -> tuple[Category, ...]:
        """Return the recorded classes, sorted by id.

        A format without ids takes them from `listed_classes`, provided that it has all the names. Classes without an
        id, or whose id is taken, are numbered alphabetically after the others, from 1 if there are no others.
        """
        listed_ids = {category.name: category.id for category in listed_classes}
        if not listed_ids.keys() >= self.id_by_name.keys():
            listed_ids = {}
        name_by_id: dict[int, str] = {}
        unnumbered_names = []
        for name, annotated_id in self.id_by_name.items():
            class_id = listed_ids.get(name) if annotated_id is None else annotated_id
            if class_id is None or class_id in name_by_id:
                unnumbered_names.append(name)
            else:
                name_by_id[class_id] = name
        name_by_id.update(enumerate(sorted(unnumbered_names), max(name_by_id, default=0) + 1))
        return tuple(Category(class_id, name) for class_id, name in sorted(name_by_id.items()))


def build_mask_classes(box_classes: Sequence[Category], segmented_names: Collection[str]) -> tuple[Category, ...]:
    """Return the `box_classes` in `segmented_names`. A missing background is prepended, with id 0 if that is free."""
    id_limit = IGNORE_VALUE - 1  # leaves one id for the background
    categories = [category for category in box_classes if category.name in segmented_names]
    if not all(0 <= category.id < id_limit for category in categories):
        categories = [Category(class_id, category.name) for class_id, category in enumerate(categories, 1)]
    if has_background(categories):
        return tuple(categories)
    used_ids = {category.id for category in (*box_classes, *categories) if category.id < id_limit}
    background_id = max(used_ids) + 1 if 0 in used_ids else 0
    return (Category(background_id, "background"), *categories)
