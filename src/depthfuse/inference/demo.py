"""`depthfuse demo`: the bundled model `objects` on a sample RGB-D pair."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from depthfuse.config.model_store import find_model
from depthfuse.inference.postprocessing import Postprocessor
from depthfuse.inference.predictor import Model, ModelOptions
from depthfuse.inference.writers.frame_writer import FrameWriter
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.files import create_output_directory
from depthfuse.io.frames import FrameReadOptions, read_frame
from depthfuse.options.commands import DemoOptions
from depthfuse.options.declaration import expand_options
from depthfuse.options.groups import ObjectOptions
from depthfuse.structures import Camera, DepthMap, Frame, RgbImage

_MODEL_NAME = "objects"  # the only bundled model with a class for the sample's motorcycle

_SAMPLE_IMAGE_PATH = Path(__file__).parents[1] / "assets" / "motorcycle.png"
_SAMPLE_DEPTH_PATH = _SAMPLE_IMAGE_PATH.with_name("motorcycle_depth.png")
# Middlebury's calibration of the left camera, scaled to the image's size.
_CAMERA = Camera(fx=994.978, fy=994.978, cx=311.193, cy=254.877, width=741, height=500)
# The camera's pose above the floor, from a plane fitted to the sample's depth. The model has no class for the floor, so
# only this makes the 3D box upright.
_CAMERA_TO_FLOOR = [
    [0.00284, -0.25644, 0.96656, 0],
    [-0.99994, -0.01108, 0, 0],
    [0.01071, -0.9665, -0.25646, 1.07439],
    [0, 0, 0, 1],
]


def load_sample_pair() -> tuple[RgbImage, DepthMap]:
    """Return the sample's image, and its measured depth in meters."""
    frame = _read_sample_frame(_SAMPLE_IMAGE_PATH)
    assert frame.depth_m is not None
    return frame.rgb, frame.depth_m


def _read_sample_frame(image_path: Path) -> Frame:
    """Return the frame of the sample's image at `image_path`, with its depth and its camera."""
    return read_frame(image_path, _SAMPLE_DEPTH_PATH, FrameReadOptions(camera=_CAMERA, depth_format=DepthFormat("mm")))


@expand_options(DemoOptions)
def run_demo(options: DemoOptions) -> dict[str, Any]:
    """Find the motorcycle in a sample pair. The image is saved with the results, as an input for `predict`.

    Returns:
        A report with the same keys as that of `predict_files`.
    """
    saved = find_model(_MODEL_NAME)
    with create_output_directory(options.out, "demo") as output_directory:
        model = Model(saved, ModelOptions.from_options(options))
        image_path = output_directory / _SAMPLE_IMAGE_PATH.name
        image_path.write_bytes(_SAMPLE_IMAGE_PATH.read_bytes())
        frame = _read_sample_frame(image_path)
        postprocessor = Postprocessor.from_options(saved.config, ObjectOptions(to_robot=np.array(_CAMERA_TO_FLOOR)))
        prediction = model.predict_frame(frame, postprocessor)
        prediction = replace(prediction, mask=None, mask_classes=None)  # the overlay shows only the instance mask
        output = FrameWriter(output_directory, boxes_3d=True).write_frame(image_path.stem, prediction)
    return {
        "out": str(output_directory),
        "results": [output.result],
        "errors": [],
        "frames": 1,
        "sensor_dropouts": 0,
        "color_dropouts": 0,
        "files": {},
    }
