"""Training on a few fixed views of each frame, whose frozen features are cached on disk (`mode=cached`)."""

import math
import os
import zlib
from collections.abc import Sequence
from contextlib import closing
from itertools import batched
from typing import Literal, NamedTuple, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from depthfuse.concurrency import map_ordered
from depthfuse.io.disk_cache import DiskCache, compute_digest
from depthfuse.nn.devices import use_thread_count
from depthfuse.progress import log, show_progress
from depthfuse.training import distributed
from depthfuse.training.augmentation import TrainingSample, get_indexed_view
from depthfuse.training.frame_order import order_frames_by_coverage
from depthfuse.training.stage import StageConfig, StageContext
from depthfuse.training.time_budget import CachingTimer
from depthfuse.training.torch_datasets import TrainingDataset

EncodedSample = dict[str, Tensor]

_ENCODER_BATCH_SIZE = 4
_BUFFERED_BATCHES_PER_WORKER = 3  # so that a worker on a contended core does not block the others


class FeatureEncoder(Protocol):
    """The frozen part of a training step, whose result for a view never changes."""

    @property
    def key_prefix(self) -> str:
        """A digest of everything, other than the sample, that the result depends on."""

    @property
    def entry_bytes(self) -> int:
        """The approximate size of one encoded sample."""

    def __call__(self, samples: list[TrainingSample]) -> list[EncodedSample]: ...


class _View(NamedTuple):
    """One deterministic augmentation of a frame."""

    frame_index: int
    view_index: int


class _Batch[T](NamedTuple):
    """One rank's shard of the views that are cached together."""

    keys: list[str]
    uncached_samples: dict[str, T]  # by key


