"""The methods of `Prediction`, and the outputs of its objects' fields."""

import csv
import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image
from pycocotools.coco import COCO

from depthfuse import Bitmap, Box3D, Camera, DepthfuseError, DetectedObject, Prediction
from depthfuse.inference.writers.frame_writer import FrameWriter
from depthfuse.inference.writers.sequence_writer import SequenceWriter
from depthfuse.io.extrinsics import Pose
from depthfuse.structures import Category

CUP = DetectedObject(
    "cup",
    class_id=7,
    score=0.9,
    box=(2, 1, 4, 3),
    distance_m=2.0,
    box_3d=Box3D((0.1, 0.2, 2.0), (0.3, 0.4, 0.5), ((0, -1, 0), (1, 0, 0), (0, 0, 1)), is_upright=True),
    track_id=5,
    track_position_m=(500_000.123456, 5_400_000.654321, 2.0),
    velocity_mps=(0.5, 0.0, -1.0),
    has_instance_mask=True,
    mask=Bitmap(np.array([[True, True], [False, True]]), left=2, top=1),
)
# A region of a mask class whose id is also that of a box class.
TABLE = DetectedObject("table", 7, 0.8, (4, 3, 6, 4), class_index=1, mask=Bitmap(np.ones((1, 2), bool), 4, 3))
PREDICTION = Prediction(
    mask=np.array([[0] * 6] * 3 + [[-1, 1, 1, 1, 1, 1]]),
    mask_classes=["wall", "table"],
    objects=[CUP, TABLE],
    box_classes=["cup", "table"],
    depth=np.float32([[0] + [2] * 5] + [[2] * 6] * 3),
    depth_source="measured",
    rgb=np.arange(72, dtype=np.uint8).reshape(4, 6, 3),
    camera=Camera(fx=10, fy=10, cx=2, cy=1, width=6, height=4),
    image_path="images/photo.jpg",
    mask_class_ids=[3, 7],
    void_id=0,
)
CUP_PIXELS = [[1, 2], [1, 3], [2, 3]]  # rows and columns


def list_file_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


def test_pixels_expands_the_mask_of_an_object():
    assert np.argwhere(PREDICTION.pixels(CUP)).tolist() == CUP_PIXELS


def test_pixels_rejects_an_object_of_a_larger_image():
    with pytest.raises(DepthfuseError, match="exceeds the image"):
        PREDICTION.pixels(replace(CUP, mask=replace(CUP.mask, left=5)))


def test_reprs_are_summaries():
    assert repr([PREDICTION, CUP]) == (
        "[<Prediction size=6x4 objects=2 mask_classes=2 depth_source='measured'>, "
        "<DetectedObject 'cup' score=0.90 box=(2, 1, 4, 3) distance_m=2.000 track_id=5>]"
    )


def test_notebook_image_is_the_overlay():
    image = Image.open(io.BytesIO(PREDICTION._repr_jpeg_()), formats=["JPEG"])
    assert np.shape(image) == PREDICTION.plot().shape


def test_pickled_prediction_keeps_its_masks():
    restored = pickle.loads(pickle.dumps(PREDICTION))
    assert np.argwhere(restored.pixels(restored.objects[0])).tolist() == CUP_PIXELS


def test_dict_is_the_json_file_without_its_files():
    content = json.loads(PREDICTION.save("out")["json"].read_text())
    assert PREDICTION.to_dict() == content | {"files": {}, "depth_unit": None}


def test_object_is_serializable_as_a_dataclass():
    assert json.loads(json.dumps(asdict(CUP)))["box_3d"]["center_m"] == [0.1, 0.2, 2]


def test_dict_has_the_3d_box():
    assert PREDICTION.to_dict()["objects"][0]["box_3d"] == {
        "center_m": [0.1, 0.2, 2],
        "extent_m": [0.3, 0.4, 0.5],
        "rotation": [[0, -1, 0], [1, 0, 0], [0, 0, 1]],
        "is_upright": True,
    }


def test_save_names_the_files_after_the_image():
    PREDICTION.save("new/out")
    assert list_file_names("new/out") == ["photo.json", "photo_depth.png", "photo_mask.png", "photo_overlay.jpg"]


def test_saved_mask_has_the_class_ids_and_the_void_id():
    assert np.asarray(Image.open(PREDICTION.save("out")["mask"]))[2:, :2].tolist() == [[3, 3], [0, 7]]


@pytest.mark.parametrize("name", ["photo.json", "photo_depth.png", "photo_mask.png", "photo_overlay.jpg", "photo.ply"])
def test_save_keeps_an_existing_file(name):
    Path(name).write_text("the user's")
    PREDICTION.save(".", outputs="overlay,mask,depth,ply")
    assert Path(name).read_text() == "the user's"


def test_save_numbers_the_predictions_of_one_name():
    stems = [replace(PREDICTION, image_path=None).save("out", outputs=[])["json"].stem for _ in range(7)]
    assert stems == ["prediction", *(f"prediction-{number}" for number in range(2, 8))]


def test_concurrent_saves_get_distinct_files():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: PREDICTION.save("out", outputs=[]), range(40)))
    assert len(list_file_names("out")) == 40


