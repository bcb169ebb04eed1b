"""The records that pass between layers: cameras, frames, annotations and objects."""

import math
from dataclasses import InitVar, dataclass, replace
from typing import TYPE_CHECKING, Literal, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from depthfuse.arguments import validate_arguments
from depthfuse.errors import DepthfuseError
from depthfuse.lens_distortion import normalize_coordinates, parse_coefficients, undistort_points

RgbImage = NDArray[np.uint8]  # (H, W, 3)
DepthMap = NDArray[np.float32]  # (H, W), meters along the optical axis, 0 where invalid
Mask = NDArray[np.integer]  # (H, W) class indices
AuxiliaryImage = NDArray[np.float32]  # (H, W, C) infrared or optical flow, NaN where invalid
Box = tuple[float, float, float, float]  # x1, y1, x2, y2 in pixels
Point = tuple[float, float, float]  # x, y, z in meters
DepthOrigin = Literal["measured", "estimated", "relative"]

IGNORE_INDEX = -1  # the class index of an unlabeled pixel


@dataclass(frozen=True)
class Category:
    """A class: its id in the user's annotation files, and its name."""

    id: int
    name: str


@dataclass(frozen=True)
class Camera:
    """A camera's intrinsics and lens distortion. The center of the top-left pixel is at (0, 0).

    Attributes:
        fx: The horizontal focal length in pixels.
        fy: The vertical focal length in pixels.
        cx: The principal point's x coordinate in pixels.
        cy: The principal point's y coordinate in pixels.
        width: The width in pixels of the images that these values describe.
        height: The height in pixels of the images that these values describe.
        distortion: OpenCV's coefficients k1, k2, p1, p2, k3, ..., or empty for images without distortion.
        is_fisheye: Whether the lens has OpenCV's fisheye model, whose `distortion` is k1, k2, k3, k4.
    """

    fx: float
    fy: float
    cx: float
    cy: float
    width: int
    height: int
    distortion: tuple[float, ...] = ()
    is_fisheye: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "distortion", parse_coefficients(self.distortion, self.is_fisheye))

    @property
    def is_distorted(self) -> bool:
        """Whether the camera differs from a pinhole camera."""
        return self.is_fisheye or bool(self.distortion)

    @validate_arguments
    def scale_to(self, width: int, height: int) -> Self:
        """Return the intrinsics of the same camera for images that are resized.

        Args:
            width: The new image width in pixels.
            height: The new image height in pixels.
        """
        if min(width, height, self.width, self.height) < 1:
            raise DepthfuseError(
                f"A camera of {self.width}x{self.height} cannot be scaled to {width}x{height}. "
                "`width` and `height` must be at least 1."
            )
        scale_x = width / self.width
        scale_y = height / self.height
        cx = (self.cx + 0.5) * scale_x - 0.5
        cy = (self.cy + 0.5) * scale_y - 0.5
        return replace(self, fx=self.fx * scale_x, fy=self.fy * scale_y, cx=cx, cy=cy, width=width, height=height)

    @validate_arguments
    def unproject(self, rows: NDArray, columns: NDArray, depth_m: NDArray) -> NDArray:
        """Return the (N, 3) positions of N pixels in the camera frame, in meters.

        Lens distortion is corrected. x and y are NaN for a pixel that no point in front of the camera projects to.

        Args:
            rows: (N,) row indices.
            columns: (N,) column indices.
            depth_m: (N,) depths in meters along the optical axis.
        """
        if not rows.shape == columns.shape == depth_m.shape or rows.ndim != 1:
            raise DepthfuseError(
                f"`rows`, `columns` and `depth_m` have the shapes {rows.shape}, {columns.shape} and {depth_m.shape}. "
                "Give three (N,) arrays."
            )
        x = normalize_coordinates(columns, self.fx, self.cx)
        y = normalize_coordinates(rows, self.fy, self.cy)
        if self.is_distorted:
            x, y = undistort_points(x, y, self.distortion, self.is_fisheye)
        return np.column_stack([x * depth_m, y * depth_m, depth_m])


Camera.__init__ = validate_arguments(Camera.__init__)  # type: ignore[method-assign]


