"""Selecting the input size from the sizes of a dataset's images and objects."""

from pathlib import Path

import numpy as np
import pytest
from dataset_writers import ValidatedDataset, write_file
from scenes import save_image

import depthfuse
from depthfuse.config.recipe import InputSizeOptions
from depthfuse.config.recipe_loader import load_recipe
from depthfuse.dataset_check.input_size import select_input_size


def write_square_objects(object_side, object_type="boxes", image_shape=(480, 640)):
    """Write three images with one square of `object_side` pixels each, annotated as "boxes" or as mask "regions"."""
    height, width = image_shape
    mask = np.zeros(image_shape, np.uint8)
    mask[100 : 100 + object_side, 100 : 100 + object_side] = 1
    for index in range(3):
        save_image(Path(f"data/images/train/{index}.jpg"), mask)
        if object_type == "regions":
            save_image(Path(f"data/masks/train/{index}.png"), mask)
        else:
            write_file(f"data/labels/train/{index}.txt", f"0 0.5 0.5 {object_side / width} {object_side / height}")
    return Path("data")


def select_size(root, recipe_name="fast", **options):
    statistics = ValidatedDataset(root).validation.statistics
    return select_input_size(statistics, load_recipe(recipe_name), InputSizeOptions(**options))


@pytest.mark.parametrize("object_type", ["boxes", "regions"])
@pytest.mark.parametrize(
    ("object_side", "expected_grid", "has_small_objects"),
    [(60, (17, 23), False), (14, (30, 40), False), (4, (38, 51), True)],
)
def test_input_grows_until_objects_have_ten_pixels(object_type, object_side, expected_grid, has_small_objects):
    size = select_size(write_square_objects(object_side, object_type))
    assert size.grid == expected_grid
    assert (size.small_fractions[object_type] > 0) == has_small_objects
    rows, columns = expected_grid
    assert f"{14 * columns}x{14 * rows}" in size.summary


def test_input_has_the_aspect_ratio_of_the_images():
    rows, columns = select_size(write_square_objects(90, image_shape=(375, 1242))).grid
    assert columns / rows == pytest.approx(1242 / 375, rel=0.05)
    assert rows * columns == pytest.approx(391, rel=0.05)


@pytest.mark.parametrize("options", [{"grid": (17, 23)}, {"overridden_keys": frozenset({"tokens"})}, {"minutes": 0.01}])
def test_constrained_input_does_not_grow_and_reports_small_objects(options):
    size = select_size(write_square_objects(14), **options)
    assert size.grid == (17, 23)
    assert "100% of the boxes" in size.summary


def test_input_of_the_realtime_recipe_does_not_grow():
    assert select_size(write_square_objects(14), "realtime").grid == (11, 15)


def test_check_reports_the_input_size_of_the_recipe():
    report = depthfuse.check(write_square_objects(14), recipe="realtime")
    assert report["input_size"]["width"] == 210
