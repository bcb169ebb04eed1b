"""The PyTorch datasets that feed the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset as TorchDataset
from torch.utils.data import default_collate

from depthfuse.config.depth_input import AuxiliaryModality
from depthfuse.config.input_grid import Grid, fit_grid_to_aspect
from depthfuse.structures import Frame
from depthfuse.training.augmentation import (
    AugmentationParams,
    TrainingSample,
    add_instance_map,
    build_sample,
    get_full_view,
    sample_random_view,
)
from depthfuse.training.object_pasting import paste_objects
from depthfuse.training.stage import StageConfig

_FULL_VIEW_PROBABILITY = 0.25
_PASTE_SOURCE_COUNT = 3  # the frames that are read for their objects
_VARIABLE_LENGTH_KEYS = ("boxes", "proposals")


@lru_cache(maxsize=2)
def _shuffle_epoch(seed: int, epoch: int, frame_count: int) -> NDArray[np.int64]:
    """Return the order of the frames in one epoch."""
    return np.random.default_rng([seed, epoch]).permutation(frame_count)


class TrainingDataset(TorchDataset[Mapping[str, Any]], ABC):
    """An unbounded sequence of shuffled epochs, so that every batch is full.

    An item depends only on its index and the seed, so a resumed run can start at any index.
    """

    def __init__(self, stage: StageConfig, seed: int, per_frame_grids: bool) -> None:
        """With `per_frame_grids`, each frame has the grid that `predict` would select, and batches are not stacked."""
        self.stage = stage
        self.seed = seed
        self._per_frame_grids = per_frame_grids

    def __len__(self) -> int:
        return 2**31 - 1

    @abstractmethod
    def __getitem__(self, index: int) -> Mapping[str, Any]: ...

    @property
    def cached_view_count(self) -> int:
        """The number of views in the feature cache, over all frames."""
        return 0

    @property
    def supports_workers(self) -> bool:
        """Whether items can be loaded in other processes."""
        return False

    def collate(self, samples: list[Mapping[str, Any]]) -> dict[str, Any]:
        """Return a batch: stacked tensors, and lists for boxes and proposals; or {"samples": `samples`}."""
        if self._per_frame_grids:
            return {"samples": samples}
        batch = {key: [sample[key] for sample in samples] for key in samples[0]}
        return {key: items if key in _VARIABLE_LENGTH_KEYS else default_collate(items) for key, items in batch.items()}

    def locate_item(self, index: int, frame_count: int) -> tuple[int, int]:
        """Return the epoch of the item at `index`, and its frame's index among the `frame_count` of each epoch."""
        epoch, position = divmod(index, frame_count)
        return epoch, int(_shuffle_epoch(self.seed, epoch, frame_count)[position])

    def read_frame(self, frame_index: int) -> Frame:
        """Return one training frame with its estimated depth and proposals."""
        dataset = self.stage.data.train
        return self.stage.frame_loader.read_frame(dataset, dataset.samples[frame_index])

    def build_view(
        self, frame: Frame, view: AugmentationParams, grid: Grid, rng: np.random.Generator
    ) -> TrainingSample:
        """Return the sample for `view` of `frame`. A view with color jitter may also get other frames' objects."""
        stage = self.stage
        if stage.pastes_objects and view.color_jitter is not None and rng.random() < stage.recipe.paste_probability:
            source_indices = rng.integers(stage.data.frame_count, size=_PASTE_SOURCE_COUNT).tolist()
            frame = paste_objects(frame, [self.read_frame(index) for index in source_indices], rng)
        is_flow = isinstance(stage.depth_input, AuxiliaryModality) and stage.depth_input.modality == "flow"
        sample = build_sample(frame, view, grid, stage.recipe.grid_spec, is_flow)
        if "instance" in stage.data.tasks:
            add_instance_map(sample, frame, view)
        stage.recipe.augment_sample(stage, sample, frame, view, rng)
        return sample

    def select_grid(self, frame: Frame) -> Grid:
        """Return the input grid for `frame`."""
        return fit_grid_to_aspect(self.stage.grid, frame.aspect_ratio) if self._per_frame_grids else self.stage.grid


class OnlineDataset(TrainingDataset):
    """Yields a newly augmented view of a frame for each item (`mode=live`)."""

    def __init__(
        self, stage: StageConfig, seed: int, *, crop: Grid | None = None, per_frame_grids: bool = False
    ) -> None:
        """`crop` is the size of a sample in cells, if it is smaller than the stage's grid."""
        super().__init__(stage, seed, per_frame_grids)
        self._crop = crop

    @property
    def supports_workers(self) -> bool:
        return not self.stage.frame_loader.computes_inputs  # estimators and proposal networks cannot be forked

    def __getitem__(self, index: int) -> TrainingSample:
        recipe = self.stage.recipe
        _, frame_index = self.locate_item(index, self.stage.data.frame_count)
        frame = self.read_frame(frame_index)
        rng = np.random.default_rng([self.seed, index, 0])
        grid = self.select_grid(frame)
        crop = self._crop or grid
        if rng.random() < _FULL_VIEW_PROBABILITY and crop == grid:
            view = get_full_view(frame.rgb.shape, grid, flip=bool(rng.random() < 0.5))
        else:
            view = sample_random_view(frame.rgb.shape, grid, recipe.max_zoom, rng, crop)
        return self.build_view(frame, view, crop, rng)
