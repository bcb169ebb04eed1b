"""COCO's average precision of instance masks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from depthfuse.metrics.detection import DetectionMetrics
from depthfuse.metrics.overlap import compute_mask_overlaps
from depthfuse.structures import Bitmap, Box, BoxAnnotations, Detections, get_box_slices


class InstanceMetrics:
    """Accumulates instance masks, which are matched by the same rules as boxes."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self._metrics = DetectionMetrics(class_names)

    def update(self, detections: Detections, targets: BoxAnnotations) -> float | None:
        """Add one frame, and return its `FrameMatches.score`. A detection without a mask is omitted.

        A target without a mask is a crowd that fills its box. A frame that has only such targets is skipped and gives
        None, because it could add nothing but false positives.
        """
        target_masks = targets.list_masks()
        lacks_mask = np.array([mask is None for mask in target_masks], bool)
        if lacks_mask.size and lacks_mask.all():
            return None
        target_regions = [
            mask or _fill_box(box) for mask, box in zip(target_masks, targets.boxes_xyxy.tolist(), strict=True)
        ]
        mask_by_index = {index: mask for index, mask in enumerate(detections.masks or ()) if mask is not None}
        overlaps = compute_mask_overlaps(list(mask_by_index.values()), target_regions)
        targets = replace(targets, is_crowd=targets.is_crowd | lacks_mask)
        return self._metrics.update(detections.select(list(mask_by_index)), targets, overlaps).score

    def merge(self, other: InstanceMetrics) -> None:
        """Add the frames of `other`."""
        self._metrics.merge(other._metrics)

    def compute(self) -> dict[str, Any]:
        """Return the mask APs per class and their means. A class without masks has None, and is excluded from means."""
        metrics = self._metrics.compute()
        class_metrics = {
            name: {"mask_ap": row["ap"], "mask_ap50": row["ap50"], "objects": row["objects"]}
            for name, row in metrics["box_classes"].items()
        }
        return {"mask_ap": metrics["ap"], "mask_ap50": metrics["ap50"], "instance_classes": class_metrics}


def _fill_box(box: Box) -> Bitmap:
    """Return the pixels that an xyxy box overlaps."""
    rows, columns = get_box_slices(box)
    return Bitmap(np.ones((rows.stop - rows.start, columns.stop - columns.start), bool), columns.start, rows.start)
