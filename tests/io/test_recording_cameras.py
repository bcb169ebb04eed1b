"""The intrinsics, the unit and the alignment of a recording's frames."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from bag_writers import (
    ALIGNED_DEPTH_TOPIC,
    COLOR_FRAME,
    COLOR_TOPIC,
    DEPTH_FRAME,
    START_NS,
    Entry,
    create_camera_info,
    create_compressed_image,
    create_image,
    create_rgbd_entries,
    create_transform,
    write_bag,
    write_rgbd_recording,
)
from recording_support import CAMERA, create_frame, read_frames
from scipy.spatial.transform import Rotation

from depthfuse import Camera
from depthfuse.errors import FileError

RGB, FLAT_DEPTH_MM = create_frame(0)
DEPTH_CAMERA = Camera(90.0, 90.0, 66.0, 44.0, 128, 96)
DEPTH_TO_COLOR = np.eye(4)
DEPTH_TO_COLOR[:3, :3] = Rotation.from_euler("xyz", [2, -4, 3], degrees=True).as_matrix()
DEPTH_TO_COLOR[:3, 3] = [0.08, -0.02, 0.05]
PLANE = np.array([0.3, -0.2, 1, -1])  # in the color camera's frame: 0.3 x - 0.2 y + z = 1
COLOR_FIELDS = {key: getattr(CAMERA, key) for key in ("fx", "fy", "cx", "cy", "width", "height")}


def render_plane(camera, plane=PLANE):
    """Return the depth of `plane` in a pinhole camera, in meters."""
    rows, columns = np.indices((camera.height, camera.width))
    ray_x = (columns - camera.cx) / camera.fx
    ray_y = (rows - camera.cy) / camera.fy
    return (-plane[3] / (plane[0] * ray_x + plane[1] * ray_y + plane[2])).astype(np.float32)


def create_unaligned_entries():
    """Return one frame whose depth is in `DEPTH_CAMERA`, without the extrinsics."""
    depth_m = render_plane(DEPTH_CAMERA, PLANE @ DEPTH_TO_COLOR)
    return list(create_rgbd_entries([(RGB, depth_m)], CAMERA, depth_camera=DEPTH_CAMERA))


def compute_plane_error(frame):
    """Return the largest error of the depth within the frame's border, in meters."""
    return np.abs(frame.depth_m - render_plane(CAMERA))[4:-4, 4:-4].max()


def create_extrinsics(message_type):
    fields = {"rotation": DEPTH_TO_COLOR[:3, :3].T.ravel(), "translation": DEPTH_TO_COLOR[:3, 3].copy()}
    return Entry("/camera/extrinsics/depth_to_color", message_type, START_NS, fields)


STATIC_TRANSFORM = create_transform("/tf_static", COLOR_FRAME, DEPTH_FRAME, DEPTH_TO_COLOR)
TRANSFORM_CHAIN = [
    create_transform("/tf", "/camera_link", f"/{DEPTH_FRAME}", np.eye(4)),
    create_transform("/tf_static", "camera_link", COLOR_FRAME, np.linalg.inv(DEPTH_TO_COLOR)),
]


@pytest.mark.parametrize(
    ("name", "extrinsics"),
    [
        ("a.mcap", [STATIC_TRANSFORM]),
        ("a.bag", TRANSFORM_CHAIN),
        ("a.bag", [create_extrinsics("realsense2_camera/msg/Extrinsics")]),
        ("a.db3", [create_extrinsics("realsense2_camera_msgs/msg/Extrinsics")]),
    ],
    ids=["tf_static", "tf", "ROS 1 extrinsics", "ROS 2 extrinsics"],
)
def test_unaligned_depth_is_reprojected(name, extrinsics):
    [frame] = read_frames(write_bag(Path(name), extrinsics + create_unaligned_entries()))
    assert compute_plane_error(frame) < 0.015


