"""Writes a run's frames to one Rerun file. Call `import_rerun` before importing this module."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import rerun as rr
import rerun.blueprint as rrb
from numpy.typing import NDArray

from depthfuse.errors import FileError
from depthfuse.inference.writers.frame_writer import FrameOutput
from depthfuse.inference.writers.rerun_import import APPLICATION_ID
from depthfuse.inference.writers.viewer_frame import ViewerFrame
from depthfuse.inference.writers.viewer_space import TrailHistory, compute_world_to_view, select_origin, select_up_axis
from depthfuse.io.extrinsics import Pose
from depthfuse.io.images import Rgb
from depthfuse.io.png import encode_png
from depthfuse.io.rotations import convert_matrix_to_quaternion

type _Entities = Iterator[tuple[str, rr.AsComponents]]  # the path and the content of each

_WORLD = "world"
_CAMERA = f"{_WORLD}/camera"
_IMAGE = f"{_CAMERA}/image"
_INSTANCES = f"{_IMAGE}/instances"

# The SDK keeps an index entry for each flush and entity in memory, and a killed process loses the unflushed frames.
FLUSH_FRAME_COUNT = 20
_MIN_UNIX_TIME_S = 1e9
_DEFAULT_DISTANCE_M = 2.0
_EYE_POSITION = (-0.5, -0.3, 0.3)  # in units of the scene's distance
_LINE_RADIUS = -1.0  # a negative radius is in the screen's points
_MARKER_RADIUS = -5.0


class RerunWriter:
    """Appends frames, in order and on one thread, to the file at `path`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stream = rr.RecordingStream(APPLICATION_ID, batcher_config=rr.ChunkBatcherConfig.NEVER())
        self._stream.set_log_time_enabled(False)
        with self._translate_errors():
            self._stream.save(path)
        self._trails = TrailHistory()
        self._visible_paths: set[str] = set()
        self._frame_count = 0
        self._has_unix_times = False
        self._first_pose: Pose | None = None
        self._origin_m = np.zeros(3)
        self._is_up_measured = False
        self._optical_axis = np.array([1.0, 0, 0])  # of the first pose, in the view

    def write_frame(self, output: FrameOutput) -> None:
        """Log one frame, and clear each entity of the previous frame that this one does not have."""
        frame = output.viewer_frame
        assert frame is not None
        time_s = output.result.get("time_s", frame.tracking.time_s)
        if self._frame_count == 0:
            self._has_unix_times = time_s is not None and time_s > _MIN_UNIX_TIME_S
            self._stream.log("/", rr.ViewCoordinates.FLU, static=True)
            self._stream.log(_WORLD, _build_legend(frame.class_colors), static=True)
        self._stream.set_time("frame", sequence=output.result.get("frame", self._frame_count))
        if time_s is not None and self._has_unix_times:
            self._stream.set_time("time", timestamp=time_s)
        elif time_s is not None:
            self._stream.set_time("time", duration=time_s)

        # A file name may contain surrogates, which UTF-8 cannot encode.
        name = output.result["image"].encode(errors="backslashreplace").decode()
        source = rr.TextDocument(f"{name}: {output.result['depth_source'] or 'no'} depth", media_type="text/plain")
        entities = [("source", source), *_build_image_entities(frame)]
        if frame.camera is not None and frame.camera_to_world is not None:
            self._log_camera_pose(frame.camera_to_world, frame.up_direction)
            entities += _build_scene_entities(frame)
            entities += self._build_track_entities(frame, frame.camera_to_world)
        paths = {path for path, _ in entities}
        for path in self._visible_paths - paths:
            if path == _INSTANCES:  # the viewer keeps showing an encoded image after a `Clear`
                self._stream.log(path, _build_instances(encode_png(np.zeros((*frame.shape, 4), np.uint8))))
            else:
                self._stream.log(path, rr.Clear())
        for path, entity in entities:
            self._stream.log(path, entity)
        self._visible_paths = paths
        if self._frame_count == 0:
            timeline = "frame" if time_s is None else "time"
            self._stream.send_blueprint(_build_blueprint(frame, timeline, self._optical_axis))
        if self._frame_count % FLUSH_FRAME_COUNT == 0:
            with self._translate_errors():
                self._stream.flush()
        self._frame_count += 1

    def close(self) -> None:
        """Write the buffered frames and the file's index."""
        with self._translate_errors():
            try:
                self._stream.flush()
            finally:
                self._stream.disconnect()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise FileError(self._path, f"cannot be written ({error}).", "Free disk space, or change --out.") from None

    def _log_camera_pose(self, pose: Pose, up_direction: NDArray | None) -> None:
        """Log the camera's pose. The first one places the world frame in the view, and the first floor levels it."""
        is_first = self._first_pose is None
        if is_first:
            self._origin_m = select_origin(pose)
            self._stream.send_property("world", rr.AnyValues(origin_m=self._origin_m))
        pose = Pose(pose.rotation, pose.translation_m - self._origin_m)
        self._first_pose = self._first_pose or pose
        if is_first or (up_direction is not None and not self._is_up_measured):
            self._is_up_measured = up_direction is not None
            world_up = select_up_axis(pose) if up_direction is None else pose.rotation @ up_direction
            world_to_view = compute_world_to_view(self._first_pose, world_up)
            self._optical_axis = world_to_view.rotation @ self._first_pose.rotation[:, 2]
            self._stream.log(_WORLD, _build_transform(world_to_view), static=True)
        self._stream.log(_CAMERA, _build_transform(pose))

    def _build_track_entities(self, frame: ViewerFrame, camera_to_world: Pose) -> _Entities:
        """Yield the position and the trail of each of the frame's tracks, in the world frame."""
        position_by_id = {}
        colors = []
        for item, color in zip(frame.objects, frame.object_colors, strict=True):
            if item.track_id is not None and item.track_position_m is not None:
                position_m = np.array(item.track_position_m)
                if not frame.tracking.has_poses:
                    position_m = camera_to_world.transform_points(position_m)
                position_by_id[item.track_id] = position_m - self._origin_m
                colors.append(color)
        trails_m = self._trails.extend_trails(position_by_id)
        if trails_m:
            labels = [f"#{track_id}" for track_id in position_by_id]
            positions_m = np.array(list(position_by_id.values()))
            markers = rr.Points3D(positions_m, radii=_MARKER_RADIUS, colors=colors, labels=labels, show_labels=False)
            yield f"{_WORLD}/tracks", markers
            yield f"{_WORLD}/trails", rr.LineStrips3D(trails_m, radii=_LINE_RADIUS, colors=colors)


