"""The README's example is part of the file that mypy checks."""

import re
from pathlib import Path


def test_readme_example_is_type_checked():
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    assert example in Path(__file__).with_name("public_api.py").read_text(encoding="utf-8")
