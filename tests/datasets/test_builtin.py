"""The readers of published datasets, tested on small files in the official layouts."""

from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest
from cityscapesscripts.helpers.labels import labels as cityscapes_labels
from dataset_writers import ValidatedDataset, build_voc, write_annotations, write_file, write_images
from scenes import generate_scene, save_image
from scipy.io import savemat

from depthfuse.config.model_store import find_model
from depthfuse.datasets.builtin import nyuv2
from depthfuse.datasets.config import DatasetReadOptions
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.loader import open_dataset
from depthfuse.structures import IGNORE_INDEX, Camera

VOC_HEADER = "<source><database>The VOC2012 Database</database></source>"
CITYSCAPES_LABEL_IDS = np.tile(np.arange(112) % 34, (84, 1)).astype(np.uint8)
CITYSCAPES_TRAIN_IDS = np.array(
    [IGNORE_INDEX if label.trainId == 255 else label.trainId for label in cityscapes_labels[:34]]
)[CITYSCAPES_LABEL_IDS]
SUNRGBD_DIRECTORIES = {
    "train": "SUNRGBD/xtion/sun3ddata/mit/0001",
    "val": "SUNRGBD/kv1/b3dodata/img_1",
    "test": "SUNRGBD/kv2/kinect2data/2-resize",
}


def describe_boxes(validated, frame):
    """Return the sorted (class name, xyxy box, is_crowd) of each box in `frame`."""
    names = [validated.dataset.box_classes[index].name for index in frame.boxes.class_indices]
    return sorted(zip(names, frame.boxes.boxes_xyxy.round(3).tolist(), frame.boxes.is_crowd.tolist(), strict=True))


def read_frames_by_split(validated):
    """Return the frames of a dataset that has one frame in each split."""
    splits = [sample.split for sample in validated.dataset.samples]
    return dict(zip(splits, validated.read_frames(), strict=True))


def write_cityscapes_files(root):
    """Write one frame per split. Its coarse mask is the fine one, flipped horizontally."""
    instances = np.full((84, 112), 7, np.uint16)
    instances[10:20, 5:25] = 26000  # car
    instances[30:40, 5:9] = 26001  # car
    instances[50:60, 0:8] = 24  # a crowd of persons
    instances[70:, :4] = 29000  # caravan, which is not a box class
    disparity = np.tile(np.array([0, 1, 1 + 256 * 10, 1 + 256 * 50], np.uint16), (84, 28))
    camera = {"extrinsic": {"baseline": 0.2, "z": 1.2}, "intrinsic": {"fx": 100, "fy": 101, "u0": 58, "v0": 41}}
    sign = {"label": "traffic sign", "polygon": [[60, 5], [69, 5], [64, 14]]}
    for index, split in enumerate(("train", "val", "test", "train_extra")):
        stem = f"{split}/ulm/ulm_{index:06d}_000019"
        save_image(root / f"leftImg8bit_trainvaltest/leftImg8bit/{stem}_leftImg8bit.png", generate_scene(index).rgb)
        save_image(root / f"disparity/{stem}_disparity.png", disparity)
        write_file(root / f"camera/{stem}_camera.json", camera)
        save_image(root / f"gtCoarse/{stem}_gtCoarse_labelIds.png", CITYSCAPES_LABEL_IDS[:, ::-1])
        if split != "train_extra":
            save_image(root / f"gtFine/{stem}_gtFine_labelIds.png", CITYSCAPES_LABEL_IDS)
            save_image(root / f"gtFine/{stem}_gtFine_instanceIds.png", instances)
            write_file(root / f"gtFine/{stem}_gtFine_polygons.json", {"objects": [sign, {**sign, "deleted": 1}]})
    return root


@pytest.fixture
def cityscapes_root():
    return write_cityscapes_files(Path("cityscapes"))


@pytest.fixture(scope="module")
def cityscapes(tmp_path_factory):
    return ValidatedDataset(write_cityscapes_files(tmp_path_factory.mktemp("cityscapes")))