class CachedDataset(TrainingDataset):
    """Yields encoded views from the disk cache. An epoch has one view of each cached frame, in rotation."""

    def __init__(
        self, stage: StageConfig, context: StageContext, encoder: FeatureEncoder, cache_gb: float, per_frame_grids: bool
    ) -> None:
        super().__init__(stage, context.config.seed, per_frame_grids)
        self._encoder = encoder
        self._key_prefix = encoder.key_prefix
        self._cache = DiskCache("features", cache_gb)
        self._known_keys = context.feature_keys
        self._view_keys: list[list[str]] = [[] for _ in range(stage.data.frame_count)]  # by frame, then by view
        self._cached_frames: list[int] = []  # the indices of the frames that have a view

    @property
    def cached_view_count(self) -> int:
        return sum(map(len, self._view_keys))

    @property
    def views_per_frame(self) -> float:
        """The mean number of cached views of a frame."""
        return round(self.cached_view_count / len(self._view_keys), 2)

    def __getitem__(self, index: int) -> EncodedSample:
        epoch, position = self.locate_item(index, len(self._cached_frames))
        frame_index = self._cached_frames[position]
        keys = self._view_keys[frame_index]
        view_index = (epoch + frame_index) % len(keys)
        if entry := self._cache.read(keys[view_index]):
            return {name: torch.from_numpy(array) for name, array in entry.items()}
        # The entry is corrupted, or another run has evicted it.
        sample = self._build_view(frame_index, view_index)
        keys[view_index] = self._compute_key(sample)
        (encoded_sample,) = self._encoder([sample])
        self._cache.write(keys[view_index], encoded_sample)
        return encoded_sample

    def limit_to_disk_budget(self, view_count: int) -> int:
        """Return how many of `view_count` views fit the disk budget, or 0 if not even one per frame does."""
        frame_count = self.stage.data.frame_count
        entry_bytes = self._encoder.entry_bytes
        capacity = distributed.broadcast_object(int(self._cache.budget_bytes // entry_bytes))
        if capacity < frame_count:
            log.warning(
                "The features need %.1f GB of disk, which exceeds the free space or cache_gb.",
                frame_count * entry_bytes / 2**30,
            )
            return 0
        if capacity < view_count:
            log.warning("The disk budget (cache_gb) holds %.1f views of each frame.", capacity / frame_count)
        return min(view_count, capacity)

    def cache_views(self, view_count: int, deadline: float = math.inf, *, is_thread_safe: bool = False) -> None:
        """Cache `view_count` views in passes over the frames, or fewer to leave time for training until `deadline`.

        With a deadline and an encoder that `is_thread_safe`, each thread encodes its own views. Threads that share an
        operator would all wait for the one whose core another process uses.
        """
        has_deadline = deadline < math.inf
        thread_count = torch.get_num_threads()
        uses_workers = has_deadline and is_thread_safe
        worker_count = thread_count if uses_workers else 1
        buffer_size = _BUFFERED_BATCHES_PER_WORKER * worker_count
        batch_size = (1 if uses_workers else _ENCODER_BATCH_SIZE) * distributed.get_world_size()
        batches = list(batched(self._list_views(view_count, has_deadline), batch_size, strict=False))
        timer = CachingTimer(deadline, window_size=2 * buffer_size)
        # Only `_encode_batch` runs in the workers, because frame loaders and disk caches are not thread-safe.
        prepared_batches = map(self._prepare_batch, batches)
        with (
            use_thread_count(thread_count // worker_count),
            closing(map_ordered(self._encode_batch, prepared_batches, worker_count, buffer_size)) as encoded_batches,
            show_progress("Caching") as update_progress,
        ):
            for batch_number, (views, encoded_batch) in enumerate(zip(batches, encoded_batches, strict=True), 1):
                self._store_batch(views, encoded_batch)
                time_fraction = distributed.broadcast_object(timer.record_batch())
                if time_fraction >= 1:
                    break
                update_progress(max(batch_number / len(batches), time_fraction), f"{batch_number * batch_size} views")
        self._cached_frames = [frame_index for frame_index, keys in enumerate(self._view_keys) if keys]

    def _list_views(self, view_count: int, has_deadline: bool) -> list[_View]:
        """Return the first `view_count` views. If the first pass may be incomplete, it is ordered by class coverage."""
        frame_count = self.stage.data.frame_count
        views = [_View(position % frame_count, position // frame_count) for position in range(view_count)]
        if has_deadline or view_count < frame_count:
            views[:frame_count] = [_View(frame_index, 0) for frame_index in order_frames_by_coverage(self.stage.data)]
        return views[:view_count]

    def _prepare_batch(self, views: Sequence[_View]) -> _Batch[TrainingSample]:
        """Return the keys of this rank's shard of `views`, and the samples that are not on disk."""
        batch = _Batch[TrainingSample](keys=[], uncached_samples={})
        for frame_index, view_index in distributed.shard_items(views):
            view_id = self._get_view_id(frame_index, view_index)
            key = self._known_keys.get(view_id)
            if key is None or not self._cache.touch_entry(key):
                sample = self._build_view(frame_index, view_index)
                key = self._known_keys[view_id] = self._compute_key(sample)
                if not self._cache.touch_entry(key):
                    batch.uncached_samples[key] = sample
            batch.keys.append(key)
        return batch

    def _encode_batch(self, batch: _Batch[TrainingSample]) -> _Batch[EncodedSample]:
        """Run the encoder on the uncached samples of `batch`."""
        samples = list(batch.uncached_samples.values())
        encoded_samples = self._encoder(samples) if samples else []
        return _Batch(batch.keys, dict(zip(batch.uncached_samples, encoded_samples, strict=True)))

    def _store_batch(self, views: Sequence[_View], batch: _Batch[EncodedSample]) -> None:
        """Write this rank's `batch` to disk, and record the keys that all ranks have computed for `views`."""
        for key, encoded_sample in batch.uncached_samples.items():
            self._cache.write(key, encoded_sample)
        all_keys = [key for rank_keys in distributed.all_gather_objects(batch.keys) for key in rank_keys]
        for view, key in zip(views, all_keys, strict=True):
            self._view_keys[view.frame_index].append(key)

    def _get_view_id(self, frame_index: int, view_index: int) -> tuple:
        """Return what determines a view's cache key, without reading the frame."""
        stage = self.stage
        estimator = stage.frame_loader.estimator
        return (
            self._key_prefix,
            stage.grid,
            stage.recipe,
            type(stage.depth_input),
            stage.data.tasks,
            estimator.name if estimator else None,
            str(stage.data.train.samples[frame_index].rgb),
            view_index,
        )

    def _build_view(self, frame_index: int, view_index: int) -> TrainingSample:
        """Read a frame, and return its deterministic augmentation number `view_index`."""
        recipe = self.stage.recipe
        frame = self.read_frame(frame_index)
        # Seeded by the file name, so that a frame keeps its views and cache entries when other frames are added.
        seed = zlib.crc32(os.fsencode(self.stage.data.train.samples[frame_index].name))
        grid = self.select_grid(frame)
        view = get_indexed_view(view_index, frame.rgb.shape, grid, recipe.max_zoom, seed)
        return self.build_view(frame, view, grid, np.random.default_rng([seed, view_index, 1]))

    def _compute_key(self, sample: TrainingSample) -> str:
        return compute_digest(cast(EncodedSample, sample), self._key_prefix)


def uses_feature_cache(mode: Literal["auto", "cached", "live"], device: torch.device) -> bool:
    """Return whether a recipe's `mode` selects cached features. "auto" does so on a CPU."""
    return mode == "cached" or (mode == "auto" and device.type == "cpu")


def build_cached_dataset(
    stage: StageConfig,
    context: StageContext,
    encoder: FeatureEncoder,
    *,
    views: int,
    cache_gb: float,
    per_frame_grids: bool = False,
    is_thread_safe: bool = False,
) -> CachedDataset | None:
    """Cache up to `views` views of each frame. A time limit reduces the views, and then the frames.

    Return None if the disk holds less than one view of each frame, or if a resumed stage started without a cache.
    `is_thread_safe` says whether several threads may call `encoder` at once.
    """
    if context.cached_view_count == 0:
        return None
    dataset = CachedDataset(stage, context, encoder, cache_gb, per_frame_grids)
    if context.cached_view_count:  # a resumed stage needs exactly the views that it started with
        dataset.cache_views(context.cached_view_count)
        return dataset

    frame_count = stage.data.frame_count
    if context.step_count:
        epoch_count = math.ceil(context.step_count * stage.recipe.batch_size / frame_count)
        views = min(views, epoch_count)
    view_count = dataset.limit_to_disk_budget(frame_count * views)
    if view_count == 0:
        log.warning("Training with mode=live instead.")
        return None
    dataset.cache_views(view_count, context.deadline, is_thread_safe=is_thread_safe)
    if dataset.cached_view_count < frame_count:
        log.warning(
            "--minutes allows training on %d of the %d frames, selected to cover all classes.",
            dataset.cached_view_count,
            frame_count,
        )
    elif dataset.cached_view_count < view_count:
        log.info("--minutes allows %.1f views of each frame.", dataset.views_per_frame)
    return dataset
