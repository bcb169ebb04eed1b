"""Measures the accuracy and the speed of the models that `compare` has trained."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from depthfuse.comparison.statistics import JackknifeScores
from depthfuse.comparison.training_duplicates import find_training_duplicates
from depthfuse.comparison.variants import Variant
from depthfuse.config.model_store import SavedModel, find_model
from depthfuse.config.shareable_model import write_shareable_model
from depthfuse.datasets.dataset import Dataset
from depthfuse.evaluation.evaluate import describe_conditions
from depthfuse.evaluation.evaluation_data import open_evaluation_data
from depthfuse.evaluation.evaluator import Evaluator
from depthfuse.evaluation.lighting import apply_lighting
from depthfuse.inference.backends import open_backend
from depthfuse.inference.postprocessing import Postprocessor
from depthfuse.inference.predictor import Model, ModelOptions
from depthfuse.io.file_pairing import get_natural_sort_key
from depthfuse.nn.devices import disable_malloc_trim, select_device
from depthfuse.options.choices import Lighting, Task
from depthfuse.progress import track_progress
from depthfuse.reports.evaluation_report import EvaluationDetails
from depthfuse.training.history import HISTORY_FILE
from depthfuse.training.pipeline import attach_scores
from depthfuse.training.validation import read_validated_frame

_MAX_JACKKNIFE_GROUPS = 40
_TIMED_FRAME_COUNT = 9


@dataclass(frozen=True)
class EvaluatedRun:
    """One variant's model for one seed, with its scores."""

    saved: SavedModel
    scores: dict[Lighting, JackknifeScores]  # for "original", and then for each simulated lighting
    details: EvaluationDetails | None  # only for the first seed
    dataset: Dataset  # the evaluated frames
    excluded_count: int  # frames of the split that are not evaluated, because they are copies of training images


@disable_malloc_trim()
def evaluate_run(
    saved: SavedModel, variant: Variant, split: str, lightings: Sequence[Lighting], with_details: bool
) -> EvaluatedRun:
    """Evaluate `saved` on the original images of `split`, and under each of the simulated `lightings`.

    The scores on the original images are written to its config. It runs in PyTorch, to avoid tracing a graph.
    """
    config = variant.config
    estimator = variant.stage.frame_loader.estimator if saved.config.architecture.uses_external_estimate else None
    device = str(select_device(config.device))
    backend = open_backend(saved, device, config.threads, "fp32", "pytorch", use_cache=True)
    model = Model(saved, ModelOptions(estimator=estimator, use_cache=True), backend)
    dataset_options = replace(config.options, task=None)  # the split may lack annotations for a trained task
    data = open_evaluation_data(saved, config.data_paths[0], split, dataset_options)

    training_data = variant.stage.data
    duplicate_indices = find_training_duplicates(
        data.dataset, training_data.train, training_data.statistics, config.threads
    )
    # If the split mostly duplicates the training frames, that is deliberate: keep them, and mark the scores instead.
    keeps_duplicates = 2 * len(duplicate_indices) > len(data.dataset.samples)
    excluded_indices = set() if keeps_duplicates else duplicate_indices
    samples = [sample for index, sample in enumerate(data.dataset.samples) if index not in excluded_indices]

    # Consecutive frames of a recording are correlated, so the jackknife resamples contiguous groups of them.
    samples.sort(key=lambda sample: get_natural_sort_key(str(sample.rgb)))
    dataset = data.dataset.with_samples(samples)
    groups = _evaluate_groups(model, dataset, data.tasks, "original")
    scores: dict[Lighting, JackknifeScores] = {"original": JackknifeScores.from_groups(groups)}
    for lighting in lightings:
        scores[lighting] = JackknifeScores.from_groups(_evaluate_groups(model, dataset, data.tasks, lighting))
    conditions = describe_conditions(model, dataset, data.split)
    if keeps_duplicates:
        conditions["held_out"] = False
    saved = attach_scores(saved, conditions | scores["original"].overall)
    saved.write_config()
    write_shareable_model(saved)
    details = None
    if with_details:
        read_frame = partial(read_validated_frame, dataset)
        details = Evaluator.merge(groups).build_details(model, read_frame, model.run_inference)
    return EvaluatedRun(saved, scores, details, dataset, len(excluded_indices))


def _evaluate_groups(model: Model, dataset: Dataset, tasks: list[Task], lighting: Lighting) -> list[Evaluator]:
    """Return one evaluator for each contiguous group of the frames of `dataset`, under `lighting`."""
    frame_count = len(dataset.samples)
    groups = [Evaluator(model, tasks) for _ in range(min(frame_count, _MAX_JACKKNIFE_GROUPS))]
    for frame_index in track_progress(range(frame_count), frame_count, "Scoring"):
        frame = apply_lighting(read_validated_frame(dataset, frame_index), lighting)
        group = groups[frame_index * len(groups) // frame_count]
        group.update(model, frame, model.run_inference(frame), frame_index)
    return groups


def measure_latencies_ms(variants: list[Variant], runs: list[EvaluatedRun]) -> list[float]:
    """Return the median prediction time of one run per variant, as `load` runs it. The models alternate."""
    models = [_load_for_prediction(run.saved, variant) for variant, run in zip(variants, runs, strict=True)]
    latencies_ms: list[list[float]] = [[] for _ in models]
    for repetition in range(_TIMED_FRAME_COUNT):
        for model, run, model_latencies_ms in zip(models, runs, latencies_ms, strict=True):
            frame = read_validated_frame(run.dataset, repetition % len(run.dataset.samples))
            postprocessor = Postprocessor.from_options(model.config)
            start_time = time.perf_counter()
            model.predict_frame(frame, postprocessor)
            model_latencies_ms.append(1000 * (time.perf_counter() - start_time))
    return [round(median(model_latencies_ms), 2) for model_latencies_ms in latencies_ms]


def sum_training_seconds(saved: SavedModel) -> float:
    """Return the training time of `saved`, including its pretraining stages."""
    pretraining_models = [find_model(path.parent) for path in saved.directory.glob(f"*/{HISTORY_FILE}")]
    return math.fsum(model.config.training["seconds"] for model in (saved, *pretraining_models))


def _load_for_prediction(saved: SavedModel, variant: Variant) -> Model:
    """Return the model without caches. An estimator model is the run's own copy, and precomputed maps are named."""
    config = variant.config
    estimator = config.options.estimator if saved.config.architecture.uses_precomputed_depth else None
    return Model(saved, ModelOptions(device=config.device, threads=config.threads, estimator=estimator))
