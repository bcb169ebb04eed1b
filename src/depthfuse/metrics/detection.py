"""Average precision by the rules of COCO and of PASCAL VOC."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from depthfuse.metrics.overlap import Overlaps, compute_box_overlaps
from depthfuse.metrics.segmentation import compute_mean_ignoring_none
from depthfuse.structures import BoxAnnotations, Detections

AP_KEYS = ("ap", "ap50", "voc_ap_11point", "voc_ap_area")
THRESHOLD_KEYS = ("suggested_conf", "precision_at_conf", "recall_at_conf")
SCORE_LEVEL_COUNT = 101  # 0, 0.01, ..., 1

_COCO_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_VOC_IOU_THRESHOLD = 0.5
_RECALL_LEVELS = np.linspace(0, 1, 101)
_SCORE_LEVELS = np.linspace(0, 1, SCORE_LEVEL_COUNT).round(2).astype(np.float32)

# The match status of a detection.
FALSE_POSITIVE = 0
TRUE_POSITIVE = 1
IGNORED = 2
# The statuses at each COCO threshold and then by the VOC rule are packed as the base-3 digits of one integer.
_DIGIT_WEIGHTS = 3 ** np.arange(len(_COCO_IOU_THRESHOLDS) + 1, dtype=np.uint32)
_RECORD_DTYPE = np.dtype([("score", "f4"), ("packed_status", "u4")])


class PrecisionRecallCurves(TypedDict):
    """Interpolated precision by the VOC rule: at each recall level, the maximum at that recall or a higher one."""

    recall: list[float]
    classes: dict[str, list[float]]
    mean: list[float]


class FrameMatches(NamedTuple):
    """The result of matching one frame's detections."""

    score: float  # the AP50 of all classes pooled; without objects, 1 minus the highest false positive's score
    matched_scores: NDArray  # for each target box, the score of the matched detection, or -1


def quantize_scores(scores: NDArray) -> NDArray[np.intp]:
    """Return each score in hundredths, rounded down. A negative score gives -1."""
    return np.searchsorted(_SCORE_LEVELS, scores, "right") - 1


