"""The output "rerun", read back with Rerun's own reader."""

import io
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from rerun.chunk import RrdReader
from scenes import generate_scene, save_image
from scipy.spatial.transform import Rotation

import depthfuse
from depthfuse import Bitmap, Box3D, Camera, DepthfuseError, DetectedObject, Prediction
from depthfuse.inference.writers.frame_writer import FrameWriter
from depthfuse.inference.writers.rerun_writer import FLUSH_FRAME_COUNT
from depthfuse.inference.writers.sequence_writer import SequenceWriter
from depthfuse.inference.writers.viewer_frame import TrackingContext
from depthfuse.io.extrinsics import Pose

# The SDK reports an invalid argument as a warning, and omits the entity.
pytestmark = pytest.mark.filterwarnings("error::rerun.error_utils.RerunWarning")

IMAGE = "/world/camera/image"
CLOUD = "/world/camera/cloud"
BOXES = "/world/camera/boxes"
CAMERA = Camera(fx=100, fy=100, cx=55.5, cy=41.5, width=112, height=84)
CUP = DetectedObject(
    "cup",
    class_id=70_000,
    score=0.9,
    box=(2, 1, 4, 3),
    box_3d=Box3D((0.1, 0.2, 2.0), (0.3, 0.4, 0.5), ((0, -1, 0), (1, 0, 0), (0, 0, 1))),
    track_id=5,
    track_position_m=(1, 2, 3),
    has_instance_mask=True,
    mask=Bitmap(np.array([[True, True], [False, True]]), left=2, top=1),
)
PREDICTION = Prediction(
    mask=np.repeat([-1, 0, 1], 28 * 112).reshape(84, 112),
    mask_classes=["wall", "table"],
    objects=[CUP],
    box_classes=["cup"],
    depth=np.full((84, 112), 2, np.float32),
    depth_source="measured",
    rgb=np.full((84, 112, 3), (200, 100, 0), np.uint8),
    camera=CAMERA,
    image_path="photo.jpg",
)
LEVEL_ROTATION = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])  # of a camera that looks along x, with z up


def read_rows(path="scene.rrd"):
    """Return the logged components by entity path and frame index, which is None for static data."""
    rows = defaultdict(lambda: defaultdict(dict))
    for chunk in RrdReader(path).stream():
        batch = chunk.to_record_batch()
        batch = batch.drop_columns({"time"}.intersection(batch.column_names))  # `datetime` has no nanoseconds
        for row in sorted(batch.to_pylist(), key=lambda row: row["rerun.controls.RowId"]):
            components = {name.rpartition(":")[2]: value for name, value in row.items() if value is not None}
            rows[chunk.entity_path][row.get("frame")].update(components)
    return {entity_path: dict(entity_rows) for entity_path, entity_rows in rows.items()}


def write_rows(*frames):
    """Write predictions, or pairs of a prediction and its `TrackingContext`, and return the file's rows."""
    with closing(SequenceWriter(Path(), ["rerun"], 10, (), None)) as writer:
        for frame in frames:
            writer.write_frame(build_output(*frame) if isinstance(frame, tuple) else build_output(frame))
    return read_rows()


def build_output(prediction, tracking=None):
    return FrameWriter(Path(), ["rerun"]).write_frame("", prediction, tracking=tracking)


def create_context(rotation=LEVEL_ROTATION, translation_m=(0, 0, 0)):
    return TrackingContext(has_poses=True, pose=Pose(np.array(rotation, float), np.array(translation_m, float)))


def get_rotation(row):
    return np.reshape(row["mat3x3"], (3, 3)).T  # Rerun's matrices are column-major


def decode_image(row):
    return np.array(Image.open(io.BytesIO(bytes(row["blob"][0]))))


def get_labels(row):
    return {entry["class_id"]: entry["class_description"]["info"]["label"] for entry in row["context"][0]}


def get_pixel_labels(image_row, legend_row):
    return np.vectorize(get_labels(legend_row).get)(np.reshape(image_row["buffer"], (84, 112)))


def test_image_has_the_input_colors():
    np.testing.assert_allclose(decode_image(write_rows(PREDICTION)[f"{IMAGE}/rgb"][0]), PREDICTION.rgb, atol=3)


def test_mask_has_the_class_names():
    rows = write_rows(PREDICTION)
    labels = get_pixel_labels(rows[f"{IMAGE}/mask"][0], rows["/world"][None])
    assert labels[::28, 0].tolist() == ["none", "wall", "table"]


def test_instance_mask_has_the_color_of_its_box():
    rows = write_rows(PREDICTION)
    colors = decode_image(rows[f"{IMAGE}/instances"][0]).view(">u4")[..., 0]  # as 0xRRGGBBAA
    assert np.argwhere(colors == rows[BOXES][0]["colors"][0]).tolist() == [[1, 2], [1, 3], [2, 3]]


def test_cloud_has_the_points_of_the_depth_map():
    rows, columns = np.indices((84, 112)).reshape(2, -1)
    expected = np.column_stack([(columns - 55.5) / 50, (rows - 41.5) / 50, np.full(rows.size, 2)])
    np.testing.assert_allclose(write_rows(PREDICTION)[CLOUD][0]["positions"], expected, atol=1e-6)


