"""Tests of the instance head's loss, whose batches are padded."""

import pytest
import torch

from depthfuse.models.vit.instance_head import InstanceHead
from depthfuse.models.vit.instance_loss import compute_instance_loss
from depthfuse.models.vit.losses import compute_detection_loss
from depthfuse.nn.network import DetectionOutputs, InstanceOutputs
from depthfuse.training.instance_maps import NO_INSTANCE, UNKNOWN_INSTANCE

NO_BOXES = torch.zeros(0, 6)
LEFT_BOX = torch.tensor([[0.0, 0, 0.5, 1, 0, 0]])
LEFT_MAP = torch.tensor([0] * 8 + [NO_INSTANCE] * 8).expand(16, 16)


def compute_loss(boxes, instance_maps):
    """Return the loss of frames with equal outputs on 4x4 cells, so that every matched cell is sampled."""
    torch.manual_seed(0)

    def generate_maps(*shape):
        return torch.rand(shape).expand(len(boxes), *shape)

    descriptors = generate_maps(13, 8, 8).clone()
    descriptors[:, 2:4] += descriptors[:, :2]
    outputs = {
        "detect": DetectionOutputs(generate_maps(1, 4, 4), generate_maps(4, 4, 4)),
        "instance": InstanceOutputs(generate_maps(1, 8, 8), descriptors),
    }
    instance_map = torch.stack(instance_maps)
    _, assignment = compute_detection_loss(outputs["detect"], boxes, torch.ones(len(boxes), dtype=bool), instance_map)
    return compute_instance_loss(InstanceHead(8, 0, 8, 0), outputs, assignment, boxes, instance_map).item()


@pytest.mark.parametrize("value", [NO_INSTANCE, UNKNOWN_INSTANCE])
def test_batch_without_masks_has_zero_loss(value):
    assert compute_loss([NO_BOXES], [torch.full((16, 16), value)]) == 0


@pytest.mark.parametrize(
    ("other_boxes", "value"),
    [(NO_BOXES, NO_INSTANCE), (LEFT_BOX.repeat(3, 1), UNKNOWN_INSTANCE)],
    ids=["empty", "boxes"],
)
def test_frame_without_masks_does_not_change_the_loss(other_boxes, value):
    expected = compute_loss([LEFT_BOX], [LEFT_MAP])
    assert expected > 0
    assert compute_loss([other_boxes, LEFT_BOX], [torch.full((16, 16), value), LEFT_MAP]) == pytest.approx(expected)
