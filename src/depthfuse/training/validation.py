"""Evaluates a model on the validation frames, during training and after it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from depthfuse.concurrency import map_ordered
from depthfuse.config.model_store import SavedModel
from depthfuse.datasets.dataset import Dataset
from depthfuse.datasets.provenance import count_model_labels
from depthfuse.evaluation.evaluator import Evaluator, allocate_evaluation_threads
from depthfuse.inference.backends.pytorch import PytorchBackend
from depthfuse.inference.inference_result import InferenceResult
from depthfuse.inference.predictor import Model, ModelOptions
from depthfuse.metrics.segmentation import compute_mean_ignoring_none
from depthfuse.nn.devices import select_device
from depthfuse.nn.inference_module import InferenceModule
from depthfuse.nn.network import Network
from depthfuse.onnx_graph.template_store import store_templates
from depthfuse.options.choices import Precision
from depthfuse.progress import log, track_progress
from depthfuse.reports.evaluation_report import EvaluationDetails
from depthfuse.structures import Frame
from depthfuse.training import distributed
from depthfuse.training.config import TrainConfig
from depthfuse.training.data import TrainingData
from depthfuse.training.stage import StageConfig, StageContext
from depthfuse.training.time_budget import MIN_VALIDATION_FRAMES, REPORT_TIME_S, ValidationCost

MAX_INT8_LOSS = 0.005  # in each of _PRECISION_METRICS
_PRECISION_METRICS = ("miou", "ap50", "mask_ap50", "delta1")
_MAX_FRAMES = 500


@dataclass(frozen=True)
class ValidationResult:
    """A saved model's scores in the precision that it will predict in."""

    scores: dict[str, Any]
    build_details: Callable[[], EvaluationDetails]  # runs the worst frames again, for the report


def compute_int8_losses(fp32_scores: dict[str, Any], int8_scores: dict[str, Any]) -> dict[str, float]:
    """Return how much each available metric drops from fp32 to int8."""
    keys = [key for key in _PRECISION_METRICS if fp32_scores.get(key) is not None]
    return {key: fp32_scores[key] - int8_scores[key] for key in keys}


def select_precision(int8_losses: dict[str, float]) -> Precision:
    """Return int8 if there are metrics and none drops by more than MAX_INT8_LOSS, and otherwise fp32."""
    return "int8" if int8_losses and max(int8_losses.values()) <= MAX_INT8_LOSS else "fp32"


def validate_model(
    saved: SavedModel, stage: StageConfig, config: TrainConfig, deadline: float
) -> ValidationResult | None:
    """Evaluate `saved` in each precision on the same frames, or in fp32 alone if `deadline` requires it.

    Return None if too few frames fit before `deadline`.
    """
    data = stage.data
    if distributed.broadcast_object(time.monotonic() > deadline - REPORT_TIME_S):
        return None
    models, worker_count = _open_models(saved, stage, config, deadline)
    evaluator_list = _evaluate_models(list(models.values()), data, deadline, worker_count, show_progress=True)
    evaluators = dict(zip(models, evaluator_list, strict=True))
    if evaluators["fp32"].frame_count < min(MIN_VALIDATION_FRAMES, len(data.validation.samples)):
        return None
    scores = {precision: evaluator.compute_metrics() for precision, evaluator in evaluators.items()}
    int8_losses = compute_int8_losses(scores["fp32"], scores["int8"]) if "int8" in scores else {}
    precision = select_precision(int8_losses)
    if "int8" in scores:
        changes = ", ".join(f"{key} {-100 * loss:+z.2f}" for key, loss in int8_losses.items())
        log.info("Predicting in %s. Change in points from fp32 to int8: %s.", precision, changes or "no annotations")
    elif "int8" in saved.config.architecture.precisions:
        log.warning("--minutes leaves no time to check int8, so the model predicts in fp32.")
    conditions = {
        "split": "+".join(dict.fromkeys(sample.split for sample in data.validation.samples)),
        "held_out": data.is_held_out and not data.validation.contains_any_digest(saved.config.frame_digests),
        "precision": precision,
        "model_labelled": count_model_labels(data.validation.samples),
        "int8_loss": int8_losses,
    }
    read_frame = partial(read_validated_frame, data.validation)
    model = models[precision]
    build_details = partial(evaluators[precision].build_details, model, read_frame, model.run_inference)
    return ValidationResult(conditions | scores[precision], build_details)


