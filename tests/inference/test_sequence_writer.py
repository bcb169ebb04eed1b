"""The per-run files after an interrupt."""

import csv
import json
import signal
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest

from depthfuse.inference.writers.sequence_writer import SequenceWriter
from depthfuse.io.video import VideoWriter

OBJECT_FIELDS = ("class_id", "score", "box", "distance_m", "valid_share", "position_m", "size_m", "robot_position_m")


def build_output(index):
    detection = {"label": "chair", **dict.fromkeys(OBJECT_FIELDS)}
    result = {"frame": index, "objects": [detection]}
    return SimpleNamespace(result=result, video_frame=np.full((16, 16, 3), index, np.uint8))


@pytest.fixture(params=[1, 3], ids="{} frames".format)
def frame_count(request, monkeypatch):
    """Write frames until SIGINT arrives inside the encoding of the last one, and return the number of frames."""
    write_video_frame = VideoWriter.write

    def write_after_interrupt(writer, image, time_s):
        if image[0, 0, 0] == request.param - 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        write_video_frame(writer, image, time_s)

    def write_frames():
        with closing(SequenceWriter(Path(), ("video", "jsonl", "csv"), 10, (), None)) as writer:
            for index in range(10):
                writer.write_frame(build_output(index))

    monkeypatch.setattr(VideoWriter, "write", write_after_interrupt)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    with pytest.raises(KeyboardInterrupt):
        write_frames()
    return request.param


def test_write_error_is_raised_in_the_caller():
    writer = SequenceWriter(Path("missing"), ("jsonl",), 10, (), None)
    with closing(writer), pytest.raises(FileNotFoundError):
        writer.write_frame(build_output(0))


def test_interrupted_video_has_all_frames(frame_count):
    with av.open("overlay.mp4") as container:
        assert len(list(container.decode(video=0))) == frame_count


def test_interrupted_json_lines_have_all_frames(frame_count):
    lines = Path("frames.jsonl").read_text().splitlines()
    assert [json.loads(line)["frame"] for line in lines] == list(range(frame_count))


def test_interrupted_csv_has_all_frames(frame_count):
    rows = csv.DictReader(Path("objects.csv").read_text(encoding="utf-8-sig").splitlines())
    assert [int(row["frame"]) for row in rows] == list(range(frame_count))
