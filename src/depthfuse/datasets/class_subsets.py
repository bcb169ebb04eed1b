"""Restricts a dataset to a subset of its classes, as in Tables I and V of Cao et al."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from depthfuse.datasets.annotations.base import IGNORE_VALUE, is_background
from depthfuse.datasets.dataset import Dataset, Sample
from depthfuse.errors import DepthfuseError
from depthfuse.io.class_names import get_class_key
from depthfuse.options.choices import Task, parse_list
from depthfuse.structures import Category

CLASS_SUBSETS = {
    "voc-indoor": ("bottle", "chair", "diningtable", "pottedplant", "sofa", "tvmonitor"),
    "b3do": ("chair", "monitor", "cup", "bottle", "bowl", "keyboard", "mouse", "phone"),
}


def parse_class_subset(text: str, dataset: Dataset, tasks: Collection[Task]) -> Sequence[str]:
    """Return the class names in `--set classes=TEXT`. Each must be a class of `dataset` for one of `tasks`."""
    names = CLASS_SUBSETS.get(text) or [name for name in parse_list(text) if name]
    categories: list[Category] = []
    if "segment" in tasks:
        categories += dataset.mask_classes or ()
    if "detect" in tasks:
        categories += dataset.box_classes
    name_by_key = {get_class_key(category.name): category.name for category in categories}
    unknown_names = [name for name in names if get_class_key(name) not in name_by_key]
    if unknown_names or not names:
        problem = f"{dataset.root} has no class {unknown_names[0]!r} to train" if names else "it names no class"
        raise DepthfuseError(
            f"--set classes={text} is invalid: {problem}. Give all, {', '.join(CLASS_SUBSETS)}, or comma-separated "
            f"names from: {', '.join(name_by_key.values())}."
        )

    subset = select_classes(dataset.with_samples(()), names, tasks)
    for task, classes, min_count in (("segment", subset.mask_classes, 2), ("detect", subset.box_classes, 1)):
        if task in tasks and len(classes or ()) < min_count:
            raise DepthfuseError(
                f"--set classes={text} leaves too few classes to {task}: the minimum is {min_count}. "
                "Add some, or change --task."
            )
    return names


def select_classes(dataset: Dataset, names: Collection[str], tasks: Collection[Task]) -> Dataset:
    """Return `dataset` with only the classes in `names`. In masks, the others become background, or else void.

    If boxes are the only annotations that `tasks` use, images without a box of these classes are removed.
    """
    class_keys = set(map(get_class_key, names))
    if "detect" in tasks:
        dataset = replace(dataset, box_classes=_filter_classes(dataset.box_classes, class_keys))
    if "segment" in tasks:
        return _select_mask_classes(dataset, class_keys)
    if "detect" in tasks:
        return dataset.with_samples(sample for sample in dataset.samples if _has_box_of_class(sample, class_keys))
    return dataset


def _select_mask_classes(dataset: Dataset, class_keys: set[str]) -> Dataset:
    """Return `dataset` with the mask classes outside `class_keys`, except background, moved to `excluded_classes`."""
    if not dataset.mask_classes:
        # Unnamed mask values are interpreted as the model's class ids, so any value may be an excluded class.
        return replace(dataset, excluded_classes=tuple(Category(value, str(value)) for value in range(IGNORE_VALUE)))
    mask_classes = _filter_classes(dataset.mask_classes, class_keys)
    excluded_classes = tuple(category for category in dataset.mask_classes if category not in mask_classes)
    return replace(dataset, mask_classes=mask_classes, excluded_classes=excluded_classes)


def _filter_classes(categories: Sequence[Category], class_keys: set[str]) -> tuple[Category, ...]:
    """Return the background and the `categories` whose key is in `class_keys`."""
    return tuple(
        category
        for category in categories
        if get_class_key(category.name) in class_keys or is_background(category.name)
    )


def _has_box_of_class(sample: Sample, class_keys: set[str]) -> bool:
    """Read the sample's annotations, and return whether a box has a class in `class_keys`."""
    if sample.boxes is None:
        return False
    annotations = sample.boxes.read().annotations
    return any(annotation.box and get_class_key(annotation.class_name) in class_keys for annotation in annotations)
