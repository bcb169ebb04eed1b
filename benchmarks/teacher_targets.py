"""Stores a ViT model's mask logits and last tokens for the frames of `train` and `val`, as targets for `distill.py`.

Both are the mean of the image and its horizontal flip.
"""

import argparse
from pathlib import Path

import torch
from inputs import open_split
from safetensors.torch import save_file
from torch import Tensor

from depthfuse.config.input_grid import Grid
from depthfuse.config.model_store import find_model
from depthfuse.models.vit.config import PATCH_SIZE, VIT_GRID
from depthfuse.models.vit.frozen_encoder import Int8Blocks
from depthfuse.models.vit.network import VitNetwork
from depthfuse.nn.serialization import load_network
from depthfuse.structures import Frame
from depthfuse.training.augmentation import build_sample, crop_depth, get_full_view


class Teacher:
    """Runs a network with its backbone in int8, as the feature cache does."""

    def __init__(self, network: VitNetwork, grid: Grid) -> None:
        self._network = network
        self._grid = grid
        self._run_blocks = Int8Blocks(network.backbone, network.backbone.block_count)

    @torch.no_grad()
    def compute_targets(self, frame: Frame) -> dict[str, Tensor]:
        """Return the float16 (classes, h, w) `logits` and (channels, rows, columns) `tokens` of `frame`."""
        views = [get_full_view(frame.rgb.shape, self._grid, flip) for flip in (False, True)]
        samples = [build_sample(frame, view, self._grid, VIT_GRID) for view in views]
        rgb, depth_m = (torch.stack([sample[name] for sample in samples]) for name in ("rgb", "depth_m"))
        if self._network.restorer is not None:
            restorer_depth_m = torch.stack([crop_depth(frame, view, self._grid, PATCH_SIZE) for view in views])
            rgb, _ = self._network.restorer(rgb.float(), restorer_depth_m)
        features = self._run_blocks(rgb)
        tokens = torch.layer_norm(features[:, -1, 1:], features.shape[-1:]).mT.unflatten(2, self._grid)
        logits = self._network(features, depth_m, self._network.backbone.block_count)["segment"]
        targets = {"logits": logits, "tokens": tokens}
        return {name: ((pair[0] + pair[1].flip(-1)) / 2).half().contiguous() for name, pair in targets.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the teacher, which must have the mask classes of the data")
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path, help="the safetensors file to write")
    options = parser.parse_args()
    saved = find_model(options.model)
    network = load_network(saved).eval()
    assert isinstance(network, VitNetwork)
    teacher = Teacher(network, saved.config.grid)
    tensors = {}
    for dataset in (open_split(options.data, split) for split in ("train", "val")):
        for frame in map(dataset.read, dataset.samples):
            targets = teacher.compute_targets(frame)
            tensors |= {f"{name}/{Path(frame.name).stem}": values for name, values in targets.items()}
    save_file(tensors, options.output)


if __name__ == "__main__":
    main()
