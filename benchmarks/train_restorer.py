"""Trains the color restorer on synthetic rooms, to reproduce their well-lit pixels and DINOv2's tokens of them.

Run it again to resume. To bundle the result, copy it to src/depthfuse/models/vit/color_restorer.safetensors.
"""

import argparse
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from synthetic_rooms import render_room
from torch import Tensor
from torch.nn import functional as F

from depthfuse.io.hub import DEFAULT_BACKBONE
from depthfuse.models.vit.backbone import VitBackbone
from depthfuse.models.vit.backbone_loader import load_backbone
from depthfuse.models.vit.color_restorer import ColorRestorer
from depthfuse.training.color_degradation import degrade_color
from depthfuse.training.depth_augmentation import augment_depth
from depthfuse.training.lr_schedulers import Scheduler
from depthfuse.training.muon import Muon

IMAGE_SIZE = (140, 182)
ROOM_COUNT = 800
BATCH_SIZE = 4
LEARNING_RATE = 8e-3
MAX_HOLES = 0.6
NO_DEPTH_PROBABILITY = 0.15
PIXEL_STAGE_FRACTION = 0.2  # of the steps, which omit the backbone and take a fifth of the time
PIXEL_LOSS_WEIGHT = 0.5
CHECKPOINT_INTERVAL = 50


@cache
def load_room(room_index: int) -> tuple[Tensor, Tensor]:
    """Return a room's (3, H, W) uint8 image and its (1, H, W) depth."""
    rgb, depth_m = render_room(*IMAGE_SIZE, np.random.default_rng(room_index))
    return torch.from_numpy(rgb).permute(2, 0, 1), torch.from_numpy(depth_m)[None]


@cache
def compute_room_tokens(backbone: VitBackbone, room_index: int) -> Tensor:
    """Return the float16 tokens of a room's well-lit image."""
    return compute_tokens(backbone, load_room(room_index)[0][None].float())[0].half()


def compute_tokens(backbone: VitBackbone, rgb: Tensor) -> Tensor:
    """Return the normalized patch tokens of the levels that the heads take."""
    return F.layer_norm(backbone.forward_frozen(rgb, backbone.block_count)[:, :, 1:], (backbone.channels,))


def compute_token_loss(tokens: Tensor, expected_tokens: Tensor) -> Tensor:
    """Return the mean cosine distance between (B, levels, N, channels) tokens, centered within each image.

    Without the centering, the loss would reward an image whose tokens are all average, and so carry no information.
    """
    centered = [values - values.mean(2, keepdim=True) for values in (tokens, expected_tokens)]
    return 1 - F.cosine_similarity(*centered, dim=3).mean()


def compute_loss(restorer: ColorRestorer, backbone: VitBackbone | None, rng: np.random.Generator) -> Tensor:
    """Return the pixel loss of a random batch, plus its token loss if there is a `backbone`."""
    room_indices = rng.integers(ROOM_COUNT, size=BATCH_SIZE).tolist()
    rgb, depth_m = map(torch.stack, zip(*map(load_room, room_indices), strict=True))
    depth_m = augment_depth(depth_m, MAX_HOLES, NO_DEPTH_PROBABILITY)
    degraded = [degrade_color(image, bool(depth.any()), rng) for image, depth in zip(rgb, depth_m, strict=True)]
    restored = restorer.render_images(torch.stack(degraded).float(), depth_m)
    # The pixel loss keeps the result a natural image, which other backbones can read too.
    loss = PIXEL_LOSS_WEIGHT * F.l1_loss(restored / 255, rgb / 255)
    if backbone is None:
        return loss
    expected_tokens = torch.stack([compute_room_tokens(backbone, index) for index in room_indices])
    return loss + compute_token_loss(compute_tokens(backbone, restored), expected_tokens.float())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the safetensors file to write")
    parser.add_argument("--steps", type=int, default=1250)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    backbone = load_backbone(DEFAULT_BACKBONE)[0].eval()
    restorer = ColorRestorer().to(memory_format=torch.channels_last)
    optimizer = Muon(restorer.parameters(), LEARNING_RATE, weight_decay=0.02, dtype=torch.float32)
    scheduler = Scheduler(arguments.steps)
    stateful = {"restorer": restorer, "optimizer": optimizer, "scheduler": scheduler}
    checkpoint_path = arguments.out.with_suffix(".checkpoint")
    if checkpoint_path.exists():
        for name, state in torch.load(checkpoint_path).items():
            stateful[name].load_state_dict(state)

    losses = []
    while not scheduler.is_finished:
        torch.manual_seed(scheduler.completed_steps)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * scheduler.start_step()
        uses_backbone = scheduler.completed_fraction >= PIXEL_STAGE_FRACTION
        rng = np.random.default_rng(scheduler.completed_steps)
        loss = compute_loss(restorer, backbone if uses_backbone else None, rng)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.finish_step()
        losses.append(loss.item())
        if scheduler.completed_steps % CHECKPOINT_INTERVAL == 0:
            print(f"step {scheduler.completed_steps}: loss {np.mean(losses[-CHECKPOINT_INTERVAL:]):.4f}", flush=True)
            torch.save({name: item.state_dict() for name, item in stateful.items()}, checkpoint_path)
    save_file({name: value.contiguous() for name, value in restorer.state_dict().items()}, arguments.out)


if __name__ == "__main__":
    main()
