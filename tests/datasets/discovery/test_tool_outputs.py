"""The files that cameras, renderers and segmentation tools write beside their images."""

from pathlib import Path

import numpy as np
import pytest
from dataset_writers import FRAMES, HEIGHT, WIDTH, ValidatedDataset, write_annotations, write_file, write_images
from scenes import generate_scene


def save_arrays(pattern, save, scale=1):
    """Save each frame's depth in millimeters, multiplied by `scale`."""
    for _, index in FRAMES:
        path = Path(pattern.format(index=index))
        path.parent.mkdir(parents=True, exist_ok=True)
        save(path, generate_scene(index).depth_mm * scale)


def read_max_depths_m(root):
    return [frame.depth_m.max() for frame in ValidatedDataset(root, unit="mm").read_frames()]


@pytest.mark.parametrize(("rgb", "depth"), [("{index}_Color", "{index}_Depth"), ("rgb/{index}", "depth/{index}")])
def test_realsense_snapshot_is_read_from_its_raw_file(rgb, depth):
    root = write_images("data", f"{rgb}.png")
    write_images(root, f"{depth}.png")  # colorized
    save_arrays(f"data/{depth}.raw", lambda path, values: values.tofile(path))
    metadata = f"Frame Info:\nType,Depth\nFormat,Z16\nResolution x,{WIDTH}\nResolution y,{HEIGHT}\nBytes per pixel,2\n"
    write_annotations(root, f"{depth}_metadata.csv", lambda index: metadata)
    assert read_max_depths_m(root) == [4] * 5


@pytest.mark.parametrize("pattern", ["depth/f{index}.npz", "rgb/f{index}.npz"])
def test_npz_files_are_depth(pattern):
    root = write_images("data", "rgb/f{index}.jpg")
    save_arrays(f"data/{pattern}", np.savez)
    assert read_max_depths_m(root) == [4] * 5


@pytest.mark.parametrize("pattern", ["data/{kind}_{{index}}", "data/{kind}/{kind}_{{index}}"])
def test_planar_depth_supersedes_other_render_passes(pattern):
    write_images(".", pattern.format(kind="rgb") + ".png")
    save_arrays(pattern.format(kind="distance_to_image_plane") + ".npy", np.save)
    save_arrays(pattern.format(kind="distance_to_camera") + ".npy", np.save, scale=2)
    save_arrays(pattern.format(kind="normals") + ".npy", np.save, scale=3)
    assert read_max_depths_m("data") == [4] * 5


def test_container_files_are_named_with_their_format():
    write_annotations("data", "{index}.hdf5", str)
    assert "unsupported format HDF5 (0.hdf5 and 4 more)" in ValidatedDataset("data").errors


def test_unsupported_depth_of_one_sequence_is_an_error():
    root = write_images("data", "a/rgb/{index}.png", "a/depth/{index}.png")
    write_images(root, "b/rgb/{index}.png")
    write_annotations(root, "b/depth/{index}.h5", str)
    assert "4.h5 appears to be depth in an unsupported format (HDF5)" in ValidatedDataset(root).errors


def test_label_files_that_no_reader_selects_are_an_error():
    root = write_images("data", "rgb/f{index}.png", "depth/f{index}.png")
    write_annotations(root, "labels/f{index}.pbtxt", str)
    assert "f4.pbtxt appears to be annotations" in ValidatedDataset(root).errors


@pytest.mark.parametrize("stem", ["f{index}", "{index}"])
def test_one_directory_of_masks_for_each_image_is_an_error(stem):
    root = write_images("data", f"images/{stem}.png")
    for object_index in range(2):
        write_images(root, mask=f"masks/{stem}/{object_index}.png")
    assert "masks of single objects" in ValidatedDataset(root).errors


def test_mask_directory_with_the_name_of_one_image_is_a_batch():
    root = write_images("data", "images/{index}.png", mask="masks/1/{index}.png")
    assert ValidatedDataset(root).errors == ""


@pytest.fixture
def two_images_per_mask():
    root = write_images("data", "{index}-opaque-rgb.jpg", mask="{index}-mask.png")
    return write_images(root, "{index}-transparent-rgb.jpg")


def test_mask_that_matches_two_images_is_an_error(two_images_per_mask):
    assert "4-mask.png matches several images" in ValidatedDataset(two_images_per_mask).errors


def test_suggested_pattern_selects_one_image_for_each_mask(two_images_per_mask):
    suggested_lines = ValidatedDataset(two_images_per_mask).problems[0]["fix"].partition("\n")[2]
    write_file(two_images_per_mask / "dataset.yaml", suggested_lines)
    frame = ValidatedDataset(two_images_per_mask).read_frame("3-opaque-rgb")
    np.testing.assert_array_equal(frame.mask, generate_scene(3).mask)


def test_depth_that_a_pattern_for_the_images_leaves_unpaired_is_an_error(two_images_per_mask):
    for variant in ("opaque", "transparent"):
        write_images(two_images_per_mask, depth=f"{{index}}-{variant}-depth.png")
    write_file(two_images_per_mask / "dataset.yaml", 'images: "{name}-opaque-rgb.jpg"\nmasks: "{name}-mask.png"')
    assert "0-opaque-depth.png is named as depth" in ValidatedDataset(two_images_per_mask).errors
