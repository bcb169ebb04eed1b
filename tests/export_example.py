"""Runs the first Python example of docs/export.md."""

import re
from pathlib import Path


def create_intrinsics(width, height):
    """Return a camera's four values by name. All differ, so that a confusion shows."""
    return {"fx": 150.0, "fy": 160.0, "cx": 0.48 * width, "cy": 0.51 * height}


def read_documented_example():
    manual = (Path(__file__).parents[1] / "docs/export.md").read_text()
    return re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]


def run_documented_example(rgb, depth_mm):
    """Return the example's variables, for the file model.onnx in the working directory."""
    variables = {"rgb": rgb, "depth_mm": depth_mm} | create_intrinsics(*depth_mm.shape[::-1])
    exec(read_documented_example(), variables)
    return variables
