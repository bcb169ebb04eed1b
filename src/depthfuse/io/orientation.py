"""Applies an image's EXIF orientation to the image and to the arrays and boxes that belong to it."""

from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import FileError
from depthfuse.io.exif import (
    FLIPPED_X_ORIENTATIONS,
    FLIPPED_Y_ORIENTATIONS,
    TRANSPOSED_ORIENTATIONS,
    apply_orientation,
)
from depthfuse.io.images import DecodedImage
from depthfuse.lens_distortion import orient_distortion
from depthfuse.structures import Camera

Shape = tuple[int, ...]  # starts with the height and the width

_ASPECT_RATIO_TOLERANCE = 0.02


def orient_camera(camera: Camera, is_transposed: bool, is_flipped_x: bool, is_flipped_y: bool) -> Camera:
    """Return the camera of images that are transposed, and then flipped."""
    if not camera.is_fisheye:  # the fisheye model is radially symmetric
        distortion = orient_distortion(camera.distortion, is_transposed, is_flipped_x, is_flipped_y)
        camera = replace(camera, distortion=distortion)
    if is_transposed:
        camera = replace(
            camera, fx=camera.fy, fy=camera.fx, cx=camera.cy, cy=camera.cx, width=camera.height, height=camera.width
        )
    if is_flipped_x:
        camera = replace(camera, cx=camera.width - 1 - camera.cx)
    if is_flipped_y:
        camera = replace(camera, cy=camera.height - 1 - camera.cy)
    return camera


def has_same_aspect_ratio(shape: Shape, other_shape: Shape) -> bool:
    """Return whether the aspect ratios of two shapes differ by at most 2%."""
    return abs(shape[1] * other_shape[0] / (shape[0] * other_shape[1]) - 1) <= _ASPECT_RATIO_TOLERANCE


def resize_nearest(values: NDArray, shape: Shape) -> NDArray:
    """Resize to `shape` by nearest neighbor, which never blends class ids, or invalid pixels with valid ones."""
    if values.shape[:2] == shape[:2]:
        return values
    return cv2.resize(values, (shape[1], shape[0]), interpolation=cv2.INTER_NEAREST_EXACT)


@dataclass(frozen=True)
class ImageOrientation:
    """An image's size, and the transform from its stored to its displayed orientation: a transpose, then flips."""

    name: str  # of the image, for error messages
    stored_shape: tuple[int, int]
    tag: int = 1  # the EXIF orientation

    @classmethod
    def from_image(cls, image: DecodedImage, name: str) -> Self:
        """Return the orientation that the image's EXIF tag specifies."""
        return cls(name, image.shape, image.orientation)

    @property
    def is_transposed(self) -> bool:
        """Whether the rows and the columns are swapped."""
        return self.tag in TRANSPOSED_ORIENTATIONS

    @property
    def is_flipped_x(self) -> bool:
        """Whether the columns are reversed, after the transpose."""
        return self.tag in FLIPPED_X_ORIENTATIONS

    @property
    def is_flipped_y(self) -> bool:
        """Whether the rows are reversed, after the transpose."""
        return self.tag in FLIPPED_Y_ORIENTATIONS

    @property
    def shape(self) -> tuple[int, int]:
        """The displayed (height, width)."""
        return self.stored_shape[::-1] if self.is_transposed else self.stored_shape

    def apply(self, values: NDArray) -> NDArray:
        """Return an (H, W, ...) array in the displayed orientation, C-contiguous."""
        return np.ascontiguousarray(apply_orientation(values, self.tag))

    def apply_to_boxes(self, boxes_xyxy: NDArray) -> NDArray:
        """Return (N, 4) normalized xyxy boxes in the displayed orientation."""
        points = boxes_xyxy.reshape(-1, 2, 2)
        if self.is_transposed:
            points = points[..., ::-1]
        points = np.where((self.is_flipped_x, self.is_flipped_y), 1 - points, points)
        return np.sort(points, axis=1).reshape(-1, 4)

    def needs_orienting(self, shape: Shape, name: object, fix: str, *, is_sensor_data: bool) -> bool:
        """Return whether an array of `shape` is in the stored orientation, judging by its aspect ratio.

        If both orientations match, sensor data is assumed to be in the stored one, and annotations in the displayed
        one. If neither matches, a FileError names `name` and ends with `fix`.
        """
        matches_stored = has_same_aspect_ratio(shape, self.stored_shape)
        matches_displayed = has_same_aspect_ratio(shape, self.shape)
        if not (matches_stored or matches_displayed):
            raise FileError(name, format_aspect_ratio_mismatch(shape, self.name, self.shape), fix)
        return matches_stored and (is_sensor_data or not matches_displayed)

    def resize_to_image(self, values: NDArray) -> NDArray:
        """Resize a depth map or a mask in the displayed orientation to the image's size, by nearest neighbor."""
        return resize_nearest(values, self.shape)


def format_aspect_ratio_mismatch(shape: Shape, image_name: str, image_shape: Shape) -> str:
    """Return the problem part of a FileError for an array of `shape` that does not match its image."""
    image_size = f"{image_shape[1]}x{image_shape[0]}"
    return f"is {shape[1]}x{shape[0]} and {image_name} is {image_size}: their aspect ratios differ."
