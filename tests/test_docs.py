"""The documentation agrees with the package, and its links resolve."""

import dataclasses
import inspect
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import depthfuse
from depthfuse.config.model_store import find_model, get_bundled_names

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

generator = SimpleNamespace(**runpy.run_path(str(ROOT / "docs/generate_api.py")))
PUBLIC_OBJECTS = generator.get_public_objects()
FUNCTION_NAMES = [name for name, value in PUBLIC_OBJECTS.items() if inspect.isfunction(value)]
DATACLASS_NAMES = [name for name, value in PUBLIC_OBJECTS.items() if dataclasses.is_dataclass(value)]

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read_prose(page):
    """Return the Markdown of `page` without its code blocks."""
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def find_relative_links(page):
    """Return the targets of the links and images in `page`, except for URLs."""
    return [target for target in re.findall(r"\]\(([^)]+)\)", read_prose(page)) if "://" not in target]


def find_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(page, target):
    """Return whether the file that `target` names relative to `page` exists, and has the anchor if there is one."""
    relative_path, _, anchor = target.partition("#")
    path = page.parent / relative_path if relative_path else page
    if not path.exists():
        return False
    return not anchor or anchor in find_anchors(path)


def test_api_reference_is_current():
    committed_text = generator.OUTPUT_PATH.read_text(encoding="utf-8")
    assert committed_text == generator.generate_reference(), "Run `python docs/generate_api.py`."


def test_api_reference_has_a_section_for_each_exported_name():
    anchors = find_anchors(generator.OUTPUT_PATH)
    assert [name for name in depthfuse.__all__ if name.lower() not in anchors] == []


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_name_has_a_docstring(name):
    # A dataclass without a docstring gets its signature as one, which does not end with a period.
    assert generator.parse_docstring(PUBLIC_OBJECTS[name]).description.endswith(".")


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_docstring_describes_exactly_the_parameters(name):
    function = PUBLIC_OBJECTS[name]
    parameter_names = [parameter.name for parameter in generator.get_parameters(function)]
    assert list(generator.parse_docstring(function).entries) == parameter_names


@pytest.mark.parametrize("name", DATACLASS_NAMES)
def test_docstring_describes_exactly_the_fields(name):
    field_names = list(PUBLIC_OBJECTS[name].__dataclass_fields__)  # with each InitVar
    assert list(generator.parse_docstring(PUBLIC_OBJECTS[name]).entries) == field_names


@for_each_page
def test_relative_links_and_anchors_resolve(page):
    assert [target for target in find_relative_links(page) if not is_valid_link(page, target)] == []


@for_each_page
def test_mentioned_source_files_exist(page):
    paths = re.findall(r"(?:\w+/)+\w+\.(?:py|sh)\b", page.read_text(encoding="utf-8"))
    base_directories = (ROOT, ROOT / "src/depthfuse")
    assert [path for path in paths if not any((base / path).exists() for base in base_directories)] == []


def test_readme_links_to_every_page():
    linked_pages = {ROOT / target for target in find_relative_links(ROOT / "README.md")}
    assert set(PAGES) - linked_pages == {ROOT / "README.md"}


def read_card_section(heading):
    """Return the text between `heading` and the next heading of docs/models.md."""
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", read_prose(ROOT / "docs/models.md"), re.DOTALL | re.MULTILINE)[
        1
    ]


def test_exactly_the_bundled_models_have_a_card():
    assert sorted(re.findall(r"^## `(.+)`$", read_prose(ROOT / "docs/models.md"), re.MULTILINE)) == get_bundled_names()


@pytest.mark.parametrize("model_name", get_bundled_names())
def test_card_states_the_backbone_and_the_input_size(model_name):
    config = find_model(model_name).config
    rows, columns = config.grid
    assert f"`{config.backbone}` at {14 * columns}x{14 * rows}" in read_card_section(f"`{model_name}`")


@pytest.mark.parametrize("model_name", get_bundled_names())
@pytest.mark.parametrize("kind", ["mask", "box"])
def test_card_links_to_the_classes_of_the_model(model_name, kind):
    documented = []
    if link := re.search(rf"\[(\w+ {kind} classes)\]", read_card_section(f"`{model_name}`")):
        section = read_card_section(link[1])
        first_id, last_id = map(int, re.search(r"ids (\d+) to (\d+)", section).groups())
        documented = list(zip(range(first_id, last_id + 1), re.findall(r"`(.+?)`", section), strict=True))
    categories = getattr(find_model(model_name).config.architecture, f"{kind}_classes")
    assert documented == [(category.id, category.name) for category in categories]
