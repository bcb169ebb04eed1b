"""Reads the Berkeley 3-D Object Dataset (B3DO): PASCAL VOC's layout with Kinect images and registered depth."""

from dataclasses import replace

from depthfuse.datasets.config import DatasetConfigFile, DatasetReadOptions
from depthfuse.datasets.dataset import Dataset
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.discovery.directory_dataset import open_directory_dataset
from depthfuse.io.directory_scan import Directory


def open_b3do(
    directories: list[Directory], config_file: DatasetConfigFile, options: DatasetReadOptions, diagnostics: Diagnostics
) -> Dataset | None:
    """Return the dataset if there are the directories KinectColor and RegisteredDepthData, otherwise None."""
    path_by_name = {directory.parts[-1]: "/".join(directory.parts) for directory in directories[1:]}
    image_directory = path_by_name.get("KinectColor")
    depth_directory = path_by_name.get("RegisteredDepthData")
    if image_directory is None or depth_directory is None:
        return None
    config = config_file.config
    if config.images is None:
        config = config.model_copy(update={"images": (image_directory,)})
    if config.depth is None:
        config = config.model_copy(update={"depth": (f"{depth_directory}/{{name}}_abs.png",)})
    dataset = open_directory_dataset(directories, replace(config_file, config=config), options, diagnostics)
    return replace(dataset, layout="B3DO")
