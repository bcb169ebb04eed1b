"""Reading class lists from text and CSV files."""

from pathlib import Path

import pytest
from dataset_writers import write_file

from depthfuse.datasets.class_lists import read_class_list
from depthfuse.errors import DepthfuseError
from depthfuse.structures import Category


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffwall \r\ncafé\r\n\r\nnear thing\r\n\r\n",
        "#my classes\nwall\ncafé\nnear thing",
        "// my classes\n#\nwall\ncafé\nnear thing",
        "Classes\n-------\nwall\ncafé\nnear thing",
        "Objects in the kitchen:\n\nwall\ncafé\nnear thing",
        "class_name\n0: wall\n1: café\n2: near thing",
        "wall\n# furniture\ncafé\nnear thing",
        "; my classes\nwall\ncafé\nnear thing",
        "3\nwall\ncafé\nnear thing",
        "wall\rcafé\rnear thing",
        "# my classes\n0 wall\n1 café\n2 near thing\n",
        "Pixel Value, Class\n0, wall\n2, near thing\n1, café\n",
        "wall 0\ncafé 1\nnear thing 2",
        "wall=0\nnear thing=2\ncafé=1",
        "wall, café, near thing\n",
        "__ignore__\nwall\ncafé\nnear thing\n",
    ],
)
def test_all_text_formats_give_the_same_classes(text):
    Path("classes.txt").write_bytes(text.encode())
    expected = (Category(0, "wall"), Category(1, "café"), Category(2, "near thing"))
    assert read_class_list("classes.txt").categories == expected


@pytest.mark.parametrize(
    "names",
    [["#8 screw", "#10 screw"], ["#red", "#green"], ["label"], ["2", "3", "ace"], ["background", "", "cup", "box"]],
)
def test_names_that_resemble_a_comment_or_a_heading_are_kept(names):
    class_list = read_class_list(write_file("classes.txt", "\n".join(names)))
    assert [category.name for category in class_list.categories] == [name for name in names if name]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Kitchen\n0: a\n1: b", "no id in 'Kitchen'"),
        (b"My classes\na\nb", "line 1 has 'My classes', which could be a class, or a heading"),
        (b"label\na\nb", "line 1 has 'label'"),
        (b"Kitchen project\n\na\nb", "line 1 has 'Kitchen project'"),
        (b"5\na\nb", "line 1 has '5'"),
        (b"/* list */\na\nb", "line 1 has '/"),
        (b"a\n#b\nc", "line 2 has '#b'"),
        (b"1 euro\n2 euro", "could be ids"),
        (b"a\nb\na", "'a' 2 times"),
        (b"caf\xe9", "UTF-8"),
        pytest.param(b"9" * 18 + b": cup", "out of range", id="huge_id"),
        (b"\n", "empty"),
    ],
)
def test_invalid_class_list_raises_an_error_with_its_name(content, message):
    Path("classes.txt").write_bytes(content)
    with pytest.raises(DepthfuseError, match=rf"classes\.txt.*{message}"):
        read_class_list("classes.txt")


@pytest.mark.parametrize(
    "text",
    [
        '"Pixel Value","Class"\r\n"0","wall"\r\n"7","cup, red"\r\n',
        "id;name;remarks;\n0;wall;checked;\n;;;\n7;cup, red;;\n",
        "name\tid\nwall\t0\ncup, red\t7\n",
        '0,wall\n7,"cup,\nred"\n',
    ],
)
def test_all_csv_dialects_give_the_same_classes(text):
    class_list = read_class_list(write_file("_classes.csv", text))
    assert class_list.categories == (Category(0, "wall"), Category(7, "cup, red"))


@pytest.mark.parametrize("text", ["Report,\n0,wall\n1,cup", "0.0,wall\n1.0,cup", "name,r,g,b\nwall,0,0,0"])
def test_csv_row_that_is_not_an_id_and_a_name_is_rejected(text):
    with pytest.raises(DepthfuseError, match="line 1 is not an id and a name"):
        read_class_list(write_file("_classes.csv", text))
