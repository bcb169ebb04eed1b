"""Runs `depthfuse train` with two more losses, which distill the targets of `teacher_targets.py` into the model.

Usage: distill.py TARGETS DATA [the options of `depthfuse train`]

The teacher saw each whole frame, and its targets are cropped and flipped like each view. They do not show pasted
objects, so pasting must be off.
"""

import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F

from depthfuse.cli.main import main as run_depthfuse
from depthfuse.models.vit import training
from depthfuse.models.vit.config import VitRecipe
from depthfuse.structures import Frame
from depthfuse.training.augmentation import AugmentationParams

LOGIT_WEIGHT = 0.5
TOKEN_WEIGHT = 4.0
TEMPERATURE = 2.0
RIDGE = 0.05
MOMENT_UPDATE_RATE = 0.02
WARMUP_STEP_COUNT = 8  # until the moments determine a projection


class TeacherTargets:
    """The teacher's outputs for each frame."""

    def __init__(self, path: Path) -> None:
        self._tensors = load_file(path)
        self._frame_names = sorted({Path(key).name for key in self._tensors})

    def locate_view(self, frame: Frame, view: AugmentationParams) -> dict[str, Tensor]:
        """Return the entries of a sample that identify its frame, and the affine map from the view into that frame."""
        height, width = frame.rgb.shape[:2]
        transform = [
            [view.width / width * (-1 if view.flip else 1), 0, (2 * view.left + view.width) / width - 1],
            [0, view.height / height, (2 * view.top + view.height) / height - 1],
        ]
        frame_index = self._frame_names.index(Path(frame.name).stem)
        return {"teacher_index": torch.tensor([frame_index]), "view_transform": torch.tensor(transform)}

    def crop_views(self, name: str, batch: dict[str, Any], height: int, width: int) -> Tensor:
        """Return the (B, C, height, width) targets `name` for the views of `batch`."""
        frame_names = [self._frame_names[index] for index in batch["teacher_index"].flatten().tolist()]
        transforms = batch["view_transform"]
        values = torch.stack([self._tensors[f"{name}/{frame_name}"] for frame_name in frame_names]).to(transforms)
        grid = F.affine_grid(transforms, [len(values), 1, height, width], align_corners=False)
        return F.grid_sample(values, grid, padding_mode="border", align_corners=False)


class TokenLoss:
    """The cosine distance of the teacher's tokens from a linear projection of the student's.

    The projection is the ridge regression on the previous steps, so that it needs no optimizer.
    """

    def __init__(self) -> None:
        self._step_count = 0
        self._moments = torch.zeros(())  # of the student's tokens, with themselves and with the teacher's

    def __call__(self, tokens: Tensor, target_tokens: Tensor) -> Tensor:
        """Return the loss for two (B, C, rows, columns) maps, whose channel counts may differ."""
        inputs, targets = (values.movedim(1, -1).flatten(0, 2) for values in (tokens, target_tokens))
        inputs = F.pad(inputs, (0, 1), value=1)  # for the bias
        loss = inputs.new_zeros(())
        if self._step_count >= WARMUP_STEP_COUNT:
            covariance, cross_covariance = self._moments.tensor_split([inputs.shape[1]], dim=1)
            projection = torch.linalg.solve(covariance + RIDGE * torch.eye(len(covariance)), cross_covariance)
            loss = (1 - F.cosine_similarity(inputs @ projection, targets)).mean()
        self._step_count += 1
        with torch.no_grad():
            moments = inputs.T @ torch.cat([inputs, targets], dim=1) / len(inputs)
            self._moments = self._moments + max(1 / self._step_count, MOMENT_UPDATE_RATE) * (moments - self._moments)
        return loss


class DistillingObjective(training.VitObjective):
    """Adds the KL divergence from the teacher's mask logits, and a `TokenLoss` on the backbone's last level."""

    def __init__(self, targets: TeacherTargets, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._targets = targets
        self._token_loss = TokenLoss()

    def forward(self, batch: dict[str, Any]) -> Tensor:
        with ExitStack() as stack:
            values: dict[str, Tensor] = {}
            stack.enter_context(self.network.tokens.register_forward_pre_hook(lambda _, x: values.update(tokens=x[0])))
            stack.enter_context(self.network.register_forward_hook(lambda _, __, outputs: values.update(outputs)))
            loss = super().forward(batch)
        tokens = values["tokens"][:, -self.network.backbone.channels :].float()
        rows, columns = tokens.shape[2:]
        target_tokens = F.avg_pool2d(self._targets.crop_views("tokens", batch, 2 * rows, 2 * columns), 2)
        logits = values["segment"].float()
        target_logits = self._targets.crop_views("logits", batch, *logits.shape[2:])
        log_probabilities = ((entry / TEMPERATURE).log_softmax(1) for entry in (logits, target_logits))
        divergence = F.kl_div(*log_probabilities, log_target=True, reduction="none").sum(1).mean()
        with torch.autocast("cpu", enabled=False):
            token_loss = self._token_loss(tokens, target_tokens)
        return loss + LOGIT_WEIGHT * TEMPERATURE**2 * divergence + TOKEN_WEIGHT * token_loss


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    targets = TeacherTargets(Path(sys.argv[1]))
    augment_sample = VitRecipe.augment_sample

    def augment_and_locate(recipe: VitRecipe, stage: Any, sample: Any, frame: Frame, view: Any, rng: Any) -> None:
        assert not stage.pastes_objects, "Pass --set paste_probability=0."
        augment_sample(recipe, stage, sample, frame, view, rng)
        sample.update(targets.locate_view(frame, view))

    with (
        patch.object(VitRecipe, "augment_sample", augment_and_locate),
        patch.object(training, "VitObjective", partial(DistillingObjective, targets)),
        patch.object(sys, "argv", ["depthfuse", "train", *sys.argv[2:], "--device", "cpu"]),
    ):
        run_depthfuse()


if __name__ == "__main__":
    main()
