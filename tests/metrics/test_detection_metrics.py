"""Detection metrics, compared with pycocotools, scikit-learn and hand calculations."""

import numpy as np
import pytest
import torch
from coco_reference import run_coco_evaluation
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, precision_recall_curve, precision_recall_fscore_support
from torchvision.ops import box_iou

from depthfuse.metrics.detection import DetectionMetrics
from depthfuse.structures import BoxAnnotations, Detections

seeds = st.integers(0, 10_000)


def generate_frames(seed, crowd_probability):
    """Return six (detections, targets) pairs. Targets have the classes 0 and 1, and detections also class 2."""
    rng = np.random.default_rng(seed)
    frames = []
    for _ in range(6):
        target_count = rng.integers(1, 5)
        boxes_xyxy = rng.uniform(20, 90, (target_count, 2, 2)).cumsum(1).reshape(-1, 4).astype(np.float32)
        target_classes = rng.integers(0, 2, target_count)
        is_crowd = (rng.random(target_count) < crowd_probability) & (np.arange(target_count) > 0)
        if seed % 2:  # overlapping targets, so that a detection has several candidates
            boxes_xyxy[:] = boxes_xyxy[0] + rng.integers(-1, 2, boxes_xyxy.shape) * 4

        detection_count = rng.integers(1, 9)
        target_indices = rng.integers(0, target_count, detection_count)
        detected_xyxy = (boxes_xyxy[target_indices] + rng.uniform(-9, 9, (detection_count, 4))).astype(np.float32)
        has_target_class = rng.random(detection_count) < 0.8
        classes = np.where(has_target_class, target_classes[target_indices], rng.integers(0, 3, detection_count))
        detections = Detections(detected_xyxy, classes, rng.random(detection_count).astype(np.float32))
        frames.append((detections, BoxAnnotations(boxes_xyxy, target_classes, is_crowd)))
    return frames


def accumulate_frames(frames, class_names="abc"):
    metrics = DetectionMetrics(class_names)
    for detections, targets in frames:
        metrics.update(detections, targets)
    return metrics


