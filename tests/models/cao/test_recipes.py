"""The recipes `cao-*`: their settings, compared with the paper's text, and the options that they reject."""

import math
from types import SimpleNamespace

import pytest
import torch

from depthfuse import DepthfuseError
from depthfuse.config.recipe_loader import load_recipe
from depthfuse.models.cao.optimization import create_optimizer, create_scheduler

# Each key quotes the paper, after the number of its section.
PAPER_SETTINGS = {
    "IV-B1: resized to 224 x 224 x 3": ("cao-rcnn", {"crop": 224}),
    "IV-B1: initialize the parameters of our network with AlexNet": ("cao-rcnn", {"backbone": "alexnet"}),
    "IV-B2: C = 0.001, B = 10, w1 = 2": ("cao-rcnn", {"svm_c": 0.001, "svm_bias": 10, "svm_positive_weight": 2}),
    "VI-A1: around 2000 object proposals": ("cao-rcnn", {"proposals": 2000}),
    "VI-A2: 2000 RPN proposals in each image to train": ("cao-fast-rcnn", {"training_proposals": 2000}),
    "VI-A2: test on 300 RPN proposals": ("cao-fast-rcnn", {"proposals": 300}),
    "VI-A2: a mini-batch size of 1 and only sample 32 RoIs": ("cao-fast-rcnn", {"batch_size": 1, "regions": 32}),
}


@pytest.mark.parametrize(("recipe_name", "expected"), PAPER_SETTINGS.values(), ids=PAPER_SETTINGS)
def test_detector_settings_match_the_paper(recipe_name, expected):
    assert load_recipe(recipe_name).model_dump(include=set(expected)) == expected


def test_fast_rcnn_input_has_the_papers_short_side():
    """Section VI-A2 trains at "s=300 pixels". The recipe gives an area, for an aspect ratio of 4:3."""
    statistics = SimpleNamespace(aspect_ratio=4 / 3, image_side=math.sqrt(640 * 480))
    recipe = load_recipe("cao-fast-rcnn")
    _, height = recipe.grid_spec.get_input_size(recipe.select_input_grid(statistics, None).grid)
    assert height == pytest.approx(300, abs=16)  # sides are multiples of 32


@pytest.fixture(scope="module")
def multitask_optimizer():
    parameter_groups = [{"params": [torch.zeros(1, requires_grad=True)]}]
    return create_optimizer(load_recipe("cao-multitask"), parameter_groups, torch.device("cpu"))


def test_multitask_weight_decay_matches_the_paper(multitask_optimizer):
    """Section VI-B2: "The weight decay (wd) is set to 0.0005"."""
    assert multitask_optimizer.defaults["weight_decay"] == 0.0005


def test_multitask_learning_rate_matches_the_papers_summed_loss(multitask_optimizer):
    """Section VI-B2 has a rate of 1e-7. Its loss is a sum over the 500 x 375 pixels of a VOC image, not a mean."""
    assert multitask_optimizer.defaults["lr"] == pytest.approx(1e-7 * 500 * 375, rel=0.1)


def test_multitask_schedule_matches_the_paper():
    """Section VI-B2: "decrease by a factor of 0.4 every 5 epochs"."""
    frame_count = 100  # at one frame per step
    stage = SimpleNamespace(data=SimpleNamespace(frame_count=frame_count), step_count=11 * frame_count)
    scheduler = create_scheduler(load_recipe("cao-multitask"), stage, stage.step_count, math.inf)
    factors = []
    while not scheduler.is_finished:
        factors.append(scheduler.start_step())
        scheduler.finish_step()
    factors_at_epoch_ends = factors[frame_count - 1 :: frame_count]
    assert factors_at_epoch_ends == pytest.approx([1] * 5 + [0.4] * 5 + [0.16])


@pytest.mark.parametrize(
    ("name", "overrides", "options", "message"),
    [
        ("dcnf", {}, {"depth_source": "estimated"}, "trains on measured depth"),
        ("concat", {}, {"task": "detect"}, "trains only the task segment"),
        ("concat", {"streams": "colour"}, {"depth_source": "measured"}, "takes no depth"),
        ("concat", {"streams": "depth"}, {"depth_source": "none"}, "has no stream"),
        ("concat", {"kernel": 2}, {}, "must be odd"),
        ("concat", {}, {"proposals": "."}, "Omit `proposals`"),
        ("rcnn", {"layer": "fc6"}, {}, "no pretrained fc6"),
        ("rcnn", {"classes": "voc-indoor"}, {}, "no class 'bottle'"),
    ],
)
def test_invalid_options_are_rejected(train, small_dataset, name, overrides, options, message):
    with pytest.raises(DepthfuseError, match=message):
        train(small_dataset, name, overrides=overrides, **options)