def measure_validation_cost(stage: StageConfig) -> ValidationCost:
    """Return the expected durations of `validate_model` at the machine's current speed."""
    frame_cost = stage.recipe.estimate_validation_cost(stage.grid)
    return ValidationCost.measure(len(stage.data.validation.samples), frame_cost, stage.recipe.estimate_export_cost())


def _open_models(
    saved: SavedModel, stage: StageConfig, config: TrainConfig, deadline: float
) -> tuple[dict[Precision, Model], int]:
    """Return a model for each precision that can be scored before `deadline`, and the number of frame workers."""
    architecture = saved.config.architecture
    # An exportable model is validated on the CPU, where it predicts by default.
    device = str(select_device(config.device)) if architecture.export_blocker else "cpu"
    frame_count = len(stage.data.validation.samples)
    worker_count, threads = allocate_evaluation_threads(saved, device, config.threads, frame_count)
    options = ModelOptions(
        device=device,
        threads=threads,
        estimator=stage.frame_loader.estimator if architecture.uses_external_estimate else None,
        proposals=config.options.proposals,
        use_cache=True,
    )
    cost = None if deadline == math.inf or architecture.export_blocker else measure_validation_cost(stage)
    if cost and not distributed.broadcast_object(cost.allows_export(deadline - time.monotonic())):
        backend = PytorchBackend.from_saved(saved, config.device, config.threads)
        return {"fp32": Model(saved, options, backend)}, 1
    build_graph_files(saved)
    models: dict[Precision, Model] = {}
    for precision in architecture.precisions:
        has_time = precision == "fp32" or cost is None or cost.allows_quantization(deadline - time.monotonic())
        if not distributed.broadcast_object(has_time):
            break
        models[precision] = Model(saved, replace(options, precision=precision))
    return models, worker_count


def build_graph_files(saved: SavedModel) -> None:
    """Store the model's graph template on rank 0, so that the other ranks do not each trace it too."""
    distributed.run_on_rank_zero(partial(store_templates, saved))


def compute_validation_score(
    network: Network, unsaved: SavedModel, stage: StageConfig, context: StageContext, deadline: float
) -> float | None:
    """Return the mean of mIoU, VOC AP and mask AP50 of a network in training, or None if `deadline` interrupts it."""
    backend = PytorchBackend(InferenceModule(network, unsaved.config.architecture), str(context.device))
    model = Model(unsaved, ModelOptions(estimator=stage.frame_loader.estimator), backend)
    distributed.broadcast_tensors(network.buffers())  # each rank has its own batch norm statistics
    network.eval()
    (evaluator,) = _evaluate_models([model], stage.data, deadline)
    network.train()
    if evaluator.frame_count < min(_MAX_FRAMES, len(stage.data.validation.samples)):
        return None
    scores = evaluator.compute_metrics()
    return compute_mean_ignoring_none([scores["miou"], scores["voc_ap_area"], scores["mask_ap50"]]) or 0.0


def read_validated_frame(dataset: Dataset, index: int) -> Frame:
    """Read a frame whose depth unit was validated before training, so that the new model does not check it again."""
    return replace(dataset.read(dataset.samples[index]), is_unit_assumed=False, is_alignment_assumed=False)


def _evaluate_models(
    models: list[Model], data: TrainingData, deadline: float, worker_count: int = 1, show_progress: bool = False
) -> list[Evaluator]:
    """Run all `models` on the same random sample of validation frames, which the ranks divide between them."""

    def predict_frame(index: int) -> tuple[int, Frame, list[InferenceResult]]:
        frame = read_validated_frame(data.validation, index)
        return index, frame, [model.run_inference(frame) for model in models]

    all_indices = np.random.default_rng(0).permutation(len(data.validation.samples))[:_MAX_FRAMES].tolist()
    indices = distributed.shard_items(all_indices)
    indices_before_deadline = takewhile(lambda _: time.monotonic() <= deadline - REPORT_TIME_S, indices)
    predictions = map_ordered(predict_frame, indices_before_deadline, worker_count, buffer_size=worker_count)
    evaluators = [Evaluator(model, data.tasks) for model in models]
    for index, frame, results in track_progress(predictions, len(indices), "Scoring") if show_progress else predictions:
        for evaluator, model, result in zip(evaluators, models, results, strict=True):
            evaluator.update(model, frame, result, index)
    evaluators_by_model = zip(*distributed.all_gather_objects(evaluators), strict=True)
    return [Evaluator.merge(rank_evaluators) for rank_evaluators in evaluators_by_model]
