"""Converts a network's outputs to masks and depth at the size of the input image."""

import torch
from torch import Tensor
from torch.nn import functional as F

from depthfuse.nn.layers import pixel_shuffle
from depthfuse.nn.preprocessing import resize_axis_nearest
from depthfuse.options.choices import DEFAULT_CONF

_MASK_UPSAMPLE_FACTOR = 6  # logits are interpolated by this factor, and the class indices are resized from there
_LOW_SCORE_WEIGHT = 2**-30


def decode_depth(log_depth_m: Tensor, height: int, width: int) -> Tensor:
    """Convert (1, 1, h, w) log depth to (height, width) depth in meters."""
    return F.interpolate(log_depth_m.exp(), (height, width), mode="bilinear").squeeze(0, 1)


def decode_mask(logits: Tensor, height: int, width: int) -> Tensor:
    """Convert (1, classes, h, w) logits to (height, width) class indices.

    This approximates the argmax of the bilinearly upsampled logits, which would take longer than the heads and
    require gigabytes for a large image. In each square between four neighboring cells, only the argmax classes of
    those four cells are interpolated.
    """
    padded = F.pad(logits, (1, 1, 1, 1), mode="replicate").squeeze(0)
    cell_classes = padded.argmax(0)
    rows = padded.shape[1] - 1
    columns = padded.shape[2] - 1
    corner_slices = [(slice(y, y + rows), slice(x, x + columns)) for y in (0, 1) for x in (0, 1)]
    # Flattened, because OpenVINO 2026.5 wrongly removes a slice that a gather follows.
    candidates = torch.stack([cell_classes[y, x].flatten() for y, x in corner_slices])  # (4 candidates, squares)
    # (4 corners, 4 candidates, squares)
    corner_logits = torch.stack([padded[:, y, x].flatten(1).gather(0, candidates) for y, x in corner_slices])
    weights = _compute_bilinear_weights(logits.device)
    candidate_logits = [weights @ corner_logits[:, index] for index in range(4)]  # each (subpixels, squares)
    subpixel_classes = _select_best_candidate(candidate_logits, candidates.float())
    upsampled = pixel_shuffle(subpixel_classes.reshape(1, -1, rows, columns), _MASK_UPSAMPLE_FACTOR).squeeze(0, 1)
    margin = _MASK_UPSAMPLE_FACTOR // 2
    # ONNX Runtime takes ten times as long to select columns as to transpose, select rows and transpose again.
    transposed = resize_axis_nearest(upsampled[margin:-margin, margin:-margin].int().T, 0, width)
    return resize_axis_nearest(transposed.T, 0, height)


def compute_mask_confidence(logits: Tensor) -> Tensor:
    """Return the (h, w) probability of the most likely class, from (1, classes, h, w) logits."""
    return 1 / (logits - logits.amax(1, keepdim=True)).exp().sum(1).squeeze(0)


def decode_instance_map(logits: Tensor, scores: Tensor, height: int, width: int) -> Tensor:
    """Convert the (N, h, w) mask logits of N objects to (height, width) object indices, with -1 for no object.

    Scaling by `scores` keeps each mask's boundary, and gives a contested pixel to the more confident object. An
    object below DEFAULT_CONF takes no pixel from one that reaches it, whose mask is thus the same without the former.
    """
    weights = torch.where(scores >= DEFAULT_CONF, scores, _LOW_SCORE_WEIGHT * scores)
    with_background = F.pad(logits * weights[:, None, None], (0, 0, 0, 0, 1, 0))
    return decode_mask(with_background[None], height, width) - 1


def _compute_bilinear_weights(device: torch.device) -> Tensor:
    """Return the (subpixels, 4) weights of a square's four corners at each of its subpixels."""
    offsets = (torch.arange(_MASK_UPSAMPLE_FACTOR, device=device) + 0.5) / _MASK_UPSAMPLE_FACTOR
    weights = [(y[:, None] * x).flatten() for y in (1 - offsets, offsets) for x in (1 - offsets, offsets)]
    return torch.stack(weights, dim=1)


def _select_best_candidate(candidate_logits: list[Tensor], candidate_classes: Tensor) -> Tensor:
    """Return, for each element, the class of the candidate with the highest logit. The first one wins a tie."""
    best_logits = candidate_logits[0]
    best_classes = candidate_classes[0]
    for index, logits in enumerate(candidate_logits[1:], 1):
        is_better = (logits > best_logits).float()
        best_classes = best_classes + is_better * (candidate_classes[index] - best_classes)
        best_logits = torch.maximum(best_logits, logits)
    return best_classes
