"""The training and validation frames of a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from depthfuse.datasets.dataset import Dataset, Sample
from depthfuse.datasets.validation.statistics import DatasetStatistics
from depthfuse.options.choices import Task
from depthfuse.structures import Category


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    """A validated dataset, divided into training and validation frames."""

    tasks: tuple[Task, ...]
    train: Dataset
    statistics: DatasetStatistics  # of `train`
    validation: Dataset  # the training frames if there is no val split
    is_held_out: bool  # whether no weights were trained on `validation`
    box_only_classes: tuple[str, ...] = ()  # with the task instance: the classes of which no object has a mask
    split_names: tuple[str, ...] = ()  # all splits of the dataset
    auto_split_datasets: tuple[Dataset, ...] = ()  # all frames of each dataset whose split was generated

    @property
    def frame_count(self) -> int:
        """The number of training frames."""
        return len(self.train.samples)

    @property
    def mask_classes(self) -> tuple[Category, ...]:
        """The classes of the task segment, or none if it is not trained."""
        return (self.train.mask_classes or ()) if "segment" in self.tasks else ()

    @property
    def box_classes(self) -> tuple[Category, ...]:
        """The classes of the task detect, or none if it is not trained."""
        return self.train.box_classes if "detect" in self.tasks else ()

    def filter_train(self, predicate: Callable[[Sample], bool]) -> Self:
        """Return a copy with only the training frames for which `predicate` is true."""
        is_selected = np.array([predicate(sample) for sample in self.train.samples])
        samples = [self.train.samples[index] for index in np.flatnonzero(is_selected)]
        return replace(self, train=self.train.with_samples(samples), statistics=self.statistics.select(is_selected))

    def build_record(self, inherited_digests: Sequence[str]) -> dict[str, Any]:
        """Return the entry `data` of config.json. `inherited_digests` are added to those of the training frames."""
        depth_range_m = median_depth_m = None
        if self.statistics.depth_summary is not None:
            min_depth_m, median_depth_m, max_depth_m = (round(value, 3) for value in self.statistics.depth_summary)
            depth_range_m = [min_depth_m, max_depth_m]
        return {
            "name": self.train.root.resolve().name,
            "splits": list(dict.fromkeys(sample.split for sample in self.train.samples)),
            "frames": self.frame_count,
            "depth_unit": " and ".join(self.statistics.depth_units) or None,
            "depth_range_m": depth_range_m,
            "median_depth_m": median_depth_m,
            "focal_length": self.statistics.focal_length,
            "frame_digests": " ".join(dict.fromkeys([*self.train.compute_content_digests(), *inherited_digests])),
        }