@dataclass(frozen=True, slots=True, eq=False)
class Bitmap:
    """A region of an image, cropped to a rectangle.

    Attributes:
        pixels: An (h, w) boolean array.
        left: The image column of the first column of `pixels`.
        top: The image row of the first row of `pixels`.
    """

    pixels: NDArray[np.bool_]
    left: int = 0
    top: int = 0

    def __repr__(self) -> str:
        height, width = self.pixels.shape
        return f"<Bitmap size={width}x{height} left={self.left} top={self.top}>"

    @property
    def window(self) -> tuple[slice, slice]:
        """The image's rows and columns that `pixels` covers, for a bitmap that lies inside the image."""
        height, width = self.pixels.shape
        return np.s_[self.top : self.top + height, self.left : self.left + width]

    @property
    def box(self) -> Box:
        """The xyxy box that `pixels` covers."""
        height, width = self.pixels.shape
        return self.left, self.top, self.left + width, self.top + height

    def crop_pixels(self, window: tuple[slice, slice]) -> NDArray[np.bool_]:
        """Return a view of `pixels` within the image's rows and columns `window`, which must intersect its own."""
        rows, columns = window
        return self.pixels[
            max(rows.start - self.top, 0) : rows.stop - self.top,
            max(columns.start - self.left, 0) : columns.stop - self.left,
        ]

    def trim_margins(self) -> Bitmap:
        """Return the same region without empty outer rows and columns. An empty region has the shape (0, 0)."""
        import cv2

        left, top, width, height = cv2.boundingRect(self.pixels.view(np.uint8)) if self.pixels.size else (0, 0, 0, 0)
        if not width:
            return Bitmap(np.zeros((0, 0), bool))
        return Bitmap(self.pixels[top : top + height, left : left + width].copy(), self.left + left, self.top + top)

    def expand_to(self, shape: tuple[int, ...]) -> NDArray[np.bool_]:
        """Return the region as a boolean array of the image's size.

        Args:
            shape: The image's shape, which starts with its height and its width.
        """
        image_pixels = np.zeros(shape[:2], bool)
        image_pixels[self.window] = self.pixels
        return image_pixels


@dataclass(frozen=True)
class BoxAnnotations:
    """The ground-truth boxes of one frame."""

    boxes_xyxy: NDArray[np.float32]  # (N, 4) in pixels
    class_indices: NDArray[np.int64]  # (N,)
    is_crowd: NDArray[np.bool_]  # (N,) regions in which a detection is neither a true nor a false positive
    # For the task instance: each box's mask, which may overlap others, or None for a box without an outline.
    masks: tuple[Bitmap | None, ...] | None = None

    def list_masks(self) -> list[Bitmap | None]:
        """Return each box's mask, or None for it, also if `masks` was not read."""
        return list(self.masks or [None] * len(self.boxes_xyxy))


@dataclass(frozen=True)
class Detections:
    """The detector's output for one frame, sorted by descending score."""

    boxes_xyxy: NDArray[np.float32]  # (N, 4) in pixels
    class_indices: NDArray[np.int64]  # (N,)
    scores: NDArray[np.float32]  # (N,)
    # From an instance head or from semantic regions. They are disjoint, and none is empty. None marks a plain box.
    masks: tuple[Bitmap | None, ...] | None = None

    @staticmethod
    def merge(parts: list[Detections]) -> Detections:
        """Return the detections of all `parts`, sorted by descending score."""
        merged = Detections(
            np.concatenate([part.boxes_xyxy for part in parts]),
            np.concatenate([part.class_indices for part in parts]),
            np.concatenate([part.scores for part in parts]),
            tuple(mask for part in parts for mask in part.masks or [None] * len(part.scores)),
        )
        return merged.select(np.argsort(-merged.scores, kind="stable").tolist())

    def select(self, indices: list[int]) -> Detections:
        """Return the detections at `indices`, in that order."""
        masks = None if self.masks is None else tuple(self.masks[index] for index in indices)
        return Detections(self.boxes_xyxy[indices], self.class_indices[indices], self.scores[indices], masks)


@dataclass(frozen=True)
class Frame:
    """One image with its inputs and annotations, at the image's resolution. An absent one is None."""

    rgb: RgbImage
    depth_m: DepthMap | None = None
    camera: Camera | None = None
    mask: Mask | None = None
    boxes: BoxAnnotations | None = None
    name: str = "The frame"  # the subject of error messages
    depth_unit: str | None = None  # the unit in which the depth file was read
    is_unit_assumed: bool = False  # whether neither an option nor a file states `depth_unit`
    is_alignment_assumed: bool = False  # whether no calibration states that depth is in the color camera's view
    depth_origin: DepthOrigin = "measured"  # of `depth_m`; a file that holds an estimate says so
    depth_limits_m: tuple[float, float] = (0, math.inf)  # `depth_m` is 0 outside this range
    unlimited_depth_m: DepthMap | None = None  # `depth_m` without `depth_limits_m`; None if there are no limits
    auxiliary_input: AuxiliaryImage | None = None
    precomputed_depth: DepthMap | None = None  # another tool's relative depth, at any resolution
    proposals: NDArray[np.float32] | None = None  # (N, 4) xyxy region proposals in pixels, best first

    @property
    def sensor_depth_m(self) -> DepthMap | None:
        """The depth before `depth_limits_m`."""
        return self.depth_m if self.unlimited_depth_m is None else self.unlimited_depth_m

    @property
    def aspect_ratio(self) -> float:
        """The image's width divided by its height."""
        return self.rgb.shape[1] / self.rgb.shape[0]

    @property
    def box_scale(self) -> NDArray[np.float32]:
        """(width, height, width, height): the factors that convert normalized xyxy boxes to pixels."""
        height, width = self.rgb.shape[:2]
        return np.array([width, height, width, height], np.float32)


