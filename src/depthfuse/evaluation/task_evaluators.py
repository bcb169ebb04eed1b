"""One evaluator per task. Each connects that task's output and annotations to its metrics."""

from collections.abc import Sequence
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from depthfuse.datasets.builtin import cityscapes
from depthfuse.errors import DepthfuseError
from depthfuse.inference.geometry.box_segmentation import Segment, segment_box
from depthfuse.inference.object_geometry import measure_segments
from depthfuse.metrics.depth import DepthMetrics
from depthfuse.metrics.detection import DetectionMetrics
from depthfuse.metrics.distance_bins import DistanceBinnedMetrics
from depthfuse.metrics.instance import InstanceMetrics
from depthfuse.metrics.segmentation import CITYSCAPES_KEYS, ConfusionMatrix
from depthfuse.options.choices import DEFAULT_CONF, DepthRegion
from depthfuse.structures import BoxAnnotations, DepthMap, Detections, Frame, Mask

# NYUv2's published depth results use the crop of Eigen et al., up to 10 m.
_NYU_SHAPE = (480, 640)
_NYU_CROP = np.s_[45:471, 41:601]
_NYU_MAX_DEPTH_M = 10


class TaskEvaluator(Protocol):
    """Accumulates one task's metrics over frames."""

    def update(self, frame: Frame, output: Any, by_distance: DistanceBinnedMetrics) -> float | None:
        """Add a frame and its `output`, and return its score from 0 to 1, or None if it is not annotated."""

    def merge(self, other: Self) -> None:
        """Add the frames of `other`."""

    def compute_metrics(self) -> dict[str, Any]:
        """Return this task's entries of the scores. Without frames, their values are empty or None."""


class SegmentationEvaluator:
    """The `TaskEvaluator` of the task segment."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self.confusion = ConfusionMatrix(class_names)

    def update(self, frame: Frame, output: Mask, by_distance: DistanceBinnedMetrics) -> float | None:
        if frame.mask is None:
            return None
        pixel_accuracy = self.confusion.update(output, frame.mask)
        if frame.depth_m is not None:
            by_distance.update_mask(output, frame.mask, frame.depth_m)
        return pixel_accuracy

    def merge(self, other: Self) -> None:
        self.confusion.merge(other.confusion)

    def compute_metrics(self) -> dict[str, Any]:
        metrics = self.confusion.compute() | dict.fromkeys(CITYSCAPES_KEYS)
        if set(self.confusion.class_names) == set(cityscapes.CLASSES.values()):
            metrics |= self.confusion.compute_cityscapes_metrics(cityscapes.CATEGORIES)
        return metrics


class DetectionEvaluator:
    """The `TaskEvaluator` of the task detect."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self.metrics = DetectionMetrics(class_names)

    def update(self, frame: Frame, output: Detections, by_distance: DistanceBinnedMetrics) -> float | None:
        if frame.boxes is None:
            return None
        matches = self.metrics.update(output, frame.boxes)
        # A depth limit must not move an object to the distance of its remaining pixels.
        depth_m = frame.sensor_depth_m
        if depth_m is None:
            return matches.score
        distances_m = _measure_distances(frame.boxes, depth_m)
        has_distance = (distances_m > 0) & ~frame.boxes.is_crowd
        by_distance.update_objects(distances_m[has_distance].tolist(), matches.matched_scores[has_distance])
        return matches.score

    def merge(self, other: Self) -> None:
        self.metrics.merge(other.metrics)

    def compute_metrics(self) -> dict[str, Any]:
        return self.metrics.compute_best_threshold() | self.metrics.compute()

    def select_threshold(self) -> float:
        """Return the suggested confidence threshold, or the default if there is none."""
        suggested_conf = self.metrics.compute_best_threshold()["suggested_conf"]
        return DEFAULT_CONF if suggested_conf is None else suggested_conf


class InstanceEvaluator:
    """The `TaskEvaluator` of the task instance."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self.metrics = InstanceMetrics(class_names)

    def update(self, frame: Frame, output: Detections, by_distance: DistanceBinnedMetrics) -> float | None:
        return None if frame.boxes is None else self.metrics.update(output, frame.boxes)

    def merge(self, other: Self) -> None:
        self.metrics.merge(other.metrics)

    def compute_metrics(self) -> dict[str, Any]:
        return self.metrics.compute()


class DepthEvaluator:
    """The `TaskEvaluator` of the task depth."""

    def __init__(self, region: DepthRegion) -> None:
        self.metrics = DepthMetrics()
        self._region = region

    def update(self, frame: Frame, output: DepthMap, by_distance: DistanceBinnedMetrics) -> float | None:
        if frame.depth_m is None:
            return None
        target_m = _restrict_to_nyu_region(frame.depth_m, frame.name) if self._region == "nyu" else frame.depth_m
        delta1 = self.metrics.update(output, target_m)
        by_distance.update_depth(output, target_m)
        return delta1

    def merge(self, other: Self) -> None:
        self.metrics.merge(other.metrics)

    def compute_metrics(self) -> dict[str, Any]:
        return self.metrics.compute()


def _measure_distances(targets: BoxAnnotations, depth_m: DepthMap) -> NDArray:
    """Return the (N,) distances in meters, from each target's instance mask or else its box. 0 means unknown."""
    boxes = targets.boxes_xyxy.tolist()
    segments = [
        segment_box(box, depth_m) if mask is None else Segment(mask)
        for box, mask in zip(boxes, targets.list_masks(), strict=True)
    ]
    return np.array([geometry.distance_m or 0 for geometry in measure_segments(segments, depth_m)])


def _restrict_to_nyu_region(depth_m: DepthMap, frame_name: str) -> DepthMap:
    """Return `depth_m` with 0 outside NYUv2's standard crop and range."""
    if depth_m.shape != _NYU_SHAPE:
        raise DepthfuseError(f"{frame_name} is not 640x480, which --depth-region nyu requires. Omit that option.")
    cropped_m = np.zeros_like(depth_m)
    cropped_m[_NYU_CROP] = depth_m[_NYU_CROP]
    cropped_m[cropped_m > _NYU_MAX_DEPTH_M] = 0
    return cropped_m
