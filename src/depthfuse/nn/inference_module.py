"""Preprocessing, the network and postprocessing as one module, which PyTorch runs and ONNX export traces."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from depthfuse.config.architecture import MAX_DETECTIONS, Architecture
from depthfuse.config.depth_input import AuxiliaryModality, MeasuredDepth, NoDepth, OwnEstimate
from depthfuse.config.input_grid import Grid
from depthfuse.config.model_store import SavedModel
from depthfuse.io.disk_cache import DiskCache
from depthfuse.nn.domain import DomainDistance
from depthfuse.nn.network import Network, NetworkOutputs
from depthfuse.nn.postprocessing import compute_mask_confidence, decode_depth, decode_instance_map, decode_mask
from depthfuse.nn.preprocessing import resize_auxiliary_input, resize_map_input, resize_rgb_input
from depthfuse.nn.serialization import load_network
from depthfuse.nn.suppression import find_distinct_masks, select_top_boxes, suppress_boxes, suppress_top_boxes
from depthfuse.options.choices import Task

_OUTPUT_NAMES: dict[Task, tuple[str, ...]] = {
    "segment": ("mask", "mask_confidence"),
    "detect": ("corners", "classes", "scores"),
    "depth": ("estimated_m",),
    "instance": ("instances", "top_boxes"),
}
# Several boxes of one object may pass the box suppression, before their masks are compared.
_MAX_MASK_CANDIDATES = 4 * MAX_DETECTIONS


class InferenceModule(nn.Module):
    """Maps one image of any size to results at that size."""

    def __init__(self, network: Network, architecture: Architecture) -> None:
        super().__init__()
        self.network = network
        self.architecture = architecture
        self.run_network: Callable[..., NetworkOutputs] | None = None  # a faster replacement for `network.infer`
        self.input_names = ("colour", architecture.second_input_name, "grid", "nms_iou", "min_mask_score")
        self.output_names = [name for task in architecture.output_tasks for name in _OUTPUT_NAMES[task]]
        self.domain_distance: DomainDistance | None = None
        if network.domain is not None and network.domain.embeddings.any():
            self.domain_distance = DomainDistance(network.domain.embeddings)
            self.output_names.append("domain_distance")
        if architecture.restores_color:
            self.output_names.append("restored")

    @classmethod
    def from_saved(cls, model: SavedModel, feature_cache: DiskCache | None = None) -> Self:
        """Load `model` in eval mode. A network that supports it stores its features in `feature_cache`."""
        network = load_network(model)
        network.feature_cache = feature_cache
        return cls(network, model.config.architecture).eval()

    def forward(
        self,
        rgb: Tensor,
        second_input: Tensor,
        grid: Tensor,
        nms_iou: Tensor,
        min_mask_score: Tensor,
        proposals: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Return the results by graph output name, in the order of `output_names`.

        Args:
            rgb: (H, W, 3) uint8.
            second_input: (h, w) depth in meters, 0 where invalid, or the (h, w, C) auxiliary modality, at any size.
            grid: A tensor of shape (rows, columns). Only its shape is used, so that one graph supports all grids.
            nms_iou: (1,) the IoU above which a box suppresses another one of its class.
            min_mask_score: (1,) the score that an object must exceed, for a network with instance masks.
            proposals: (N, 4) normalized xyxy boxes, for a network that takes them.
        """
        rows, columns = grid.shape
        network_rgb, network_input, is_restored = self._preprocess(rgb, second_input, (rows, columns))
        outputs = (self.run_network or self.network.infer)(network_rgb, network_input, proposals)
        return self._postprocess(outputs, rgb, is_restored, nms_iou, min_mask_score)

    def forward_batch(self, frames: Sequence[Sequence[Tensor]]) -> list[dict[str, Tensor]]:
        """Return `forward(*frame)` for `frames` of one grid and without proposals, from one call of the network."""
        images, second_inputs, grids, nms_ious, min_mask_scores = zip(*frames, strict=True)
        rows, columns = grids[0].shape
        preprocessed = map(partial(self._preprocess, grid=(rows, columns)), images, second_inputs, strict=True)
        network_rgbs, network_inputs, restored_flags = zip(*preprocessed, strict=True)
        outputs = (self.run_network or self.network.infer)(torch.cat(network_rgbs), torch.cat(network_inputs))
        frame_outputs = [tree_map_only(Tensor, itemgetter([index]), outputs) for index in range(len(frames))]
        arguments = zip(frame_outputs, images, restored_flags, nms_ious, min_mask_scores, strict=True)
        return [self._postprocess(*frame_arguments) for frame_arguments in arguments]

    def _preprocess(self, rgb: Tensor, second_input: Tensor, grid: Grid) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the network's two inputs for one frame, and (1,) whether the restorer, if any, has changed `rgb`."""
        grid_spec = self.architecture.grid_spec
        rgb = resize_rgb_input(rgb, grid, grid_spec)
        is_restored = None
        if self.network.restorer is not None:
            depth_m = torch.zeros_like(rgb[:, :1])
            if isinstance(self.architecture.depth_input, MeasuredDepth):
                depth_m = resize_map_input(second_input, grid, grid_spec.rgb_pixels)
            rgb, is_restored = self.network.restorer(rgb, depth_m)
        return rgb, self._resize_second_input(second_input, grid), is_restored

    def _postprocess(
        self, outputs: NetworkOutputs, rgb: Tensor, is_restored: Tensor | None, nms_iou: Tensor, min_mask_score: Tensor
    ) -> dict[str, Tensor]:
        """Return the results for the network's `outputs` for one frame, at the size of its (H, W, 3) `rgb`."""
        height, width = rgb.shape[:2]
        results = {} if is_restored is None else {"restored": is_restored}
        tasks = self.architecture.output_tasks
        if "segment" in tasks:
            results["mask"] = decode_mask(outputs["segment"], height, width)
            results["mask_confidence"] = compute_mask_confidence(outputs["segment"])
        if "detect" in tasks:
            results |= self._decode_objects(outputs, nms_iou, min_mask_score, height, width)
        if "depth" in tasks:
            results["estimated_m"] = decode_depth(outputs["depth"], height, width)
        if self.domain_distance is not None:
            results["domain_distance"] = self.domain_distance(outputs["embedding"])
        return {name: results[name] for name in self.output_names}

    def _decode_objects(
        self, outputs: NetworkOutputs, nms_iou: Tensor, min_mask_score: Tensor, height: int, width: int
    ) -> dict[str, Tensor]:
        """Return the graph outputs of the task detect, and of the task instance if the network has it."""
        candidates = self.network.decode_boxes(outputs["detect"])
        results = {}
        if "instance" in outputs:
            top = select_top_boxes(candidates)
            boxes = suppress_top_boxes(top, nms_iou, min_mask_score, _MAX_MASK_CANDIDATES, candidates.uses_box_voting)
            mask_logits = self.network.decode_instances(outputs["instance"], boxes)
            is_box_only = torch.tensor(self.architecture.is_box_only, device=nms_iou.device)[boxes.class_indices]
            if self.architecture.box_only_classes:
                mask_logits = torch.where(is_box_only[:, None, None], -1, mask_logits)
            keep_indices = (find_distinct_masks(mask_logits) | is_box_only).nonzero()[:MAX_DETECTIONS, 0]
            boxes = boxes.select(keep_indices)
            results["instances"] = decode_instance_map(mask_logits[keep_indices], boxes.scores, height, width)
            top_columns = [*_scale_coordinates(top.boxes_xyxy, height, width), top.class_indices.float(), top.scores]
            results["top_boxes"] = torch.stack(top_columns, dim=1)
        else:
            boxes = suppress_boxes(candidates, nms_iou)
        corners = torch.stack(_scale_coordinates(boxes.boxes_xyxy, height, width), dim=1)
        return results | {"corners": corners, "classes": boxes.class_indices, "scores": boxes.scores}

    def _resize_second_input(self, second_input: Tensor, grid: Grid) -> Tensor:
        """Resize (H, W) depth or the (H, W, C) auxiliary modality to the network's (1, C, h, w) input for `grid`."""
        depth_input = self.architecture.depth_input
        grid_spec = self.architecture.grid_spec
        if isinstance(depth_input, OwnEstimate | NoDepth):
            # Training gave the network only zeros, so the graph does not read `second_input`.
            rows, columns = grid
            return second_input.new_zeros(1, 1, rows * grid_spec.depth_pixels, columns * grid_spec.depth_pixels)
        if isinstance(depth_input, AuxiliaryModality):
            return resize_auxiliary_input(second_input, grid, grid_spec, is_flow=depth_input.modality == "flow")
        return resize_map_input(second_input, grid, grid_spec.depth_pixels)


def _scale_coordinates(boxes_xyxy: Tensor, height: int, width: int) -> list[Tensor]:
    """Convert (N, 4) normalized boxes to their four (N,) coordinates in pixels."""
    return [boxes_xyxy[:, index] * scale for index, scale in enumerate((width, height, width, height))]
