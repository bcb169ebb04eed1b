"""Counts the labels that a model has made, which are marked in COCO files and in the metadata of PNG masks."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from depthfuse.datasets.annotations.base import AnnotationSource
from depthfuse.datasets.dataset import Sample
from depthfuse.errors import FileError
from depthfuse.io.png import is_png, read_png_description

MODEL_MASK_DESCRIPTION = "model-labelled"  # the text of a PNG's chunk "Description"; a saved format

_PNG_HEADER_BYTE_COUNT = 256


def is_model_labelled_mask(source: object) -> bool:
    """Return whether `source` is the path of a semantic mask that a model has made."""
    if not isinstance(source, str):
        return False
    with suppress(OSError), Path(source).open("rb") as file:  # the mask's reader reports an unreadable file
        header = file.read(_PNG_HEADER_BYTE_COUNT)
        return is_png(header) and read_png_description(header) == MODEL_MASK_DESCRIPTION
    return False


def count_model_labels(samples: Iterable[Sample]) -> dict[str, int]:
    """Return the numbers of model-labelled `objects`, `instance_masks` of human boxes, and `semantic_masks`.

    `frames` counts the frames that have any of these, or in which a model has found no object. Only the annotations
    that `Dataset.select_tasks` has kept are counted.
    """
    counts = dict.fromkeys(("frames", "objects", "instance_masks", "semantic_masks"), 0)
    for sample in samples:
        is_counted = is_model_labelled_mask(sample.mask)
        counts["semantic_masks"] += is_counted
        source = sample.boxes or sample.mask
        if sample.has_model_annotations and isinstance(source, AnnotationSource):
            with suppress(FileError):
                annotations = source.read()
                parts = [item.model_labelled for item in annotations.annotations]
                uses_outlines = sample.has_outlines or isinstance(sample.mask, AnnotationSource)
                mask_count = parts.count("mask") if uses_outlines else 0
                counts["objects"] += parts.count("object")
                counts["instance_masks"] += mask_count
                is_counted |= annotations.is_model_labelled or "object" in parts or mask_count > 0
        counts["frames"] += is_counted
    return counts
