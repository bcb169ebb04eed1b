"""Validates a dataset for training: opens it, reads every file, generates a split if it has none, and checks it."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from depthfuse.datasets.config import DatasetReadOptions
from depthfuse.datasets.dataset import UNSPLIT, Dataset
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.loader import open_dataset, resolve_splits
from depthfuse.datasets.partial_annotations import check_background_masks
from depthfuse.datasets.splits import generate_split
from depthfuse.datasets.validation.content_checks import check_contents
from depthfuse.datasets.validation.duplicates import find_duplicates
from depthfuse.datasets.validation.instance_masks import check_instance_ids
from depthfuse.datasets.validation.mask_values import resolve_mask_classes, warn_about_void_candidates
from depthfuse.datasets.validation.scan import compute_statistics
from depthfuse.datasets.validation.statistics import DatasetStatistics
from depthfuse.datasets.validation.targets import drop_samples_without_targets, drop_sparse_instance_task, resolve_tasks
from depthfuse.datasets.void_classes import ignore_void_box_classes, ignore_void_mask_classes
from depthfuse.errors import FileError
from depthfuse.io.files import PathLike
from depthfuse.options.choices import Task

MAX_BOX_CLASSES = 2000  # LVIS has 1,203


@dataclass(frozen=True, kw_only=True)
class DatasetValidation:
    """The frames that were read, their statistics, and their division into training and validation frames."""

    dataset: Dataset
    statistics: DatasetStatistics
    tasks: tuple[Task, ...]
    is_train: NDArray[np.bool_]  # (N,) for the samples of `dataset`
    is_validation: NDArray[np.bool_]  # (N,) the val split, or the training frames if there is none
    is_auto_split: bool  # whether the split was generated, because the dataset has none
    is_held_out: bool  # whether the validation frames are excluded from training
    duplicates: list[tuple[int, int]]  # pairs of sample indices
    split_names: tuple[str, ...]  # all splits in the dataset's files, including those that were not read

    def select_frames(self, is_selected: NDArray[np.bool_]) -> Dataset:
        """Return the dataset of the frames in the (N,) mask."""
        return self.dataset.with_samples(self.dataset.samples[index] for index in np.flatnonzero(is_selected))


def validate_dataset(
    path: PathLike,
    train_split: str,
    options: DatasetReadOptions,
    diagnostics: Diagnostics,
    threads: int | None = None,
) -> DatasetValidation:
    """Read and check all splits or, if `options.splits` is set, only those in `train_split` and val.

    Errors and warnings are added to `diagnostics`. An error that leaves nothing to read is raised.
    """
    dataset = open_dataset(path, options, diagnostics)
    split_names = tuple(dataset.splits)
    is_auto_split = split_names == (UNSPLIT,)
    train_splits = []
    with diagnostics.capture_errors():
        train_splits = resolve_splits(dataset, train_split, ["train", "val"] if is_auto_split else None)
    if options.splits is not None and not is_auto_split:
        dataset = dataset.select_splits([*train_splits, "val"])
    if options.modality not in ("depth", "any"):
        dataset = dataset.without_depth()

    train_dataset = dataset.select_splits(train_splits) if train_splits and not is_auto_split else dataset
    tasks: tuple[Task, ...] = ()
    if options.tasks or dataset.annotated_tasks or not (options.allows_no_targets and dataset.is_partially_annotated):
        tasks = resolve_tasks(dataset, train_dataset, options.tasks, diagnostics)
    dataset = drop_samples_without_targets(
        dataset.select_tasks(tasks), tasks, train_splits, diagnostics, has_explicit_tasks=bool(options.tasks)
    )

    ignores_void_classes = not (dataset.is_void_explicit or options.is_legacy_run)
    if "detect" in tasks:
        _require_box_class_limit(dataset)
        if ignores_void_classes:
            dataset = ignore_void_box_classes(dataset)
    statistics = compute_statistics(dataset, diagnostics, threads, options.deadline)
    if "segment" in tasks:
        if dataset.mask_classes is None and not options.is_legacy_run:
            check_instance_ids(dataset, statistics, diagnostics)
        check_background_masks(dataset, statistics, diagnostics)
        dataset = resolve_mask_classes(dataset, statistics, diagnostics)
        if ignores_void_classes:
            dataset = ignore_void_mask_classes(dataset)
        warn_about_void_candidates(dataset, statistics, diagnostics)
    if is_auto_split:
        dataset = generate_split(dataset, statistics)

    is_train = _get_split_mask(dataset, train_splits)
    if not options.tasks:
        tasks = drop_sparse_instance_task(dataset, tasks, statistics.select(is_train), diagnostics)
        dataset = dataset.select_tasks(tasks)
    is_val = _get_split_mask(dataset, ["val"])
    is_held_out = bool(is_val.any()) and "val" not in train_splits
    duplicates = find_duplicates(dataset, statistics)
    is_leaked = np.zeros_like(is_train)
    if is_held_out:
        is_leaked = _compute_duplicate_mask(is_val, duplicates) & is_train
    # If val duplicates most of the training frames, that is deliberate: keep them, and mark the metrics instead.
    if 2 * is_leaked.sum() > is_train.sum():
        is_held_out = False
        is_leaked = np.zeros_like(is_train)
    _warn_about_duplicates(dataset, duplicates, is_leaked, diagnostics)

    validation = DatasetValidation(
        dataset=dataset,
        statistics=statistics,
        tasks=tasks,
        is_train=is_train & ~is_leaked,
        is_validation=is_val if is_val.any() else is_train,
        is_auto_split=is_auto_split,
        is_held_out=is_held_out,
        duplicates=duplicates,
        split_names=split_names,
    )
    check_contents(validation, diagnostics)
    return validation


def _require_box_class_limit(dataset: Dataset) -> None:
    """Raise FileError if there are more than MAX_BOX_CLASSES box classes."""
    if len(dataset.box_classes) > MAX_BOX_CLASSES:
        problem = f"has boxes of {len(dataset.box_classes):,} classes, over the limit of {MAX_BOX_CLASSES:,}."
        raise FileError(
            dataset.root, problem, "Check that the labels are class names, not object ids or transcriptions."
        )


def _get_split_mask(dataset: Dataset, splits: Collection[str]) -> NDArray[np.bool_]:
    return np.array([sample.split in splits for sample in dataset.samples], bool)


def _compute_duplicate_mask(is_selected: NDArray[np.bool_], duplicates: list[tuple[int, int]]) -> NDArray[np.bool_]:
    """Return the (N,) mask of the frames that are a duplicate of a frame in `is_selected`."""
    is_duplicate = np.zeros_like(is_selected)
    for first_index, second_index in duplicates:
        is_duplicate[first_index] |= is_selected[second_index]
        is_duplicate[second_index] |= is_selected[first_index]
    return is_duplicate


def _warn_about_duplicates(
    dataset: Dataset, duplicates: list[tuple[int, int]], is_excluded: NDArray[np.bool_], diagnostics: Diagnostics
) -> None:
    """Add a warning for each pair in `duplicates`. `is_excluded` is the (N,) mask of frames removed from training."""
    for first_index, second_index in duplicates:
        first = dataset.samples[first_index]
        second = dataset.samples[second_index]
        problem = f"is in both {first.split} and {second.split}."
        if str(first.rgb) != str(second.rgb):
            problem = f"is the same image as {second.rgb}, so it {problem}"
        if is_excluded[first_index] or is_excluded[second_index]:
            consequence = "It is excluded from training."
        else:
            consequence = "It inflates the metrics of a model that is trained on it."
        diagnostics.add_warning(first.rgb, problem, f"{consequence} Keep it in one split.")
