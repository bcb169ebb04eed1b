"""Tests of the detection loss and its assignment, against hand calculations and loops over their definitions.

A row of ground truth is x1, y1, x2, y2, the class index, and 1 for an ignored region.
"""

import math
from itertools import product

import pytest
import torch
from torchvision.ops import box_iou, generalized_box_iou

from depthfuse.models.vit.box_decoding import decode_detections
from depthfuse.models.vit.losses import assign_targets, compute_detection_loss, compute_giou_losses
from depthfuse.nn.network import DetectionOutputs
from depthfuse.nn.suppression import suppress_boxes

NO_BOXES = torch.zeros(0, 6)
ROWS, COLUMNS, CLASS_COUNT = 9, 12, 3  # of the random cases


def build_centers(rows, columns):
    cells = product(range(rows), range(columns))
    return torch.tensor([[(column + 0.5) / columns, (row + 0.5) / rows] for row, column in cells])


def decode_reference_boxes(box_regression):
    """Return one frame's (cells, 4) boxes. Each side is 3 * exp(value) cells from the cell's center."""
    _, rows, columns = box_regression.shape
    distances = 3 * box_regression.flatten(1).T.exp() / torch.tensor([columns, rows, columns, rows])
    centers = build_centers(rows, columns)
    return torch.cat([centers - distances[:, :2], centers + distances[:, 2:]], dim=1)


def compute_reference_assignment(centers, predicted_boxes, scores, boxes):
    """Return one frame's target scores, the matched box's index by cell, and the ignored (cell, class) flags."""
    target_scores = torch.zeros_like(scores)
    is_ignored = torch.zeros_like(scores, dtype=torch.bool)
    iou = box_iou(boxes[:, :4], predicted_boxes).clamp(min=0.01).tolist()
    matches = {}
    metrics = {}
    for box_index, (x1, y1, x2, y2, class_index, is_crowd) in enumerate(boxes.tolist()):
        inside_cells = [cell for cell, (x, y) in enumerate(centers.tolist()) if x1 < x < x2 and y1 < y < y2]
        if is_crowd:
            is_ignored[inside_cells, int(class_index)] = True
            continue
        nearest_cell = int((centers - torch.tensor([x1 + x2, y1 + y2]) / 2).norm(dim=1).argmin())
        candidates = {*inside_cells, nearest_cell}
        metric = {cell: math.sqrt(scores[cell, int(class_index)]) * iou[box_index][cell] ** 2 for cell in candidates}
        metrics[box_index] = metric
        for cell in sorted(metric, key=metric.get, reverse=True)[:30]:
            if cell not in matches or iou[box_index][cell] > iou[matches[cell]][cell]:
                matches[cell] = box_index
    for cell, box_index in matches.items():
        box_cells = [other_cell for other_cell in matches if matches[other_cell] == box_index]
        max_metric = max(metrics[box_index][other_cell] for other_cell in box_cells)
        max_iou = max(iou[box_index][other_cell] for other_cell in box_cells)
        target_scores[cell, int(boxes[box_index, 4])] = metrics[box_index][cell] / max_metric * max_iou
    return target_scores, matches, is_ignored


def compute_reference_loss(outputs, boxes):
    """Return the detection loss of annotated frames, summed over one cell and one class at a time."""
    total_loss = 0.0
    total_weight = 0.0
    for logits, box_regression, frame_boxes in zip(outputs.class_logits, outputs.box_regression, boxes, strict=True):
        scores = logits.flatten(1).T.sigmoid()
        predicted_boxes = decode_reference_boxes(box_regression)
        centers = build_centers(ROWS, COLUMNS)
        target_scores, matches, is_ignored = compute_reference_assignment(centers, predicted_boxes, scores, frame_boxes)
        for cell, class_index in product(range(ROWS * COLUMNS), range(CLASS_COUNT)):
            score = scores[cell, class_index].item()
            target = target_scores[cell, class_index].item()
            cross_entropy = -target * math.log(score) - (1 - target) * math.log(1 - score)
            if target > 0:
                giou = generalized_box_iou(predicted_boxes[None, cell], frame_boxes[None, matches[cell], :4]).item()
                total_loss += cross_entropy + 2 * target * (1 - giou)
                total_weight += target
            elif not is_ignored[cell, class_index]:
                total_loss += 0.75 * score**2 * cross_entropy
    return total_loss / max(total_weight, 1)


