"""Accumulates the metrics of all tasks, and finds the frames with the lowest scores."""

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from depthfuse.config.model_store import SavedModel
from depthfuse.evaluation.object_evaluator import ObjectEvaluator
from depthfuse.evaluation.task_evaluators import (
    DepthEvaluator,
    DetectionEvaluator,
    InstanceEvaluator,
    SegmentationEvaluator,
    TaskEvaluator,
)
from depthfuse.inference.backends import ThreadAllocation, allocate_threads
from depthfuse.inference.inference_result import InferenceResult
from depthfuse.inference.postprocessing import Postprocessor
from depthfuse.inference.predictor import Model
from depthfuse.metrics.distance_bins import DistanceBinnedMetrics
from depthfuse.metrics.segmentation import compute_mean_ignoring_none
from depthfuse.options.choices import DEFAULT_CONF, BackendName, ConfidenceThreshold, DepthRegion, Task
from depthfuse.options.groups import ObjectOptions
from depthfuse.reports.evaluation_report import EvaluationDetails, build_frame_preview
from depthfuse.structures import BoxAnnotations, DetectedObject, Detections, Frame

_WORST_FRAME_COUNT = 6


def allocate_evaluation_threads(
    saved: SavedModel, device: str, threads: int | None, frame_count: int, backend: BackendName | None = None
) -> ThreadAllocation:
    """Return `allocate_threads`, with one worker for a model that writes to disk caches, which are not thread-safe."""
    architecture = saved.config.architecture
    writes_caches = architecture.uses_external_estimate or architecture.export_blocker
    return allocate_threads(saved, device, threads, 1 if writes_caches else frame_count, backend)


