"""The order in which frames enter the feature cache when a time limit may not allow all of them."""

import numpy as np
from numpy.typing import NDArray

from depthfuse.training.data import TrainingData

# Each round selects this fraction of the frames selected so far, so the round count is logarithmic in the frame count.
_ROUND_GROWTH = 0.05


def order_frames_by_coverage(data: TrainingData) -> list[int]:
    """Return a permutation of the training frames, of which every prefix covers all classes as evenly as possible.

    A greedy selection maximizes the sum, over the classes, of the square root of the class's selected fraction. The
    order is a saved format, because a checkpoint stores only the length of its prefix.
    """
    frame_indices, class_indices, weights = _list_class_occurrences(data)
    class_totals = np.bincount(class_indices, weights)
    fractions = weights / class_totals[class_indices]
    coverage = np.zeros(len(class_totals))
    # Shuffled, so that frames of equal gain, such as those without classes, come from all parts of a sequence.
    remaining_frames = np.random.default_rng(0).permutation(data.frame_count)
    order: list[int] = []
    while remaining_frames.size:
        class_gains = np.sqrt(coverage[class_indices] + fractions) - np.sqrt(coverage[class_indices])
        frame_gains = np.bincount(frame_indices, class_gains, minlength=data.frame_count)
        ranking = np.argsort(-frame_gains[remaining_frames], kind="stable")
        selection = ranking[: 1 + int(_ROUND_GROWTH * len(order))]
        order += remaining_frames[selection].tolist()
        is_selected = np.isin(frame_indices, remaining_frames[selection])
        np.add.at(coverage, class_indices[is_selected], fractions[is_selected])
        remaining_frames = np.delete(remaining_frames, selection)
    return order


def _list_class_occurrences(data: TrainingData) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray]:
    """Return the (N,) frame indices, class indices and weights of all boxes, and of each class in each mask.

    The weight is 1 for a box, and the square root of the pixel count for a mask class.
    """
    pixels = data.statistics.pixels
    pixels = pixels[np.isin(pixels["value"], [category.id for category in data.mask_classes])]
    boxes = data.statistics.object_sizes.boxes
    if not data.box_classes:
        boxes = boxes[:0]
    # Box labels are made negative, so that they differ from all mask values.
    _, class_indices = np.unique(np.concatenate([pixels["value"], -1 - boxes["label"]]), return_inverse=True)
    frame_indices = np.concatenate([pixels["frame"], boxes["frame"]]).astype(np.intp)
    return frame_indices, class_indices, np.concatenate([np.sqrt(pixels["count"]), np.ones(len(boxes))])