def test_unaligned_depth_without_extrinsics_is_rejected():
    with pytest.raises(FileError, match=f"not aligned .* lacks the transform from {DEPTH_FRAME} to {COLOR_FRAME}"):
        read_frames(write_bag(Path("a.mcap"), create_unaligned_entries()))


def test_missing_extrinsics_of_a_later_split_file_name_the_cause():
    with pytest.raises(FileError, match="Only the first file of a split bag has /tf_static"):
        read_frames(write_bag(Path("a_1.bag"), create_unaligned_entries()))


def test_split_ros1_bag_shares_the_static_transforms():
    Path("split").mkdir()
    write_bag(Path("split/a_2024-05-01-10-00-00_0.bag"), [STATIC_TRANSFORM])
    write_bag(Path("split/a_2024-05-01-10-05-00_1.bag"), create_unaligned_entries())
    assert compute_plane_error(read_frames("split")[0]) < 0.015


def test_files_with_different_intrinsics_are_rejected():
    Path("runs").mkdir()
    for index, camera in enumerate([CAMERA, replace(CAMERA, fx=90, fy=90)]):
        write_rgbd_recording(Path(f"runs/run_{index}.bag"), [(RGB, None)], camera)
    with pytest.raises(FileError, match="differ between the files"):
        read_frames("runs")


def test_depth_with_a_body_frame_is_reprojected():
    link_to_optical = np.eye(4)
    link_to_optical[:3, :3] = Rotation.from_euler("xyz", [-90, 0, -90], degrees=True).inv().as_matrix()
    entries = [
        create_transform("/tf_static", COLOR_FRAME, DEPTH_FRAME, DEPTH_TO_COLOR),
        create_transform("/tf_static", DEPTH_FRAME, "depth_link", link_to_optical),
        *create_unaligned_entries(),
    ]
    for entry in entries:
        if entry.topic.startswith("/camera/depth"):
            entry.fields["header"]["frame_id"] = "depth_link"
    assert compute_plane_error(read_frames(write_bag(Path("a.mcap"), entries))[0]) < 0.015


@pytest.mark.parametrize(
    ("matrices", "message"),
    [([np.diag([-1.0, 1, -1, 1])], "faces in another direction"), ([np.eye(4), DEPTH_TO_COLOR], "moves relative")],
)
def test_depth_of_an_unrelated_camera_is_rejected(matrices, message):
    entries = [
        create_transform("/tf", COLOR_FRAME, DEPTH_FRAME, matrix, START_NS + index * 10**9)
        for index, matrix in enumerate(matrices)
    ]
    with pytest.raises(FileError, match=message):
        read_frames(write_bag(Path("a.bag"), entries + create_unaligned_entries()))


def test_unaligned_depth_without_intrinsics_is_rejected():
    entries = [entry for entry in create_unaligned_entries() if entry.topic != "/camera/depth/camera_info"]
    with pytest.raises(FileError, match="lacks a calibrated camera_info for /camera/depth/image_rect_raw"):
        read_frames(write_bag(Path("a.mcap"), [STATIC_TRANSFORM, *entries]))


def test_unaligned_depth_can_be_ignored():
    [frame] = read_frames(write_bag(Path("a.mcap"), create_unaligned_entries()), use_depth=False)
    assert (frame.depth_m, frame.camera) == (None, CAMERA)


def test_camera_option_supplies_missing_extrinsics():
    camera = {"color": COLOR_FIELDS, "depth": vars(DEPTH_CAMERA), "depth_to_color": DEPTH_TO_COLOR.tolist()}
    [frame] = read_frames(write_bag(Path("a.mcap"), create_unaligned_entries()), camera=camera)
    assert compute_plane_error(frame) < 0.015


def test_camera_option_with_one_camera_keeps_the_reprojection():
    path = write_bag(Path("a.mcap"), [STATIC_TRANSFORM, *create_unaligned_entries()])
    assert compute_plane_error(read_frames(path, camera=CAMERA)[0]) < 0.015


