"""Determines which mask values are classes and which is void, and rejects masks in which that is ambiguous."""

import re
from dataclasses import replace
from os.path import basename, dirname

import numpy as np

from depthfuse.datasets.annotations.base import IGNORE_VALUE, is_background
from depthfuse.datasets.dataset import Dataset
from depthfuse.datasets.diagnostics import Diagnostic, Diagnostics
from depthfuse.datasets.validation.statistics import DatasetStatistics, sample_evenly
from depthfuse.errors import FileError
from depthfuse.io.images import Rgb
from depthfuse.io.masks import read_used_palette
from depthfuse.structures import Category

MAX_MASK_CLASSES = 1000

_MAX_UNNAMED_VALUES_PER_FRAME = 100
_PALETTE_SAMPLE_COUNT = 24
_BLACK = (0, 0, 0)
_AMBIGUOUS_NAME = re.compile(r"(?i)_*(unknown|undefined)_*")  # may be a class of objects, or mark unlabeled pixels


def resolve_binary_classes(dataset: Dataset, values: set[int]) -> Dataset | None:
    """Return `dataset` with a background and a foreground class if its mask files are binary, and otherwise None.

    The two class ids are the mask `values`, so the class list need not give them.
    """
    listed_classes = dataset.mask_classes or ()
    if len(listed_classes) > 2 or not any(isinstance(sample.mask, str) for sample in dataset.samples):
        return None
    if dataset.mask_id_by_value:  # the mapping defines the ids, and its ignored values are not a white foreground
        return None
    if values in ({0, 255}, {0, 65535}) and (not dataset.is_void_explicit or dataset.void is None):
        dataset = replace(dataset, void=None)  # white is the foreground
        foreground_id = max(values)
    elif len(listed_classes) == 1 and values - {dataset.void, IGNORE_VALUE} == {0, 1}:
        foreground_id = 1
    else:
        return None
    background_name, foreground_name = _get_binary_class_names(dataset, foreground_id)
    return replace(dataset, mask_classes=(Category(0, background_name), Category(foreground_id, foreground_name)))


def resolve_mask_classes(dataset: Dataset, statistics: DatasetStatistics, diagnostics: Diagnostics) -> Dataset:
    """Return `dataset` with its mask classes set. Without a class list, each value except void becomes a class."""
    values = set(statistics.mask_pixels)
    if not dataset.mask_colors:
        _check_palettes(dataset, diagnostics)
    if binary_dataset := resolve_binary_classes(dataset, values):
        _check_per_class_directories(dataset, diagnostics)
        return binary_dataset

    categories = dataset.mask_classes
    if categories is None:
        sorted_values = sorted(values - {IGNORE_VALUE})
        _check_gray_levels(dataset, sorted_values, diagnostics)
        _check_interpolation(dataset, statistics, diagnostics)
        categories = tuple(Category(value, str(value)) for value in sorted_values if value != dataset.void)
    # Truncated, so that the report of such a dataset remains small.
    dataset = replace(dataset, mask_classes=categories[: MAX_MASK_CLASSES + 1])
    if len(categories) > MAX_MASK_CLASSES:
        problem = f"has masks of {len(categories)} classes, over the limit of {MAX_MASK_CLASSES}."
        diagnostics.add_error(dataset.root, problem, "Check that they contain class ids, not instance ids or depth.")
    else:
        _check_unknown_values(dataset, statistics, diagnostics)
    return dataset


def warn_about_void_candidates(dataset: Dataset, statistics: DatasetStatistics, diagnostics: Diagnostics) -> None:
    """Warn about classes that probably mark unlabeled pixels, judging by their name or by an outlying id."""
    if dataset.is_void_explicit:
        return
    categories = dataset.mask_classes or ()
    mask_pixels = statistics.mask_pixels
    candidates = [
        category for category in categories if _AMBIGUOUS_NAME.fullmatch(category.name) and category.id in mask_pixels
    ]
    if len(categories) > 2:
        previous, last = categories[-2:]
        if last.name.isdigit() and last.id >= max(99, 3 * previous.id):
            candidates.append(last)
    for category in candidates:
        value = str(category.id) if category.name.isdigit() else f"{category.id} ({category.name})"
        diagnostics.add_warning(
            dataset.root,
            f"has the mask value {value}, which is probably void.",
            f"It is trained as a class. Pass --void {category.id} if it marks unlabeled pixels.",
        )


def format_void_summary(dataset: Dataset) -> str:
    """Return the log line with the number of mask classes and the void value."""
    void_values = [f"{category.id} ({category.name})" for category in dataset.void_mask_classes]
    if dataset.void is not None:
        void_values.append(str(dataset.void))
    void = "no value is void"
    if len(void_values) == 1:
        void = f"the value {void_values[0]} is void"
    elif void_values:
        void = f"the values {' and '.join(void_values)} are void"
    return f"Masks: {len(dataset.mask_classes or ())} classes; {void} (change it with --void)."


