"""Mask AP, compared with pycocotools and hand calculations."""

import numpy as np
import pytest
from coco_reference import run_coco_evaluation
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from depthfuse.metrics.instance import InstanceMetrics
from depthfuse.structures import Bitmap, BoxAnnotations, Detections

SHAPE = (48, 64)


def draw_ellipse(center_x, center_y, radius_x, radius_y):
    rows, columns = np.indices(SHAPE)
    return Bitmap(np.hypot((columns - center_x) / radius_x, (rows - center_y) / radius_y) <= 1).trim_margins()


def encode_mask(mask):
    return coco_mask.encode(np.asfortranarray(mask.expand_to(SHAPE)))


def compute_boxes(masks):
    boxes_xywh = np.float32([coco_mask.toBbox(encode_mask(mask)) for mask in masks])
    return boxes_xywh.reshape(-1, 2, 2).cumsum(1).reshape(-1, 4)


def generate_frames(seed):
    """Return (detections, targets) pairs with overlapping masks, crowds, and frames that lack either side."""
    rng = np.random.default_rng(seed)
    frames = []
    for target_count, detection_count in [(4, 7), (3, 5), (5, 3), (0, 2), (2, 0), (0, 0)]:
        ellipses = rng.uniform([20, 15, 6, 6], [44, 33, 18, 18], (max(target_count, 1), 4))
        classes = rng.integers(0, 2, len(ellipses))
        masks = tuple(draw_ellipse(*ellipse) for ellipse in ellipses[:target_count])
        is_crowd = (rng.random(target_count) < 0.3) & (np.arange(target_count) > 0)
        targets = BoxAnnotations(compute_boxes(masks), classes[:target_count], is_crowd, masks)

        indices = rng.integers(0, len(ellipses), detection_count)
        masks = tuple(draw_ellipse(*ellipse + rng.uniform(-2, 2, 4)) for ellipse in ellipses[indices])
        detected_classes = np.where(rng.random(detection_count) < 0.8, classes[indices], 1 - classes[indices])
        scores = rng.random(detection_count).astype(np.float32)
        frames.append((Detections(compute_boxes(masks), detected_classes, scores, masks), targets))
    return frames


def build_coco_records(image_id, objects):
    """Return the COCO fields that annotations and results have in common."""
    return [
        {"image_id": image_id, "category_id": index, "segmentation": encode_mask(mask), "area": mask.pixels.sum()}
        for mask, index in zip(objects.masks, objects.class_indices.tolist(), strict=True)
    ]


def run_pycocotools(frames):
    return run_coco_evaluation(frames, build_coco_records, "segm", class_count=2, height=SHAPE[0], width=SHAPE[1])


def compute_metrics(frames):
    """Return the metrics of `frames`, each of which is accumulated separately and then merged."""
    total = InstanceMetrics("ab")
    for detections, targets in frames:
        metrics = InstanceMetrics("ab")
        metrics.update(detections, targets)
        total.merge(metrics)
    return total.compute()


@given(st.integers(0, 10_000))
def test_mask_ap_equals_pycocotools(seed):
    frames = generate_frames(seed)
    expected_ap, expected_ap50 = run_pycocotools(frames).stats[:2]
    metrics = compute_metrics(frames)
    assert metrics["mask_ap"] == pytest.approx(expected_ap)
    assert metrics["mask_ap50"] == pytest.approx(expected_ap50)


def test_mask_ap_of_each_class_equals_pycocotools():
    frames = generate_frames(0)
    precision = run_pycocotools(frames).eval["precision"]  # (IoU, recall, class, area range, detection limit)
    class_aps = [row["mask_ap"] for row in compute_metrics(frames)["instance_classes"].values()]
    assert class_aps == pytest.approx(precision[..., 0, -1].mean((0, 1)).tolist())


LEFT, CENTER, RIGHT = (draw_ellipse(center_x, 24, 8, 8) for center_x in (10, 32, 54))


def build_detections(*masks):
    return Detections(compute_boxes(masks), np.zeros(len(masks), int), np.linspace(0.9, 0.5, len(masks)), masks)


def build_targets(regions, masks):
    return BoxAnnotations(compute_boxes(regions), np.zeros(len(regions), int), np.zeros(len(regions), bool), masks)


@pytest.mark.parametrize(
    ("detected_masks", "expected_ap"), [([RIGHT], 1), ([LEFT, RIGHT], 1), ([CENTER, RIGHT], 0.5), ([LEFT], 0)]
)
def test_box_without_an_outline_is_ignored(detected_masks, expected_ap):
    frame = (build_detections(*detected_masks), build_targets([LEFT, RIGHT], (None, RIGHT)))
    assert compute_metrics([frame])["mask_ap"] == pytest.approx(expected_ap)


@pytest.mark.parametrize("masks", [None, (None,)])
def test_frame_whose_boxes_have_no_outlines_is_skipped(masks):
    assert InstanceMetrics("a").update(build_detections(CENTER), build_targets([LEFT], masks)) is None


def test_detection_without_a_mask_is_not_a_false_positive():
    detections = Detections(compute_boxes([LEFT, RIGHT]), np.zeros(2, int), np.float32([0.9, 0.5]), (None, RIGHT))
    assert compute_metrics([(detections, build_targets([RIGHT], (RIGHT,)))])["mask_ap"] == pytest.approx(1)
