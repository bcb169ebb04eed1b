"""The saved form of the two-stream architectures, which checkpoints hash."""

import json

import pytest

from depthfuse.models.cao.config import FAMILY

SAVED_KEYS = {
    "mask_classes": [],
    "box_classes": [],
    "depth_input": "measured",
    "estimator": "none",
    "modality": "depth",
    "extra_channels": 0,
    "fixed_grid": False,
    "outside_estimator": None,
    "subset": False,
    "system": None,
    "colour_network": "vgg16",
    "depth_network": "vgg16",
    "layer": "fc6",
    "width": 512,
    "proposals": 1,
    "crop": 224,
    "proposal_network": None,
    "anchor_size": 64.0,
    "kernel": 3,
    "upsampling": "nearest",
    "depth_layers": 0,
}


@pytest.mark.parametrize(
    "system_keys",
    [
        {"system": "rcnn", "proposals": 2000, "crop": 112},
        {"system": "fast-rcnn", "proposals": 300, "proposal_network": "vgg16", "anchor_size": 24.0},
        {"system": "faster-rcnn", "proposals": 300, "anchor_size": 24.0},
        {"system": "concat", "kernel": 1, "upsampling": "bilinear"},
        {"system": "multitask", "depth_layers": 5},
    ],
    ids=lambda system_keys: system_keys["system"],
)
def test_architecture_json_round_trips_byte_for_byte(system_keys):
    saved_keys = SAVED_KEYS | system_keys
    architecture = FAMILY.find_architecture_type(saved_keys).model_validate(saved_keys)
    assert architecture.model_dump_json() == json.dumps(saved_keys, separators=(",", ":"))