def _get_binary_class_names(dataset: Dataset, foreground_id: int) -> tuple[str, str]:
    """Return the names of the values 0 and `foreground_id`, from a class list of at most two classes."""
    if not dataset.mask_classes:
        return "0", str(foreground_id)
    if len(dataset.mask_classes) == 1:
        return "background", dataset.mask_classes[0].name
    first, second = dataset.mask_classes
    if second.id != foreground_id:
        if (dataset.mask_colors or {}).get(_BLACK) == second.id:
            return second.name, first.name
        if is_background(second.name):
            problem = f"has black and white masks, and its class list has {second.name} second."
            fix = f"Give each class its value, as in `0: {second.name}` and `{foreground_id}: {first.name}`."
            raise FileError(dataset.root, problem, fix)
    return first.name, second.name


def _check_palettes(dataset: Dataset, diagnostics: Diagnostics) -> None:
    """Add an error if, in a sample of the palette masks, a color other than black has two different indices."""
    paths = [sample.mask for sample in dataset.samples if isinstance(sample.mask, str)]
    first_use_by_color: dict[Rgb, tuple[int, str]] = {}
    for path in sample_evenly(paths, _PALETTE_SAMPLE_COUNT):
        for color, index in read_used_palette(path).items():
            first_index, first_path = first_use_by_color.setdefault(color, (index, path))
            if index != first_index and any(color):
                problem = f"has the index {index} for a color that has the index {first_index} in {first_path}."
                fix = "Add a labelmap.txt with a line such as `cup:255,0,0` for each class."
                diagnostics.add_error(path, problem, fix)
                return


def _check_per_class_directories(dataset: Dataset, diagnostics: Diagnostics) -> None:
    """Add an error if binary masks are in several directories that may each represent a different class."""
    class_names = {category.name for category in dataset.mask_classes or ()}
    # The ordered set of mask directories for each split and image directory. Those that are named after a class are
    # grouped by split alone, because the images may be divided by class too.
    groups: dict[tuple[str, str], dict[str, None]] = {}
    for sample in dataset.samples:
        if sample.mask:
            mask_directory = dirname(str(sample.mask))
            image_directory = "" if basename(mask_directory) in class_names else dirname(str(sample.rgb))
            groups.setdefault((sample.split, image_directory), {})[mask_directory] = None
    for mask_directories in groups.values():
        if len(mask_directories) > 1:
            first, second, *_ = mask_directories
            diagnostics.add_error(
                first,
                f"and {second} contain black and white masks, which would all be one class.",
                "If each directory is a class, merge them into masks of class ids. Otherwise, put the masks in one "
                "directory.",
            )


def _check_gray_levels(dataset: Dataset, sorted_values: list[int], diagnostics: Diagnostics) -> None:
    """Add an error if a few class ids were spread evenly from 0 to 255 for display, which makes 255 ambiguous."""
    if dataset.is_void_explicit or not 3 <= len(sorted_values) <= 8:
        return
    if np.abs(np.linspace(0, 255, len(sorted_values)) - sorted_values).max() <= 2:
        problem = f"has masks of the gray levels {sorted_values}, where 255 may be a class or void."
        fix = "Write `void: none` in dataset.yaml if it is a class, or pass --void 255."
        diagnostics.add_error(dataset.root, problem, fix)


def _check_interpolation(dataset: Dataset, statistics: DatasetStatistics, diagnostics: Diagnostics) -> None:
    """Add an error for masks that were resized with interpolation, whose new edge values would become classes."""
    pixels = statistics.pixels
    gray_pixels = pixels[(pixels["value"] != 0) & (pixels["value"] != 255)]
    has_few_gray_pixels = 0 < gray_pixels["count"].sum() < 0.1 * statistics.mask_pixels[255]
    # If all values are small, they are more likely the ids of rare classes, with 255 as void.
    if not dataset.is_void_explicit and has_few_gray_pixels and gray_pixels["value"].max() > 63:
        frame_indices = np.unique(gray_pixels["frame"])
        problem = "is black and white except for a few other values, as after resizing with interpolation."
        fix = "Save the masks with 0 and 255 only, or pass --void 255 if white marks unlabeled pixels."
    else:
        frame_indices = np.flatnonzero(np.bincount(pixels["frame"]) > _MAX_UNNAMED_VALUES_PER_FRAME)
        problem = f"contains over {_MAX_UNNAMED_VALUES_PER_FRAME} values, which suggests interpolation or instance ids."
        fix = "Export class ids, resized by nearest neighbor. If the values are classes, list them in classes.txt."
    diagnostics.add_for_files("error", [dataset.samples[index].mask for index in frame_indices], problem, fix)


def _check_unknown_values(dataset: Dataset, statistics: DatasetStatistics, diagnostics: Diagnostics) -> None:
    """Add an error for the first value in each mask that is neither a class nor void."""
    unknown_pixels = statistics.pixels[dataset.is_unknown_value(statistics.pixels["value"])]
    _, first_rows = np.unique(unknown_pixels["frame"], return_index=True)
    for frame_index, value, _ in unknown_pixels[first_rows].tolist():
        error = dataset.create_unknown_value_error(value, dataset.samples[frame_index].mask)
        diagnostics.add(Diagnostic.from_error(error))
