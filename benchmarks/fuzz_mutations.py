"""Mutates the content of a valid file at the level of its bytes, its tokens or its structure."""

import copy
import io
import json
import re
import struct
from collections.abc import Callable, Iterator
from itertools import product
from random import Random
from xml.etree import ElementTree

import numpy as np
import yaml

MAX_MUTATION_COUNT = 3

_NUMBER = re.compile(rb"-?\d+(?:\.\d+)?")
_TOKEN = re.compile(_NUMBER.pattern + rb"|[A-Za-z_]+")
_NUMBERS = [
    *b"0 -1 1 2 255 256 65535 65536 64000 2147483648 18446744073709551616 0.5 -0.0 1e-320 1e-30 1e38 1e308".split(),
    *b'nan NaN inf "nan" "inf"'.split(),
]
_TOKENS = [
    *_NUMBERS,
    *b"-inf Infinity .inf 1e999 null none true".split(),
    *b"[] {} [[]] ' \" # * {name} {split} &a *a 1,5 0x10 1_0".split(),
    *(text.encode() for text in ("", " ", "\n", "\0", "\u00b2", "\u0663", "\u00e9", "\ufeff", "\\ud800")),
    b"9" * 400,
    b"9" * 5000,
    b"a" * 300,
    b"[" * 2000 + b"]" * 2000,
]
_VALUES = [
    *(None, True, 0, -1, 0.5, 64000, 2**31, 2**64, 10**400, 1e308, 1e-320, float("nan"), float("inf")),
    *("", " ", "nan", "inf", "1e999", "a", "\0", "\u00b2", [], [[]], [0], [0, 0], [None], ["a"], {}, {"a": {}}),
]
_INTEGERS = [0, 1, 255, 30_000, 2**15, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1]
_ROS_SUFFIXES = (".bag", ".db3", ".mcap", ".cdr")
_NONZERO_BYTE = re.compile(rb"[^\0]")
_BINARY_FIELDS = [
    *(struct.pack("<I", value) for value in _INTEGERS),
    *(struct.pack("<d", value) for value in (0, -1, 1e-320, 1e30, 1e308, np.inf, np.nan)),
]
_SHAPES = [(), (0,), (5,), (0, 0), (0, 4), (1, 1), (2, 4), (2, 5), (12, 16), (12, 16, 0), (12, 16, 2), (1, 12, 16, 1)]
_DTYPES = ["?", "i1", "u1", ">u2", "i8", "u8", "f2", ">f4", "f8", "c8", "U1", "S1", "m8[s]", "i4,f4"]

type Mutation = Callable[[bytes, Random], bytes]


def mutate_content(content: bytes, suffix: str, random: Random) -> bytes:
    """Return the valid `content` of a file with `suffix` after 1 to `MAX_MUTATION_COUNT` random mutations."""
    # Only the first mutation can parse the structure, because the content may be invalid afterwards.
    mutate_structure = _STRUCTURE_MUTATION_BY_SUFFIX.get(suffix, _mutate_lines)
    content = random.choice([mutate_structure, _mutate_number, _mutate_token, _mutate_bytes])(content, random)
    for _ in range(random.choice([0, 0, 1, MAX_MUTATION_COUNT - 1])):
        content = random.choice([_mutate_number, _mutate_token, _mutate_bytes])(content, random)
    return content


def sweep_numbers(content: bytes, file_name: str) -> Iterator[tuple[int, int, bytes]]:
    """Yield the start and the end of each number in `content`, with each boundary value that may replace it."""
    if file_name.endswith(_ROS_SUFFIXES):
        for match, field in product(_NONZERO_BYTE.finditer(content), _BINARY_FIELDS):
            # A small little-endian integer has its nonzero byte first, and a round float64 has it last.
            start = max(match.end() - 8, 0) if len(field) == 8 else match.start()
            yield start, start + len(field), field
        return
    for match, number in product(_NUMBER.finditer(content), _NUMBERS):
        yield match.start(), match.end(), number


def _mutate_bytes(content: bytes, random: Random) -> bytes:
    """Truncate the content, or replace, insert, delete or repeat a few bytes."""
    start = random.randint(0, len(content))
    stop = start + random.randint(1, 8)
    head = content[:start]
    match random.randrange(5):
        case 0:
            return head
        case 1:
            return head + random.randbytes(1) + content[start + 1 :]
        case 2:
            return head + random.randbytes(stop - start) + content[start:]
        case 3:
            return head + content[stop:]
    return head + content[start:stop] * random.choice([2, 1000]) + content[stop:]


