"""The limits of the YAML and JSON readers."""

from pathlib import Path

import pytest

from depthfuse.errors import FileError
from depthfuse.io.files import read_bytes, read_json, read_yaml


def parse_yaml(text):
    Path("file.yaml").write_text(text)
    return read_yaml("file.yaml", "")


def build_alias_chain(length, width):
    lines = [f"a{index + 1}: &a{index + 1} [{', '.join([f'*a{index}'] * width)}]" for index in range(length)]
    return "\n".join(["a0: &a0 x", *lines])


def test_an_alias_repeats_its_anchor():
    assert parse_yaml("train: &paths [a, b]\nval: *paths") == {"train": ["a", "b"], "val": ["a", "b"]}


def test_explicit_keys_take_precedence_over_merged_ones():
    document = parse_yaml("left: &left {fx: 500, cx: 1}\nright: {cx: 2, <<: *left}")
    assert document["right"] == {"fx": "500", "cx": "2"}


def test_nesting_up_to_the_limit_is_read():
    assert str(parse_yaml("[" * 50 + "x" + "]" * 50)) == "[" * 50 + "'x'" + "]" * 50


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(build_alias_chain(12, 9), "more than 1,000,000 characters", id="exponential aliases"),
        pytest.param(f"a: &a {'x' * 2000}\nb: [{'*a, ' * 600}]", "more than 1,000,000", id="repeated long string"),
        pytest.param(build_alias_chain(60, 1), "more than 50 levels", id="nested aliases"),
        pytest.param("[" * 51 + "x" + "]" * 51, "more than 50 levels", id="nested lists"),
        ("&a [*a]", "inside its own anchor"),
        ("a: 1\na: 2", "duplicate key 'a'"),
        ("<<: 1", "without a mapping"),
        (r'"\UFFFFFFFF"', "not valid YAML"),
    ],
)
def test_invalid_yaml_is_rejected(text, message):
    with pytest.raises(FileError, match=message):
        parse_yaml(text)


def test_deeply_nested_json_is_rejected():
    Path("file.json").write_text("[" * 100_000 + "]" * 100_000)
    with pytest.raises(FileError, match="recursion limit"):
        read_json("file.json", list, "")


def test_a_path_with_a_null_character_is_rejected():
    with pytest.raises(FileError, match="not a valid path"):
        read_bytes("a\0b")