class DetectionMetrics:
    """Accumulates detections, and computes COCO and PASCAL VOC average precision per class.

    Each frame is matched when it is added, so that a detection takes 8 bytes. pycocotools stores every box.
    """

    def __init__(self, class_names: Sequence[str]) -> None:
        self.class_names = class_names
        self._object_counts = np.zeros(len(class_names), int)
        self._record_buffers = [bytearray() for _ in class_names]  # arrays of _RECORD_DTYPE

    def update(self, detections: Detections, targets: BoxAnnotations, overlaps: Overlaps | None = None) -> FrameMatches:
        """Match one frame's detections to its targets, by `overlaps` or else by their boxes, and add them."""
        overlaps = overlaps or compute_box_overlaps(detections.boxes_xyxy, targets.boxes_xyxy)
        is_crowd = targets.is_crowd
        np.add.at(self._object_counts, targets.class_indices[~is_crowd], 1)
        order = np.argsort(-detections.scores, kind="stable")
        class_indices = detections.class_indices[order]

        is_same_class = class_indices[:, None] == targets.class_indices
        coco_iou = overlaps.compute_iou(is_crowd)[order] * is_same_class
        voc_iou = overlaps.compute_iou()[order] * is_same_class
        coco_status = _match_coco(coco_iou, is_crowd)
        voc_status, matched_detections = match_voc(voc_iou, is_difficult=is_crowd)

        records = np.zeros(len(order), _RECORD_DTYPE)
        records["score"] = detections.scores[order]
        records["packed_status"] = np.column_stack([coco_status, voc_status]) @ _DIGIT_WEIGHTS
        for class_index in set(class_indices.tolist()):
            self._record_buffers[class_index] += records[class_indices == class_index].tobytes()

        frame_score = _compute_frame_score(records["score"], voc_status, int(np.count_nonzero(~is_crowd)))
        # An unmatched target has the index -1, which selects the appended value.
        matched_scores = np.append(records["score"], np.float64(-1))[matched_detections]
        return FrameMatches(frame_score, matched_scores)

    def merge(self, other: DetectionMetrics) -> None:
        """Add the frames of `other`."""
        self._object_counts += other._object_counts
        for buffer, other_buffer in zip(self._record_buffers, other._record_buffers, strict=True):
            buffer.extend(other_buffer)

    def compute(self) -> dict[str, Any]:
        """Return the APs per class and their means. A class without objects has None, and is excluded from means."""
        class_metrics: dict[str, dict[str, Any]] = {}
        for name, object_count, buffer in self._list_classes():
            aps = _compute_aps(buffer, object_count) if object_count else dict.fromkeys(AP_KEYS)
            class_metrics[name] = {**aps, "objects": object_count}
        means = {
            key: compute_mean_ignoring_none([metrics[key] for metrics in class_metrics.values()]) for key in AP_KEYS
        }
        return {**means, "box_classes": class_metrics}

    def compute_best_threshold(self) -> dict[str, float | None]:
        """Return the score threshold that maximizes F1 over all classes by the VOC rule, and its precision and recall.

        The threshold is a multiple of 0.01. All values are None if there is no true positive.
        """
        records = np.frombuffer(b"".join(self._record_buffers), _RECORD_DTYPE)
        voc_status = records["packed_status"] // _DIGIT_WEIGHTS[-1]
        score_levels = quantize_scores(records["score"])
        true_positive_counts = _count_at_or_above(score_levels[voc_status == TRUE_POSITIVE])
        false_positive_counts = _count_at_or_above(score_levels[voc_status == FALSE_POSITIVE])
        if not true_positive_counts[0]:
            return dict.fromkeys(THRESHOLD_KEYS)
        detection_counts = true_positive_counts + false_positive_counts
        object_count = self._object_counts.sum()
        half_f1 = true_positive_counts / (detection_counts + object_count)
        tied_levels = np.flatnonzero(half_f1 == half_f1.max())
        best_level = tied_levels[len(tied_levels) // 2]  # the middle of a gap between true and false positives
        return {
            "suggested_conf": float(best_level / 100),
            "precision_at_conf": float(true_positive_counts[best_level] / detection_counts[best_level]),
            "recall_at_conf": float(true_positive_counts[best_level] / object_count),
        }

    def compute_curves(self) -> PrecisionRecallCurves:
        """Return the curves of the classes that have objects, and their mean."""
        curves = {
            name: _interpolate_precision(_unpack_true_positives(buffer)[-1], object_count)
            for name, object_count, buffer in self._list_classes()
            if object_count
        }
        mean_curve = np.mean(list(curves.values()), axis=0) if curves else np.zeros_like(_RECALL_LEVELS)
        return PrecisionRecallCurves(
            recall=_RECALL_LEVELS.round(2).tolist(),
            classes={name: curve.round(4).tolist() for name, curve in curves.items()},
            mean=mean_curve.round(4).tolist(),
        )

    def _list_classes(self) -> list[tuple[str, int, bytearray]]:
        """Return (name, object count, record buffer) for each class."""
        return list(zip(self.class_names, self._object_counts.tolist(), self._record_buffers, strict=True))


def _match_coco(iou: NDArray, is_crowd: NDArray) -> NDArray:
    """Return the (detections, thresholds) match status, for detections that are sorted by descending score.

    Each detection matches the unmatched object with the highest IoU. Failing that, it is ignored if it is in a crowd.
    """
    crowd_iou = iou[:, is_crowd].max(1, initial=0)
    status = np.where(crowd_iou[:, None] >= _COCO_IOU_THRESHOLDS, IGNORED, FALSE_POSITIVE)
    object_iou = iou[:, ~is_crowd][:, ::-1]  # reversed, because COCO resolves a tie in favor of the later object
    is_unmatched = np.ones((len(_COCO_IOU_THRESHOLDS), object_iou.shape[1]), bool)
    for detection_index in np.flatnonzero(object_iou.max(1, initial=0) >= _COCO_IOU_THRESHOLDS[0]):
        candidate_iou = object_iou[detection_index] * is_unmatched  # (thresholds, objects)
        is_true_positive = candidate_iou.max(1) >= _COCO_IOU_THRESHOLDS
        is_unmatched[is_true_positive, candidate_iou.argmax(1)[is_true_positive]] = False
        status[detection_index, is_true_positive] = TRUE_POSITIVE
    return status


def match_voc(iou: NDArray, is_difficult: NDArray) -> tuple[NDArray, NDArray]:
    """Return each detection's match status, and each target's detection index or -1.

    A detection can match only the target with the highest IoU, and is a false positive if that is already matched.
    """
    status = np.full(len(iou), FALSE_POSITIVE)
    matched_detections = np.full(len(is_difficult), -1)
    for detection_index in np.flatnonzero(iou.max(1, initial=0) >= _VOC_IOU_THRESHOLD):
        target_index = int(iou[detection_index].argmax())
        if is_difficult[target_index]:
            status[detection_index] = IGNORED
        elif matched_detections[target_index] < 0:
            status[detection_index] = TRUE_POSITIVE
            matched_detections[target_index] = detection_index
    return status, matched_detections


def _compute_frame_score(scores: NDArray, voc_status: NDArray, object_count: int) -> float:
    """Return `FrameMatches.score` from one frame's `scores` and `voc_status`, which are sorted by descending score."""
    is_counted = voc_status != IGNORED
    if not object_count:
        return float(1 - scores[is_counted].max(initial=0))
    return _compute_voc_area_ap(voc_status[is_counted] == TRUE_POSITIVE, object_count)


def _count_at_or_above(score_levels: NDArray) -> NDArray:
    """Return, for each level from 0 to 100, how many of `score_levels` reach it."""
    return np.bincount(score_levels, minlength=SCORE_LEVEL_COUNT)[::-1].cumsum()[::-1]


def _unpack_true_positives(buffer: bytearray) -> list[NDArray]:
    """Return, for each COCO threshold and then for the VOC rule, whether each detection is a true positive.

    The detections are sorted by descending score, and the ignored ones are omitted.
    """
    records = np.frombuffer(buffer, _RECORD_DTYPE)
    packed_status = records["packed_status"][np.argsort(-records["score"], kind="stable")]
    statuses = (packed_status // weight % 3 for weight in _DIGIT_WEIGHTS)
    return [status[status != IGNORED] == TRUE_POSITIVE for status in statuses]


def _compute_aps(buffer: bytearray, object_count: int) -> dict[str, float | None]:
    """Return one class's value for each of AP_KEYS."""
    *coco_flags, voc_flags = _unpack_true_positives(buffer)
    coco_aps = [float(_interpolate_precision(flags, object_count).mean()) for flags in coco_flags]
    return {
        "ap": float(np.mean(coco_aps)),
        "ap50": coco_aps[0],
        "voc_ap_11point": _compute_voc_11point_ap(voc_flags, object_count),
        "voc_ap_area": _compute_voc_area_ap(voc_flags, object_count),
    }


def _compute_precision_envelope(is_true_positive: NDArray) -> NDArray:
    """Return, for each detection in order of score, the maximum precision at its rank or at a later one."""
    precision = is_true_positive.cumsum() / np.arange(1, len(is_true_positive) + 1)
    return np.maximum.accumulate(precision[::-1])[::-1]


def _interpolate_precision(is_true_positive: NDArray, object_count: int) -> NDArray:
    """Return the precision envelope at COCO's 101 recall levels, with 0 at the levels that are not reached."""
    recall = is_true_positive.cumsum() / object_count
    return np.append(_compute_precision_envelope(is_true_positive), 0)[np.searchsorted(recall, _RECALL_LEVELS)]


def _compute_voc_11point_ap(is_true_positive: NDArray, object_count: int) -> float:
    """Return VOC 2007's AP: the mean of the precision envelope at recall 0, 0.1, ..., 1."""
    envelope = _compute_precision_envelope(is_true_positive)
    true_positive_counts = is_true_positive.cumsum()
    # Recall is compared in integers, because 3 / 10 < 3 * 0.1 in floating point.
    precisions = [envelope[10 * true_positive_counts >= level * object_count].max(initial=0) for level in range(11)]
    return float(np.mean(precisions))


def _compute_voc_area_ap(is_true_positive: NDArray, object_count: int) -> float:
    """Return the AP of VOC 2010 and later: the area under the precision envelope."""
    return float(_compute_precision_envelope(is_true_positive)[is_true_positive].sum() / object_count)
