"""`Prediction`: a model's results for one image."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthfuse.arguments import validate_arguments
from depthfuse.errors import DepthfuseError
from depthfuse.inference.writers.frame_result import build_frame_result
from depthfuse.inference.writers.frame_writer import save_prediction
from depthfuse.inference.writers.point_cloud import build_point_cloud
from depthfuse.io.extrinsics import Pose
from depthfuse.io.images import encode_image
from depthfuse.options.flag_translation import translate_flags
from depthfuse.options.lazy_types import MaybeNone, PathLike
from depthfuse.structures import Camera, DepthMap, DepthOrigin, DetectedObject, Mask, PointCloud, RgbImage
from depthfuse.visualization.overlay import JPEG_QUALITY, draw_overlay


@dataclass(frozen=True, repr=False)
class Prediction:
    """A model's results at the resolution of the input image. The fields of a task that the model lacks are None.

    Attributes:
        mask: (H, W) indices into `mask_classes`, or -1 where `classes` excludes the class or no input is usable.
        mask_classes: The class names of the semantic mask.
        objects: The detected objects, sorted by descending score.
        box_classes: The class names of the detector, followed by the mask classes that `classes` requests as objects.
        depth: (H, W) float32 depth, 0 where invalid. It is in meters unless `depth_source` is "relative".
        depth_source: Whether `depth` is "measured", "estimated" or "relative", which is an estimate of unknown scale.
        sensor_dropout: Whether the sensor's depth, before any depth limit, has almost no valid pixel.
        rgb: The (H, W, 3) uint8 image. It is a copy, so a camera loop may reuse its buffer.
        camera: The intrinsics at the size of `rgb`, or None without the option `camera`.
        to_robot: The option `to_robot`, as a (3, 3) `rotation` and a `translation_m`, or None.
        image_path: The path of the image, or None for an array.
        mask_class_ids: The id of each of `mask_classes` in the annotation files that the model was trained on.
        void_id: The value of unlabeled pixels in those files, or None.
        color_dropout: Whether the image is black, dark without contrast, or white. Such an image has no estimated
            depth. Unless the network takes measured depth or `extra`, it also has no objects and no mask class.
    """

    mask: Mask | MaybeNone
    mask_classes: list[str] | MaybeNone
    objects: list[DetectedObject] | MaybeNone
    box_classes: list[str] | MaybeNone
    depth: DepthMap | MaybeNone
    depth_source: DepthOrigin | None
    sensor_dropout: bool = False
    rgb: RgbImage | MaybeNone = None
    camera: Camera | None = None
    to_robot: Pose | None = None
    image_path: str | None = None
    mask_class_ids: list[int] | MaybeNone = None
    void_id: int | None = None
    color_dropout: bool = False

    def __repr__(self) -> str:
        fields = []
        if self.rgb is not None:
            fields.append(f"size={self.rgb.shape[1]}x{self.rgb.shape[0]}")
        if self.objects is not None:
            fields.append(f"objects={len(self.objects)}")
        if self.mask_classes is not None:
            fields.append(f"mask_classes={len(self.mask_classes)}")
        fields.append(f"depth_source={self.depth_source!r}")
        if self.sensor_dropout:
            fields.append("sensor_dropout=True")
        if self.color_dropout:
            fields.append("color_dropout=True")
        return f"<Prediction {' '.join(fields)}>"

    def _repr_jpeg_(self) -> bytes | None:
        """Return the image that a notebook displays."""
        return None if self.rgb is None else encode_image(self.plot(), "JPEG", quality=JPEG_QUALITY)

    @validate_arguments
    def pixels(self, item: DetectedObject) -> NDArray[np.bool_] | None:
        """Return an object's (H, W) boolean mask: its instance mask, or else the pixels that were selected in its box.

        The result is None if neither the semantic mask nor the depth identifies such pixels.

        Args:
            item: One of `objects`.
        """
        if item.mask is None:
            return None
        shape = next((image.shape for image in (self.rgb, self.depth, self.mask) if image is not None), (0, 0))
        if any(axis.stop > length for axis, length in zip(item.mask.window, shape, strict=False)):
            raise DepthfuseError("The mask of `item` exceeds the image. Give one of this prediction's `objects`.")
        return item.mask.expand_to(shape)

    @validate_arguments
    def plot(self, *, boxes_3d: bool = False, depth_panel: bool = True) -> RgbImage:
        """Return the overlay that `predict` writes, as a uint8 array in RGB order.

        Args:
            boxes_3d: Whether to draw each object's 3D box in place of its 2D box. It requires a camera.
            depth_panel: Whether to draw the depth map beside the image.
        """
        self._require_rgb()
        if boxes_3d and self.camera is None:
            raise DepthfuseError("boxes_3d=True requires the intrinsics. Give `camera` to `predict`.")
        return draw_overlay(self if depth_panel else replace(self, depth=None), boxes_3d=boxes_3d)

    @validate_arguments
    def save(
        self, directory: PathLike, name: str | None = None, *, outputs: str | Iterable[str] | None = None
    ) -> dict[str, Path]:
        """Write the files that `predict` writes for an image. No existing file is overwritten.

        Args:
            directory: The output directory. It is created if necessary, and may contain other files.
            name: The start of the file names. By default, the stem of `image_path`, or "prediction". If it is in use,
                a number is appended, as in NAME-2.
            outputs: Some of overlay, mask, depth and ply. By default, the first three. The JSON file is always written.

        Returns:
            The path of each file, by output kind.
        """
        self._require_rgb()
        with translate_flags():
            return save_prediction(self, Path(directory), name, outputs)

    def to_dict(self) -> dict[str, Any]:
        """Return the content of the JSON file, in built-in types. `files` is empty, and `depth_unit` is None."""
        self._require_rgb()
        return build_frame_result(self)

    def point_cloud(self) -> PointCloud:
        """Return one labeled point for each pixel with valid depth. It requires a camera, and depth in meters."""
        self._require_rgb()
        with translate_flags():
            return build_point_cloud(self)

    def _require_rgb(self) -> None:
        if self.rgb is None:
            raise DepthfuseError("This prediction's `rgb` is None. Use a prediction that `Model.predict` returned.")