def test_save_accepts_a_directory_that_a_concurrent_call_creates(monkeypatch):
    def create_directory_and_confirm(path):
        Path("out").mkdir(exist_ok=True)
        return original_exists(path)

    original_exists = Path.exists
    monkeypatch.setattr(Path, "exists", create_directory_and_confirm)
    assert PREDICTION.save("out", outputs=[])["json"].is_file()


def test_failed_save_leaves_no_file():
    with pytest.raises(DepthfuseError, match="requires `camera`"):
        replace(PREDICTION, camera=None).save("out", outputs=["mask", "ply"])
    assert list_file_names("out") == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"directory": "result.jpg"}, "names a file"),
        ({"directory": "out", "name": "../photo"}, "not a file name"),
        ({"directory": "out", "outputs": "csv"}, "csv is unknown"),
    ],
)
def test_save_rejects_an_invalid_argument(arguments, message):
    with pytest.raises(DepthfuseError, match=message):
        PREDICTION.save(**arguments)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("points_m", [0.2, 0.2, 2]), ("colors", [45, 46, 47]), ("labels", 3), ("object_indices", 0)],
)
def test_point_cloud_describes_a_pixel(name, expected):
    # Row 2, column 3. The first pixel has no depth.
    assert getattr(PREDICTION.point_cloud(), name)[2 * 6 + 3 - 1] == pytest.approx(expected)


def test_point_cloud_is_in_the_robot_frame():
    prediction = replace(PREDICTION, to_robot=Pose(np.eye(3), np.array([1, 0, 0])))
    assert prediction.point_cloud().points_m[0] == pytest.approx([0.8, -0.2, 2])


def test_point_cloud_is_undistorted():
    # x = 1.5 m at 3 m is at 0.5 * (1 - 0.4 * 0.5**2) * 100 = 45 pixels from the principal point.
    camera = Camera(100, 100, 60, 45, 120, 90, distortion=(-0.4, 0, 0, 0))
    depth_m = np.zeros((90, 120), np.float32)
    depth_m[45, 105] = 3
    depth_m[0, 0] = 3  # it has no viewing ray
    rgb = np.zeros((90, 120, 3), np.uint8)
    prediction = Prediction(None, None, None, None, depth_m, "measured", rgb=rgb, camera=camera)
    np.testing.assert_allclose(prediction.point_cloud().points_m, [[1.5, 0, 3]], atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"camera": None}, "`camera`"), ({"depth": None}, "`depth`"), ({"depth_source": "relative"}, "relative depth")],
)
def test_point_cloud_requires_a_camera_and_meters(changes, message):
    with pytest.raises(DepthfuseError, match=message):
        replace(PREDICTION, **changes).point_cloud()


def test_ply_has_the_object_indices():
    vertices = trimesh.load(PREDICTION.save("out", outputs="ply")["ply"]).metadata["_ply_raw"]["vertex"]["data"]
    assert vertices["object"].tolist() == [*[-1] * 7, 0, 0, *[-1] * 5, 0, *[-1] * 6, 1, 1]


@pytest.fixture
def run_files():
    """Write the CSV file and the COCO files of `PREDICTION` to the working directory."""
    outputs = ("csv", "coco")
    with closing(SequenceWriter(Path(), outputs, 10, [Category(7, "cup"), Category(7, "table")], None)) as writer:
        writer.write_frame(FrameWriter(Path(), outputs).write_frame("photo", PREDICTION))


@pytest.fixture
def csv_row(run_files):
    with Path("objects.csv").open(encoding="utf-8-sig") as file:
        return next(csv.DictReader(file))


@pytest.fixture
def coco_results(run_files):
    return COCO("coco_images.json").loadRes("coco_results.json")


def test_csv_starts_with_the_columns_of_earlier_releases(csv_row):
    assert ",".join(csv_row).startswith(
        "image,frame,time_s,depth_source,sensor_dropout,label,class_id,score,x1,y1,x2,y2,distance_m,valid_share,"
        "x_m,y_m,z_m,width_m,height_m,robot_x_m,robot_y_m,robot_z_m,"
    )


def test_csv_has_the_track_and_the_3d_box(csv_row):
    expected = {
        "track_id": "5",
        "track_y_m": "5400000.6543",
        "velocity_z_mps": "-1.0",
        "box_y_m": "0.2",
        "box_extent_3_m": "0.5",
        "box_r12": "-1",
        "box_is_upright": "True",
        "robot_box_is_upright": "",
    }
    assert {name: csv_row[name] for name in expected} == expected


def test_coco_segmentation_is_the_mask_of_the_object(coco_results):
    assert np.argwhere(coco_results.annToMask(coco_results.anns[1])).tolist() == CUP_PIXELS


def test_coco_categories_are_distinct_where_class_ids_collide(coco_results):
    assert [coco_results.cats[entry["category_id"]]["name"] for entry in coco_results.anns.values()] == ["cup", "table"]


def test_coco_results_have_a_track_id_only_for_a_tracked_object(coco_results):
    assert [entry.get("track_id", "absent") for entry in coco_results.anns.values()] == [5, "absent"]
