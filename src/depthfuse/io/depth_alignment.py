"""Detects depth that is not aligned to its image, by correlating the edges of both.

The depth map is scaled about its center and shifted by each transform of a grid. A transform's score is the squared
correlation of the high-pass filtered depth and image, averaged over the blocks in which depth has an edge. Depth is
misaligned if a transform far from the identity scores much higher than all those near it. A frame without distinct
edges scores low for every transform, and therefore passes.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from depthfuse.errors import FileError
from depthfuse.io.exposure import classify_exposure
from depthfuse.io.orientation import resize_nearest
from depthfuse.structures import DepthMap, Frame, RgbImage

# Lengths are in pixels of the downscaled frame. benchmarks/alignment.py measures the effect of these values.
_PIXEL_COUNT = 80 * 60
_HIGH_PASS_SIZE = 7
_BLOCK_SIZE = 10
_BLOCK_STRIDE = 5
_MIN_SIDE = 2 * _BLOCK_SIZE
_MAX_FILL_DISTANCE = 2  # of an invalid pixel from a valid one
_DEPTH_NOISE = 0.004  # in log depth
_IMAGE_NOISE = 0.15  # in square roots of gray levels
_MIN_SHARPNESS = 0.15  # the fraction of an image's high-pass energy that a 3x3 high-pass filter keeps

_SCALES = 1.05 ** np.arange(-6, 15)  # from 0.75 to 2
_MAX_SHIFT_X = 5
_MAX_SHIFT_Y = 2
# A Kinect's unregistered depth, whose scale is about 0.9, counts as aligned.
_MAX_ALIGNED_SCALE = 1.18
_MAX_ALIGNED_SHIFT_X = 3

# The margin is the best score minus the best score of an aligned transform. It must reach all three limits.
_MIN_MARGIN = 0.02
_MIN_MARGIN_IN_DEVIATIONS = 2.0  # standard deviations of all scores
_MIN_MARGIN_FRACTION = 0.4  # of the best score's excess over the median


def find_misalignment(frames: Sequence[Frame]) -> FileError | None:
    """Return an error if the depth edges of `frames`, which are from one source, clearly miss their image edges."""
    scored_frames = [(frame, scores) for frame in frames if (scores := score_transforms(frame)) is not None]
    if not scored_frames:
        return None
    first_frame, _ = scored_frames[0]
    return judge_scores(np.mean([scores for _, scores in scored_frames], axis=0), first_frame)


def judge_scores(scores: NDArray, frame: Frame) -> FileError | None:
    """Return an error that names `frame` if the result of `score_transforms` clearly favors a misalignment."""
    is_aligned_scale = np.abs(np.log(_SCALES)) <= math.log(_MAX_ALIGNED_SCALE)
    is_aligned_shift = np.abs(np.arange(-_MAX_SHIFT_X, _MAX_SHIFT_X + 1)) <= _MAX_ALIGNED_SHIFT_X
    margin = scores.max() - scores[is_aligned_scale][..., is_aligned_shift].max()
    excess = scores.max() - np.sort(scores, axis=None)[scores.size // 2]  # np.median would import numpy.ma
    if margin < max(_MIN_MARGIN, _MIN_MARGIN_IN_DEVIATIONS * scores.std(), _MIN_MARGIN_FRACTION * excess):
        return None

    scale_index, y_index, x_index = np.unravel_index(scores.argmax(), scores.shape)
    shift_x, shift_y = np.array([x_index - _MAX_SHIFT_X, y_index - _MAX_SHIFT_Y]) / _compute_downscale(frame.rgb)
    return FileError(
        frame.name,
        "has depth that is not aligned to it: the depth edges match the image edges only after scaling by "
        f"{_SCALES[scale_index]:.2f} and shifting by ({shift_x:.0f}, {shift_y:.0f}) pixels.",
        "Align depth to color in the camera's software, or give --camera a file with both cameras and "
        '"depth_to_color". If it is already aligned, add "aligned": true to --camera, as in '
        '{"fov": 69, "aligned": true}, or write `aligned: true` in a dataset.yaml beside the depth files.',
    )


def _compute_downscale(rgb: RgbImage) -> float:
    """Return the factor that resizes an image to `_PIXEL_COUNT` pixels."""
    return math.sqrt(_PIXEL_COUNT / (rgb.shape[0] * rgb.shape[1]))


def score_transforms(frame: Frame) -> NDArray | None:
    """Return the (scale, y shift, x shift) scores, or None for a frame that is small, dark, blurred or has no depth."""
    downscale = _compute_downscale(frame.rgb)
    height, width = (round(side * downscale) for side in frame.rgb.shape[:2])
    depth_m = frame.sensor_depth_m
    if depth_m is None or downscale > 1 or min(height, width) < _MIN_SIDE or classify_exposure(frame.rgb) != "normal":
        return None
    # Twice the resolution, because the largest scale is 2.
    depth_m = resize_nearest(depth_m, (2 * height, 2 * width))
    image_edges = _extract_image_edges(frame.rgb, width, height)
    if image_edges is None or not depth_m.any():
        return None

    depth_blocks = _extract_depth_blocks(depth_m)
    depth_energies = np.einsum("bsp,bsp->bs", depth_blocks, depth_blocks)
    normalizers = depth_energies + np.float32((_DEPTH_NOISE * _BLOCK_SIZE) ** 2)
    weights = depth_energies / normalizers  # 0 for a flat block, 1 for one with a distinct edge
    depth_blocks /= np.sqrt(normalizers)[..., None]
    correlations = _correlate_blocks(depth_blocks, image_edges)

    # A block's mean over all transforms is its correlation by chance, which is high for a smooth image.
    block_sums = np.einsum("bsk,bsk->bs", correlations, correlations) / np.maximum(weights, 1e-6)
    shift_shape = (2 * _MAX_SHIFT_Y + 1, 2 * _MAX_SHIFT_X + 1)
    chance_scores = block_sums.mean(axis=1) / math.prod(shift_shape)
    channel_scores = np.einsum("bsk,bsk->sk", correlations, correlations).reshape(len(_SCALES), *shift_shape, 3)
    scores = channel_scores.sum(axis=3) - (chance_scores @ weights)[:, None, None]
    # The 1 lowers the score of a scale at which hardly any block has an edge.
    return scores / (weights.sum(axis=0) + 1)[:, None, None]


def _apply_high_pass(values: NDArray, size: int = _HIGH_PASS_SIZE) -> NDArray:
    """Return an image minus its local mean, which removes the slope of a floor or a wall from log depth."""
    return values - cv2.blur(values, (size, size))


def _extract_depth_blocks(depth_m: DepthMap) -> NDArray[np.float32]:
    """Return the (block, scale, pixel) zero-mean edges of a depth map that has twice the downscaled resolution."""
    # A sensor has no depth at many edges, so an invalid pixel gets the depth of the nearest valid one.
    is_invalid = depth_m <= 0
    distances, labels = cv2.distanceTransformWithLabels(
        is_invalid.view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    log_depth = cv2.GaussianBlur(np.log(depth_m[~is_invalid])[labels.astype(np.intp) - 1], (3, 3), 0)
    is_usable = (distances <= 2 * _MAX_FILL_DISTANCE).astype(np.float32)

    size = (depth_m.shape[1] // 2, depth_m.shape[0] // 2)
    source_center = np.array(size) - 0.5
    target_center = (np.array(size) - 1) / 2
    edge_maps = []
    for factor in _SCALES / 2:
        matrix = np.column_stack([factor * np.eye(2), target_center - factor * source_center])
        edges = _apply_high_pass(cv2.warpAffine(log_depth, matrix, size, borderMode=cv2.BORDER_REPLICATE))
        edge_maps.append(edges * cv2.erode(cv2.warpAffine(is_usable, matrix, size), np.ones((3, 3), np.uint8)))
    windows = sliding_window_view(np.dstack(edge_maps), (_BLOCK_SIZE, _BLOCK_SIZE), axis=(0, 1))
    blocks = windows[::_BLOCK_STRIDE, ::_BLOCK_STRIDE].reshape(-1, len(_SCALES), _BLOCK_SIZE**2)
    return blocks - blocks.mean(axis=2, keepdims=True)


def _extract_image_edges(rgb: RgbImage, width: int, height: int) -> NDArray[np.float32] | None:
    """Return the high-pass filtered image at `width` x `height`, or None if it is too blurred to locate an edge."""
    # In two steps, because INTER_AREA is fast only for an integer factor.
    image = cv2.resize(cv2.resize(rgb, (4 * width, 4 * height)), (width, height), interpolation=cv2.INTER_AREA)
    values = np.sqrt(image, dtype=np.float32)
    edges = _apply_high_pass(values)
    is_sharp = np.square(_apply_high_pass(values, size=3)).sum() > _MIN_SHARPNESS * np.square(edges).sum()
    return edges if is_sharp else None


def _correlate_blocks(depth_blocks: NDArray, image_edges: NDArray) -> NDArray[np.float32]:
    """Return the (block, scale, shift * channel) correlations of `depth_blocks` with the (H, W, 3) `image_edges`."""
    height, width = image_edges.shape[:2]
    edges = np.pad(image_edges, ((_MAX_SHIFT_Y, _MAX_SHIFT_Y), (_MAX_SHIFT_X, _MAX_SHIFT_X), (0, 0)))
    block_shape = (_BLOCK_SIZE, _BLOCK_SIZE)
    pixel_energies = np.square(edges).sum(axis=2)
    energies = cv2.boxFilter(pixel_energies, -1, block_shape, anchor=(0, 0), normalize=False)
    factors = 1 / np.sqrt(energies + np.float32((_IMAGE_NOISE * _BLOCK_SIZE) ** 2))

    # At each position: the (y shift, x shift, channel) values around it.
    window_shape = (2 * _MAX_SHIFT_Y + 1, 2 * _MAX_SHIFT_X + 1, 3)
    shifted_edges = sliding_window_view(edges, window_shape).reshape(height, width, -1)
    shifted_factors = sliding_window_view(np.dstack([factors] * 3), window_shape)
    windows = sliding_window_view(shifted_edges, block_shape, axis=(0, 1))[::_BLOCK_STRIDE, ::_BLOCK_STRIDE]
    row_count, column_count, value_count = windows.shape[:3]
    block_factors = shifted_factors[::_BLOCK_STRIDE, ::_BLOCK_STRIDE][:row_count, :column_count]
    # Row by row, so that the copy of the overlapping windows fits in the CPU's cache.
    products = [
        depth_row @ np.moveaxis(image_row, 1, -1).reshape(column_count, -1, value_count)
        for depth_row, image_row in zip(np.split(depth_blocks, row_count), windows, strict=True)
    ]
    return np.concatenate(products) * block_factors.reshape(-1, 1, value_count)
