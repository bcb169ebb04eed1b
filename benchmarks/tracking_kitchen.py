"""Measures the ids and the positional spread of the chairs and the table in 7-Scenes' kitchen, and the time per frame.

The sequence has no annotations. A language model identified the objects in the frames, and marked two pixels on the
top rail of each chair. A chair detection belongs to the chair whose rail, projected with the frame's pose, overlaps
its box most. There is one table. Neither rule uses the tracker or the detection's meters.
"""

import argparse
import time
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tables import format_milliseconds, print_header, print_row

import depthfuse

FRAME_RATE = 30  # of the numbers in the file names
# The frame number, and the x and y of two pixels of the depth map.
TOP_RAILS = {
    "Chair at the end": (0, (190, 135), (290, 128)),
    "Chair at the side, left": (300, (160, 190), (300, 190)),
    "Chair at the side, right": (324, (490, 158), (610, 182)),
}
BOX_MARGIN = 60  # pixels, because color and depth are only roughly aligned
TIMED_OBJECT_COUNT = 10


class PosedFrame(NamedTuple):
    number: int
    prediction: depthfuse.Prediction
    pose: np.ndarray


def predict_sequence(directory: Path, model: depthfuse.Model) -> list[PosedFrame]:
    frames = []
    for image_path in sorted(directory.glob("frame-*.color.jpg")):
        stem = image_path.name.removesuffix(".color.jpg")
        depth_path = directory / f"{stem}.depth.png"
        prediction = model.predict(image_path, depth_path, camera=directory / "camera-intrinsics.txt", depth_unit="mm")
        frames.append(PosedFrame(int(stem[-6:]), prediction, np.loadtxt(directory / f"{stem}.pose.txt")))
    return frames


def locate_rails(frames: list[PosedFrame]) -> dict[str, np.ndarray]:
    """Return (20, 3) world points along each chair's top rail."""
    rails_m = {}
    for name, (number, *pixels) in TOP_RAILS.items():
        _, prediction, pose = next(frame for frame in frames if frame.number == number)
        columns, rows = np.array(pixels).T
        ends_m = prediction.camera.unproject(rows, columns, prediction.depth[rows, columns])
        rails_m[name] = np.linspace(*ends_m, 20) @ pose[:3, :3].T + pose[:3, 3]
    return rails_m


def identify_object(item: depthfuse.DetectedObject, frame: PosedFrame, rails_m: dict[str, np.ndarray]) -> str | None:
    """Return the name of the physical object that `item` shows, or None if it is neither a chair nor the table."""
    if item.label != "chair":
        return "Table" if item.label == "table" else None
    camera = frame.prediction.camera
    box = np.array(item.box)
    overlaps = {}
    for name, points_m in rails_m.items():
        camera_points_m = (points_m - frame.pose[:3, 3]) @ frame.pose[:3, :3]
        pixels = camera_points_m[:, :2] / camera_points_m[:, 2:] * (camera.fx, camera.fy) + (camera.cx, camera.cy)
        overlaps[name] = ((pixels >= box[:2] - BOX_MARGIN) & (pixels <= box[2:] + BOX_MARGIN)).all(axis=1).sum()
    return max(overlaps, key=overlaps.__getitem__) if any(overlaps.values()) else None


def format_spread(positions_m: list) -> str:
    """Return the 95th percentile and the maximum of the distances from the median position, in centimeters."""
    distances_cm = 100 * np.linalg.norm(positions_m - np.median(positions_m, axis=0), axis=1)
    return f"{np.percentile(distances_cm, 95):.1f} / {distances_cm.max():.1f}"


def print_objects(title: str, frames: list[PosedFrame]) -> None:
    """Print a row for each physical object. Where it is detected twice in a frame, the lower id represents it."""
    rails_m = locate_rails(frames)
    tracker = depthfuse.Tracker()
    detections = defaultdict(lambda: defaultdict(list))  # by name and frame index
    for index, frame in enumerate(frames):
        time_s = abs(frame.number - frames[0].number) / FRAME_RATE
        for item in tracker.update(frame.prediction, time_s, frame.pose).objects:
            detections[identify_object(item, frame, rails_m)][index].append(item)

    print_header(
        title,
        "Frames detected",
        "With its main id",
        "Id switches",
        "Ids, with duplicates",
        "Without a position",
        "Tracked, cm (95% / max)",
        "Per frame, cm (95% / max)",
        "Between their medians, cm",
    )
    for name in (*TOP_RAILS, "Table"):
        items = {index: min(group, key=lambda item: item.track_id) for index, group in detections[name].items()}
        ids = [item.track_id for item in items.values()]
        tracked_m = [item.track_position_m for item in items.values() if item.track_position_m]
        measured_m = [
            (frames[index].pose @ (*item.position_m, 1))[:3] for index, item in items.items() if item.position_m
        ]
        print_row(
            name,
            len(ids),
            max(Counter(ids).values()),
            sum(first != second for first, second in pairwise(ids)),
            len({item.track_id for group in detections[name].values() for item in group}),
            len(items) - len(tracked_m),
            format_spread(tracked_m),
            format_spread(measured_m),
            f"{100 * np.linalg.norm(np.median(tracked_m, axis=0) - np.median(measured_m, axis=0)):.0f}",
        )
    other_count = sum(item.label == "chair" for group in detections[None].values() for item in group)
    print(f"\n{other_count} chair detections belong to none of these objects.")


def print_durations(frames: list[PosedFrame]) -> None:
    """Print the CPU time of `Tracker.update`, with copies of each frame's objects up to `TIMED_OBJECT_COUNT`."""
    print_header(f"{TIMED_OBJECT_COUNT} objects", "Median", "95%")
    for name, use_poses in (("Camera frame", False), ("World frame", True)):
        tracker = depthfuse.Tracker()
        durations_s = []
        for number, prediction, pose in frames:
            copies = (replace(item, label=f"{item.label} {copy}") for copy in count() for item in prediction.objects)
            prediction = replace(prediction, objects=list(islice(copies, TIMED_OBJECT_COUNT)))
            start_s = time.thread_time()
            tracker.update(prediction, number / FRAME_RATE, pose if use_poses else None)
            durations_s.append(time.thread_time() - start_s)
        print_row(name, *(format_milliseconds(value, 2) for value in np.percentile(durations_s, (50, 95))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kitchen", type=Path, help="Every third of the first 360 frames, with camera-intrinsics.txt.")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    frames = predict_sequence(options.kitchen, depthfuse.load("indoor", threads=options.threads))
    print_objects("Forward", frames)
    print_objects("Backward", frames[::-1])
    print_durations(frames)


if __name__ == "__main__":
    main()