@pytest.fixture(scope="module")
def cityscapes_frames(cityscapes):
    return read_frames_by_split(cityscapes)


def test_cityscapes_classes_match_the_official_scripts(cityscapes):
    expected = [(label.id, label.name) for label in cityscapes_labels if 0 <= label.trainId < 255]
    assert cityscapes.mask_classes == expected


def test_cityscapes_prefers_the_fine_mask(cityscapes_frames):
    np.testing.assert_array_equal(cityscapes_frames["train"].mask, CITYSCAPES_TRAIN_IDS)


def test_cityscapes_train_extra_has_a_coarse_mask_and_no_boxes(cityscapes_frames):
    np.testing.assert_array_equal(cityscapes_frames["train_extra"].mask, CITYSCAPES_TRAIN_IDS[:, ::-1])
    assert cityscapes_frames["train_extra"].boxes is None


def test_cityscapes_test_split_has_no_mask(cityscapes_frames):
    assert cityscapes_frames["test"].mask is None


def test_cityscapes_disparity_is_converted_to_meters(cityscapes_frames):
    assert cityscapes_frames["val"].depth_m[0, :4].tolist() == pytest.approx([0, 0, 2, 0.4])


def test_cityscapes_intrinsics_come_from_the_camera_file(cityscapes_frames):
    assert cityscapes_frames["val"].camera == Camera(100, 101, 58, 41, 112, 84)


def test_cityscapes_boxes_come_from_instances_and_polygons(cityscapes, cityscapes_frames):
    assert describe_boxes(cityscapes, cityscapes_frames["val"]) == [
        ("car", [5, 10, 25, 20], False),
        ("car", [5, 30, 9, 40], False),
        ("person", [0, 50, 8, 60], True),
        ("traffic sign", [60, 5, 70, 15], False),
    ]


def test_cityscapes_instances_and_crowds_have_masks(cityscapes_frames):
    pixel_counts = [None if mask is None else mask.pixels.sum() for mask in cityscapes_frames["val"].boxes.masks]
    assert Counter(pixel_counts) == Counter([200, 40, 80, None])


def test_cityscapes_boxes_can_be_merged_into_five_classes(cityscapes_root):
    label_ids = {label.name: label.id for label in cityscapes_labels}
    names = ["car", "truck", "bus", "train", "motorcycle", "bicycle", "person", "rider", "caravan"]
    instances = np.zeros((84, 112), np.uint16)
    instances[0, : len(names)] = [1000 * label_ids[name] for name in names]
    save_image(next((cityscapes_root / "gtFine/val").rglob("*instanceIds.png")), instances)

    options = DatasetReadOptions(merge_cityscapes_boxes=True)
    dataset = open_dataset(cityscapes_root, options, Diagnostics()).select_splits(["val"])
    boxes = dataset.read(dataset.samples[0]).boxes
    box_names = [dataset.box_classes[index].name for index in boxes.class_indices]
    name_by_column = dict(zip(boxes.boxes_xyxy[:, 0].astype(int).tolist(), box_names, strict=True))
    expected_columns = {"vehicle": (0, 1, 2), "bike": (4, 5), "human": (6, 7), "traffic sign": (60,)}
    assert name_by_column == {x: name for name, columns in expected_columns.items() for x in columns}


def test_cityscapes_coarse_masks_can_be_selected(cityscapes_root):
    write_file(cityscapes_root / "dataset.yaml", "masks: gtCoarse")
    mask = ValidatedDataset(cityscapes_root).read_frame("000000").mask
    np.testing.assert_array_equal(mask, CITYSCAPES_TRAIN_IDS[:, ::-1])


def test_cityscapes_disparity_requires_a_camera_file(cityscapes_root):
    next((cityscapes_root / "camera/val").rglob("*.json")).unlink()
    assert "000001_000019_disparity.png has no camera file" in ValidatedDataset(cityscapes_root).errors


