"""Checks a dataset's statistics against what training requires: valid depth, valid boxes and class coverage."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from depthfuse.datasets.dataset import Dataset
from depthfuse.datasets.diagnostics import Diagnostics, format_count
from depthfuse.datasets.validation.statistics import DatasetStatistics
from depthfuse.structures import IGNORE_INDEX

if TYPE_CHECKING:
    from depthfuse.datasets.validation.checks import DatasetValidation

_MIN_VAL_FRAMES = 20
# Invalid boxes are an error, and not a warning, if they exceed both limits or if all boxes are invalid.
_MAX_INVALID_BOX_FRACTION = 1 / 3
_MAX_INVALID_BOX_COUNT = 5


def check_contents(validation: DatasetValidation, diagnostics: Diagnostics) -> None:
    """Add the errors and warnings that follow from `validation.statistics` to `diagnostics`."""
    _check_color(validation, diagnostics)
    _check_depth(validation, diagnostics)
    _check_auxiliary_inputs(validation, diagnostics)
    check_boxes(validation.dataset, validation.statistics, diagnostics)
    _check_instance_masks(validation, diagnostics)
    has_enough_classes = _check_void_classes(validation, diagnostics)
    if has_enough_classes and validation.is_train.any():
        # After an error, a class that seems to be missing may be in a file that has already been reported.
        is_fully_read = not diagnostics.has_errors
        _check_train_classes(validation, diagnostics, is_fully_read=is_fully_read)
        _check_val_split(validation, diagnostics, is_fully_read=is_fully_read)


def _check_color(validation: DatasetValidation, diagnostics: Diagnostics) -> None:
    """Warn about images without usable color."""
    indices = np.flatnonzero(validation.statistics.frames["is_color_dropout"] == 1)
    files = [validation.dataset.samples[index].rgb for index in indices]
    fix = "Check the lens and the exposure, or remove the frame if it has no depth."
    diagnostics.add_for_files("warning", files, "has no usable color: it is almost entirely black or white.", fix)


def _check_depth(validation: DatasetValidation, diagnostics: Diagnostics) -> None:
    """Report depth maps without a valid pixel. That is an error if it applies to all training depth maps."""
    invalid_fractions = validation.statistics.frames["invalid_fraction"]
    files = [validation.dataset.samples[index].depth for index in np.flatnonzero(invalid_fractions == 1)]
    train_fractions = invalid_fractions[validation.is_train]  # NaN for a frame without a depth map
    if (train_fractions == 1).any() and not (train_fractions < 1).any():
        fix = "Check the depth range, or export the depth again."
        diagnostics.add_for_files("error", files, "has no valid depth.", fix)
    else:
        fix = "The recipe `fast` estimates it. Check the sensor."
        diagnostics.add_for_files("warning", files, "has no valid depth.", fix)


def _check_auxiliary_inputs(validation: DatasetValidation, diagnostics: Diagnostics) -> None:
    """Require an infrared or flow file for every frame in use, all with the same number of channels."""
    dataset = validation.dataset
    if dataset.modality == "depth":
        return
    samples = validation.select_frames(validation.is_train | validation.is_validation).samples
    images = [sample.rgb for sample in samples if not sample.auxiliary_input]
    diagnostics.add_for_files("error", images, f"has no {dataset.modality}.", "Add it, or remove the image.")

    channel_counts = validation.statistics.frames["auxiliary_channels"]
    has_input = channel_counts > 0
    expected_count = np.bincount(channel_counts[has_input].astype(np.intp), minlength=1).argmax()
    mismatched_indices = np.flatnonzero(has_input & (channel_counts != expected_count))
    diagnostics.add_for_files(
        "error",
        [dataset.samples[index].auxiliary_input for index in mismatched_indices],
        f"does not have the {expected_count} channels of the other files.",
        "Save all files in the same format.",
    )


def check_boxes(dataset: Dataset, statistics: DatasetStatistics, diagnostics: Diagnostics) -> None:
    """Report boxes that are outside the image, extend far beyond it, or measure at most one pixel."""
    is_tiny = statistics.boxes["side"] * statistics.image_side <= 1
    tiny_counts = np.bincount(statistics.boxes["frame"].astype(np.intp), is_tiny, statistics.frame_count)
    frames = statistics.frames
    for counts, description, fix in (
        (frames["dropped_box_count"], "without an area inside the image", "Such annotations are dropped."),
        (frames["out_of_bounds_box_count"], "extending far beyond the image", "Such boxes are clipped."),
        (tiny_counts, "of one pixel or less", "Check them."),
    ):
        _report_invalid_boxes(dataset, statistics, counts, description, fix, diagnostics)


def _report_invalid_boxes(
    dataset: Dataset,
    statistics: DatasetStatistics,
    counts: NDArray,
    description: str,
    fix: str,
    diagnostics: Diagnostics,
) -> None:
    """Add one error if the (N,) `counts` of invalid boxes suggest a wrong box format, or else a warning per frame."""
    samples = dataset.samples
    total_count = len(statistics.boxes) + np.nansum(statistics.frames["dropped_box_count"])
    invalid_count = int(np.nansum(counts))
    max_invalid_count = max(_MAX_INVALID_BOX_FRACTION * total_count, _MAX_INVALID_BOX_COUNT)
    are_all_invalid = total_count > 0 and invalid_count == total_count
    if invalid_count > max_invalid_count or are_all_invalid:
        diagnostics.add_error(
            samples[int(np.nanargmax(counts))].boxes,
            f"has boxes {description}, which applies to {invalid_count} of the dataset's {total_count:.0f} boxes.",
            "Check the box format and the image size. COCO boxes are x, y, width, height, in pixels.",
        )
        return
    for index in np.flatnonzero(counts > 0):
        sample = samples[index]
        quantity = format_count(int(counts[index]), "box", "boxes")
        diagnostics.add_warning(sample.boxes, f"has {quantity} {description}, for {sample.name}.", fix)


def _check_instance_masks(validation: DatasetValidation, diagnostics: Diagnostics) -> None:
    """Warn if the training frames or the val frames have objects without an instance mask."""
    if "instance" not in validation.tasks or diagnostics.has_errors:
        return
    for name, is_selected in (
        ("training", validation.is_train),
        ("val", validation.is_validation & ~validation.is_train),
    ):
        statistics = validation.statistics.select(is_selected)
        object_count = int(statistics.box_counts.total())
        if missing_count := object_count - statistics.instance_mask_count:
            problem = f"has no outline for {missing_count} of the {object_count} objects in its {name} frames."
            fix = "The task instance uses only their boxes. Annotate their outlines, if they should have masks."
            diagnostics.add_warning(validation.dataset.root, problem, fix)


def _check_void_classes(validation: DatasetValidation, diagnostics: Diagnostics) -> bool:
    """Report the classes that are ignored because of their names, and return whether enough others remain."""
    dataset = validation.dataset
    names = dict.fromkeys(category.name for category in (*dataset.void_mask_classes, *dataset.void_box_classes))
    if not names:
        return True
    problem = (
        f"has classes whose names mark unlabeled regions, and which are not trained or scored: {', '.join(names)}."
    )
    fix = (
        "To train such a class, rename it, for example to background, or pass --void 255 to make only that value void."
    )
    lacks_mask_classes = dataset.void_mask_classes and len(dataset.mask_classes or ()) < 2
    lacks_box_classes = dataset.void_box_classes and not dataset.box_classes
    if lacks_mask_classes or lacks_box_classes:
        diagnostics.add_error(dataset.root, f"{problem} Too few classes remain.", fix)
        return False
    diagnostics.add_warning(dataset.root, problem, fix)
    return True


def _check_train_classes(validation: DatasetValidation, diagnostics: Diagnostics, *, is_fully_read: bool) -> None:
    """Require two mask classes and one box in the training frames, and warn about classes that they lack."""
    dataset = validation.dataset
    train = validation.statistics.select(validation.is_train)
    mask_values = sorted(train.mask_pixels)
    mask_class_count = np.count_nonzero(dataset.class_index_by_value[mask_values] != IGNORE_INDEX)
    if "segment" in validation.tasks and (mask_values or is_fully_read) and mask_class_count < 2:
        problem = f"has fewer than two classes in its training masks: the values are {mask_values}"
        problem += f", and void is {dataset.void}."
        diagnostics.add_error(dataset.root, problem, "Check the masks, the class list and --void.")
    elif "detect" in validation.tasks and (len(train.boxes) or is_fully_read) and not train.box_counts:
        problem = "has no boxes in its training frames other than crowd regions."
        diagnostics.add_error(dataset.root, problem, "Annotate some, or change --task.")
    elif is_fully_read and (missing_names := _find_missing_classes(validation, train)):
        problem = f"has no training frame with these classes: {', '.join(missing_names)}."
        fix = "They will not be learned. Annotate some, or remove them from the class list."
        diagnostics.add_warning(dataset.root, problem, fix)


def _check_val_split(validation: DatasetValidation, diagnostics: Diagnostics, *, is_fully_read: bool) -> None:
    """Warn if the val split is absent, lacks classes that are trained, or is small."""
    dataset = validation.dataset
    if not validation.is_held_out:
        if "val" not in dataset.splits:
            fix = "The metrics will be computed on the training frames. Hold some out as val."
            diagnostics.add_warning(dataset.root, "has no val split.", fix)
        return
    val = validation.statistics.select(validation.is_validation)
    untrained_names = _find_missing_classes(validation, validation.statistics.select(validation.is_train))
    missing_names = [name for name in _find_missing_classes(validation, val) if name not in untrained_names]
    if is_fully_read and missing_names:
        problem = f"has no val frame with these classes: {', '.join(missing_names)}."
        diagnostics.add_warning(dataset.root, problem, "Their metrics are null. Add some.")
    if val.frame_count < _MIN_VAL_FRAMES:
        fix = f"Metrics on fewer than {_MIN_VAL_FRAMES} frames have a high variance. Annotate more."
        diagnostics.add_warning(dataset.root, f"has only {format_count(val.frame_count, 'val frame')}.", fix)


def _find_missing_classes(validation: DatasetValidation, statistics: DatasetStatistics) -> list[str]:
    """Return the names of the mask and box classes of the validated tasks that do not occur in `statistics`."""
    dataset = validation.dataset
    names = []
    if "segment" in validation.tasks:
        mask_pixels = statistics.mask_pixels
        names += [category.name for category in dataset.mask_classes or () if category.id not in mask_pixels]
    if "detect" in validation.tasks:
        box_counts = statistics.box_counts
        names += [
            f"{category.name} (boxes)" for index, category in enumerate(dataset.box_classes) if index not in box_counts
        ]
    return names
