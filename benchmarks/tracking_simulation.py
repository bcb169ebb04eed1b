"""Simulates the detections of people who cross in front of a fixed depth camera, with their true identities."""

from dataclasses import dataclass

import numpy as np

from depthfuse import Camera, DetectedObject

CAMERA = Camera(525, 525, 319.5, 239.5, 640, 480)
FRAME_RATE = 15
DURATION_S = 20
PERSON_COUNT = 6

DEPTH_RANGE_M = (2.5, 9.0)
CAMERA_HEIGHT_M = 1.0
MIN_VISIBLE_FRACTION = 0.35  # of a box's width, for a detection
MISS_PROBABILITIES = (0.07, 0.5)  # after a frame without a random miss, and after one with it
BOX_NOISE = 0.04  # of the box's side, for each edge
NO_DEPTH_PROBABILITY = 0.05
OUTLIER_PROBABILITIES = (0.03, 0.2)  # of a distance: for an unoccluded person, and for a partly occluded one
FALSE_POSITIVE_PROBABILITY = 0.1  # for each frame


@dataclass(frozen=True)
class SimulatedFrame:
    time_s: float
    objects: list[DetectedObject]
    true_ids: list[int]  # -1 for a false positive


def simulate_sequence(seed: int) -> list[SimulatedFrame]:
    """Return a sequence with jittered frame times. People walk to random goals at alternating sides of the view."""
    rng = np.random.default_rng(seed)
    sizes_m = rng.uniform((0.45, 1.55), (0.65, 1.9), (PERSON_COUNT, 2))
    speeds_mps = rng.uniform(0.6, 1.5, PERSON_COUNT)
    depths_m = rng.uniform(*DEPTH_RANGE_M, PERSON_COUNT)
    positions_m = np.column_stack([rng.uniform(-0.5, 0.5, PERSON_COUNT) * depths_m, depths_m])  # x, z
    goals_m = positions_m.copy()
    velocities_mps = np.zeros((PERSON_COUNT, 2))
    is_missed = np.zeros(PERSON_COUNT, bool)
    frames = []
    time_s = 0.0
    while time_s < DURATION_S:
        interval_s = rng.uniform(0.7, 1.3) / FRAME_RATE
        time_s += interval_s
        for index in np.flatnonzero(np.linalg.norm(goals_m - positions_m, axis=1) < 0.4):
            depth_m = np.clip(positions_m[index, 1] + rng.normal(0, 1), *DEPTH_RANGE_M)
            goals_m[index] = -np.sign(positions_m[index, 0]) * rng.uniform(0.2, 0.55) * depth_m, depth_m
        directions = (goals_m - positions_m) / np.linalg.norm(goals_m - positions_m, axis=1, keepdims=True)
        velocities_mps += (directions * speeds_mps[:, None] - velocities_mps) * interval_s / 0.6
        positions_m += velocities_mps * interval_s
        is_missed = rng.random(PERSON_COUNT) < np.take(MISS_PROBABILITIES, is_missed.astype(int))
        frames.append(detect_people(rng, time_s, positions_m, sizes_m, is_missed))
    return frames


def detect_people(
    rng: np.random.Generator, time_s: float, positions_m: np.ndarray, sizes_m: np.ndarray, is_missed: np.ndarray
) -> SimulatedFrame:
    """Return the boxes of the visible parts. A nearer person hides the image columns that its box covers."""
    column_depths_m = np.full(CAMERA.width, DEPTH_RANGE_M[1] + 2)
    detections = []
    for index in np.argsort(positions_m[:, 1]):
        x_m, depth_m = positions_m[index]
        width_m, height_m = sizes_m[index]
        left, right = CAMERA.cx + CAMERA.fx * (x_m + np.array([-0.5, 0.5]) * width_m) / depth_m
        top, bottom = CAMERA.cy + CAMERA.fy * np.array([CAMERA_HEIGHT_M - height_m, CAMERA_HEIGHT_M]) / depth_m
        columns = np.arange(max(round(left), 0), min(round(right), CAMERA.width))
        visible_columns = columns[column_depths_m[columns] > depth_m]
        visible_fraction = len(visible_columns) / (right - left)
        if visible_fraction >= MIN_VISIBLE_FRACTION and not is_missed[index]:
            is_occluded = len(visible_columns) < len(columns)
            distance_m = depth_m + rng.normal(0, np.hypot(0.03, 0.004 * depth_m**2))  # the pose and a stereo sensor
            if rng.random() < OUTLIER_PROBABILITIES[is_occluded]:  # the occluder's depth, or the background's
                distance_m = column_depths_m[columns].min()
            box = np.array([visible_columns[0], top, visible_columns[-1] + 1, bottom])
            box += BOX_NOISE * np.tile(box[2:] - box[:2], 2) * rng.standard_normal(4)
            score = np.clip(0.45 + 0.4 * visible_fraction + rng.normal(0, 0.05), 0.5, 1)
            has_depth = rng.random() >= NO_DEPTH_PROBABILITY
            detections.append((create_object(box, score, distance_m if has_depth else None), int(index)))
        column_depths_m[visible_columns] = depth_m
    if rng.random() < FALSE_POSITIVE_PROBABILITY:
        top_left = rng.uniform((0, 50), (560, 250))
        box = np.concatenate([top_left, top_left + rng.uniform((30, 90), (80, 230))])
        detections.append((create_object(box, rng.uniform(0.5, 0.6), rng.uniform(*DEPTH_RANGE_M)), -1))
    detections.sort(key=lambda detection: -detection[0].score)
    return SimulatedFrame(time_s, [item for item, _ in detections], [true_id for _, true_id in detections])


def create_object(box: np.ndarray, score: float, distance_m: float | None) -> DetectedObject:
    """Return a person with the xyxy `box`, clipped to the image."""
    x1, y1, x2, y2 = box.clip(0, (CAMERA.width, CAMERA.height) * 2).tolist()
    if distance_m is None:
        return DetectedObject("person", 0, float(score), (x1, y1, x2, y2))
    x_m = ((x1 + x2) / 2 - CAMERA.cx) / CAMERA.fx * distance_m
    y_m = ((y1 + y2) / 2 - CAMERA.cy) / CAMERA.fy * distance_m
    return DetectedObject(
        "person",
        0,
        float(score),
        (x1, y1, x2, y2),
        distance_m=distance_m,
        position_m=(x_m, y_m, distance_m),
        depth_range_m=(distance_m - 0.15, distance_m + 0.15),
        depth_source="measured",
    )
