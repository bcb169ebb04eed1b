"""The API function `evaluate`, which runs a model through the same path as `predict`."""

import json
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, get_args

from depthfuse.concurrency import map_ordered
from depthfuse.config.input_paths import find_input_paths
from depthfuse.config.model_store import SavedModel
from depthfuse.datasets.dataset import Dataset
from depthfuse.datasets.provenance import count_model_labels
from depthfuse.datasets.validation.statistics import sample_evenly
from depthfuse.errors import DepthfuseError, require_choice, require_positive
from depthfuse.evaluation.class_mapping import find_absent_box_indices
from depthfuse.evaluation.evaluation_data import open_evaluation_data
from depthfuse.evaluation.evaluator import Evaluator, allocate_evaluation_threads
from depthfuse.evaluation.lighting import apply_lighting, reject_precomputed_inputs
from depthfuse.inference.depth_unit_check import SAMPLE_FRAME_COUNT
from depthfuse.inference.inference_result import InferenceResult
from depthfuse.inference.predictor import Model, ModelOptions, find_saved_model
from depthfuse.io.depth_statistics import compute_median_depth
from depthfuse.io.depth_units import format_unit_report
from depthfuse.io.files import create_output_directory
from depthfuse.options.choices import REPORT_FILE, DepthRegion, Lighting
from depthfuse.options.commands import EvaluateOptions
from depthfuse.options.declaration import expand_options
from depthfuse.progress import log, track_progress
from depthfuse.reports.evaluation_report import EvaluationDetails, write_evaluation_report
from depthfuse.reports.precision_recall_plot import plot_precision_recall
from depthfuse.structures import Frame

_FrameResult = tuple[Frame, InferenceResult]