def write_nyuv2_files(root):
    """Write three frames in MATLAB's axis order, and return the path of the labeled file."""
    root.mkdir(exist_ok=True)
    raw_ids, instances = np.zeros((2, 3, 84, 112), np.uint16)
    raw_ids[:, :, 100:] = 21
    for (x, y), raw_id, instance_number in (((0, 0), 5, 1), ((20, 0), 5, 2), ((0, 30), 49, 1), ((40, 40), 894, 1)):
        raw_ids[:, y : y + 10, x : x + 15] = raw_id
        instances[:, y : y + 10, x : x + 15] = instance_number
    scenes = [generate_scene(index) for index in range(3)]
    path = root / "nyu_depth_v2_labeled.mat"
    with h5py.File(path, "w", userblock_size=512) as file:
        file["images"] = np.array([scene.rgb for scene in scenes]).transpose(0, 3, 2, 1)
        file["depths"] = np.array([scene.depth_mm / 1000 for scene in scenes], np.float32).transpose(0, 2, 1)
        file["labels"] = raw_ids.transpose(0, 2, 1)
        file["instances"] = instances.astype(np.uint8).transpose(0, 2, 1)
        reference_by_name = {
            name: file.create_dataset(f"#refs#/{name}", data=np.array([list(name.encode())], np.uint16).T).ref
            for name in ("chair", "monitor", "thing")
        }
        raw_names = [{5: "chair", 49: "monitor"}.get(raw_id, "thing") for raw_id in range(1, 895)]
        file.create_dataset("names", data=np.array([[reference_by_name[name] for name in raw_names]], h5py.ref_dtype))
    savemat(root / "classMapping40.mat", {"mapClass": [[{5: 5, 21: 1}.get(raw_id, 40) for raw_id in range(1, 895)]]})
    savemat(root / "splits.mat", {"trainNdxs": [[2], [3]], "testNdxs": [[1]]})
    return path


@pytest.fixture(scope="module")
def nyu(tmp_path_factory):
    return ValidatedDataset(write_nyuv2_files(tmp_path_factory.mktemp("nyu")))


@pytest.fixture(scope="module")
def nyu_frame(nyu):
    return nyu.read_frames()[1]


def test_nyuv2_splits_come_from_splits_mat(nyu):
    assert [sample.split for sample in nyu.dataset.samples] == ["test", "train", "train"]


def test_nyuv2_images_and_depth_are_transposed(nyu_frame):
    scene = generate_scene(1)
    np.testing.assert_array_equal(nyu_frame.rgb, scene.rgb)
    np.testing.assert_allclose(nyu_frame.depth_m, scene.depth_mm / 1000)


def test_nyuv2_masks_are_mapped_to_40_classes(nyu_frame):
    assert [nyu_frame.mask[y, x] for x, y in ((0, 0), (105, 0), (45, 45), (80, 80))] == [4, 0, 39, IGNORE_INDEX]


def test_nyuv2_boxes_come_from_instances(nyu, nyu_frame):
    assert describe_boxes(nyu, nyu_frame) == [
        ("chair", [0, 0, 15, 10], False),
        ("chair", [20, 0, 35, 10], False),
        ("monitor", [0, 30, 15, 40], False),
    ]


def test_nyuv2_instances_have_masks(nyu_frame):
    regions = [(mask.left, mask.top, mask.pixels.sum()) for mask in nyu_frame.boxes.masks]
    assert regions == [(0, 0, 150), (20, 0, 150), (0, 30, 150)]


def test_nyuv2_requires_the_class_mapping():
    write_nyuv2_files(Path("nyu"))
    Path("nyu/classMapping40.mat").unlink()
    assert "classMapping40.mat" in ValidatedDataset("nyu").errors


def test_nyuv2_truncated_file_is_an_error():
    path = write_nyuv2_files(Path("nyu"))
    path.write_bytes(path.read_bytes()[:5000])
    assert "labeled.mat is truncated" in ValidatedDataset("nyu").errors


