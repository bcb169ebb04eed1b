"""Builds a Frame by aligning depth, auxiliary inputs and intrinsics with an image."""

import os
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import DepthfuseError, DepthUnitError
from depthfuse.io.auxiliary import read_auxiliary_input
from depthfuse.io.calibration import Calibration, CameraLike, read_calibration
from depthfuse.io.depth import convert_stored_depth, is_written_depth
from depthfuse.io.depth_files import StoredDepth, read_stored_depth
from depthfuse.io.depth_registration import needs_registration, register_depth
from depthfuse.io.depth_units import SPECIFY_UNIT_HINT, DepthFormat
from depthfuse.io.files import PathLike
from depthfuse.io.images import DecodedImage, read_image, require_valid_size
from depthfuse.io.matlab import LazyArray
from depthfuse.io.name_patterns import DISPARITY_PATTERN, is_depth_name, is_image_name
from depthfuse.io.orientation import ImageOrientation, orient_camera, resize_nearest
from depthfuse.options.choices import Modality
from depthfuse.structures import AuxiliaryImage, Camera, DepthMap, DepthOrigin, Frame, RgbImage

_ALIGN_DEPTH_FIX = "Align depth to color in the camera's software, or give --camera a file with both cameras."
_ROBOFLOW_RESIZE_FIX = "Export the images again, without resizing them to a square."


@dataclass(frozen=True)
class FrameReadOptions:
    """How `read_frame` interprets its inputs."""

    camera: CameraLike | None = None
    depth_format: DepthFormat = field(default_factory=DepthFormat)
    modality: Modality = "depth"  # of the auxiliary input
    allow_gray16: bool = False  # accept a 16-bit grayscale file as the image, unless it is named as depth


@dataclass(frozen=True)
class AlignedDepth:
    """A depth map in the color camera's view and the displayed orientation, at its own resolution."""

    depth_m: DepthMap  # 0 outside `limits_m`
    unit: str  # in which the file was read
    is_unit_assumed: bool
    is_alignment_assumed: bool
    origin: DepthOrigin
    limits_m: tuple[float, float]
    unlimited_depth_m: DepthMap | None  # None if there are no limits

    def attach_to(self, frame: Frame) -> Frame:
        """Return `frame` with this depth, resized to its image."""
        unlimited_depth_m = self.unlimited_depth_m
        return replace(
            frame,
            depth_m=resize_depth_to_image(self.depth_m, frame),
            depth_unit=self.unit,
            is_unit_assumed=self.is_unit_assumed,
            is_alignment_assumed=self.is_alignment_assumed,
            depth_origin=self.origin,
            depth_limits_m=self.limits_m,
            unlimited_depth_m=None if unlimited_depth_m is None else resize_depth_to_image(unlimited_depth_m, frame),
        )


def read_frame(
    rgb: RgbImage | DecodedImage | PathLike,
    depth: NDArray | PathLike | None = None,
    options: FrameReadOptions | None = None,
    *,
    auxiliary_input: NDArray | PathLike | None = None,
    name: str | None = None,
    depth_name: str | None = None,
) -> Frame:
    """Return a frame from arrays or files, in the displayed orientation and entirely at the image's resolution.

    `name` is the subject of error messages, and defaults to the image's path. `depth_name` is that for depth.
    """
    options = options or FrameReadOptions()
    image = _load_image(rgb, allow_gray16=options.allow_gray16 or depth is not None)
    orientation = ImageOrientation.from_image(image, name or _get_source_name(rgb, "rgb"))
    calibration = None if options.camera is None else read_calibration(options.camera)
    frame = Frame(orientation.apply(image.pixels), name=orientation.name, depth_limits_m=options.depth_format.limits_m)
    if depth is not None:
        if options.depth_format.unit is None:
            _reject_disparity_name(depth)
        frame = read_aligned_depth(depth, orientation, options.depth_format, calibration, depth_name).attach_to(frame)
    if auxiliary_input is not None:
        values = read_aligned_auxiliary_input(auxiliary_input, orientation, options.modality)
        frame = replace(frame, auxiliary_input=values)
    if calibration is not None:
        frame = replace(frame, camera=get_aligned_camera(calibration, orientation))
    return frame


def resize_depth_to_image(depth: DepthMap, frame: Frame) -> DepthMap:
    """Resize a depth map to the size of the frame's image, by nearest neighbor."""
    return resize_nearest(depth, frame.rgb.shape)


def get_aligned_camera(calibration: Calibration, orientation: ImageOrientation) -> Camera:
    """Return the color camera's intrinsics for the image's displayed orientation and size."""
    camera = calibration.get_camera(orientation.stored_shape, orientation.shape)
    fix = "Give the color camera's intrinsics."
    shape = (camera.height, camera.width)
    flags = (False, False, False)
    if orientation.needs_orienting(shape, calibration.name, fix, is_sensor_data=True):
        flags = (orientation.is_transposed, orientation.is_flipped_x, orientation.is_flipped_y)
    return _transform_camera(camera, flags, orientation.shape)


@lru_cache(maxsize=16)
def _transform_camera(camera: Camera, flags: tuple[bool, bool, bool], shape: tuple[int, int]) -> Camera:
    """Return `camera` oriented by the `flags` of `orient_camera` and scaled to `shape`, as many frames require."""
    height, width = shape
    return orient_camera(camera, *flags).scale_to(width, height)


