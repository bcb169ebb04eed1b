"""Computes each model's gain over the baseline, with a confidence interval over frames and seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from depthfuse.evaluation.evaluator import Evaluator
from depthfuse.metrics.confidence_interval import compute_half_width

CONFIDENCE = 0.95


class _ClassKeys(NamedTuple):
    """Where the scores hold a metric's values per class."""

    table: str
    score: str
    annotation_count: str


COMPARED_METRICS = {
    "mask_ap": _ClassKeys("instance_classes", "mask_ap", "objects"),
    "miou": _ClassKeys("mask_classes", "iou", "pixels"),
    "ap50": _ClassKeys("box_classes", "ap50", "objects"),
    "delta1": None,
}


@dataclass(frozen=True)
class JackknifeScores:
    """One run's scores on all frames, and with each group of frames left out in turn."""

    overall: dict[str, Any]
    leave_one_out: list[dict[str, Any]]

    @classmethod
    def from_groups(cls, groups: Sequence[Evaluator]) -> Self:
        """Compute the scores from one evaluator per group of frames."""
        leave_one_out = []
        if len(groups) > 1:
            for index in range(len(groups)):
                leave_one_out.append(Evaluator.merge([*groups[:index], *groups[index + 1 :]]).compute_metrics())
        return cls(Evaluator.merge(groups).compute_metrics(), leave_one_out)

    def get_values(self, *key_path: str) -> NDArray:
        """Return the (1 + groups,) values at `key_path`, with the overall one first. A missing value is NaN."""
        values: list[Any] = [self.overall, *self.leave_one_out]
        for key in key_path:
            values = [scores[key] for scores in values]
        return np.array(values, float)


def compute_gains(
    baseline_runs: Sequence[JackknifeScores], runs: Sequence[JackknifeScores], metric: str, comparison_count: int
) -> dict[str, Any]:
    """Return the gain of `runs` in `metric`, overall and under `classes`.

    Runs are paired by seed, which determines the order of the training frames. The overall interval has a Bonferroni
    correction for `comparison_count` comparisons.
    """
    class_gains = {}
    group_count = len(baseline_runs[0].leave_one_out)
    if (keys := COMPARED_METRICS[metric]) is not None:
        is_annotated_group = np.zeros(group_count, bool)
        for name in baseline_runs[0].overall[keys.table]:
            counts = baseline_runs[0].get_values(keys.table, name, keys.annotation_count)
            has_class = counts[1:] < counts[0]
            key_path = (keys.table, name, keys.score)
            class_gains[name] = _compute_gain(baseline_runs, runs, key_path, int(has_class.sum()), CONFIDENCE)
            is_annotated_group |= has_class
        group_count = int(is_annotated_group.sum())
    confidence = 1 - (1 - CONFIDENCE) / comparison_count
    return _compute_gain(baseline_runs, runs, (metric,), group_count, confidence) | {"classes": class_gains}


def _compute_gain(
    baseline_runs: Sequence[JackknifeScores],
    runs: Sequence[JackknifeScores],
    key_path: tuple[str, ...],
    annotated_group_count: int,
    confidence: float,
) -> dict[str, Any]:
    """Return the mean difference in one score, its interval, and whether that excludes 0."""
    baseline_values = np.array([run.get_values(*key_path) for run in baseline_runs])  # (seeds, 1 + groups)
    differences = np.array([run.get_values(*key_path) for run in runs]) - baseline_values
    gain: dict[str, Any] = dict.fromkeys(("baseline", "gain", "margin", "low", "high")) | {"finding": "unclear"}
    if np.isnan(differences[:, 0]).any():
        return gain
    mean = float(differences[:, 0].mean())
    gain |= {"baseline": float(baseline_values[:, 0].mean()), "gain": mean}
    if np.isnan(differences).any():
        return gain
    half_width = compute_half_width(differences[:, 0], differences[:, 1:], annotated_group_count, confidence)
    if half_width is None:
        return gain
    gain |= {"margin": half_width, "low": max(mean - half_width, -1), "high": min(mean + half_width, 1)}
    if abs(mean) > half_width:
        gain["finding"] = "better" if mean > 0 else "worse"
    return gain