class Evaluator:
    """Evaluates one model's outputs for `tasks`. Each metric counts the frames that have its annotations.

    The metrics of reported objects are at the score threshold `conf`. Detections of `ignored_box_indices`, the classes
    that the dataset does not annotate, are no false positives. An evaluator is pickled and copied, so its methods take
    the model as an argument.
    """

    def __init__(
        self,
        model: Model,
        tasks: Collection[Task],
        depth_region: DepthRegion = "all",
        conf: ConfidenceThreshold = DEFAULT_CONF,
        ignored_box_indices: Sequence[int] = (),
    ) -> None:
        self._ignored_box_indices = ignored_box_indices
        self._postprocessor = Postprocessor.from_options(model.config, ObjectOptions(conf=conf))
        self._tasks = tasks
        self._mask_classes = tuple(model.mask_classes or ()) if "segment" in tasks else ()
        self._box_classes = tuple(model.box_classes or ()) if "detect" in tasks else ()
        self._segmentation = SegmentationEvaluator(self._mask_classes)
        self._detection = DetectionEvaluator(self._box_classes)
        # All tasks are present, so that the scores always have the same keys, in this order.
        self._task_evaluators: dict[Task, TaskEvaluator] = {
            "instance": InstanceEvaluator(self._box_classes if "instance" in tasks else ()),
            "detect": self._detection,
            "segment": self._segmentation,
            "depth": DepthEvaluator(depth_region),
        }
        self._objects = ObjectEvaluator(self._box_classes, self._mask_classes)
        self._by_distance = DistanceBinnedMetrics(len(self._mask_classes))
        self._worst_frames: list[tuple[float, int]] = []  # (frame score, frame index), ascending
        self._measured_depth_count = 0
        self.frame_count = 0

    def update(self, model: Model, frame: Frame, result: InferenceResult, frame_index: int = 0) -> None:
        """Add one frame. `frame_index` identifies it to `build_details`."""
        self.frame_count += 1
        if result.measured_depth_m is not None:
            self._measured_depth_count += 1
        if "depth" in self._tasks and frame.depth_m is not None:
            result = result.resolve_estimate()
        outputs = result.complete_detections().outputs.copy()
        if self._box_classes and frame.boxes is not None:
            objects = model.build_prediction(frame, result, self._postprocessor).objects or []
            distinct_detections = replace(self._postprocessor, min_score=0).select_detections(result.outputs["detect"])
            self._objects.update(frame, self._remove_ignored_classes(distinct_detections), objects)
            outputs.setdefault("instance", _convert_to_detections(objects))  # for a model without an instance head
            outputs["detect"] = self._remove_ignored_classes(outputs["detect"])
        score_by_task = {
            task: self._task_evaluators[task].update(frame, outputs[task], self._by_distance)
            for task in self._tasks
            if task in outputs
        }
        if len(self._tasks) > 1:
            score_by_task.pop("depth", None)  # it is auxiliary
        frame_score = compute_mean_ignoring_none(list(score_by_task.values()))
        if frame_score is not None:
            self._worst_frames = sorted([*self._worst_frames, (frame_score, frame_index)])[:_WORST_FRAME_COUNT]

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """Return a new evaluator that has seen the frames of all `parts`, in their order."""
        total = copy.deepcopy(parts[0])
        for part in parts[1:]:
            for task, task_evaluator in total._task_evaluators.items():
                task_evaluator.merge(part._task_evaluators[task])
            total._objects.merge(part._objects)
            total._by_distance.merge(part._by_distance)
            total._worst_frames = sorted(total._worst_frames + part._worst_frames)[:_WORST_FRAME_COUNT]
            total._measured_depth_count += part._measured_depth_count
            total.frame_count += part.frame_count
        return total

    def compute_metrics(self) -> dict[str, Any]:
        """Return the scores, with the keys that `depthfuse eval --json` documents."""
        metrics: dict[str, Any] = {"frames": self.frame_count, "frames_with_measured_depth": self._measured_depth_count}
        for task_evaluator in self._task_evaluators.values():
            metrics |= task_evaluator.compute_metrics()
        metrics["conf"] = self._postprocessor.min_score if self._box_classes else None
        metrics |= self._objects.compute_metrics()
        metrics["by_distance"] = self._by_distance.compute(self._detection.select_threshold())
        return metrics

    def build_details(
        self, model: Model, read_frame: Callable[[int], Frame], run_inference: Callable[[Frame], InferenceResult]
    ) -> EvaluationDetails:
        """Return the data for a report. The worst frames are read and predicted again instead of being stored."""
        previews = []
        for score, frame_index in self._worst_frames:
            target = read_frame(frame_index)
            predicted = self._build_predicted_frame(model, target, run_inference(target))
            previews.append(build_frame_preview(target, predicted, score, self._mask_classes, self._box_classes))
        return EvaluationDetails(
            mask_classes=self._mask_classes,
            box_classes=self._box_classes,
            confusion=self._segmentation.confusion.counts,
            box_confusion=self._objects.confusion.compute(),
            curves=self._detection.metrics.compute_curves(),
            worst_frames=previews,
        )

    def _remove_ignored_classes(self, detections: Detections) -> Detections:
        is_scored = np.isin(detections.class_indices, self._ignored_box_indices, invert=True)
        return detections.select(np.flatnonzero(is_scored).tolist())

    def _build_predicted_frame(self, model: Model, target: Frame, result: InferenceResult) -> Frame:
        """Return the outputs of the evaluated tasks as annotations of the image of `target`."""
        boxes = None
        if self._box_classes:
            postprocessor = replace(self._postprocessor, min_score=self._detection.select_threshold())
            detections = _convert_to_detections(model.build_prediction(target, result, postprocessor).objects or [])
            is_crowd = np.zeros(len(detections.scores), bool)
            masks = detections.masks if "instance" in self._tasks else None
            boxes = BoxAnnotations(detections.boxes_xyxy, detections.class_indices, is_crowd, masks)
        return Frame(
            target.rgb,
            depth_m=result.resolve_estimate().outputs.get("depth") if "depth" in self._tasks else None,
            mask=result.outputs.get("segment") if self._mask_classes else None,
            boxes=boxes,
        )


def _convert_to_detections(objects: Sequence[DetectedObject]) -> Detections:
    """Return the boxes, classes, scores and masks of `objects`."""
    return Detections(
        np.array([item.box for item in objects], np.float32).reshape(-1, 4),
        np.array([item.class_index for item in objects], np.int64),
        np.array([item.score for item in objects], np.float32),
        tuple(item.mask for item in objects),
    )
