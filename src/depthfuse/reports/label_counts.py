"""Describes numbers of model-labelled annotations in words, for the terminal and for the HTML reports."""

from collections.abc import Mapping

from depthfuse.datasets.diagnostics import format_count

_NOUNS_BY_KEY = {
    "objects": ("object", "objects"),
    "instance_masks": ("mask of a box", "masks of boxes"),
    "semantic_masks": ("semantic mask", "semantic masks"),
}


def format_label_counts(counts: Mapping[str, int]) -> str:
    """Return the nonzero `counts`, as in "3 objects, 1 semantic mask", or else "no objects"."""
    parts = [format_count(counts[key], *nouns) for key, nouns in _NOUNS_BY_KEY.items() if counts[key]]
    return ", ".join(parts) or "no objects"


def format_model_label_warning(counts: Mapping[str, int] | None) -> str | None:
    """Return the caveat for scores with the `counts` of `count_model_labels`, or None if all labels are human."""
    if not counts or not counts["frames"]:
        return None
    return (
        f"The scores use model-labelled annotations in {format_count(counts['frames'], 'frame')} "
        f"({format_label_counts(counts)}). There they measure agreement with a model, not accuracy."
    )
