"""The COCO results stay valid JSON if a run is interrupted or killed."""

import io
import json
from contextlib import closing
from pathlib import Path

import pytest

from depthfuse.inference.writers.coco_writer import CocoResultsWriter
from depthfuse.inference.writers.frame_writer import FrameOutput
from depthfuse.structures import Category

CATEGORIES = [Category(1, "cup")]


class InterruptedFile(io.StringIO):
    """Raises KeyboardInterrupt halfway through the text that contains the image name `interrupted.png`."""

    def write(self, text):
        if "interrupted.png" in text:
            super().write(text[: len(text) // 2])
            raise KeyboardInterrupt
        return super().write(text)


def build_output(image_name):
    detection = {"box": [1, 2, 4, 6], "label": "cup", "score": 0.5, "distance_m": None, "depth_source": None}
    return FrameOutput(image_name, {"image": image_name, "objects": [detection] * 2}, None, [None] * 2)


@pytest.mark.parametrize("completed_names", [[], ["a.png", "b.png"]])
def test_interrupted_frame_is_discarded(completed_names):
    file = InterruptedFile()
    with pytest.raises(KeyboardInterrupt), closing(CocoResultsWriter(file, CATEGORIES, None)) as writer:
        for name in [*completed_names, "interrupted.png"]:
            writer.write_frame(build_output(name))
    assert [entry["image_id"] for entry in json.loads(file.getvalue())] == sorted(completed_names * 2)


def test_file_is_valid_before_it_is_closed():
    path = Path("results.json")
    with path.open("w") as file:
        CocoResultsWriter(file, CATEGORIES, None).write_frame(build_output("a.png"))
        assert [entry["bbox"] for entry in json.loads(path.read_text())] == [[1, 2, 3, 4]] * 2