class ProposalSource(Protocol):
    """Supplies region proposals to a detector that takes them as an input."""

    @property
    def reads_files(self) -> bool:
        """Whether the proposals come from the user's files."""

    def __call__(self, frame: Frame) -> NDArray[np.float32]:
        """Return (N, 4) xyxy boxes in pixels, best first."""


@dataclass(frozen=True)
class Box3D:
    """An oriented box around an object's visible points.

    Attributes:
        center_m: x, y, z of the center in meters.
        extent_m: The side lengths in meters, along the columns of `rotation`.
        rotation: The three rows of a rotation matrix, whose columns are the box's axes.
        is_upright: Whether the third axis points up, according to the robot frame or the floor.
    """

    center_m: Point
    extent_m: Point
    rotation: tuple[Point, Point, Point]
    is_upright: bool = False


@dataclass(frozen=True)
class DetectedObject:
    """One detected object. A value that the inputs do not determine is None.

    Attributes:
        label: The class name.
        class_id: The class's id in the annotation files that the model was trained on.
        score: The confidence, from 0 to 1.
        box: x1, y1, x2, y2 in pixels of the input image.
        distance_m: The median depth of the object's pixels, in meters along the optical axis.
        position_m: x, y, z in meters in the camera frame: x right, y down, z forward. It requires a camera.
        size_m: The width and height in meters. It requires a camera.
        robot_position_m: `position_m` transformed by `to_robot`.
        depth_range_m: The minimum and maximum depth of the object's pixels, in meters.
        valid_share: The fraction of the object's region that has valid depth.
        depth_source: Whether the meters come from "measured" or "estimated" depth. They are None for "relative".
        in_mask: Whether the object's pixels are restricted to those of its class in the semantic mask.
        class_index: The index of `label` in the prediction's `box_classes`.
        box_3d: The oriented 3D box in the camera frame. It requires a camera.
        robot_box_3d: `box_3d` transformed by `to_robot`.
        track_id: The id that a `Tracker` keeps for this object across frames.
        track_position_m: The track's smoothed position in meters: in the world frame with poses, else the camera frame.
        velocity_mps: The track's velocity in meters per second, in the frame of `track_position_m`.
        has_instance_mask: Whether `mask` is an instance mask or a semantic region, and not a selection from the box.
        mask: The object's pixels, which `Prediction.pixels` returns at the size of the image.
    """

    label: str
    class_id: int
    score: float
    box: Box
    distance_m: float | None = None
    position_m: Point | None = None
    size_m: tuple[float, float] | None = None
    robot_position_m: Point | None = None
    depth_range_m: tuple[float, float] | None = None
    valid_share: float | None = None
    depth_source: DepthOrigin | None = None
    in_mask: bool = False
    class_index: int = 0
    box_3d: Box3D | None = None
    robot_box_3d: Box3D | None = None
    track_id: int | None = None
    track_position_m: Point | None = None
    velocity_mps: Point | None = None
    has_instance_mask: bool = False
    if TYPE_CHECKING:  # a type checker does not treat an InitVar as an attribute
        mask: Bitmap | None = None
    else:
        # Not a field, so that `dataclasses.asdict` gives only types that JSON has.
        mask: InitVar[Bitmap | None] = None

        def __post_init__(self, mask: Bitmap | None) -> None:
            object.__setattr__(self, "mask", mask)

    def __repr__(self) -> str:
        fields = [repr(self.label), f"score={self.score:.2f}", f"box={tuple(round(value) for value in self.box)}"]
        if self.distance_m is not None:
            fields.append(f"distance_m={self.distance_m:.3f}")
        if self.track_id is not None:
            fields.append(f"track_id={self.track_id}")
        return f"<DetectedObject {' '.join(fields)}>"


@dataclass(frozen=True, eq=False, repr=False)
class PointCloud:
    """The N pixels that have valid depth, in row-major order.

    Attributes:
        points_m: (N, 3) float32 x, y, z in meters: in the robot frame with `to_robot`, else in the camera frame.
        colors: (N, 3) uint8 colors in RGB order.
        labels: (N,) int32 class ids from the semantic mask or, without one, from the objects. -1 is no class.
        object_indices: (N,) int32 indices into the prediction's `objects`. -1 is no object.
    """

    points_m: NDArray[np.float32]
    colors: NDArray[np.uint8]
    labels: NDArray[np.int32]
    object_indices: NDArray[np.int32]

    def __repr__(self) -> str:
        return f"<PointCloud points={len(self.points_m)}>"


def compute_relative_focal_length(camera: Camera) -> float:
    """Return the focal length divided by the square root of the image's area, which resizing does not change."""
    return math.sqrt(camera.fx * camera.fy / (camera.width * camera.height))


def get_box_slices(box: Box) -> tuple[slice, slice]:
    """Return the slices of the rows and of the columns that an xyxy box overlaps."""
    x1, y1, x2, y2 = box
    return np.s_[math.floor(y1) : math.ceil(y2), math.floor(x1) : math.ceil(x2)]