def read_aligned_depth(
    source: NDArray | PathLike | LazyArray,
    orientation: ImageOrientation,
    depth_format: DepthFormat,
    calibration: Calibration | None,
    name: str | None = None,
) -> AlignedDepth:
    """Return the depth in a file or an array, converted to meters and aligned with the image."""
    name = name or _get_source_name(source, "depth")
    if isinstance(source, str | os.PathLike | LazyArray):
        stored = read_stored_depth(source, orientation.tag)
    else:
        stored = StoredDepth(np.asarray(source))
    if calibration and (depth_format.is_disparity or calibration.depth_camera):
        color_camera = calibration.get_camera(orientation.stored_shape, orientation.shape)
        calibration = replace(calibration, color_camera=color_camera)
    is_written = is_written_depth(stored.description)
    is_aligned = is_written or depth_format.is_aligned or bool(calibration and calibration.is_aligned)
    if (
        calibration
        and calibration.depth_camera
        and not is_aligned
        and needs_registration(stored.values.shape, orientation.stored_shape, calibration)
    ):
        # Disparity is in the pixels of the camera that measured it.
        depth_calibration = replace(calibration, color_camera=calibration.depth_camera.camera)
        converted = convert_stored_depth(stored, depth_format, name, depth_calibration)
        color_camera = calibration.get_camera(orientation.stored_shape)
        depth_m = register_depth(converted.depth_m, calibration.depth_camera, color_camera)
        is_aligned = True
    else:
        converted = convert_stored_depth(stored, depth_format, name, calibration)
        depth_m = converted.depth_m
    is_roboflow_export = ".rf." in orientation.name
    fix = _ROBOFLOW_RESIZE_FIX if is_roboflow_export else _ALIGN_DEPTH_FIX
    if orientation.needs_orienting(depth_m.shape, name, fix, is_sensor_data=not is_written):
        depth_m = orientation.apply(depth_m)
    limited_depth_m = depth_format.apply_limits(depth_m)
    return AlignedDepth(
        depth_m=limited_depth_m,
        unit=converted.unit,
        is_unit_assumed=converted.is_unit_assumed,
        is_alignment_assumed=not is_aligned,
        origin=converted.origin,
        limits_m=depth_format.limits_m,
        unlimited_depth_m=None if limited_depth_m is depth_m else depth_m,
    )


def read_aligned_auxiliary_input(
    source: NDArray | PathLike, orientation: ImageOrientation, modality: Modality
) -> AuxiliaryImage:
    """Return infrared or flow in the image's displayed orientation and size. Flow vectors are transformed with it."""
    name = _get_source_name(source, "extra")
    values = read_auxiliary_input(source, modality, name, orientation.tag)
    fix = f"Align the {modality} to the color image."
    if orientation.needs_orienting(values.shape, name, fix, is_sensor_data=True):
        values = orientation.apply(values)
        if modality == "flow":
            values = _orient_flow_vectors(values, orientation)
    if modality == "flow":
        scale_xy = np.divide(orientation.shape, values.shape[:2])[::-1]
        values = values * scale_xy.astype(np.float32)
    # OpenCV drops a channel axis of length 1.
    return orientation.resize_to_image(values).reshape(*orientation.shape, -1)


def _orient_flow_vectors(flow: AuxiliaryImage, orientation: ImageOrientation) -> AuxiliaryImage:
    """Return (H, W, 2) `flow` with its x and y components swapped and negated according to `orientation`."""
    if orientation.is_transposed:
        flow = flow[..., ::-1]
    if orientation.is_flipped_x or orientation.is_flipped_y:
        signs = np.where((orientation.is_flipped_x, orientation.is_flipped_y), -1, 1)
        flow = flow * signs.astype(np.float32)
    return flow


def _reject_disparity_name(depth: NDArray | PathLike) -> None:
    """Raise DepthUnitError for a file that is named as disparity, for which no unit can be assumed."""
    if isinstance(depth, str | os.PathLike) and DISPARITY_PATTERN.search(Path(depth).stem):
        raise DepthUnitError(depth, "is named as disparity.", f"{SPECIFY_UNIT_HINT}: disparity, 1/16px or 1/256px.")


def _get_source_name(source: object, parameter: str) -> str:
    """Return the path of a file, or for an array the name of the API parameter."""
    return str(source) if isinstance(source, str | os.PathLike | LazyArray) else f"`{parameter}`"


def _load_image(rgb: RgbImage | DecodedImage | PathLike, allow_gray16: bool) -> DecodedImage:
    """Return the image in a file or a uint8 array. `allow_gray16` does not apply to a file that is named as depth."""
    if isinstance(rgb, DecodedImage):
        return rgb
    if isinstance(rgb, str | os.PathLike):
        stem = Path(rgb).stem
        return read_image(rgb, allow_gray16=(allow_gray16 or is_image_name(stem)) and not is_depth_name(stem))
    pixels = np.asarray(rgb)
    channel_count = pixels.shape[2] if pixels.ndim == 3 else 1
    if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3) or channel_count not in (1, 3, 4):
        raise DepthfuseError(
            f"`rgb` has dtype {pixels.dtype} and shape {pixels.shape}. Give (H, W, 3) uint8 in RGB order."
        )
    require_valid_size("`rgb`", pixels.shape[1], pixels.shape[0])
    rgb_pixels = np.dstack([pixels] * 3) if channel_count == 1 else pixels[..., :3]
    return DecodedImage(rgb_pixels, pixels.shape[:2])
