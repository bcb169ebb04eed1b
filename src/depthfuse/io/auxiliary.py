"""Reads the network inputs that can replace depth: infrared or multispectral images, and optical flow."""

import os

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import DepthfuseError, FileError
from depthfuse.io.depth_files import DEPTH_SUFFIXES, convert_to_float32, read_stored_depth, translate_depth_file_errors
from depthfuse.io.exr import read_exr_image
from depthfuse.io.file_pairing import get_suffix
from depthfuse.io.files import PathLike, read_bytes
from depthfuse.io.images import JPEG_SUFFIXES, has_equal_channels, read_image, require_valid_size
from depthfuse.options.choices import Modality
from depthfuse.structures import AuxiliaryImage, Frame

AUXILIARY_SUFFIXES = DEPTH_SUFFIXES | {".flo"}
MAX_CHANNEL_COUNT = 16

_FLO_HEADER = np.dtype([("tag", "S4"), ("width", "<i4"), ("height", "<i4")])
_FLO_INVALID_THRESHOLD = 1e9  # Middlebury's format marks an invalid vector with a larger magnitude
_FLOW_FIX = "Give flow as a .flo file, as KITTI's 16-bit PNG, or as an (H, W, 2) array of x and y offsets in pixels."
_CHANNELS_FIX = f"Give an (H, W) or (H, W, C) array with at most {MAX_CHANNEL_COUNT} channels."


def read_auxiliary_input(
    source: NDArray | PathLike, modality: Modality, name: str, image_orientation: int = 1
) -> AuxiliaryImage:
    """Return (H, W, C) float32 values in the stored orientation, NaN where invalid.

    `name` is for error messages, and `image_orientation` is as for `read_stored_depth`.
    """
    if isinstance(source, str | os.PathLike):
        values = _decode_file(os.fspath(source), image_orientation)
    else:
        values = np.asarray(source)
    if values.ndim == 2:
        values = values[..., None]
    if values.ndim != 3 or values.dtype.kind not in "uif" or not 0 < values.shape[2] <= MAX_CHANNEL_COUNT:
        fix = _FLOW_FIX if modality == "flow" else _CHANNELS_FIX
        raise FileError(name, f"has dtype {values.dtype} and shape {values.shape}.", fix)
    require_valid_size(name, values.shape[1], values.shape[0])
    if modality == "flow":
        return _convert_to_flow(values, name)
    if values.shape[2] == 3 and has_equal_channels(values):  # grayscale that is stored as RGB
        values = values[..., :1]
    values = convert_to_float32(values)
    return np.where(np.isfinite(values), values, np.float32("nan"))


def require_auxiliary_input(frame: Frame, modality: Modality, channel_count: int) -> AuxiliaryImage:
    """Return the frame's auxiliary input, or raise DepthfuseError if it is absent or has another channel count."""
    values = frame.auxiliary_input
    if values is None:
        raise DepthfuseError(
            f"{frame.name} has no {modality}, which this model requires. Give it with --extra "
            f"(in dataset.yaml, {modality}:)."
        )
    if values.shape[2] != channel_count:
        raise DepthfuseError(
            f"{frame.name} has {modality} of {values.shape[2]} channels, and the model takes {channel_count}. "
            "Save it in the format of the training files."
        )
    return values


def _decode_file(path: str, image_orientation: int) -> NDArray:
    """Return a file's values. An image's channels are in RGB order, without alpha."""
    suffix = get_suffix(path)
    if suffix in JPEG_SUFFIXES:
        return read_image(path, allow_gray16=True).pixels
    if suffix == ".flo":
        return _read_flo(path)
    if suffix == ".exr":
        with translate_depth_file_errors(path):
            return read_exr_image(path)
    values = read_stored_depth(path, image_orientation).values
    if suffix in (".npy", ".npz") or values.ndim == 2:
        return values
    channel_count = values.shape[2]
    has_alpha = channel_count == 4 or (channel_count == 2 and suffix == ".png")
    return values[..., :-1] if has_alpha else values


def _read_flo(path: str) -> NDArray:
    """Return the (H, W, 2) vectors of a Middlebury flow file."""
    # cv2.readOpticalFlow is over ten times slower, and accepts a file that is longer than its header specifies.
    content = read_bytes(path)
    header_size = _FLO_HEADER.itemsize
    tag, width, height = np.frombuffer(content.ljust(header_size), _FLO_HEADER, 1)[0].item()
    if tag != b"PIEH" or min(width, height) < 1 or len(content) != header_size + 8 * width * height:
        raise FileError(path, "is truncated, or is not a Middlebury flow file.", "Copy or export it again.")
    return np.frombuffer(content, "<f4", offset=header_size).reshape(height, width, 2)


def _convert_to_flow(values: NDArray, name: str) -> AuxiliaryImage:
    """Return (H, W, 2) x and y offsets in pixels, from KITTI's encoding or from two signed channels."""
    channel_count = values.shape[2]
    is_kitti = values.dtype == np.uint16 and channel_count == 3 and values[..., 2].max() <= 1
    if is_kitti:
        flow = (values[..., :2].astype(np.float32) - np.float32(2**15)) / np.float32(64)
        is_valid = values[..., 2:] == 1
    elif channel_count == 2 and values.dtype.kind != "u":
        flow = convert_to_float32(values)
        is_valid = (np.abs(flow) < _FLO_INVALID_THRESHOLD).all(2, keepdims=True)
    else:
        raise FileError(name, f"has {channel_count} channels of {values.dtype}, so it is not optical flow.", _FLOW_FIX)
    return np.where(is_valid, flow, np.float32("nan"))
