"""The key `merge` of dataset.yaml."""

from pathlib import Path

import numpy as np
import pytest
from dataset_writers import ValidatedDataset, expand_masks, write_file
from scenes import edit_json, generate_scene, write_dataset

from depthfuse.datasets.class_subsets import select_classes

THINGS = "merge: {thing: [red thing, near thing]}"
ALL_PARTS = ("masks", "annotations", "outlines")
SCENE_MASK = generate_scene(0).mask


def open_scenes(config, parts=ALL_PARTS, **options):
    root = write_dataset(Path("data"), parts=parts)
    write_file(root / "dataset.yaml", config)
    return ValidatedDataset(root, **options)


@pytest.mark.parametrize("parts", [ALL_PARTS, ("annotations", "outlines")], ids=["mask files", "polygons"])
def test_pixels_get_the_merged_class(parts):
    np.testing.assert_array_equal(open_scenes(THINGS, parts).read_frames()[0].mask, SCENE_MASK > 0)


def test_boxes_get_the_merged_class():
    assert open_scenes(THINGS).read_frames()[0].boxes.class_indices.tolist() == [0, 0]


def test_objects_remain_separate():
    np.testing.assert_array_equal(
        expand_masks(open_scenes(THINGS).read_frames()[0]), [SCENE_MASK == 1, SCENE_MASK == 2]
    )


def test_merged_class_has_the_lowest_id():
    assert open_scenes(THINGS).box_classes == [(3, "thing")]


def test_existing_class_keeps_its_id():
    assert open_scenes("merge: {near thing: [red thing]}").mask_classes == [(0, "wall"), (2, "near thing")]


@pytest.mark.parametrize("name", ["background", "ignore"])
def test_objects_that_become_background_or_void_have_no_boxes(name):
    frame = open_scenes(f"merge: {{{name}: [red thing]}}").read_frames()[0]
    np.testing.assert_array_equal(expand_masks(frame), [SCENE_MASK == 2])


def test_label_mapping_is_applied_first():
    result = open_scenes(f"label_mapping: {{0: 2, 1: 0}}\n{THINGS}")
    np.testing.assert_array_equal(result.read_frames()[0].mask, SCENE_MASK != 1)


def test_class_subset_takes_the_merged_name():
    assert len(select_classes(open_scenes(THINGS).dataset, ["thing"], ["detect"]).samples) == 5


def test_class_of_another_task_is_not_unknown():
    assert not open_scenes("merge: {thing: [wall, red thing]}", tasks=("detect",)).errors


def test_class_of_another_split_is_not_unknown():
    root = write_dataset(Path("data"), parts=("annotations",))
    edit_json(root / "annotations/val.json", lambda document: document.update(annotations=document["annotations"][:1]))
    write_file(root / "dataset.yaml", THINGS)
    assert ValidatedDataset(root, train_split="val", splits=("val",)).box_classes == [(3, "thing")]


@pytest.mark.parametrize(
    ("groups", "expected_message"),
    [
        ("{thing: [red thing, blue thing]}", "has the class 'blue thing' in `merge`, but no object"),
        ("{a: [red thing], b: [red thing]}", "has the class 'red thing' in two groups of `merge`: a and b"),
        ("{a: [red thing], b: [a]}", "has the class 'a' in two groups"),
        ("{thing: []}", "is invalid"),
        ("[red thing, near thing]", "is invalid"),
    ],
)
def test_invalid_groups_are_an_error(groups, expected_message):
    assert expected_message in open_scenes(f"merge: {groups}").errors


def test_masks_without_a_class_list_are_an_error():
    root = write_dataset(Path("data"), parts=("masks",))
    (root / "classes.txt").unlink()
    write_file(root / "dataset.yaml", "merge: {thing: [1, 2]}")
    assert "the values of the masks have no names" in ValidatedDataset(root).errors
