"""Trains on 20 synthetic frames with small objects, and prints the scores at a small input size and at a larger one."""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from inputs import format_size
from PIL import Image
from tables import format_percent, print_header, print_row
from timing import run_command

from depthfuse.inference.demo import load_sample_pair

WIDTH = 640
HEIGHT = 480
FRAME_COUNT = 20  # in each split
OBJECTS_PER_FRAME = 8
CLASS_NAMES = ["disc", "square"]
# Each object is inside its own cell of a grid, so that objects do not overlap.
CELL_SIDE = 80
COLUMN_COUNT = WIDTH // CELL_SIDE
CELL_COUNT = COLUMN_COUNT * (HEIGHT // CELL_SIDE)
OBJECT_DEPTH_FACTOR = 0.97  # an object's depth, relative to the background that it covers
INPUT_SIZES_BY_OBJECT_SIDE = {10: [(350, 266), (714, 532)], 16: [(350, 266), (504, 378)], 24: [(350, 266)]}


class Scene(NamedTuple):
    """One synthetic frame with its annotations."""

    rgb: np.ndarray  # (HEIGHT, WIDTH, 3) uint8
    depth_mm: np.ndarray  # (HEIGHT, WIDTH) uint16
    mask: np.ndarray  # (HEIGHT, WIDTH) uint8; 0 is the background
    yolo_lines: list[str]


def create_shape_mask(class_name: str, side: int) -> np.ndarray:
    """Return the (side, side) boolean mask of a disc or a square."""
    if class_name == "square":
        return np.ones((side, side), bool)
    offsets = np.indices((side, side)) - (side - 1) / 2
    return np.hypot(*offsets) <= side / 2


def generate_scene(
    background_rgb: np.ndarray, background_depth_m: np.ndarray, object_side: int, rng: np.random.Generator
) -> Scene:
    """Return a random crop of the background, with discs and squares of random colors in front of it."""
    left = rng.integers(260)
    top = rng.integers(140)
    crop = np.s_[top : top + 360, left : left + 480]
    rgb = cv2.resize(background_rgb[crop], (WIDTH, HEIGHT), interpolation=cv2.INTER_LINEAR)
    depth_m: np.ndarray = cv2.resize(background_depth_m[crop], (WIDTH, HEIGHT), interpolation=cv2.INTER_NEAREST)
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    yolo_lines = []
    for cell_index in rng.choice(CELL_COUNT, OBJECTS_PER_FRAME, replace=False):
        row, column = divmod(cell_index, COLUMN_COUNT)
        x, y = np.array([column, row]) * CELL_SIDE + rng.integers(CELL_SIDE - object_side, size=2)
        class_index = rng.integers(len(CLASS_NAMES))
        box_slices = np.s_[y : y + object_side, x : x + object_side]
        is_object = create_shape_mask(CLASS_NAMES[class_index], object_side)
        rgb[box_slices][is_object] = rng.integers(256, size=3)
        mask[box_slices][is_object] = class_index + 1
        depth_m[box_slices][is_object] *= OBJECT_DEPTH_FACTOR
        center_x = (x + object_side / 2) / WIDTH
        center_y = (y + object_side / 2) / HEIGHT
        yolo_lines.append(f"{class_index} {center_x} {center_y} {object_side / WIDTH} {object_side / HEIGHT}")
    return Scene(rgb, (1000 * depth_m).astype(np.uint16), mask, yolo_lines)


def write_dataset(output_directory: Path, object_side: int) -> None:
    """Write a train and a val split, with objects of `object_side` pixels on crops of the demo's frame."""
    background_rgb, background_depth_m = load_sample_pair()
    rng = np.random.default_rng(object_side)
    for split in ("train", "val"):
        for name in ("images", "depth", "masks", "labels"):
            (output_directory / name / split).mkdir(parents=True)
        for frame_index in range(FRAME_COUNT):
            scene = generate_scene(background_rgb, background_depth_m, object_side, rng)
            for name, pixels in (("images", scene.rgb), ("depth", scene.depth_mm), ("masks", scene.mask)):
                Image.fromarray(pixels).save(output_directory / name / split / f"{frame_index}.png")
            (output_directory / "labels" / split / f"{frame_index}.txt").write_text("\n".join(scene.yolo_lines))
    config = f"depth_unit: mm\nnames: {CLASS_NAMES}\nclasses: {['background', *CLASS_NAMES]}\n"
    (output_directory / "dataset.yaml").write_text(config)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_header("Object size", "Input size", "Object size at the input", "mIoU", "AP50")
    for object_side, input_sizes in INPUT_SIZES_BY_OBJECT_SIDE.items():
        with tempfile.TemporaryDirectory() as directory:
            data_directory = Path(directory, "data")
            write_dataset(data_directory, object_side)
            for input_size in input_sizes:
                flags = ["--size", format_size(input_size), "--out", tempfile.mkdtemp(dir=directory)]
                result = run_command("train", data_directory, *flags, cache_directory=Path(directory, "cache"))
                score_cells = [format_percent(result.report["scores"][key]) for key in ("miou", "ap50")]
                scaled_side = object_side * input_size[0] / WIDTH
                print_row(f"{object_side} px", format_size(input_size), f"{scaled_side:.0f} px", *score_cells)


if __name__ == "__main__":
    main()