def build_coco_records(image_id, boxes):
    """Return the COCO fields that annotations and results have in common."""
    return [
        {"image_id": image_id, "category_id": index, "bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
        for (x1, y1, x2, y2), index in zip(boxes.boxes_xyxy.tolist(), boxes.class_indices.tolist(), strict=True)
    ]


def compute_pycocotools_aps(frames):
    """Return AP and AP50 according to pycocotools."""
    return run_coco_evaluation(frames, build_coco_records, "bbox", class_count=3).stats[:2]


@given(seeds)
def test_coco_ap_equals_pycocotools(seed):
    frames = generate_frames(seed, crowd_probability=0.3)
    expected_ap, expected_ap50 = compute_pycocotools_aps(frames)
    metrics = accumulate_frames(frames).compute()
    assert metrics["ap"] == pytest.approx(expected_ap)
    assert metrics["ap50"] == pytest.approx(expected_ap50)


@given(seeds)
def test_class_without_objects_has_no_ap(seed):
    metrics = accumulate_frames(generate_frames(seed, crowd_probability=0.3)).compute()
    assert metrics["box_classes"]["c"]["ap"] is None


def find_voc_true_positives(detected_xyxy, scores, target_xyxy):
    """Mark, for each target, the highest-scoring detection among those whose best match it is."""
    is_true_positive = np.zeros(len(scores), bool)
    if len(target_xyxy) and len(scores):
        iou = box_iou(torch.tensor(detected_xyxy), torch.tensor(target_xyxy)).numpy()
        best_targets = np.where(iou.max(1) >= 0.5, iou.argmax(1), -1)
        for target_index in set(best_targets) - {-1}:
            is_true_positive[(scores * (best_targets == target_index)).argmax()] = True
    return is_true_positive


@given(seeds)
def test_voc_ap_equals_the_envelope_of_the_scikit_learn_curve(seed):
    frames = generate_frames(2 * seed, crowd_probability=0)
    is_true_positive = []
    scores = []
    object_count = 0
    for detections, targets in frames:
        is_selected = detections.class_indices == 0
        target_xyxy = targets.boxes_xyxy[targets.class_indices == 0]
        frame_scores = detections.scores[is_selected]
        is_true_positive.extend(find_voc_true_positives(detections.boxes_xyxy[is_selected], frame_scores, target_xyxy))
        scores.extend(frame_scores.tolist())
        object_count += len(target_xyxy)
    metrics = accumulate_frames(frames).compute()["box_classes"]["a"]
    if not any(is_true_positive):
        assert not metrics["voc_ap_area"]
        return

    precision, recall, _ = precision_recall_curve(is_true_positive, scores)
    precision = precision[:-1]
    recall = recall[:-1] * sum(is_true_positive) / object_count  # scikit-learn does not count the missed objects

    def average_envelope(recall_levels):
        return np.mean([precision[recall >= level - 1e-9].max(initial=0) for level in recall_levels])

    assert metrics["voc_ap_11point"] == pytest.approx(average_envelope(np.arange(11) / 10))
    assert metrics["voc_ap_area"] == pytest.approx(average_envelope(np.arange(1, object_count + 1) / object_count))


def build_disjoint_boxes(positions):
    """Return one xyxy box for each integer position. Boxes at different positions do not overlap."""
    return np.array([[20 * position, 0, 20 * position + 10, 10] for position in positions], np.float32).reshape(-1, 4)


def evaluate_one_class(detected_positions, object_count, difficult_positions=()):
    """Return the metrics of detections in descending order of score, with objects at the positions 0, 1, ..."""
    detection_count = len(detected_positions)
    scores = np.linspace(0.9, 0.1, detection_count)
    detections = Detections(build_disjoint_boxes(detected_positions), np.zeros(detection_count, int), scores)
    is_difficult = np.isin(range(object_count), difficult_positions)
    targets = BoxAnnotations(build_disjoint_boxes(range(object_count)), np.zeros(object_count, int), is_difficult)
    return accumulate_frames([(detections, targets)], "a").compute()


def test_voc_ap_with_a_duplicate_and_a_difficult_object():
    # True positive, duplicate, ignored, true positive: precision 1 at recall 1/3, and 2/3 at recall 2/3.
    metrics = evaluate_one_class([0, 0, 3, 1], object_count=4, difficult_positions=[3])
    assert metrics["voc_ap_area"] == pytest.approx((1 + 2 / 3) / 3)
    assert metrics["voc_ap_11point"] == pytest.approx((4 + 3 * 2 / 3) / 11)


def test_recall_of_exactly_three_tenths_reaches_that_level():
    assert evaluate_one_class([0, 1, 2], object_count=10)["voc_ap_11point"] == pytest.approx(4 / 11)


@pytest.mark.parametrize("key", ["ap", "ap50", "voc_ap_11point", "voc_ap_area"])
@pytest.mark.parametrize(("detected_positions", "expected"), [([0, 1], 1), ([], 0)])
def test_ap_is_1_for_perfect_detections_and_0_for_none(detected_positions, expected, key):
    assert evaluate_one_class(detected_positions, object_count=2)[key] == pytest.approx(expected)


@pytest.fixture
def curves():
    """Return the curves of class a (true, false and true positive), b (one missed object) and c (no object)."""
    detections = Detections(build_disjoint_boxes([0, 5, 1]), np.zeros(3, int), np.float32([0.9, 0.8, 0.7]))
    targets = BoxAnnotations(build_disjoint_boxes([0, 1, 2]), np.array([0, 0, 1]), np.zeros(3, bool))
    return accumulate_frames([(detections, targets)]).compute_curves()


def test_each_class_with_objects_has_a_precision_recall_curve(curves):
    assert curves["classes"] == {"a": [1] * 51 + [0.6667] * 50, "b": [0] * 101}


def test_mean_curve_is_over_the_classes_with_objects(curves):
    assert curves["recall"][50:52] == [0.5, 0.51]
    assert curves["mean"][50:52] == [0.5, 0.3333]


def find_threshold_of_random_scores(seed):
    """Return the result of `compute_best_threshold`, and each detection's correctness and score."""
    rng = np.random.default_rng(seed)
    boxes_xyxy = build_disjoint_boxes(range(40))
    is_object = rng.random(40) < 0.5
    classes = rng.integers(2, size=40)
    scores = (0.4 * is_object + 0.6 * rng.random(40)).astype(np.float32)
    targets = BoxAnnotations(boxes_xyxy[is_object], classes[is_object], np.zeros(is_object.sum(), bool))
    metrics = accumulate_frames([(Detections(boxes_xyxy, classes, scores), targets)], "ab")
    return metrics.compute_best_threshold(), is_object, scores


@given(st.integers(0, 999))
def test_suggested_threshold_maximizes_f1(seed):
    result, is_object, scores = find_threshold_of_random_scores(seed)
    selections = [scores >= level / 100 for level in range(101)]
    max_f1 = max(2 * (selection & is_object).sum() / (selection.sum() + is_object.sum()) for selection in selections)
    assert f1_score(is_object, scores >= result["suggested_conf"]) == pytest.approx(max_f1)


@given(st.integers(0, 999))
def test_precision_and_recall_at_the_threshold_equal_scikit_learn(seed):
    result, is_object, scores = find_threshold_of_random_scores(seed)
    is_selected = scores >= result["suggested_conf"]
    precision, recall, _, _ = precision_recall_fscore_support(is_object, is_selected, average="binary")
    assert result["precision_at_conf"] == pytest.approx(precision)
    assert result["recall_at_conf"] == pytest.approx(recall)
