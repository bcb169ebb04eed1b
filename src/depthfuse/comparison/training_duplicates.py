"""Finds the copies of training images among the frames on which `compare` scores its models."""

from dataclasses import replace

import numpy as np

from depthfuse.datasets.dataset import Dataset, Sample
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.validation.duplicates import find_duplicates
from depthfuse.datasets.validation.scan import compute_statistics
from depthfuse.datasets.validation.statistics import DatasetStatistics


def find_training_duplicates(
    scored: Dataset, train: Dataset, train_statistics: DatasetStatistics, threads: int | None
) -> set[int]:
    """Return the indices of the `scored` samples whose image is in `train`, even renamed, resized or recompressed."""
    scored_images = scored.with_samples(Sample("scored", sample.rgb) for sample in scored.samples)
    train_samples = [Sample("train", sample.rgb) for sample in train.samples]
    scored_statistics = compute_statistics(scored_images, Diagnostics(), threads)
    statistics = replace(
        scored_statistics,
        frames=np.concatenate([scored_statistics.frames, train_statistics.frames]),
        thumbnails=np.concatenate([scored_statistics.thumbnails, train_statistics.thumbnails]),
    )
    pairs = find_duplicates(scored.with_samples([*scored_images.samples, *train_samples]), statistics)
    indices = {scored_index for scored_index, _ in pairs}

    # The search by thumbnail can miss an exact copy among the many similar frames of a fixed camera.
    train_digests = set(train.compute_content_digests())
    return indices | {index for index, digest in enumerate(scored.compute_content_digests()) if digest in train_digests}
