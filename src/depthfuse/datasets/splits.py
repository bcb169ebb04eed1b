"""Generates a train/val split for a dataset that has none, and saves and restores it."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from depthfuse.datasets.dataset import Dataset
from depthfuse.datasets.validation.statistics import DatasetStatistics
from depthfuse.io.file_pairing import get_natural_sort_key, get_original_name, get_stem, strip_export_suffix
from depthfuse.io.files import read_lines

SPLIT_DIRECTORY = "split"

_VAL_FRACTION = 0.2
_MIN_BLOCK_COUNT = 5  # of distinct frames, or of sequences, so that one of them is at most _VAL_FRACTION
_BLOCK_COUNTS = (5, 10, 20, 40)  # with fewer blocks, fewer val frames are adjacent to a training frame
_TRIAL_COUNT = 100
_HASH_PREFIX_LENGTH = 8  # Label Studio prepends a hash of this length to file names


class _ClassOccurrences(NamedTuple):
    """The (M,) frame indices and (M,) class indices of all occurrences of a class in a frame."""

    frame_indices: NDArray
    class_indices: NDArray


class _SplitCost(NamedTuple):
    """The defects of a split, in decreasing order of priority, so that the best split compares lowest."""

    is_unbalanced: bool  # whether val's size differs from the target by more than 50%
    missing_train_class_count: int
    missing_val_class_count: int


class _SplitCandidate(NamedTuple):
    """A split's cost, and the (N,) mask of its val frames."""

    cost: _SplitCost
    is_val: NDArray[np.bool_]


def generate_split(dataset: Dataset, statistics: DatasetStatistics) -> Dataset:
    """Assign a fifth of the samples to val, as sequences or contiguous blocks, and the others to train.

    Where possible, every class occurs in both splits. The random seed is fixed, so that runs with different seeds
    are evaluated on the same frames.
    """
    names = [dataset.get_relative_name(sample) for sample in dataset.samples]
    ranks = _compute_temporal_ranks(names)
    rank_count = ranks.max(initial=0) + 1
    if rank_count < _MIN_BLOCK_COUNT:
        return _assign_splits(dataset, [False] * len(names))

    # A partition is the (N,) block index of each frame. Among equally good ones, the first is selected.
    partitions = [ranks * min(block_count, rank_count) // rank_count for block_count in _BLOCK_COUNTS]
    directories, sequence_ids = np.unique([name.rpartition("/")[0] for name in names], return_inverse=True)
    if len(directories) >= _MIN_BLOCK_COUNT:
        partitions.insert(0, sequence_ids)
    occurrences = _find_class_occurrences(dataset, statistics)
    candidates = (_search_val_blocks(block_indices, occurrences) for block_indices in partitions)
    return _assign_splits(dataset, min(candidates, key=lambda candidate: candidate.cost).is_val)


def save_split(dataset: Dataset, run_directory: Path, dataset_number: int = 1) -> None:
    """Write the splits as lists that are also valid in a dataset's directory. A run numbers its datasets from 1."""
    directory = run_directory / (SPLIT_DIRECTORY if dataset_number == 1 else f"{SPLIT_DIRECTORY}-{dataset_number}")
    directory.mkdir(exist_ok=True)
    for split in dataset.splits:
        lines = (f"{dataset.get_relative_name(sample)}\n" for sample in dataset.samples if sample.split == split)
        (directory / f"{split}.txt").write_text("".join(lines), encoding="utf-8", errors="replace")


def apply_saved_split(dataset: Dataset, run_directory: Path, training_digests: Collection[str]) -> Dataset | None:
    """Return `dataset` with the val split that a run saved and all other samples in train, or None if none matches.

    If several match, the first whose val frames are not in `training_digests` is preferred.
    """
    paths = [
        *run_directory.glob(f"{SPLIT_DIRECTORY}/val.txt"),
        *sorted(run_directory.glob(f"{SPLIT_DIRECTORY}-*/val.txt")),
    ]
    candidates = []
    for path in paths:
        val_names = {line for _, line in read_lines(path)}
        is_val = [dataset.get_relative_name(sample) in val_names for sample in dataset.samples]
        if any(is_val):
            candidates.append(_assign_splits(dataset, is_val))
    for candidate in candidates:
        if not candidate.select_splits(["val"]).contains_any_digest(training_digests):
            return candidate
    return candidates[0] if candidates else None


def _assign_splits(dataset: Dataset, is_val: Iterable[bool]) -> Dataset:
    """Return `dataset` with each sample in val if its entry of `is_val` is true, and otherwise in train."""
    return dataset.with_samples(
        replace(sample, split="val" if is_val_sample else "train")
        for sample, is_val_sample in zip(dataset.samples, is_val, strict=True)
    )


def _compute_temporal_ranks(relative_names: list[str]) -> NDArray:
    """Return each frame's rank in the natural order of the names before export. Augmented copies share a rank."""
    paths = [name.rpartition("/") for name in relative_names]
    # A prefix is not a hash if many names share it, or if it has only digits.
    prefixes = {file_name[:_HASH_PREFIX_LENGTH] for _, _, file_name in paths}
    has_hash_prefixes = 2 * sum(not prefix.isdigit() for prefix in prefixes) > len(paths)
    restore_name = get_original_name if has_hash_prefixes else strip_export_suffix
    keys = [
        get_natural_sort_key(f"{directory}/{restore_name(get_stem(file_name))}") for directory, _, file_name in paths
    ]
    rank_by_key = {key: rank for rank, key in enumerate(sorted(set(keys)))}
    return np.array([rank_by_key[key] for key in keys])


def _find_class_occurrences(dataset: Dataset, statistics: DatasetStatistics) -> _ClassOccurrences:
    """Return which classes each frame contains. A mask class and a box class are distinct, whatever their names."""
    pixels = statistics.pixels[dataset.class_index_by_value[statistics.pixels["value"]] >= 0]
    boxes = statistics.object_sizes.boxes
    class_keys = np.concatenate([pixels["value"], -1 - boxes["label"].astype(np.int32)])
    _, class_indices = np.unique(class_keys, return_inverse=True)
    return _ClassOccurrences(np.concatenate([pixels["frame"], boxes["frame"].astype(np.int32)]), class_indices)


def _search_val_blocks(block_indices: NDArray, occurrences: _ClassOccurrences) -> _SplitCandidate:
    """Return the best of _TRIAL_COUNT random selections of blocks, given the (N,) block index of each frame."""
    block_sizes = np.bincount(block_indices)
    class_count = occurrences.class_indices.max(initial=-1) + 1
    has_class = np.zeros((len(block_sizes), class_count), bool)
    has_class[block_indices[occurrences.frame_indices], occurrences.class_indices] = True
    target_size = _VAL_FRACTION * len(block_indices)

    rng = np.random.default_rng(0)
    trials = []
    for _ in range(_TRIAL_COUNT):
        order = rng.permutation(len(block_sizes))
        val_block_count = np.abs(block_sizes[order].cumsum() - target_size).argmin() + 1
        is_val_block = np.zeros(len(block_sizes), bool)
        is_val_block[order[:val_block_count]] = True
        cost = _SplitCost(
            is_unbalanced=not 0.5 * target_size <= block_sizes[is_val_block].sum() <= 1.5 * target_size,
            missing_train_class_count=int((~has_class[~is_val_block].any(0)).sum()),
            missing_val_class_count=int((~has_class[is_val_block].any(0)).sum()),
        )
        trials.append((cost, is_val_block))
    cost, is_val_block = min(trials, key=lambda trial: trial[0])
    return _SplitCandidate(cost, is_val_block[block_indices])
