"""Excludes classes with a name such as `unlabeled` or `void`, which mark regions that have no label."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from depthfuse.datasets.dataset import Dataset
from depthfuse.io.class_names import get_class_key
from depthfuse.structures import Category

_VOID_NAME = re.compile(r"(?i)_*(void|un-?labell?ed|un-?annotated|ignored?|don'?t.?care|no.?label)_*")


def is_void_name(name: str) -> bool:
    """Return whether a class with `name` marks regions that have no label."""
    return _VOID_NAME.fullmatch(name) is not None


def ignore_void_mask_classes(dataset: Dataset, retained_classes: Collection[Category] = ()) -> Dataset:
    """Return `dataset` with its void-named mask classes ignored, except those named like `retained_classes`."""
    if not dataset.mask_classes:
        return dataset
    classes, void_classes = _partition_classes(dataset.mask_classes, retained_classes)
    excluded_classes, excluded_void_classes = _partition_classes(dataset.excluded_classes, ())
    return replace(
        dataset,
        mask_classes=classes,
        excluded_classes=excluded_classes,
        void_mask_classes=void_classes + excluded_void_classes,
    )


def ignore_void_box_classes(dataset: Dataset, retained_classes: Collection[Category] = ()) -> Dataset:
    """Return `dataset` with its void-named box classes ignored, except those named like `retained_classes`."""
    classes, void_classes = _partition_classes(dataset.box_classes, retained_classes)
    return replace(dataset, box_classes=classes, void_box_classes=void_classes)


def _partition_classes(
    categories: Sequence[Category], retained_classes: Collection[Category]
) -> tuple[tuple[Category, ...], tuple[Category, ...]]:
    """Return the ordinary classes and the void classes in `categories`."""
    retained_keys = {get_class_key(category.name) for category in retained_classes}
    void_classes = tuple(
        category
        for category in categories
        if is_void_name(category.name) and get_class_key(category.name) not in retained_keys
    )
    return tuple(category for category in categories if category not in void_classes), void_classes
