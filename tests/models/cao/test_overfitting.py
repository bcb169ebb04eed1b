"""Each recipe `cao-*` overfits a small dataset with the paper's backbone."""

import pytest
from scenes import write_dataset

import depthfuse
from depthfuse.config.recipe_loader import get_recipe_names

# At their own learning rates, the detectors need tens of thousands of steps.
DETECTOR_SETTINGS = {"learning_rate": 0.01, "backbone_learning_rate": 0.01, "schedule": "linear", "proposals": 30}
RECIPE_SETTINGS = {
    # AlexNet starts from random weights, because its download host may be unreachable.
    "cao-rcnn": {**DETECTOR_SETTINGS, "pretrained": False, "tune": "both", "crop": 96, "regions": 8},
    "cao-fast-rcnn": {**DETECTOR_SETTINGS, "anchor_size": 32},
    "cao-faster-rcnn": {**DETECTOR_SETTINGS, "anchor_size": 32},
    "cao-dcnf": {"superpixels": 200},
    "cao-dcnf-unary": {"superpixels": 200},
    "cao-concat": {"batch_size": 2, "steps": 240},
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe_name", [name for name in get_recipe_names() if name.startswith("cao-")])
def test_recipe_overfits_eight_frames(tmp_path, recipe_name):
    data = write_dataset(tmp_path / "data", train_count=8, val_count=0, sizes=((128, 96),), block_size=32)
    settings = {"steps": 200, "max_zoom": 1, "dropout": 0, **RECIPE_SETTINGS.get(recipe_name, {})}
    scores = depthfuse.train(data, recipe=recipe_name, settings=settings, depth_unit="mm")["scores"]
    task_score = scores["delta1"] or scores["miou"] or scores["ap50"]
    assert task_score > 0.9
