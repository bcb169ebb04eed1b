"""Reads Make3D: images with a low-resolution grid of laser ranges."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.datasets.config import DatasetConfigFile, DatasetReadOptions
from depthfuse.datasets.dataset import Dataset, Sample
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.directory_scan import Directory
from depthfuse.io.images import read_image_shape
from depthfuse.io.matlab import LazyArray, open_matlab

_NO_RETURN_M = 81.9  # the range that the laser reports without a return, as for the sky


@dataclass(frozen=True, slots=True)
class _RangeGrid(LazyArray):
    """A 55 x 305 grid of ranges in meters that spans the image, read at the image's resolution."""

    image_path: str

    def read(self) -> NDArray:
        with open_matlab(self.path) as variables:
            ranges_m = variables["Position3DGrid"][..., 3].astype(np.float32)
        ranges_m[ranges_m >= _NO_RETURN_M] = 0
        height, width = read_image_shape(self.image_path)
        return cv2.resize(ranges_m, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)


def open_make3d(
    directories: list[Directory], config_file: DatasetConfigFile, options: DatasetReadOptions, diagnostics: Diagnostics
) -> Dataset | None:
    """Return the dataset if there are depth_sph_corr-*.mat files, otherwise None."""
    grid_files = _index_files(directories, "depth_sph_corr-", ".mat")
    if not grid_files:
        return None
    image_files = _index_files(directories, "img-", ".jpg")
    samples = []
    for frame_name, (directory, image_path) in image_files.items():
        split = "test" if any("test" in part.lower() for part in directory.parts) else "train"
        depth = None
        if frame_name in grid_files:
            _, grid_path = grid_files[frame_name]
            depth = _RangeGrid(grid_path, image_path)
        samples.append(Sample(split, image_path, depth))
    unmatched_paths = [path for frame_name, (_, path) in grid_files.items() if frame_name not in image_files]
    fix = "Extract Train400Img and Test134 beside the depth."
    diagnostics.add_for_files("warning", unmatched_paths, "has no image.", fix)
    return Dataset(Path(directories[0].path), "Make3D", tuple(samples), depth_format=DepthFormat("m"))


def _index_files(directories: list[Directory], prefix: str, suffix: str) -> dict[str, tuple[Directory, str]]:
    """Return the directory and path of each file that is named `prefix` + frame name + `suffix`, by frame name."""
    return {
        name.removeprefix(prefix).removesuffix(suffix): (directory, directory.get_file_path(name))
        for directory in directories
        for name in directory.file_names
        if name.startswith(prefix) and name.endswith(suffix)
    }
