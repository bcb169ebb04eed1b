"""The models and the input data that several benchmarks share."""

import math
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from timing import Workload

import depthfuse
from depthfuse.datasets.config import DatasetReadOptions
from depthfuse.datasets.dataset import Dataset
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.loader import open_dataset
from depthfuse.inference.demo import load_sample_pair
from depthfuse.io.depth_units import DepthFormat

# The bundled models with NYUv2's classes, from the fastest to the most accurate.
BUNDLED_MODELS = ("indoor-realtime", "indoor", "indoor-accurate", "indoor-large")
# The directories of NYUv2 that contain one file per frame, as SPLIT/FILE.
FRAME_DIRECTORIES = ("images", "depth", "masks")

Size = tuple[int, int]  # width and height in pixels
PathPair = tuple[Path, Path]  # a color image and its depth map
ArrayPair = tuple[np.ndarray, np.ndarray]  # (H, W, 3) uint8 RGB and (H, W) uint16 depth in millimeters


def format_size(size: Sequence[int]) -> str:
    """Return `size` as WIDTHxHEIGHT, the format of `--size`."""
    width, height = size
    return f"{width}x{height}"


def open_split(data_directory: Path, split: str) -> Dataset:
    """Return one split of the dataset in `data_directory`."""
    options = DatasetReadOptions(depth_format=DepthFormat("mm"))
    return open_dataset(data_directory, options, Diagnostics()).select_splits([split])


def open_test_split(data_directory: Path) -> Dataset:
    """Return the test split of the dataset in `data_directory`."""
    return open_split(data_directory, "test")


def list_path_pairs(nyuv2_directory: Path, split: str) -> list[PathPair]:
    """Return the files of each frame in `split`, sorted by name."""
    image_paths = sorted(nyuv2_directory.glob(f"images/{split}/*"))
    depth_paths = sorted(nyuv2_directory.glob(f"depth/{split}/*"))
    return list(zip(image_paths, depth_paths, strict=True))


def read_pair(paths: PathPair) -> ArrayPair:
    """Return the decoded files of one frame."""
    image_path, depth_path = paths
    return np.asarray(Image.open(image_path)), np.asarray(Image.open(depth_path))


def build_predict_workload(model: depthfuse.Model, nyuv2_directory: Path, max_frame_count: int) -> Workload:
    """Return a workload that calls `model.predict` on the next of up to `max_frame_count` decoded `val` frames.

    The frames vary because the duration of `predict` depends on the number of detected objects.
    """
    path_pairs = list_path_pairs(nyuv2_directory, "val")
    stride = math.ceil(len(path_pairs) / max_frame_count)
    array_pairs = cycle([read_pair(paths) for paths in path_pairs[::stride]])
    return lambda: model.predict(*next(array_pairs), depth_unit="mm")


def load_demo_pair(size: Size) -> ArrayPair:
    """Return the demo's frame, on which no model was tuned, resized to `size`."""
    rgb, depth_m = load_sample_pair()
    depth_mm = np.rint(depth_m * 1000).astype(np.uint16)
    return cv2.resize(rgb, size), cv2.resize(depth_mm, size, interpolation=cv2.INTER_NEAREST)


def write_demo_pair(output_directory: Path, size: Size) -> PathPair:
    """Create `output_directory`, write the demo's frame at `size` into it, and return the files' paths."""
    output_directory.mkdir()
    image_path = output_directory / "0_rgb.jpg"
    depth_path = output_directory / "0_depth.png"
    rgb, depth_mm = load_demo_pair(size)
    Image.fromarray(rgb).save(image_path, quality=92)
    Image.fromarray(depth_mm).save(depth_path)
    return image_path, depth_path


def build_predict_arguments(paths: PathPair, thread_count: int) -> list[object]:
    """Return the arguments of the command `predict` for a color source and its depth in millimeters."""
    image_path, depth_path = paths
    return ["predict", image_path, "--depth", depth_path, "--depth-unit", "mm", "--threads", thread_count]


def create_tiny_model_settings(backbone_directory: Path) -> dict[str, object]:
    """Write a tiny random backbone to `backbone_directory`, and return the recipe settings of a model that uses it."""
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=32, num_hidden_layers=4, num_attention_heads=2)
    Dinov2Model(config).save_pretrained(backbone_directory)
    return {"backbone": backbone_directory, "tokens": 48, "width": 48}