def test_cloud_without_a_mask_has_the_object_classes():
    rows = write_rows(replace(PREDICTION, mask=None, mask_classes=None))
    labels = get_labels(rows["/world"][None])
    assert [labels[number] for number in rows[CLOUD][0]["class_ids"] if number] == ["cup"] * 3


def test_box_has_the_orientation_of_the_result():
    (quaternion,) = write_rows(PREDICTION)[BOXES][0]["quaternions"]
    np.testing.assert_allclose(Rotation.from_quat(quaternion).as_matrix(), CUP.box_3d.rotation, atol=1e-6)


def test_large_frame_is_downscaled_with_its_boxes_and_its_cloud():
    prediction = replace(
        PREDICTION,
        mask=None,
        objects=[replace(CUP, box=(100, 200, 300, 400), has_instance_mask=False)],
        depth=np.ones((1440, 2560), np.float32),
        rgb=np.zeros((1440, 2560, 3), np.uint8),
        camera=CAMERA.scale_to(2560, 1440),
    )
    rows = write_rows(prediction)
    sizes = (rows[IMAGE][0]["resolution"], rows[f"{IMAGE}/boxes"][0]["centers"], len(rows[CLOUD][0]["positions"]))
    assert sizes == ([[1280, 720]], [[100, 150]], 80 * 143)


@pytest.mark.parametrize("path", [BOXES, f"{IMAGE}/boxes", "/world/tracks", "/world/trails"])
def test_vanished_object_is_cleared(path):
    rows = write_rows(PREDICTION, replace(PREDICTION, objects=[]), PREDICTION)[path]
    assert ["is_recursive" in rows[index] for index in range(3)] == [False, True, False]


def test_vanished_instance_mask_is_transparent():
    rows = write_rows(PREDICTION, replace(PREDICTION, objects=[]))
    assert not decode_image(rows[f"{IMAGE}/instances"][1])[..., 3].any()


def test_frame_without_a_pose_clears_the_cloud():
    rows = write_rows((PREDICTION, create_context()), (PREDICTION, TrackingContext(has_poses=True)))
    assert "is_recursive" in rows[CLOUD][1]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"camera": None}, {"rgb", "mask", "depth"}),
        ({"depth_source": "relative"}, {"rgb", "mask", "depth", "camera", "image"}),
        ({"depth": None, "depth_source": None}, {"rgb", "mask", "camera", "image"}),
        ({"depth": np.zeros((84, 112), np.float32)}, {"rgb", "mask", "camera", "image"}),
    ],
)
def test_frame_without_meters_has_the_remaining_entities(changes, expected):
    rows = write_rows(replace(PREDICTION, objects=None, box_classes=None, **changes))
    assert {Path(path).name for path in rows if 0 in rows[path]} == {"source", *expected}


def test_track_keeps_its_color_when_the_order_changes():
    other = replace(CUP, track_id=6)
    rows = write_rows(replace(PREDICTION, objects=[CUP, other]), replace(PREDICTION, objects=[other, CUP]))[BOXES]
    first_color, second_color = rows[0]["colors"]
    assert rows[1]["colors"] == [second_color, first_color] != [first_color] * 2


def test_trail_has_the_last_positions(monkeypatch):
    monkeypatch.setattr("depthfuse.inference.writers.viewer_space.TRAIL_FRAME_COUNT", 2)
    rows = write_rows(*(replace(PREDICTION, objects=[replace(CUP, track_position_m=(x, 0, 1))]) for x in range(3)))
    assert rows["/world/trails"][2]["strips"] == [[[1, 0, 1], [2, 0, 1]]]


def test_tracks_without_poses_are_in_the_robot_frame():
    rows = write_rows(replace(PREDICTION, to_robot=Pose(LEVEL_ROTATION, np.array([0, 0, 10]))))
    assert rows["/world/tracks"][0]["positions"] == [[3, -1, 8]]


def test_utm_positions_keep_their_precision():
    item = replace(CUP, track_position_m=(500_000.123, 5_400_000.654, 2))
    rows = write_rows((replace(PREDICTION, objects=[item]), create_context(translation_m=(500_000, 5_400_000, 0))))
    position_m = np.add(rows["/world/tracks"][0]["positions"][0], rows["/__properties/world"][None]["origin_m"])
    assert position_m == pytest.approx(item.track_position_m, abs=1e-5, rel=0)


@pytest.mark.parametrize(
    ("rotation", "expected"),
    [
        (np.eye(3), (0, -1, 0)),  # the world frame is the first camera frame
        (LEVEL_ROTATION, (0, 0, 1)),
        (np.diag([1, -1, -1]), (0, 0, 1)),  # the camera looks down
    ],
)
def test_up_axis_without_a_floor_follows_the_first_pose(rotation, expected):
    rows = write_rows((PREDICTION, create_context(rotation)))
    assert get_rotation(rows["/world"][None]) @ expected == pytest.approx((0, 0, 1))