def test_camera_option_can_state_that_depth_is_aligned():
    path = write_rgbd_recording(Path("a.mcap"), [(RGB, render_plane(CAMERA))], CAMERA, depth_camera=DEPTH_CAMERA)
    assert compute_plane_error(read_frames(path, camera=COLOR_FIELDS | {"aligned": True})[0]) == 0


def test_camera_option_overrides_the_intrinsics():
    path = write_rgbd_recording(Path("a.mcap"), [(RGB, FLAT_DEPTH_MM)], CAMERA)
    assert read_frames(path, camera=90)[0].camera.fx == pytest.approx(32)


def test_depth_in_the_color_frame_with_other_intrinsics_is_reprojected():
    entries = list(create_rgbd_entries([(RGB, render_plane(DEPTH_CAMERA))]))
    entries += [create_camera_info(COLOR_TOPIC, CAMERA), create_camera_info(ALIGNED_DEPTH_TOPIC, DEPTH_CAMERA)]
    assert compute_plane_error(read_frames(write_bag(Path("a.mcap"), entries))[0]) < 0.015


@pytest.mark.parametrize("is_depth_distorted", [False, True], ids=["depthai-ros", "realsense-ros"])
def test_aligned_depth_has_the_distortion_of_its_own_camera_info(is_depth_distorted):
    color_camera = replace(CAMERA, distortion=(0.4, 0, 0, 0, 0))
    pixels = np.indices((48, 64))[::-1].reshape(2, -1).T.astype(float)
    matrix = np.array([[CAMERA.fx, 0, CAMERA.cx], [0, CAMERA.fy, CAMERA.cy], [0, 0, 1]])
    rays = cv2.undistortPoints(pixels[:, None], matrix, np.array(color_camera.distortion)).reshape(48, 64, 2)
    expected_m = (1 / (rays @ PLANE[:2] + 1)).astype(np.float32)
    entries = [
        *create_rgbd_entries([(RGB, expected_m if is_depth_distorted else render_plane(CAMERA))]),
        create_camera_info(COLOR_TOPIC, color_camera),
        create_camera_info(ALIGNED_DEPTH_TOPIC, color_camera if is_depth_distorted else CAMERA),
    ]
    [frame] = read_frames(write_bag(Path("a.mcap"), entries))
    assert np.abs(frame.depth_m - expected_m)[frame.depth_m > 0].max() < 0.01


@pytest.mark.parametrize(("frame_id", "is_assumed"), [("", True), ("camera", False)])
def test_alignment_is_assumed_only_without_frames(frame_id, is_assumed):
    entries = [create_image("/rgb", RGB, START_NS, frame_id), create_image("/depth", FLAT_DEPTH_MM, START_NS, frame_id)]
    assert read_frames(write_bag(Path("a.mcap"), entries))[0].is_alignment_assumed == is_assumed


@pytest.mark.parametrize(
    ("image_name", "is_rectified"), [("image_raw", False), ("image_rect_color", True), ("color/image_rect_raw", False)]
)
def test_topic_name_selects_the_raw_or_the_rectified_intrinsics(image_name, is_rectified):
    topic = f"/camera/{image_name}"
    raw_camera = replace(CAMERA, distortion=(-0.2, 0.05, 0, 0, 0))
    projection = np.array([55, 0, 31.5, 0, 0, 55, 23.5, 0, 0, 0, 1, 0])
    entries = [create_camera_info(topic, raw_camera, p=projection), create_image(topic, RGB, START_NS)]
    expected_camera = replace(CAMERA, fx=55, fy=55) if is_rectified else raw_camera
    assert read_frames(write_bag(Path("a.bag"), entries))[0].camera == expected_camera


def test_invalid_camera_info_names_the_option_that_replaces_it():
    path = write_rgbd_recording(Path("a.mcap"), [(RGB, FLAT_DEPTH_MM)], replace(CAMERA, cx=16, cy=12))
    with pytest.raises(FileError, match=r"principal point .* Give --camera"):
        read_frames(path)


