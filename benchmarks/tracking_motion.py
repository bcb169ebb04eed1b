"""Measures how soon `Tracker`, with poses, reports the motion of rendered objects, and how accurate its velocity is.

Each scene is a cuboid above a floor and in front of a wall. Its depth and its box have noise, and `measure_objects`
measures it. The camera is fixed, or it oscillates sideways.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from tables import print_header, print_row

import depthfuse

CAMERA = depthfuse.Camera(262, 262, 159.5, 119.5, 320, 240)
TIMES_S = np.arange(120) / 15
CAMERA_AMPLITUDES_M = {"Fixed camera": 0.0, "Moving camera": 0.4}  # at 1 radian per second
DEPTH_NOISE = 0.005  # of the depth
BOX_NOISE = 0.02  # of the box's shorter side, for each edge
MIN_PIXEL_COUNT = 100  # for a detection
BACKGROUND_M = (((-9, 1.0, 0.1), (9, 1.1, 9)), ((-9, -9, 7), (9, 9, 8)))  # the opposite corners of each cuboid
BOX_SIZE_M = (0.3, 0.2, 0.3)
PERSON_SIZE_M = (0.5, 1.7, 0.3)
BEAM_SIZE_M = (4, 0.2, 0.2)


@dataclass(frozen=True)
class Scene:
    size_m: tuple[float, float, float]
    start_m: tuple[float, float, float]  # of the center
    velocity_mps: tuple[float, float, float] = (0, 0, 0)
    interval_s: tuple[float, float] = (3, 8)  # of the motion
    locate_occluder: Callable[[float], tuple | None] = lambda _time_s: None  # returns its corners at a time

    def locate_center(self, time_s: float) -> np.ndarray:
        start_s, end_s = self.interval_s
        return self.start_m + np.multiply(self.velocity_mps, np.clip(time_s, start_s, end_s) - start_s)


class RenderedFrame(NamedTuple):
    time_s: float
    prediction: depthfuse.Prediction
    pose: np.ndarray


def locate_pedestrian(time_s: float) -> tuple:
    return (0.5 * time_s - 2.2, -0.7, 1.1), (0.5 * time_s - 1.8, 1, 1.3)


def locate_screen(time_s: float) -> tuple | None:
    return ((-2, -2, 1), (2, 2, 1.1)) if 3 < time_s < 4.5 else None


SCENES = {
    "Box at rest, behind a pedestrian": Scene(BOX_SIZE_M, (0, 0.5, 2), locate_occluder=locate_pedestrian),
    "Beam at rest": Scene(BEAM_SIZE_M, (-2, 0.5, 2)),
    **{
        f"Box, {speed} cm/s": Scene(BOX_SIZE_M, (-0.5, 0.5, 2), (speed / 100, 0, 0), (3, min(8, 3 + 100 / speed)))
        for speed in (2, 5, 20, 50)
    },
    "Box, 2 cm/s from the first frame": Scene(BOX_SIZE_M, (-0.5, 0.5, 2), (0.02, 0, 0), (0, 8)),
    "Box, 10 cm/s from the first frame": Scene(BOX_SIZE_M, (-0.5, 0.5, 2), (0.1, 0, 0), (0, 8)),
    "Box, 5 cm/s toward the camera": Scene(BOX_SIZE_M, (0, 0.5, 2), (0, 0, -0.05)),
    "Box, moved by 10 cm while occluded": Scene(BOX_SIZE_M, (0, 0.5, 2), (0.1, 0, 0), (3.2, 4.2), locate_screen),
    "Person, 1 m/s sideways": Scene(PERSON_SIZE_M, (-0.7, 0.15, 2.2), (1, 0, 0), (3, 4.5)),
    "Person, 1 m/s away": Scene(PERSON_SIZE_M, (0, 0.15, 2.2), (0, 0, 1), (3, 6)),
    "Beam entering along its axis, 20 cm/s": Scene(BEAM_SIZE_M, (-2.4, 0.5, 2), (0.2, 0, 0)),
    "Beam leaving along its axis, 20 cm/s": Scene(BEAM_SIZE_M, (-1.4, 0.5, 2), (-0.2, 0, 0)),
}


def render_cuboid(corners_m: np.ndarray) -> np.ndarray:
    """Return the depth map of an axis-aligned cuboid with (2, 3) corners in the camera frame. It is inf elsewhere."""
    x_depths_m = corners_m[:, :1] * CAMERA.fx / (np.arange(CAMERA.width) - CAMERA.cx)
    y_depths_m = corners_m[:, 1:2] * CAMERA.fy / (np.arange(CAMERA.height) - CAMERA.cy)
    entry_m = np.maximum(x_depths_m.min(axis=0), y_depths_m.min(axis=0)[:, None].clip(min=corners_m[0, 2]))
    exit_m = np.minimum(x_depths_m.max(axis=0), y_depths_m.max(axis=0)[:, None].clip(max=corners_m[1, 2]))
    return np.where(entry_m <= exit_m, entry_m, np.inf)


def render_frame(scene: Scene, time_s: float, amplitude_m: float, rng: np.random.Generator) -> RenderedFrame:
    pose = np.eye(4)
    pose[0, 3] = amplitude_m * np.sin(time_s)
    cuboids_m = [scene.locate_center(time_s) + np.outer((-0.5, 0.5), scene.size_m), *BACKGROUND_M]
    if occluder_m := scene.locate_occluder(time_s):
        cuboids_m.append(occluder_m)
    layers_m = [render_cuboid(corners_m - pose[:3, 3]) for corners_m in cuboids_m]
    depth_m = np.min(layers_m, axis=0)
    mask = layers_m[0] == depth_m
    depth_m = (depth_m * rng.normal(1, DEPTH_NOISE, depth_m.shape)).astype(np.float32)
    objects = []
    if mask.sum() >= MIN_PIXEL_COUNT:
        (item,) = depthfuse.measure_objects(mask[None], depth_m, camera=CAMERA, depth_unit="m")
        x1, y1, x2, y2 = item.box
        box = rng.normal(item.box, BOX_NOISE * min(x2 - x1, y2 - y1)).clip(0, (CAMERA.width, CAMERA.height) * 2)
        objects.append(replace(item, box=tuple(box.tolist())))
    prediction = depthfuse.Prediction(None, None, objects, ["object"], depth_m, "measured", camera=CAMERA)
    return RenderedFrame(time_s, prediction, pose)


def render_scene(scene: Scene, amplitude_m: float) -> list[RenderedFrame]:
    rng = np.random.default_rng(0)
    return [render_frame(scene, time_s, amplitude_m, rng) for time_s in TIMES_S.tolist()]


def score_scene(scene: Scene, frames: list[RenderedFrame]) -> list[str]:
    """Return the number of ids, the longest path without a reported velocity, and the median velocity error."""
    tracker = depthfuse.Tracker()
    ids = set()
    unreported_m = 0.0
    errors_mps = []
    start_s, end_s = scene.interval_s
    hold_start_m = scene.locate_center(0)
    for frame in frames:
        for item in tracker.update(frame.prediction, frame.time_s, frame.pose).objects:
            ids.add(item.track_id)
            center_m = scene.locate_center(frame.time_s)
            if item.velocity_mps not in (None, (0, 0, 0)):
                hold_start_m = center_m
            unreported_m = max(unreported_m, float(np.linalg.norm(center_m - hold_start_m)))
            if item.velocity_mps is not None and start_s < frame.time_s < end_s:
                errors_mps.append(np.linalg.norm(np.subtract(item.velocity_mps, scene.velocity_mps)))
    velocity_error = f"{100 * np.median(errors_mps):.1f}" if errors_mps else "-"
    return [str(len(ids)), f"{100 * unreported_m:.1f}", velocity_error]


def main() -> None:
    for name, amplitude_m in CAMERA_AMPLITUDES_M.items():
        print_header(name, "Ids", "Unreported motion, cm", "Median velocity error, cm/s")
        for scene_name, scene in SCENES.items():
            print_row(scene_name, *score_scene(scene, render_scene(scene, amplitude_m)))


if __name__ == "__main__":
    main()