def test_floor_in_a_later_frame_levels_the_view():
    up_direction = np.array([0, -0.6, -0.8])
    depth_m = -1 / (up_direction[1] * (np.indices((84, 112))[0] - 41.5) / 100 + up_direction[2])
    floor = replace(PREDICTION, mask_classes=["floor", "table"], depth=np.float32(depth_m))
    rows = write_rows(PREDICTION, floor)
    assert get_rotation(rows["/world"][None]) @ up_direction == pytest.approx((0, 0, 1), abs=1e-3)


@pytest.mark.parametrize("time_s", [2.5, 1305031102.25])
def test_frame_has_its_time(time_s):
    write_rows((PREDICTION, TrackingContext(time_s)))
    (chunk,) = (chunk for chunk in RrdReader("scene.rrd").stream() if chunk.entity_path == CLOUD)
    assert chunk.to_record_batch()["time"][0].value / 1e9 == pytest.approx(time_s, abs=1e-6, rel=0)


def test_file_name_that_is_not_utf8_is_escaped():
    rows = write_rows(replace(PREDICTION, image_path=os.fsdecode(b"\xff.jpg")))
    assert rows["/source"][0]["text"] == [r"\udcff.jpg: measured depth"]


def test_file_of_a_killed_run_has_the_flushed_frames():
    with closing(SequenceWriter(Path(), ["rerun"], 10, (), None)) as writer:
        for _ in range(FLUSH_FRAME_COUNT + 2):
            writer.write_frame(build_output(replace(PREDICTION, camera=None, mask=None, depth=None, objects=[])))
        shutil.copy("scene.rrd", "killed.rrd")
    with pytest.warns(Warning, match="no footer"):
        rows = read_rows("killed.rrd")
    assert sorted(rows[f"{IMAGE}/rgb"]) == list(range(FLUSH_FRAME_COUNT + 1))


def test_writing_leaves_no_analytics_files_and_starts_no_telemetry():
    program = (
        "import os; from depthfuse.inference.writers.rerun_import import import_rerun; import_rerun(); "
        "import rerun; rerun.RecordingStream('depthfuse').save('scene.rrd'); print(os.environ['TELEMETRY_ENABLED'])"
    )
    home = Path("home").resolve()
    home.mkdir()
    environment = {"HOME": str(home), "PYTHONPATH": os.pathsep.join(sys.path), "TELEMETRY_ENABLED": "true"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, stderr=subprocess.STDOUT)
    assert (output, list(home.iterdir())) == (b"true\n", [])  # the SDK would log "Telemetry initialized"


def test_missing_extra_fails_before_any_output(monkeypatch):
    monkeypatch.setitem(sys.modules, "rerun", None)
    with pytest.raises(DepthfuseError, match=r"depthfuse\[viewer\]"):
        depthfuse.predict_files("missing.png", save="rerun")


def test_disabled_sdk_is_an_error(monkeypatch):
    monkeypatch.setenv("RERUN", "off")
    with pytest.raises(DepthfuseError, match="RERUN disables"):
        depthfuse.predict_files("missing.png", save="rerun")


@pytest.fixture(scope="module")
def tracked_run(tmp_path_factory, model):
    """Return the results and the rows of three frames, whose camera moves by 1 cm along x in each."""
    directory = tmp_path_factory.mktemp("tracked")
    scene = generate_scene(1005)
    for index in range(3):
        save_image(directory / "rgb" / f"{index}.png", scene.rgb)
        save_image(directory / "depth" / f"{index}.png", scene.depth_mm)
    (directory / "poses.txt").write_text("".join(f"{index / 10} {index / 100} 0 0 0 0 0 1\n" for index in range(3)))
    options = {"camera": CAMERA, "depth_unit": "mm", "poses": directory / "poses.txt", "out": directory / "out"}
    report = depthfuse.predict_files(directory / "rgb", directory / "depth", model=model, only="rerun", **options)
    return report["results"], read_rows(Path(report["out"], report["files"]["rerun"]))


@pytest.mark.parametrize(
    ("path", "component", "get_expected"),
    [
        (BOXES, "centers", lambda item: item["box_3d"]["center_m"]),
        (BOXES, "half_sizes", lambda item: np.divide(item["box_3d"]["extent_m"], 2)),
        (f"{IMAGE}/boxes", "centers", lambda item: np.reshape(item["box"], (2, 2)).mean(axis=0)),
        ("/world/tracks", "positions", lambda item: item["track_position_m"]),
    ],
)
def test_entities_match_the_json_results(tracked_run, path, component, get_expected):
    results, rows = tracked_run
    expected = [get_expected(item) for result in results for item in result["objects"]]
    np.testing.assert_allclose(
        np.concatenate([rows[path][index][component] for index in range(3)]), expected, atol=2e-4
    )


def test_camera_follows_the_poses(tracked_run):
    rows = tracked_run[1]["/world/camera"]
    assert [rows[index]["translation"][0][0] for index in range(3)] == pytest.approx([0, 0.01, 0.02])