def test_uncalibrated_camera_gives_frames_without_a_camera():
    entries = [create_camera_info(COLOR_TOPIC, CAMERA, k=np.zeros(9)), *create_rgbd_entries([(RGB, FLAT_DEPTH_MM)])]
    assert read_frames(write_bag(Path("a.mcap"), entries))[0].camera is None


@pytest.mark.parametrize(
    ("depth", "depth_unit", "expected_m"),
    [(FLAT_DEPTH_MM, None, 1), (np.full((48, 64), 2.5, np.float32), None, 2.5), (FLAT_DEPTH_MM, "0.25mm", 0.25)],
)
def test_unit_is_that_of_the_encoding_or_the_option(depth, depth_unit, expected_m):
    [frame] = read_frames(write_rgbd_recording(Path("a.mcap"), [(RGB, depth)]), depth_unit=depth_unit)
    assert (frame.depth_m.max(), frame.is_unit_assumed) == (expected_m, False)


def test_padded_big_endian_depth_and_compressed_color_are_decoded():
    padded_mm = np.pad(FLAT_DEPTH_MM, ((0, 0), (0, 3))).astype(">u2")
    png = cv2.imencode(".png", RGB[..., ::-1])[1].tobytes()
    entries = [
        create_compressed_image(f"{COLOR_TOPIC}/compressed", png, "rgb8; png compressed bgr8", START_NS),
        create_image(ALIGNED_DEPTH_TOPIC, padded_mm, START_NS, width=64, is_bigendian=1),
    ]
    [frame] = read_frames(write_bag(Path("a.bag"), entries))
    np.testing.assert_array_equal(np.dstack([frame.rgb, frame.depth_m]), np.dstack([RGB, np.ones((48, 64))]))


def create_sdk_entries():
    """Return one frame in the topics of the RealSense SDK's .db3 files, with depth in steps of 0.1 mm."""
    depth_values = np.rint(render_plane(DEPTH_CAMERA, PLANE @ DEPTH_TO_COLOR) * 10_000).astype(np.uint16)
    streams = [
        ("/device_0/sensor_0/Depth_0", depth_values, DEPTH_CAMERA, np.eye(4)),
        ("/device_0/sensor_1/Color_0", RGB, CAMERA, DEPTH_TO_COLOR),
    ]
    texts = {"/device_0/sensor_0/option/Depth_Units/value": "0.000100"}
    entries = []
    for stream, pixels, camera, matrix in streams:
        entries.append(create_image(f"{stream}/image/data", pixels, 0, "0"))
        texts[f"{stream}/camera_info"] = (
            f"width={camera.width};height={camera.height};fx={camera.fx};ppx={camera.cx};"
            f"fy={camera.fy};ppy={camera.cy};model=Brown Conrady;coeffs=0,0,0,0,0"
        )
        rotation, translation = (",".join(map(str, values.ravel())) for values in (matrix[:3, :3].T, matrix[:3, 3]))
        texts[f"{stream}/tf/ref_0"] = f"rotation={rotation};translation={translation}"
    return entries + [Entry(topic, "std_msgs/msg/String", 0, {"data": text}) for topic, text in texts.items()]


def test_sdk_topics_give_the_unit_and_the_extrinsics():
    assert compute_plane_error(read_frames(write_bag(Path("a.db3"), create_sdk_entries()))[0]) < 0.015


@pytest.fixture(scope="module")
def sdk_frames(real_data):
    """Return the only frame of the RealSense SDK's .bag, and that of the SDK's conversion of it."""
    return [read_frames(real_data / "formats/realsense_bag" / name)[0] for name in ("recording.bag", "recording.db3")]


def test_sdk_formats_have_equal_color(sdk_frames):
    np.testing.assert_array_equal(sdk_frames[0].rgb, sdk_frames[1].rgb)


def test_sdk_formats_have_equal_depth(sdk_frames):
    # The .db3 rounds the extrinsics to six decimals, which moves a few points to a neighboring pixel.
    assert np.mean(np.abs(sdk_frames[0].depth_m - sdk_frames[1].depth_m) < 1e-4) > 0.999
