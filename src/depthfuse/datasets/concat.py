"""The concatenation of several datasets, for training the task depth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from depthfuse.datasets.dataset import Dataset, Sample
from depthfuse.structures import Frame


@dataclass(frozen=True)
class ConcatDataset(Dataset):
    """The samples of several datasets. Each is read with the settings of its own dataset, such as the depth unit."""

    dataset_by_image: Mapping[str, Dataset] = field(default_factory=dict)

    @classmethod
    def from_datasets(cls, datasets: Sequence[Dataset]) -> Self:
        """Return the concatenation of `datasets`, with the root of the first."""
        return cls(
            root=datasets[0].root,
            layout=" and ".join(dataset.layout for dataset in datasets),
            samples=tuple(sample for dataset in datasets for sample in dataset.samples),
            dataset_by_image={str(sample.rgb): dataset for dataset in datasets for sample in dataset.samples},
        )

    def read(self, sample: Sample) -> Frame:
        """Return the frame of `sample`, as the dataset that it comes from reads it."""
        return self.dataset_by_image[str(sample.rgb)].read(sample)