@pytest.fixture
def random_outputs():
    generator = torch.Generator().manual_seed(0)
    class_logits = torch.randn(4, CLASS_COUNT, ROWS, COLUMNS, generator=generator)
    return DetectionOutputs(class_logits, torch.randn(4, 4, ROWS, COLUMNS, generator=generator))


@pytest.fixture
def random_boxes():
    """Return four frames with different box counts, ignored regions, and a box that contains over 30 cells."""
    generator = torch.Generator().manual_seed(1)
    frames = []
    for box_count in (5, 0, 1, 9):
        top_left, size = torch.rand(2, box_count, 2, generator=generator) / 2
        class_indices = torch.randint(CLASS_COUNT, (box_count, 1), generator=generator)
        is_crowd = torch.arange(box_count)[:, None] % 3 == 1
        frames.append(torch.cat([top_left, top_left + size, class_indices, is_crowd], dim=1))
    frames[0][0, :4] = torch.tensor([0.06, 0.07, 0.93, 0.91])
    return frames


def test_target_scores_equal_a_hand_calculation():
    boxes = torch.tensor([[0, 0, 1, 0.5, 1, 0]])  # contains the upper two of 2 x 2 cells
    predicted_boxes = torch.tensor([[[0, 0, 0.5, 0.5], [0.25, 0, 1, 0.5], [0, 0, 1, 0.5], [0, 0, 1, 0.5]]])
    scores = torch.tensor([[[0.9, 0.64], [0.9, 0.16], [0.9, 0.9], [0.9, 0.9]]])
    assignment = assign_targets(build_centers(2, 2), predicted_boxes, scores, [boxes])
    # The IoUs are 0.5 and 0.75, so the metrics are 0.8 * 0.5 ** 2 = 0.2 and 0.4 * 0.75 ** 2 = 0.225.
    expected = torch.tensor([[[0, 0.2 / 0.225 * 0.75], [0, 0.75], [0, 0], [0, 0]]])
    torch.testing.assert_close(assignment.target_scores, expected)


def test_cell_inside_two_boxes_is_matched_to_the_higher_iou():
    boxes = torch.tensor([[0, 0, 1, 1, 0, 0], [0.25, 0, 0.75, 1, 1, 0]])
    predicted_boxes = torch.tensor([[[0.25, 0, 0.75, 0.8]]])  # IoU 0.4 and 0.8
    scores = torch.tensor([[[0.99, 0.01]]])  # the alignment metric alone would prefer the first box
    assignment = assign_targets(build_centers(1, 1), predicted_boxes, scores, [boxes])
    torch.testing.assert_close(assignment.target_scores, torch.tensor([[[0, 0.8]]]))
    assert assignment.target_boxes.tolist() == [[[0.25, 0, 0.75, 1]]]


def test_box_without_a_cell_center_is_matched_to_the_nearest_cell():
    boxes = torch.tensor([[0.8, 0.3, 0.9, 0.4, 0, 0]])
    predicted_boxes = torch.tensor([0.7, 0.2, 0.9, 0.4]).expand(1, 4, 4)  # IoU 0.25
    assignment = assign_targets(build_centers(2, 2), predicted_boxes, torch.full((1, 4, 1), 0.5), [boxes])
    torch.testing.assert_close(assignment.target_scores.flatten(), torch.tensor([0, 0.25, 0, 0]))


@pytest.mark.parametrize("frames", [slice(0, 4), slice(0, 1), slice(1, 2), slice(3, 4)], ids=str)
def test_assignment_of_any_batch_equals_the_reference_loop(random_outputs, random_boxes, frames):
    centers = build_centers(ROWS, COLUMNS)
    predicted_boxes = torch.stack([decode_reference_boxes(values) for values in random_outputs.box_regression[frames]])
    scores = random_outputs.class_logits[frames].flatten(2).mT.sigmoid()
    assignment = assign_targets(centers, predicted_boxes, scores, random_boxes[frames])
    for index, boxes in enumerate(random_boxes[frames]):
        target_scores, matches, is_ignored = compute_reference_assignment(
            centers, predicted_boxes[index], scores[index], boxes
        )
        torch.testing.assert_close(assignment.target_scores[index], target_scores)
        assert assignment.target_boxes[index, list(matches)].tolist() == boxes[list(matches.values()), :4].tolist()
        assert assignment.is_ignored[index].tolist() == is_ignored.tolist()