@expand_options(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> dict[str, Any]:
    """Evaluate a model on one split of a dataset.

    With `out` or `page`, it also writes the report, scores.json and the precision-recall curves. Without
    either, it writes no files. A loaded `Model` keeps its own device, threads and precision.

    Returns:
        The scores as fractions, and `rmse` in meters. A score that the model or the data does not support is None.
    """
    require_choice("--depth-region", options.depth_region, get_args(DepthRegion))
    require_choice("--lighting", options.lighting, get_args(Lighting))
    require_positive("--threads", options.threads)
    saved = find_saved_model(options.model, options)
    architecture = saved.config.architecture
    has_precomputed_inputs = architecture.uses_precomputed_depth or architecture.modality == "flow"
    reject_precomputed_inputs(
        [options.lighting], has_precomputed_inputs=has_precomputed_inputs or options.proposals is not None
    )
    data = open_evaluation_data(saved, options.data, options.split, options)
    dataset = data.dataset
    writes_report = options.page or options.out is not None
    output_context = create_output_directory(options.out, "eval", find_input_paths(options))
    with output_context if writes_report else nullcontext() as output_directory:
        model, worker_count = _load_model(saved, options, len(dataset.samples))
        predictor = _SamplePredictor(model, dataset, options)
        evaluator = Evaluator(model, data.tasks, options.depth_region, options.conf, find_absent_box_indices(dataset))
        results = map_ordered(predictor.predict_sample, range(len(dataset.samples)), worker_count, 2 * worker_count)
        _accumulate_results(evaluator, model, dataset, results)
        scores = describe_conditions(model, dataset, data.split, options.lighting) | evaluator.compute_metrics()
        if "segment" in data.tasks and scores["miou"] is None:
            raise DepthfuseError(
                f"The masks of {data.split} in {options.data} contain no pixel of the model's classes. Check --void."
            )
        if output_directory is not None:
            details = evaluator.build_details(model, predictor.read_frame, predictor.run_inference)
            model_name = (saved.export_path or saved.directory.resolve()).name
            _write_results(output_directory, f"{model_name} on {dataset.root.resolve().name}", scores, details)
            log.info("Report, with the worst frames: %s", output_directory / REPORT_FILE)
    return scores


def describe_conditions(model: Model, dataset: Dataset, split: str, lighting: Lighting = "original") -> dict[str, Any]:
    """Return the entries of the scores that say under which conditions they were measured."""
    is_held_out = not dataset.contains_any_digest(model.frame_digests)
    return {
        "split": split,
        "lighting": lighting,
        "held_out": is_held_out,
        "precision": model.precision,
        "model_labelled": count_model_labels(dataset.samples),
    }


def _load_model(saved: SavedModel, options: EvaluateOptions, frame_count: int) -> tuple[Model, int]:
    """Return the model, and the number of frames to process concurrently."""
    if isinstance(options.model, Model):
        return options.model, 1
    worker_count, threads = allocate_evaluation_threads(
        saved, options.device, options.threads, frame_count, options.backend
    )
    return Model(saved, ModelOptions.from_options(options, threads=threads, use_cache=True)), worker_count


def _read_depth_frames(dataset: Dataset) -> Iterator[Frame]:
    """Yield an even sample of the frames that have depth, on which an assumed unit is validated."""
    samples = [sample for sample in dataset.samples if sample.depth is not None]
    return map(dataset.read, sample_evenly(samples, SAMPLE_FRAME_COUNT))


class _SamplePredictor:
    """Reads and predicts the frames of `dataset`. Assumptions about depth are validated on the original images."""

    def __init__(self, model: Model, dataset: Dataset, options: EvaluateOptions) -> None:
        self._model = model
        self._dataset = dataset
        self._options = options
        self._unit_validator = model.create_unit_validator(partial(_read_depth_frames, dataset))

    def predict_sample(self, index: int) -> _FrameResult:
        """Return the frame of the sample at `index`, and its result."""
        frame = self.read_frame(index)
        return frame, self.run_inference(frame)

    def read_frame(self, index: int) -> Frame:
        """Return the frame of the sample at `index`, under the requested lighting."""
        frame = self._dataset.read(self._dataset.samples[index])
        if self._options.lighting != "original":
            self._model.validate_depth(frame, self._unit_validator, self._options.size)
        return apply_lighting(frame, self._options.lighting)

    def run_inference(self, frame: Frame) -> InferenceResult:
        """Return the result for a frame from `read_frame`."""
        if self._options.lighting != "original":
            frame = replace(frame, is_unit_assumed=False, is_alignment_assumed=False)
        return self._model.run_inference(frame, self._options.size, self._options.depth_source, self._unit_validator)


def _accumulate_results(
    evaluator: Evaluator, model: Model, dataset: Dataset, frame_results: Iterator[_FrameResult]
) -> None:
    """Pass all results to `evaluator`, and log the depth unit and the median depth of the frames."""
    depth_units = set()
    median_depths_m = []
    is_unit_assumed = False
    for frame_index, (frame, result) in enumerate(track_progress(frame_results, len(dataset.samples), "Scoring")):
        evaluator.update(model, frame, result, frame_index)
        if frame.depth_m is None or frame.depth_unit is None:
            continue
        depth_units.add(frame.depth_unit)
        is_unit_assumed |= frame.is_unit_assumed
        if (frame_median_m := compute_median_depth(frame.depth_m)) is not None:
            median_depths_m.append(frame_median_m)
    if depth_units:
        median_m = median(median_depths_m) if median_depths_m else None
        log.info(format_unit_report(depth_units, not is_unit_assumed, median_m))


def _write_results(output_directory: Path, title: str, scores: dict[str, Any], details: EvaluationDetails) -> None:
    """Write scores.json, the HTML report and, for a detector, the precision-recall curves."""
    (output_directory / "scores.json").write_text(json.dumps(scores, indent=2) + "\n", encoding="utf-8")
    write_evaluation_report(output_directory / REPORT_FILE, title, scores, details)
    if details.curves["classes"]:
        (output_directory / "precision_recall.json").write_text(json.dumps(details.curves) + "\n", encoding="utf-8")
        plot_precision_recall(output_directory / "precision_recall.png", {"model": details.curves})