def _mutate_number(content: bytes, random: Random) -> bytes:
    """Replace a number with a boundary value. The syntax stays valid, so the input reaches the code after parsing."""
    matches = list(_NUMBER.finditer(content))
    if not matches:
        return content + random.choice(_NUMBERS)
    match = random.choice(matches)
    return content[: match.start()] + random.choice(_NUMBERS) + content[match.end() :]


def _mutate_token(content: bytes, random: Random) -> bytes:
    """Replace a number or a word with a boundary value, or with another token of the content."""
    matches = list(_TOKEN.finditer(content))
    if not matches:
        return content + random.choice(_TOKENS)
    match = random.choice(matches)
    token = random.choice(_TOKENS) if random.randrange(5) else random.choice(matches)[0]
    return content[: match.start()] + token + content[match.end() :]


def _mutate_lines(content: bytes, random: Random) -> bytes:
    """Delete a line, or copy one to another index."""
    lines = content.split(b"\n")
    index = random.randrange(len(lines))
    lines[index : index + 1] = random.choice([[], [random.choice(lines), lines[index]]])
    return b"\n".join(lines)


def _mutate_integer_field(content: bytes, random: Random) -> bytes:
    """Overwrite 4 bytes near the start, where a binary header has its sizes and offsets, with a boundary value."""
    start = 2 * random.randrange(min(len(content), 200) // 2)
    field = struct.pack(random.choice(["<I", ">I"]), random.choice(_INTEGERS))
    return content[:start] + field + content[start + len(field) :]


def _mutate_binary_field(content: bytes, random: Random) -> bytes:
    """Overwrite an integer or a float64 anywhere with a boundary value, which keeps the file's offsets valid."""
    start = random.randrange(len(content))
    field = random.choice(_BINARY_FIELDS)
    return content[:start] + field + content[start + len(field) :]


def _mutate_tree(document: object, random: Random) -> object:
    """Replace, wrap, delete or duplicate one value of a decoded JSON or YAML document."""
    root = [document]
    slots = [(root, 0)]
    for container, key in slots:  # the list grows during the iteration
        child = container[key]
        if isinstance(child, dict | list):
            slots += [(child, child_key) for child_key in (child if isinstance(child, dict) else range(len(child)))]
    container, key = random.choice(slots)
    match random.randrange(6):
        case 0 if container is not root:
            del container[key]
        case 1:
            container[key] = [container[key]] * random.randint(1, 2)
        case 2:
            other_container, other_key = random.choice(slots)
            container[key] = copy.deepcopy(other_container[other_key])
        case _:
            container[key] = random.choice(_VALUES)
    return root[0]


def _mutate_json(content: bytes, random: Random) -> bytes:
    return json.dumps(_mutate_tree(json.loads(content), random)).encode()


def _mutate_yaml(content: bytes, random: Random) -> bytes:
    return yaml.safe_dump(_mutate_tree(yaml.safe_load(content), random), sort_keys=False).encode()


def _mutate_xml(content: bytes, random: Random) -> bytes:
    """Delete, empty or duplicate one element, or delete one of its attributes."""
    root = ElementTree.fromstring(content)
    parent, element = random.choice([(parent, child) for parent in root.iter() for child in parent])
    match random.randrange(4):
        case 0:
            element.clear()
        case 1:
            random.choice(list(root.iter())).append(copy.deepcopy(element))
        case 2 if element.attrib:
            del element.attrib[random.choice(list(element.attrib))]
        case _:
            parent.remove(element)
    return ElementTree.tostring(root)


def _mutate_array(content: bytes, random: Random) -> bytes:
    """Change the shape, the dtype or the values of an NPY file."""
    values = np.load(io.BytesIO(content))
    match random.randrange(3):
        case 0:
            values = np.resize(values, random.choice(_SHAPES))
        case 1:
            values = np.ones(values.shape, random.choice(_DTYPES))
        case 2:
            values = values.astype(float)
            values.flat[:: random.choice([1, 7])] = random.choice([0, -1, 1e-320, 1e-40, 3e38, 1e308, np.nan, np.inf])
    file = io.BytesIO()
    np.save(file, values)
    return file.getvalue()


_STRUCTURE_MUTATION_BY_SUFFIX: dict[str, Mutation] = {
    ".json": _mutate_json,
    ".yaml": _mutate_yaml,
    ".xml": _mutate_xml,
    ".npy": _mutate_array,
    **dict.fromkeys([".png", ".jpg", ".bmp", ".gif", ".tiff", ".exr", ".flo", ".npz"], _mutate_integer_field),
    **dict.fromkeys(_ROS_SUFFIXES, _mutate_binary_field),
}
