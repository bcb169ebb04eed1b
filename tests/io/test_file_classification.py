"""Classification of the files in one directory by their names and pixel formats."""

import numpy as np
from scenes import generate_scene, save_image

from depthfuse.io.file_classification import ClassifiedFiles, classify_files, list_visible_files

SCENE = generate_scene(0)


def save_all(directory, names, values):
    for name in names:
        save_image(directory / name, values)


def classify_directory(directory, expects_images):
    return classify_files(directory, list_visible_files(directory), expects_images)


def test_npy_depth_is_selected_and_its_preview_is_not(tmp_path):
    save_all(tmp_path, ["f1_rgb.jpg", "f1_depth.jpg"], SCENE.rgb)
    np.save(tmp_path / "f1_depth.npy", SCENE.depth_mm)
    classified = classify_directory(tmp_path, expects_images=False)
    assert classified.images == ["f1_rgb.jpg"]
    assert classified.depth == ["f1_depth.npy"]


def test_conf_suffix_is_ignored_but_conf_room_is_an_image(tmp_path):
    image_names = ["conf_room_0.png", "hall_0.png"]
    save_all(tmp_path, image_names, SCENE.rgb)
    save_image(tmp_path / "hall_0_conf.png", SCENE.mask)
    assert classify_directory(tmp_path, expects_images=True) == ClassifiedFiles(image_names)


def test_mixed_files_are_classified_by_name_and_pixel_format(tmp_path):
    image_names = ["a.jpg", "b_color.png", "c.png", "depth_of_field.jpg", "face_mask_01.jpg"]
    save_all(tmp_path, [*image_names, "b_depth_vis.png", "b_depth.jpg", "c_depth.jpg"], SCENE.rgb)
    save_all(tmp_path, ["a.png", "b_depth.png", "z.png", "grey_photo.png"], SCENE.depth_mm)
    save_all(tmp_path, ["b_seg.png", "y_seg.png"], SCENE.mask)
    np.save(tmp_path / "K.npy", np.eye(3))
    classified = classify_directory(tmp_path, expects_images=False)
    assert classified.images == [*image_names, "grey_photo.png"]
    assert classified.depth == ["a.png", "b_depth.png", "c_depth.jpg", "z.png"]
    assert classified.masks == ["b_seg.png", "y_seg.png"]
