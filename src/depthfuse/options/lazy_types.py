"""Aliases for option types whose modules are slow to import. A `type` statement is evaluated only by type checkers."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning.fabric import loggers
    from numpy.typing import ArrayLike
    from PIL import Image

    from depthfuse.inference import predictor
    from depthfuse.io import calibration, extrinsics

type PathLike = str | os.PathLike[str]
type Array = ArrayLike | Image.Image
type CameraLike = calibration.CameraLike
type PoseLike = extrinsics.PoseLike
type Model = predictor.Model
type ModelLike = PathLike  # a loaded model is an os.PathLike, which the argument parser replaces by its name
type Logger = loggers.Logger
type ImageMessage = Any  # ROS messages have other classes in rclpy than in rosbags
type CameraInfoMessage = Any

# In place of None, for a value that is None only if the model lacks a task. As with typeshed's alias of this name,
# a type checker verifies each use of the value, but does not require a test for None.
type MaybeNone = Any
