"""Scenes in the format of the BOP benchmark."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from dataset_writers import ValidatedDataset, expand_masks, write_file
from scenes import edit_json, generate_scene, save_image

from depthfuse.structures import IGNORE_INDEX, Camera

OBJECT_IDS = (5, 9)  # of the red thing and the near thing
SCENE = Path("data/train_pbr/000000")


def write_scene(directory=SCENE, depth_scale=0.1, first_seed=0, frame_count=2):
    """Write a scene whose frame N has the focal length 100 + N, and a principal point far from the center."""
    cameras = {}
    objects = {}
    visibilities = {}
    for frame_id in range(frame_count):
        scene = generate_scene(first_seed + frame_id)
        save_image(directory / f"rgb/{frame_id:06}.png", scene.rgb)
        save_image(directory / f"depth/{frame_id:06}.png", np.round(scene.depth_mm / depth_scale).astype(np.uint16))
        for index in range(2):
            visible_mask = 255 * (scene.mask == index + 1).astype(np.uint8)
            save_image(directory / f"mask_visib/{frame_id:06}_{index:06}.png", visible_mask)
            save_image(directory / f"mask/{frame_id:06}_{index:06}.png", np.full_like(visible_mask, 255))
        matrix = [100 + frame_id, 0, 20, 0, 100 + frame_id, 60, 0, 0, 1]
        cameras[frame_id] = {"cam_K": matrix, "depth_scale": depth_scale, "cam_t_w2c": [0, 0, 900]}
        objects[frame_id] = [{"obj_id": object_id, "cam_t_m2c": [0, 0, 400]} for object_id in OBJECT_IDS]
        visibilities[frame_id] = [
            {"bbox_obj": [-30, -30, 200, 200], "bbox_visib": box["bbox"], "visib_fract": 0.5} for box in scene.boxes
        ]
    write_file(directory / "scene_camera.json", cameras)
    write_file(directory / "scene_gt.json", objects)
    write_file(directory / "scene_gt_info.json", visibilities)


@pytest.fixture
def root():
    write_scene()
    return Path("data")


def count_frames_by_split(root, **options):
    dataset = ValidatedDataset(root, **options).dataset
    return {split: len(dataset.select_splits([split]).samples) for split in dataset.splits}


def test_classes_are_the_object_ids(root):
    assert ValidatedDataset(root).mask_classes == [(0, "background"), (5, "5"), (9, "9")]


def test_boxes_are_the_visible_boxes(root):
    expected_boxes = [[x, y, x + w, y + h] for x, y, w, h in (box["bbox"] for box in generate_scene(0).boxes)]
    np.testing.assert_allclose(ValidatedDataset(root).read_frames()[0].boxes.boxes_xyxy, expected_boxes, atol=1e-4)


def test_visible_masks_are_merged(root):
    np.testing.assert_array_equal(ValidatedDataset(root).read_frames()[1].mask, generate_scene(1).mask)


def test_visible_masks_are_the_instance_masks(root):
    mask = generate_scene(1).mask
    np.testing.assert_array_equal(expand_masks(ValidatedDataset(root).read_frames()[1]), [mask == 1, mask == 2])


def test_each_frame_has_its_own_camera(root):
    cameras = [frame.camera for frame in ValidatedDataset(root).read_frames()]
    assert cameras == [Camera(100, 100, 20, 60, 112, 84), Camera(101, 101, 20, 60, 112, 84)]


@pytest.mark.parametrize("options", [{}, {"camera": 60}], ids=["own camera", "other camera"])
def test_each_scene_has_its_own_depth_scale(root, options):
    write_scene(Path("data/train_pbr/000001"), depth_scale=1.0)
    frames = ValidatedDataset(root, **options).read_frames()
    np.testing.assert_allclose([frames[0].depth_m, frames[2].depth_m], [generate_scene(0).depth_mm / 1000] * 2, 1e-5)


def test_depth_scale_is_a_stated_unit(root):
    assert not ValidatedDataset(root).validation.statistics.is_unit_assumed


@pytest.fixture
def occluded_frame(root):
    edit_json(SCENE / "scene_gt_info.json", lambda frames: frames["0"][1].update(visib_fract=0.09))
    return ValidatedDataset(root).read_frames()[0]


def test_barely_visible_object_is_an_ignored_box(occluded_frame):
    assert occluded_frame.boxes.is_crowd.tolist() == [False, True]


def test_barely_visible_object_is_ignored_in_the_mask(occluded_frame):
    np.testing.assert_array_equal(occluded_frame.mask == IGNORE_INDEX, generate_scene(0).mask == 2)


def test_invisible_object_has_no_box(root):
    edit_json(SCENE / "scene_gt_info.json", lambda frames: frames["0"][0].update(bbox_visib=[-1] * 4, visib_fract=0))
    assert ValidatedDataset(root).read_frames()[0].boxes.class_indices.tolist() == [1]


def write_coco_boxes():
    annotations = [
        {"image_id": 0, "category_id": 5, "bbox": [10, 10, 20, 20], "ignore": is_ignored}
        for is_ignored in (False, True)
    ]
    images = [{"id": 0, "file_name": "rgb/000000.png"}]
    coco = {"images": images, "annotations": annotations, "categories": [{"id": 5, "name": "5"}]}
    write_file(SCENE / "scene_gt_coco.json", coco)


def test_coco_file_defines_the_boxes_and_the_ignored_objects(root):
    write_coco_boxes()
    assert ValidatedDataset(root).read_frames()[0].boxes.is_crowd.tolist() == [False, True]


def test_task_instance_reads_the_visible_masks_if_the_coco_file_has_no_outlines(root):
    write_coco_boxes()
    frame = ValidatedDataset(root, tasks=("detect", "instance")).read_frames()[0]
    np.testing.assert_array_equal(expand_masks(frame)[0], generate_scene(0).mask == 1)


@pytest.mark.parametrize(
    ("line", "expected_tasks"),
    [
        ("masks: none", ("detect", "depth")),
        ("depth: none", ("segment", "detect", "instance")),
        ("annotations: none", ("depth",)),
    ],
)
def test_dataset_yaml_disables_a_kind_of_file(root, line, expected_tasks):
    write_file(root / "dataset.yaml", line)
    assert ValidatedDataset(root).validation.tasks == expected_tasks


@pytest.fixture
def split_root(root):
    write_scene(Path("data/train_real/000000"), first_seed=10, frame_count=1)
    write_scene(Path("data/test_primesense/000003"), first_seed=20, frame_count=1)
    return root


def test_directories_with_one_prefix_form_one_split(split_root):
    assert count_frames_by_split(split_root) == {"train": 3, "test": 1}


def test_requested_directory_is_its_own_split(split_root):
    counts = count_frames_by_split(split_root, train_split="train_pbr", extra_split_names=("train_pbr",))
    assert counts == {"train": 1, "test": 1, "train_pbr": 2}


def test_dataset_yaml_assigns_directories_to_splits(split_root):
    write_file(split_root / "dataset.yaml", "train: train_pbr\nval: test_primesense/000003")
    assert count_frames_by_split(split_root) == {"train": 2, "val": 1, "train_real": 1}


def test_training_scenes_alone_get_a_generated_split(root):
    write_scene(Path("data/train_real/000000"), first_seed=10, frame_count=3)
    assert count_frames_by_split(root) == {"train": 4, "val": 1}


def test_scene_without_annotations_is_unannotated_and_not_empty(split_root):
    test_scene = Path("data/test_primesense/000003")
    shutil.rmtree(test_scene / "mask_visib")
    (test_scene / "scene_gt.json").unlink()
    assert ValidatedDataset(split_root).dataset.select_splits(["test"]).annotated_tasks == ("depth",)


@pytest.mark.parametrize(
    ("file_name", "message"),
    [
        ("mask_visib/000001_000001.png", "000001_000001.png does not exist"),
        ("scene_gt_info.json", "there is no scene_gt_info.json"),
        ("scene_gt.json", "there is no scene_gt.json"),
    ],
)
def test_missing_file_is_an_error(root, file_name, message):
    (SCENE / file_name).unlink()
    assert message in ValidatedDataset(root).errors


@pytest.mark.parametrize(
    ("file_name", "message"),
    [
        ("scene_camera.json", "000001.png has no entry in scene_camera.json"),
        ("scene_gt_info.json", "has 0 objects in frame 1, and scene_gt.json has 2"),
    ],
)
def test_missing_frame_entry_is_an_error(root, file_name, message):
    edit_json(SCENE / file_name, lambda frames: frames.pop("1"))
    assert message in ValidatedDataset(root).errors
