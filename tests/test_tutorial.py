"""Runs the commands of docs/tutorial.md on a synthetic recording, without pretrained weights."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from bag_writers import write_rgbd_recording
from scenes import CATEGORIES, NEAR_MM, RED_MM, generate_scene

from depthfuse import Camera
from depthfuse.labeling.box_segmenter import BoxSegmenter
from depthfuse.labeling.mask_logits import MaskLogits

TUTORIAL = Path(__file__).parents[1] / "docs/tutorial.md"
FRAMES_PER_SCENE = 3
SCENES = [generate_scene(seed) for seed in range(16) for _ in range(FRAMES_PER_SCENE)]


def predict_filled_boxes(_segmenter, _frame, prompts):
    """Replace SAM's masks by the boxes themselves, which is correct for the scenes' rectangles."""
    boxes = np.rint([prompt.box for prompt in prompts]).astype(int).tolist()
    return [MaskLogits(np.ones((y2 - y1, x2 - x1), np.float32), x1, y1, 0.9) for x1, y1, x2, y2 in boxes]


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def annotate_five_frames():
    """Write what CVAT exports: all images, and the boxes of the first five by rank."""
    records = sorted(read_json_lines("frames/frames.jsonl"), key=lambda record: record["rank"])
    images = [
        {"id": index + 1, "file_name": Path(record["image"]).name, "width": 112, "height": 84}
        for index, record in enumerate(records)
    ]
    boxes = [
        {**box, "image_id": index + 1}
        for index, record in enumerate(records[:5])
        for box in SCENES[record["frame"]].boxes
    ]
    annotations = [{**box, "id": index + 1, "segmentation": [], "iscrowd": 0} for index, box in enumerate(boxes)]
    Path("frames/annotations").mkdir()
    document = {"images": images, "annotations": annotations, "categories": CATEGORIES}
    Path("frames/annotations/instances_default.json").write_text(json.dumps(document))


@pytest.mark.usefixtures("pixel_embedder", "pytorch_backend", "skip_validation")
def test_commands_lead_from_a_recording_to_tracked_objects(run_command, tiny_settings, monkeypatch):
    monkeypatch.setattr(BoxSegmenter, "__init__", lambda *_: None)
    monkeypatch.setattr(BoxSegmenter, "predict_logits", predict_filled_boxes)
    frames = [(scene.rgb, scene.depth_mm) for scene in SCENES]
    write_rgbd_recording(Path("recording.bag"), frames, Camera(100, 100, 55.5, 41.5, 112, 84))
    settings = {**tiny_settings, "steps": 70, "views": 2, "min_pasted_views": 0, "tuned_blocks": 0}

    for command in re.findall(r"^depthfuse (.+)$", TUTORIAL.read_text(), re.MULTILINE):
        arguments = shlex.split(re.sub(r"--minutes \d+", "", command))  # a fixed number of steps replaces it
        if arguments[0] == "check":
            annotate_five_frames()
        if arguments[0] == "train":
            arguments += [f"--set={key}={value}" for key, value in settings.items()]
        result = run_command(*arguments)
        assert result.exit_code == 0, result.stderr

    last_frames = read_json_lines("tracks/frames.jsonl")[FRAMES_PER_SCENE - 1 :: FRAMES_PER_SCENE]
    distances_m = [
        {item["label"]: round(item["position_m"][2], 2) for item in frame["objects"] if item["track_id"] is not None}
        for frame in last_frames
    ]
    expected = {"red thing": RED_MM / 1000, "near thing": NEAR_MM / 1000}
    assert distances_m.count(expected) >= 0.75 * len(last_frames)
    assert Path("tracks/scene.rrd").is_file()
