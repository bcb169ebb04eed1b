"""SSD's anchors, box coding, matching and loss, against torchvision's."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection._utils import BoxCoder, SSDMatcher
from torchvision.models.detection.ssd import SSD
from torchvision.ops import box_convert, box_iou

from depthfuse.models.schneider.multibox_loss import compute_multibox_loss, match_anchors
from depthfuse.models.schneider.ssd import SsdHead
from depthfuse.nn.box_coder import decode_boxes
from depthfuse.nn.network import DetectionOutputs

HEIGHT = 128
WIDTH = 256
CLASS_COUNT = 3


def generate_ssd_anchors():
    features = {stride: torch.zeros(1, 4, HEIGHT // stride, WIDTH // stride) for stride in (8, 16, 32)}
    return SsdHead(dict.fromkeys(features, 4), CLASS_COUNT, min_anchor_size=20)(features).anchors


ANCHORS = generate_ssd_anchors()
ANCHORS_XYXY = box_convert(ANCHORS, "cxcywh", "xyxy")
REFERENCE_CODER = BoxCoder((10, 10, 5, 5))
REFERENCE_MATCHER = SSDMatcher(0.5)
SEEDS = st.integers(0, 1000)
BOX_COUNTS = st.integers(1, 6)


def generate_boxes(seed, box_count):
    """Return random (N, 4) normalized xyxy boxes and their (N,) class indices."""
    torch.manual_seed(seed)
    top_left = 0.6 * torch.rand(box_count, 2)
    sizes = 0.02 + 0.38 * torch.rand(box_count, 2)
    return torch.cat([top_left, top_left + sizes], dim=1), torch.randint(CLASS_COUNT, (box_count,))


def test_anchors_are_not_stretched_in_a_wide_image():
    long_side = 20 * math.sqrt(2)
    short_side = 20 / math.sqrt(2)
    expected = [
        [4, 4, 20, 20],
        [4, 4, long_side, long_side],
        [4, 4, long_side, short_side],
        [4, 4, short_side, long_side],
        [12, 4, 20, 20],
    ]
    torch.testing.assert_close(ANCHORS[:5] * torch.tensor([WIDTH, HEIGHT, WIDTH, HEIGHT]), torch.tensor(expected))


@given(SEEDS)
def test_decoded_boxes_equal_torchvisions(seed):
    offsets = torch.randn(len(ANCHORS), 4, generator=torch.Generator().manual_seed(seed))
    torch.testing.assert_close(decode_boxes(offsets, ANCHORS), REFERENCE_CODER.decode_single(offsets, ANCHORS_XYXY))


@given(SEEDS, BOX_COUNTS)
def test_anchor_matching_equals_torchvisions(seed, box_count):
    boxes_xyxy, _ = generate_boxes(seed, box_count)
    assert torch.equal(match_anchors(boxes_xyxy, ANCHORS_XYXY), REFERENCE_MATCHER(box_iou(boxes_xyxy, ANCHORS_XYXY)))


@given(SEEDS, BOX_COUNTS)
def test_loss_equals_torchvisions(seed, box_count):
    boxes_xyxy, class_indices = generate_boxes(seed, box_count)
    logits = torch.randn(1, len(ANCHORS), 1 + CLASS_COUNT)
    offsets = torch.randn(1, len(ANCHORS), 4)
    reference = SSD.__new__(SSD)  # compute_loss requires no backbone
    vars(reference).update(box_coder=REFERENCE_CODER, neg_to_pos_ratio=3)
    expected_terms = reference.compute_loss(
        [{"boxes": boxes_xyxy, "labels": 1 + class_indices}],
        {"bbox_regression": offsets, "cls_logits": logits},
        [ANCHORS_XYXY],
        [REFERENCE_MATCHER(box_iou(boxes_xyxy, ANCHORS_XYXY))],
    )

    boxes = torch.column_stack([boxes_xyxy, class_indices, torch.zeros(box_count)])
    loss = compute_multibox_loss(DetectionOutputs(logits, offsets, ANCHORS), [boxes], torch.tensor([True]))
    torch.testing.assert_close(loss, sum(expected_terms.values()))


@pytest.mark.parametrize(
    ("box_rows", "has_boxes", "expected"),
    [
        pytest.param([], True, 3 * math.log(1 + CLASS_COUNT), id="empty"),
        pytest.param([], False, 0, id="unlabeled"),
        pytest.param([[-9, -9, 9, 9, 0, 1]], True, 0, id="covered-by-crowd"),
    ],
)
def test_image_without_objects_has_loss_only_on_known_background(box_rows, has_boxes, expected):
    outputs = DetectionOutputs(torch.zeros(1, len(ANCHORS), 1 + CLASS_COUNT), torch.zeros(1, len(ANCHORS), 4), ANCHORS)
    loss = compute_multibox_loss(outputs, [torch.tensor(box_rows).float().view(-1, 6)], torch.tensor([has_boxes]))
    assert float(loss) == pytest.approx(expected)
