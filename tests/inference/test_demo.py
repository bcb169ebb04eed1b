"""`depthfuse demo` finds the motorcycle of its sample pair."""

import json
from pathlib import Path

import numpy as np
import pytest
from run_support import disable_graph_tracing

import depthfuse
from depthfuse.inference.demo import run_demo

MOTORCYCLE_BOX = (115, 75, 685, 450)  # x1, y1, x2, y2, read from the image


@pytest.fixture(scope="module")
def demo_directory(real_backbone, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        disable_graph_tracing(patch)
        return Path(run_demo(out=tmp_path_factory.mktemp("demo"))["out"])


@pytest.fixture(scope="module")
def motorcycle(demo_directory):
    """Return the JSON record of the object with the highest score."""
    return json.loads((demo_directory / "motorcycle.json").read_text())["objects"][0]


def test_motorcycle_has_the_highest_score(motorcycle):
    assert motorcycle["label"] == "motorbike"


def test_box_encloses_the_motorcycle(motorcycle):
    np.testing.assert_allclose(motorcycle["box"], MOTORCYCLE_BOX, atol=60)


def test_distance_is_that_of_the_stereo_depth(motorcycle):
    assert 2.1 < motorcycle["distance_m"] < 2.7


def test_3d_box_is_as_long_as_the_image_implies(motorcycle):
    # 570 pixels at 2.4 m are 1.4 m, for a focal length of 995 pixels.
    assert max(motorcycle["box_3d"]["extent_m"]) == pytest.approx(1.4, abs=0.4)


def test_3d_box_excludes_the_floor_behind_the_spokes(motorcycle):
    assert motorcycle["box_3d"]["extent_m"][1] < 0.8


def test_3d_box_stands_on_the_floor(motorcycle):
    box = motorcycle["robot_box_3d"]
    assert box["center_m"][2] - box["extent_m"][2] / 2 == pytest.approx(0, abs=0.1)


def test_depth_has_the_range_of_the_scene(demo_directory):
    depth_m = depthfuse.read_depth(demo_directory / "motorcycle_depth.png")
    # Middlebury's disparities for this scene range from 7 to 60 pixels.
    assert depth_m[depth_m > 0].min() > 2
    assert depth_m[depth_m > 0].min() < depth_m.max() < 5.1


@pytest.mark.usefixtures("real_backbone", "pytorch_backend")
def test_command_reports_measured_depth(run_command):
    (result,) = json.loads(run_command("demo", "--json").stdout)["results"]
    assert result["depth_source"] == "measured"


@pytest.mark.usefixtures("real_backbone", "pytorch_backend")
@pytest.mark.parametrize("function_name", ["draw_instance_mask", "draw_wireframe"])
def test_overlay_has_a_mask_and_a_3d_box(monkeypatch, function_name):
    calls = []
    monkeypatch.setattr(f"depthfuse.visualization.overlay.{function_name}", lambda *arguments: calls.append(arguments))
    (result,) = run_demo()["results"]
    assert len(calls) == len(result["objects"])
