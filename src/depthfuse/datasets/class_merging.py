"""Applies the key `merge` of dataset.yaml, which makes several classes one in masks, boxes and instances."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from depthfuse.datasets.annotations.base import AnnotationSource, ImageAnnotations, is_background
from depthfuse.datasets.config import DatasetConfigFile
from depthfuse.datasets.dataset import Dataset, Sample
from depthfuse.errors import FileError
from depthfuse.io.class_names import normalize_class_name
from depthfuse.structures import Category

_MAX_LISTED_NAMES = 50


@dataclass(frozen=True, slots=True)
class _RenamedSource(AnnotationSource):
    """Annotations with some classes renamed. An object that becomes background is no longer a detection target."""

    source: AnnotationSource
    new_name_by_name: Mapping[str, str]

    def read(self) -> ImageAnnotations:
        image_annotations = self.source.read()
        annotations = list(image_annotations.annotations)
        for index, item in enumerate(annotations):
            if name := self.new_name_by_name.get(item.class_name):
                annotations[index] = replace(item, class_name=name, box=None if is_background(name) else item.box)
        return replace(image_annotations, annotations=annotations)


def parse_merged_names(config_file: DatasetConfigFile) -> dict[str, str]:
    """Return the new name of each class that `merge` lists. Raise FileError if a class is in two groups."""
    groups = [
        (normalize_class_name(new_name), list(map(normalize_class_name, names)))
        for new_name, names in (config_file.config.merge or {}).items()
    ]
    group_by_name: dict[str, str] = {}
    for new_name, names in groups:
        for name in (new_name, *names):  # a class that already has the new name is part of the group
            if (other_name := group_by_name.setdefault(name, new_name)) != new_name:
                problem = f"has the class {name!r} in two groups of `merge`: {other_name} and {new_name}."
                raise FileError(config_file.path, problem, "List each class once, under its final name.")
    return {name: new_name for new_name, names in groups for name in names}


def list_class_names(dataset: Dataset) -> set[str]:
    """Return the names of the mask classes and of the box classes."""
    return {category.name for category in (*(dataset.mask_classes or ()), *dataset.box_classes)}


def require_known_names(names: Collection[str], known_names: set[str], config_file: DatasetConfigFile) -> None:
    """Raise FileError for the first of `names` in `merge` that is not among `known_names`."""
    for name in names:
        if name not in known_names:
            listed_names = ", ".join(sorted(known_names)[:_MAX_LISTED_NAMES]) or "none"
            problem = f"has the class {name!r} in `merge`, but no object or mask class has that name."
            raise FileError(config_file.path, problem, f"Correct or remove it. The classes include: {listed_names}.")


def merge_classes(dataset: Dataset, new_name_by_name: Mapping[str, str]) -> Dataset:
    """Return `dataset` with its classes renamed. Those that then share a name are one class."""
    box_classes = [
        merged
        for category, merged in _merge_categories(dataset.box_classes, new_name_by_name).items()
        if category.name not in new_name_by_name or not is_background(merged.name)
    ]
    dataset = replace(
        dataset,
        samples=tuple(_rename_annotations(sample, new_name_by_name) for sample in dataset.samples),
        box_classes=tuple(dict.fromkeys(box_classes)),
        merged_names=new_name_by_name,
    )
    if dataset.mask_classes is None:
        return dataset
    merged_by_category = _merge_categories(dataset.mask_classes, new_name_by_name)
    new_id_by_id = {old.id: new.id for old, new in merged_by_category.items() if old.id != new.id}
    mapped_ids = {value: new_id_by_id.get(old_id, old_id) for value, old_id in (dataset.mask_id_by_value or {}).items()}
    mask_classes = tuple(dict.fromkeys(merged_by_category.values()))
    return replace(dataset, mask_classes=mask_classes, mask_id_by_value=new_id_by_id | mapped_ids)


def _merge_categories(categories: Sequence[Category], new_name_by_name: Mapping[str, str]) -> dict[Category, Category]:
    """Return the merged class of each class. It has the id of the member with its name, or else the lowest id."""
    new_names = {category: new_name_by_name.get(category.name, category.name) for category in categories}
    merged_names = set(new_name_by_name.values())
    id_by_name: dict[str, int] = {}
    for category in sorted(categories, key=lambda category: (category.name != new_names[category], category.id)):
        id_by_name.setdefault(new_names[category], category.id)
    return {
        category: Category(id_by_name[name], name) if name in merged_names else category
        for category, name in new_names.items()
    }


def _rename_annotations(sample: Sample, new_name_by_name: Mapping[str, str]) -> Sample:
    """Return `sample` with its annotations renamed. A mask and boxes that share a source still do."""
    boxes = None if sample.boxes is None else _RenamedSource(sample.boxes.path, sample.boxes, new_name_by_name)
    mask = sample.mask
    if isinstance(mask, AnnotationSource):
        mask = boxes if mask is sample.boxes else _RenamedSource(mask.path, mask, new_name_by_name)
    return replace(sample, mask=mask, boxes=boxes)
