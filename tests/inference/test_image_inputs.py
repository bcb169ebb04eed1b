"""The images and depth files that `predict` finds when it is given no --depth."""

from pathlib import Path

import numpy as np
import pytest
from dataset_writers import write_annotations, write_images

from depthfuse.errors import DepthfuseError
from depthfuse.inference.sources.images import find_image_inputs

FRAMES = [("val", 0), ("val", 1)]


def write_frames(rgb=None, depth=None, mask=None):
    write_images(".", rgb, depth, mask, FRAMES)


def write_placeholders(pattern):
    write_annotations(".", pattern, lambda index: "0" * 2000, FRAMES)


def find_depth_paths(source, use_depth=True):
    """Return the relative path of each input's depth file, or None."""
    inputs = find_image_inputs(Path(source), None, None, use_depth)
    return [item.depth and item.depth.absolute().relative_to(Path.cwd()).as_posix() for item in inputs]


@pytest.mark.parametrize(
    ("rgb", "depth", "source"),
    [
        ("scene/rgb/{index}.jpg", "scene/depth/{index}.png", "scene"),
        ("scene/rgb/{index}.jpg", "scene/depth/{index}.png", "scene/rgb"),
        ("scene/{index}.jpg", "scene/depth/{index}.png", "scene"),
        ("images/val/{index}.jpg", "depth/val/{index}.png", "images/val"),
        ("val_rgb/{index}.jpg", "val_depth/{index}.png", "val_rgb"),
    ],
)
def test_directory_uses_the_corresponding_depth_directory(rgb, depth, source):
    write_frames(rgb, depth)
    assert find_depth_paths(source) == [depth.format(index=0), depth.format(index=1)]


def test_masks_of_a_bop_scene_are_not_images():
    write_frames("scene/rgb/{index:06}.jpg", "scene/depth/{index:06}.png", "scene/mask_visib/{index:06}_000000.png")
    inputs = find_image_inputs(Path("scene"), None, None, use_depth=True)
    assert [item.path.as_posix() for item in inputs] == ["scene/rgb/000000.jpg", "scene/rgb/000001.jpg"]


def test_aligned_depth_directory_takes_precedence():
    write_frames("rgb/{index}.jpg", "depth/{index}.png")
    write_frames(depth="depth_aligned/{index}.png")
    assert find_depth_paths("rgb") == ["depth_aligned/0.png", "depth_aligned/1.png"]


@pytest.mark.parametrize(
    ("rgb", "depth"),
    [("{index}_Color.png", "{index}_Depth.png"), ("{index}.jpg", "{index}_depth.png"), ("rgb.png", "depth.png")],
)
def test_single_image_is_estimated_and_its_depth_file_is_named(rgb, depth, caplog):
    write_frames(rgb, depth)
    assert find_depth_paths(rgb.format(index=1)) == [None]
    assert f"{depth.format(index=1)} is not read" in caplog.text


def test_depth_of_another_image_is_not_named(caplog):
    write_frames("{index}.jpg")
    write_images(".", depth="0_depth.png", frames=FRAMES[:1])
    find_depth_paths("1.jpg")
    assert "not read" not in caplog.text


def test_raw_depth_supersedes_its_colorized_preview():
    write_frames("{index}_Color.png")
    write_frames("{index}_Depth.png")
    write_placeholders("{index}_Color.raw")
    write_placeholders("{index}_Depth.raw")
    assert find_depth_paths(".")[0] == "0_Depth.raw"


@pytest.mark.parametrize("pattern", ["rgb/{index}_depth.h5", "rgb/{index}.depth", "depth/{index}.bin"])
def test_unreadable_depth_is_an_error(pattern):
    write_frames("rgb/{index}.jpg")
    write_placeholders(pattern)
    with pytest.raises(DepthfuseError, match=f"{Path(pattern.format(index=0)).name} appears to be depth"):
        find_depth_paths("rgb")


def test_unreadable_depth_is_ignored_if_depth_is_estimated():
    write_frames("{index}.jpg")
    write_placeholders("{index}_depth.h5")
    assert find_depth_paths(".", use_depth=False) == [None, None]


def test_unreadable_copy_of_readable_depth_is_ignored():
    write_frames("{index}.jpg", "{index}_depth.png")
    write_placeholders("{index}_depth.csv")
    assert find_depth_paths(".") == ["0_depth.png", "1_depth.png"]


def test_other_data_files_are_not_depth():
    write_frames("{index}.jpg")
    write_placeholders("{index}_Depth_metadata.csv")
    write_placeholders("{index}_normals.exr")
    np.savez("cameras.npz", np.zeros((100, 4, 4)))
    inputs = find_image_inputs(Path(), None, None, use_depth=True)
    assert [(item.depth, item.error_message) for item in inputs] == [(None, None)] * 2


@pytest.mark.parametrize(("image_directory", "depth_directory"), [("right", "depth"), ("rgb", "disparity")])
def test_depth_directory_that_may_not_belong_to_the_images_is_an_error(image_directory, depth_directory):
    write_frames(image_directory + "/{index}.jpg", depth_directory + "/{index}.png")
    with pytest.raises(DepthfuseError, match="may be their depth"):
        find_depth_paths(image_directory)


def test_directory_of_containers_names_their_format():
    write_placeholders("{index}.hdf5")
    with pytest.raises(DepthfuseError, match=r"unsupported format HDF5 \(0.hdf5 and 1 more\)"):
        find_depth_paths(".")


def test_images_in_an_unsupported_format_are_named(caplog):
    write_frames("{index}.jpg")
    write_placeholders("phone_{index}.heic")
    find_depth_paths(".")
    assert "phone_0.heic is skipped" in caplog.text


def test_hdf5_file_with_the_name_of_the_image_is_an_error():
    write_frames("{index}.jpg")
    write_placeholders("{index}.h5")
    with pytest.raises(DepthfuseError, match=r"0\.h5 appears to be depth.*--depth-source estimated"):
        find_depth_paths(".")


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((1, 768), np.float32, None),
        ((100, 4), np.float64, None),
        ((256, 16, 16), np.float32, None),
        ((48, 64), np.uint8, None),
        ((48, 64), bool, None),
        ((48, 64), np.uint16, "0.npy"),
        ((48, 64, 1), np.float32, "0.npy"),
    ],
)
def test_unnamed_array_is_depth_only_if_its_shape_and_dtype_allow_it(shape, dtype, expected):
    write_frames("{index}.jpg")
    np.save("0.npy", np.ones(shape, dtype))
    assert find_depth_paths(".")[0] == expected


@pytest.mark.parametrize(("key", "expected"), [("masks", None), ("depth", "0.npz")])
def test_unnamed_archive_is_depth_only_if_one_of_its_arrays_can_be(key, expected):
    write_frames("{index}.jpg")
    np.savez("0.npz", scores=np.ones(3), **{key: np.ones((48, 64), np.float32)})
    assert find_depth_paths(".")[0] == expected


def test_planar_depth_directory_takes_precedence_over_a_radial_one():
    write_frames("rgb/{index}_rgb.jpg", "depth_zbuffer/{index}_depth_zbuffer.png")
    write_frames(depth="depth_euclidean/{index}_depth_euclidean.png")
    assert find_depth_paths("rgb")[0] == "depth_zbuffer/0_depth_zbuffer.png"