def test_detection_loss_equals_a_hand_calculation():
    # The only cell predicts the box (0.25, 0.25, 0.75, 0.75), and the score 0.5 for both classes.
    outputs = DetectionOutputs(torch.zeros(1, 2, 1, 1), torch.full((1, 4, 1, 1), math.log(0.25 / 3)))
    boxes = torch.tensor([[0.25, 0.25, 0.75, 0.875, 0, 0]])  # IoU and GIoU are 0.8
    positive_loss = math.log(2)
    negative_loss = 0.75 * 0.5**2 * math.log(2)
    box_loss = 2 * 0.8 * (1 - 0.8)
    loss, _ = compute_detection_loss(outputs, [boxes], torch.tensor([True]))
    assert loss.item() == pytest.approx(positive_loss + negative_loss + box_loss, rel=1e-5)


def test_detection_loss_equals_the_reference_loop(random_outputs, random_boxes):
    loss, _ = compute_detection_loss(random_outputs, random_boxes, torch.ones(4, dtype=torch.bool))
    assert loss.item() == pytest.approx(compute_reference_loss(random_outputs, random_boxes), rel=1e-5)


@pytest.mark.parametrize("field", ["class_logits", "box_regression"])
def test_unannotated_frame_gets_no_gradient(field):
    outputs = DetectionOutputs(torch.randn(2, 2, 8, 8, requires_grad=True), torch.randn(2, 4, 8, 8, requires_grad=True))
    boxes = [torch.tensor([[0.2, 0.2, 0.8, 0.8, 1, 0]]), NO_BOXES]
    compute_detection_loss(outputs, boxes, torch.tensor([True, False]))[0].backward()
    assert getattr(outputs, field).grad.flatten(1).any(1).tolist() == [True, False]


def test_unannotated_batch_has_zero_loss():
    outputs = DetectionOutputs(torch.randn(1, 4, 8, 8), torch.randn(1, 4, 8, 8))
    assert compute_detection_loss(outputs, [NO_BOXES], torch.tensor([False]))[0] == 0


def test_crowd_is_ignored_only_for_its_class():
    outputs = DetectionOutputs(torch.zeros(1, 2, 4, 4, requires_grad=True), torch.zeros(1, 4, 4, 4))
    crowd = torch.tensor([[0, 0, 0.5, 1, 1, 1]])
    compute_detection_loss(outputs, [crowd], torch.tensor([True]))[0].backward()
    has_gradient = outputs.class_logits.grad[0, :, 0] != 0  # (classes, columns) of the first row
    assert has_gradient.tolist() == [[True] * 4, [False, False, True, True]]


@pytest.mark.parametrize("box", [[0.1, 0.3, 0.6, 0.9], [0.52, 0.52, 0.58, 0.58]], ids=["large", "smaller than a cell"])
def test_minimizing_the_loss_recovers_the_box(box):
    class_logits = torch.full((1, 2, 8, 8), -4.0, requires_grad=True)
    box_regression = torch.zeros(1, 4, 8, 8, requires_grad=True)
    outputs = DetectionOutputs(class_logits, box_regression)
    optimizer = torch.optim.Adam([class_logits, box_regression])
    for step in range(200):
        optimizer.param_groups[0]["lr"] = 0.2 * (1 - step / 200)
        optimizer.zero_grad()
        compute_detection_loss(outputs, [torch.tensor([[*box, 1, 0]])], torch.tensor([True]))[0].backward()
        optimizer.step()
    with torch.no_grad():
        detections = suppress_boxes(decode_detections(outputs), torch.tensor([0.4]))
    assert detections.class_indices[0] == 1
    assert detections.boxes_xyxy[0].tolist() == pytest.approx(box, abs=0.02)


def test_giou_losses_match_torchvision():
    corners = torch.rand(2, 200, 2, 2, generator=torch.Generator().manual_seed(0))
    boxes, target_boxes = corners.sort(dim=2).values.flatten(2)
    expected = 1 - generalized_box_iou(boxes, target_boxes).diagonal()
    assert compute_giou_losses(boxes, target_boxes) == pytest.approx(expected, abs=1e-4)