def test_nyuv2_classes_match_the_bundled_model():
    architecture = find_model("indoor").config.architecture
    assert tuple(category.name for category in architecture.mask_classes) == nyuv2.CLASSES
    assert {category.name for category in architecture.box_classes} >= {category.name for category in nyuv2.BOX_CLASSES}


def build_struct_array(**columns):
    """Return an array that SciPy saves as a MATLAB struct array with the fields `columns`."""
    rows = list(zip(*columns.values(), strict=True))
    return np.array(rows, [(name, object) for name in columns]).reshape(1, -1)


def write_sunrgbd_frames(root):
    for index, directory in enumerate(SUNRGBD_DIRECTORIES.values()):
        scene = generate_scene(index)
        save_image(root / directory / "image/a.jpg", scene.rgb)
        for depth_directory in ("depth", "depth_bfx"):
            save_image(root / directory / depth_directory / "b.png", scene.depth_mm << 3)
        write_file(root / directory / "intrinsics.txt", "100 0 55 0 100 41 0 0 1")
        write_file(root / directory / "seg.mat", "")
    return root


def write_sunrgbd_toolbox(root):
    directories = list(SUNRGBD_DIRECTORIES.values())
    toolbox = root / "SUNRGBDtoolbox/Metadata"
    toolbox.mkdir(parents=True)
    savemat(toolbox / "SUNRGBDMeta.mat", {"SUNRGBDMeta": build_struct_array(sequenceName=directories)})
    with h5py.File(toolbox / "SUNRGBD2Dseg.mat", "w") as file:
        masks = [np.array([0, 1, 37.0])[generate_scene(index).mask] for index in range(3)]
        references = [file.create_dataset(f"#refs#/{index}", data=mask.T).ref for index, mask in enumerate(masks)]
        file.create_dataset("SUNRGBD2Dseg/seglabel", data=np.array([references], h5py.ref_dtype).T)

    paths = np.array([f"/n/fs/sun3d/data/{directory}/" for directory in directories], object)
    splits = {"alltrain": paths[:2], "alltest": paths[2:], "trainvalsplit": {"train": paths[:1], "val": paths[1:2]}}
    savemat(toolbox / "allsplit.mat", splits)

    box_xywh = np.array([11, 21, 250, 30], np.uint8)
    objects = [
        build_struct_array(classname=["night_stand"], gtBb2D=[box_xywh]),
        build_struct_array(classname=["cup", "tv"], gtBb2D=[box_xywh, box_xywh // 10]),
        np.zeros((0, 0)),
    ]
    boxes = build_struct_array(sequenceName=directories, groundtruth2DBB=objects)
    savemat(root / "SUNRGBDMeta2DBB_v2.mat", {"SUNRGBDMeta2DBB": boxes})


@pytest.fixture(scope="module")
def sunrgbd(tmp_path_factory):
    root = write_sunrgbd_frames(tmp_path_factory.mktemp("sunrgbd"))
    write_sunrgbd_toolbox(root)
    return ValidatedDataset(root)


@pytest.fixture(scope="module")
def sunrgbd_frames(sunrgbd):
    return read_frames_by_split(sunrgbd)


def test_sunrgbd_requires_the_toolbox():
    assert "SUNRGBDtoolbox.zip" in ValidatedDataset(write_sunrgbd_frames(Path("sunrgbd"))).errors


@pytest.mark.parametrize(("index", "split"), list(enumerate(SUNRGBD_DIRECTORIES)))
def test_sunrgbd_masks_come_from_the_toolbox(sunrgbd_frames, index, split):
    expected = np.array([IGNORE_INDEX, 0, 36])[generate_scene(index).mask]
    np.testing.assert_array_equal(sunrgbd_frames[split].mask, expected)


@pytest.mark.parametrize(("index", "split"), list(enumerate(SUNRGBD_DIRECTORIES)))
def test_sunrgbd_depth_is_converted_to_meters(sunrgbd_frames, index, split):
    np.testing.assert_allclose(sunrgbd_frames[split].depth_m, generate_scene(index).depth_mm / 1000)


def test_sunrgbd_boxes_have_the_class_names_of_nyuv2(sunrgbd, sunrgbd_frames):
    assert {split: describe_boxes(sunrgbd, frame) for split, frame in sunrgbd_frames.items()} == {
        "train": [("night stand", [10, 20, 112, 50], False)],
        "val": [("television", [0, 1, 25, 4], False)],
        "test": [],
    }


def write_voc_release(root, indices, image_sets):
    """Write the frames `indices` with boxes. `image_sets` has the indices for each list in ImageSets/."""
    frames = [("", index) for index in indices]
    write_images(root, "JPEGImages/{index}.jpg", frames=frames)
    write_annotations(
        root, "Annotations/{index}.xml", lambda index: build_voc(index, ["cat", "sofa"], VOC_HEADER), frames
    )
    for name, listed_indices in image_sets.items():
        write_file(root / f"ImageSets/{name}.txt", "\n".join(map(str, listed_indices)))


@pytest.fixture(scope="module")
def voc_with_sbd_root(tmp_path_factory):
    """VOC 2007, VOC 2012 and SBD. The maximum is 2 in a mask of VOC, and 20 in a mask of SBD."""
    root = tmp_path_factory.mktemp("voc")
    write_voc_release(root / "VOCdevkit/VOC2007", [7, 8], {"Main/trainval": [7], "Main/test": [8]})
    image_sets = {
        "Main/train": [0, 1],
        "Main/val": [2, 3],
        "Main/test": [99],
        "Segmentation/train": [0],
        "Segmentation/val": [2],
    }
    write_voc_release(root / "VOCdevkit/VOC2012", range(6), image_sets)
    write_images(root / "VOCdevkit/VOC2012", mask="SegmentationClass/{index}.png", frames=[("", 0), ("", 2)])

    sbd_root = root / "benchmark_RELEASE/dataset"
    write_images(sbd_root, "img/{index}.jpg", frames=[("", index) for index in range(5)])
    (sbd_root / "cls").mkdir()
    for index in range(5):
        fields = {"Segmentation": generate_scene(index).mask * 10, "CategoriesPresent": [10, 20]}
        savemat(sbd_root / f"cls/{index}.mat", {"GTcls": fields})
    write_file(sbd_root / "val.txt", "1\n")
    return root


@pytest.fixture(scope="module")
def voc_with_sbd(voc_with_sbd_root):
    return ValidatedDataset(voc_with_sbd_root)


def describe_masks(validated):
    """Return each frame's split and the maximum of its mask, by frame index."""
    return {
        int(Path(sample.name).stem): (sample.split, None if frame.mask is None else frame.mask.max())
        for sample, frame in zip(validated.dataset.samples, validated.read_frames(), strict=True)
    }


def test_voc_with_sbd_has_the_official_class_ids(voc_with_sbd):
    assert voc_with_sbd.box_classes == [(8, "cat"), (18, "sofa")]
    assert voc_with_sbd.mask_classes[15] == (15, "person")


def test_sbd_masks_are_added_to_train_unless_voc_holds_them_out(voc_with_sbd):
    assert describe_masks(voc_with_sbd) == {
        0: ("train", 2),
        1: ("train", 20),
        2: ("val", 2),
        3: ("val", None),
        4: ("train", 20),
        7: ("train", None),
        8: ("test", None),
    }


def test_sbd_excludes_only_segmentation_val_for_the_task_segment(voc_with_sbd_root):
    assert describe_masks(ValidatedDataset(voc_with_sbd_root, tasks=("segment",))) == {
        0: ("train", 2),
        1: ("train", 20),
        2: ("val", 2),
        3: ("train", 20),
        4: ("train", 20),
    }


def test_sbd_alone_keeps_its_own_splits(voc_with_sbd_root):
    assert describe_masks(ValidatedDataset(voc_with_sbd_root / "benchmark_RELEASE"))[1] == ("val", 20)


def test_b3do_has_boxes_and_unsmoothed_registered_depth():
    root = write_images("VOCB3DO", "KinectColor/img_{index:04d}.png", "RegisteredDepthData/img_{index:04d}_abs.png")
    write_annotations(root, "Annotations/img_{index:04d}.xml", build_voc)
    write_annotations(root, "DepthData/img_{index:04d}.yml", lambda index: "%YAML:1.0")
    for index in range(5):
        save_image(root / f"RegisteredDepthData/img_{index:04d}_abs_smooth.png", generate_scene(9).depth_mm)
    frame = ValidatedDataset(root).read_frame("0003")
    np.testing.assert_allclose(frame.depth_m, generate_scene(3).depth_mm / 1000)
    assert len(frame.boxes.class_indices) == 2


@pytest.fixture(scope="module")
def make3d(tmp_path_factory):
    root = tmp_path_factory.mktemp("make3d")
    grid = np.zeros((55, 305, 4))
    ranges_m = grid[..., 3]
    ranges_m[:] = 10 + np.arange(55)[:, None]
    ranges_m[:5] = 81.92  # no return
    ranges_m[:, 153:] = 5
    for index, (image_directory, depth_directory, frame_name) in enumerate(
        [("Train400Img", "Train400Depth", "10.21op2-p-015t000"), ("Test134", "Gridlaserdata", "b")]
    ):
        save_image(root / image_directory / f"img-{frame_name}.jpg", generate_scene(index, 82, 110).rgb)
        (root / depth_directory).mkdir()
        savemat(root / depth_directory / f"depth_sph_corr-{frame_name}.mat", {"Position3DGrid": grid})
    return ValidatedDataset(root)


def test_make3d_splits_come_from_the_directory_names(make3d):
    splits = {sample.name: sample.split for sample in make3d.dataset.samples}
    assert splits == {"img-10.21op2-p-015t000.jpg": "train", "img-b.jpg": "test"}


def test_make3d_ranges_are_resized_to_the_image(make3d):
    depth_m = make3d.read_frames()[0].depth_m
    assert [depth_m[y, x] for x, y in ((0, 0), (0, 10), (0, 109), (81, 50))] == [0, 15, 64, 5]


def test_real_voc_frame_has_the_official_classes(real_data):
    validated = ValidatedDataset(real_data / "formats/voc")
    frame = validated.read_frame("2007_000039")
    assert describe_boxes(validated, frame) == [("tvmonitor", [155, 88, 344, 279], False)]
    class_names = [validated.dataset.mask_classes[index].name for index in np.unique(frame.mask)[1:]]
    assert class_names == ["background", "tvmonitor"]


def test_real_voc_masks_have_class_names_when_no_boxes_are_read(real_data):
    assert ValidatedDataset(real_data / "formats/voc", tasks=("segment",)).mask_classes[20] == (20, "tvmonitor")


@pytest.mark.parametrize(
    ("directory", "unit", "median_m", "invalid_fraction"),
    [
        ("tum", "1/5000m", 1.502, 0.333),
        ("kinect_pgm", None, 2.915, 0.319),
        ("nyu_raw", None, 3.208, 0.249),
        ("kitti", "1/256m", 13.844, 0.805),
        ("sunrgbd", None, 1.963, 0.323),
        ("realsense_exr", None, 0.619, 0.136),
    ],
)
def test_real_sensor_data_has_the_known_depth_statistics(real_data, directory, unit, median_m, invalid_fraction):
    validated = ValidatedDataset(real_data / "formats" / directory, unit=unit)
    assert not validated.errors
    statistics = validated.validation.statistics
    assert statistics.depth_summary.median_m == pytest.approx(median_m, abs=0.001)
    assert statistics.frames["invalid_fraction"][0] == pytest.approx(invalid_fraction, abs=0.001)