def _build_image_entities(frame: ViewerFrame) -> _Entities:
    """Yield the intrinsics, the image, its masks and 2D boxes, and any depth map."""
    if camera := frame.camera:
        # In Rerun, the center of the top-left pixel is at (0.5, 0.5).
        matrix = np.array([[camera.fx, 0, camera.cx + 0.5], [0, camera.fy, camera.cy + 0.5], [0, 0, 1]])
        size = (camera.width, camera.height)
        yield _IMAGE, rr.Pinhole(image_from_camera=matrix, resolution=size, image_plane_distance=0.1)
    yield f"{_IMAGE}/rgb", rr.EncodedImage(contents=frame.jpeg, media_type="image/jpeg")
    if frame.class_numbers is not None:
        yield f"{_IMAGE}/mask", rr.SegmentationImage(frame.class_numbers, opacity=0.35, draw_order=1)
    if frame.instances_png is not None:
        yield _INSTANCES, _build_instances(frame.instances_png)
    if frame.objects:
        boxes = rr.Boxes2D(
            array=np.array([item.box for item in frame.objects]) * frame.scale,
            array_format=rr.Box2DFormat.XYXY,
            colors=frame.object_colors,
            labels=frame.captions,
            show_labels=True,
        )
        yield f"{_IMAGE}/boxes", boxes
    if frame.depth is not None:
        yield "depth", rr.DepthImage(frame.depth)


def _build_scene_entities(frame: ViewerFrame) -> _Entities:
    """Yield the point cloud and the 3D boxes, in the camera frame."""
    if (cloud := frame.cloud) and len(cloud.points_m):
        points = rr.Points3D(
            cloud.points_m, radii=cloud.radius_m, colors=cloud.colors, class_ids=cloud.class_numbers, show_labels=False
        )
        yield f"{_CAMERA}/cloud", points
    box_by_index = {index: item.box_3d for index, item in enumerate(frame.objects) if item.box_3d is not None}
    if box_by_index:
        boxes = rr.Boxes3D(
            centers=[box.center_m for box in box_by_index.values()],
            sizes=[box.extent_m for box in box_by_index.values()],
            quaternions=[convert_matrix_to_quaternion(box.rotation) for box in box_by_index.values()],
            radii=_LINE_RADIUS,
            colors=[frame.object_colors[index] for index in box_by_index],
            labels=[frame.captions[index] for index in box_by_index],
            show_labels=True,
        )
        yield f"{_CAMERA}/boxes", boxes


def _build_instances(png: bytes) -> rr.EncodedImage:
    return rr.EncodedImage(contents=png, media_type="image/png", opacity=0.5, draw_order=2)


def _build_legend(class_colors: dict[str, Rgb]) -> rr.AnnotationContext:
    """Return the name and the color of each class number. The number 0 is transparent."""
    entries = [(number, *entry) for number, entry in enumerate(class_colors.items(), 1)]
    return rr.AnnotationContext([(0, "none", (0, 0, 0, 0)), *entries])


def _build_transform(pose: Pose) -> rr.Transform3D:
    return rr.Transform3D(translation=pose.translation_m, mat3x3=pose.rotation)


def _build_blueprint(frame: ViewerFrame, timeline: str, optical_axis: NDArray) -> rrb.Blueprint:
    """Return the layout for a run that starts with `frame`. The eye is behind and above the first camera pose."""
    views: list[rrb.View] = []
    if frame.camera is not None:
        distance_m = _DEFAULT_DISTANCE_M
        if frame.cloud is not None and len(frame.cloud.points_m):
            distance_m = float(np.median(frame.cloud.points_m[:, 2]))
        position_m, target_m = distance_m * np.array([_EYE_POSITION, 0.7 * optical_axis])
        eye = rrb.EyeControls3D(position=position_m, look_target=target_m, eye_up=(0, 0, 1))
        contents = [f"+ /{_WORLD}/**", f"- /{_IMAGE}/boxes"]
        views.append(rrb.Spatial3DView(name="3D", contents=contents, eye_controls=eye, line_grid=False))
    views.append(rrb.Spatial2DView(name="Image", origin=_IMAGE))
    if frame.depth is not None:
        views.append(rrb.Spatial2DView(name="Depth", origin="depth"))
    source_view = rrb.TextDocumentView(name="Source", origin="source")
    layout = rrb.Vertical(rrb.Horizontal(*views), source_view, row_shares=[11, 1])
    return rrb.Blueprint(layout, rrb.TimePanel(timeline=timeline, state="collapsed"), collapse_panels=True)
